"""From images to features: decoding in threads, the backbone in batches, and the cache around both."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched, chain, tee
from typing import Any

import numpy as np

from ..backbones.base import Backbone
from ..concurrency import map_concurrently
from ..errors import ImageError, UnreadableImageError
from ..images.convert import ImageSource, compute_digest, get_source_name, read_source, truncate_digests
from ..progress import track_progress
from .cache import DiskCache, MemoryCache
from .runtimes import Runtime, create_runtime

_DECODER_VERSION = 3  # part of the cache keys: increment when images/ would give different pixels
_IMAGES_PER_COMMIT = 128
_MIN_IMAGES_PER_CALL = 32


@dataclass(frozen=True)
class Embedding:
    """One image: the digest of its content and its features [D], or why it could not be read."""

    digest: bytes = b""
    features: np.ndarray | None = None
    error: str | None = None


type _LoadedImage = tuple[Embedding, np.ndarray | None]  # with the pixels, if its features are still to be computed


@dataclass(frozen=True)
class EmbeddedImages:
    """The readable images of a sequence, at `source_indices` in it. `skipped` holds (name, reason) for the others."""

    sources: list[ImageSource]
    features: np.ndarray
    digests: list[bytes]
    source_indices: np.ndarray
    skipped: list[tuple[str, str]]

    def __len__(self) -> int:
        return len(self.sources)

    def __add__(self, other: EmbeddedImages) -> EmbeddedImages:
        features, indices = (
            np.concatenate([self.features, other.features]),
            np.append(self.source_indices, other.source_indices),
        )
        return EmbeddedImages(
            self.sources + other.sources, features, self.digests + other.digests, indices, self.skipped + other.skipped
        )

    def select(self, indices: Sequence[int] | np.ndarray) -> EmbeddedImages:
        indices = np.asarray(indices, np.int64)
        sources, digests = [self.sources[index] for index in indices], [self.digests[index] for index in indices]
        return EmbeddedImages(sources, self.features[indices], digests, self.source_indices[indices], self.skipped)

    @cached_property
    def keys(self) -> np.ndarray:
        """uint64 [N], from each image's content."""
        return truncate_digests(self.digests)

    def get_name(self, index: int) -> str:
        return get_source_name(self.sources[index], int(self.source_indices[index]))

    def raise_if_skipped(self) -> EmbeddedImages:
        if self.skipped:
            others = f" {len(self.skipped) - 1} more cannot be read either." if len(self.skipped) > 1 else ""
            raise UnreadableImageError("Cannot read {}: {}.".format(*self.skipped[0]) + others)
        return self


class Extractor:
    """Runs a backbone. With `cache`, features are stored on disk by image content.

    `memory_cache` takes the features of calls with `persist=False`.
    """

    def __init__(self, backbone: Backbone, cache: bool = False, memory_cache: MemoryCache | None = None) -> None:
        self.backbone, self.uses_cache = backbone, cache
        self._disk_cache = DiskCache() if cache else None
        self._memory_cache = memory_cache
        self.runtime = create_runtime(backbone)

    def __reduce__(self) -> tuple[Any, ...]:
        """The runtime and the database connection cannot be copied, so a copy creates its own."""
        return Extractor, (self.backbone, self.uses_cache)

    def embed(self, sources: Sequence[ImageSource], title: str | None = None, persist: bool = True) -> EmbeddedImages:
        """The features of every readable image in `sources`. `title` is that of the progress bar."""
        features = np.empty((len(sources), self.backbone.feature_count), np.float32)
        digests: list[bytes] = []
        indices, skipped = [], []
        for index, embedding in enumerate(track_progress(self.stream(sources, persist), title, len(sources))):
            if embedding.error is None:
                features[len(digests)] = embedding.features
                digests.append(embedding.digest)
                indices.append(index)
            else:
                skipped.append((get_source_name(sources[index], index), embedding.error))
        readable = [sources[index] for index in indices]
        return EmbeddedImages(readable, features[: len(readable)], digests, np.array(indices, np.int64), skipped)

    def stream(self, sources: Iterable[ImageSource], persist: bool = True) -> Iterator[Embedding]:
        """One embedding for each source, in order, with only a few batches in memory."""
        if len(self.backbone.list_members()) > 1:
            yield from self._stream_members(sources, persist)
            return
        cache, runtime = self._disk_cache if persist else self._memory_cache, self.runtime
        prefix = self._key_prefix if cache else b""

        def iterate_batches() -> Iterator[Sequence[_LoadedImage]]:
            chunks = batched(sources, runtime.loading_batch_size, strict=False)
            loaded = map_concurrently(
                lambda chunk: _load_uncached(chunk, runtime, cache, prefix), chunks, runtime.loader_count
            )
            for batch in batched(chain.from_iterable(loaded), runtime.batch_size, strict=False):
                if any(pixels is not None for _, pixels in batch):
                    runtime.prepare()  # in one thread, and only if some image is not in the cache
                yield batch

        pending: dict[bytes, np.ndarray] = {}
        try:
            for batch in map_concurrently(
                lambda batch: _embed_batch(batch, runtime), iterate_batches(), runtime.worker_count
            ):
                if cache:
                    pending |= {prefix + item.digest: item.features for item in batch if item.features is not None}
                    if len(pending) >= _IMAGES_PER_COMMIT:
                        cache.update(pending)
                        pending = {}
                yield from batch
        finally:
            if cache and pending:
                cache.update(pending)

    def map_features[Result](
        self,
        sources: Iterable[ImageSource],
        function: Callable[[np.ndarray], Iterable[Result]],
        on_error: Callable[[str], Result],
    ) -> Iterator[Result]:
        """For each source, lazily, its result of `function` on batches of features [N, D], or that of `on_error`."""
        for batch in batched(self.stream(sources), max(_MIN_IMAGES_PER_CALL, self.runtime.batch_size), strict=False):
            rows = [image.features for image in batch if image.error is None]
            results = iter(function(np.array(rows)) if rows else ())
            yield from (next(results) if image.error is None else on_error(image.error) for image in batch)

    def _stream_members(self, sources: Iterable[ImageSource], persist: bool) -> Iterator[Embedding]:
        """Each member has its own cache entries, which it shares with its use alone or in another combination."""
        copies = tee(sources, len(self._members))
        streams = [member.stream(copy, persist) for member, copy in zip(self._members, copies, strict=True)]
        for embeddings in zip(*streams, strict=True):
            failure = next((embedding for embedding in embeddings if embedding.error is not None), None)
            yield failure or replace(
                embeddings[0], features=np.hstack([embedding.features for embedding in embeddings])
            )

    @cached_property
    def _key_prefix(self) -> bytes:
        precision = self.runtime.precision
        identity = f"{_DECODER_VERSION} {self.backbone.fingerprint}" + f" {precision}" * (precision != "float32")
        return hashlib.sha256(identity.encode()).digest()[:16]

    @cached_property
    def _members(self) -> list[Extractor]:
        return [Extractor(member, self.uses_cache, self._memory_cache) for member in self.backbone.split_members()]


def _load_uncached(
    sources: Sequence[ImageSource], runtime: Runtime, cache: DiskCache | MemoryCache | None, key_prefix: bytes
) -> list[_LoadedImage]:
    results: list[_LoadedImage] = []
    uncached_indices = []

    def read_uncached() -> Iterator[bytes | np.ndarray]:
        """Lazy, so that only one large file is in memory at a time."""
        for index, source in enumerate(sources):
            try:
                content = read_source(source)
            except ImageError as error:
                results.append((Embedding(error=str(error)), None))
                continue
            digest = compute_digest(content)
            features = cache.get(key_prefix + digest) if cache else None
            results.append((Embedding(digest, features), None))
            if features is None:
                uncached_indices.append(index)
                yield content

    for pixels, index in zip(runtime.load_images(read_uncached()), uncached_indices, strict=True):
        results[index] = (
            (Embedding(error=str(pixels)), None) if isinstance(pixels, ImageError) else (results[index][0], pixels)
        )
    return results


def _embed_batch(batch: Sequence[_LoadedImage], runtime: Runtime) -> list[Embedding]:
    uncached = [pixels for _, pixels in batch if pixels is not None]
    rows = iter(runtime(np.stack(uncached), is_bulk=len(batch) > 1) if uncached else ())
    return [embedding if pixels is None else Embedding(embedding.digest, next(rows)) for embedding, pixels in batch]

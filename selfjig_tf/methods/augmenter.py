"""Synthesizing images from the labeled ones, and embedding them."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from ..concurrency import cache_once, map_concurrently
from ..features.base_images import BaseImages
from ..features.extractor import Extractor
from ..images.convert import ImageSource
from ..images.jigsaw import jigsaw
from ..images.loading import load_pixels
from ..images.validation import DecodeSpec
from ..progress import track_progress
from .task import FewShotTask

if TYPE_CHECKING:
    from .base import Method

_IMAGES_PER_PROBE, _MAX_IMAGES_PER_CLASS = 10, 50


@dataclass(frozen=True)
class Probe:
    """The labeled image at `index`, and the `image_count` images to synthesize from it.

    `seed` depends on the image's content, so its jigsaws stay in the feature cache when other images change.
    """

    index: int
    image_count: int
    seed: tuple[int, int]
    hash_salts: np.ndarray


@dataclass(frozen=True)
class JigsawSpec:
    """One jigsaw of `probe` with each of `gallery_sources`."""

    probe: Probe
    gallery_sources: list[ImageSource]
    min_blocks: int
    max_blocks: int


@dataclass(frozen=True)
class AugmentedImages:
    """`features` [M, D] and `labels` [M]. For jigsaws, `jigsaw_specs` can reproduce the pixels."""

    features: np.ndarray
    labels: np.ndarray
    jigsaw_specs: tuple[JigsawSpec, ...] = ()

    @classmethod
    def create_empty(cls, task: FewShotTask) -> AugmentedImages:
        return cls(task.support.features[:0], task.labels[:0])

    def __add__(self, other: AugmentedImages) -> AugmentedImages:
        features, labels = np.concatenate([self.features, other.features]), np.concatenate([self.labels, other.labels])
        return AugmentedImages(features, labels, self.jigsaw_specs + other.jigsaw_specs)


def list_probes(task: FewShotTask, method: Method, round_index: int = 0) -> Iterator[Probe]:
    default_counts = np.minimum(_IMAGES_PER_PROBE, _MAX_IMAGES_PER_CLASS // np.bincount(task.labels))
    for index, label in enumerate(task.labels):
        if count := int(default_counts[label]) if method.images_per_probe is None else method.images_per_probe:
            rng = np.random.default_rng([method.seed, task.support.keys[index], round_index])
            seed = tuple(rng.integers(2**31, size=2).tolist())
            yield Probe(index, count, seed, rng.integers(2**64, size=count, dtype=np.uint64))


def repeat_labels(task: FewShotTask, probes: Sequence[Probe]) -> np.ndarray:
    """The label of each image of `probes`."""
    return task.labels[[probe.index for probe in probes for _ in range(probe.image_count)]]


@dataclass(frozen=True)
class Augmenter:
    """`persist` is False for the tasks of an evaluation, which stay out of the disk cache and show no progress."""

    extractor: Extractor
    base_images: BaseImages | None = None
    persist: bool = True
    load: Callable[[ImageSource, DecodeSpec], np.ndarray] = load_pixels

    def embed_jigsaws(
        self,
        task: FewShotTask,
        method: Method,
        gallery: Sequence[np.ndarray],
        round_index: int = 0,
        base_images: BaseImages | None = None,
    ) -> AugmentedImages:
        """Jigsaws of each labeled image with images in `gallery[label]`: indices in the pool, or in `base_images`."""
        sources = base_images.images if base_images else task.pool.sources
        specs = []
        for probe in list_probes(task, method, round_index):
            if len(candidates := gallery[task.labels[probe.index]]):
                keys = candidates.astype(np.uint64) if base_images else task.pool.keys[candidates]
                selected = [sources[index] for index in candidates[select_by_rendezvous_hash(keys, probe.hash_salts)]]
                specs.append(JigsawSpec(probe, selected, method.min_blocks, method.max_blocks))
        batches = map_concurrently(lambda spec: self.render_jigsaws(task, spec), specs)
        images = self.embed_images(task, [spec.probe for spec in specs], batches)
        return AugmentedImages(images.features, images.labels, tuple(specs))

    def embed_images(
        self, task: FewShotTask, probes: Sequence[Probe], batches: Iterator[np.ndarray]
    ) -> AugmentedImages:
        """`batches` gives uint8 [image_count, size, size, 3] for each of `probes`."""
        if not probes:
            return AugmentedImages.create_empty(task)
        labels = repeat_labels(task, probes)
        embeddings = self.extractor.stream(itertools.chain.from_iterable(batches), self.persist)
        embeddings = track_progress(embeddings, "Augmenting" if self.persist else None, len(labels))
        return AugmentedImages(np.array([embedding.features for embedding in embeddings]), labels)

    def load_probe(self, task: FewShotTask, probe: Probe) -> np.ndarray:
        """uint8 [image_count, size, size, 3]: copies of the labeled image."""
        pixels = self.load(task.support.sources[probe.index], self.extractor.backbone.decode_spec)
        return np.repeat(pixels[None], probe.image_count, axis=0)

    def render_jigsaws(self, task: FewShotTask, spec: JigsawSpec) -> np.ndarray:
        """uint8 [image_count, size, size, 3]."""
        unique_sources = {id(source): source for source in spec.gallery_sources}
        decoded = {
            key: self.load(source, self.extractor.backbone.decode_spec) for key, source in unique_sources.items()
        }
        galleries = np.stack([decoded[id(source)] for source in spec.gallery_sources])
        return _trace_jigsaw(spec.min_blocks, spec.max_blocks)(
            tf.constant(self.load_probe(task, spec.probe)),
            tf.constant(galleries),
            tf.constant(spec.probe.seed, tf.int64),
        ).numpy()


def select_by_rendezvous_hash(keys: np.ndarray, salts: np.ndarray) -> np.ndarray:
    """For each salt, a uniformly distributed index in `keys` that rarely changes when other keys come or go."""
    hashes = (keys ^ salts[:, None]) * np.uint64(0x9E3779B97F4A7C15)
    return ((hashes ^ (hashes >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)).argmin(axis=1)


@cache_once
def _trace_jigsaw(min_blocks: int, max_blocks: int) -> Callable[..., Any]:
    images = tf.TensorSpec([None, None, None, 3], tf.uint8)
    function = tf.function(
        lambda probes, galleries, seed: jigsaw(probes, galleries, max_blocks, seed=seed, min_blocks=min_blocks),
        autograph=False,
    )
    return function.get_concrete_function(images, images, tf.TensorSpec([2], tf.int64))

"""Sending images to a SavedModel in batches, locally or on a server, so that an unreadable one fails alone."""

import os
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ..concurrency import MemoryBudget, map_concurrently
from ..errors import ImageError
from ..images.convert import ImageSource, encode_for_graph
from ..images.validation import SampleFormat
from .predictor import Prediction, Predictor

# Larger files are read only when their request runs, and only as many at once as the budget holds.
_MAX_PREFETCHED_FILE_BYTES = 8 * 2**20
_LARGE_FILE_BUDGET = MemoryBudget(256 * 2**20)


@dataclass(frozen=True)
class _Item:
    """An image with its encoded `data` or its `error`; with neither if it is too large to prefetch.

    `sample_format` is set if `data` depends on it.
    """

    source: ImageSource
    data: bytes | None = None
    error: str | None = None
    sample_format: SampleFormat | None = None


class BatchPredictor(Predictor):
    """Keeps `in_flight` batches of at most `max_images` images and `max_bytes` bytes running."""

    def __init__(self, max_images: int, max_bytes: int, in_flight: int) -> None:
        self._max_images, self._max_bytes, self._in_flight = max_images, max_bytes, in_flight

    @abstractmethod
    def predict_batch(self, files: list[bytes]) -> tuple[list[Prediction], int | None]:
        """The predictions, and the version that made them. Raises ImageError if the model refuses any of `files`."""

    @abstractmethod
    def get_sample_format(self, version: int | None = None) -> SampleFormat:
        """That of `version`, or of the version that answered last."""

    def stream(self, sources: Iterable[ImageSource]) -> Iterator[Prediction]:
        batches = self._group_items(map_concurrently(self._prefetch_source, sources))
        for predictions in map_concurrently(self._predict_items, batches, self._in_flight):
            yield from predictions

    def _prefetch_source(self, source: ImageSource) -> _Item:
        return _Item(source) if _get_file_size(source) > _MAX_PREFETCHED_FILE_BYTES else self._encode_source(source)

    def _encode_source(self, source: ImageSource) -> _Item:
        sample_format: SampleFormat | None = None

        def get_sample_format() -> SampleFormat:
            nonlocal sample_format
            sample_format = sample_format or self.get_sample_format()
            return sample_format

        try:
            return _Item(source, encode_for_graph(source, get_sample_format), None, sample_format)
        except ImageError as error:
            return _Item(source, error=str(error))

    def _group_items(self, items: Iterable[_Item]) -> Iterator[list[_Item]]:
        """An item that was not prefetched forms a batch of its own."""
        batch: list[_Item] = []
        batch_bytes = 0
        for item in items:
            length = len(item.data or b"") if item.data or item.error else self._max_bytes + 1
            if batch and (len(batch) == self._max_images or batch_bytes + length > self._max_bytes):
                yield batch
                batch, batch_bytes = [], 0
            batch.append(item)
            batch_bytes += length
        if batch:
            yield batch

    def _predict_items(self, items: list[_Item]) -> list[Prediction]:
        if items[0].data is None and items[0].error is None:
            with _LARGE_FILE_BUDGET.reserve(_get_file_size(items[0].source)):
                return self._predict_items([self._encode_source(items[0].source)])
        files = [item.data for item in items if item.data]
        try:
            predictions, version = self.predict_batch(files) if files else ([], None)
        except ImageError as error:
            if len(items) == 1:
                return [Prediction(error=str(error))]
            return self._predict_items(items[: len(items) // 2]) + self._predict_items(items[len(items) // 2 :])
        if any(item.sample_format and item.sample_format != self.get_sample_format(version) for item in items):
            # The server changed to a version with another value range after these images were converted.
            return self._predict_items([self._encode_source(item.source) for item in items])
        remaining = iter(predictions)
        return [next(remaining) if item.data else Prediction(error=item.error) for item in items]


def _get_file_size(source: ImageSource) -> int:
    return os.path.getsize(source) if isinstance(source, str | os.PathLike) and os.path.isfile(source) else 0

"""The app's background thread: it embeds the images, and then refits after each change of the labels."""

import logging
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import SelfJigError
from ..progress import ProgressBar, use_bar_factory
from .store import LabelStore

if TYPE_CHECKING:
    from ..classifier import SelfJigClassifier
    from .preview import Preview, PreviewFitter

logger = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_COMPARED_FITS = 5
_UNKNOWN_CHUNK_ROWS = 512


@dataclass
class Progress(ProgressBar):
    title: str
    total: int = 0
    done: int = 0

    def update(self, n: int) -> None:
        self.done += n


@dataclass(frozen=True)
class Snapshot:
    """One fit. `indices` maps a row to its index in the store, and `rows` maps that back, or to -1 if it is unreadable.

    `changes` is the number of labels that the last few fits added, and the number of predictions that they changed.
    """

    preview: Preview
    indices: np.ndarray
    rows: np.ndarray
    check_order: np.ndarray
    store_revision: int
    changes: tuple[int, int] | None
    unknown_rows: np.ndarray = field(default_factory=lambda: np.zeros(0, int))

    def get_row(self, index: int) -> int:
        return int(self.rows[index]) if index < len(self.rows) else -1


class Worker(threading.Thread):
    """`settings` are the parameters of `SelfJigClassifier`, with `extractor` None for the default.

    Importing TensorFlow takes seconds, so only this thread imports the modules that need it.
    """

    estimator: SelfJigClassifier

    def __init__(self, store: LabelStore, settings: dict[str, Any]) -> None:
        super().__init__(daemon=True)
        self.store, self._settings, self.is_stopping = store, settings, False
        self.snapshot: Snapshot | None = None
        self.progress: Progress | None = Progress("Starting")
        self.error, self.update_count = "", 0
        self._history: deque[tuple[int, Preview]] = deque(maxlen=_COMPARED_FITS + 1)

    @contextmanager
    def open_bar(self, title: str, total: int, unit: str) -> Iterator[Progress]:
        self.progress = Progress(title, total)
        try:
            yield self.progress
        finally:
            self.progress = None if self.snapshot else Progress("Preparing")

    def run(self) -> None:
        try:
            with use_bar_factory(self.open_bar):
                self._prepare_extractor()
                self._refit_on_changes()
        except Exception as error:  # the page is the only place to show it
            logger.debug("The worker stopped.", exc_info=True)
            self.error, self.progress = (
                f"{error} Your labels are saved. Correct this, and start the command again.",
                None,
            )

    def _prepare_extractor(self) -> None:
        from ..classifier import SelfJigClassifier
        from ..devices import describe_devices
        from ..training.discovery import select_extractor
        from ..training.presets import apply_preset

        logger.info(describe_devices())
        settings, paths = self._settings, list(self.store.paths)
        name, should_adapt = apply_preset(settings["preset"], settings["extractor"], settings["adapt"], len(paths))
        resolved: dict[str, Any] = {
            "extractor": str(name or select_extractor(paths, settings["cache"])),
            "adapt": should_adapt,
            "preset": "default",
        }
        labeled_indices = [index for index, value in self.store.annotations.items() if value.is_training_label]
        self.estimator = SelfJigClassifier(**settings | resolved)
        self.extractor, self._images = self.estimator.embed_pool(paths, labeled_indices)
        self._embedded_count = len(paths)
        for path, reason in self._images.skipped:
            logger.warning("Skipped %s: %s.", path, reason)
        if not len(self._images):
            raise SelfJigError("The pool has no readable image.")

    def _refit_on_changes(self) -> None:
        fitter, store, failed_revision = None, self.store, -1
        while not self.is_stopping:
            with store.changed:
                revision, annotations, path_count = store.revision, store.annotations, len(store.paths)
                if revision in (failed_revision, self.snapshot.store_revision if self.snapshot else -1):
                    store.changed.wait(_POLL_SECONDS)
                    continue
            if fitter is None or path_count > self._embedded_count:
                fitter = self._create_fitter(path_count)
            try:
                self._refit_preview(fitter, annotations, revision)
                self.error = ""
            except Exception as error:  # other labels may fit
                logger.debug("The refit failed.", exc_info=True)
                self.error, failed_revision = f"The model cannot be fitted: {error}", revision

    def _create_fitter(self, path_count: int) -> PreviewFitter:
        from .preview import PreviewFitter

        if path_count > self._embedded_count:  # an outside edit has named further images
            added = self.extractor.embed(self.store.paths[self._embedded_count : path_count], "Embedding")
            self._images += replace(added, source_indices=added.source_indices + self._embedded_count)
            self._embedded_count = path_count
        pool_count = int(np.sum(self._images.source_indices < self.store.pool_count))
        return PreviewFitter(
            self._images,
            pool_count,
            self.extractor.backbone.feature_dims,
            self.estimator.seed,
            self.estimator.unknown_rate,
        )

    def _refit_preview(self, fitter: PreviewFitter, annotations: Any, revision: int) -> None:
        from .preview import Preview, list_classes

        indices, rows = fitter.images.source_indices, np.full(self._embedded_count, -1)
        rows[indices] = np.arange(len(indices))
        by_row = {int(rows[index]): value for index, value in annotations.items() if rows[index] >= 0}
        classes, previous = list_classes(by_row), self.snapshot
        text_prior = self.estimator.create_text_prior(self.extractor.backbone, classes) if classes[1:] else None
        preview = fitter.fit_preview(by_row, text_prior, previous.preview if previous else Preview())
        changes = self._count_changes(sum(value.is_training_label for value in by_row.values()), preview)
        snapshot = Snapshot(preview, indices, rows, fitter.check_order, revision, changes)
        self._publish_snapshot(
            replace(snapshot, unknown_rows=previous.unknown_rows) if previous and preview.model else snapshot
        )
        # The unknown scores cost more than the fit, so they follow it, and yield to the next label.
        scores: list[np.ndarray] = []
        for start in range(0, len(indices) if preview.model else 0, _UNKNOWN_CHUNK_ROWS):
            if self.store.revision != revision or self.is_stopping or not preview.model:
                return
            scores.append(
                preview.model.novelty.compute_scores(fitter.images.features[start : start + _UNKNOWN_CHUNK_ROWS])[0]
            )
        if scores and preview.model:
            all_scores = np.concatenate(scores)
            self._publish_snapshot(
                replace(
                    snapshot,
                    unknown_rows=np.argsort(-all_scores)[: np.sum(all_scores > preview.model.novelty.threshold)],
                )
            )

    def _count_changes(self, label_count: int, preview: Preview) -> tuple[int, int] | None:
        # Fits cannot be compared across added images, or a renamed or merged class.
        if any(
            len(old.predicted) != len(preview.predicted) or set(old.classes) - set(preview.classes)
            for _, old in self._history
        ):
            self._history.clear()
        if not preview.model:
            return None
        while self._history and self._history[-1][0] >= label_count:
            self._history.pop()
        self._history.append((label_count, replace(preview, result=None, model=None)))
        old_count, old = self._history[0]
        mapping = np.array(list(map(preview.classes.index, old.classes)))
        return (
            (label_count - old_count, int(np.sum(mapping[old.predicted] != preview.predicted)))
            if label_count > old_count
            else None
        )

    def _publish_snapshot(self, snapshot: Snapshot) -> None:
        with self.store.changed:
            self.snapshot, self.progress = snapshot, None
            self.update_count += 1
            self.store.changed.notify_all()

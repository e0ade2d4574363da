"""What the page shows, as JSON: the summary, and the images of each view in order."""

import os
from collections import Counter
from dataclasses import asdict
from typing import Any

import numpy as np

from ..errors import SelfJigError
from .worker import Worker

_VIEWS = ("next", "check", "mistakes", "unknown", "labeled", "junk", "all")
_CHECK_BATCH_SIZE = 12  # a longer list would let the user choose which images to check


class Views:
    """One consistent reading of the labels and of the last fit."""

    def __init__(self, worker: Worker) -> None:
        with worker.store.changed:
            self._worker, self._store, self._snapshot = worker, worker.store, worker.snapshot
            self._annotations, self._store_revision = worker.store.annotations, worker.store.revision
            self.revision = worker.store.revision + worker.update_count
        self._annotated = [index for index, value in self._annotations.items() if value.label or value.is_junk]

    def build_summary(self) -> dict[str, Any]:
        snapshot, progress = self._snapshot, self._worker.progress
        counts = Counter(value.label for value in self._annotations.values() if value.label)
        return {
            "revision": self.revision,
            "table": str(self._store.table),
            "progress": progress and asdict(progress),
            "error": self._worker.error,
            "is_current": bool(snapshot and snapshot.store_revision == self._store_revision),
            "has_model": bool(snapshot and snapshot.preview.model),
            "classes": [
                {"name": name, "labeled": count, "count": len(self.list_indices("class", name))}
                for name in self._store.class_order
                if (count := counts[name])
            ],
            "counts": {view: len(self.list_indices(view)) for view in _VIEWS},
            "estimate": self._estimate_accuracy(),
            "changes": snapshot and snapshot.changes,
        }

    def build_page(
        self, view: str, name: str, is_reversed: bool, offset: int, limit: int, pinned: tuple[int, int] | None
    ) -> dict[str, Any]:
        """`pinned` is the index and position of the selected image, which stays in the view until it is labeled."""
        indices = self.list_indices(view, name)[:: -1 if is_reversed else 1]
        if pinned and pinned[0] not in indices and pinned[0] not in self._annotated and view not in ("labeled", "junk"):
            indices = np.insert(indices, min(pinned[1], len(indices)), pinned[0])
        items = [self._describe_image(index, view) for index in indices[offset : offset + limit].tolist()]
        return {"total": len(indices), "items": items}

    def list_indices(self, view: str, name: str = "") -> np.ndarray:
        """The store's indices. The view "class" has the unlabeled images predicted as `name`, least confident first."""
        snapshot, annotations = self._snapshot, self._annotations
        if view not in (*_VIEWS, "class"):
            raise SelfJigError(f"There is no view {view!r}.")
        if view == "junk":
            return np.array([index for index, value in annotations.items() if value.is_junk], int)
        if view == "labeled":
            return np.array(
                [
                    index
                    for index, value in list(annotations.items())[::-1]
                    if value.label and name in ("", value.label)
                ],
                int,
            )
        if snapshot is None or view == "all":
            return snapshot.indices if snapshot else np.arange(len(self._store.paths) * (view == "all"))
        preview = snapshot.preview
        if view == "mistakes":
            indices = snapshot.indices[list(preview.mistakes)].tolist()
            return np.array([index for index in indices if self._store.get_annotation(index).is_training_label], int)
        if view == "class":
            rows = np.flatnonzero(preview.predicted == (preview.classes.index(name) if name in preview.classes else -1))
            rows = rows[np.argsort(preview.confidence[rows], kind="stable")]
        else:
            rows = np.array(
                {"next": preview.suggestions, "check": snapshot.check_order, "unknown": snapshot.unknown_rows}[view],
                int,
            )
        if view != "check":  # correcting the sample's visible errors would bias it
            rows = rows[~np.isin(rows, snapshot.check_order)]
        unlabeled = snapshot.indices[rows][~np.isin(snapshot.indices[rows], self._annotated)]
        return unlabeled[:_CHECK_BATCH_SIZE] if view == "check" else unlabeled

    def _describe_image(self, index: int, view: str) -> dict[str, Any]:
        path, snapshot = self._store.paths[index], self._snapshot
        item = {
            "index": index,
            "name": os.path.basename(path),
            "path": path,
            "annotation": asdict(self._store.get_annotation(index)),
        }
        if not snapshot or not (guess := snapshot.preview.get_guess(row := snapshot.get_row(index))):
            return item
        # A visible guess would bias the check sample's labels.
        if row in snapshot.check_order and not self._store.get_annotation(index).is_training_label:
            return item
        if view == "mistakes":
            return item | {"guess": snapshot.preview.mistakes[row]}
        return item | {"guess": guess, "confidence": float(snapshot.preview.confidence[row])}

    def _estimate_accuracy(self) -> dict[str, float] | None:
        if not (snapshot := self._snapshot) or not snapshot.preview.model:
            return None
        from .preview import estimate_accuracy

        checked = [
            (snapshot.get_row(index), value.label) for index, value in self._annotations.items() if value.is_check
        ]
        return estimate_accuracy([snapshot.preview.get_guess(row) == label for row, label in checked if row >= 0])

"""The app's buttons, through the library calls of `fewshot` and `predict`."""

import shlex
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..data.label_table import resolve_identity
from ..errors import SelfJigError
from ..labeling.output_files import check_replaceable, write_pool_labels
from ..labeling.sorting import Sorter
from ..progress import use_bar_factory
from .worker import Worker

if TYPE_CHECKING:
    from ..fewshot import FewShotResult


class Actions:
    """`arguments` are the options of `fewshot` that give the worker's settings. The page chooses no path."""

    def __init__(self, worker: Worker, pool: Sequence[str], out: str, arguments: Sequence[str]) -> None:
        self._worker, self._pool, self._out, self._arguments = worker, list(pool), out, list(arguments)
        table = worker.store.table
        self._pool_labels, self._sorted_directory = (
            table.with_name(f"{table.stem}-pool.csv"),
            table.with_name(f"{table.stem}-sorted"),
        )
        self._last_fit: tuple[int, FewShotResult] | None = None
        self._lock = threading.Lock()

    def list_commands(self) -> dict[str, str]:
        """The equivalent of each action."""
        fit = ["selfjig", "fewshot", str(self._worker.store.table), *(f"--unlabeled={path}" for path in self._pool)]
        fit += [f"--out={self._out}", *self._arguments]
        sort = ["selfjig", "predict", *self._pool, f"--model={self._out}", f"--sort-into={self._sorted_directory}"]
        commands = {"export": fit, "pool-labels": [*fit, f"--pool-labels={self._pool_labels}"], "sort": sort}
        return {name: shlex.join(command) for name, command in commands.items()}

    def run_action(self, name: str) -> str:
        """Returns a message. The model is exported first, unless it has been with these labels."""
        actions = {"export": self._describe_export, "pool-labels": self._save_pool_labels, "sort": self._sort_pool}
        if name not in actions:
            raise SelfJigError(f"There is no action {name!r}.")
        with self._lock, use_bar_factory(self._worker.open_bar):
            return actions[name](self._export_model())

    def _export_model(self) -> FewShotResult:
        worker = self._worker
        if not (worker.snapshot and worker.snapshot.preview.model):
            raise SelfJigError("Label images of at least two classes first.")
        from ..fewshot import FewShotRequest, run_fewshot

        worker.store.reload_table()
        if (
            not self._last_fit
            or self._last_fit[0] != worker.store.revision
            or not self._last_fit[1].version_directory.exists()
        ):
            revision, estimator = worker.store.revision, worker.estimator
            request = FewShotRequest(str(worker.store.table), self._pool, extractor=estimator.extractor, out=self._out)
            self._last_fit = revision, run_fewshot(request, estimator)
        return self._last_fit[1]

    def _describe_export(self, result: FewShotResult) -> str:
        return (
            f"The model is in {result.version_directory}. Serve it with: {shlex.join(['selfjig', 'serve', self._out])}"
        )

    def _save_pool_labels(self, result: FewShotResult) -> str:
        check_replaceable(self._pool_labels)
        write_pool_labels(self._pool_labels, result.estimator.pool_.sources, result.estimator.pool_predictions_)
        return f"The predictions for {len(result.estimator.pool_)} images are in {self._pool_labels}."

    def _sort_pool(self, result: FewShotResult) -> str:
        """An image with a label goes to that class, and junk to the unknown images."""
        estimator, store = result.estimator, self._worker.store
        if any(self._sorted_directory.resolve().is_relative_to(Path(path).resolve()) for path in self._pool):
            raise SelfJigError(
                f"{self._sorted_directory} would be inside the pool. Start the app with an --output outside it."
            )
        labels = {
            resolve_identity(str(path)): None if prediction.unknown else str(prediction.label)
            for path, prediction in zip(estimator.pool_.sources, estimator.pool_predictions_, strict=True)
        }
        labels |= {
            store.paths[index]: value.label or None
            for index, value in store.annotations.items()
            if (value.label or value.is_junk) and index < store.pool_count
        }
        sorter = Sorter(self._sorted_directory, estimator.classes_)
        conflict_count = sum(not sorter.sort_image(Path(path), label) for path, label in labels.items())
        conflicts = f" {conflict_count} were already there under another class, and stay there." * bool(conflict_count)
        return f"Copies of {len(labels)} images are in {self._sorted_directory}.{conflicts}"

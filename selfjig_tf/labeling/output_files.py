"""Writing predictions and suggestions, without losing the content of an existing file."""

import hashlib
import json
import logging
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from ..data.csv_output import create_row_writer
from ..data.tables import is_unfilled_template
from ..errors import SelfJigError
from ..serving.predictor import Prediction
from ..storage import get_cache_directory

logger = logging.getLogger(__name__)

PREDICTION_COLUMNS = ("path", "label", "confidence", "unknown", "error")


def check_replaceable(path: Path | None, inputs: Iterable[str] = ()) -> None:
    """An output may replace what looks like earlier predictions or an unfilled list, and nothing else."""
    if path is None or not path.is_file() or not path.stat().st_size:
        return
    if any(os.path.exists(input_path) and path.samefile(input_path) for input_path in inputs):
        raise SelfJigError(f"{path} is an input of this command, so it is not replaced. Choose another name.")
    with path.open("rb") as file, suppress(SelfJigError):
        has_predictions = file.readline(100).startswith((",".join(PREDICTION_COLUMNS).encode() + b"\n", b'{"path":'))
        if has_predictions or is_unfilled_template(path):
            return
    raise SelfJigError(f"{path} exists and holds labels or other data, so it is not replaced. Choose another name.")


@contextmanager
def open_output(path: Path) -> Iterator[TextIO]:
    """A text file that replaces `path` only when the block succeeds. Otherwise its rows stay in a `.partial` file.

    If `path` has changed since it was last written here, a copy is kept beside it.
    """
    if path.exists() and not path.is_file():  # a pipe or a device
        with _open_text(path) as file:
            yield file
        return
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    partial_path = target.with_name(f"{target.name}.{uuid.uuid4().hex[:6]}.partial")
    with _open_text(partial_path) as file:
        if target.exists():
            shutil.copymode(target, partial_path)
        try:
            yield file
        except BaseException:
            logger.warning("%s is unchanged. The rows written so far are in %s.", path, partial_path)
            raise
    digest_path = get_cache_directory() / "outputs" / hashlib.sha256(os.fsencode(target)).hexdigest()
    if (digest := _hash_file(target)) and not (os.path.exists(digest_path) and digest_path.read_text() == digest):
        backup_path = shutil.copy(target, path.with_stem(f"{path.stem}-{digest[:8]}"))
        logger.warning("%s may have been edited, so a copy is kept as %s.", path, backup_path)
    partial_path.replace(target)
    with suppress(OSError):  # without the stored digest, the next run only keeps a redundant copy
        digest_path.parent.mkdir(parents=True, exist_ok=True)
        digest_path.write_text(_hash_file(target))


def _open_text(path: Path) -> TextIO:
    # A file name that is not UTF-8 keeps its bytes.
    return path.open("w", encoding="utf-8", errors="surrogateescape", newline="")


def _hash_file(path: Path) -> str:
    """Empty for a missing or empty file."""
    if not path.is_file() or not path.stat().st_size:
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def make_relative(table: Path | None, path: str) -> str:
    """`path` as the CSV file `table` must contain it."""
    if table is None or os.path.isabs(path):
        return path
    directory = os.path.realpath(os.path.dirname(path))
    return Path(os.path.relpath(directory, table.parent.resolve()), os.path.basename(path)).as_posix()


def create_prediction_writer(file: TextIO, as_json: bool = False) -> Callable[[str, Prediction], None]:
    """The function that writes one image's row, as CSV or JSON Lines."""
    write_cells = None if as_json else create_row_writer(file, PREDICTION_COLUMNS)

    def write_prediction(path: str, prediction: Prediction) -> None:
        label = None if prediction.error else str(prediction.label)
        cells = (path, label, _round_value(prediction.confidence), prediction.unknown, prediction.error)
        if write_cells:
            write_cells(json.dumps(cell) if isinstance(cell, bool) else cell for cell in cells)
        else:
            row: dict[str, Any] = dict(zip(PREDICTION_COLUMNS, cells, strict=True))
            row |= {"unknown_score": _round_value(prediction.unknown_score), "probabilities": None}
            if prediction.probabilities is not None:
                values = map(_round_value, prediction.probabilities.tolist())
                row["probabilities"] = dict(zip(map(str, prediction.classes), values, strict=True))
            file.write(json.dumps(row) + "\n")
        file.flush()

    return write_prediction


def write_pool_labels(table: Path, paths: Iterable[object], predictions: Iterable[Prediction]) -> None:
    with open_output(table) as file:
        write_prediction = create_prediction_writer(file)
        for path, prediction in zip(paths, predictions, strict=True):
            write_prediction(make_relative(table, str(path)), prediction)


def write_suggestions(file: TextIO, paths: Iterable[str]) -> None:
    write_row = create_row_writer(file, ("path", "label"))
    for path in paths:
        write_row((path, ""))


def _round_value(value: float | None) -> float | None:
    return None if value is None else round(value, 6)

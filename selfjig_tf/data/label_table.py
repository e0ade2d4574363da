"""The CSV file of `selfjig label`. It is DATA for `fewshot`, which takes rows without a `label` for pool images."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from ..errors import SelfJigError
from ..storage import write_atomically
from .csv_output import create_row_writer
from .paths import PathResolver
from .tables import read_columns

COLUMNS = ("path", "label", "check_label", "junk")
_FALSE_CELLS = ("", "0", "no", "false")


@dataclass(frozen=True)
class Annotation:
    """With `is_check`, the label only scores the model. A junk image has no label, and is not in the pool either."""

    label: str = ""
    is_check: bool = False
    is_junk: bool = False

    @property
    def is_training_label(self) -> bool:
        return bool(self.label) and not self.is_check


def resolve_identity(path: str) -> str:
    """One spelling for each file. A link to an image keeps its own name."""
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))


def read_annotations(table: Path, is_exhaustive: bool = True) -> dict[str, Annotation]:
    """By `resolve_identity` of each path. `is_exhaustive` refuses further columns, which writing would drop."""
    resolver, annotations = PathResolver(table), dict[str, Annotation]()
    for line, (name, label, check_label, junk) in read_columns(table, *COLUMNS, is_exhaustive=is_exhaustive):
        is_junk = junk.casefold() not in _FALSE_CELLS and not label
        annotation = Annotation(
            label or check_label * (not is_junk), bool(check_label) and not label and not is_junk, is_junk
        )
        if (path := resolver.resolve_path(name)) is None:
            if annotation.label:
                raise SelfJigError(f"{table}, line {line}: there is no file {name}. Restore it, or delete that row.")
            continue
        previous = annotations.get(identity := resolve_identity(path), Annotation())
        if Annotation() != previous != annotation != Annotation():
            raise SelfJigError(f"{table}, line {line}: {name} is in an earlier row with another label.")
        annotations[identity] = previous if annotation == Annotation() else annotation
    return annotations


def write_annotations(table: Path, annotations: Mapping[str, Annotation]) -> bytes:
    """Replaces `table` in one step, and returns the digest of its content."""
    table = table.resolve()
    with write_atomically(table) as temporary_path:
        with temporary_path.open("w", encoding="utf-8-sig", newline="") as file:
            write_row = create_row_writer(file, COLUMNS)
            for path, annotation in annotations.items():
                name = (
                    Path(path).relative_to(table.parent).as_posix()
                    if path.startswith(f"{table.parent}{os.sep}")
                    else path
                )
                labels = ("", annotation.label) if annotation.is_check else (annotation.label, "")
                write_row((name, *labels, "yes" * annotation.is_junk))
            file.flush()
            os.fsync(file.fileno())
        return compute_file_digest(temporary_path)


def compute_file_digest(table: Path) -> bytes:
    """Empty for a missing or empty file."""
    content = table.read_bytes() if table.exists() else b""
    return content and hashlib.sha256(content).digest()


def read_marks(locations: Iterable[str | os.PathLike[str]]) -> dict[str, Annotation]:
    """The check labels and junk marks in those of `locations` that are tables of this kind."""
    marks: dict[str, Annotation] = {}
    for table in (Path(location) for location in locations if os.path.isfile(location)):
        try:
            has_marks = any(any(cells[2:]) for _, cells in read_columns(table, *COLUMNS))
        except SelfJigError:  # it has no columns `path` and `label`
            continue
        annotations = read_annotations(table, is_exhaustive=False) if has_marks else {}
        marks |= {path: value for path, value in annotations.items() if value.is_check or value.is_junk}
    return marks


def remove_junk(paths: list[str], locations: Iterable[str | os.PathLike[str]]) -> list[str]:
    junk = {path for path, value in read_marks(locations).items() if value.is_junk}
    return [path for path in paths if resolve_identity(path) not in junk] if junk else paths

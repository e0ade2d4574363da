"""DATA: labeled images from class directories, a table, TFDS or the built-in sample."""

import logging
import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from ..config import MODEL_DIRECTORY
from ..errors import SelfJigError
from ..images.convert import is_image_file
from . import tfds
from .directories import find_images, read_class_directories
from .layouts import Layout, LayoutResolver
from .paths import normalize_spelling
from .sample import get_sample_directory
from .tables import INFERRED_COLUMNS, TABLE_SUFFIXES, TableColumns, read_table

logger = logging.getLogger(__name__)

_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".gz", ".xz", ".bz2", ".7z", ".rar")
Location = str | os.PathLike[str]
# One location or several. None, or no location at all, means the built-in sample.
Data = Location | Sequence[Location] | None


@dataclass(frozen=True)
class LabeledImages:
    """`labels[i]` belongs to `paths[i]`. `pool` holds the images without a label, and `held_out` a test split."""

    paths: list[str]
    labels: list[str]
    pool: list[str] = field(default_factory=list)
    held_out: LabeledImages | None = None

    @cached_property
    def classes(self) -> list[str]:
        return sorted(set(self.labels))

    @cached_property
    def targets(self) -> np.ndarray:
        """int [N]: each image's index in `classes`."""
        class_indices = {name: index for index, name in enumerate(self.classes)}
        return np.array([class_indices[label] for label in self.labels], np.int64)

    def select(self, indices: Iterable[int]) -> LabeledImages:
        indices = list(indices)
        return LabeledImages([self.paths[index] for index in indices], [self.labels[index] for index in indices])


def list_locations(data: Data) -> list[Location]:
    return [data] if isinstance(data, str | os.PathLike) else list(data or ())


def read_data(
    data: Data,
    classes: Sequence[str] | None = None,
    min_class_count: int = 2,
    excluded: Sequence[Location] = (),
    columns: TableColumns = INFERRED_COLUMNS,
    test_of: LabeledImages | None = None,
) -> LabeledImages:
    """All the images of `data`, or those of the given `classes`. The directories in `excluded` are not read.

    With `test_of`, `data` is the test set of those images, and a data set with splits gives its held-out split.
    """
    requested = None if classes is None else set(map(_normalize_class_name, classes))
    excluded_paths = {Path(location).resolve() for location in (*excluded, Path(MODEL_DIRECTORY).parent)}

    def is_class(directory: Path) -> bool:
        is_requested = requested is None or _normalize_class_name(directory.name) in requested
        return is_requested and directory.resolve() not in excluded_paths

    def read_rows(sources: list[Path]) -> list[tuple[str, str]]:
        rows = (
            (path, _normalize_class_name(label))
            for source in sources
            for path, label in (
                read_class_directories(source, is_class) if source.is_dir() else read_table(source, columns)
            )
        )
        return [(path, label) for path, label in rows if not label or requested is None or label in requested]

    rows: list[tuple[str, str]] = []
    held_out_rows, source_names = [], []
    for location in [os.fspath(each) for each in list_locations(data)] or [str(get_sample_directory())]:
        known_classes = {*(requested or ()), *(test_of.classes if test_of else ()), *(label for _, label in rows)}
        layout = _resolve_location(location, excluded_paths, known_classes)
        if test_of and layout.held_out:
            layout = Layout(layout.held_out)
        excluded_paths |= {directory.resolve() for directory in (*layout.pool, *layout.unused)}
        rows += [*read_rows(layout.labeled), *((path, "") for path in find_images(layout.pool))]
        source_names += [location] if location.startswith(tfds.PREFIX) else list(map(str, layout.labeled))
        try:
            held_out_rows += read_rows(layout.held_out)
        except SelfJigError as error:  # a competition's test table has no labels
            logger.warning("The held-out split is not used. %s", error)
            layout = replace(layout, held_out=[])
        if layout != Layout([Path(location)]) and not location.startswith(tfds.PREFIX):
            _log_layout(layout)
    images = _collect_rows(rows)
    _check_classes(images, requested, min_class_count, ", ".join(source_names))
    class_names = set(images.classes)
    usable_rows = [(path, label) for path, label in held_out_rows if label in class_names]
    if ignored_count := len(held_out_rows) - len(usable_rows):
        logger.warning("%d held-out images are not used, because no training image has their class.", ignored_count)
    return replace(images, held_out=_collect_rows(usable_rows)) if usable_rows else images


def _resolve_location(location: str, excluded: set[Path], known_classes: set[str]) -> Layout:
    path = Path(location)
    if location.startswith(tfds.PREFIX):
        return Layout([tfds.unpack_tfds(location)])
    if path.is_dir():
        if not (layout := LayoutResolver(excluded, known_classes).resolve_layout(path)).labeled:
            raise SelfJigError(f"{path} has no labels. It needs one subdirectory per class, or a table of labels.")
        return layout
    if not path.is_file():
        raise SelfJigError(f"There is no directory or CSV file {location}.")
    if location.lower().endswith(_ARCHIVE_SUFFIXES):
        raise SelfJigError(f"{location} is an archive. Unpack it, and pass the directory.")
    if not location.lower().endswith(TABLE_SUFFIXES) and is_image_file(location):
        raise SelfJigError(f"{location} is an image, and DATA is a directory or a table. Pass a pool's directory.")
    return Layout([path])


def _log_layout(layout: Layout) -> None:
    roles = {
        "Labeled": layout.labeled,
        "Held out for testing": layout.held_out,
        "Pool": layout.pool,
        "Not used": layout.unused,
    }
    logger.info(" ".join(f"{role}: {', '.join(map(str, paths))}." for role, paths in roles.items() if paths))


def _collect_rows(rows: list[tuple[str, str]]) -> LabeledImages:
    paths, pool = ([path for path, label in rows if bool(label) == is_labeled] for is_labeled in (True, False))
    return LabeledImages(paths, [label for _, label in rows if label], pool)


def _check_classes(images: LabeledImages, requested: set[str] | None, min_count: int, source_names: str) -> None:
    spellings: dict[str, list[str]] = {}
    for name in images.classes:
        spellings.setdefault(normalize_spelling(name), []).append(name)
    if ambiguous := next((names for names in spellings.values() if len(names) > 1), None):
        raise SelfJigError(
            f"In {source_names}, the classes {', '.join(map(repr, ambiguous))} differ only in letter case or spacing. "
            "Spell them alike if they are one class, or give them distinct names."
        )
    if missing := sorted((requested or set()) - set(images.classes)):
        raise SelfJigError(f"{len(missing)} of the listed classes are not in {source_names}, such as {missing[0]!r}.")
    if len(images.classes) < min_count:
        problem = f"only one class, {images.classes[0]!r}" if images.labels else "no labeled images"
        raise SelfJigError(f"{source_names} has {problem}. Label images of at least two classes.")


def _normalize_class_name(label: str) -> str:
    if re.search(r"[\x00-\x1f\ud800-\udfff]", label):
        raise SelfJigError(f"The class name {label!a} holds a control character, or is not UTF-8. Rename it.")
    # macOS spells accents in directory names differently from a keyboard.
    return unicodedata.normalize("NFC", label)

"""The roles of the entries in a data set's directory: classes, splits, tables, and unlabeled images."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..errors import SelfJigError
from .directories import ANNOTATION_DIRECTORIES, UNKNOWN_DIRECTORY, find_images, is_image_entry, list_entries
from .paths import find_split_role, split_words
from .tables import TABLE_SUFFIXES

_UNLABELED_NAME = re.compile(
    r"(?:(?:un|not|non)(?:label+ed|annotated)|(?:no|without)labels?)(?:images?|imgs|data|set)?"
)
# Words in the names of directories that hold a data set's images, and are no class.
_CONTAINER_WORDS = {"image", "images", "img", "imgs", "photos", "pictures", "jpeg", "data", "dataset", "set", "files"}
_LABEL_TABLE_WORDS = {"labels", "label", "metadata", "classes", "annotations"}


@dataclass(frozen=True)
class Layout:
    """`labeled` and `held_out` hold tables and directories of classes. `pool` holds directories of images."""

    labeled: list[Path]
    held_out: list[Path] = field(default_factory=list)
    pool: list[Path] = field(default_factory=list)
    unused: list[Path] = field(default_factory=list)


@dataclass(frozen=True)
class LayoutResolver:
    """`excluded` holds resolved paths. A directory named in `known_classes` is never a wrapper or the pool."""

    excluded: Collection[Path]
    known_classes: Collection[str]

    def resolve_layout(self, root: Path) -> Layout:
        """`labeled` is empty if `root` has no labels."""
        directories = [
            path
            for path in _list_directories(root)
            if path.resolve() not in self.excluded and not root.resolve().is_relative_to(path.resolve())
        ]
        tables = [
            Path(entry)
            for entry in list_entries(root)
            if entry.name.lower().endswith(TABLE_SUFFIXES)
            and entry.is_file()
            and "submission" not in entry.name.lower()
        ]
        pool = [path for path in directories if _is_pool_directory(path) and path.name not in self.known_classes]
        unused = [path for path in directories if _is_auxiliary(path)] if any(map(_is_container, directories)) else []
        directories = [path for path in directories if path not in pool and path not in unused]
        layout = self._resolve_splits(root, directories, tables)
        if layout is None and (table := _select_table(root, directories, tables)):
            layout = Layout([table])
        layout = layout or self._resolve_wrapper(directories) or Layout([root] if directories else [])
        return replace(layout, pool=[*layout.pool, *pool], unused=[*layout.unused, *unused])

    def _resolve_wrapper(self, directories: list[Path]) -> Layout | None:
        """The layout inside the only directory, or inside a container that holds splits."""
        if len(directories) != 1 or directories[0].name in self.known_classes:
            layouts = [self.resolve_layout(path) for path in directories if _is_container(path)]
            with_splits = [layout for layout in layouts if layout.held_out]
            return with_splits[0] if len(with_splits) == 1 else None
        entries, layout = list_entries(directories[0]), self.resolve_layout(directories[0])
        # A single class may have its images in a subdirectory.
        is_class = sum(entry.is_dir() for entry in entries) < 2 or sum(map(is_image_entry, entries)) > len(entries) / 2
        if (
            layout.labeled == directories
            and is_class
            and not any(entry.name in self.known_classes for entry in entries)
        ):
            return None
        return layout if layout.labeled else None

    def _resolve_split(self, directory: Path) -> Layout:
        """In `test/test`, `test/images` or `test/unknown`, the only subdirectory is no class."""
        layout, children = self.resolve_layout(directory), _list_directories(directory)
        children = [child for child in children if child not in layout.unused]
        is_nested = len(children) == 1 and (
            children[0].name in (directory.name, "unknown") or _is_container(children[0])
        )
        return Layout([]) if is_nested and layout.labeled == [directory] else layout

    def _resolve_splits(self, root: Path, directories: list[Path], tables: list[Path]) -> Layout | None:
        """None if the names that look like splits are classes, as in `bus` and `train`."""
        by_role: dict[str, list[Path]] = {}
        for path in directories:
            if role := find_split_role(path.name):
                by_role.setdefault(role, []).append(path)
        # `train_images` beside `train_masks`
        by_role = {role: list(filter(_is_container, paths)) or paths for role, paths in by_role.items()}
        layouts = {path: self._resolve_split(path) for paths in by_role.values() for path in paths}
        others = [path for path in directories if not find_split_role(path.name) and not _is_container(path)]
        if len(by_role) < 2 and (others or len(layouts) > 1):
            return None
        labeled = {
            role: [source for path in paths for source in layouts[path].labeled] for role, paths in by_role.items()
        }
        labeled = {role: sources for role, sources in labeled.items() if sources}
        has_standard_names = all(map(_is_container, layouts))
        for table in sorted(tables, key=lambda path: len(path.stem)) if has_standard_names else ():
            if role := find_split_role(table.stem):
                labeled.setdefault(role, [table])
        if "train" in by_role and "train" not in labeled and (label_table := _select_table(root, directories, tables)):
            labeled["train"] = [label_table]
        if not labeled and len(by_role) > 1 and has_standard_names and not others:
            raise SelfJigError(
                f"The subdirectories of {root} are splits with no labels. The training split needs one subdirectory "
                "per class, or a table of labels."
            )
        if not labeled or (len(labeled) < 2 and others and not has_standard_names):
            return None
        if len(labeled) == 1 and len(layouts) == 1 and (inner := next(iter(layouts.values()))).labeled:
            return inner  # a wrapper such as `train_test_split`
        if "train" not in labeled:
            if len(labeled) > 1:
                raise SelfJigError(
                    f"{root} has splits but no training split. Pass one, such as {min(labeled.values())[0]}."
                )
            return Layout(next(iter(labeled.values())))
        held_out = labeled.get("test") or labeled.get("validation") or []
        pool = [path for role, paths in by_role.items() if role not in labeled for path in paths]
        pool += [path for split in by_role.get("train", ()) for path in layouts[split].pool]
        unused = [
            path for sources in labeled.values() if sources not in (labeled["train"], held_out) for path in sources
        ]
        unused += [path for split in layouts.values() for path in split.unused]
        return Layout(labeled["train"], held_out, pool, unused + others)


def _list_directories(root: Path) -> list[Path]:
    return [Path(entry) for entry in list_entries(root) if entry.is_dir()]


def _is_pool_directory(directory: Path) -> bool:
    return directory.name == UNKNOWN_DIRECTORY or bool(_UNLABELED_NAME.fullmatch("".join(split_words(directory.name))))


def _is_container(directory: Path) -> bool:
    words = [word for word in split_words(directory.name) if not word.isdigit()]
    return bool(words) and all(word in _CONTAINER_WORDS or find_split_role(word) for word in words)


def _is_auxiliary(directory: Path) -> bool:
    return directory.name.casefold() in ANNOTATION_DIRECTORIES or not any(find_images([directory]))


def _select_table(root: Path, directories: list[Path], tables: list[Path]) -> Path | None:
    """The table of labels, unless `directories` are classes."""
    candidates = [table for table in tables if _LABEL_TABLE_WORDS & set(split_words(table.stem))]
    classes = [] if all(map(_is_container, directories)) else directories  # beside `bus`, `train` is a class too
    if sum("images" not in split_words(path.name) for path in classes) > 1:
        return None
    if len(candidates := candidates or ([] if classes else tables)) > 1:
        raise SelfJigError(
            f"{root} has several tables: {', '.join(path.name for path in candidates)}. Pass one of them."
        )
    return next(iter(candidates), None)

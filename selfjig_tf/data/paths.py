"""Finding the file that a table's cell means, and reading the words in file names."""

import os
import re
import unicodedata
from collections import Counter
from functools import cache, cached_property
from pathlib import Path, PureWindowsPath

from ..errors import SelfJigError
from .directories import IMAGE_SUFFIXES, list_entries

_SPLIT_ROLES = {
    "train": re.compile(r"train(?:ing)?(?:set|data|images|val)?"),
    "validation": re.compile(r"(?:val|valid|validate|validation|dev|eval)(?:set|data|images)?"),
    "test": re.compile(r"test(?:ing)?(?:set|data|images)?"),
    "prediction": re.compile(r"pred(?:ict|iction)?"),
}
_MAX_SEARCHED_DIRECTORIES = 50


def normalize_spelling(name: str) -> str:
    """`name` without differences in letter case, spacing or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def split_words(name: str) -> list[str]:
    """The lowercase words and numbers of `name`, split at punctuation and at camel case."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def find_split_role(name: str) -> str | None:
    """The split that a name such as `Training`, `seg_test` or `val2017` denotes."""
    words = split_words(name)
    return next((role for role, pattern in _SPLIT_ROLES.items() if any(map(pattern.fullmatch, words))), None)


class PathResolver:
    """Resolves names relative to a table, also without an extension and as written on Windows or macOS."""

    def __init__(self, table: Path) -> None:
        self._table = table
        self._directories = [table.parent, table.parent / "images"]
        self._index_directory = cache(_index_directory)

    def resolve_path(self, name: str) -> str | None:
        path = next(filter(None, (self._resolve_in(directory, name) for directory in self._directories)), None)
        # The images of one table may be spread over several directories.
        if path is None and len(self._directories) > 2 and len(directories := self.find_directories(name)) == 1:
            return self._resolve_in(directories[0], name)
        return path

    def find_directories(self, name: str) -> list[Path]:
        """The directories near the table that hold the file `name`."""
        return [directory for directory in self._nearby_directories if self._resolve_in(directory, name)]

    def select_directory(self, names: list[str]) -> None:
        """If none of `names` resolves beside the table or in `images`, adds the nearby directory that has them."""
        if any(map(self.resolve_path, names)):
            return
        counts = Counter(directory for name in names for directory in self.find_directories(name))
        best = [directory for directory, count in counts.items() if count == max(counts.values())]
        role = find_split_role(self._table.stem) or "train"
        best = [directory for directory in best if find_split_role(directory.name) == role] or best
        best = [directory for directory in best if "mask" not in directory.name.casefold()] or best
        if any(len(set(self.find_directories(name)) & set(best)) > 1 for name in names):
            raise SelfJigError(
                f"The files of {self._table} are in both {best[0]} and {best[1]}. Give their directory in each path."
            )
        self._directories += best

    @cached_property
    def _nearby_directories(self) -> list[Path]:
        """The table's directory, its subdirectories and their children of the same name or named `images`."""
        directory = self._table.parent
        children = [Path(entry) for entry in list_entries(directory) if entry.is_dir()][:_MAX_SEARCHED_DIRECTORIES]
        nested = [child / name for child in children for name in dict.fromkeys([child.name, "images", "train", "test"])]
        # A table in a directory such as `annotations` has its images in a sibling directory.
        siblings = [directory / ".." / name for name in ("images", self._table.stem, f"{self._table.stem}_images")]
        return list(dict.fromkeys(filter(os.path.isdir, [directory, *children, *nested, *siblings])))

    def _resolve_in(self, directory: Path, name: str) -> str | None:
        if os.path.isfile(path := os.path.join(directory, name)):
            return path
        windows = PureWindowsPath(name)
        if not windows.drive:
            return self._match_parts(
                "/" if name.startswith("/") else str(directory), windows.parts[bool(windows.root) :]
            )
        # From another machine: find the table's own directory in the path, and resolve the rest.
        own_name = normalize_spelling(directory.resolve().name)
        tails = (
            windows.parts[index + 1 :]
            for index, part in enumerate(windows.parts)
            if normalize_spelling(part) == own_name
        )
        return next(filter(None, (self._match_parts(str(directory), tail) for tail in tails)), None)

    def _match_parts(self, path: str, parts: tuple[str, ...]) -> str | None:
        for part in parts:
            is_exact = os.path.exists(os.path.join(path, part))
            matches = [part] if is_exact else self._index_directory(path).get(normalize_spelling(part), [])
            if len(matches) != 1:
                return None
            path = os.path.join(path, matches[0])
        return path if os.path.isfile(path) else None


def _index_directory(directory: str) -> dict[str, list[str]]:
    """The names in `directory` by their normalized spelling, and for images also by that of their stem."""
    names: dict[str, list[str]] = {}
    for name in os.listdir(directory) if os.path.isdir(directory) and os.access(directory, os.R_OK) else ():
        names.setdefault(normalize_spelling(name), []).append(name)
        if name.lower().endswith(IMAGE_SUFFIXES):
            names.setdefault(normalize_spelling(os.path.splitext(name)[0]), []).append(name)
    return names

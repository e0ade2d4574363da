"""Copying images into class directories. Nothing is ever moved or overwritten."""

import filecmp
import hashlib
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from ..data.directories import UNKNOWN_DIRECTORY
from ..errors import SelfJigError

# What some file system forbids or reads as a path, and "%" itself, so that two classes never share a directory.
_UNSAFE_PATTERN = re.compile(
    r'[%/\\:*?"<>|\x00-\x1f]|^[. ]|[. ]$|^(?=(?:con|prn|aux|nul|com\d|lpt\d)(?:\.|$)).', re.IGNORECASE
)
_MAX_NAME_LENGTH = 200


def encode_directory_name(label: str) -> str:
    """`label`, with the characters that cannot be in a directory's name percent-encoded."""
    name = _UNSAFE_PATTERN.sub(lambda match: f"%{ord(match[0]):02X}", label) or "%"
    if len(name.encode()) > _MAX_NAME_LENGTH:
        return f"{name[:40]}%{hashlib.sha256(label.encode()).hexdigest()[:12]}"
    return name


class Sorter:
    """Copies images into `root`, but not those that it holds under another class, where a user may have moved them."""

    def __init__(self, root: Path, classes: Iterable[object]) -> None:
        self._root = root
        self._existing_paths: dict[str, list[Path]] = {}
        for name in classes:
            for path in (root / encode_directory_name(str(name))).glob("*"):
                self._existing_paths.setdefault(path.name, []).append(path)

    def sort_image(self, image: Path, label: str | None) -> bool:
        """Whether `image` is now in the directory of `label`, or for None in that of the unknown images."""
        name = UNKNOWN_DIRECTORY if label is None else encode_directory_name(label)
        names = [image.name, _derive_unique_name(image, 1)] if image.name in self._existing_paths else []
        containing_names = {
            path.parent.name
            for name in names
            for path in self._existing_paths.get(name, ())
            if _has_same_content(image, path)
        }
        if not containing_names:
            _copy_image(self._root, image, name)
        return not containing_names or name in containing_names


def _copy_image(root: Path, image: Path, name: str) -> Path:
    """Copies `image` into the class's directory under `root`, under a free name, unless an identical file is there."""
    directory = root / name
    directory.mkdir(parents=True, exist_ok=True)
    if directory.resolve().parent != root.resolve():
        raise SelfJigError(f"{directory} is a link that leads out of {root}.")
    names = [image.name]
    while True:
        target = directory / names[-1]
        try:
            copy = target.open("xb")
        except FileExistsError:
            if _has_same_content(image, target):
                return target
            names.append(_derive_unique_name(image, len(names)))
            continue
        try:
            with copy, image.open("rb") as original:
                shutil.copyfileobj(original, copy)
        except BaseException:
            target.unlink()
            raise
        return target


def _has_same_content(image: Path, other: Path) -> bool:
    return other.is_file() and filecmp.cmp(image, other, shallow=False)


def _derive_unique_name(image: Path, attempt: int) -> str:
    """Named by content, so that many files with one name do not probe quadratically."""
    digest = hashlib.sha256(image.read_bytes()).hexdigest()[: 7 + attempt]
    return f"{image.stem[:_MAX_NAME_LENGTH]}-{digest}{image.suffix}"

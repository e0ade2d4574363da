"""Finding the images in directories."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path

from ..errors import SelfJigError
from ..images.convert import is_image_file

logger = logging.getLogger(__name__)

# A file named like an image is always listed, so that a broken one is reported. Others go by their header.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".tif", ".tiff", ".webp", ".avif", ".heic", ".heif"),
    *(".bmp", ".gif", ".ppm", ".pgm", ".pbm", ".jp2"),
    *(".dcm", ".dicom", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".rw2", ".raf", ".tga", ".nii.gz"),
)
_IGNORED_NAMES = {
    "__macosx",
    "thumbs.db",
    "desktop.ini",
    "@eadir",
    "$recycle.bin",
    "lost+found",
    "system volume information",
}
# Where `--sort-into` puts unknown images. Class directories percent-encode "%", so none has this name.
UNKNOWN_DIRECTORY = "%unknown"
ANNOTATION_DIRECTORIES = {"masks", "ground_truth", "groundtruth", "annotations"}


def find_images(inputs: Iterable[str | os.PathLike[str]]) -> Iterator[str]:
    """Each input that is not a directory, and the images anywhere under each one that is, in order of name."""
    for path in (os.fspath(item) for item in inputs):
        if os.path.isdir(path):
            yield from _walk_images(path, {os.path.realpath(path)})
        else:
            yield path


def read_pool(inputs: Iterable[str | os.PathLike[str]]) -> list[str]:
    """The unlabeled images in `inputs`, each of which must exist and hold at least one."""
    paths: list[str] = []
    for path in inputs:
        if not os.path.exists(path):
            raise SelfJigError(f"There is no file or directory {path}.")
        image_paths = list(find_images([path]))
        if not image_paths:
            raise SelfJigError(f"There are no images in {path}.")
        paths += image_paths
    return paths


def deduplicate_paths(paths: Iterable[str]) -> list[str]:
    """The first spelling of each file."""
    resolve_directory, first_spellings = cache(os.path.realpath), dict[tuple[str, str], str]()
    for path in paths:
        first_spellings.setdefault((resolve_directory(os.path.dirname(path)), os.path.basename(path)), path)
    return list(first_spellings.values())


def read_class_directories(root: Path, is_class: Callable[[Path], bool]) -> Iterator[tuple[str, str]]:
    """(path, label) for the images in each subdirectory of `root` that `is_class`."""
    entries = list_entries(root)
    if loose_count := sum(map(is_image_entry, entries)):
        logger.warning("%d images are in %s itself, outside any class directory, and are not used.", loose_count, root)
    for directory in (entry for entry in entries if entry.is_dir()):
        target = os.path.realpath(directory.path)
        if is_class(Path(directory)) and not root.resolve().is_relative_to(target):
            children = [entry for entry in list_entries(directory.path) if entry.is_dir()]
            masks = [
                child.path
                for child in children
                if child.name.casefold() in ANNOTATION_DIRECTORIES and len(children) > 1
            ]
            if masks:
                logger.info("Not used: %s.", ", ".join(masks))
            excluded = {os.path.realpath(root), os.path.realpath(target), *(os.path.realpath(mask) for mask in masks)}
            if not (paths := list(_walk_images(directory.path, excluded))):
                raise SelfJigError(f"The class {directory.name!r} is empty: there are no images in {directory.path}.")
            yield from ((path, directory.name) for path in paths)


def list_entries(directory: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(directory) as entries:
        visible = [
            entry
            for entry in entries
            if not entry.name.startswith(".")
            and entry.name.casefold() not in _IGNORED_NAMES
            and not _is_self_link(entry)
        ]
    return sorted(visible, key=lambda entry: entry.name)


def _is_self_link(entry: os.DirEntry[str]) -> bool:
    try:
        entry.is_dir()
    except OSError:  # a link to itself
        return True
    return False


def is_image_entry(entry: os.DirEntry[str]) -> bool:
    if entry.is_dir():
        return False
    return entry.name.lower().endswith(IMAGE_SUFFIXES) or (entry.is_file() and is_image_file(entry.path))


def _walk_images(directory: str, visited: set[str]) -> Iterator[str]:
    for entry in list_entries(directory):
        if is_image_entry(entry):
            yield entry.path
        elif entry.is_dir():
            target = os.path.realpath(entry.path)
            # A link to an ancestor would loop, and would include the other classes.
            if target not in visited and not Path(directory).resolve().is_relative_to(target):
                visited.add(target)
                yield from _walk_images(entry.path, visited)

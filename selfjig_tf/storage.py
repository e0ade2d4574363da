"""The cache directory, atomic writes and versioned JSON records."""

import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

import platformdirs
from filelock import FileLock

from .errors import SelfJigError

TEMPORARY_PREFIX = ".draft-"
# Clearing the cache deletes these, so they must not match a user's directories.
UNPACKED_DIRECTORY, ADAPTED_DIRECTORY = "selfjig-unpacked", "selfjig-adapted"
LITERT_DIRECTORY, GRAPH_DIRECTORY = "selfjig-litert", "selfjig-graphs"


def get_cache_directory() -> Path:
    return Path(os.environ.get("SELFJIG_CACHE") or platformdirs.user_cache_dir("selfjig")).absolute()


@contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Yields a temporary path beside `target`, and renames it to `target` once the block succeeds.

    A file replaces an existing file. A directory never replaces a non-empty directory.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target.with_name(f"{TEMPORARY_PREFIX}{uuid.uuid4().hex[:12]}{target.suffix}")
    try:
        yield temporary_path
        temporary_path.replace(target)
    finally:
        if temporary_path.is_dir():
            shutil.rmtree(temporary_path)
        temporary_path.unlink(missing_ok=True)


def sync_directory(directory: Path) -> None:
    """Calls fsync on every file under `directory`, so that a later rename never publishes incomplete files."""
    for path in directory.rglob("*"):
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())


def is_writable(directory: Path) -> bool:
    """Whether `directory` can be written to or created."""
    existing = next(path for path in (directory, *directory.absolute().parents) if os.path.exists(path))
    return existing.is_dir() and os.access(existing, os.W_OK)


def get_cached_directory(name: str, populate: Callable[[Path], object]) -> Path:
    """The cache's directory `name`, which `populate` writes on first use by any process.

    Under a read-only cache it is a temporary directory with the lifetime of this process.
    """
    directory = get_cache_directory() / name
    if not os.path.exists(directory) and not is_writable(directory):
        directory = Path(_get_temporary_cache().name, name)
    if not directory.exists():
        directory.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{directory}.lock"):
            if not directory.exists():
                with write_atomically(directory) as temporary_path:
                    temporary_path.mkdir()
                    populate(temporary_path)
    return directory


def evict_cached_directories(directory: Path, max_count: int) -> None:
    """Marks `directory` as just used, and deletes its least recently used siblings beyond `max_count`."""
    with suppress(OSError):  # the cache is read-only, or another process is evicting
        os.utime(directory)
        siblings = [path for path in directory.parent.iterdir() if path.is_dir()]
        for path in sorted(siblings, key=os.path.getmtime, reverse=True)[max_count:]:
            shutil.rmtree(path)
            Path(f"{path}.lock").unlink(missing_ok=True)


@cache
def _get_temporary_cache() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="selfjig-")


def remove_temporary_cache() -> None:
    """For a process that exits without running finalizers."""
    if _get_temporary_cache.cache_info().currsize:
        _get_temporary_cache().cleanup()


def write_record(path: Path, format_version: int, record: dict[str, Any]) -> None:
    with write_atomically(path) as temporary_path:
        text = json.dumps({"format": format_version, **record}, indent=1, default=str)
        temporary_path.write_text(text + "\n", encoding="utf-8")


def read_record(path: Traversable, max_format_version: int) -> dict[str, Any]:
    try:
        record = json.loads(path.read_text(encoding="utf-8"))
        version = int(record.pop("format"))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise SelfJigError(f"{path} is damaged, or was not written by selfjig: {error}") from error
    if version > max_format_version:
        raise SelfJigError(
            f"{path} has format {version}, above the supported {max_format_version}. Upgrade selfjig-tf."
        )
    return record


def describe_differences(stored: dict[str, Any], current: dict[str, Any]) -> str:
    """The keys of `current` whose values differ from a stored record; empty if none does."""
    current = json.loads(json.dumps(current))
    return ", ".join(
        f"{key} was {stored.get(key)} and is {value}" for key, value in current.items() if stored.get(key) != value
    )

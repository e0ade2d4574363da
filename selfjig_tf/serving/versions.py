"""Numbered version directories, as TF-Serving reads them."""

import errno
import shutil
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..errors import SelfJigError
from ..storage import TEMPORARY_PREFIX, is_writable, sync_directory

FORMAT = 1  # later releases only add outputs and record keys
RECORD_FILE = "selfjig.json"
WARMUP_PATH = Path("assets.extra", "tf_serving_warmup_requests")
LABELED_KEYS_PATH = Path("assets.extra", "labeled_image_keys")  # 8 bytes of each labeled file's SHA-256
GRAPH_FILE = "saved_model.pb"
VARIABLES_PATH = Path("variables", "variables")  # the prefix of the checkpoint files
_STALE_SECONDS = 24 * 3600


class _Stages(NamedTuple):
    """The signatures that each run one stage of a prediction, so that a faster runtime can replace `extract`."""

    decode: str = "stage_decode"
    resize: str = "stage_resize"
    extract: str = "stage_extract"
    classify: str = "stage_classify"


STAGES = _Stages()


def list_versions(model_directory: Path) -> dict[int, Path]:
    """The subdirectories of `model_directory` that are named by a number."""
    return {int(path.name): path for path in _list_numbered_paths(model_directory) if path.is_dir()}


def resolve_version(directory: Path) -> Path:
    """`directory` if it is a version, or else its newest version."""
    if (directory / GRAPH_FILE).exists():
        return directory
    if not (versions := list_versions(directory)):
        raise SelfJigError(f"There is no model in {directory}. `selfjig fewshot` makes one.")
    return versions[max(versions)]


def check_writable(model_directory: Path) -> None:
    """Fails now if `publish_version` would fail later for a reason that is already known."""
    if (model_directory / GRAPH_FILE).exists():
        raise SelfJigError(f"{model_directory} is a version of a model. Pass its parent, {model_directory.parent}")
    if not is_writable(model_directory):
        raise SelfJigError(f"Cannot write a model into {model_directory}: it is not a writable directory.")


def publish_version(model_directory: Path, write: Callable[[Path], object]) -> Path:
    """Has `write` fill a hidden directory, and renames that to the next free number. No version is ever replaced."""
    check_writable(model_directory)
    model_directory.mkdir(parents=True, exist_ok=True)
    for temporary_path in model_directory.glob(f"{TEMPORARY_PREFIX}*"):  # left by killed exports
        with suppress(FileNotFoundError):
            if time.time() - temporary_path.stat().st_mtime > _STALE_SECONDS:
                shutil.rmtree(temporary_path, ignore_errors=True)
    temporary_path = model_directory / f"{TEMPORARY_PREFIX}{uuid.uuid4().hex[:12]}"
    try:
        write(temporary_path)
        sync_directory(temporary_path)
        while True:
            version = model_directory / str(
                max((int(path.name) for path in _list_numbered_paths(model_directory)), default=0) + 1
            )
            try:
                return temporary_path.rename(version)
            except OSError as error:  # renaming onto a directory with files in it fails, so a concurrent export is safe
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise
    finally:
        shutil.rmtree(temporary_path, ignore_errors=True)


def _list_numbered_paths(model_directory: Path) -> list[Path]:
    return (
        [path for path in model_directory.iterdir() if path.name.isascii() and path.name.isdigit()]
        if model_directory.is_dir()
        else []
    )

"""The `--out` directory of base training: locking it, and its checkpoint."""

import json
import shutil
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from filelock import FileLock, Timeout

from ..backbones import base, resnet
from ..backbones.registry import load_backbone
from ..errors import SelfJigError
from ..features.base_images import BASE_IMAGES_FILE
from ..storage import describe_differences, read_record, sync_directory, write_atomically, write_record

FORMAT = 1
RECORD_FILE = "run.json"
PLAIN_DIRECTORY = "plain"
LOG_DIRECTORY = "logs"
HISTORY_FILE = "history.csv"
CURVES_FILE = "curves.png"
_CHECKPOINT_PATH = Path("checkpoints", "last.safetensors")
# The extractor's record comes first: it is what marks a run as finished.
_RUN_FILES = (
    base.RECORD_FILE,
    base.WEIGHTS_FILE,
    PLAIN_DIRECTORY,
    LOG_DIRECTORY,
    HISTORY_FILE,
    CURVES_FILE,
    BASE_IMAGES_FILE,
    _CHECKPOINT_PATH.parent,
)
# Settings that a record may lack, and the value that its run had.
_RECORD_DEFAULTS = {"colour_jitter": 0.0, "turned_share": 0.0, "muon_decay": None}


def is_finished(directory: Path) -> bool:
    return (directory / base.RECORD_FILE).exists()


def read_run(directory: Path) -> dict[str, Any]:
    """The data and settings of the run in `directory`; empty if it holds none."""
    return _RECORD_DEFAULTS | read_record(directory / RECORD_FILE, FORMAT) if (directory / RECORD_FILE).exists() else {}


def load_mean_pooled_backbone(directory: Path) -> base.Backbone:
    """A run's robust or plain backbone as the paper uses it: with mean pooling, at the training size."""
    stored, run = load_backbone(directory), read_run(directory) or read_run(directory.parent)
    layout = {key: value for key, value in stored.layout.items() if key != resnet.RMS_POOLING}
    return replace(stored, layout=layout, size=run.get("size", stored.size))


def lock_run_directory(directory: Path, identity: dict[str, Any], overwrite: bool, stack: ExitStack) -> None:
    """Locks `directory` until `stack` closes, for a new run or for the unfinished one with this same `identity`."""
    directory.mkdir(parents=True, exist_ok=True)
    stored_run = read_run(directory)
    if not stored_run and any(not path.name.startswith(".") for path in directory.iterdir()):
        raise SelfJigError(f"{directory} holds files that train-base did not write. Choose another --out.")
    try:
        stack.enter_context(FileLock(directory / ".lock", timeout=0))
    except Timeout as error:
        raise SelfJigError(f"Another run is training in {directory}.") from error
    advice = "Choose another --out, or pass --overwrite to start again."
    is_same_run = not is_finished(directory) and not describe_differences(stored_run, identity)
    if overwrite and not is_same_run:
        for path in (directory / name for name in _RUN_FILES):
            if path.is_dir():
                shutil.rmtree(path)
            path.unlink(missing_ok=True)
    elif is_finished(directory):
        raise SelfJigError(f"{directory} holds a finished run. {advice}")
    elif (directory / _CHECKPOINT_PATH).exists() and (changes := describe_differences(stored_run, identity)):
        raise SelfJigError(f"{directory} holds an unfinished run with other data or settings: {changes}. {advice}")
    write_record(directory / RECORD_FILE, FORMAT, identity)
    (directory / _CHECKPOINT_PATH).parent.mkdir(exist_ok=True)


def save_checkpoint(directory: Path, step: int, state: list[np.ndarray], history: list[dict[str, Any]]) -> None:
    metadata = {"format": str(FORMAT), "step": str(step), "history": json.dumps(history)}
    with write_atomically(directory / _CHECKPOINT_PATH) as temporary_path:
        temporary_path.write_bytes(
            safetensors.numpy.save({str(index): np.array(value) for index, value in enumerate(state)}, metadata)
        )
        sync_directory(temporary_path.parent)


def load_checkpoint(directory: Path) -> tuple[int, list[np.ndarray], list[dict[str, Any]]] | None:
    """The step, state and history that were last saved. The state is positional."""
    if not (directory / _CHECKPOINT_PATH).exists():
        return None
    try:
        with safetensors.safe_open(directory / _CHECKPOINT_PATH, "numpy") as file:
            metadata = file.metadata()
            state = [file.get_tensor(str(index)) for index in range(len(file.keys()))]
    except safetensors.SafetensorError as error:
        raise SelfJigError(f"{directory / _CHECKPOINT_PATH} is damaged ({error}). Delete it to start again.") from error
    return int(metadata["step"]), state, json.loads(metadata["history"])


def delete_checkpoint(directory: Path) -> None:
    shutil.rmtree(directory / _CHECKPOINT_PATH.parent)

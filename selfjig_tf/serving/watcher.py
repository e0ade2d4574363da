"""Keeping the right version of a model loaded while its directory changes."""

import gc
import logging
from dataclasses import dataclass
from pathlib import Path

import tensorflow as tf
from tensorflow_serving.apis import prediction_log_pb2

from ..errors import SelfJigError
from .saved_model import DEFAULT_SIGNATURE, Session
from .versions import WARMUP_PATH, list_versions

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServedVersion:
    version: int
    session: Session


class VersionWatcher:
    """`served` is the newest version that loads, or `pinned_version`. It is replaced in one step and never unset.

    `ended_versions` maps each version that is no longer served, or never was, to its error (empty if it had none).
    """

    def __init__(self, model_directory: Path, pinned_version: int | None) -> None:
        self._model_directory, self._pinned_version = model_directory, pinned_version
        self._attempted_states: dict[int, object] = {}
        self.served: ServedVersion | None = None
        self.loading_version: int | None = None
        self.ended_versions: dict[int, str] = {}

    def poll_versions(self) -> None:
        directories = list_versions(self._model_directory)
        for version in sorted(directories, reverse=True):
            if self._pinned_version not in (None, version):
                continue
            # Files that have changed are retried: they may have been partly copied, or been exported again.
            state = sorted(
                (path, path.stat().st_size, path.stat().st_mtime_ns) for path in directories[version].rglob("*")
            )
            if self._attempted_states.get(version) != state:
                self._attempted_states[version] = state
                self._load_version(version, directories[version])
            if self.served and self.served.version == version:
                return

    def _load_version(self, version: int, directory: Path) -> None:
        self.loading_version = version
        try:
            session = _load_and_warm_up(directory)
        except SelfJigError as error:
            logger.warning("Version %d is broken and is not served. %s", version, error)
            self.ended_versions = {**self.ended_versions, version: str(error)}
        else:
            retired = {self.served.version: ""} if self.served else {}
            if self.served and self.served.version != version:
                del self._attempted_states[self.served.version]  # so that a rollback can load it
            self.served = ServedVersion(version, session)
            self.ended_versions = {
                old: error for old, error in {**self.ended_versions, **retired}.items() if old != version
            }
            logger.info("Serving version %d.", version)
        finally:
            self.loading_version = None
            gc.collect()  # a graph has reference cycles


def _load_and_warm_up(directory: Path) -> Session:
    session = Session(directory)
    try:
        for record in (
            tf.data.TFRecordDataset(str(directory / WARMUP_PATH)).as_numpy_iterator()
            if (directory / WARMUP_PATH).exists()
            else ()
        ):
            request = prediction_log_pb2.PredictionLog.FromString(record).predict_log.request
            name = request.model_spec.signature_name or DEFAULT_SIGNATURE
            (images,) = map(tf.make_ndarray, request.inputs.values())
            session.run_signature(name, images, list(session.signatures[name].outputs))
    except Exception as error:  # whatever fails here would fail real requests
        raise SelfJigError(f"The warmup requests in {directory} fail: {type(error).__name__}") from error
    return session

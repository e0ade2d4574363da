"""Running an exported model in a session, as TF-Serving does, with its extractor in the fastest runtime."""

import hashlib
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from ..config import ClientSettings
from ..devices import list_gpus
from ..errors import ImageError, SelfJigError
from ..features.extractor import Extractor
from ..images.convert import ImageSource
from ..images.memory import DECODE_BUDGET, estimate_decode_bytes
from ..images.validation import PER_IMAGE_EXTREMES, SampleFormat, parse_decode_error
from ..litert import MAX_INTERPRETERS, LiteModel, convert_function, find_cached_model, get_cached_model
from ..onednn import has_avx512, is_onednn_enabled
from ..storage import read_record
from .batching import BatchPredictor
from .predictor import Prediction, parse_outputs
from .stored_backbone import read_stored_backbone
from .versions import FORMAT, GRAPH_FILE, RECORD_FILE, STAGES

DEFAULT_SIGNATURE = "serving_default"
_FIRST_STAGES = {DEFAULT_SIGNATURE: STAGES.decode, "predict_pixels": STAGES.resize}
_CONCURRENT_BATCHES = MAX_INTERPRETERS + 1
_MAX_CHUNK_IMAGES = 16
_ACTIVATION_BYTES_PER_IMAGE = 8 * 2**20

# The loader that TensorFlow recommends instead rebuilds every function in Python, which the server does not do.
tf.get_logger().addFilter(lambda record: "Use `tf.saved_model.load` instead" not in record.getMessage())


class Session:
    """One version's graph and weights. It is thread-safe, and is closed when its last reference is dropped.

    `gpu_extractor` is set if it replaces the graph's extractor.
    """

    def __init__(self, directory: Path) -> None:
        has_gpu = bool(list_gpus())
        # With no config it has the process's visible GPUs, memory growth and soft placement.
        self._session = tf.compat.v1.Session(graph=tf.Graph())
        weakref.finalize(self, self._session.close)
        try:
            with self._session.graph.as_default():
                meta_graph = tf.compat.v1.saved_model.load(self._session, ["serve"], str(directory))
            has_stages = STAGES.extract in meta_graph.signature_def and (directory / RECORD_FILE).exists()
            self._lite_model = LiteModel(_convert_extractor(directory)) if has_stages and not has_gpu else None
            backbone = read_stored_backbone(directory) if has_stages and has_gpu else None
            self.gpu_extractor = Extractor(backbone) if backbone else None
        except Exception as error:  # a damaged file can fail in protobuf, in Python or in the runtime
            raise SelfJigError(f"Cannot load the model in {directory}: {_summarize_error(error)}") from error
        # Copies, so that the large MetaGraphDef is freed.
        self._all_signatures = {
            name: type(value).FromString(value.SerializeToString()) for name, value in meta_graph.signature_def.items()
        }
        self.signatures = {name: value for name, value in self._all_signatures.items() if name not in STAGES}
        # A graph without the 3-D path of backbones/resnet.py would run one image in oneDNN's reference kernel.
        ops = {op.name for op in meta_graph.meta_info_def.stripped_op_list.op}
        is_affected = "Conv2D" in ops and "Conv3D" not in ops and is_onednn_enabled() and not has_avx512()
        self._min_batch_size = 2 if is_affected and not (self._lite_model or has_gpu) else 1

    def run_signature(self, name: str, images: Any, output_names: Sequence[str]) -> dict[str, np.ndarray]:
        """`images` is a sequence of encoded files, or uint8 [N, H, W, 3]. It runs in chunks of bounded memory."""
        chunks = list(self.stream_chunks(name, images, output_names))
        return {output: np.concatenate([chunk[output] for chunk in chunks]) for output in output_names}

    def stream_chunks(self, name: str, images: Any, output_names: Sequence[str]) -> Iterator[dict[str, np.ndarray]]:
        for start, stop, byte_count in _split_by_memory(images):
            with DECODE_BUDGET.reserve(byte_count * self._min_batch_size):
                chunk = images[start:stop] if isinstance(images, np.ndarray) else np.array(images[start:stop], object)
                chunk = chunk.repeat(self._min_batch_size, axis=0) if len(chunk) < self._min_batch_size else chunk
                outputs = self._run_chunk(name, chunk, output_names)
                del chunk
            yield {output: values[: stop - start] for output, values in outputs.items()}

    def classify_features(self, features: np.ndarray, output_names: Sequence[str]) -> dict[str, np.ndarray]:
        return self._run_graph(STAGES.classify, features, output_names)

    def _run_chunk(self, name: str, images: np.ndarray, output_names: Sequence[str]) -> dict[str, np.ndarray]:
        if not (self._lite_model or self.gpu_extractor) or name not in _FIRST_STAGES:
            return self._run_graph(name, images, output_names)
        pixels = self._run_graph(_FIRST_STAGES[name], images, ["pixels"])["pixels"]
        return self.classify_features(self._extract_features(pixels), output_names)

    def _extract_features(self, pixels: np.ndarray) -> np.ndarray:
        if self.gpu_extractor:
            return self.gpu_extractor.runtime(pixels, is_bulk=False)
        assert self._lite_model
        return self._lite_model(pixels)["features"]

    def _run_graph(self, name: str, values: np.ndarray, output_names: Sequence[str]) -> dict[str, np.ndarray]:
        signature = self._all_signatures[name]
        (input_info,) = signature.inputs.values()
        fetches = {output: signature.outputs[output].name for output in output_names}
        return self._session.run(fetches, {input_info.name: values})


class LoadedModel(BatchPredictor):
    """An exported model. `record` describes how it was fitted."""

    def __init__(self, directory: Path) -> None:
        if not (directory / RECORD_FILE).exists():
            raise SelfJigError(f"{directory} is not a complete selfjig model: it has no {RECORD_FILE}.")
        super().__init__(ClientSettings.batch_images, 8 * ClientSettings.batch_bytes, _CONCURRENT_BATCHES)
        self.record = read_record(directory / RECORD_FILE, FORMAT)
        self.classes_ = np.array(self.record["classes"])
        self._session = Session(directory)
        self._output_names = [name for name in self._session.signatures[DEFAULT_SIGNATURE].outputs if name != "classes"]

    def stream(self, sources: Iterable[ImageSource]) -> Iterator[Prediction]:
        if not self._session.gpu_extractor:
            return super().stream(sources)

        def predict_features(features: np.ndarray) -> list[Prediction]:
            return parse_outputs(self._session.classify_features(features, self._output_names), self.record["classes"])

        return self._session.gpu_extractor.map_features(sources, predict_features, Prediction.create_failed)

    def get_sample_format(self, version: int | None = None) -> SampleFormat:
        return (
            SampleFormat.parse(**self.record["sample_format"]) if "sample_format" in self.record else PER_IMAGE_EXTREMES
        )

    def predict_batch(self, files: list[bytes]) -> tuple[list[Prediction], None]:
        try:
            outputs = self._session.run_signature(DEFAULT_SIGNATURE, files, self._output_names)
        except (tf.errors.InvalidArgumentError, tf.errors.ResourceExhaustedError) as error:
            raise ImageError(parse_decode_error(error.message) or _summarize_error(error)) from error
        return parse_outputs(outputs, self.record["classes"]), None


def _convert_extractor(directory: Path) -> Path:
    """The LiteRT file that fitting has cached on this machine, or else one converted from the version's own graph."""
    if path := find_cached_model(read_record(directory / RECORD_FILE, FORMAT)["extractor_fingerprint"]):
        return path
    # Keyed by content: a record could name any fingerprint. The index holds a checksum of each variable.
    digest = hashlib.sha256(
        (directory / GRAPH_FILE).read_bytes() + (directory / "variables/variables.index").read_bytes()
    )

    def convert() -> bytes:
        module = tf.saved_model.load(str(directory))
        return convert_function(module.signatures[STAGES.extract], module)

    return get_cached_model(digest.hexdigest(), convert)


def _split_by_memory(images: Any) -> Iterator[tuple[int, int, int]]:
    """(start, stop, estimated bytes) of consecutive chunks, each within half of the decode budget or of one image."""
    start = total = 0
    for index, image in enumerate(images):
        cost = _ACTIVATION_BYTES_PER_IMAGE + (
            estimate_decode_bytes(image) if isinstance(image, bytes) else image.nbytes
        )
        if index > start and (index - start == _MAX_CHUNK_IMAGES or total + cost > DECODE_BUDGET.capacity // 2):
            yield start, index, total
            start, total = index, 0
        total += cost
    yield start, len(images), total


def _summarize_error(error: BaseException) -> str:
    while isinstance(error.__context__, tf.errors.OpError):
        error = error.__context__  # the runtime's own message, which Python wraps in advice about checkpoints
    return (getattr(error, "message", None) or str(error) or type(error).__name__).strip().splitlines()[0]

"""The SavedModel: decoding, extractor, head and class names in one graph of stock ops."""

import hashlib
import io
import json
import shutil
from dataclasses import asdict
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow.experimental.numpy as tnp
from PIL import Image
from tensorflow_serving.apis import prediction_log_pb2

from ..backbones.base import Backbone
from ..errors import SelfJigError
from ..estimators.calibration import CalibratedModel
from ..estimators.transform import FeatureTransform
from ..features.runtimes import create_weight_module, trace_forward
from ..images.decode import resize_images
from ..images.loading import trace_decode
from ..storage import GRAPH_DIRECTORY, evict_cached_directories, get_cached_directory, write_record
from .messages import SAMPLE_FORMAT_SIGNATURE
from .parameters import convert_to_variables
from .stored_backbone import write_backbone_record
from .versions import (
    FORMAT,
    GRAPH_FILE,
    LABELED_KEYS_PATH,
    RECORD_FILE,
    STAGES,
    VARIABLES_PATH,
    WARMUP_PATH,
    publish_version,
)

_MAX_CACHED_GRAPHS = 32


def export_model(
    backbone: Backbone,
    model: CalibratedModel,
    classes: list[Any],
    labeled_keys: np.ndarray,
    model_directory: Path,
    record: dict[str, Any],
) -> Path:
    """Writes the next version under `model_directory`. `record` describes how the model was fitted."""

    def write_version(directory: Path) -> None:
        with tf.device("CPU:0"):
            _write_saved_model(backbone, model, list(map(str, classes)), directory)
        _write_warmup(directory / WARMUP_PATH)
        write_backbone_record(backbone, directory)
        (directory / LABELED_KEYS_PATH).write_bytes(labeled_keys.tobytes())
        write_record(directory / RECORD_FILE, FORMAT, {"selfjig": version("selfjig-tf"), "classes": classes, **record})

    try:
        return publish_version(model_directory, write_version)
    except (OSError, tf.errors.OpError) as error:
        reason = error.strerror if isinstance(error, OSError) else error.message.rpartition("; ")[2].split(" [Op")[0]
        raise SelfJigError(
            f"Cannot write a model into {model_directory}: {reason}. Earlier versions are untouched."
        ) from error


def _write_saved_model(backbone: Backbone, model: CalibratedModel, classes: list[str], directory: Path) -> None:
    """Tracing takes seconds, so the graph is cached, and a refit writes only the variables."""
    # A plain module and no XLA: a Keras model or a compiled function would load in Python and fail on the server.
    module = create_weight_module(backbone)
    model, module.parameters, structure = convert_to_variables(model)
    identity = [backbone.fingerprint, structure, classes, tf.__version__, _compute_source_digest()]

    def save_graph(graph_directory: Path) -> None:
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        with tf.device(None):
            tf.saved_model.save(
                module, str(graph_directory), _trace_signatures(backbone, module, model, classes), options
            )
        shutil.rmtree(graph_directory / "variables")

    name = f"{GRAPH_DIRECTORY}/{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}"
    graph_directory = get_cached_directory(name, save_graph)
    evict_cached_directories(graph_directory, _MAX_CACHED_GRAPHS)
    (directory / "variables").mkdir(parents=True)
    shutil.copyfile(graph_directory / GRAPH_FILE, directory / GRAPH_FILE)
    tf.train.Checkpoint(module).write(str(directory / VARIABLES_PATH))


@cache
def _compute_source_digest() -> str:
    """Of this package, whose code determines the graph."""
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def _trace_signatures(
    backbone: Backbone, module: tf.Module, model: CalibratedModel, classes: list[str]
) -> dict[str, Any]:
    spec, forward = backbone.decode_spec, trace_forward(backbone, module, None)
    normalize, pixel_spec = FeatureTransform(backbone.feature_dims), tf.TensorSpec([spec.size, spec.size, 3], tf.uint8)

    # Separate functions, so that the signatures share one copy of each.
    @tf.function(autograph=False)
    def decode_files(files: tf.Tensor) -> tf.Tensor:
        with tf.device("CPU:0"):  # a GPU cannot loop over strings
            return tf.map_fn(trace_decode(spec), files, fn_output_signature=pixel_spec)

    @tf.function(autograph=False)
    def classify_features(features: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = model.predict(features, tnp)
        return outputs | {
            "label": tf.gather(classes, tf.argmax(outputs["probabilities"], axis=1)),
            "confidence": tf.reduce_max(outputs["probabilities"], axis=1),
            # One row for each image, because the server's batching splits every output along the first axis.
            "classes": tf.tile([classes], [tf.shape(features)[0], 1]),
        }

    def embed_pixels(images: tf.Tensor) -> tf.Tensor:
        return forward(images)["features"]

    files, pixels = tf.TensorSpec([None], tf.string, "images"), tf.TensorSpec([None, None, None, 3], tf.uint8, "images")
    signatures = {
        "serving_default": (lambda images: classify_features(embed_pixels(decode_files(images))), files),
        "predict_pixels": (lambda images: classify_features(embed_pixels(resize_images(images, spec))), pixels),
        "embed": (lambda images: {"features": normalize(embed_pixels(decode_files(images)), tnp)}, files),
        # A client converts other formats itself, and asks how. The input only sets the batch size.
        SAMPLE_FORMAT_SIGNATURE: (
            lambda images: {"json": tf.fill(tf.shape(images), json.dumps(asdict(spec.sample_format)))},
            files,
        ),
        STAGES.decode: (lambda images: {"pixels": decode_files(images)}, files),
        STAGES.resize: (lambda images: {"pixels": resize_images(images, spec)}, pixels),
        STAGES.classify: (
            lambda features: classify_features(features),
            tf.TensorSpec([None, backbone.feature_count], name="features"),
        ),
    }
    return {STAGES.extract: trace_forward(backbone, module, 1)} | {
        name: tf.function(function, autograph=False).get_concrete_function(input_spec)
        for name, (function, input_spec) in signatures.items()
    }


def _write_warmup(path: Path) -> None:
    files = []
    for image_format in ("JPEG", "PNG"):
        buffer = io.BytesIO()
        Image.new("RGB", (32, 32), "grey").save(buffer, image_format)
        files.append(buffer.getvalue())
    log = prediction_log_pb2.PredictionLog()
    log.predict_log.request.model_spec.signature_name = "serving_default"
    log.predict_log.request.inputs["images"].CopyFrom(tf.make_tensor_proto(files, tf.string))
    path.parent.mkdir()
    with tf.io.TFRecordWriter(str(path)) as writer:
        writer.write(log.SerializeToString())

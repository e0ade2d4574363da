"""TF-Serving's PredictionService and ModelService, with its status codes."""

import math
import threading
from typing import Any, NoReturn

import grpc
import numpy as np
import tensorflow as tf
from grpc import StatusCode
from tensorflow_serving.apis import (
    get_model_metadata_pb2,
    get_model_status_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
)

from ..concurrency import CPU_COUNT
from ..images.validation import parse_decode_error
from .metrics import ServerMetrics
from .saved_model import DEFAULT_SIGNATURE
from .watcher import ServedVersion, VersionWatcher

_MAX_REQUEST_IMAGES = 1000
_MAX_ERROR_LENGTH = 1024
_STATUS_CODES = {code.value[0]: code for code in StatusCode}
_OUTPUT_FIELDS = {"O": (tf.string, "string_val"), "b": (tf.bool, "bool_val"), "f": (tf.float32, "float_val")}


class PredictionService(prediction_service_pb2_grpc.PredictionServiceServicer):
    """Requests are never merged, so one client's unreadable image cannot fail another's request."""

    def __init__(self, watcher: VersionWatcher, model_name: str, metrics: ServerMetrics) -> None:
        self._watcher, self._model_name, self._metrics = watcher, model_name, metrics
        self._running_chunks = threading.Semaphore(CPU_COUNT + 1)

    def Predict(self, request: Any, context: grpc.ServicerContext) -> Any:
        served, name = self._get_version(request, context), request.model_spec.signature_name or DEFAULT_SIGNATURE
        signature: Any = served.session.signatures.get(name)
        if signature is None or not signature.inputs:
            _abort(context, StatusCode.FAILED_PRECONDITION, f'Serving signature key "{name}" not found.')
        if set(request.inputs) != set(signature.inputs):
            _abort(context, StatusCode.INVALID_ARGUMENT, f"The inputs must be {sorted(signature.inputs)}.")
        output_names = list(request.output_filter or signature.outputs)
        if len(set(output_names)) < len(output_names) or not set(output_names) <= set(signature.outputs):
            message = f"output_filter may name each of {sorted(signature.outputs)} once."
            _abort(context, StatusCode.INVALID_ARGUMENT, message)
        chunks: list[dict[str, np.ndarray]] = []
        try:
            (input_name,) = signature.inputs
            images = _parse_images(request.inputs[input_name], signature.inputs[input_name], context)
            stream = served.session.stream_chunks(name, images, output_names)
            with self._metrics.record_runtime():
                while sum(len(chunk[output_names[0]]) for chunk in chunks) < len(images):
                    with self._running_chunks:
                        if not context.is_active():
                            _abort(context, StatusCode.CANCELLED, "The client cancelled the request.")
                        chunks.append(next(stream))
        except tf.errors.OpError as error:
            reason = parse_decode_error(error.message)
            _abort(
                context, _STATUS_CODES[error.error_code], f"assertion failed: [{reason}]" if reason else error.message
            )
        response = predict_pb2.PredictResponse(model_spec=self._build_model_spec(served, name))
        for output in output_names:
            _fill_tensor(response.outputs[output], np.concatenate([chunk[output] for chunk in chunks]))
        return response

    def GetModelMetadata(self, request: Any, context: grpc.ServicerContext) -> Any:
        if set(request.metadata_field) != {"signature_def"}:
            _abort(context, StatusCode.INVALID_ARGUMENT, "metadata_field must be signature_def.")
        served = self._get_version(request, context)
        response = get_model_metadata_pb2.GetModelMetadataResponse(model_spec=self._build_model_spec(served))
        signatures = get_model_metadata_pb2.SignatureDefMap(signature_def=served.session.signatures)
        response.metadata["signature_def"].Pack(signatures)
        return response

    def Classify(self, request: Any, context: grpc.ServicerContext) -> None:
        self._get_version(request, context)
        _abort(context, StatusCode.INVALID_ARGUMENT, "This model takes images, not tf.Examples. Use Predict.")

    Regress = Classify

    def _get_version(self, request: Any, context: grpc.ServicerContext) -> ServedVersion:
        spec, served = _validate_model_spec(request, self._model_name, context), self._watcher.served
        if spec.HasField("version_label"):
            _abort(context, StatusCode.INVALID_ARGUMENT, f"Unrecognized servable version label: {spec.version_label}")
        if served is None or (spec.HasField("version") and spec.version.value != served.version):
            _abort(context, StatusCode.NOT_FOUND, f"Servable not found for request: {_describe_servable(spec)}")
        return served

    def _build_model_spec(self, served: ServedVersion, signature_name: str = "") -> dict[str, Any]:
        return {"name": self._model_name, "version": {"value": served.version}, "signature_name": signature_name}


class ModelService(model_service_pb2_grpc.ModelServiceServicer):
    def __init__(self, watcher: VersionWatcher, model_name: str) -> None:
        self._watcher, self._model_name = watcher, model_name

    def GetModelStatus(self, request: Any, context: grpc.ServicerContext) -> Any:
        spec, watcher = _validate_model_spec(request, self._model_name, context), self._watcher
        states = {version: ("END", error) for version, error in watcher.ended_versions.items()}
        if (loading_version := watcher.loading_version) is not None:
            states[loading_version] = ("LOADING", "")
        if served := watcher.served:
            states[served.version] = ("AVAILABLE", "")
        if spec.HasField("version"):
            if (version := spec.version.value) not in states:
                _abort(context, StatusCode.NOT_FOUND, f"Could not find version {version} of model {self._model_name}.")
            states = {version: states[version]}
        response = get_model_status_pb2.GetModelStatusResponse()
        for version, (state, error) in sorted(states.items(), reverse=True):
            status = {"error_code": "UNKNOWN" if error else "OK", "error_message": error}
            response.model_version_status.add(version=version, state=state, status=status)
        return response


def _abort(context: grpc.ServicerContext, code: StatusCode, message: str) -> NoReturn:
    context.abort(code, message[:_MAX_ERROR_LENGTH])
    raise AssertionError("abort always raises")


def _describe_servable(spec: Any) -> str:
    return f"Specific({spec.name}, {spec.version.value})" if spec.HasField("version") else f"Latest({spec.name})"


def _validate_model_spec(request: Any, model_name: str, context: grpc.ServicerContext) -> Any:
    if not (name := request.model_spec.name):
        _abort(context, StatusCode.INVALID_ARGUMENT, "Missing ModelSpec, or its name.")
    if name != model_name:
        is_status = isinstance(request, get_model_status_pb2.GetModelStatusRequest)
        problem = (
            f"Could not find any versions of model {name}"
            if is_status
            else f"Servable not found for request: {_describe_servable(request.model_spec)}"
        )
        _abort(context, StatusCode.NOT_FOUND, f"{problem}. This server has {model_name!r}.")
    return request.model_spec


def _parse_images(tensor: Any, expected: Any, context: grpc.ServicerContext) -> Any:
    """A sequence of encoded files, which stay in the message until their chunk runs, or an array of pixels."""
    shape, expected_shape = [dim.size for dim in tensor.tensor_shape.dim], tf.TensorShape(expected.tensor_shape)
    content, problem = tensor.tensor_content, None
    if tensor.dtype != expected.dtype or min(shape, default=-1) < 0 or not expected_shape.is_compatible_with(shape):
        problem = f"The input must be {tf.as_dtype(expected.dtype).name} of shape {expected_shape}."
    elif shape[0] > _MAX_REQUEST_IMAGES or 0 in shape:
        problem = f"A request must hold 1 to {_MAX_REQUEST_IMAGES} images, none of them empty."
    # TensorFlow would repeat the last value to fill the shape, which lets a few bytes allocate gigabytes.
    elif math.prod(shape) > max(len(content), len(tensor.string_val), len(tensor.int_val)):
        problem = "The input has fewer values than its shape."
    elif len(tensor.string_val) > shape[0]:
        problem = "The input has more values than its shape."
    if problem:
        _abort(context, StatusCode.INVALID_ARGUMENT, f"{problem} Received shape: {shape}")
    if tensor.string_val:
        return tensor.string_val
    if tensor.dtype == tf.uint8.as_datatype_enum and len(content) == math.prod(shape):
        return np.frombuffer(content, np.uint8).reshape(shape)
    return tf.io.parse_tensor(tensor.SerializeToString(), tensor.dtype).numpy()


def _fill_tensor(tensor: Any, values: np.ndarray) -> None:
    """Uses the repeated fields, as the stock server does and its clients expect."""
    dtype, field = _OUTPUT_FIELDS[values.dtype.kind]
    tensor.dtype = dtype.as_datatype_enum
    tensor.tensor_shape.CopyFrom(tf.TensorShape(values.shape).as_proto())
    getattr(tensor, field).extend(values.ravel().tolist())

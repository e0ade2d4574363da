"""The few fields of TF-Serving's Predict messages that the client needs.

Importing the official classes imports all of TensorFlow. These live in a private descriptor pool, need only protobuf,
and are the same bytes on the wire.
"""

from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

PREDICT_METHOD = "/tensorflow.serving.PredictionService/Predict"
SAMPLE_FORMAT_SIGNATURE = "sample_format"
_FLOAT, _STRING, _BOOL = 1, 7, 10  # of tensorflow.DataType

# message -> field -> (number, type). A type in a list is repeated. A map is a repeated Entry on the wire.
_MESSAGES: dict[str, dict[str, tuple[int, Any]]] = {
    "Dim": {"size": (1, "int64")},
    "Shape": {"dim": (2, ["Dim"])},
    "Tensor": {
        "dtype": (1, "int32"),
        "tensor_shape": (2, "Shape"),
        "tensor_content": (4, "bytes"),
        "float_val": (5, ["float"]),
        "string_val": (8, ["bytes"]),
        "bool_val": (11, ["bool"]),
    },
    "Entry": {"key": (1, "string"), "value": (2, "Tensor")},
    "Version": {"value": (1, "int64")},
    "ModelSpec": {"name": (1, "string"), "version": (2, "Version"), "signature_name": (3, "string")},
    "Request": {"model_spec": (1, "ModelSpec"), "inputs": (2, ["Entry"])},
    "Response": {"outputs": (1, ["Entry"]), "model_spec": (2, "ModelSpec")},
}


def _build_message_classes() -> tuple[Any, Any]:
    descriptor = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="predict.proto", syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, (number, field_type) in fields.items():
            repeated = isinstance(field_type, list)
            field_type = field_type[0] if repeated else field_type
            field = message.field.add(
                name=name, number=number, label=descriptor.LABEL_REPEATED if repeated else descriptor.LABEL_OPTIONAL
            )
            if field_type in _MESSAGES:
                field.type, field.type_name = descriptor.TYPE_MESSAGE, f".{field_type}"
            else:
                field.type = getattr(descriptor, f"TYPE_{field_type.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    request, response = (
        message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in ("Request", "Response")
    )
    return request, response


_Request, _Response = _build_message_classes()


def encode_request(name: str, version: int | None, files: list[bytes], signature_name: str = "") -> bytes:
    """A serialized PredictRequest."""
    tensor = {"dtype": _STRING, "tensor_shape": {"dim": [{"size": len(files)}]}, "string_val": files}
    spec = {"name": name, "signature_name": signature_name, "version": None if version is None else {"value": version}}
    return _Request(model_spec=spec, inputs=[{"key": "images", "value": tensor}]).SerializeToString()


def decode_response(data: bytes) -> tuple[dict[str, np.ndarray], int]:
    """The float, string and bool outputs of a PredictResponse, and the model's version."""
    response = _Response.FromString(data)
    entries = [entry for entry in response.outputs if entry.value.dtype in (_FLOAT, _STRING, _BOOL)]
    return {entry.key: _parse_tensor(entry.value) for entry in entries}, response.model_spec.version.value


def _parse_tensor(tensor: Any) -> np.ndarray:
    shape = [dim.size for dim in tensor.tensor_shape.dim]
    content = tensor.tensor_content
    if tensor.dtype == _STRING:
        values = np.array(_unpack_strings(content, int(np.prod(shape))) if content else list(tensor.string_val), object)
    else:
        dtype, repeated_values = ("<f4", tensor.float_val) if tensor.dtype == _FLOAT else ("?", tensor.bool_val)
        values = np.frombuffer(content, dtype) if content else np.array(repeated_values, dtype)
    return values.reshape(shape)


def _unpack_strings(content: bytes, count: int) -> list[bytes]:
    """TensorFlow packs strings as all their lengths, each a varint, and then all their bytes."""
    lengths, offset = [], 0
    for _ in range(count):
        length = shift = 0
        while True:
            length |= (content[offset] & 0x7F) << shift
            offset, shift = offset + 1, shift + 7
            if content[offset - 1] < 0x80:
                break
        lengths.append(length)
    ends = offset + np.cumsum(lengths)
    return [content[end - length : end] for end, length in zip(ends, lengths, strict=True)]

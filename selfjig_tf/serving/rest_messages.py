"""TF-Serving's JSON for Predict, to and from the messages of its gRPC API. Invalid JSON raises ValueError."""

import base64
import json
from typing import Any

import numpy as np
import tensorflow as tf

# A parsed value takes up to 100 bytes, however short its text.
_MAX_JSON_VALUES = 10_000_000


def parse_predict_json(body: bytes, request: Any) -> bool:
    """Fills the PredictRequest `request`, and returns whether `body` has the row format."""
    if sum(map(body.count, (b",", b"[", b"{"))) > _MAX_JSON_VALUES:
        raise ValueError(f"The request has more than {_MAX_JSON_VALUES} JSON values. Send image files as base64.")
    content = json.loads(body)
    if not isinstance(content, dict) or ("instances" in content) == ("inputs" in content):
        raise ValueError("The request must be a JSON object with exactly one of 'instances' and 'inputs'.")
    request.model_spec.signature_name = content.get("signature_name", "")
    if is_row_format := "instances" in content:
        rows = content["instances"]
        if not isinstance(rows, list) or not rows:
            raise ValueError("'instances' must be a non-empty list.")
        if _is_named(rows[0]) and any(not _is_named(row) or row.keys() != rows[0].keys() for row in rows):
            raise ValueError("Every instance must have the same keys.")
        inputs: Any = {name: [row[name] for row in rows] for name in rows[0]} if _is_named(rows[0]) else rows
    else:
        inputs = content["inputs"]
    for name, values in (inputs if _is_named(inputs) else {"images": inputs}).items():
        request.inputs[name].CopyFrom(_parse_tensor(values))
    return is_row_format


def format_predict_json(response: Any, is_row_format: bool) -> dict[str, Any]:
    outputs = {name: _format_tensor(tensor) for name, tensor in response.outputs.items()}
    if len(outputs) == 1:
        return {"predictions" if is_row_format else "outputs": next(iter(outputs.values()))}
    if not is_row_format:
        return {"outputs": outputs}
    return {"predictions": [dict(zip(outputs, row, strict=True)) for row in zip(*outputs.values(), strict=True)]}


def _is_named(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() != {"b64"}


def _parse_tensor(values: Any) -> Any:
    array = np.array(values, object)
    types = set(map(type, array.ravel()))
    if types == {int} and array.min() >= 0 and array.max() <= 255:
        return tf.make_tensor_proto(array.astype(np.uint8))
    if not types <= {str, dict} or any(map(_is_named, array.ravel())):
        raise ValueError('Images must be {"b64": ...} objects, or equally long lists of integers from 0 to 255.')
    files = [
        base64.b64decode(item["b64"], validate=True) if isinstance(item, dict) else item.encode()
        for item in array.ravel()
    ]
    return tf.make_tensor_proto(files, tf.string, array.shape)


def _format_tensor(tensor: Any) -> list[Any]:
    # `str` of a float32 gives the fewest digits that round-trip.
    values = [
        *map(bytes.decode, tensor.string_val),
        *tensor.bool_val,
        *(float(str(value)) for value in np.array(tensor.float_val, np.float32)),
    ]
    return np.array(values, object).reshape([dim.size for dim in tensor.tensor_shape.dim]).tolist()

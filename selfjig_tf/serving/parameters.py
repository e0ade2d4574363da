"""The fitted values of a model as variables, so that one traced graph serves every refit."""

from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from ..estimators.calibration import CalibratedModel
from ..estimators.config import GraphConfig

# The last axis of these has one entry for each reference image, and so changes with the pool.
_VARIABLE_LENGTH_FIELDS = ("references", "offsets", "inliers", "outliers")


def convert_to_variables(model: CalibratedModel) -> tuple[CalibratedModel, dict[str, tf.Variable], str]:
    """`model` with a variable for each float and array; those variables; and a description of all that stays fixed."""
    variables: dict[str, tf.Variable] = {}
    structure = []

    def convert(value: Any, path: str) -> Any:
        if is_dataclass(value) and not isinstance(value, GraphConfig | type):
            return replace(
                value,
                **{field.name: convert(getattr(value, field.name), f"{path}.{field.name}") for field in fields(value)},
            )
        if isinstance(value, tuple):
            return tuple(convert(item, f"{path}.{index}") for index, item in enumerate(value))
        if not isinstance(value, float | np.floating | np.ndarray):
            structure.append((path, value))
            return value
        shape = [*np.shape(value)[:-1], None] if path.endswith(_VARIABLE_LENGTH_FIELDS) else np.shape(value)
        variables[path] = tf.Variable(np.asarray(value, np.float32), trainable=False, shape=shape)
        structure.append((path, shape))
        return variables[path]

    return convert(model, "model"), variables, repr(structure)

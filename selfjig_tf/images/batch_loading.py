"""Decoding that keeps up with a GPU: one call for many small files, and the resize as matrix products on the device.

The resize takes two thirds of the host's time for such a file. The result is within one level of `load_pixels`.
"""

import contextlib
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import tensorflow as tf

from ..concurrency import cache_once
from ..errors import ImageError
from .decode import apply_orientation, compute_resampling_matrix, decode_unresized, round_to_uint8
from .formats import identify_unsupported_format, read_shape
from .loading import load_pixels_or_error
from .memory import DECODE_BUDGET
from .validation import DecodeSpec

# Above these, decoding takes so long that the overhead of one call for each file does not matter.
_MAX_SIDE, _MAX_FILE_BYTES = 1024, 2**20
_BYTES_PER_PADDED_PIXEL = 6  # the padded images, and their stacked copy


def load_batch(contents: Iterable[bytes | np.ndarray], spec: DecodeSpec, device: str) -> list[np.ndarray | ImageError]:
    """uint8 [size, size, 3] or an error for each of `contents`. A large one is dropped before the next is read."""
    results: dict[int, np.ndarray | ImageError] = {}
    files: dict[int, bytes] = {}
    shapes = []
    for index, content in enumerate(contents):
        if isinstance(content, bytes) and (shape := _read_small_shape(content)):
            files[index] = content
            shapes.append(shape)
        else:
            results[index] = load_pixels_or_error(content, spec)
    if len(files) > 1:
        with contextlib.suppress(tf.errors.InvalidArgumentError, tf.errors.ResourceExhaustedError):
            results.update(
                zip(files, _load_files(list(files.values()), np.max(shapes, axis=0), spec, device), strict=True)
            )
    # After a failure, decoding each file alone identifies the unreadable ones.
    results |= {index: load_pixels_or_error(data, spec) for index, data in files.items() if index not in results}
    return [results[index] for index in range(len(results))]


def _read_small_shape(data: bytes) -> tuple[int, int] | None:
    shape = read_shape(data) if len(data) <= _MAX_FILE_BYTES else None
    return shape if shape and max(shape) <= _MAX_SIDE and not identify_unsupported_format(data) else None


def _load_files(files: Sequence[bytes], padded_shape: np.ndarray, spec: DecodeSpec, device: str) -> list[np.ndarray]:
    with DECODE_BUDGET.reserve(len(files) * int(padded_shape.prod()) * _BYTES_PER_PADDED_PIXEL):
        with tf.device("CPU:0"):
            orientations, *resize_arguments = _trace_batch_decode(spec)(
                tf.constant(files), tf.constant(padded_shape, tf.int32)
            )
        with tf.device(device):
            squares = _resize_padded(*resize_arguments).numpy()
    with tf.device("CPU:0"):
        return [
            square if orientation == 1 else apply_orientation(square, orientation).numpy()
            for square, orientation in zip(squares, orientations.numpy(), strict=True)
        ]


@cache_once
def _trace_batch_decode(spec: DecodeSpec) -> Callable[..., tuple[tf.Tensor, ...]]:
    """From files [N] and the largest [height, width] to their orientations and the arguments of `_resize_padded`."""

    def decode_files(files: tf.Tensor, padded_shape: tf.Tensor) -> tuple[tf.Tensor, ...]:
        def decode_and_pad(data: tf.Tensor) -> tuple[tf.Tensor, ...]:
            pixels, orientation = decode_unresized(data, spec)
            shape = tf.shape(pixels)[:2]
            padding = tf.stack([[0, 0], (padded_shape - shape) * [1, 3]], axis=1)
            return tf.pad(tf.reshape(pixels, [shape[0], -1]), padding), shape, orientation

        def compute_padded_matrix(side: tf.Tensor) -> tf.Tensor:
            matrix = compute_resampling_matrix(side, spec.size, spec.interpolation, antialias=True)
            return tf.pad(matrix, [[0, 0], [0, tf.reduce_max(padded_shape) - side]])

        images, shapes, orientations = tf.map_fn(
            decode_and_pad, files, fn_output_signature=(tf.uint8, tf.int32, tf.int64)
        )
        sides, matrix_indices = tf.unique(tf.reshape(shapes, [-1]), tf.int64)
        matrices = tf.map_fn(compute_padded_matrix, sides, fn_output_signature=tf.float32)
        return orientations, images, matrices, tf.reshape(matrix_indices, [-1, 2])

    with tf.device("CPU:0"):
        function = tf.function(decode_files, autograph=False)
        return function.get_concrete_function(tf.TensorSpec([None], tf.string), tf.TensorSpec([2], tf.int32))


@tf.function(
    autograph=False,
    input_signature=[
        tf.TensorSpec([None] * 3, tf.uint8),
        tf.TensorSpec([None] * 3),
        tf.TensorSpec([None, 2], tf.int64),
    ],
)
def _resize_padded(images: tf.Tensor, matrices: tf.Tensor, matrix_indices: tf.Tensor) -> tf.Tensor:
    """`images` [N, H, W * 3] to uint8 [N, size, size, 3]. Each image has the indices of its two `matrices`."""
    values, count, size = tf.cast(images, tf.float32), tf.shape(images)[0], tf.shape(matrices)[1]
    for indices in tf.unstack(matrix_indices, axis=1):  # each pass resamples the rows, and swaps rows and columns
        values = tf.gather(matrices[..., : tf.shape(values)[1]], indices) @ values
        values = tf.reshape(tf.transpose(tf.reshape(values, [count, size, -1, 3]), [0, 2, 1, 3]), [count, -1, size * 3])
    return tf.reshape(round_to_uint8(values), [count, size, size, 3])

"""Running the graph's decoder on one image at a time, so that an unreadable one can be named."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from ..concurrency import cache_once, map_concurrently
from ..errors import ImageError, UnreadableImageError
from ..progress import track_progress
from .convert import ImageSource, convert_to_pixels, encode_for_graph, get_source_name, read_source
from .decode import decode_image, resize_images
from .memory import DECODE_BUDGET, estimate_decode_bytes
from .validation import DecodeSpec, parse_decode_error


def load_pixels(source: ImageSource, spec: DecodeSpec) -> np.ndarray:
    """uint8 [size, size, 3], exactly as the SavedModel decodes this image. Raises ImageError."""
    content = read_source(source)
    if isinstance(content, np.ndarray):
        content = convert_to_pixels(content, lambda: spec.sample_format)
        is_resized = content.shape[:2] == (spec.size, spec.size)
        return content if is_resized else _trace_resize(spec)(tf.constant(content[None]))[0].numpy()
    data = encode_for_graph(content, lambda: spec.sample_format)
    try:
        with DECODE_BUDGET.reserve(estimate_decode_bytes(data)):
            return trace_decode(spec)(tf.constant(data)).numpy()
    except (tf.errors.InvalidArgumentError, tf.errors.ResourceExhaustedError) as error:
        raise ImageError(parse_decode_error(error.message) or "damaged image") from error


def load_pixels_or_error(source: ImageSource, spec: DecodeSpec) -> np.ndarray | ImageError:
    try:
        return load_pixels(source, spec)
    except ImageError as error:
        return ImageError(str(error))  # without the traceback, which holds the file's bytes


def stream_pixels(sources: Sequence[ImageSource], spec: DecodeSpec, title: str | None = None) -> Iterator[np.ndarray]:
    """`load_pixels` for each source, in threads. Raises UnreadableImageError."""

    def load_or_raise(index: int) -> np.ndarray:
        try:
            return load_pixels(sources[index], spec)
        except ImageError as error:
            raise UnreadableImageError(f"Cannot read {get_source_name(sources[index], index)}: {error}") from error

    return track_progress(map_concurrently(load_or_raise, range(len(sources))), title, len(sources))


@cache_once
def trace_decode(spec: DecodeSpec) -> Callable[[tf.Tensor], tf.Tensor]:
    """`decode_image`, for other graphs too: tracing it takes about a second."""
    return _trace_on_cpu(lambda data: decode_image(data, spec), tf.TensorSpec([], tf.string))


@cache_once
def _trace_resize(spec: DecodeSpec) -> Callable[[tf.Tensor], tf.Tensor]:
    return _trace_on_cpu(lambda pixels: resize_images(pixels, spec), tf.TensorSpec([None, None, None, 3], tf.uint8))


def _trace_on_cpu(
    function: Callable[[tf.Tensor], tf.Tensor], input_spec: tf.TensorSpec
) -> Callable[[tf.Tensor], tf.Tensor]:
    """A GPU would be waited for after each of the many small ops."""

    def run_on_cpu(value: tf.Tensor) -> tf.Tensor:
        with tf.device("CPU:0"):
            return function(value)

    with tf.init_scope():  # the result is cached, and the first caller may be tracing another graph
        return tf.function(run_on_cpu, autograph=False).get_concrete_function(input_spec)

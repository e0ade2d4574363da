"""From JPEG or PNG bytes to a backbone's input. The same ops run in fitting and in the SavedModel."""

from collections.abc import Callable
from functools import partial

import tensorflow as tf

from . import headers
from .validation import (
    JPEG_MAGIC,
    MAX_BYTES,
    MAX_INTERMEDIATE_SIDE,
    MAX_PIXELS,
    MAX_PIXELS_PER_BYTE,
    MAX_SAMPLE_SIDE,
    OUTLIER_FRACTION,
    PNG_MAGIC,
    TOO_MANY_BYTES,
    TOO_MANY_PIXELS,
    WHITE_LEVELS,
    DecodeSpec,
)

_JPEG_RATIOS = (1, 2, 4, 8)
_END_OF_IMAGE = b"\xff\xd9"
_PROBE_BYTES = bytes(range(1, 255)) * 4


def decode_image(data: tf.Tensor, spec: DecodeSpec) -> tf.Tensor:
    """uint8 [size, size, 3] from one file's bytes: EXIF-oriented, composited over white, and resized uncropped."""
    pixels, orientation = decode_unresized(data, spec)
    # Orienting the resized square is equivalent to orienting the photo, and much cheaper.
    square = apply_orientation(resize_images(pixels[None], spec)[0], orientation)
    return tf.ensure_shape(square, [spec.size, spec.size, 3])


def decode_unresized(data: tf.Tensor, spec: DecodeSpec) -> tuple[tf.Tensor, tf.Tensor]:
    """uint8 [H, W, 3], at most as large as the header says, and the EXIF orientation that is still to be applied."""
    data = _assert_all(
        data,
        (tf.strings.length(data) <= MAX_BYTES, TOO_MANY_BYTES),
        (is_decodable(data), "the model reads only JPEG and PNG; convert other formats, as `selfjig predict` does"),
    )
    return tf.cond(
        _starts_with(data, JPEG_MAGIC),
        lambda: (_decode_jpeg(data, spec.size), headers.read_jpeg_orientation(data)),
        lambda: (_decode_png(data, spec.sample_format.value_range), headers.read_png_orientation(data)),
    )


def resize_images(pixels: tf.Tensor, spec: DecodeSpec) -> tf.Tensor:
    """uint8 [N, H, W, 3] to uint8 [N, size, size, 3]."""
    shape = [spec.size, spec.size]
    resized = tf.cond(
        tf.reduce_all(tf.shape(pixels)[1:3] == spec.size),
        lambda: pixels,
        lambda: round_to_uint8(tf.cast(tf.image.resize(pixels, shape, spec.interpolation, antialias=True), tf.float32)),
    )
    return tf.ensure_shape(resized, [None, *shape, 3])


def compute_resampling_matrix(input_side: int | tf.Tensor, output_side: int, method: str, antialias: bool) -> tf.Tensor:
    """[output_side, input_side]: `tf.image.resize` along one axis. GPUs, XLA and LiteRT lack that op."""
    with tf.device("CPU:0"):
        identity = tf.eye(input_side)[..., None]
        return tf.image.resize(identity, [output_side, input_side], method, antialias=antialias)[..., 0]


def is_decodable(data: tf.Tensor) -> tf.Tensor:
    return _starts_with(data, JPEG_MAGIC) | _starts_with(data, PNG_MAGIC)


def _starts_with(data: tf.Tensor, magic: bytes) -> tf.Tensor:
    return tf.strings.substr(data, 0, len(magic)) == magic


def round_to_uint8(values: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.clip_by_value(values + 0.5, 0, 255), tf.uint8)


def _assert_all(data: tf.Tensor, *assertions: tuple[tf.Tensor, str]) -> tf.Tensor:
    """`data`, with a control dependency on every (condition, message). The first failure gives the message."""
    conditions = tf.stack([condition for condition, _ in assertions])
    message = tf.gather([message for _, message in assertions], tf.argmin(tf.cast(conditions, tf.int32)))
    with tf.control_dependencies([tf.raw_ops.Assert(condition=tf.reduce_all(conditions), data=[message])]):
        return tf.identity(data)


def _assert_pixel_limits(data: tf.Tensor, height: tf.Tensor, width: tf.Tensor) -> tf.Tensor:
    pixel_count = tf.cast(height, tf.float64) * tf.cast(width, tf.float64)
    capacity = tf.cast(tf.strings.length(data), tf.float64) * MAX_PIXELS_PER_BYTE
    return _assert_all(
        data,
        (pixel_count <= MAX_PIXELS, TOO_MANY_PIXELS),
        (pixel_count <= capacity, "the file is too short for the size in its header"),
    )


def _decode_jpeg(data: tf.Tensor, size: int) -> tf.Tensor:
    has_end_marker = _read_suffix(data, 2) == _END_OF_IMAGE
    data = tf.cond(has_end_marker, lambda: data, lambda: _terminate_jpeg(data))
    shape = tf.io.extract_jpeg_shape(data)
    data = _assert_pixel_limits(data, shape[0], shape[1])
    # libjpeg can skip detail that the resize would discard. The margin leaves the resize enough to antialias.
    is_reducible = tf.reduce_min(shape[:2]) >= [size * ratio * 3 // 2 for ratio in _JPEG_RATIOS[1:]]
    ratio_index = tf.reduce_sum(tf.cast(is_reducible, tf.int32))

    def decode(content: tf.Tensor) -> tf.Tensor:
        options = {"channels": 3, "dct_method": "INTEGER_ACCURATE"}
        decoders = [partial(tf.io.decode_jpeg, content, ratio=ratio, **options) for ratio in _JPEG_RATIOS]
        return tf.switch_case(ratio_index, decoders)

    def assert_complete() -> tf.Tensor:
        # Bytes before the end marker are ignored after a complete scan, and are decoded after a truncated one.
        padded = tf.strings.join([tf.strings.substr(data, 0, tf.strings.length(data) - 2), _PROBE_BYTES, _END_OF_IMAGE])
        return _assert_all(pixels, (tf.reduce_all(decode(padded) == pixels), "damaged or truncated JPEG file"))

    # libjpeg reports no error for missing data: it leaves baseline rows gray and progressive images blurred.
    pixels = decode(data)
    row = tf.gather(pixels, tf.shape(pixels)[0] * 9 // 10)
    is_gray = tf.reduce_all(row == 128) | tf.reduce_all(row == 64)  # the second in CMYK files
    is_suspect = is_gray | headers.has_unfinished_scans(data, has_end_marker)
    return tf.cond(is_suspect, assert_complete, lambda: pixels)


def _read_suffix(data: tf.Tensor, length: int) -> tf.Tensor:
    return tf.strings.substr(data, tf.maximum(tf.strings.length(data) - length, 0), length)


def _terminate_jpeg(data: tf.Tensor) -> tf.Tensor:
    """Removes the padding of an interrupted download or write, and appends the end marker."""

    def strip_padding() -> tf.Tensor:
        octets = tf.io.decode_raw(data, tf.uint8)[::-1]
        return tf.strings.substr(data, 0, tf.size(octets) - tf.argmax(octets != octets[0], output_type=tf.int32))

    is_padded = tf.reduce_any(_read_suffix(data, 64) == [bytes(64), b"\xff" * 64])
    return tf.strings.join([tf.cond(is_padded, strip_padding, lambda: data), _END_OF_IMAGE])


def _decode_png(data: tf.Tensor, value_range: tuple[float, float] | None) -> tf.Tensor:
    height, width, bit_depth = headers.read_png_header(data)
    data = _assert_pixel_limits(data, height, width)
    # TensorFlow fills the missing alpha of a 1-, 2- or 4-bit PNG with 1, 3 or 15 instead of 255.
    composite = partial(_composite_over_white, alpha_filler=tf.cast(2 ** tf.minimum(bit_depth, 8) - 1, tf.uint8))

    def decode_16_bits() -> tf.Tensor:
        """The graph's form of `Raster.select_range` and `Raster.scale_rows`."""
        rgba, levels = tf.io.decode_png(data, 4, tf.uint16), tf.constant(WHITE_LEVELS, tf.float32)
        sample = tf.cast(rgba[:: height // MAX_SAMPLE_SIDE + 1, :: width // MAX_SAMPLE_SIDE + 1, :3], tf.float32)
        sample = tf.reshape(sample, [-1])
        sample = sample[sample < levels[-1]]
        is_covering = tf.reduce_mean(tf.cast(sample[:, None] > levels, tf.float32), 0) <= OUTLIER_FRACTION
        low, high = value_range or (0.0, tf.reduce_min(tf.where(is_covering, levels, levels[-1])))
        corners = tf.gather(tf.gather(rgba, [0, height - 1]), [0, width - 1], axis=1)[..., :3]
        has_no_data = (high < levels[-1] / 2) & (tf.reduce_max(corners) == 65535)
        has_no_data &= tf.reduce_max(sample) > tf.reduce_min(sample)
        fill_value = tf.where(has_no_data, tf.reduce_mean(tf.clip_by_value(sample, low, high)), levels[-1])

        def convert_strip(strip: tf.Tensor) -> tf.Tensor:
            rgb, alpha = tf.split(tf.cast(strip, tf.float32), [3, 1], axis=2)
            rgb = (tf.where(rgb == levels[-1], fill_value, rgb) - low) * (255 / (high - low))
            return composite(round_to_uint8(tf.concat([rgb, alpha / 257], axis=2)))

        return _map_strips(rgba, convert_strip)

    return tf.cond(bit_depth == 16, decode_16_bits, lambda: _map_strips(tf.io.decode_png(data, 4), composite))


def _map_strips(image: tf.Tensor, to_rgb: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    """`to_rgb(image)`. An image beyond `MAX_INTERMEDIATE_SIDE` is converted and box-filtered one strip at a time."""
    height, width = tf.unstack(tf.shape(image)[:2])
    factor_y, factor_x = ((side - 1) // MAX_INTERMEDIATE_SIDE + 1 for side in (height, width))
    is_large = factor_y * factor_x > 1
    row_count, output_width = tf.where(is_large, factor_y, height), width // factor_x

    def reduce_strip(rgb: tf.Tensor) -> tf.Tensor:
        row = tf.reduce_mean(tf.cast(rgb, tf.float32), 0)[: output_width * factor_x]
        return round_to_uint8(tf.reduce_mean(tf.reshape(row, [1, output_width, factor_x, 3]), 2))

    def convert_strip(index: tf.Tensor) -> tf.Tensor:
        rgb = to_rgb(image[index * row_count : (index + 1) * row_count])
        return tf.cond(is_large, lambda: reduce_strip(rgb), lambda: rgb)

    strips = tf.map_fn(convert_strip, tf.range(height // row_count), fn_output_signature=tf.uint8, infer_shape=False)
    return tf.reshape(strips, [-1, output_width, 3])


def _composite_over_white(rgba: tf.Tensor, alpha_filler: tf.Tensor) -> tf.Tensor:
    rgb, alpha = rgba[..., :3], rgba[..., 3:]
    return tf.cond(
        (tf.reduce_min(alpha) == 255) | tf.reduce_all(alpha == alpha_filler),
        lambda: rgb,
        lambda: 255 - tf.cast((tf.cast(255 - rgb, tf.uint16) * tf.cast(alpha, tf.uint16) + 127) // 255, tf.uint8),
    )


def apply_orientation(square: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    def reorient() -> tf.Tensor:
        transposed = tf.cond(orientation >= 5, lambda: tf.transpose(square, [1, 0, 2]), lambda: square)
        flips = [tf.reduce_any(orientation == [3, 4, 7, 8]), tf.reduce_any(orientation == [2, 3, 6, 7])]
        return tf.reverse(transposed, tf.where(flips)[:, 0])

    return tf.cond(orientation == 1, lambda: square, reorient)

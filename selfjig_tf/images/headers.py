"""Reading JPEG and PNG headers with stock TensorFlow ops, so that it happens inside the SavedModel too.

Reads past the end of the data give zeros and loops are bounded, so no bytes can make these functions fail or hang.
"""

from collections.abc import Callable

import tensorflow as tf

_MAX_SEGMENTS = 1024
_ORIENTATION_TAG = 0x0112
_START_OF_SCAN = 0xDA
_APP1 = 0xE1
_SHORT = 3

# (data, offset) -> (offset of the next segment or -1, offset of the EXIF block in this one or -1)
_SegmentParser = Callable[[tf.Tensor, tf.Tensor], tuple[tf.Tensor, tf.Tensor]]


def read_png_header(data: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """A PNG's height, width and bits per sample, as int64 scalars."""
    header = _read_bytes(data, 16, 9)
    return _parse_big_endian(header[4:8]), _parse_big_endian(header[:4]), header[8]


def read_jpeg_orientation(data: tf.Tensor) -> tf.Tensor:
    """A JPEG's EXIF orientation, 1 to 8; 1 where it has none."""
    return _find_orientation(data, 2, _parse_jpeg_segment)


def read_png_orientation(data: tf.Tensor) -> tf.Tensor:
    """A PNG's EXIF orientation, 1 to 8; 1 where none precedes the image data."""
    return _find_orientation(data, 8, _parse_png_chunk)


def has_unfinished_scans(data: tf.Tensor, has_end_marker: tf.Tensor) -> tf.Tensor:
    """Whether a JPEG may be progressive and truncated. Its last scan normally ends at the last coefficient and bit."""

    def check_last_scan() -> tf.Tensor:
        scan = _split_bytes(data, b"\xff\xda")[-1]
        last_coefficient, bit_positions = tf.unstack(
            _read_bytes(scan, tf.maximum(_read_bytes(scan, 1, 1)[0] - 2, 0), 2), 2
        )
        return ~has_end_marker | (last_coefficient < 63) | (bit_positions % 16 > 0)

    may_be_progressive = tf.size(_split_bytes(tf.strings.substr(data, 0, 2**17), b"\xff\xc2")) > 1
    return tf.cond(may_be_progressive, check_last_scan, lambda: tf.constant(False))


def _split_bytes(data: tf.Tensor, separator: bytes) -> tf.Tensor:
    return tf.raw_ops.StringSplitV2(input=[data], sep=separator).values


def _parse_jpeg_segment(data: tf.Tensor, offset: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    prefix, marker, high, low = tf.unstack(_read_bytes(data, offset, 4), num=4)
    # A marker may be padded with 0xFF.
    next_offset = offset + tf.where(marker == 0xFF, _to_int64(1), 2 + high * 256 + low)
    is_exif = (prefix == 0xFF) & (marker == _APP1) & (_read_string(data, offset + 4, 6) == b"Exif\0\0")
    return tf.where((prefix == 0xFF) & (marker != _START_OF_SCAN), next_offset, -1), tf.where(is_exif, offset + 10, -1)


def _parse_png_chunk(data: tf.Tensor, offset: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    marker = _read_string(data, offset + 4, 4)
    next_offset = offset + 12 + _parse_big_endian(_read_bytes(data, offset, 4))
    return tf.where((marker == b"IDAT") | (marker == b""), _to_int64(-1), next_offset), tf.where(
        marker == b"eXIf", offset + 8, -1
    )


def _find_orientation(data: tf.Tensor, start: int, parse_segment: _SegmentParser) -> tf.Tensor:
    _, exif_offset = tf.while_loop(
        lambda offset, exif_offset: (offset >= 0) & (exif_offset < 0),
        lambda offset, _: parse_segment(data, offset),
        (_to_int64(start), _to_int64(-1)),
        maximum_iterations=_MAX_SEGMENTS,
    )
    return tf.cond(exif_offset < 0, lambda: _to_int64(1), lambda: _parse_exif_orientation(data, exif_offset))


def _parse_exif_orientation(data: tf.Tensor, start: tf.Tensor) -> tf.Tensor:
    little_endian = _read_string(data, start, 2) == b"II"

    def parse_integer(octets: tf.Tensor) -> tf.Tensor:
        return _parse_big_endian(tf.where(little_endian, octets[..., ::-1], octets))

    directory = start + parse_integer(_read_bytes(data, start + 4, 4))
    count = tf.maximum(parse_integer(_read_bytes(data, directory, 2)), 1)
    entries = tf.reshape(_read_bytes(data, directory + 2, count * 12), [-1, 12])
    values = tf.where(
        parse_integer(entries[:, 2:4]) == _SHORT, parse_integer(entries[:, 8:10]), parse_integer(entries[:, 8:12])
    )
    is_orientation = (parse_integer(entries[:, :2]) == _ORIENTATION_TAG) & (values <= 8)
    return tf.maximum(tf.reduce_max(tf.where(is_orientation, values, 1)), 1)


def _to_int64(value: int | tf.Tensor) -> tf.Tensor:
    return tf.convert_to_tensor(value, tf.int64)


def _read_string(data: tf.Tensor, offset: int | tf.Tensor, count: int | tf.Tensor) -> tf.Tensor:
    return tf.strings.substr(
        data, tf.minimum(_to_int64(offset), tf.cast(tf.strings.length(data), tf.int64)), _to_int64(count)
    )


def _read_bytes(data: tf.Tensor, offset: int | tf.Tensor, count: int | tf.Tensor) -> tf.Tensor:
    """int64 [count]: the bytes from `offset` on."""
    octets = tf.io.decode_raw(_read_string(data, offset, count), tf.uint8, fixed_length=tf.cast(count, tf.int32))
    return tf.cast(octets, tf.int64)


def _parse_big_endian(octets: tf.Tensor) -> tf.Tensor:
    """Big-endian integers from the bytes on the last axis."""
    return tf.reduce_sum(octets * [256**power for power in reversed(range(octets.shape[-1]))], axis=-1)

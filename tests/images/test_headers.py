import numpy as np
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from selfjig_tf.errors import ImageError
from selfjig_tf.images import headers
from selfjig_tf.images.loading import load_pixels
from selfjig_tf.images.validation import DecodeSpec
from tests.factories import encode_image

READERS = {
    image_format: tf.function(reader, autograph=False).get_concrete_function(tf.TensorSpec([], tf.string))
    for image_format, reader in {"JPEG": headers.read_jpeg_orientation, "PNG": headers.read_png_orientation}.items()
}
KINDS = st.sampled_from(sorted(READERS))


def create_oriented_image(image_format, orientation, order="<", maker=""):
    exif = Image.Exif()
    exif.endian = order
    exif.update({0x010F: maker, 0x0112: orientation, 0x0131: "software"})
    return encode_image(np.zeros((6, 10, 3), np.uint8), image_format, exif=exif)


@given(KINDS, st.integers(0, 12), st.sampled_from("<>"), st.text("abc", max_size=300))
def test_the_orientation_that_pillow_writes_is_read(image_format, orientation, order, maker):
    results = READERS[image_format](tf.constant(create_oriented_image(image_format, orientation, order, maker)))
    assert results == (orientation if 1 <= orientation <= 8 else 1)


@given(st.integers(0, 5), st.binary(max_size=200))
def test_other_segments_and_padding_before_the_exif_block_are_passed_over(padding, other):
    data = create_oriented_image("JPEG", 6)
    segment = b"\xff\xe1" + (len(other) + 5).to_bytes(2) + b"xmp" + other
    assert READERS["JPEG"](tf.constant(data[:2] + segment + b"\xff" * padding + data[2:])) == 6


@given(st.integers(1, 300), st.integers(1, 300), st.sampled_from([np.uint8, np.uint16]))
def test_a_png_layout_is_read(height, width, dtype):
    layout = headers.read_png_header(tf.constant(encode_image(np.zeros((height, width), dtype), "PNG")))
    assert list(map(int, layout)) == [height, width, 8 * dtype().itemsize]


@settings(max_examples=400)
@given(KINDS, st.lists(st.tuples(st.integers(2, 130), st.integers(0, 255)), max_size=6), st.integers(0, 800))
def test_damaged_headers_never_break_the_reader(image_format, changes, length):
    data = bytearray(create_oriented_image(image_format, 6))
    for index, value in changes:
        data[index] = value
    data = bytes(data[:length])
    assert 1 <= READERS[image_format](tf.constant(data)) <= 8
    try:
        assert load_pixels(data, DecodeSpec(16)).shape == (16, 16, 3)
    except ImageError as error:
        assert "node" not in str(error)

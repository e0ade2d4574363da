from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from selfjig_tf.errors import ImageError
from selfjig_tf.images import batch_loading
from selfjig_tf.images.convert import read_source
from selfjig_tf.images.loading import load_pixels_or_error
from selfjig_tf.images.validation import DecodeSpec
from tests.factories import encode_image

SPEC = DecodeSpec(16)


def create_noise(*shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


def create_rotated_jpeg(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return encode_image(create_noise(20, 30, 3), "JPEG", exif=exif)


def assert_batch_equals_single_loads(contents, spec=SPEC):
    for content, result in zip(contents, batch_loading.load_batch(iter(contents), spec, "CPU:0"), strict=True):
        expected = load_pixels_or_error(content, spec)
        if isinstance(expected, ImageError):
            assert repr(result) == repr(expected)
        else:
            assert result.dtype == np.uint8
            np.testing.assert_allclose(result.astype(int), expected, atol=1)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_files_of_any_shape_and_orientation_are_decoded_in_one_call(monkeypatch, interpolation):
    files = [
        *map(create_rotated_jpeg, range(1, 9)),
        encode_image(create_noise(200, 120, 3), "JPEG"),  # decoded at a quarter of its size
        encode_image(create_noise(16, 16, 3), "PNG"),
        encode_image(create_noise(5, 300, 4), "PNG"),
        encode_image(create_noise(1, 1), "PNG"),
    ]
    monkeypatch.setattr(batch_loading, "load_pixels_or_error", None)
    assert_batch_equals_single_loads(files, DecodeSpec(16, interpolation))


def test_unreadable_files_fail_alone_and_other_inputs_keep_their_order():
    jpeg = encode_image(create_noise(64, 64, 3), "JPEG")
    others = [
        create_noise(9, 9, 3),
        encode_image(create_noise(9, 9), "BMP"),
        encode_image(create_noise(2, 2000), "PNG"),
    ]
    assert_batch_equals_single_loads([jpeg, *others, b"", create_rotated_jpeg(6)])
    assert_batch_equals_single_loads([jpeg, jpeg[: len(jpeg) // 2], *others, create_rotated_jpeg(6)])


def test_real_files_of_every_format_equal_single_loads(unpack_real_data):
    paths = sorted(path for path in Path(unpack_real_data("formats")).rglob("*") if path.is_file())
    contents = list(map(read_source, paths))
    assert_batch_equals_single_loads(
        [data for data in contents if isinstance(load_pixels_or_error(data, SPEC), np.ndarray)]
    )

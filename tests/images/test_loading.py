import struct
import subprocess
import sys
import zlib

import numpy as np
import pillow_heif
import pytest
import tensorflow as tf
from PIL import Image, ImageOps

from selfjig_tf.errors import ImageError
from selfjig_tf.estimators.transform import FeatureTransform
from selfjig_tf.features.extractor import Extractor
from selfjig_tf.images.decode import decode_image
from selfjig_tf.images.loading import load_pixels
from selfjig_tf.images.validation import DecodeSpec
from tests.factories import create_toy_image, encode_image

pillow_heif.register_heif_opener()
PHOTO = np.asarray(Image.fromarray(create_toy_image(6, np.random.default_rng(0))).resize((96, 64)))
# How a camera stores an upright picture under each orientation tag.
STORED = dict(enumerate([None, *(Image.Transpose(code) for code in (0, 3, 1, 5, 2, 6, 4))], 1))


def compute_pixel_error(source, expected, size=32):
    return np.abs(load_pixels(source, DecodeSpec(size)).astype(int) - load_pixels(expected, DecodeSpec(size))).mean()


def create_png_with_size(width, height):
    data = bytearray(encode_image(np.zeros((1, 1), np.uint8), "PNG"))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


def create_jpeg_with_size(width, height):
    data = encode_image(PHOTO, "JPEG", progressive=True)
    index = data.index(b"\xff\xc2") + 5
    return data[:index] + struct.pack(">HH", height, width) + data[index + 4 :]


def create_bmp_with_size(width, height):
    data = encode_image(PHOTO[:2, :2], "BMP")
    return data[:18] + struct.pack("<ii", width, height) + data[26:]


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF", "HEIF"])
def test_every_orientation_comes_out_upright(image_format):
    for orientation, transposition in STORED.items():
        stored, exif = Image.fromarray(PHOTO), Image.Exif()
        exif[0x0112] = orientation
        assert (
            compute_pixel_error(
                encode_image(
                    stored if transposition is None else stored.transpose(transposition),
                    image_format,
                    exif=exif.tobytes(),
                    quality=95,
                ),
                PHOTO,
            )
            < 4
        )


@pytest.mark.parametrize(
    ("image_format", "mode"),
    [("JPEG", "CMYK"), ("JPEG", "L"), ("PNG", "P"), ("BMP", "P"), ("GIF", "P"), ("PPM", "RGB")],
)
def test_color_modes_are_shown_as_pillow_shows_them(image_format, mode):
    image = Image.fromarray(PHOTO).convert(mode)
    assert compute_pixel_error(encode_image(image, image_format, quality=95), np.asarray(image.convert("RGB"))) < 3


@pytest.mark.parametrize("bits", [1, 2, 4])
def test_a_png_of_few_bits_is_opaque(bits):
    image = Image.fromarray(PHOTO).quantize(2**bits)
    assert compute_pixel_error(encode_image(image, "PNG", bits=bits), np.asarray(image.convert("RGB"))) == 0


@pytest.mark.parametrize("image_format", ["PNG", "WEBP", "TIFF"])
def test_transparency_is_laid_over_white(image_format):
    half_red = np.full((8, 8, 4), (255, 0, 0, 128), np.uint8)
    assert load_pixels(encode_image(half_red, image_format, lossless=True), DecodeSpec(16))[0, 0].tolist() == [
        255,
        127,
        127,
    ]


@pytest.mark.parametrize("image_format", ["PNG", "TIFF", "PPM"])
@pytest.mark.parametrize("bits", [10, 12, 14, 16])
def test_deep_images_keep_their_brightness(image_format, bits):
    gray = PHOTO[..., 0]
    assert (
        compute_pixel_error(encode_image(np.round(gray / 255 * (2**bits - 1)).astype(np.uint16), image_format), gray)
        < 1
    )


@pytest.mark.parametrize("order", "<>")
def test_a_color_tiff_that_uses_12_of_16_bits_is_not_black(order):
    pixels = np.round(PHOTO / 255 * 4095).astype(f"{order}u2").tobytes()
    tags = {256: 96, 257: 64, 258: 16, 259: 1, 262: 2, 273: 8, 277: 3, 278: 64, 279: len(pixels)}
    entries = b"".join(struct.pack(f"{order}HHII", tag, 4, 1, value) for tag, value in tags.items())
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(pixels))
    assert compute_pixel_error(head + pixels + struct.pack(f"{order}H", len(tags)) + entries + bytes(4), PHOTO) < 1


def test_a_large_jpeg_decoded_at_reduced_scale_looks_the_same():
    large = np.asarray(Image.fromarray(PHOTO).resize((1600, 1200)))
    assert compute_pixel_error(encode_image(large, "JPEG", quality=95), large) < 2


@pytest.mark.parametrize("image_format", ["BMP", "GIF", "WEBP", "TIFF"])
def test_the_graph_refuses_other_formats(image_format):
    with pytest.raises(tf.errors.InvalidArgumentError, match="only JPEG and PNG"):
        tf.function(decode_image, autograph=False)(tf.constant(encode_image(PHOTO, image_format)), DecodeSpec(16))


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty"),
        (b"hello", "not an image"),
        (encode_image(PHOTO, "JPEG")[:900], "truncated JPEG"),
        (encode_image(PHOTO, "PNG")[:200], "truncated PNG"),
        (encode_image(PHOTO, "BMP")[:200], "damaged"),
        (create_png_with_size(2**31 - 1, 2**31 - 1), "megapixels"),
        (create_png_with_size(15000, 15000), "too short"),
        (create_jpeg_with_size(60000, 60000), "megapixels"),
        (create_bmp_with_size(17000, 17000), "megapixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_reason(data, reason):
    with pytest.raises(ImageError, match=reason):
        load_pixels(data, DecodeSpec(16))


def test_an_oversized_file_is_refused_unread(tmp_path):
    with (tmp_path / "huge.jpg").open("wb") as file:
        file.truncate(300 * 2**20)
    with pytest.raises(ImageError, match="256 MiB"):
        load_pixels(tmp_path / "huge.jpg", DecodeSpec(16))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_tiny_file_that_claims_a_huge_size_is_refused_under_a_memory_cap(tmp_path):
    (tmp_path / "good").write_bytes(encode_image(PHOTO, "BMP"))
    for index, data in enumerate(
        create_file(side, side)
        for create_file in (create_png_with_size, create_jpeg_with_size)
        for side in (15000, 60000)
    ):
        (tmp_path / str(index)).write_bytes(data)
    (tmp_path / "4").write_bytes(create_bmp_with_size(60000, 60000))
    script = """
import resource
from selfjig_tf.images.loading import DecodeSpec, ImageError, load_pixels
load_pixels("good", DecodeSpec(16))
cap = int(open("/proc/self/statm").read().split()[0]) * 4096 + 200 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for name in "01234":
    try:
        load_pixels(name, DecodeSpec(16))
    except ImageError as error:
        print(error)
"""
    lines = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.splitlines()
    assert ["megapixels" in line or "too short" in line for line in lines] == [True] * 5


def render_with_pillow(path):
    image = ImageOps.exif_transpose(Image.open(path))
    if image.mode.startswith("I"):
        values = np.asarray(image)
        white = next(level for level in (255, 1023, 4095, 16383, 65535) if values.max() <= level)
        gray = np.round(values / white * 255).astype(np.uint8)
        return np.where(values == image.info.get("transparency", -1), 255, gray).astype(np.uint8)
    return np.asarray(image.convert("RGBA"))


def test_each_public_format_sample_matches_its_plain_equivalent(unpack_real_data, load_published):
    paths = sorted(path for path in unpack_real_data("formats").glob("*/*") if not path.name.startswith("LICENSE"))
    extractor = Extractor(load_published("resnet18", 64))
    plain = [encode_image(render_with_pillow(path), "PNG") for path in paths]
    read, expected = (
        FeatureTransform(extractor.backbone.feature_dims)(extractor.embed(each).raise_if_skipped().features)
        for each in (paths, plain)
    )
    cosines = (read * expected).sum(axis=1)
    assert len(paths) > 250
    assert {path.name: cosine for path, cosine in zip(paths, cosines, strict=True) if cosine < 0.99} == {}


@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
@pytest.mark.parametrize("size", [(9001, 50), (50, 9001)])
@pytest.mark.parametrize("mode", ["RGBA", "I;16"])
def test_an_image_converted_in_strips_matches_a_small_copy(image_format, size, mode):
    pixels = np.dstack([PHOTO, PHOTO[::-1, :, :1]]) if mode == "RGBA" else PHOTO[..., 0].astype(np.uint16) * 16
    large, small = (Image.fromarray(pixels).resize(shape, Image.Resampling.BILINEAR) for shape in (size, (128, 128)))
    assert compute_pixel_error(encode_image(large, image_format), encode_image(small, image_format)) < 1.5

import io
import shutil
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from selfjig_tf import Client, SelfJigClassifier, load
from selfjig_tf.config import ServerSettings
from selfjig_tf.data.directories import find_images
from selfjig_tf.errors import ImageError
from selfjig_tf.images.convert import convert_to_pixels
from selfjig_tf.images.loading import load_pixels
from selfjig_tf.images.validation import PER_IMAGE_EXTREMES, DecodeSpec, SampleFormat
from selfjig_tf.images.value_range import fit_sample_format
from selfjig_tf.serving.server import Server
from tests.factories import create_toy_image, encode_image

PHOTO = np.asarray(Image.fromarray(create_toy_image(6, np.random.default_rng(0))).resize((96, 96)))
GRAY = PHOTO[..., 0]


def encode_tiff(values, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, values, **options)
    return buffer.getvalue()


def set_corner(values, value, side=3):
    values = values.copy()
    values[:side, :side] = value
    return values


def compute_pixel_error(source, expected, **sample_format):
    spec = DecodeSpec(96, sample_format=SampleFormat(**sample_format))
    return np.abs(load_pixels(source, spec).astype(int) - load_pixels(expected, spec)).mean()


SCIENTIFIC_IMAGES = {
    "planar": (
        encode_tiff(PHOTO.transpose(2, 0, 1).astype(np.uint16) * 16, photometric="rgb", compression="lzw"),
        PHOTO,
    ),
    "12-bit color in JPEG 2000": (imagecodecs.jpeg2k_encode(PHOTO.astype(np.uint16) * 16, level=0), PHOTO),
    "12-bit color in PPM": (
        b"P6 %d %d 65535\n" % PHOTO.shape[1::-1] + (PHOTO.astype(int) * 16).astype(">u2").tobytes(),
        PHOTO,
    ),
    "big-endian": (encode_tiff(PHOTO.astype(np.uint16) * 4, byteorder=">"), PHOTO),
    "white is zero": (encode_tiff(255 - GRAY, photometric="miniswhite"), GRAY),
    "16-bit white is zero": (encode_tiff((255 - GRAY).astype(np.uint16) * 257, photometric="miniswhite"), GRAY),
    "float RGB": (encode_tiff(PHOTO / np.float32(255), photometric="rgb"), PHOTO),
    "float64": (encode_tiff(GRAY / 255), GRAY),
    "three gray bands": (encode_tiff(PHOTO, photometric="minisblack", planarconfig="contig"), PHOTO),
    "infrared tagged as alpha": (encode_tiff(np.dstack([PHOTO, GRAY[::-1]])), PHOTO),
    "infrared with a zero border": (encode_tiff(set_corner(np.dstack([PHOTO, GRAY]), 0, 60)), set_corner(PHOTO, 0, 60)),
    "opaque 12-bit alpha": (encode_tiff(np.dstack([PHOTO, GRAY * 0 + 255]).astype(np.uint16) * 16), PHOTO),
    "channels as pages": (encode_tiff(PHOTO.transpose(2, 0, 1), imagej=True, metadata={"axes": "CYX"}), PHOTO),
    "binary": (encode_tiff((GRAY > 128).astype(np.uint16) * 65535), (GRAY > 128).astype(np.uint8) * 255),
    "binary PNG": (encode_image((GRAY > 128).astype(np.uint16) * 65535, "PNG"), (GRAY > 128).astype(np.uint8) * 255),
    "malformed no-data tag": (encode_tiff(GRAY / 255, extratags=[(42113, "s", 0, "-1.#INF")]), GRAY),
    "float above one": (encode_tiff(set_corner(GRAY / 255, 1.02, 20)), set_corner(GRAY, 255, 20)),
    "hot pixel": (encode_tiff(set_corner(GRAY.astype(np.uint16) * 16, 60000)), GRAY),
    "hot pixel in a PNG": (encode_image(set_corner(GRAY.astype(np.uint16) * 16, 60000), "PNG"), GRAY),
    "NaN": (encode_tiff(set_corner(GRAY / 255, np.nan, 9)), GRAY),
    "untagged no-data": (encode_tiff(set_corner(GRAY.astype(np.int16) * 4, -32768, 9)), GRAY),
    "tagged no-data": (encode_tiff(set_corner(GRAY / 255, -7, 9), extratags=[(42113, "s", 0, "-7")]), GRAY),
}


@pytest.mark.parametrize("name", SCIENTIFIC_IMAGES)
def test_a_scientific_image_gives_its_picture(name):
    assert compute_pixel_error(*SCIENTIFIC_IMAGES[name]) < 1.5


@pytest.mark.parametrize(
    "options", [{"photometric": "minisblack", "planarconfig": "contig"}, {}], ids=["one page", "rows as pages"]
)
def test_many_bands_need_a_selection(options):
    data = encode_tiff(np.dstack([GRAY // 2, PHOTO[..., ::-1], GRAY]), **options)
    with pytest.raises(ImageError, match=r"5 bands.*--bands"):
        load_pixels(data, DecodeSpec(16))
    assert compute_pixel_error(data, PHOTO, bands=(4, 3, 2)) == 0


@pytest.mark.parametrize("encode", [encode_tiff, imagecodecs.png_encode, np.asarray])
def test_all_frames_share_one_range_that_outliers_do_not_change(encode):
    bright, dark = PHOTO.astype(np.uint16) * 16, PHOTO.astype(np.uint16) * 2
    frames = list(map(encode, [bright, set_corner(bright, 50000), set_corner(bright, 65535, 30), dark]))
    sample_format = fit_sample_format([encode_image(PHOTO, "JPEG"), *frames], SampleFormat())
    assert sample_format.value_range == (0, 4095)
    assert compute_pixel_error(frames[3], PHOTO // 8, value_range=(0, 4095)) < 1
    assert compute_pixel_error(frames[2], frames[2], value_range=(0, 4095)) == 0
    assert compute_pixel_error(frames[2], encode_tiff(set_corner(bright, 65535, 30)), value_range=(0, 4095)) < 0.5


@pytest.mark.parametrize("values", [GRAY * 1e-6, GRAY + 29000.0, GRAY * 4.0 - 600])
def test_a_narrow_or_negative_range_keeps_its_contrast(values):
    pixels = load_pixels(values, DecodeSpec(96, sample_format=fit_sample_format([values], SampleFormat())))
    assert np.ptp(pixels) > 150
    assert np.corrcoef(pixels[..., 0].ravel(), GRAY.ravel())[0, 1] > 0.99


def test_a_model_without_a_sample_format_scales_by_each_images_extremes():
    pixels = convert_to_pixels(encode_tiff(set_corner(GRAY.astype(np.uint16) * 16, 60000)), lambda: PER_IMAGE_EXTREMES)
    assert np.abs(pixels[9:, :, 0] - GRAY[9:] / 16).max() < 1
    released_model = Path(__file__).parents[1] / "released/38d802c/model"
    with Server(released_model, ServerSettings(port=0)) as server:
        assert (
            Client(server.address).get_sample_format() == load(released_model).get_sample_format() == PER_IMAGE_EXTREMES
        )


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_defective_frames_get_the_same_labels_locally_and_over_grpc_across_versions(base_result, dtype):
    rng, (scale, hot_value, no_data) = (
        np.random.default_rng(0),
        (16, 60000, 65535) if dtype == np.uint16 else (1 / 255, 900, -9999),
    )
    frames = [
        (create_toy_image(index % 3, rng).repeat(3, 0).repeat(3, 1) * float(scale)).astype(dtype) for index in range(27)
    ]
    files = [encode_tiff(frame, photometric="rgb") for frame in frames]
    defective = [set_corner(frame, hot_value, 1) for frame in frames[:3]]
    defective += [np.pad(frame, [(4, 4), (4, 4), (0, 0)], constant_values=no_data) for frame in frames[:3]]
    queries = [encode_tiff(frame, photometric="rgb") for frame in defective]
    queries += list(map(imagecodecs.png_encode, defective)) if dtype == np.uint16 else []
    SelfJigClassifier(base_result.extractor, jigsaws=0, value_range=(0, 1000 * scale)).fit(
        files[:3], list("abc")
    ).export("models")
    model = SelfJigClassifier(base_result.extractor, jigsaws=0).fit(files[:3], list("abc"), files[3:])
    with Server(Path("models"), ServerSettings(port=0, poll_seconds=999)) as server, Client(server.address) as client:
        client.predict(queries[:1])  # caches the first version's range
        version = model.export("models")
        server.watcher.poll_versions()
        assert model.predict(queries).tolist() == list("abc") * (len(queries) // 3)
        for predictor in (client, load(version)):
            np.testing.assert_allclose(predictor.predict_proba(queries), model.predict_proba(queries), atol=1e-3)


@pytest.mark.parametrize(
    ("data", "name"),
    [
        (bytes(128) + b"DICM" + bytes(99), "DICOM"),
        (imagecodecs.jpegxl_encode(PHOTO), "JPEG XL"),
        (encode_tiff(PHOTO, extratags=[(50706, "B", 4, (1, 4, 0, 0))]), "camera RAW"),
        (b"FUJIFILMCCD-RAW 0201", "camera RAW"),
        (imagecodecs.jpeg8_encode(PHOTO.astype(np.uint16) * 16, bitspersample=12), "12-bit JPEG"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsupported_image_is_listed_and_named(data, name):
    Path("IM0001").write_bytes(data)
    (path,) = find_images(["."])
    with pytest.raises(ImageError, match=f"{name}.* is not supported"):
        load_pixels(path, DecodeSpec(16))


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_is_read_without_its_end_marker_and_refused_without_half_its_data(progressive):
    noisy = (PHOTO + np.random.default_rng(0).normal(0, 9, PHOTO.shape)).clip(0, 255).astype(np.uint8)
    data = encode_image(noisy, "JPEG", quality=90, progressive=progressive)
    half = data[: len(data) * 2 // 5]
    for complete in (data[:-2], data + bytes(500), data + b"trailer"):
        assert compute_pixel_error(complete, data) == 0
    for truncated in (half, half + b"\xff\xd9", half + bytes(len(half)), half + b"\xff" * len(half)):
        with pytest.raises(ImageError, match="truncated JPEG"):
            load_pixels(truncated, DecodeSpec(96))


def test_a_complete_jpeg_with_a_gray_border_is_read():
    letterboxed = np.pad(PHOTO[:48], [(0, 48), (0, 0), (0, 0)], constant_values=128)
    assert compute_pixel_error(encode_image(letterboxed, "JPEG", quality=95), letterboxed) < 2


def test_a_webp_with_malformed_exif_is_read():
    assert compute_pixel_error(encode_image(PHOTO, "WEBP", lossless=True, exif=b"not a TIFF header"), PHOTO) == 0


def test_a_reencoded_labeled_image_is_left_out_of_the_score(toy_directory, tiny_extractor, run_command):
    for name in ("red", "blue"):
        shutil.copytree(toy_directory / name, f"test/{name}")
        Path("labeled", name).mkdir(parents=True)
        Image.open(shutil.move(f"test/{name}/00.png", f"labeled/{name}")).resize((40, 40)).save(
            f"test/{name}/copy.jpg", quality=70, subsampling=0
        )
    output = run_command("fewshot", "labeled", "--test=test", "--extractor", tiny_extractor, "--json").stdout
    assert output.count("copy.jpg") == 2

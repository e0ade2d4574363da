"""The cases of `input-cases` in ../shared/data, whose README states each result."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

from selfjig_tf import SelfJigError
from selfjig_tf.data.datasets import read_data
from selfjig_tf.images.loading import load_pixels
from selfjig_tf.images.validation import DecodeSpec


@pytest.fixture(scope="module")
def cases(unpack_real_data):
    return unpack_real_data("input-cases")


@pytest.mark.parametrize(
    ("location", "held_out_count", "has_pool"),
    [
        *((f"splits-{name}/data", 3, False) for name in ("three", "training-testing", "with-csv")),
        *((f"{name}/data", 0, True) for name in ("splits-flat-test", "splits-image-folders", "no-label-folder")),
        *((name, 0, False) for name in ("wrapper-folder/data", "splits-image-folders/data/train.csv")),
        *((name, 0, False) for name in ("csv-file-name/metadata.csv", "csv-filename-class/train.csv")),
        *((name, 0, False) for name in ("csv-no-extension/ids.csv", "csv-no-extension/renamed.csv")),
        ("jsonl/metadata.jsonl", 0, False),
    ],
)
def test_a_layout_or_table_gives_three_classes_of_two(cases, location, held_out_count, has_pool):
    data = read_data(cases / location)
    assert sorted(data.labels) == sorted(["ash", "birch", "cedar"] * 2)
    assert (len(data.held_out.paths) if data.held_out else 0, bool(data.pool)) == (held_out_count, has_pool)


@pytest.mark.parametrize(
    ("location", "cause"),
    [
        ("splits-with-masks/data", "train has only one class"),
        ("class-spelling/data", "'Ash', 'ash', 'ash '"),
        ("csv-upload-paths/export.csv", "no file /data/upload/1/0a1b2c3d-ash0.jpg.*'annotation_id', 'choice'"),
        ("zip/data.zip", "is an archive"),
        ("ok-xlsx/labels.xlsx", "CSV"),
    ],
)
def test_an_unusable_input_is_refused_with_the_cause(cases, location, cause):
    with pytest.raises(SelfJigError, match=cause):
        read_data(cases / location)


def test_each_readable_file_gives_its_picture(cases):
    patterns = ("tiff-*", "ok-tiff-*", "ok-jpeg", "jpeg-no-end-marker", "jpeg-short-tail", "exif-*", "png-large-text")
    errors = {}
    for path in (path for pattern in patterns for path in cases.glob(f"{pattern}/*") if path.stem != "13-bands"):
        pixels, expected = (load_pixels(each, DecodeSpec(64)) for each in (path, path.with_name("expected.png")))
        # Some files hold the picture in gray, and one scaled to a maximum of 1.
        variants = [expected, expected @ [[0.299], [0.587], [0.114]], expected * (255 / expected.max())]
        errors[path] = min(np.abs(pixels.astype(int) - variant).mean() for variant in variants)
    assert len(errors) > 40
    assert {path: error for path, error in errors.items() if error > 4} == {}


def test_each_other_file_gets_a_row_that_names_the_cause(cases, exported_version, run_command):
    causes = {
        "13-bands.tif": "13 bands",
        "end-marker.jpg": "truncated",
        "zero-filled.jpg": "truncated",
        "12-bit.jpg": "12-bit JPEG",
        "lossless.jpg": "lossless JPEG",
        "sensor-only.dng": "RAW",
        "thumbnail-first.dng": "RAW",
        "scan.dcm": "DICOM",
        "b.jxl": "JPEG XL",
    }
    directories = [
        cases / name for name in ("tiff-bands", "jpeg-half-missing", "jpeg-12-bit", "raw", "dicom/mixed", "jpeg-xl")
    ]
    output = run_command("predict", *directories, "--model", exported_version, status=1).stdout
    errors = {Path(row["path"]).name: row["error"] for row in csv.DictReader(output.splitlines()) if row["error"]}
    assert errors.keys() == causes.keys()
    assert all(cause in errors[name] for name, cause in causes.items())


def test_resaved_images_are_left_out_of_the_score(cases, load_published, run_command):
    load_published("dinov2-small")
    case = cases / "resaved-test-image"
    output = run_command("fewshot", case / "labelled", "--test", case / "test", "--json").stdout
    assert [Path(path).name for path in json.loads(output)["left_out"]] == ["resaved.jpg"] * 3

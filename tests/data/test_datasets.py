import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from selfjig_tf.data.class_list import read_class_list
from selfjig_tf.data.datasets import read_data
from selfjig_tf.data.directories import read_pool
from selfjig_tf.errors import SelfJigError
from selfjig_tf.images.loading import load_pixels
from selfjig_tf.images.validation import DecodeSpec
from tests.factories import create_toy_image, write_classes

CLEAN = "path,label\nd/a/00.png,cat\nd/b/00.png,dog\nd/b/01.png,\n"


@pytest.fixture
def directory(tmp_path):
    return write_classes(tmp_path / "d", ["a", "b"], 2)


def test_system_files_are_ignored_and_content_decides_what_is_an_image(directory):
    for name in ("a/.hidden.png", "a/Thumbs.db", "a/notes.txt", "__MACOSX/a/._00.png", ".git/x.png", "README"):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text("P1 is not a picture")
    for name in ("a/UPPER.JPG", "a/no-suffix", "a/wrong.txt"):
        shutil.copy(directory / "a/00.png", directory / name)
    data = read_data(directory)
    assert data.labels == ["a"] * 5 + ["b"] * 2


def test_symlink_loops_end_and_bring_in_no_other_class(directory):
    (directory / "a/up").symlink_to(directory)
    (directory / "a/above").symlink_to(directory.parent)
    (directory / "b/itself").symlink_to("itself")
    (directory / "loop").symlink_to(directory)
    assert read_data(directory).labels == ["a", "a", "b", "b"]
    assert len(read_pool([directory])) == 4


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "Line 3 labels\n\n" + CLEAN.replace("path,label", "Path,LABEL").replace("cat\n", "cat\n,\n\n"),
        CLEAN.replace("/", "\\").replace("00.png", "00.PNG"),
        "note,label,path\nx,cat,d/a/00.png\n,dog,./d/b/00.png\n,,d/b/01.png",
        CLEAN.replace("d/", "C:\\Users\\me\\{here}\\d\\"),
    ],
)
def test_a_csv_file_as_people_save_it_reads_like_a_clean_one(directory, text):
    (directory.parent / "l.csv").write_text(text.format(here=directory.parent.name), newline="")
    os.chdir(directory)
    data = read_data(directory.parent / "l.csv")
    assert [Path(path).resolve() for path in data.paths + data.pool] == [
        directory / "a/00.png",
        directory / "b/00.png",
        directory / "b/01.png",
    ]
    assert data.labels == ["cat", "dog"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.replace("label", "kind").encode(), "'path', 'kind'; --label-column"),
        (CLEAN.partition("\n")[2].encode(), "header row"),
        (CLEAN.replace("dog", "Cat").encode(), "letter case"),
        (CLEAN.replace("dog", "dog, large").encode(), "more cells"),
        (CLEAN.replace("cat", '"cat').encode(), "quote left open"),
        (CLEAN.replace("a/00", "a/77").encode(), "line 2: there is no file"),
        (CLEAN.replace("dog", "café").encode("cp1252"), "CSV UTF-8"),
        (CLEAN.replace("dog", "cat").encode(), "only one class"),
    ],
)
def test_an_unclear_csv_file_is_refused_with_the_cause(directory, content, cause):
    Path("l.csv").write_bytes(content)
    with pytest.raises(SelfJigError, match=cause):
        read_data("l.csv")


def test_miniimagenet_is_read_as_it_is_downloaded(directory):
    shutil.copytree(directory / "a", "mini/images")
    Path("mini/train.csv").write_text("filename,label\n00.png,n01\n01.png,n02\n")
    assert read_data("mini/train.csv").paths == ["mini/images/00.png", "mini/images/01.png"]
    assert read_data("mini").labels == ["n01", "n02"]


def test_a_class_list_picks_classes(toy_directory):
    Path("list.txt").write_text("red\r\n\r\nblue \r\n")
    Path("split.json").write_text(json.dumps({"label_names": ["red", "green", "blue"], "novel": [0, 2]}))
    for spec in ("list.txt", "split.json:novel"):
        assert read_data(toy_directory, read_class_list(spec)).classes == ["blue", "red"]
    with pytest.raises(SelfJigError, match="keys are: novel"):
        read_class_list("split.json")
    with pytest.raises(SelfJigError, match="such as 'pink'"):
        read_data(toy_directory, ["red", "blue", "pink"])


def test_the_sample_is_the_ten_digits():
    data = read_data(None)
    assert (data.classes, len(data.paths)) == (list("0123456789"), 1797)


@pytest.mark.parametrize("file_format", ["tfrecord", "array_record"])
def test_a_tfds_set_is_read_from_its_directory(tmp_path, file_format):
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    images = [create_toy_image(index % 2, np.random.default_rng(index)) for index in range(6)]
    builder = tfds.dataset_builders.store_as_tfds_dataset(
        name="toys",
        version="1.0.0",
        features=tfds.features.FeaturesDict(
            {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(names=["blue", "green"])}
        ),
        split_datasets={"train": [(index, {"image": image, "label": index % 2}) for index, image in enumerate(images)]},
        data_dir=tmp_path,
        file_format=file_format,
    )
    data = read_data(f"tfds:{builder.data_dir}")
    results = {
        load_pixels(path, DecodeSpec(32)).tobytes(): label for path, label in zip(data.paths, data.labels, strict=True)
    }
    assert results == {image.tobytes(): ["blue", "green"][index % 2] for index, image in enumerate(images)}
    assert len(read_data(f"tfds:{builder.data_dir}:train[:5]").paths) == 5
    with pytest.raises(SelfJigError, match="Cannot open"):
        read_data(f"tfds:{builder.data_dir}:nothing")


def test_a_label_spelt_differently_from_its_directory_is_refused(directory):
    Path("l.csv").write_text("path,label\nd/a/00.png,A\n")
    with pytest.raises(SelfJigError, match="letter case"):
        read_data([directory, "l.csv"])


def test_the_models_directory_is_no_class(directory, monkeypatch):
    classes = read_data(directory).classes
    monkeypatch.chdir(directory)
    (directory / "saved_models/base").mkdir(parents=True)
    assert read_data(".").classes == classes


def test_an_image_in_place_of_data_is_called_one(toy_directory):
    with pytest.raises(SelfJigError, match="is an image"):
        read_data(toy_directory / "red/00.png")


def test_building_a_tfds_set_prints_nothing_to_stdout(monkeypatch, tmp_path, capsys):
    import tensorflow_datasets as tfds

    class ToyColors(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(names=["blue", "green"])}
            return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

        def _split_generators(self, _):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            yield from (
                (label, {"image": create_toy_image(label, np.random.default_rng(0)), "label": label})
                for label in (0, 1)
            )

    monkeypatch.setattr(tfds, "builder", lambda _: ToyColors(data_dir=tmp_path))
    assert read_data("tfds:toy_colors").classes == ["blue", "green"]
    assert capsys.readouterr().out == ""

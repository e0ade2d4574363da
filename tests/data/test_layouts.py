import json
import logging
from pathlib import Path

import pytest

from selfjig_tf import SelfJigError, evaluate, train_base
from selfjig_tf.data.datasets import read_data
from selfjig_tf.data.tables import TableColumns
from tests.factories import TRAINING, write_classes


def create_files(spec, contents=None):
    """`spec` lists paths; {a,b} stands for both classes. The images are empty, because only names are read."""
    for pattern in spec.split():
        for name in {pattern.replace("{a,b}", label) for label in "ab"}:
            Path("data", name).parent.mkdir(parents=True, exist_ok=True)
            Path("data", name).touch()
    for name, text in (contents or {}).items():
        Path("data", name).write_text(text)


def list_directories(paths):
    return sorted({Path(path).parts[1] for path in paths})


@pytest.mark.parametrize(
    ("spec", "labeled", "held_out", "pool"),
    [
        ("train/{a,b}/1.jpg valid/{a,b}/1.jpg test/{a,b}/1.jpg", ["train"], ["test"], []),
        ("Training/{a,b}/1.jpg Validation/{a,b}/1.jpg", ["Training"], ["Validation"], []),
        (
            "seg_train/seg_train/{a,b}/1.jpg seg_test/seg_test/{a,b}/1.jpg seg_pred/seg_pred/1.jpg",
            ["seg_train"],
            ["seg_test"],
            ["seg_pred"],
        ),
        ("TrainSet/images/{a,b}/1.jpg TestSet/images/{a,b}/1.jpg", ["TrainSet"], ["TestSet"], []),
        ("train/{a,b}/1.jpg val/{a,b}/1.jpg test/1.jpg", ["train"], ["val"], ["test"]),
        ("train/{a,b}/1.jpg test/{a,b}/1.jpg ground_truth/b/1.png docs/1.png", ["train"], ["test"], []),
        ("train/{a,b}/1.jpg train_masks/{a,b}/1.png", ["train"], [], []),
        ("train/{a,b}/1.jpg test/c/1.jpg test/d/1.jpg", ["train"], [], []),
        ("{a,b}/1.jpg no_label/1.jpg", ["a", "b"], [], ["no_label"]),
        ("{a,b}/1.jpg Unlabelled-Images/x/1.jpg", ["a", "b"], [], ["Unlabelled-Images"]),
        ("labeled/{a,b}/1.jpg unlabeled/1.jpg", ["labeled"], [], ["unlabeled"]),
        ("Train/{a,b}/1.jpg Test/1.jpg Meta/1.png", ["Train"], [], ["Test"]),
        ("mask_train/{a,b}/1.jpg mask_test/{a,b}/1.jpg", ["mask_train"], ["mask_test"], []),
        ("train/{a,b}/1.jpg val/{a,b}/1.jpg test/unknown/1.jpg", ["train"], ["val"], ["test"]),
        ("dataset/train/{a,b}/1.jpg dataset/test/{a,b}/1.jpg assets/1.png", ["dataset"], ["dataset"], []),
        (
            "train_test_split/train/{a,b}/1.jpg train_test_split/test/{a,b}/1.jpg",
            ["train_test_split"],
            ["train_test_split"],
            [],
        ),
        ("images/{a,b}/1.jpg masks/{a,b}/1.png meta/classes.txt", ["images"], [], []),
        ("train/images/{a,b}/1.jpg train/annotations/1.xml", ["train"], [], []),
        ("archive/set/{a,b}/1.jpg", ["archive"], [], []),
    ],
)
def test_a_downloaded_layout_gives_its_classes_and_roles(spec, labeled, held_out, pool, caplog):
    create_files(spec)
    with caplog.at_level(logging.INFO):
        data = read_data("data")
    assert data.classes == ["a", "b"]
    held_out_paths = data.held_out.paths if data.held_out else []
    assert list(map(list_directories, (data.paths, held_out_paths, data.pool))) == [labeled, held_out, pool]
    assert all(name in caplog.text for name in held_out + pool)


@pytest.mark.parametrize(
    "names",
    [
        ("bus", "train"),
        ("bus", "test", "train"),
        ("test_tube", "train_station"),
        ("mask", "no_mask"),
        ("data", "photos"),
    ],
)
def test_classes_named_like_splits_or_containers_stay_classes(names):
    create_files(" ".join(f"{name}/1.jpg" for name in names))
    assert read_data("data").classes == sorted(names)


@pytest.mark.parametrize("names", [("bus", "train"), ("test_negative", "test_positive"), ("with_mask", "without_mask")])
def test_classes_with_subdirectories_masks_or_a_table_stay_classes(names):
    create_files(
        " ".join(f"{name}/images/1.jpg {name}/masks/1.png {name}/extra/1.jpg" for name in names), {"labels.csv": ""}
    )
    data = read_data("data")
    assert (data.classes, len(data.paths)) == (list(names), 4)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("file_name,split\n1.jpg,train\n2.jpg,train", "--label-column"),
        ('file_name,labels\n1.jpg,"[0, 1]"\n2.jpg,[]', "holds a list"),
        ("id,image,choice\n1,/upload/x.jpg,a\n2,/upload/y.jpg,b", "no file /upload/x.jpg"),
    ],
)
def test_a_column_that_only_resembles_labels_or_paths_is_not_used(text, cause):
    create_files("1.jpg 2.jpg", {"t.csv": text})
    with pytest.raises(SelfJigError, match=cause):
        read_data("data/t.csv")


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("train/1.jpg test1/1.jpg", "splits with no labels"),
        ("train/a/1.jpg test/{a,b}/1.jpg ground_truth/b/1.png", "data/train has only one class"),
        ("val/{a,b}/1.jpg test/{a,b}/1.jpg", "no training split"),
        ("a/1.jpg A/1.jpg b/1.jpg", "'A', 'a' differ only in letter case"),
    ],
)
def test_an_unusable_layout_is_refused_with_the_cause(spec, cause):
    create_files(spec)
    with pytest.raises(SelfJigError, match=cause):
        read_data("data")


@pytest.mark.parametrize(
    ("spec", "name", "text"),
    [
        ("1.jpg 2.jpg", "metadata.csv", "file_name,label\n1.jpg,a\n2.jpg,b"),
        ("1.jpg 2.jpg", "_classes.csv", "filename, a, b\n1.jpg, 1, 0\n2.jpg, 0, 1"),
        (
            "1.jpg 2.jpg",
            "metadata.jsonl",
            '{"file_name": "1.jpg", "label": "a"}\n\n{"label": ["b"], "file_name": "2.jpg"}',
        ),
        ("images/1.jpg images/2.JPG", "labels.csv", "Image ID;Breed;width\n1;a;5\n2;b;5"),
        (
            "train_images/1.png train_images/2.png test_images/1.png test_images/2.png",
            "train.csv",
            "id_code,diagnosis\n1,a\n2,b",
        ),
        ("train/train/1.jpg train/train/2.jpg test/3.jpg", "train_labels.csv", "id,class\n1.jpg,a\n2.jpg,b"),
        ("set_images_1/1.jpg set_images_2/2.jpg", "metadata.csv", "image_id,class\n1,a\n2,b"),
        ("1.jpg 2.jpg", "export.csv", "annotation_id,choice,id,image\n7,a,7,1.jpg\n8,b,8,2.jpg"),
    ],
)
def test_an_unambiguous_table_is_read_as_a_file_and_in_its_directory(spec, name, text):
    create_files(spec, {name: text})
    for location in ("data", f"data/{name}"):
        data = read_data(location)
        assert [(Path(path).stem, label) for path, label in zip(data.paths, data.labels, strict=True)] == [
            ("1", "a"),
            ("2", "b"),
        ]
        assert not any("test" in path for path in data.paths)


def test_an_ambiguous_table_lists_its_columns_and_takes_their_names():
    create_files("1.jpg 2.jpg", {"t.csv": "before,after,part,defect\n1.jpg,2.jpg,x,a\n2.jpg,1.jpg,y,b"})
    with pytest.raises(SelfJigError, match="'before', 'after', 'part', 'defect'; --path-column"):
        read_data("data/t.csv")
    with pytest.raises(SelfJigError, match="--label-column"):
        read_data("data/t.csv", columns=TableColumns("after"))
    data = read_data("data/t.csv", columns=TableColumns("after", "Defect"))
    assert (data.paths, data.labels) == (["data/2.jpg", "data/1.jpg"], ["a", "b"])


def test_a_row_with_two_one_hot_labels_is_refused():
    create_files("1.jpg", {"t.csv": "filename,a,b\n1.jpg,1,1"})
    with pytest.raises(SelfJigError, match=r"line 2: .*\['a', 'b'\]"):
        read_data("data/t.csv")


def test_every_command_uses_the_held_out_split(base_result, run_command):
    write_classes(Path("data/train"), ["blue", "green", "red"], 8)
    write_classes(Path("data/test"), ["green", "blue", "red"], 2, seed=1)  # two classes swapped
    write_classes(Path("other"), ["blue", "green", "red"], 3, seed=2)
    arguments = ["fewshot", "data", "--extractor", base_result.extractor, "--jigsaws=0", "--json"]
    results = [json.loads(run_command(*arguments, *test).stdout) for test in ([], ["--test=data"], ["--test=other"])]
    assert [(result["test_images"], result["accuracy"] < 0.5) for result in results] == [
        (6, True),
        (6, True),
        (9, False),
    ]
    evaluation = evaluate(
        "data", extractor=base_result.extractor, methods=["baseline"], ways=3, shots=3, pool_size=2, episodes=2
    )
    assert evaluation.results["baseline"].accuracy < 0.5
    result = train_base("data", "base", **{**TRAINING, "epochs": 1, "robust_epochs": 0})
    assert (result.images, json.loads(Path("base/run.json").read_text())["validation_images"]) == (24, 6)

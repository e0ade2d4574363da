import csv
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.factories import COMMAND, write_classes


def test_the_sample_beats_its_baseline_with_none_of_tensorflows_log(load_published):
    load_published("resnet18")
    done = subprocess.run([*COMMAND, "fewshot", "--shots", "1", "--json"], capture_output=True, text=True, check=True)
    result = json.loads(done.stdout)
    assert result["accuracy"] > max(0.7, result["baseline_accuracy"] + 0.15)
    assert result["model"] == str(Path("saved_models/selfjig/1"))
    notices = [line for line in done.stderr.splitlines() if line.strip() and "images" not in line]
    assert notices[0].startswith("Device: ")
    assert notices[1:] == ["Extractor: resnet18 at 64 px."]


def test_the_summary_ends_with_a_command_that_works(toy_directory, tiny_extractor, run_command):
    lines = run_command("fewshot", toy_directory, "--shots=2", "--extractor", tiny_extractor).stdout.splitlines()
    assert "6 labeled images, 42 in the pool" in lines[0]
    assert lines[2].split() == ["class", "labeled", "pool", "precision", "recall", "baseline", "recall"]
    assert len(run_command(*lines[-1].split()[2:]).stdout.splitlines()) == 2


@pytest.mark.parametrize(("given", "pool", "tested"), [([], 45, 24), (["--unlabeled"], 12, 69), (["--test"], 69, 12)])
def test_the_images_not_drawn_stand_in_for_what_was_not_given(
    toy_directory, tiny_extractor, run_command, given, pool, tested
):
    other = write_classes(Path("other"), ["blue", "green", "red"], 4, seed=5)
    result = json.loads(
        run_command(
            "fewshot",
            toy_directory,
            "--shots=1",
            "--extractor",
            tiny_extractor,
            "--json",
            *given,
            *[other] * len(given),
        ).stdout
    )
    assert (sum(result["pool"].values()), result["test_images"] + len(result["left_out"])) == (pool, tested)


def test_without_test_images_there_is_no_score_and_each_run_is_a_new_version(
    toy_directory, tiny_extractor, run_command
):
    for version in "12":
        result = json.loads(
            run_command("fewshot", toy_directory, "--extractor", tiny_extractor, "--out=m", "--json").stdout
        )
        assert (Path(result["model"]).name, result["accuracy"], result["baseline_accuracy"]) == (version, None, None)


def test_test_images_that_fitting_has_seen_are_left_out(unpack_real_data, load_published, run_command):
    load_published("resnet18")
    for name in ("daisy", "roses"):
        photos = sorted((unpack_real_data("flowers") / name).iterdir())
        for directory, part in {"data": photos[:2], "pool": photos[2:12], "test": photos[12:22]}.items():
            Path(directory, name).mkdir(parents=True)
            for path in part:
                shutil.copy(path, Path(directory, name))
    shutil.copy(photos[0], "test/roses/copy-of-labeled.jpg")
    Image.open(photos[2]).save("test/roses/copy-of-pool.png")
    brighter = Image.fromarray((np.asarray(Image.open(photos[1])) * 1.05).clip(0, 255).astype(np.uint8))
    brighter.crop((4, 4, *brighter.size)).save("test/roses/near-labeled.jpg", quality=80)
    done = run_command("fewshot", "data", "--unlabeled=pool", "--test=test", "--extractor=resnet18", "--json")
    result = json.loads(done.stdout)
    assert sorted(Path(path).stem for path in result["left_out"]) == [
        "copy-of-labeled",
        "copy-of-pool",
        "near-labeled",
    ]
    assert result["test_images"] == 20
    assert "3 of 23 test images are left out" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing"], "no directory or CSV file missing"),
        (["one"], "only one class"),
        (["empty"], "'b' is empty"),
        (["two", "--shots=3"], "--shots 3 needs that many images in each class, and 'a' has 2"),
        (["two", "--unlabeled=missing"], "no file or directory missing"),
        (["two", "--extractor=missing"], "The extractor must be"),
        (["two", "--out=two/a/00.png"], "Cannot write a model"),
        (["two/a"], "one subdirectory per class"),
    ],
)
def test_bad_input_gets_one_line_that_names_the_cause(run_command, arguments, cause):
    write_classes(Path("one"), ["a"], 2)
    write_classes(Path("two"), ["a", "b"], 2)
    (write_classes(Path("empty"), ["a"], 2) / "b").mkdir()
    _device, message = run_command("fewshot", *arguments, status=1).stderr.splitlines()
    assert cause in message


@pytest.mark.parametrize(
    "arguments", [["fewshot", "--shots=0"], ["fewshot", "--method=x"], ["predict", "x.jpg"], ["evaluate", "--method=x"]]
)
def test_wrong_usage_exits_with_2(run_command, arguments):
    assert "Usage:" in run_command(*arguments, status=2).stderr


def test_a_pool_inside_the_data_directory_is_no_class(toy_directory, tiny_extractor, run_command):
    shutil.copytree(toy_directory, write_classes(Path("."), ["a", "b"], 1, seed=3) / "pool")
    for _ in range(2):
        result = json.loads(
            run_command("fewshot", ".", "--unlabeled=pool", "--extractor", tiny_extractor, "--json").stdout
        )
        assert (result["classes"], sum(result["pool"].values())) == (["a", "b"], 72)


def test_corrected_pool_labels_are_not_replaced_by_the_run_that_reads_them(toy_directory, tiny_extractor, run_command):
    run_command("fewshot", toy_directory, "--shots=1", "--extractor", tiny_extractor, "--pool-labels=pool.csv")
    assert "is an input" in run_command("fewshot", "pool.csv", "--pool-labels=pool.csv", status=1).stderr


def test_an_image_in_a_blank_row_and_in_the_pool_counts_once(toy_directory, tiny_extractor, run_command):
    shutil.copytree(toy_directory / "red", "pool")
    Path("first.csv").write_text(
        f"path,label\n{toy_directory}/green/00.png,g\n{toy_directory}/blue/00.png,b\npool/00.png,\n"
    )
    result = json.loads(
        run_command("fewshot", "first.csv", "--unlabeled=pool", "--extractor", tiny_extractor, "--json").stdout
    )
    assert sum(result["pool"].values()) == 24


def test_a_model_below_the_majority_class_and_its_weak_class_are_reported(toy_directory, base_result, run_command):
    write_classes(Path("test"), ["blue", "green"], 3, seed=8)
    write_classes(Path("more"), ["red"], 12, seed=9)  # blue images under the label red
    arguments = ["fewshot", toy_directory, "--test=test", "--test=more", "--extractor", base_result.extractor]
    summary, result = run_command(*arguments).stdout, json.loads(run_command(*arguments, "--json").stdout)
    assert result["accuracy"] < result["majority_accuracy"] > 0.6
    assert result["weak_classes"] == ["red"]
    assert "no more accurate than always answering the largest class" in summary
    assert "low recall for 'red'" in summary


def test_foreign_photos_in_the_pool_are_unknown_with_low_confidence(unpack_real_data, load_published, run_command):
    load_published("resnet18")
    case = unpack_real_data("input-cases") / "strays-in-pool"
    run_command(
        "fewshot", case / "labels.csv", "--unlabeled", case / "pool", "--extractor=resnet18", "--pool-labels=p.csv"
    )
    names = {Path(line).name for line in (case / "strays.txt").read_text().split()}
    rows = [row for row in csv.DictReader(Path("p.csv").read_text().splitlines()) if Path(row["path"]).name in names]
    assert [(row["unknown"], float(row["confidence"]) < 0.6) for row in rows] == [("true", True)] * 4

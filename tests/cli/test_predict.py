import csv
import io
import json
import shutil
import socket
from pathlib import Path

import numpy as np
from PIL import Image

from selfjig_tf.data.datasets import read_data
from selfjig_tf.serving.saved_model import LoadedModel


def test_rows_keep_the_input_order_and_a_bad_file_gets_its_own(exported_version, toy_directory, run_command):
    Path("broken.png").write_bytes((toy_directory / "red/05.png").read_bytes()[:80])
    paths = [toy_directory / "red/05.png", "broken.png", "missing.jpg", toy_directory / "blue/05.png"]
    rows = list(
        csv.DictReader(io.StringIO(run_command("predict", *paths, "--model", exported_version.parent, status=1).stdout))
    )
    assert list(rows[0]) == ["path", "label", "confidence", "unknown", "error"]
    assert [(row["path"], row["label"], bool(row["error"])) for row in rows] == [
        (str(path), label, not label) for path, label in zip(paths, ["red", "", "", "blue"], strict=True)
    ]


def test_json_lines_add_probabilities(exported_version, toy_directory, run_command):
    run_command("predict", toy_directory / "green", "--model", exported_version, "--output=rows.jsonl")
    rows = list(map(json.loads, Path("rows.jsonl").read_text().splitlines()))
    assert len(rows) == 24
    assert rows[0]["probabilities"][rows[0]["label"]] == rows[0]["confidence"]
    assert all(row["unknown"] == (row["unknown_score"] > 0) for row in rows)


def test_sorting_copies_and_never_overwrites(exported_version, toy_directory, run_command):
    for directory, source in {"one": "red/00.png", "two": "red/05.png"}.items():
        Path(directory).mkdir()
        shutil.copy(toy_directory / source, f"{directory}/same.png")
    Path("sorted/red").mkdir(parents=True)
    Path("sorted/red/same.png").write_text("mine")
    for _ in range(2):
        run_command("predict", "one", "two", "--model", exported_version, "--sort-into=sorted")
    expected = [b"mine", Path("one/same.png").read_bytes(), Path("two/same.png").read_bytes()]
    assert sorted(path.read_bytes() for path in Path("sorted/red").iterdir()) == sorted(expected)


def test_a_server_that_is_down_is_named_and_costs_no_earlier_output(toy_directory, run_command):
    earlier = "path,label,confidence,unknown,error\na.png,cat,1,false,\n"
    Path("rows.csv").write_text(earlier)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        (message,) = run_command(
            "predict", toy_directory, "--server", address, "--output=rows.csv", status=1
        ).stderr.splitlines()
    assert f"{address} is not available" in message
    assert Path("rows.csv").read_text() == earlier


def test_a_file_of_labels_is_not_replaced_by_predictions(exported_version, toy_directory, run_command):
    Path("labels.csv").write_text("path,label\na.png,cat\n")
    assert (
        "not replaced"
        in run_command("predict", toy_directory, "--model", exported_version, "--output=labels.csv", status=1).stderr
    )


def test_predictions_are_replaced_and_corrected_ones_are_kept(exported_version, toy_directory, run_command):
    arguments = ["predict", toy_directory / "red/00.png", "--model", exported_version, "--output=rows.csv"]
    run_command(*arguments)
    run_command(*arguments)
    assert list(Path().glob("rows*")) == [Path("rows.csv")]
    written = Path("rows.csv").read_text()
    corrected = written.replace(",red,", ",blue,")
    Path("rows.csv").write_text(corrected)
    assert "copy is kept" in run_command(*arguments).stderr
    assert {path.read_text() for path in Path().glob("rows*")} == {written, corrected}


def test_sorting_again_leaves_no_image_under_two_classes(exported_version, toy_directory, run_command):
    Path("sorted/blue").mkdir(parents=True)
    shutil.copy(toy_directory / "red/00.png", "sorted/blue")
    result = run_command(
        "predict",
        toy_directory / "red/00.png",
        toy_directory / "green/00.png",
        "--model",
        exported_version,
        "--sort-into=sorted",
    )
    assert "1 images are already in sorted under another class" in result.stderr
    assert sorted(Path("sorted").glob("*/*")) == [Path("sorted/blue/00.png"), Path("sorted/green/00.png")]


def test_unknown_images_are_sorted_apart_and_read_back_as_the_pool(exported_version, toy_directory, run_command):
    Image.fromarray(np.indices((24, 24)).sum(axis=0).astype(np.uint8) % 2 * 255).save("checkerboard.png")
    images = ["checkerboard.png", toy_directory / "red/00.png", toy_directory / "blue/00.png"]
    run_command("predict", *images, "--model", exported_version, "--sort-into=sorted")
    data = read_data("sorted")
    assert (data.classes, data.pool) == (["blue", "red"], ["sorted/%unknown/checkerboard.png"])


def test_an_output_file_is_replaced_only_when_it_is_complete(exported_version, toy_directory, run_command, monkeypatch):
    arguments = ["predict", toy_directory / "red", "--model", exported_version, "--output=rows.csv"]
    run_command(*arguments)
    complete, stream, contents_during_run = Path("rows.csv").read_text(), LoadedModel.stream, []

    def fail_after_three(model, paths):
        yield from stream(model, paths[:3])
        contents_during_run.append(Path("rows.csv").read_text())
        raise OSError("interrupted")

    monkeypatch.setattr(LoadedModel, "stream", fail_after_three)
    run_command(*arguments, status=1)
    assert contents_during_run == [complete] == [Path("rows.csv").read_text()]
    (partial_path,) = Path().glob("rows.csv.*.partial")
    assert len(partial_path.read_text().splitlines()) == 4

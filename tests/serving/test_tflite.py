import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

from selfjig_tf import SelfJigClassifier, SelfJigError, export_tflite, load
from tests.factories import encode_image, write_classes

ROOT = Path(__file__).parents[2]
WITHOUT_TENSORFLOW = "import runpy, sys; sys.modules['tensorflow'] = None; del sys.argv[0]; "


@pytest.fixture(scope="module")
def tflite_path(exported_version, tmp_path_factory):
    return export_tflite(exported_version.parent, tmp_path_factory.mktemp("tflite") / "model.tflite")


def test_the_file_has_one_signature_with_the_documented_tensors(tflite_path):
    interpreter = Interpreter(str(tflite_path))
    assert list(interpreter.get_signature_list().values()) == [
        {"inputs": ["images"], "outputs": ["probabilities", "unknown", "unknown_score"]}
    ]
    details = interpreter.get_signature_runner().get_input_details()["images"]
    assert (details["dtype"], details["shape"].tolist()) == (np.uint8, [1, 24, 24, 3])


def test_it_agrees_with_the_saved_model_on_each_kind_of_file(tflite_path, exported_version, toy_directory):
    photo, exif = Image.open(toy_directory / "red/05.png").resize((150, 90)), Image.Exif()
    exif[0x0112] = 6
    files = [
        *sorted(toy_directory.glob("*/1*.png")),
        encode_image(photo, "JPEG", exif=exif),
        encode_image(photo, "BMP"),
    ]
    files += [
        encode_image(photo.convert("P"), "PNG", exif=exif),
        encode_image(np.asarray(photo)[..., 0].astype(np.uint16) * 16, "PNG"),
    ]
    lite, saved = load(tflite_path), load(exported_version)
    assert lite.classes_.tolist() == saved.classes_.tolist()
    np.testing.assert_allclose(lite.predict_proba(files), saved.predict_proba(files), atol=0.03)
    np.testing.assert_allclose(
        lite.predict_unknown_score(files[:30]), saved.predict_unknown_score(files[:30]), atol=0.02
    )
    assert [bool(each.error) for each in lite.stream([b"text", files[-4][:700], files[0]])] == [True, True, False]


def test_the_command_and_the_example_run_without_tensorflow(tflite_path, toy_directory):
    image = toy_directory / "red/05.png"
    command = [
        WITHOUT_TENSORFLOW + "runpy.run_module('selfjig_cli', run_name='__main__')",
        "selfjig",
        "predict",
        image,
        "--model",
        tflite_path,
    ]
    example = [
        WITHOUT_TENSORFLOW + "sys.modules['selfjig_tf'] = None; runpy.run_path(sys.argv[0])",
        ROOT / "serving/tflite_example.py",
        tflite_path,
        image,
    ]
    assert ",red," in subprocess.check_output([sys.executable, "-c", *command], text=True)
    assert json.loads(subprocess.check_output([sys.executable, "-c", *example]))["label"] == "red"


def test_int8_is_smaller_and_gives_the_same_labels(tflite_path, exported_version, toy_directory, run_command):
    run_command("export", exported_version, "--output=small.tflite", "--int8")
    assert Path("small.tflite").stat().st_size < 0.6 * tflite_path.stat().st_size
    assert np.mean(load("small.tflite").predict(toy_directory) == load(tflite_path).predict(toy_directory)) > 0.95


def test_a_truncated_file_and_a_released_model_are_refused_with_the_cause(tflite_path):
    Path("half.tflite").write_bytes(tflite_path.read_bytes()[:5000])
    with pytest.raises(SelfJigError, match="incomplete"):
        load("half.tflite")
    with pytest.raises(SelfJigError, match="Fit it again"):
        export_tflite(ROOT / "tests/released/38d802c/model", "old.tflite")


def test_a_refit_reuses_the_graph_with_its_own_values_and_runs_on_another_machine(
    toy_directory, tiny_extractor, monkeypatch
):
    queries, graphs = sorted(toy_directory.glob("*/1*.png")), set()
    for index, pool in enumerate([toy_directory, [toy_directory, write_classes(Path("extra"), ["blue"], 2, seed=3)]]):
        model = SelfJigClassifier(tiny_extractor).fit(sorted(toy_directory.glob(f"*/0{index}.png")), list("abc"), pool)
        version = model.export("models")
        graphs.add((version / "saved_model.pb").read_bytes())
    monkeypatch.setenv("SELFJIG_CACHE", "empty-cache")
    moved = load(shutil.move(version, "moved"))
    assert len(graphs) == 1
    np.testing.assert_allclose(moved.predict_proba(queries), model.predict_proba(queries), atol=1e-4)
    np.testing.assert_allclose(moved.predict_unknown_score(queries), model.predict_unknown_score(queries), atol=1e-4)

import json
import shutil
from pathlib import Path

from selfjig_tf import SelfJigClassifier


def test_versions_are_listed_and_compared_on_images_that_none_was_fitted_on(toy_directory, base_result, run_command):
    labeled = sorted(toy_directory.glob("*/00.png"))
    SelfJigClassifier(base_result.extractor).fit(labeled, ["green", "blue", "red"], toy_directory).export("models")
    run_command("fewshot", toy_directory, "--shots=1", f"--extractor={base_result.extractor}", "--out=models")
    Path("models/3").mkdir()
    result = run_command("inspect", "models", "--test", toy_directory, "--json")
    swapped, right, damaged = json.loads(result.stdout)["versions"]
    assert (swapped["labeled_images"], swapped["pool_images"], swapped["scores"]) == (3, 69, None)
    assert 20 <= right["scores"]["test_images"] <= 24
    assert 66 <= swapped["test"]["images"] == right["test"]["images"] <= 69
    assert "left out" in result.stderr
    assert right["test"]["fixed"] - right["test"]["broken"] == round(
        (right["test"]["accuracy"] - swapped["test"]["accuracy"]) * right["test"]["images"]
    )
    assert "selfjig.json" in damaged["error"]
    assert "version 2 is better than 1" in run_command("inspect", "models", "--test", toy_directory).stdout


def test_a_released_model_is_listed(run_command):
    shutil.copytree(Path(__file__).parents[1] / "released/38d802c/model", "model")
    (version,) = json.loads(run_command("inspect", "model/1", "--json").stdout)["versions"]
    assert version["created"]
    assert len(version["classes"]) > 1
    assert "no model" in run_command("inspect", "missing", status=1).stderr

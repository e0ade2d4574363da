"""What released versions stored must open in every later one. generate.py wrote the fixtures."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from selfjig_tf import Client, SelfJigClassifier, load, train_base
from selfjig_tf.config import ServerSettings
from selfjig_tf.evaluation.studies import StudySettings, run_study
from selfjig_tf.serving.server import Server

TRAINING = {"widths": (64, 8, 8, 16), "size": 24, "batch_size": 8, "epochs": 3, "robust_epochs": 1, "rate": 0.05}
METHODS = ("baseline", "prototype", "self-training", "selfjig", "selfjig-base", "selfjig-graph")


@pytest.fixture(autouse=True)
def _copy_fixtures(tmp_path):
    shutil.copytree(Path(__file__).parent, tmp_path, dirs_exist_ok=True)


def read_predictions(commit, method):
    return json.loads(Path(commit, "predictions.json").read_text())[method]


def test_a_format_1_model_gives_its_stored_predictions_locally_and_served():
    expected = read_predictions("38d802c", "selfjig-graph")
    with Server(Path("38d802c/model"), ServerSettings(port=0)) as server, Client(server.address) as client:
        for predictor in (load("38d802c/model"), client):
            assert predictor.predict("images").tolist() == expected["labels"]
            np.testing.assert_allclose(predictor.predict_proba("images"), expected["probabilities"], atol=1e-4)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("commit", ["38d802c", "6957751"], ids=["extractor format 1", "extractor format 2"])
def test_a_released_extractor_gives_the_same_seeded_predictions(commit, method):
    model = SelfJigClassifier(f"{commit}/run", method=method, cache=False, seed=3)
    model.fit(sorted(Path("images").glob("*/0.png")), ["blue", "green", "red"], "images")
    expected = read_predictions(commit, method)
    assert model.predict("images").tolist() == expected["labels"]
    # The calibration is not part of an extractor and differs between releases. It preserves the ranking of the classes.
    probabilities = model.predict_proba("images")
    np.testing.assert_array_equal(np.argsort(probabilities), np.argsort(expected["probabilities"]))
    np.testing.assert_allclose(probabilities, expected["probabilities"], atol=0.1)


def test_a_format_1_checkpoint_resumes(caplog):
    (first_epoch,) = Path("38d802c/unfinished/history.csv").read_text().splitlines()[1:]
    with caplog.at_level("INFO"):
        result = train_base("images", "38d802c/unfinished", **TRAINING)
    assert "from step 3 of 12" in caplog.text
    assert [row["epoch"] for row in result.history] == [1, 2, 3, 4]
    assert Path("38d802c/unfinished/history.csv").read_text().splitlines()[1] == first_epoch


def test_a_format_1_study_keeps_its_cells_and_gains_new_ones():
    stored = json.loads(Path("38d802c/studies/shots/results.json").read_text())
    table = run_study("shots", StudySettings("novel.csv", "38d802c/run", episodes=2, values=(1, 2)), "38d802c/studies")
    assert table.results["1"] == stored["results"]["1"]
    assert table.results["2"].keys() == stored["results"]["1"].keys()

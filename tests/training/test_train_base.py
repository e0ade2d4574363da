import csv
import json
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

from selfjig_tf import SelfJigError, train_base
from selfjig_tf.backbones.registry import load_backbone
from selfjig_tf.data.datasets import read_data
from selfjig_tf.training import stages
from selfjig_tf.training.discovery import select_extractor
from tests.factories import COMMAND, TRAINING, TRAINING_OPTIONS, write_classes


def test_a_run_learns_and_leaves_both_extractors_and_its_history(base_result):
    assert base_result.validation_accuracy == 1
    assert load_backbone(base_result.extractor).fingerprint != load_backbone(base_result.plain).fingerprint
    with (base_result.extractor / "history.csv").open() as file:
        assert [row["stage"] for row in csv.DictReader(file)] == ["1", "1", "1", "2"]
    assert (base_result.extractor / "curves.png").exists()
    assert list(base_result.extractor.glob("logs/events*"))


def test_the_same_seed_gives_the_same_weights_held_or_streamed(base_result, toy_directory):
    assert (
        load_backbone(train_base(toy_directory, "out", memory=0, **TRAINING).extractor).fingerprint
        == load_backbone(base_result.extractor).fingerprint
    )


def test_the_cpu_recipe_learns_and_only_starts_from_random_weights(toy_directory, base_result, cpu_recipe_result):
    result = cpu_recipe_result
    assert result.validation_accuracy == 1  # a color turned is the same color, so only upright classes may answer
    assert result.history[-1]["accuracy"] > result.history[-2]["accuracy"]  # stage 2 turns nothing
    with pytest.raises(SelfJigError, match="random weights"):
        train_base(toy_directory, "tuned", recipe="cpu", init=base_result.plain)


def test_a_finished_run_or_a_foreign_directory_is_never_overwritten(base_result, toy_directory):
    with pytest.raises(SelfJigError, match="finished run"):
        train_base(toy_directory, base_result.extractor, **TRAINING)
    with pytest.raises(SelfJigError, match="did not write"):
        train_base(toy_directory, toy_directory, overwrite=True, **TRAINING)


def test_a_killed_run_goes_on_but_not_with_other_data_or_settings(toy_directory, run_command):
    options = [*TRAINING_OPTIONS, "--epochs=25", "--robust-epochs=1", "--out=out", "--json"]
    with subprocess.Popen([*COMMAND, "train-base", toy_directory, *options]) as process:
        while not Path("out/checkpoints/last.safetensors").exists() and process.poll() is None:
            time.sleep(0.02)
        process.kill()
    record = json.loads(Path("out/run.json").read_text())
    for added in ("colour_jitter", "turned_share", "muon_decay"):  # the runs of 0.1.0 lack them
        del record[added]
    Path("out/run.json").write_text(json.dumps(record))
    first_epoch = Path("out/history.csv").read_text().splitlines()[1]
    assert "seed was 0 and is 1" in run_command("train-base", toy_directory, *options, "--seed=1", status=1).stderr
    assert (
        "data was" in run_command("train-base", write_classes(Path("other"), ["a", "b"], 9), *options, status=1).stderr
    )
    assert "has not finished" in run_command("fewshot", toy_directory, "--extractor=out", status=1).stderr
    result = run_command("train-base", toy_directory, *options)
    assert "Resuming from step" in result.stderr
    assert [row["epoch"] for row in json.loads(result.stdout)["history"]] == list(range(1, 27))
    assert Path("out/history.csv").read_text().splitlines()[1] == first_epoch


def test_init_with_no_epochs_runs_stage_2_alone(base_result, toy_directory):
    result = train_base(toy_directory, "out", init=base_result.plain, epochs=0, robust_epochs=1, batch_size=8)
    start, plain, robust = (
        load_backbone(directory).fingerprint for directory in (base_result.plain, result.plain, result.extractor)
    )
    assert start == plain != robust
    assert result.history[0]["accuracy"] > 0.9  # from the first step on
    assert [row["stage"] for row in result.history] == [2]


def test_unlabeled_images_form_the_gallery_under_their_predicted_labels(toy_directory, monkeypatch, caplog):
    pool = write_classes(Path("pool"), ["blue", "green", "red"], 5, seed=1)
    (pool / "broken.png").write_text("no")
    galleries, create_gallery = [], stages.Gallery
    monkeypatch.setattr(
        stages,
        "Gallery",
        lambda *arguments: galleries.append(create_gallery(*arguments)) or galleries[0],
    )
    train_base(toy_directory, "out", unlabeled=pool, labeled_fraction=0.5, **{**TRAINING, "epochs": 6})
    (gallery,) = galleries
    truth = np.append(np.repeat([0, 1, 2], 24), np.repeat([0, 1, 2], 5))
    assert len(gallery.indices) == 3 * 11 + 15
    assert (gallery.labels == truth[gallery.indices]).mean() > 0.9
    assert "broken.png" in caplog.text


@pytest.mark.parametrize("memory", [0, 2**30], ids=["streamed", "held"])
def test_a_broken_labeled_image_is_named(toy_directory, memory):
    (shutil.copytree(toy_directory, Path("data")) / "red/07.png").write_text("no")
    with pytest.raises(SelfJigError, match=r"07\.png"):
        train_base("data", "out", memory=memory, **TRAINING)
    assert not Path("out/history.csv").exists()


def test_a_base_from_the_sample_is_picked_up_only_for_the_sample(
    run_command, toy_directory, monkeypatch, tiny_extractor
):
    run_command("train-base", *TRAINING_OPTIONS, "--batch-size=64", "--epochs=1", "--robust-epochs=1")
    result = json.loads(run_command("fewshot", "--shots=1", "--json").stdout)
    assert (result["extractor"], result["classes"]) == ("saved_models/base", list("56789"))
    monkeypatch.setattr("selfjig_tf.training.discovery.DEFAULT_EXTRACTOR", str(tiny_extractor))
    assert json.loads(run_command("fewshot", toy_directory, "--shots=1", "--json").stdout)["extractor"] == str(
        tiny_extractor
    )


def test_a_base_is_selected_for_images_of_its_domain_and_not_for_others(unpack_real_data, load_published):
    load_published("dinov2-small")
    steel, flowers = (read_data(unpack_real_data(name)) for name in ("steel-defects", "flowers"))
    train_base(steel.select(range(0, 240, 4)), **{**TRAINING, "size": 48, "epochs": 1, "robust_epochs": 0})
    assert select_extractor(steel.paths[240:], cache=True) == "saved_models/base"
    assert select_extractor(flowers.paths, cache=True) == "dinov2-small"

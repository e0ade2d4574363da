import gc
import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageDraw

from selfjig_tf import SelfJigClassifier, SelfJigError, adapt, evaluate, load
from selfjig_tf.backbones.registry import load_backbone
from selfjig_tf.config import EpisodeSettings
from selfjig_tf.data.datasets import read_data
from selfjig_tf.evaluation.episodes import sample_split_episodes
from selfjig_tf.features.extractor import Extractor
from selfjig_tf.training import adapter, contrastive, run_directory
from selfjig_tf.training.assessment import MAX_TRAINING_IMAGES, Assessment, assess_features, assess_separation
from selfjig_tf.training.distribution import use_default_device
from selfjig_tf.training.orientation import Orientation, detect_orientation
from selfjig_tf.training.recipes import AdaptationRecipe
from tests.factories import REFERENCE_DIRECTORY, GaussianClasses, create_task, run_cpp_loader, write_classes

VIT = REFERENCE_DIRECTORY / "dinov2-registers"
NO_LABELS = np.zeros((0, 64))


@pytest.fixture
def training_calls(monkeypatch, tmp_path):
    """The keys of the images of each training run. Every pool is judged worth adapting to, in 4 steps, with jigsaws."""
    calls, train = [], contrastive.train_contrastively
    monkeypatch.setenv("SELFJIG_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(adapter, "assess_size", lambda _: Assessment(True, "of the test"))
    monkeypatch.setattr(adapter, "detect_orientation", lambda *_: Orientation.ARBITRARY)
    monkeypatch.setattr(adapter, "AdaptationRecipe", partial(AdaptationRecipe, steps=4, batch_size=8, max_blocks=4))
    monkeypatch.setattr(
        contrastive, "train_contrastively", lambda *arguments: calls.append(arguments[1].keys) or train(*arguments)
    )
    return calls


def sample_tokens(counts, shared_weight, noise=0.6):
    """Class tokens: a direction that all images share, one for each class, and noise."""
    centers = np.random.default_rng(0).normal(size=(len(counts), 64)) + shared_weight
    labels = np.repeat(np.arange(len(counts)), counts)
    return np.random.default_rng(sum(counts)).normal(centers[labels], noise)


def test_it_adapts_only_where_images_look_alike_and_no_class_dominates():
    assert assess_features(sample_tokens([40] * 5, 2), sample_tokens([1] * 5, 2)).should_adapt
    assert "already separates" in assess_features(sample_tokens([40] * 5, 0), NO_LABELS).reason
    assert "already separates" in assess_features(sample_tokens([190, 3, 3, 2, 2], 0), NO_LABELS).reason
    assert "dominates" in assess_features(sample_tokens([190, 3, 3, 2, 2], 2), sample_tokens([1] * 5, 2)).reason


def test_a_small_or_repetitive_pool_gives_the_frozen_model_and_the_reason(toy_directory, tiny_extractor, run_command):
    labeled = sorted(toy_directory.glob("*/00.png"))
    rng, scenes = np.random.default_rng(0), np.random.default_rng(1).integers(250, size=(6, 24, 24, 3), dtype=np.uint8)
    frames = [scene + rng.integers(2, size=scene.shape, dtype=np.uint8) for scene in scenes for _ in range(40)]
    frozen, requested = (
        SelfJigClassifier(tiny_extractor, adapt=flag).fit(labeled, [0, 1, 2], frames) for flag in (False, True)
    )
    assert "distinct images" in requested.adaptation_.reason
    np.testing.assert_allclose(requested.predict_proba(labeled), frozen.predict_proba(labeled), atol=1e-5)
    result = json.loads(run_command("adapt", toy_directory, f"--extractor={tiny_extractor}", "--json").stdout)
    assert not result["adapted"]
    assert load_backbone(result["extractor"]).fingerprint == load_backbone(tiny_extractor).fingerprint
    assert "--overwrite" in run_command("adapt", toy_directory, status=1).stderr


def test_another_directory_is_never_overwritten(toy_directory, base_result):
    for directory in (toy_directory, base_result.extractor, base_result.plain):
        with pytest.raises(SelfJigError, match="did not write"):
            adapt(toy_directory, directory, overwrite=True)


def test_steps_train_the_later_blocks_of_a_transformer_and_an_interrupted_run_resumes(toy_directory, monkeypatch):
    options, before = {"extractor": VIT, "size": 32, "steps": 4, "seed": 7}, load_backbone(VIT).weights
    expected = load_backbone(adapt(toy_directory, "whole", cache=False, **options).extractor).weights
    assert {name.split("/")[0] for name in before if (before[name] != expected[name]).any()} == {"1", "2"}
    save_checkpoint = run_directory.save_checkpoint

    def save_and_interrupt(*arguments):
        save_checkpoint(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(run_directory, "save_checkpoint", save_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        adapt(toy_directory, "resumed", **options)
    resumed = load_backbone(adapt(toy_directory, "resumed", **options).extractor).weights  # a restart would raise again
    for name, value in expected.items():
        np.testing.assert_allclose(resumed[name], value, atol=1e-6)


def test_one_run_serves_refits_suggestions_and_a_slightly_larger_pool(
    toy_directory, tiny_extractor, training_calls, run_command
):
    labeled, queries = (sorted(toy_directory.glob(f"*/0{index}.png")) for index in (0, 1))
    extra = write_classes(Path("extra"), ["blue"], 5, seed=9)
    model = SelfJigClassifier(tiny_extractor, adapt=True).fit(labeled, [0, 1, 2], toy_directory)
    before, after = load_backbone(tiny_extractor).weights, model.extractor_.backbone.weights
    assert {name.split("_")[2] for name in before if (before[name] != after[name]).any()} == {"2", "3"}
    version = model.export("models")
    assert load(version).record["settings"]["adapt"]
    for probabilities in (load(version).predict_proba(queries), run_cpp_loader(version, queries)):
        np.testing.assert_allclose(probabilities, model.predict_proba(queries), atol=1e-3)
    refit = SelfJigClassifier(tiny_extractor, adapt=True).fit(labeled + queries, [0, 1, 2] * 2, [toy_directory, extra])
    assert refit.extractor_.backbone.fingerprint == model.extractor_.backbone.fingerprint
    run_command("suggest", toy_directory, "--adapt", f"--extractor={tiny_extractor}")
    assert len(training_calls) == 1

    gc.collect()
    graph_count = sum(issubclass(type(item), tf.Graph) for item in gc.get_objects())
    test = model.extractor_.embed(queries)
    refit.load_extractor(labeled)
    refit.fit_embedded(
        refit.extractor_.embed(labeled), [0, 1, 2], refit.extractor_.embed(sorted(toy_directory.glob("*/*"))), test.keys
    )
    assert len(training_calls) == 2  # the first run has seen the test images
    assert not np.isin(test.keys, training_calls[1]).any()
    gc.collect()
    assert sum(issubclass(type(item), tf.Graph) for item in gc.get_objects()) <= graph_count


def test_evaluate_adapts_once_on_images_that_are_no_query(toy_directory, tiny_extractor, training_calls):
    settings = {"ways": 3, "queries": 4, "pool_size": 6, "episodes": 20}
    result = evaluate(toy_directory, methods=["selfjig-graph"], extractor=tiny_extractor, adapt=True, **settings)
    assert list(result.results) == ["selfjig-graph", "selfjig-graph+adapt"]
    data = read_data(toy_directory)
    episodes = sample_split_episodes(data, EpisodeSettings(**settings))
    queries = np.concatenate([episode.queries for episode in episodes])
    assert all((data.targets[episode.queries] == episode.classes[episode.query_labels]).all() for episode in episodes)
    assert not np.isin(queries, [[*episode.support, *episode.pool] for episode in episodes]).any()
    (trained_keys,) = training_calls
    assert not np.isin(Extractor(load_backbone(tiny_extractor)).embed(data.paths).keys[queries], trained_keys).any()


def test_a_huge_pool_is_sampled_without_reading_it_and_additions_keep_the_sample():
    paths = [f"pool/{index}.jpg" for index in range(21_000)]
    before, after = (set(adapter.select_sample_indices(paths[:count]).tolist()) for count in (20_000, 21_000))
    assert len(before) == len(after) == MAX_TRAINING_IMAGES
    assert len(before & after) > 0.9 * MAX_TRAINING_IMAGES


def test_the_summary_recommends_adapting_on_seedlings_and_not_on_flowers(unpack_real_data, load_published, run_command):
    load_published("dinov2-small")
    for name, is_recommended in {"plant-seedlings": True, "flowers": False}.items():
        summary = run_command("fewshot", unpack_real_data(name), "--shots=1", "--size=112").stdout
        assert ("--adapt is likely to help" in summary) == is_recommended


@pytest.mark.parametrize(("class_count", "noise", "is_refused"), [(5, 0.8, True), (5, 3.0, False), (2, 0.8, False)])
def test_a_task_that_frozen_features_solve_is_not_adapted_to(class_count, noise, is_refused):
    generator = GaussianClasses(class_count, noise=noise)
    task = create_task(*generator.sample([1] * class_count), generator.sample([40] * class_count)[0])
    assert (assess_separation(task) is not None) == is_refused


@pytest.mark.parametrize(
    ("step_degrees", "expected"), [(360, Orientation.UPRIGHT), (90, Orientation.DISCRETE), (1, Orientation.ARBITRARY)]
)
def test_the_orientations_of_a_pool_are_detected(load_published, step_degrees, expected):
    rng, images, extractor = np.random.default_rng(0), [], Extractor(load_published("dinov2-small", 56))
    for _ in range(64):
        image = Image.new("RGB", (224, 224))
        corners = np.array([[112, 50], [90, 170], [134, 170]]) + rng.integers(-6, 7, (3, 2))
        ImageDraw.Draw(image).polygon(corners.ravel().tolist(), "white")
        images.append(
            np.asarray(image.rotate(rng.integers(360) // step_degrees * step_degrees, Image.Resampling.BICUBIC))
        )
    assert detect_orientation(extractor, extractor.embed(images)) is expected


def test_the_compiled_step_of_a_gpu_adapts_as_the_uncompiled_one_does(monkeypatch, toy_directory, tmp_path):
    monkeypatch.setattr("selfjig_tf.training.trainer.get_gpu_memory_bytes", lambda: 2**30)
    backbone = load_backbone(VIT, 32)
    images, recipe = Extractor(backbone).embed(sorted(toy_directory.glob("*/0*.png"))), AdaptationRecipe(3, 8, 1)

    def compute_update(**settings):
        distribution = replace(use_default_device(), precision="float32", **settings)
        weights = contrastive.train_contrastively(backbone, images, recipe, distribution, 0, tmp_path).weights
        return np.concatenate([(weights[name] - value).ravel() for name, value in backbone.weights.items()])

    expected = compute_update()
    assert np.linalg.norm(compute_update(use_xla=True, on_gpu=True) - expected) < 0.1 * np.linalg.norm(expected)

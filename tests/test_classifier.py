import logging
import pickle
import shutil
from copy import deepcopy

import joblib
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from selfjig_tf import SelfJigClassifier, SelfJigError, load
from selfjig_tf.methods.registry import METHODS
from selfjig_tf.serving.saved_model import Session
from tests.factories import create_toy_image, encode_image

RNG = np.random.default_rng(1)
SUPPORT, POOL, QUERIES = (
    np.stack([create_toy_image(index % 3, RNG) for index in range(count)]) for count in (3, 30, 30)
)
QUERY_LABELS = np.arange(30) % 3


@pytest.mark.parametrize("method", METHODS)
def test_every_method_learns_from_arrays_and_differs_from_the_baseline(base_result, method):
    model, baseline = (
        SelfJigClassifier(base_result.extractor, method=name).fit(SUPPORT, [0, 1, 2], unlabeled=POOL)
        for name in (method, "baseline")
    )
    assert model.score(QUERIES, QUERY_LABELS) > 0.8
    assert np.allclose(model.result_.head.weights, baseline.result_.head.weights, atol=0.01) == (method == "baseline")
    expected_counts = {
        "baseline": 0,
        "prototype": 0,
        "self-training": 0,
        "selfjig-graph": 0,
        "flip": 3,
        "selfjig-iterated": 300,
    }
    assert len(model.result_.augmented.labels) == expected_counts.get(method, 30)


def test_each_round_adds_other_jigsaws_to_those_of_selfjig(base_result):
    single, iterated = (
        SelfJigClassifier(base_result.extractor, method=method, max_blocks=6).fit(SUPPORT, [0, 1, 2], POOL).result_
        for method in ("selfjig", "selfjig-iterated")
    )
    jigsaws = iterated.augmented
    np.testing.assert_allclose(jigsaws.features[:30], single.augmented.features, atol=1e-4)
    assert len(np.unique(jigsaws.features, axis=0)) > 250
    assert (iterated.compute_scores(jigsaws.features).argmax(axis=1) == jigsaws.labels).mean() > 0.9


def test_a_fitted_estimator_survives_pickling_and_copying(fitted_classifier):
    joblib.dump(fitted_classifier, "model.joblib")
    copies = [joblib.load("model.joblib"), pickle.loads(pickle.dumps(fitted_classifier)), deepcopy(fitted_classifier)]
    for model in copies:
        np.testing.assert_allclose(model.predict_proba(QUERIES), fitted_classifier.predict_proba(QUERIES), atol=1e-5)
    assert load(copies[0].export("models")).predict(QUERIES).tolist() == fitted_classifier.predict(QUERIES).tolist()


@pytest.mark.parametrize(
    "convert",
    [
        lambda images: list(map(Image.fromarray, images)),
        tf.constant,
        lambda images: tf.unstack(images),
        lambda images: images.astype(np.int64),
        lambda images: tf.constant([encode_image(image, "PNG") for image in images]),
    ],
    ids=["PIL", "tensor", "tensors", "int64", "encoded tensor"],
)
def test_every_image_type_and_numpy_integers_give_the_same_model(tiny_extractor, convert):
    expected = SelfJigClassifier(tiny_extractor, size=32, jigsaws=0).fit(SUPPORT, [0, 1, 2], POOL)
    model = SelfJigClassifier(tiny_extractor, size=np.int64(32), jigsaws=np.int32(0), seed=np.int64(0))
    model.fit(X=convert(SUPPORT), y=tf.range(3), unlabeled=convert(POOL))
    np.testing.assert_allclose(model.predict_proba(X=convert(QUERIES)), expected.predict_proba(QUERIES), atol=1e-4)


def test_numpy_parameters_are_recorded_as_numbers(tiny_extractor):
    model = SelfJigClassifier(tiny_extractor, size=np.int64(32), jigsaws=np.int32(1), seed=np.int64(2))
    record = load(model.fit(SUPPORT, np.array([np.int64(5), 6, 7], object)).export("models")).record
    assert (record["size"], record["seed"], record["settings"]["jigsaws"], record["classes"]) == (32, 2, 1, [5, 6, 7])


def test_transform_gives_the_features_of_the_embed_signature(fitted_classifier, exported_version):
    files = [encode_image(image, "PNG") for image in QUERIES[:3]]
    expected = Session(exported_version).run_signature("embed", files, ["features"])["features"]
    np.testing.assert_allclose(fitted_classifier.transform(files), expected, atol=1e-5)


@pytest.mark.parametrize(("pool", "jigsaws"), [(None, None), (POOL, 0)])
def test_rounds_with_no_jigsaws_give_the_baseline(base_result, pool, jigsaws):
    baseline, iterated = (
        SelfJigClassifier(base_result.extractor, method=method, jigsaws=jigsaws).fit(SUPPORT, [0, 1, 2], unlabeled=pool)
        for method in ("baseline", "selfjig-iterated")
    )
    np.testing.assert_allclose(iterated.predict_proba(QUERIES), baseline.predict_proba(QUERIES), atol=1e-5)


def test_a_model_on_the_rich_readout_is_exported_and_cannot_tell_mirror_images(cpu_recipe_result):
    model = SelfJigClassifier(cpu_recipe_result.extractor).fit(SUPPORT, [0, 1, 2], unlabeled=POOL)
    assert model.score(QUERIES, QUERY_LABELS) > 0.8
    queries = QUERIES[:, :28, :28]
    mirrored = load(model.export("models")).predict_proba(queries[:, :, ::-1])
    np.testing.assert_allclose(mirrored, model.predict_proba(queries), atol=1e-4)


def test_more_blocks_take_jigsaws_further_from_their_probes(tiny_extractor):
    def measure_distance(blocks):
        result = (
            SelfJigClassifier(tiny_extractor, method="jigsaw", max_blocks=blocks).fit(SUPPORT, [0, 1, 2], POOL).result_
        )
        return np.linalg.norm(result.augmented.features - result.task.support.features[result.augmented.labels])

    assert measure_distance(9) > 2 * measure_distance(1)
    with pytest.raises(SelfJigError, match="max_blocks"):
        measure_distance(10)


def test_integer_and_string_labels_agree_and_survive_the_export(tiny_extractor, tmp_path):
    numeric = SelfJigClassifier(tiny_extractor).fit(SUPPORT, [7, 30, 100], unlabeled=POOL)
    names = clone(numeric).fit(SUPPORT, ["7", "30", "100"], unlabeled=POOL)
    assert numeric.predict(QUERIES).astype(str).tolist() == names.predict(QUERIES).tolist()
    assert load(numeric.export(tmp_path)).predict(QUERIES).tolist() == numeric.predict(QUERIES).tolist()


def test_a_seed_repeats_with_or_without_the_cache(tiny_extractor):
    first, again, other = (
        SelfJigClassifier(tiny_extractor, method="selfjig", seed=seed, cache=cache)
        .fit(SUPPORT, [0, 1, 2], POOL)
        .predict_proba(QUERIES)
        for seed, cache in [(1, True), (1, False), (2, True)]
    )
    np.testing.assert_allclose(first, again, atol=1e-4)
    assert np.abs(first - other).max() > 1e-3


def test_without_a_pool_the_default_works_and_says_that_one_would_help(base_result, caplog):
    with caplog.at_level(logging.WARNING):
        assert SelfJigClassifier(base_result.extractor).fit(SUPPORT, [0, 1, 2]).score(QUERIES, QUERY_LABELS) > 0.8
    assert "would help" in caplog.text


def test_a_broken_pool_image_is_skipped_and_a_broken_labeled_one_is_an_error(tiny_extractor, tmp_path):
    (tmp_path / "bad.jpg").write_text("no")
    model = SelfJigClassifier(tiny_extractor).fit(SUPPORT, [0, 1, 2], [*POOL, "bad.jpg"])
    assert [name for name, _ in model.skipped_] == ["bad.jpg"]
    with pytest.raises(SelfJigError, match=r"bad\.jpg"):
        model.fit([*SUPPORT, "bad.jpg"], [0, 1, 2, 2])


@pytest.mark.parametrize("copy", ["copy.png", "copy.bmp"])
def test_the_same_image_under_two_labels_is_an_error_that_names_both(tiny_extractor, toy_directory, copy):
    shutil.copy(toy_directory / "red/00.png", "one.png")
    Image.open("one.png").save(copy)
    with pytest.raises(SelfJigError, match=rf"one\.png is 'a' and {copy} is 'c'"):
        SelfJigClassifier(tiny_extractor).fit(["one.png", toy_directory / "blue/00.png", copy], ["a", "b", "c"])


@pytest.mark.parametrize(
    ("images", "labels", "options", "cause"),
    [
        (SUPPORT, [0, 0, 0], {}, "two classes"),
        (SUPPORT, [0, 1], {}, "one label"),
        (SUPPORT, [0, np.nan, 1], {}, "missing label"),
        (SUPPORT, ["a", None, "b"], {}, "missing label"),
        (SUPPORT > 99, [0, 1, 2], {}, "numeric"),
        (SUPPORT, [0, 1, 2], {"value_range": (9, 1)}, "LOW below HIGH"),
        (SUPPORT[0], [0], {}, "Pass a batch"),
        (SUPPORT, [0, 1, 2], {"method": "magic"}, "must be one of"),
        (SUPPORT, [0, 1, 2], {"method": "selfjig-base"}, "train-base"),
    ],
)
def test_wrong_input_is_refused(tiny_extractor, images, labels, options, cause):
    with pytest.raises(SelfJigError, match=cause):
        SelfJigClassifier(tiny_extractor, **options).fit(images, labels)


def test_predicting_needs_fitting():
    with pytest.raises(NotFittedError):
        SelfJigClassifier().predict(QUERIES)


def test_a_failed_fit_leaves_the_estimator_unfitted(toy_directory, tiny_extractor):
    estimator, paths = SelfJigClassifier(tiny_extractor), sorted(toy_directory.glob("red/0[01].png"))
    with pytest.raises(SelfJigError, match="two classes"):
        estimator.fit(paths, ["red", "red"])
    with pytest.raises(NotFittedError):
        estimator.predict(paths)

import numpy as np
import pytest

from tests.factories import GaussianClasses, create_task, fit_features


@pytest.mark.parametrize("method", ["selfjig-graph", "baseline", "prototype"])
def test_probabilities_rank_as_the_head_does_and_are_higher_when_correct(method):
    generator = GaussianClasses(5, noise=1.8)
    result = fit_features(create_task(*generator.sample([1] * 5), generator.sample([30] * 5)[0]), method)
    queries, query_labels = generator.sample([200] * 5)
    probabilities = result.calibrate(0.05).predict(queries)["probabilities"]
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-5)
    assert (probabilities.argmax(axis=1) == result.compute_scores(queries).argmax(axis=1)).all()
    is_correct = probabilities.argmax(axis=1) == query_labels
    assert probabilities.max(axis=1)[is_correct].mean() > probabilities.max(axis=1)[~is_correct].mean() + 0.1


@pytest.mark.parametrize("rate", [0, 0.05, 0.3])
def test_the_requested_fraction_of_known_images_is_flagged_and_the_score_does_not_depend_on_it(rate):
    generator = GaussianClasses(4, noise=0.8)
    result = fit_features(create_task(*generator.sample([1] * 4), generator.sample([150] * 4)[0]))
    queries = generator.sample([300] * 4)[0]
    outputs, default_outputs = (result.calibrate(each).predict(queries) for each in (rate, 0.05))
    assert outputs["unknown"].mean() == pytest.approx(rate, abs=0.02 + rate / 6)
    np.testing.assert_array_equal(outputs["unknown_score"] > 0, default_outputs["unknown"])


@pytest.mark.parametrize(("frame_count", "outlier_count"), [(1, 0), (5, 0), (1, 13)])
def test_foreign_images_are_flagged_with_duplicates_or_outliers_in_the_pool(frame_count, outlier_count):
    generator, foreign = GaussianClasses(4, noise=0.8), GaussianClasses(20, seed=1, noise=0.8)
    known = generator.sample([30] * 4)[0].repeat(frame_count, axis=0)
    pool = np.concatenate([known, foreign.sample([1] * outlier_count + [0])[0] - 0.5])
    model = fit_features(create_task(*generator.sample([1] * 4), pool)).calibrate(0.05)
    outputs = model.predict(foreign.sample([10] * 20)[0] - 0.5)
    assert outputs["unknown"].mean() > 0.95
    assert outputs["probabilities"].max() < 0.6
    assert model.predict(generator.sample([100] * 4)[0])["unknown"].mean() < 0.12


@pytest.mark.parametrize("method", ["selfjig-graph", "selfjig"])
@pytest.mark.parametrize("pool_size", [30, 300])
def test_a_tight_foreign_group_in_the_pool_is_flagged_with_low_confidence(method, pool_size):
    generator = GaussianClasses(5, noise=0.8)
    support, labels = generator.sample([1] * 4)
    features, classes = generator.sample([pool_size] * 4 + [pool_size // 5])
    outputs = fit_features(create_task(support, labels, features), method).calibrate(0.05).predict(features)
    confidence = outputs["probabilities"].max(axis=1)
    assert outputs["unknown"][classes == 4].all()
    assert confidence[classes == 4].max() < 0.6 < np.quantile(confidence[classes < 4], 0.1)


def test_a_labeled_class_that_the_pool_lacks_is_no_outlier():
    generator = GaussianClasses(4, noise=0.6)
    model = fit_features(create_task(*generator.sample([1] * 4), generator.sample([60, 1, 1, 0])[0])).calibrate(0.05)
    outputs = model.predict(generator.sample([0, 0, 0, 100])[0])
    assert np.median(outputs["probabilities"][:, 3]) > 0.7


def test_near_duplicate_labeled_images_do_not_make_everything_unknown():
    generator = GaussianClasses(4, noise=0.8)
    support, labels = (array.repeat(5, axis=0) for array in generator.sample([1] * 4))
    support += generator.rng.normal(0, 0.05, support.shape)
    model = fit_features(create_task(support, labels, support[:0])).calibrate(0.05)
    assert model.predict(generator.sample([100] * 4)[0])["unknown"].mean() < 0.1

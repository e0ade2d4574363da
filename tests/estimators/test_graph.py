import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.linear_model import Ridge

from selfjig_tf.arrays import encode_one_hot, normalize_rows
from selfjig_tf.estimators.config import DEFAULT_CONFIG
from selfjig_tf.estimators.graph import GraphClassifier
from selfjig_tf.estimators.linear import LeaveOneOutRidge, build_ridge_targets
from selfjig_tf.estimators.neighbors import find_unique_indices
from selfjig_tf.estimators.transform import fit_block_weights
from tests.factories import GaussianClasses, compute_accuracy, create_task, fit_features


def compute_gain(task, queries, query_labels):
    graph, prototype = (fit_features(task, method) for method in ("selfjig-graph", "prototype"))
    return compute_accuracy(graph, queries, query_labels) - compute_accuracy(prototype, queries, query_labels)


def compute_mean_gain(pool_counts, frame_count=1, first_shots=1):
    gains = []
    for seed in range(30):
        generator = GaussianClasses(len(pool_counts), seed, noise=1.6)
        pool = generator.sample(pool_counts)[0].repeat(frame_count, axis=0)
        support, labels = generator.sample([first_shots] + [1] * (len(pool_counts) - 1))
        task = create_task(support, labels, pool + generator.rng.normal(0, 0.1, pool.shape).astype(np.float32))
        gains.append(compute_gain(task, *generator.sample([40] * len(pool_counts))))
    return np.mean(gains)


def test_an_even_pool_raises_accuracy():
    assert compute_mean_gain([30] * 5) > 0.1


@pytest.mark.parametrize(
    ("counts", "frame_count"), [([57, 1, 1, 1, 0], 1), ([60, 0], 1), ([4] * 5, 15), ([0] * 5, 1), ([1, 0], 1)]
)
def test_an_imbalanced_duplicated_or_missing_pool_does_not_lower_accuracy(counts, frame_count):
    assert compute_mean_gain(counts, frame_count) > -0.01


def test_unequal_shots_without_a_pool_do_not_lower_accuracy():
    assert compute_mean_gain([0] * 5, first_shots=20) > -0.01


@pytest.mark.parametrize(("deviation", "shots", "pool_size"), [(0.3, 1, 30), (0.25, 5, 30), (0.3, 1, 3)])
def test_many_noisy_classes_are_not_below_prototypes(deviation, shots, pool_size):
    generator = GaussianClasses(100, width=768, noise=1)
    generator.centers = generator.rng.normal(0, deviation, generator.centers.shape)
    task = create_task(*generator.sample([shots] * 100), generator.sample([pool_size] * 100)[0])
    assert compute_gain(task, *generator.sample([30] * 100)) >= 0


def test_the_estimator_follows_scikit_learns_semi_supervised_convention():
    features, labels = GaussianClasses(3).sample([30] * 3)
    y = np.where(np.arange(90) % 30 == 0, labels * 10, -1)
    estimator = clone(GraphClassifier()).fit(features, y)
    assert estimator.classes_.tolist() == [0, 10, 20]
    assert np.mean(estimator.transduction_ == labels * 10) > 0.95
    assert estimator.pool_uniformity_ > 0.8
    np.testing.assert_allclose(estimator.label_distributions_.sum(axis=1), 1, atol=1e-5)


def test_the_estimator_imports_no_tensorflow():
    script = "import sys; from selfjig_tf import GraphClassifier; sys.exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_many_labels_of_overlapping_classes_are_not_far_below_prototypes():
    gains = []
    for seed in range(10):
        generator = GaussianClasses(5, seed, noise=4.0)
        task = create_task(*generator.sample([20] * 5), generator.sample([30] * 5)[0])
        gains.append(compute_gain(task, *generator.sample([40] * 5)))
    assert np.mean(gains) > -0.02


@pytest.mark.parametrize("count", [20, 100], ids=["kernel form", "feature form"])
def test_leave_one_out_scores_equal_refitting(count):
    vectors, labels = GaussianClasses(2, width=30).sample([count // 2] * 2)
    vectors, sample_class_weights = normalize_rows(vectors), encode_one_hot(labels, 2)
    targets, weights = build_ridge_targets(sample_class_weights)
    padded = np.pad(vectors, [(0, 0), (0, 1)], constant_values=1)
    expected = Ridge(0.01, fit_intercept=False).fit(padded[1:], targets[1:], weights[1:]).predict(padded[:1])
    scores = LeaveOneOutRidge(vectors, 0.01).compute_scores(sample_class_weights)
    np.testing.assert_allclose(scores[:1], expected, atol=1e-3)


def test_one_of_each_group_of_near_duplicates_is_kept_across_blocks():
    scenes = normalize_rows(np.random.default_rng(0).normal(size=(700, 64)))
    assert find_unique_indices(np.tile(scenes, (4, 1)), 0.88).tolist() == list(range(700))


def test_a_block_that_aligns_with_the_last_outweighs_one_that_does_not():
    last = GaussianClasses(5, width=32).sample([30] * 5)[0]
    noise = np.random.default_rng(1).normal(size=last.shape)
    transform = fit_block_weights(np.hstack([noise, last + 0.2 * noise, last]), (32, 32, 32), DEFAULT_CONFIG)
    assert transform.block_weights[1] > 100 * transform.block_weights[0]


def test_identical_pool_images_give_finite_probabilities():
    support, labels = GaussianClasses(2).sample([1, 1])
    model = fit_features(create_task(support, labels, np.ones((50, 64), np.float32))).calibrate(0.05)
    assert model.predict(support)["probabilities"].argmax(axis=1).tolist() == [0, 1]


@pytest.mark.parametrize(("shots", "pool_size"), [(1, 3000), (3000, 10)])
def test_memory_and_references_are_bounded_for_many_images(shots, pool_size):
    generator = GaussianClasses(10)
    task = create_task(*generator.sample([shots] * 10), generator.sample([pool_size] * 10)[0])
    tracemalloc.start()
    model = fit_features(task).calibrate(0.05)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 30_000**2 * 4 / 8
    assert len(model.novelty.references) <= 2100

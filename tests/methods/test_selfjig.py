from dataclasses import dataclass, field

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from selfjig_tf.arrays import normalize_rows
from selfjig_tf.config import CLASSIFIERS, METHOD_NAMES, MethodSettings
from selfjig_tf.features.base_images import BaseImages
from selfjig_tf.methods.augmenter import AugmentedImages, Augmenter, repeat_labels
from selfjig_tf.methods.registry import METHODS, create_method
from selfjig_tf.methods.selfjig import select_confident_half
from tests.factories import GaussianClasses, compute_accuracy, create_task, fit_features


@dataclass(frozen=True)
class FakeAugmenter(Augmenter):
    """Gives every jigsaw of class c the features `class_features[c]`, or those of its probe."""

    class_features: np.ndarray | None = field(default=None)

    def embed_images(self, task, probes, batches):
        labels = repeat_labels(task, probes)
        means = task.support.features[np.unique(task.labels, return_index=True)[1]]
        return AugmentedImages((means if self.class_features is None else self.class_features)[labels], labels)


def fit_jigsaws(task, method, augmenter=None, **settings):
    return create_method(MethodSettings(method, **settings)).fit(task, augmenter or FakeAugmenter(None)).augmented


def test_the_command_line_lists_every_registered_method():
    assert tuple(METHODS) == METHOD_NAMES


def test_the_baseline_is_logistic_regression_on_normalized_features():
    support, labels = GaussianClasses(3).sample([4, 2, 1])
    head = fit_features(create_task(support, labels, support[:0]), "baseline").head
    expected = LogisticRegression(alpha=0.1, class_weight="balanced").fit(normalize_rows(support), labels)
    np.testing.assert_allclose(head.weights.T, expected.coef_, atol=1e-2)


@pytest.mark.parametrize("method", ["baseline", "self-training", "selfjig-graph"])
@pytest.mark.parametrize("classifier", CLASSIFIERS)
@pytest.mark.parametrize("class_count", [2, 4])
def test_a_class_with_one_label_weighs_as_much_as_one_with_twenty(method, classifier, class_count):
    generator = GaussianClasses(class_count, noise=0.7)
    task = create_task(*generator.sample([20] + [1] * (class_count - 1)), generator.sample([10] * class_count)[0])
    assert compute_accuracy(fit_features(task, method, classifier), *generator.sample([30] * class_count)) > 0.9


def test_self_training_gains_from_the_pool():
    gains = []
    for seed in range(10):
        generator = GaussianClasses(5, seed, noise=1.6)
        task = create_task(*generator.sample([1] * 5), generator.sample([30] * 5)[0])
        test = generator.sample([40] * 5)
        gains.append(
            np.diff([compute_accuracy(fit_features(task, name), *test) for name in ("baseline", "self-training")])
        )
    assert np.mean(gains) > 0.05


def test_the_gallery_is_the_more_confident_half_of_each_predicted_class():
    gallery = select_confident_half(np.array([0, 0, 0, 0, 2]), np.array([0.1, 0.9, 0.5, 0.7, 0.2]), class_count=4)
    assert [indices.tolist() for indices in gallery] == [[1, 3], [], [4], []]


@pytest.mark.parametrize("method", ["selfjig", "selfjig-graph"])
def test_jigsaws_take_blocks_only_from_the_probes_predicted_class(method):
    generator = GaussianClasses(3, noise=0.5)
    pool, pool_labels = generator.sample([10, 10, 0])
    specs = fit_jigsaws(create_task(*generator.sample([1, 1, 1]), pool), method, jigsaws=10).jigsaw_specs
    assert [(spec.probe.index, pool_labels[spec.gallery_sources].tolist()) for spec in specs] == [
        (0, [0] * 10),
        (1, [1] * 10),
    ]


def test_each_round_takes_its_gallery_from_the_refitted_head():
    generator = GaussianClasses(2, noise=0.3)
    pool, pool_labels = generator.sample([10, 10])
    task = create_task(*generator.sample([1, 1]), pool)
    # Jigsaws with the other class's features invert the head after the first round.
    augmented = fit_jigsaws(task, "selfjig-iterated", FakeAugmenter(None, class_features=task.support.features[::-1]))
    assert [set(pool_labels[spec.gallery_sources]) for spec in augmented.jigsaw_specs[:4]] == [{0}, {1}, {1}, {0}]
    assert len(augmented.labels) == 200


def test_classes_with_many_labels_get_fewer_jigsaws_per_image():
    generator = GaussianClasses(3)
    task = create_task(*generator.sample([5, 25, 60]), generator.sample([9] * 3)[0])
    assert np.bincount(fit_jigsaws(task, "jigsaw").labels, minlength=3).tolist() == [50, 50, 0]


def test_galleries_are_drawn_uniformly():
    generator = GaussianClasses(2)
    task = create_task(*generator.sample([1, 1]), generator.sample([5, 5])[0])
    spec = fit_jigsaws(task, "jigsaw", jigsaws=5000).jigsaw_specs[0]
    assert np.bincount(spec.gallery_sources) == pytest.approx([500] * 10, rel=0.2)


def test_selfjig_base_takes_similar_base_images():
    generator = GaussianClasses(3, noise=0.3)
    features, base_labels = generator.sample([40] * 3)
    support, labels = generator.sample([1, 1])
    augmenter = FakeAugmenter(None, BaseImages(list(range(120)), features))
    specs = fit_jigsaws(create_task(support, labels, support[:0]), "selfjig-base", augmenter).jigsaw_specs
    assert [set(base_labels[spec.gallery_sources]) for spec in specs] == [{0}, {1}]

import numpy as np
import pytest

from selfjig_tf.arrays import normalize_rows
from selfjig_tf.estimators.graph import GraphClassifier
from selfjig_tf.estimators.names import TextPrior
from tests.factories import GaussianClasses


def fit_episodes(get_embeddings, pool_size=20):
    """The mean accuracy and the mean weight of the names."""
    results = []
    for seed in range(8):
        generator = GaussianClasses(5, seed, noise=2.4)
        (support, labels), (pool, _), (queries, query_labels) = (
            generator.sample([count] * 5) for count in (1, pool_size, 30)
        )
        embeddings = get_embeddings(normalize_rows(generator.centers - 0.5).astype(np.float32), generator.rng)
        prior = None if embeddings is None else TextPrior(embeddings, slice(0, 64))
        model = GraphClassifier().fit_split(support, labels, pool, text_prior=prior)
        results.append((np.mean(model.predict(queries) == query_labels), model.propagation_.name_weight))
    return np.mean(results, axis=0)


@pytest.mark.parametrize("pool_size", [0, 20])
def test_right_names_help(pool_size):
    accuracy, weight = fit_episodes(lambda centers, _: centers, pool_size)
    assert accuracy > fit_episodes(lambda *_: None, pool_size)[0] + 0.15
    assert weight > 0.7


@pytest.mark.parametrize(
    "get_embeddings",
    [
        lambda centers, _: np.roll(centers, 1, axis=0),
        lambda centers, rng: normalize_rows(rng.normal(1, 0.05, centers.shape)).astype(np.float32),
        lambda centers, _: np.tile(centers[:1], (5, 1)),
    ],
    ids=["names of other classes", "names that mean nothing", "identical names"],
)
def test_useless_names_get_no_weight_and_do_no_harm(get_embeddings):
    accuracy, weight = fit_episodes(get_embeddings)
    assert accuracy > fit_episodes(lambda *_: None)[0] - 0.01
    assert weight < 0.05

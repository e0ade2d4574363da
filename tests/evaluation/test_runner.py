import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from selfjig_tf import SelfJigClassifier, SelfJigError, evaluate
from selfjig_tf.backbones.registry import load_backbone
from selfjig_tf.config import POOL_KINDS, EpisodeSettings, MethodSettings
from selfjig_tf.data.datasets import LabeledImages, read_data
from selfjig_tf.evaluation.episodes import replace_queries, sample_episodes
from selfjig_tf.evaluation.runner import EpisodeRunner, summarize_scores
from selfjig_tf.features.extractor import EmbeddedImages, Extractor
from selfjig_tf.methods.registry import METHODS, load_base_images
from tests.factories import GaussianClasses, write_classes

SMALL = {"ways": 3, "queries": 5, "pool_size": 8, "episodes": 3}


def create_placeholder_data(ways, each):
    return LabeledImages([""] * (ways * each), [f"{index // each:04}" for index in range(ways * each)])


@pytest.mark.parametrize("pool", POOL_KINDS)
def test_roles_are_disjoint_and_pools_have_their_shape(pool):
    data = create_placeholder_data(12, 80)
    for episode in sample_episodes(data, EpisodeSettings(shots=(3, 1), pool=pool, episodes=20)):
        used = np.concatenate([episode.support, episode.pool, episode.queries])
        assert len(set(used)) == len(used)
        assert (data.targets[episode.queries] == episode.classes[episode.query_labels]).all()
        assert np.bincount(episode.labels).tolist() == [3, 1, 1, 1, 1]
        counts = np.bincount(data.targets[episode.pool], minlength=12)
        own = counts[episode.classes]
        assert {
            "even": own.tolist() == [30] * 5 and counts.sum() == 150,
            "skewed": own.max() <= 50 and 50 <= counts.sum() <= 100,
            "dominant": own.max() == 57 and counts.sum() == 60,
            "distractors": own.tolist() == [30] * 5 and counts.sum() == 300,
            "none": counts.sum() == 0,
        }[pool]


def test_an_impossible_episode_is_refused_with_the_numbers():
    with pytest.raises(SelfJigError, match=r"needs 46 images .* has 20"):
        sample_episodes(create_placeholder_data(5, 20), EpisodeSettings())
    with pytest.raises(SelfJigError, match="need 6 classes"):
        sample_episodes(create_placeholder_data(5, 80), EpisodeSettings(pool="distractors"))


@pytest.mark.parametrize("method", METHODS)
def test_shuffling_the_hidden_labels_changes_no_prediction(toy_directory, base_result, method):
    data = read_data(toy_directory)
    episodes = sample_episodes(data, EpisodeSettings(**SMALL))
    rng = np.random.default_rng(0)
    shuffled = [
        replace(
            e,
            query_labels=rng.permutation(e.query_labels),
            classes=e.classes[::-1],
            pool_fractions=rng.dirichlet([1] * 3),
        )
        for e in episodes
    ]
    extractor, base = (
        Extractor(load_backbone(base_result.extractor)),
        load_base_images([method], base_result.extractor, None),
    )
    # The second run gets bare file contents, so that not even a directory's name could tell a class.
    runs = (data.paths, episodes), ([Path(path).read_bytes() for path in data.paths], shuffled)
    original, anonymized = (
        [
            result.compute_scores(queries)
            for _, result, queries in EpisodeRunner.embed_episodes(*arguments, extractor, base).fit_episodes(
                MethodSettings(method, jigsaws=2)
            )
        ]
        for arguments in runs
    )
    np.testing.assert_array_equal(original, anonymized)


def test_an_episode_is_fitted_exactly_as_the_estimator_fits_it(toy_directory, tiny_extractor):
    data = read_data(toy_directory)
    episodes = sample_episodes(data, EpisodeSettings(**SMALL))
    *_, (episode, result, _) = EpisodeRunner.embed_episodes(
        data.paths, episodes, Extractor(load_backbone(tiny_extractor))
    ).fit_episodes(MethodSettings())
    model = SelfJigClassifier(tiny_extractor).fit(result.task.support.sources, episode.labels, result.task.pool.sources)
    np.testing.assert_allclose(model.result_.head.weights, result.head.weights, atol=1e-2)


def test_the_command_gives_json_that_a_seed_repeats(toy_directory, tiny_extractor, run_command):
    command = [
        "evaluate",
        toy_directory,
        "--extractor",
        tiny_extractor,
        "--ways=3",
        "--queries=5",
        "--pool-size=8",
        "--episodes=3",
        "--method=selfjig,flip",
    ]
    first, again = (json.loads(run_command(*command, "--json").stdout) for _ in range(2))
    assert first == again
    assert {"accuracy", "ci95", "weighted_accuracy", "difference"} <= first["results"]["selfjig"].keys()
    assert "from baseline" in run_command(*command).stdout


def test_queries_can_come_from_a_test_set_that_shares_no_file(toy_directory, base_result):
    test = write_classes(Path("test"), ["green", "blue", "red"], 4)  # green and blue swapped
    results = evaluate(
        toy_directory, test=test, extractor=base_result.extractor, methods=["baseline"], **{**SMALL, "shots": 5}
    )
    assert results.results["baseline"].accuracy == pytest.approx(1 / 3, abs=0.1)
    with pytest.raises(SelfJigError, match="must not be in DATA"):
        evaluate(toy_directory, test=toy_directory, extractor=base_result.extractor, **SMALL)


def test_intervals_and_differences_are_paired():
    baseline = np.random.default_rng(0).uniform(0.2, 0.8, (400, 3))
    result = summarize_scores(baseline + 0.1, baseline)
    assert result.ci95 == pytest.approx(1.96 * baseline[:, 0].std() / 20, rel=0.01)
    assert (result.difference, result.difference_ci95) == pytest.approx((0.1, 0))


def test_the_low_shot_protocol_runs_at_imagenets_shape(tiny_extractor):
    """311 novel classes at once, each with 50 pool and 50 test images, on synthetic features."""
    extractor = Extractor(load_backbone(tiny_extractor))
    generator = GaussianClasses(311, width=sum(extractor.backbone.feature_dims), noise=0.8)
    (train, _), (test, query_labels) = generator.sample([51] * 311), generator.sample([50] * 311)
    count = len(train) + len(test)
    images = EmbeddedImages(
        [""] * count, np.concatenate([train, test]), [index.to_bytes(8) for index in range(count)], np.arange(count), []
    )
    (episode,) = sample_episodes(
        create_placeholder_data(311, 51), EpisodeSettings(ways=0, queries=0, pool_size=50, episodes=1)
    )
    runner = EpisodeRunner(images, [replace_queries(episode, query_labels, len(train))], extractor)
    (plain, _, plain_top5), (graph, _, top5) = (
        runner.score_method(MethodSettings(name, jigsaws=0))[0] for name in ("baseline", "selfjig-graph")
    )
    assert (len(episode.pool), len(runner.episodes[0].queries)) == (15_550, 15_550)
    assert 0.3 < plain < plain_top5
    assert plain < graph < top5

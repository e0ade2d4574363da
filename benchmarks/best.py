"""`--preset best` beside the peers that users would try, on the same episodes and features."""

from dataclasses import replace
from functools import cache

import numpy as np
from sklearn.linear_model import LogisticRegression

from selfjig_tf.backbones.joined import JoinedBackbone
from selfjig_tf.config import BEST_EXTRACTOR, MethodSettings
from selfjig_tf.estimators.names import TextPrior
from selfjig_tf.estimators.transform import FeatureTransform
from selfjig_tf.evaluation.runner import EpisodeRunner
from selfjig_tf.features.class_names import create_text_prior
from selfjig_tf.features.extractor import Extractor

from .accuracy import query_peers
from .adapting import adapt_to_half, decide_draws, draw_episodes, score_draws
from .calibration import measure_calibration_error
from .episodes import create_runner, embed_image_set
from .harness import (
    DEVELOPMENT_SETS,
    SEED,
    USER_SETS,
    format_percentages,
    load_extractor,
    print_header,
    print_row,
    run_sections,
)

BEST, EPISODE_COUNT = (BEST_EXTRACTOR,), 60


@cache
def embed_names(name: str, is_numeric: bool = False) -> TextPrior:
    classes = embed_image_set(name)[0].classes
    return create_text_prior(load_extractor(*BEST).backbone, range(len(classes)) if is_numeric else classes, {}, True)


def create_best_runner(name: str, names: str = "right", **settings: object) -> EpisodeRunner:
    """`names` is "right", "shuffled" (anew in each episode), "numeric" or "none"."""
    runner = create_runner(name, BEST, episodes=EPISODE_COUNT, **settings)
    runner.text_prior = None if names == "none" else embed_names(name, names == "numeric")
    if names == "shuffled":
        rng = np.random.default_rng(SEED)
        runner.episodes = [replace(episode, classes=rng.permutation(episode.classes)) for episode in runner.episodes]
    return runner


def score_runner(runner: EpisodeRunner) -> float:
    return runner.score_method(MethodSettings())[:, 0].mean()


def score_peers(runner: EpisodeRunner) -> dict[str, float]:
    """Zero-shot SigLIP 2, and a linear probe and easyfsl's methods on the joined features."""
    features, prior, episodes = runner.images.features, runner.text_prior, runner.episodes
    vectors = FeatureTransform(runner.extractor.backbone.feature_dims)(features)
    predictions = {
        "zero-shot SigLIP 2": [
            (features[each.queries, prior.block] @ prior.embeddings[each.classes].T).argmax(axis=1) for each in episodes
        ],
        "linear probe": [
            LogisticRegression(alpha=0.1).fit(vectors[each.support], each.labels).predict(vectors[each.queries])
            for each in episodes
        ],
    } | {peer: result["predictions"] for peer, result in query_peers(runner).items()}
    return {
        peer: np.mean([episode.query_labels == predicted for episode, predicted in zip(episodes, rows, strict=False)])
        for peer, rows in predictions.items()
    }


def print_scores(title: str, scores: list[float]) -> None:
    print_row(title, *format_percentages([*scores, np.mean(scores[: len(USER_SETS)]), np.mean(scores)]))


def report_five_way() -> None:
    """A pool of 150 images is too small to adapt to, so the extractors are frozen."""
    print_header("5-way 1-shot, even pool", *DEVELOPMENT_SETS, "user sets", "all")
    for names in ("right", "none", "shuffled", "numeric"):
        print_scores(
            f"`--preset best`, names: {names}",
            [score_runner(create_best_runner(name, names)) for name in DEVELOPMENT_SETS],
        )
    print_scores(
        "the default", [score_runner(create_runner(name, episodes=EPISODE_COUNT)) for name in DEVELOPMENT_SETS]
    )
    peers = [score_peers(create_best_runner(name)) for name in DEVELOPMENT_SETS]
    for peer in peers[0]:
        print_scores(peer, [scores[peer] for scores in peers])


def report_pools() -> None:
    print_header("pool, user sets", "`--preset best`", "the best peer", "calibration error: mean, worst set")
    for pool in ("even", "skewed", "dominant", "distractors"):
        runners = [
            create_best_runner(name, pool=pool) for name in USER_SETS if (name, pool) != ("flowers", "distractors")
        ]
        accuracies, peers = list(map(score_runner, runners)), list(map(score_peers, runners))
        errors = [measure_calibration_error(runner, MethodSettings()) for runner in runners]
        peer_accuracy, peer = max((np.mean([scores[peer] for scores in peers]), peer) for peer in peers[0])
        print_row(
            pool,
            f"{100 * np.mean(accuracies):.1f}",
            f"{100 * peer_accuracy:.1f} ({peer})",
            f"{np.mean(errors):.3f}, {max(errors):.3f}",
        )


def report_all_classes() -> None:
    """The protocol of benchmarks/adapting.py, with adapting where the preset decides on it."""
    print_header("all classes, 1-shot", *DEVELOPMENT_SETS, "user sets", "all")
    best, peers = [], []
    for name in DEVELOPMENT_SETS:
        scores, is_adapted = (
            score_draws(name, load_extractor(*BEST), 1, text_prior=embed_names(name)),
            decide_draws(name, 1),
        )
        if is_adapted.any():
            joined = JoinedBackbone.join([adapt_to_half(name).backbone, load_extractor("siglip2-base").backbone])
            scores[is_adapted] = score_draws(name, Extractor(joined, cache=True), 1, text_prior=embed_names(name))[
                is_adapted
            ]
        best.append(scores[:, 0].mean())
        peers.append(
            score_peers(
                EpisodeRunner(
                    embed_image_set(name, BEST)[1],
                    draw_episodes(name, 1),
                    load_extractor(*BEST),
                    None,
                    embed_names(name),
                )
            )
        )
    print_scores("`--preset best`", best)
    for peer in peers[0]:
        print_scores(peer, [scores[peer] for scores in peers])


if __name__ == "__main__":
    run_sections([report_five_way, report_pools, report_all_classes])

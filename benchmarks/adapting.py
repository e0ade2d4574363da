"""What adapting and jigsaws add. Half of a set is the pool, the other half the test set, and every class takes part.

Each pool is adapted to once, without labels, and is cached. SELFJIG_BENCH_SETS limits the sets.
"""

import os
from dataclasses import replace
from functools import cache

import numpy as np

from selfjig_tf.arrays import group_indices_by_class
from selfjig_tf.config import UNKNOWN_RATE
from selfjig_tf.estimators.names import TextPrior
from selfjig_tf.evaluation.episodes import Episode
from selfjig_tf.evaluation.metrics import compute_mean_and_ci95
from selfjig_tf.features.extractor import Extractor
from selfjig_tf.methods.augmenter import Augmenter
from selfjig_tf.methods.graph import SelfJigGraph
from selfjig_tf.methods.task import FewShotTask
from selfjig_tf.training.adapter import Adaptation, Adapter
from selfjig_tf.training.assessment import select_distinct_indices
from selfjig_tf.training.recipes import ADAPTATION_SIZE, AdaptationRecipe

from .episodes import embed_image_set
from .harness import (
    COMMAND,
    DEVELOPMENT_SETS,
    SEED,
    format_percentages,
    load_extractor,
    print_header,
    print_row,
    run_sections,
)
from .timing import SCRATCH_DIRECTORY, measure_command

SETS = os.environ.get("SELFJIG_BENCH_SETS", "").split() or DEVELOPMENT_SETS
SMALL = ("dinov2-small", ADAPTATION_SIZE)
DRAW_COUNTS = {1: 30, 5: 10}
DEFAULT_RECIPE = AdaptationRecipe()


def split_halves(name: str) -> list[np.ndarray]:
    """The indices of the pool and of the test set."""
    return np.array_split(np.random.default_rng(SEED).permutation(len(embed_image_set(name, SMALL)[1])), 2)


@cache
def create_adapter(recipe: AdaptationRecipe = DEFAULT_RECIPE) -> Adapter:
    return Adapter(load_extractor(*SMALL).backbone, keeps_size=True, cache=True, seed=0, recipe=recipe)


def decide_draws(name: str, shots: int) -> np.ndarray:
    """bool [draws]: whether `fewshot --adapt` adapts with these labels."""
    images, decisions = embed_image_set(name, SMALL)[1], []
    for episode in draw_episodes(name, shots):
        distinct = select_distinct_indices(images.features[episode.pool], load_extractor(*SMALL).backbone.feature_dims)
        decisions.append(
            create_adapter().assess_pool(
                images.select(episode.pool[distinct]), images.select(episode.support), episode.labels
            )
        )
    return np.array([decision.should_adapt for decision in decisions])


def adapt_to_indices(name: str, indices: np.ndarray, recipe: AdaptationRecipe = DEFAULT_RECIPE) -> Adaptation:
    return create_adapter(recipe).adapt_backbone(embed_image_set(name, SMALL)[1].select(indices))


@cache
def adapt_to_half(name: str, recipe: AdaptationRecipe = DEFAULT_RECIPE) -> Extractor:
    return Extractor(adapt_to_indices(name, split_halves(name)[0], recipe).backbone, cache=True)


def draw_episodes(name: str, shots: int) -> list[Episode]:
    """Draws of the labeled images from the pool."""
    targets, (pool, test), episodes = embed_image_set(name, SMALL)[0].targets, split_halves(name), []
    for draw in range(DRAW_COUNTS[shots]):
        rng, classes = np.random.default_rng([SEED, draw]), np.unique(targets)
        support = np.concatenate(
            [rng.choice(pool[group], shots, False) for group in group_indices_by_class(targets[pool])]
        )
        fractions = np.bincount(targets[pool]) / len(pool)
        episodes.append(
            Episode(classes, support, targets[support], np.setdiff1d(pool, support), test, targets[test], fractions)
        )
    return episodes


def score_draws(
    name: str,
    extractor: Extractor,
    shots: int,
    jigsaws: int = 0,
    draw_count: int | None = None,
    text_prior: TextPrior | None = None,
) -> np.ndarray:
    """[draws, 3]: on the test set, the accuracy, the mean confidence and the fraction flagged as unknown."""
    images, rows = extractor.embed(embed_image_set(name, SMALL)[0].paths), []
    for episode in draw_episodes(name, shots)[:draw_count]:
        image_sets = images.select(episode.support), episode.labels, images.select(episode.pool)
        task = FewShotTask(*image_sets, extractor.backbone.feature_dims, text_prior)
        result = SelfJigGraph(images_per_probe=jigsaws).fit(task, Augmenter(extractor, persist=False))
        outputs = result.calibrate(UNKNOWN_RATE).predict(images.features[episode.queries])
        is_correct = outputs["probabilities"].argmax(axis=1) == episode.query_labels
        rows.append([is_correct.mean(), outputs["probabilities"].max(axis=1).mean(), outputs["unknown"].mean()])
    return np.array(rows)


def report_sets() -> None:
    for shots in DRAW_COUNTS:
        titles = (
            "frozen, 112 px",
            "`--adapt --size 112`",
            "frozen, 224 px",
            "`--adapt`",
            "its mean confidence",
            "% flagged unknown",
        )
        print_header(f"{shots}-shot", "% of draws that adapt", *titles)
        rows = []
        for name in SETS:
            is_adapted = decide_draws(name, shots)[:, None]
            small, large = (score_draws(name, load_extractor(*key), shots) for key in (SMALL, ()))
            adapted = score_draws(name, adapt_to_half(name), shots) if is_adapted.any() else small
            scores = small, np.where(is_adapted, adapted, small), large, np.where(is_adapted, adapted, large)
            rows.append([is_adapted.mean(), *(each[:, 0].mean() for each in scores), *scores[-1][:, 1:].mean(axis=0)])
            print_row(name, *format_percentages(rows[-1]))
        print_row("mean", *format_percentages(np.mean(rows, axis=0)))


def report_time() -> None:
    """Run it while nothing else does."""
    data, pool = embed_image_set("plant-seedlings", SMALL)[0], split_halves("plant-seedlings")[0]
    command = [*COMMAND, "adapt", *data.select(pool).paths, "--no-cache", "--out", SCRATCH_DIRECTORY / "adapted"]
    print_header("`selfjig adapt`, pool size", "seconds", "peak MB")
    print_row(len(pool), *(f"{value:,.0f}" for value in measure_command(*command)))


def report_hard_pools() -> None:
    """Where it does not adapt, the model is the frozen one, and loses nothing."""
    print_header("set", "adapts to 50 images", "to all of one class and 5% of others", "to 30 images, 10 times each")
    for name in SETS:
        targets, pool = embed_image_set(name, SMALL)[0].targets, split_halves(name)[0]
        dominant = np.flatnonzero(targets == 0)
        pools = pool[:50], np.append(dominant, pool[targets[pool] != 0][: len(dominant) // 19]), np.tile(pool[:30], 10)
        print_row(name, *("yes" if adapt_to_indices(name, indices).is_adapted else "no" for indices in pools))


def report_jigsaws() -> None:
    print_header(
        "set",
        "adapted with plain views (the default)",
        "with jigsaws",
        "and 10 jigsaws a label in the head",
        "frozen, the same in the head",
    )
    for name in SETS:
        if not decide_draws(name, 1).any():
            continue
        extractors = [adapt_to_half(name, recipe) for recipe in (DEFAULT_RECIPE, replace(DEFAULT_RECIPE, max_blocks=4))]
        gains = [
            compute_mean_and_ci95(
                100 * (score_draws(name, extractor, 1, 10, 8) - score_draws(name, extractor, 1, 0, 8))[:, 0]
            )
            for extractor in (extractors[1], load_extractor(*SMALL))
        ]
        accuracies = format_percentages(score_draws(name, extractor, 1)[:, 0].mean() for extractor in extractors)
        print_row(name, *accuracies, *("{:+.1f} ± {:.1f}".format(*gain) for gain in gains))


if __name__ == "__main__":
    run_sections([report_sets, report_hard_pools, report_jigsaws, report_time])

"""Refits `GraphConfig` on cached features, leaving one image set out at a time.

A change is accepted if its mean gain on the other sets exceeds a margin, and is then scored on the set left out.
`ablations` turns off one branch at a time, `accuracy` searches the values that decide the labels, and `confidence`
those of the calibration.
"""

import itertools
from collections.abc import Callable
from dataclasses import fields, replace
from functools import cache
from typing import Any

import numpy as np
from scipy import optimize, special

from selfjig_tf.config import UNKNOWN_RATE
from selfjig_tf.estimators.calibration import MAX_OUTLIER_PROBABILITY, measure_difficulty
from selfjig_tf.estimators.config import DEFAULT_CONFIG, GraphConfig
from selfjig_tf.estimators.propagation import propagate_labels
from selfjig_tf.evaluation.metrics import compute_mean_and_ci95
from selfjig_tf.methods.baselines import Baseline
from selfjig_tf.methods.graph import SelfJigGraph

from .episodes import create_runner
from .harness import DEVELOPMENT_SETS, USER_SETS, print_header, print_row, run_sections

TUNING_SEED = 7
# Each case has the same weight.
CASES = {
    "even": {},
    "skewed": {"pool": "skewed"},
    "dominant": {"pool": "dominant"},
    "distractors": {"pool": "distractors", "ways": 3},
    "2-way even": {"ways": 2},
    "2-way dominant": {"ways": 2, "shots": 3, "pool": "dominant"},
    "3 a class": {"pool_size": 3},
    "near-duplicates": {"pool": "near-duplicates"},
    "5-shot": {"shots": 5},
    "5-shot skewed": {"shots": 5, "pool": "skewed"},
    "20-shot": {"shots": 20, "pool_size": 20},
    "20 against 1": {"shots": (20, 1), "pool_size": 10},
}
EPISODES_PER_CASE = 8
MIN_GAIN = 0.0005
SEARCH_FACTORS = (0.6, 1.6)
# The value that turns a branch off.
NEUTRAL_VALUES = {
    "alignment_prior_count": 0,
    "centering_fraction": 0,
    "duplicate_similarity": 1.01,
    "rank_scale": np.inf,
    "mutual_edge_weight": 0,
    "spread_slope": 0,
    "presence_weight": 0,
    "refinement_rounds": 0,
    "refinement_confidence_exponent": 0,
    "propagation_weight": 0,
    "min_ridge_score": 0,
    "overlap_penalty": 0,
    "ambiguity_prototype_weight": 0,
    "prototype_weight": 0,
    "class_size_correction": 0,
    "overlap_correction_exponent": 0,
}


@cache
def get_runner(name: str, case: str) -> Any:
    return create_runner(name, episodes=EPISODES_PER_CASE, seed=TUNING_SEED, **CASES[case])


@cache
def measure_accuracy(config: GraphConfig) -> np.ndarray:
    """[sets, cases, episodes]."""
    method = SelfJigGraph(images_per_probe=0, config=config)
    return np.array(
        [[get_runner(name, case).score_method(method)[:, 0] for case in CASES] for name in DEVELOPMENT_SETS]
    )


def format_gain(differences: np.ndarray) -> str:
    return "{:+.2f} ± {:.2f}".format(*100 * np.array(compute_mean_and_ci95(differences.ravel())))


def report_ablations() -> None:
    print_header("branch", "gain, in points", "sets that gain", "case that gains most", "gain there")
    for name, value in NEUTRAL_VALUES.items():
        gains = measure_accuracy(DEFAULT_CONFIG) - measure_accuracy(replace(DEFAULT_CONFIG, **{name: value}))
        best = gains.mean(axis=(0, 2)).argmax()
        print_row(
            f"`{name}`",
            format_gain(gains),
            (gains.mean(axis=(1, 2)) > 0).sum(),
            list(CASES)[best],
            format_gain(gains[:, best]),
        )


def cross_validate(fit_config: Callable[[np.ndarray], GraphConfig], score: Callable[[GraphConfig], np.ndarray]) -> None:
    """`fit_config` takes a mask of the sets to fit on. `score` gives one value, or array, for each set."""
    print_header("set left out", "current", "refitted without it")
    for index, name in enumerate(DEVELOPMENT_SETS):
        config = fit_config(np.arange(len(DEVELOPMENT_SETS)) != index)
        print_row(name, *(f"{score(each)[index].mean():.4f}" for each in (DEFAULT_CONFIG, config)))
    config = fit_config(np.ones(len(DEVELOPMENT_SETS), bool))
    changes = {name: value for name, value in vars(config).items() if value != getattr(DEFAULT_CONFIG, name)}
    print(f"\nRefitted on all sets: {changes}")


def report_accuracy() -> None:
    names = [field.name for field in fields(GraphConfig)]
    candidates = [
        (
            name,
            type(value)(value * factor)
            if name not in ("duplicate_similarity", "propagation_alpha", "entropy_midpoint")
            else 1 - (1 - value) * factor,
        )
        for name in names[: names.index("logit_scale")]
        for value in [getattr(DEFAULT_CONFIG, name)]
        for factor in SEARCH_FACTORS
    ]
    gains = [
        (measure_accuracy(replace(DEFAULT_CONFIG, **{name: value})) - measure_accuracy(DEFAULT_CONFIG)).mean(
            axis=(1, 2)
        )
        for name, value in candidates
    ]

    def fit_config(is_training_set: np.ndarray) -> GraphConfig:
        """Greedy: tries the three best single changes in turn."""
        config = DEFAULT_CONFIG
        for index in np.argsort([-gain[is_training_set].mean() for gain in gains])[:3]:
            candidate = replace(config, **dict([candidates[index]]))
            if (measure_accuracy(candidate) - measure_accuracy(config))[is_training_set].mean() > MIN_GAIN:
                config = candidate
        return config

    cross_validate(fit_config, measure_accuracy)


def report_confidence() -> None:
    """Fits by likelihood on the user sets, and scores on the other development sets too."""
    names = ("logit_scale", "disagreement_temperature", "impurity_temperature", "pool_sharpening")
    cases = [{"shots": shots, "pool": pool} for shots in (1, 5) for pool in ("even", "skewed", "none")]
    runs, rows = [(SelfJigGraph(images_per_probe=0), case) for case in cases], []
    runs += [(Baseline(), case) for case in cases if case["pool"] == "even"]
    for name, (method, case) in itertools.product(DEVELOPMENT_SETS, runs):
        for episode, result, queries in create_runner(name, episodes=40, seed=TUNING_SEED, **case).fit_episodes(method):
            task, model = result.task, result.calibrate(UNKNOWN_RATE)
            arrays = task.support.features, task.labels, task.pool.features
            margin = result.head.compute_margin(result.transform(task.support.features), task.labels)
            propagation = result.propagation or propagate_labels(*arrays, task.feature_dims, DEFAULT_CONFIG)
            difficulty = measure_difficulty(result.transform, result.head, *arrays, propagation)
            outlier_probability = MAX_OUTLIER_PROBABILITY * special.expit(model.novelty.compute_scores(queries)[1])
            rows.append(
                (result.compute_scores(queries) / margin, difficulty, outlier_probability, episode.query_labels)
            )
    scores, difficulty, outlier_probability, labels = map(np.array, zip(*rows, strict=True))

    def compute_losses(values: np.ndarray) -> np.ndarray:
        scale = values[0] * np.log(5) * np.exp(-difficulty @ (values[1:] * [1, 1, -1]))
        likelihood = np.take_along_axis(special.softmax(scores * scale[:, None, None], 2), labels[..., None], 2)[..., 0]
        likelihood = likelihood * (1 - outlier_probability) + outlier_probability / 5
        return -np.log(likelihood).reshape(len(DEVELOPMENT_SETS), -1).mean(axis=1)

    def fit_config(is_training_set: np.ndarray) -> GraphConfig:
        is_fitted = is_training_set & np.isin(DEVELOPMENT_SETS, USER_SETS)
        values = optimize.minimize(lambda values: compute_losses(values)[is_fitted].mean(), [4, 2, 1, 0]).x
        return replace(DEFAULT_CONFIG, **dict(zip(names, values.round(2).tolist(), strict=True)))

    cross_validate(fit_config, lambda config: compute_losses(np.array([getattr(config, name) for name in names])))


if __name__ == "__main__":
    run_sections([report_ablations, report_accuracy, report_confidence])

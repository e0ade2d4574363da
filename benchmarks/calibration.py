"""Whether `confidence` is calibrated, and what `unknown` detects."""

import itertools
from dataclasses import replace

import numpy as np
from sklearn.metrics import roc_auc_score

from selfjig_tf.arrays import group_indices_by_class
from selfjig_tf.config import UNKNOWN_RATE, MethodSettings
from selfjig_tf.evaluation.runner import EpisodeRunner

from .episodes import POOLS_WITH_FRAMES, create_runner, embed_image_set, list_image_classes
from .harness import DEVELOPMENT_SETS, SEED, USER_SETS, format_percentages, print_header, print_row, run_sections

DEFAULT = MethodSettings(jigsaws=0)


def compute_calibration_error(confidence: np.ndarray, is_correct: np.ndarray) -> float:
    """In 15 equal bins of confidence."""
    return np.abs(np.bincount(np.minimum(confidence * 15, 14).astype(int), confidence - is_correct)).sum() / len(
        confidence
    )


def measure_calibration_error(runner: EpisodeRunner, settings: MethodSettings) -> float:
    confidence, is_correct = [], []
    for episode, result, queries in runner.fit_episodes(settings):
        probabilities = result.calibrate(UNKNOWN_RATE).predict(queries)["probabilities"]
        confidence.append(probabilities.max(axis=1))
        is_correct.append(probabilities.argmax(axis=1) == episode.query_labels)
    return compute_calibration_error(np.concatenate(confidence), np.concatenate(is_correct))


def report_calibration() -> None:
    print_header("expected calibration error", *USER_SETS, "mean", *DEVELOPMENT_SETS[4:])
    cases = [(shots, pool, "selfjig-graph") for shots in (1, 5) for pool in ("even", "skewed", "none")]
    for shots, pool, method in [*cases, (1, "even", "baseline"), (5, "even", "baseline")]:
        settings = replace(DEFAULT, method=method)
        errors = [
            measure_calibration_error(create_runner(name, shots=shots, pool=pool), settings)
            for name in DEVELOPMENT_SETS
        ]
        cells = (f"{error:.3f}" for error in [*errors[:4], np.mean(errors[:4]), *errors[4:]])
        print_row(f"`{method}`, {shots}-shot, pool {pool}", *cells)


def measure_detection(name: str, pool: str) -> np.ndarray:
    """AUROC for the fifth class, and the flagged fractions of known images, of the fifth class and of another set."""
    runner, rng = create_runner(name, pool="even" if pool.startswith("outliers") else pool), np.random.default_rng(SEED)
    foreign, targets = (
        embed_image_set("steel-defects" if name == "flowers" else "flowers")[1],
        list_image_classes(name, pool),
    )
    episodes, foreign_queries = [], []
    for episode in runner.episodes:
        is_fifth = targets[episode.pool] == episode.classes[4]
        foreign_indices = len(runner.images) + rng.permutation(len(foreign))
        outliers = {"outliers of another set": foreign_indices, "outliers of the fifth class": episode.pool[is_fifth]}
        indices = np.concatenate([episode.pool[~is_fifth], outliers.get(pool, foreign_indices[:0])[:13]])
        episodes.append(replace(episode, support=episode.support[:4], labels=episode.labels[:4], pool=indices))
        foreign_queries.append(foreign_indices[13:63])
    runner, rows = EpisodeRunner(runner.images + foreign, episodes, runner.extractor), []
    for (episode, result, queries), indices in zip(runner.fit_episodes(DEFAULT), foreign_queries, strict=True):
        model, is_fifth = result.calibrate(UNKNOWN_RATE), episode.query_labels == 4
        outputs, foreign_flags = model.predict(queries), model.predict(runner.images.features[indices])["unknown"]
        flagged = [
            flags.mean() for flags in (outputs["unknown"][~is_fifth], outputs["unknown"][is_fifth], foreign_flags)
        ]
        rows.append([roc_auc_score(is_fifth, outputs["unknown_score"]), *flagged])
    return np.mean(rows, axis=0)


def report_unknown() -> None:
    print_header(
        "pool",
        "AUROC for the fifth class",
        "% of known flagged",
        "% of the fifth class flagged",
        "% of flowers flagged by steel",
    )
    for pool in ("even", *POOLS_WITH_FRAMES, "outliers of another set", "outliers of the fifth class", "none"):
        auroc, known, fifth, foreign = np.transpose([measure_detection(name, pool) for name in USER_SETS])
        known_cell = "{} ({})".format(*format_percentages([known.mean(), known.max()]))
        other_cells = format_percentages([fifth.mean(), foreign[USER_SETS.index("steel-defects")]])
        print_row(pool, f"{auroc.mean():.3f} ({auroc.min():.3f})", known_cell, *other_cells)


def measure_outliers(name: str, foreign_name: str) -> np.ndarray:
    """The fractions of the pool's foreign images that are flagged, and that have a confidence above 0.6."""
    (foreign_data, foreign), rng, rows = embed_image_set(foreign_name), np.random.default_rng(SEED), []
    groups = [np.arange(len(foreign)), *group_indices_by_class(foreign_data.targets)]
    for ways in (5, 0):
        runner = create_runner(name, ways=ways, episodes=10)
        count = round(len(runner.episodes[0].pool) / 19)
        # Alternately from all of the foreign classes, and from one.
        outliers = [
            rng.choice(groups[index % 2 * rng.integers(1, len(groups))], count, replace=False) for index in range(10)
        ]
        episodes = [
            replace(episode, pool=np.append(episode.pool, len(runner.images) + indices))
            for episode, indices in zip(runner.episodes, outliers, strict=True)
        ]
        runner = EpisodeRunner(runner.images + foreign, episodes, runner.extractor)
        for _, result, _ in runner.fit_episodes(DEFAULT):
            outputs = result.calibrate(UNKNOWN_RATE).predict(result.task.pool.features[-count:])
            rows += zip(outputs["unknown"], outputs["probabilities"].max(axis=1) > 0.6, strict=True)
    return np.mean(rows, axis=0)


def report_outliers() -> None:
    results = {pair: measure_outliers(*pair) for pair in itertools.permutations(DEVELOPMENT_SETS, 2)}
    print_header("pool", "5% foreign images", "% flagged", "% with confidence above 0.6")
    exceptions = {pair: result for pair, result in results.items() if result[0] < 0.9 or result[1] > 0}
    for pair, result in exceptions.items():
        print_row(*pair, *format_percentages(result))
    others = np.array([result for pair, result in results.items() if pair not in exceptions])
    print_row(f"the other {len(others)} pairs", "", f"at least {100 * others[:, 0].min():.1f}", "0")


if __name__ == "__main__":
    run_sections([report_calibration, report_unknown, report_outliers])

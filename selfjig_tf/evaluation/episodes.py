"""Seeded episodes: which images are support, pool and queries. No image has two roles in one episode."""

from dataclasses import dataclass, replace

import numpy as np

from ..arrays import group_indices_by_class
from ..config import EpisodeSettings
from ..data.datasets import LabeledImages
from ..errors import SelfJigError

_DOMINANT_COUNT, _MINORITY_COUNT = 57, 3
_SKEWED_TOTAL, _SKEWED_MAX_COUNT, _SKEWED_CONCENTRATION = 100, 50, 0.5
_DISTRACTOR_CLASSES, _DISTRACTORS_PER_CLASS = 5, 30


@dataclass(frozen=True)
class Episode:
    """`classes`, `support`, `pool` and `queries` index the data. `pool_fractions` [C] are the class fractions."""

    classes: np.ndarray
    support: np.ndarray
    labels: np.ndarray
    pool: np.ndarray
    queries: np.ndarray
    query_labels: np.ndarray
    pool_fractions: np.ndarray


def sample_episodes(data: LabeledImages, settings: EpisodeSettings) -> list[Episode]:
    """Episode i depends only on the seed and i, and its classes and queries not on the kind of pool."""
    class_indices = group_indices_by_class(data.targets)
    ways = settings.ways or len(class_indices)
    shot_counts = settings.shots if isinstance(settings.shots, tuple) else (settings.shots,)
    shots = np.array([shot_counts[min(way, len(shot_counts) - 1)] for way in range(ways)])
    _check_feasible(data, settings, ways, int(shots.max()), class_indices)
    return [
        _sample_episode(class_indices, shots, settings, np.random.default_rng([settings.seed, index]))
        for index in range(settings.episodes)
    ]


def sample_split_episodes(data: LabeledImages, settings: EpisodeSettings) -> list[Episode]:
    """Episodes whose queries are all from about half of each class, and whose other images are from the rest."""
    rng, class_indices = np.random.default_rng(settings.seed), group_indices_by_class(data.targets)
    shots = int(np.max(settings.shots))
    _check_feasible(data, settings, settings.ways or len(class_indices), shots, class_indices)
    fitting_count, reserved = shots + _count_pool_images(settings), []
    for indices in class_indices:
        reserved_count = max(settings.queries, min(len(indices) // 2, len(indices) - fitting_count))
        reserved.append(rng.permutation(indices)[:reserved_count])
    remaining = np.setdiff1d(np.arange(len(data.paths)), np.concatenate(reserved))
    return [
        replace(
            episode,
            support=remaining[episode.support],
            pool=remaining[episode.pool],
            queries=np.concatenate(
                [rng.choice(reserved[label], settings.queries, replace=False) for label in episode.classes]
            ),
            query_labels=np.repeat(np.arange(len(episode.classes)), settings.queries),
        )
        for episode in sample_episodes(data.select(remaining), replace(settings, queries=0))
    ]


def replace_queries(episode: Episode, targets: np.ndarray, offset: int) -> Episode:
    """`episode` with every image of its classes in another set as queries, indexed from `offset`."""
    class_indices = group_indices_by_class(targets)
    rows = [class_indices[label] for label in episode.classes]
    return replace(
        episode,
        queries=offset + np.concatenate(rows),
        query_labels=np.repeat(np.arange(len(rows)), list(map(len, rows))),
    )


def _check_feasible(
    data: LabeledImages, settings: EpisodeSettings, ways: int, shots: int, class_indices: list[np.ndarray]
) -> None:
    required_classes = ways + (settings.pool == "distractors")
    if len(class_indices) < required_classes:
        qualifier = " with distractors" * (required_classes > ways)
        raise SelfJigError(
            f"{ways}-way episodes{qualifier} need {required_classes} classes, and there are "
            f"{len(class_indices)}. Lower --ways."
        )
    pool = _count_pool_images(settings)
    smallest = min(range(len(class_indices)), key=lambda index: len(class_indices[index]))
    if len(class_indices[smallest]) < shots + settings.queries + pool:
        raise SelfJigError(
            f"Each class needs {shots + settings.queries + pool} images ({shots} labeled, {settings.queries} queries, "
            f"{pool} in the pool), and {data.classes[smallest]!r} has {len(class_indices[smallest])}."
        )


def _count_pool_images(settings: EpisodeSettings) -> int:
    """The most that a pool takes from one class."""
    return {"dominant": _DOMINANT_COUNT, "skewed": _SKEWED_MAX_COUNT, "none": 0}.get(settings.pool, settings.pool_size)


def _sample_episode(
    class_indices: list[np.ndarray], shots: np.ndarray, settings: EpisodeSettings, rng: np.random.Generator
) -> Episode:
    ways = len(shots)
    order = rng.permutation(len(class_indices))
    shuffled = [rng.permutation(class_indices[index]) for index in order[:ways]]
    counts = _sample_pool_counts(settings, ways, rng)
    queries, support, pool, _ = zip(
        *(
            np.split(images, np.cumsum([settings.queries, shot_count, pool_count]))
            for images, shot_count, pool_count in zip(shuffled, shots, counts, strict=True)
        ),
        strict=True,
    )
    if settings.pool == "distractors":
        pool += tuple(
            rng.permutation(class_indices[index])[:_DISTRACTORS_PER_CLASS]
            for index in order[ways : ways + _DISTRACTOR_CLASSES]
        )
    return Episode(
        order[:ways],
        np.concatenate(support),
        np.repeat(np.arange(ways), shots),
        rng.permutation(np.concatenate(pool)),  # its order must not reveal the classes
        np.concatenate(queries),
        np.repeat(np.arange(ways), settings.queries),
        counts / counts.sum() if counts.sum() else np.full(ways, 1 / ways),
    )


def _sample_pool_counts(settings: EpisodeSettings, ways: int, rng: np.random.Generator) -> np.ndarray:
    if settings.pool == "dominant":
        return np.insert(
            rng.multinomial(_MINORITY_COUNT, np.full(ways - 1, 1 / (ways - 1))), rng.integers(ways), _DOMINANT_COUNT
        )
    if settings.pool == "skewed":
        return np.minimum(
            rng.multinomial(_SKEWED_TOTAL, rng.dirichlet([_SKEWED_CONCENTRATION] * ways)), _SKEWED_MAX_COUNT
        )
    return np.full(ways, 0 if settings.pool == "none" else settings.pool_size)

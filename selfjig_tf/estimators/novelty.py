"""The score behind `unknown`: how unlike the labeled and pool images an image is."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats

from ..arrays import FeatureDims, compute_class_means, encode_one_hot, normalize_rows, subsample_indices
from ..config import UNKNOWN_RATE
from .config import GraphConfig
from .neighbors import find_unique_indices
from .outliers import OutlierDetector, compute_balanced_quantile, fit_outlier_detector
from .propagation import Propagation
from .transform import FeatureTransform

_MAX_POOL_REFERENCES, _MAX_POOL_REFERENCES_PER_CLASS = 2000, 4
_LABELED_WEIGHT = 3
_OUTLIER_LOGIT_TO_SIMILARITY = 0.05


@dataclass(frozen=True)
class NoveltyDetector:
    """The columns of `references` [D, R] are labeled and pool images under `transform`.

    `offsets` [R] lower their similarities. An image is unknown if its score exceeds `threshold`, which is 0 at the
    default unknown rate.
    """

    transform: FeatureTransform
    references: np.ndarray
    offsets: np.ndarray
    neighbor_count: int
    outlier_detector: OutlierDetector
    threshold: float

    def compute_scores(self, features: Any, xp: Any = np) -> tuple[Any, Any]:
        """The unknown scores [N] and the outlier logits [N] of `features` [N, D]."""
        similarities = self.transform(features, xp) @ self.references + self.offsets
        logits = self.outlier_detector.compute_logits(features, xp)
        familiarity = _average_largest(similarities, self.neighbor_count, xp)
        return xp.maximum(-familiarity, logits * _OUTLIER_LOGIT_TO_SIMILARITY), logits


def fit_novelty_detector(
    support: np.ndarray,
    labels: np.ndarray,
    pool: np.ndarray,
    propagation: Propagation,
    unknown_rate: float,
    config: GraphConfig,
) -> NoveltyDetector:
    """Sets the threshold so that about `unknown_rate` of the images of known classes exceed it."""
    transform, class_count = propagation.transform, labels.max() + 1
    support, labels = support[propagation.support_indices], labels[propagation.support_indices]
    unique = _select_unique_support(support, labels, transform.feature_dims, config)
    max_count = max(_MAX_POOL_REFERENCES, _MAX_POOL_REFERENCES_PER_CLASS * class_count)
    nodes = subsample_indices(len(propagation.pool_indices), max_count)
    features = np.concatenate([support[unique], pool[propagation.pool_indices[nodes]]])
    classes = np.concatenate([labels[unique], propagation.label_distributions[nodes].argmax(axis=1)])
    weights = np.concatenate([np.full(len(unique), _LABELED_WEIGHT), propagation.confidence[nodes]], dtype=np.float32)

    vectors, membership = transform(features), encode_one_hot(classes, class_count) * weights[:, None]
    typicality = np.einsum("nd,nd->n", vectors, normalize_rows(membership.T @ vectors)[classes])
    class_typicality = (typicality @ membership / membership.sum(axis=0))[classes]
    is_atypical = typicality < config.min_typicality * class_typicality
    is_atypical[: len(unique)] = False
    outlier_detector, is_outlier, distances = fit_outlier_detector(
        features, transform, classes, propagation.connectivity[nodes], is_atypical, config
    )

    is_reference = ~is_atypical & ~is_outlier
    references, classes = vectors[is_reference], classes[is_reference]
    similarities = references @ references.T
    np.fill_diagonal(similarities, -np.inf)
    neighbor_count = min(config.familiarity_neighbor_count, len(references) - 1)
    # Similarity to a reference is weaker evidence in a dense region, and if the reference is atypical of its class.
    offsets = config.atypicality_offset * np.minimum(typicality - class_typicality, 0)[is_reference]
    offsets -= config.density_offset * _average_largest(similarities, neighbor_count)
    familiarity = _average_largest(similarities + offsets, neighbor_count)

    def find_cutoff(rate: float) -> float:
        # The nearer outliers often belong to known classes, and use up part of the rate.
        outlier_rate = np.mean(is_outlier & (distances < config.outlier_certain_distance))
        return _estimate_quantile(familiarity, classes, max(rate - outlier_rate, rate / 8))

    default_cutoff = find_cutoff(UNKNOWN_RATE)
    threshold = default_cutoff - find_cutoff(unknown_rate) if unknown_rate else float(np.finfo(np.float32).max)
    offsets = (offsets - default_cutoff).astype(np.float32)
    return NoveltyDetector(transform, references.T, offsets, neighbor_count, outlier_detector, threshold)


def _select_unique_support(
    support: np.ndarray, labels: np.ndarray, feature_dims: FeatureDims, config: GraphConfig
) -> np.ndarray:
    """Near-duplicates would inflate each other's leave-one-out familiarity. Each class keeps at least one image."""
    vectors = FeatureTransform(feature_dims)(support)
    centered = normalize_rows(vectors - compute_class_means(vectors, labels).mean(axis=0))
    unique = find_unique_indices(centered, config.duplicate_similarity)
    return np.union1d(unique, np.unique(labels, return_index=True)[1])


def _average_largest(values: Any, count: int, xp: Any = np) -> Any:
    return xp.mean(xp.sort(values, axis=1)[:, -count:], axis=1)


def _estimate_quantile(scores: np.ndarray, classes: np.ndarray, rate: float) -> float:
    empirical = float(compute_balanced_quantile(scores, classes, rate))
    # With one image per class, each was scored against other classes only, which is conservative already.
    if len(scores) * rate >= 2 or np.bincount(classes).max() == 1:
        return empirical
    # The sample is too small to contain the tail, so a normal prediction interval extends it.
    margin = stats.t.ppf(rate, len(scores) - 1) * scores.std(ddof=1) * (1 + 1 / len(scores)) ** 0.5
    return float(min(empirical, scores.mean() + margin))

"""Images from another domain: far from all references, or in a small isolated group of the pool."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .config import GraphConfig
from .neighbors import find_neighbors
from .transform import FeatureTransform

_SMOOTHING_NEIGHBORS = 7
_SMOOTHING_RADIUS = 0.85
_MIN_POOL_SIZE = 20
_MIN_DISTANCE = 1e-5


@dataclass(frozen=True)
class OutlierDetector:
    """The columns of `inliers` [D, R] and `outliers` [D, K] are reference vectors under `transform`.

    `typical_distance` and `spread` describe the inliers' leave-one-out log-distances.
    """

    transform: FeatureTransform
    inliers: np.ndarray
    outliers: np.ndarray | None
    neighbor_count: int
    typical_distance: float
    spread: float
    config: GraphConfig

    def compute_logits(self, features: Any, xp: Any = np) -> Any:
        """[N, D] to [N]: the log-odds of being an outlier."""
        vectors, config = self.transform(features, xp), self.config
        similarities = xp.sort(vectors @ self.inliers, axis=1)[:, -self.neighbor_count :]
        distances = (_to_log_distance(xp.mean(similarities, axis=1), xp) - self.typical_distance) / self.spread
        logits = config.outlier_distance_slope * (distances - config.outlier_distance)
        if self.outliers is None:
            return logits
        outlier_distances = _to_log_distance(xp.max(vectors @ self.outliers, axis=1), xp)
        log_ratios = _to_log_distance(similarities[:, -1], xp) - outlier_distances
        return xp.maximum(logits, config.outlier_ratio_slope * log_ratios)


def fit_outlier_detector(
    features: np.ndarray,
    transform: FeatureTransform,
    classes: np.ndarray,
    connectivity: np.ndarray,
    is_atypical: np.ndarray,
    config: GraphConfig,
) -> tuple[OutlierDetector, np.ndarray, np.ndarray]:
    """The detector, and for each of `features` [N, D] whether it is an outlier and its distance from the inliers.

    The last `len(connectivity)` rows are pool images. The others are labeled, and are never outliers. `classes` [N]
    holds labels and pseudo-labels.
    """
    # Block weights and centering emphasize differences between the classes. Domains differ in every block.
    plain_transform = FeatureTransform(transform.feature_dims)
    vectors, support_count = plain_transform(features), len(features) - len(connectivity)
    similarities = vectors @ vectors.T
    np.fill_diagonal(similarities, -np.inf)

    def measure_distances(is_inlier: np.ndarray) -> tuple[np.ndarray, int, float, float]:
        count = int(np.clip(is_inlier.sum() // (2 * (classes.max() + 1)), 1, config.outlier_neighbor_count))
        distances = _to_log_distance(np.partition(similarities[:, is_inlier], -count, axis=1)[:, -count:].mean(axis=1))
        median, typical = compute_balanced_quantile(distances[is_inlier], classes[is_inlier], [0.5, 0.9]).tolist()
        spread = typical - median + 0.02 + config.outlier_spread_prior / int(is_inlier.sum())
        return (distances - typical) / spread, count, typical, spread

    is_outlier = np.zeros(len(features), bool)
    if len(connectivity) >= _MIN_POOL_SIZE:
        # The members of a group are each other's neighbors, so candidates are excluded before distances are measured.
        in_degree, smoothing = _analyze_neighborhoods(transform(features), config.outlier_max_fraction)
        isolation = -np.log(smoothing @ (smoothing @ in_degree) + 0.02)
        isolation[support_count:] -= config.outlier_connectivity_weight * np.log(connectivity)
        isolation[:support_count] = -np.inf
        # A more isolated group needs less distance.
        for min_isolation, min_distance in config.outlier_group_thresholds:
            is_candidate = isolation > min_isolation
            distances = measure_distances(~is_candidate & ~is_atypical)[0]
            is_outlier |= is_candidate & (smoothing @ (smoothing @ distances) > min_distance)
        distances = measure_distances(~is_outlier & ~is_atypical)[0]
        is_outlier[support_count:] |= distances[support_count:] > config.outlier_distance
    is_inlier = ~is_outlier & ~is_atypical
    distances, neighbor_count, typical_distance, spread = measure_distances(is_inlier)
    outliers = vectors[is_outlier].T if is_outlier.any() else None
    detector = OutlierDetector(
        plain_transform, vectors[is_inlier].T, outliers, neighbor_count, typical_distance, spread, config
    )
    return detector, is_outlier, distances


def compute_balanced_quantile(values: np.ndarray, classes: np.ndarray, quantiles: Any) -> np.ndarray:
    """Classes weigh equally. Otherwise a rare defect would be the tail of a pool of good parts."""
    return np.quantile(values, quantiles, weights=1 / np.bincount(classes)[classes], method="inverted_cdf")


def _analyze_neighborhoods(vectors: np.ndarray, fraction: float) -> tuple[np.ndarray, np.ndarray]:
    """The in-degree [N], with mean 1, among the nearest `fraction` of the rows; and a smoothing matrix [N, N].

    A neighborhood larger than an outlier group extends past the group, but few others extend into it.
    """
    neighbor_count = max(3, int(len(vectors) * fraction))
    neighbors, similarities = find_neighbors(vectors, None, neighbor_count)
    relative_distances = (1 - similarities) / np.maximum(1 - similarities[:, -1:], _MIN_DISTANCE)
    smoothing = _SMOOTHING_RADIUS * np.eye(len(vectors), dtype=np.float32)
    weights = np.maximum(_SMOOTHING_RADIUS - relative_distances[:, :_SMOOTHING_NEIGHBORS], 0)
    np.put_along_axis(smoothing, neighbors[:, :_SMOOTHING_NEIGHBORS], weights, axis=1)
    in_degree = np.bincount(neighbors.ravel(), minlength=len(vectors)) / neighbor_count
    return in_degree, smoothing / smoothing.sum(axis=1, keepdims=True)


def _to_log_distance(similarities: Any, xp: Any = np) -> Any:
    return xp.log(xp.maximum(1 - similarities, np.float32(_MIN_DISTANCE)))

"""Pseudo-labels for the pool, by label propagation and leave-one-out ridge refinement.

Methods that assume a uniform class distribution win on uniform pools and lose on real ones. This one estimates the
pool's uniformity first, and balances the classes only to that degree.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from ..arrays import (
    FeatureDims,
    compute_class_means,
    encode_one_hot,
    normalize_rows,
    subsample_indices,
    subsample_per_class,
)
from .config import GraphConfig
from .linear import LeaveOneOutRidge, LinearHead
from .names import TextPrior, estimate_name_weight, fit_text_head
from .neighbors import NeighborGraph, find_neighbors, find_unique_indices
from .transform import FeatureTransform, compute_center, fit_block_weights

# These bound time and memory. The head generalizes, so further nodes add no accuracy.
_MAX_POOL_NODES, _MAX_POOL_NODES_PER_CLASS = 12_000, 30
_MAX_LABELED_NODES, _MAX_LABELED_NODES_PER_CLASS = 2000, 5
_MIN_POOL_NODES_PER_CLASS = 3
_SINKHORN_ITERATIONS = 4
_STORED_NEIGHBORS = 5


@dataclass(frozen=True)
class Propagation:
    """The graph's nodes are the labeled images at `support_indices` and the pool images at `pool_indices` [P].

    Attributes:
        pool_vectors: [P, D], after `transform`.
        label_distributions: [P, C]; each row sums to 1.
        connectivity: [P], near 0 for an image that no label propagates to.
        neighbors: [P, K], the nearest nodes of each pool image. The labeled nodes come first.
        pool_uniformity: from 0 (one class dominates) to 1 (equal classes).
        text_head, name_weight: zero-shot scores from the class names, if any were given, and their weight from 0 to 1.
    """

    transform: FeatureTransform
    support_indices: np.ndarray
    pool_indices: np.ndarray
    pool_vectors: np.ndarray
    label_distributions: np.ndarray
    connectivity: np.ndarray
    neighbors: np.ndarray
    pool_uniformity: float
    text_head: LinearHead | None = None
    name_weight: float = 0.0

    @property
    def confidence(self) -> np.ndarray:
        return self.label_distributions.max(axis=1) * self.connectivity

    def count_impure_nodes(self, labels: np.ndarray, predicted: np.ndarray) -> float:
        """The sum over the pool's nodes, `predicted` [P], of the fraction of their neighbors in another class."""
        neighbor_labels = np.concatenate([labels[self.support_indices], predicted])[self.neighbors]
        return np.sum(neighbor_labels != predicted[:, None]) / self.neighbors.shape[1]


def propagate_labels(
    support: np.ndarray,
    labels: np.ndarray,
    pool: np.ndarray,
    feature_dims: FeatureDims,
    config: GraphConfig,
    text_prior: TextPrior | None = None,
) -> Propagation:
    """Spreads `labels` [S] from `support` [S, D] over `pool` [P, D], which may be empty."""
    class_count = labels.max() + 1
    support_indices = select_labeled_nodes(labels)
    support, labels, support_count = support[support_indices], labels[support_indices], len(support_indices)
    pool_indices = _select_pool_nodes(support, labels, pool, feature_dims, config)
    features = np.concatenate([support, pool[pool_indices]])
    weighting = fit_block_weights(features, feature_dims, config)
    uncentered = weighting(features)
    center = config.centering_fraction * compute_center(uncentered[:support_count], labels, uncentered[support_count:])
    transform = FeatureTransform(feature_dims, weighting.block_weights, center)
    vectors, targets, shots = (
        normalize_rows(uncentered - center),
        encode_one_hot(labels, class_count),
        np.bincount(labels),
    )
    if len(pool_indices) < 2:
        names = _fit_names(text_prior, support, vectors[:support_count], targets, targets[:0], 0.0, config)
        empty = np.zeros((0, class_count), np.float32)
        return Propagation(
            transform, support_indices, pool_indices[:0], pool[:0], empty, empty[:, 0], empty.astype(int), 0.0, *names
        )

    graph = NeighborGraph(vectors, config)
    sources = np.pad(targets / shots.astype(np.float32), [(0, len(pool_indices)), (0, 0)])
    scores = graph.propagate(sources)[support_count:] + np.float32(1e-30)
    uniformity = _estimate_uniformity(scores, uncentered[:support_count], labels, uncentered[support_count:], config)
    scores /= scores.mean(axis=0) ** uniformity
    log_scores = np.log(scores / scores.mean() + config.propagation_floor)
    connectivity = np.sqrt(special.expit(np.log(np.exp(log_scores).mean(axis=1))))
    presence = _estimate_presence(graph, targets) + config.presence_smoothing / shots
    logits = log_scores + config.presence_weight * np.log(presence, dtype=np.float32)
    distributions = _balance(logits, uniformity)
    text_head, name_weight = _fit_names(text_prior, features, vectors, targets, distributions, uniformity, config)
    name_logits: np.ndarray | float = 0.0
    if text_head:
        text_scores = text_head(vectors) * np.float32(name_weight * config.name_logit_scale)
        name_logits = (text_scores + graph.adjacency @ text_scores)[support_count:]
        distributions = _balance(logits + name_logits, uniformity)

    # Combine the propagated log-scores with leave-one-out ridge scores, which weight the discriminative directions.
    ridge = LeaveOneOutRidge(vectors, config.refinement_penalty / shots.mean())
    for _ in range(config.refinement_rounds):
        pool_weights = distributions.max(axis=1) ** config.refinement_confidence_exponent * connectivity
        ridge_scores = ridge.compute_scores(
            np.concatenate([targets * config.labeled_weight, distributions * pool_weights[:, None]])
        )
        ridge_scores[:support_count] = 0
        smoothed = (ridge_scores + graph.adjacency @ ridge_scores)[support_count:]
        smoothed *= max(1, config.min_ridge_score / (smoothed.max(axis=1).mean() + 1e-6))
        distributions = _balance(
            config.propagation_weight * log_scores + config.ridge_weight * smoothed + name_logits, uniformity
        )
    neighbors = graph.neighbors[support_count:, :_STORED_NEIGHBORS]
    return Propagation(
        transform,
        support_indices,
        pool_indices,
        vectors[support_count:],
        distributions,
        connectivity,
        neighbors,
        uniformity,
        text_head,
        name_weight,
    )


def _fit_names(
    prior: TextPrior | None,
    features: np.ndarray,
    vectors: np.ndarray,
    targets: np.ndarray,
    distributions: np.ndarray,
    uniformity: float,
    config: GraphConfig,
) -> tuple[LinearHead | None, float]:
    """The rows of `features` and `vectors` are those of `targets` [S, C], and then of `distributions` [P, C]."""
    if prior is None:
        return None, 0.0
    # A class that the pool lacks is represented by its labeled images alone.
    pool_weights = distributions / (distributions.sum(axis=0) + 1) * config.name_pool_fraction
    class_weights = np.concatenate([targets / targets.sum(axis=0) * (1 - pool_weights.sum(axis=0)), pool_weights])
    uniform_weights = uniformity / len(vectors) + (1 - uniformity) * class_weights
    head = fit_text_head(prior, vectors, uniform_weights)
    return head, estimate_name_weight(prior, features, head(vectors), class_weights, config)


def select_labeled_nodes(labels: np.ndarray) -> np.ndarray:
    """A bounded number of indices in `labels`, for the steps whose time is quadratic."""
    return subsample_per_class(labels, max(_MAX_LABELED_NODES // (labels.max() + 1), _MAX_LABELED_NODES_PER_CLASS))


def _select_pool_nodes(
    support: np.ndarray, labels: np.ndarray, pool: np.ndarray, feature_dims: FeatureDims, config: GraphConfig
) -> np.ndarray:
    """A bounded number of indices in `pool`, with one image of each group of near-duplicates."""
    transform, class_count = FeatureTransform(feature_dims), labels.max() + 1
    support = transform(support)
    indices = subsample_indices(len(pool), max(_MAX_POOL_NODES, _MAX_POOL_NODES_PER_CLASS * class_count))
    if len(indices) < len(pool):  # subsampling must not drop a rare class
        indices = np.union1d(indices, find_neighbors(compute_class_means(support, labels), transform(pool), 10)[0])
    candidates = transform(pool[indices])
    centered = normalize_rows(np.concatenate([support, candidates]) - compute_center(support, labels, candidates))
    # Under a fixed camera a whole class can be near-duplicates. The threshold then rises until its images differ.
    for divisor in (1, 4, 16, 64):
        threshold = 1 - (1 - config.duplicate_similarity) / divisor
        unique = find_unique_indices(centered, threshold, len(support))[len(support) :] - len(support)
        if len(unique) >= min(len(indices) / 2, _MIN_POOL_NODES_PER_CLASS * class_count):
            break
    return indices[unique]


def _estimate_uniformity(
    scores: np.ndarray, support: np.ndarray, labels: np.ndarray, pool: np.ndarray, config: GraphConfig
) -> float:
    """Near 1 if the labels reach equal fractions of the pool, and pool images differ as much as the classes do."""
    class_count = scores.shape[1]
    fractions = np.bincount(scores.argmax(axis=1), minlength=class_count) / len(pool)
    entropy = special.entr(fractions).sum() / np.log(class_count)
    spread = _compute_mean_distance(pool) / _compute_mean_distance(compute_class_means(support, labels))
    logit = config.entropy_slope * (entropy - config.entropy_midpoint) + config.spread_slope * np.log(spread)
    return float(special.expit(logit))


def _compute_mean_distance(vectors: np.ndarray) -> float:
    """One minus the mean dot product of two different rows."""
    total, count = vectors.sum(axis=0, dtype=np.float64), len(vectors)
    return max(1 - (total @ total - np.vdot(vectors, vectors)) / (count * (count - 1)), 1e-6)


def _estimate_presence(graph: NeighborGraph, targets: np.ndarray) -> np.ndarray:
    """[C]: the in-degree of a class's labeled images from the pool, relative to that of a pool image.

    The labeled image of a class that the pool lacks has neighbors, but is the neighbor of no other image.
    """
    support_count, neighbors = len(targets), graph.neighbors[len(targets) :]
    in_degree = np.bincount(neighbors.ravel(), np.tile(graph.rank_weights, len(neighbors)), len(graph.neighbors))
    return in_degree[:support_count] @ targets / targets.sum(axis=0) / max(in_degree[support_count:].mean(), 0.1)


def _balance(logits: np.ndarray, strength: float) -> np.ndarray:
    """Softmax, with the class totals moved towards equal by `strength` (0 to 1), as in Sinkhorn scaling."""
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    class_factors = np.ones(odds.shape[1], np.float32)
    for _ in range(_SINKHORN_ITERATIONS):
        totals = class_factors * ((1 / (odds @ class_factors)) @ odds) * (odds.shape[1] / len(odds))
        class_factors = (class_factors / (totals + 0.05)) ** strength
    odds *= class_factors
    return odds / odds.sum(axis=1, keepdims=True)

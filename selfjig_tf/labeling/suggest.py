"""`suggest`: the pool images whose labels would be most informative."""

import logging
from collections.abc import Sequence

import numpy as np
from sklearn.utils.extmath import randomized_svd

from ..arrays import FeatureDims, center_rows, normalize_rows, subsample_indices
from ..classifier import SelfJigClassifier
from ..config import SUGGESTION_COUNT
from ..data.datasets import Data, Location, list_locations, read_data
from ..data.directories import read_pool
from ..data.label_table import remove_junk
from ..data.tables import TableColumns
from ..errors import SelfJigError
from ..estimators.config import DEFAULT_CONFIG
from ..estimators.neighbors import NeighborGraph, find_neighbors, find_unique_indices
from ..estimators.transform import FeatureTransform, fit_block_weights
from ..features.extractor import EmbeddedImages
from ..training.discovery import select_extractor
from ..training.presets import apply_preset

logger = logging.getLogger(__name__)

_MAX_UNIFORM_CANDIDATES, _MAX_LABELED_NODES = 3000, 3000
_RARE_FRACTION = 0.1
_MAX_SMOOTHED_DIMS = 96
_LABEL_NOISE, _MAX_REGION_WEIGHT = 0.05, 8


def suggest(
    pool: Data,
    labeled: Data = None,
    count: int = SUGGESTION_COUNT,
    *,
    extractor: Location | None = None,
    size: int | None = None,
    preset: str = "default",
    adapt: bool = False,
    path_column: str | None = None,
    label_column: str | None = None,
    value_range: tuple[float, float] | None = None,
    bands: Sequence[int] | None = None,
    cache: bool = True,
    seed: int = 0,
) -> list[str]:
    """The paths of the `count` images in `pool` whose labels would help most, given those that are `labeled`."""
    pool_paths, labeled_paths = read_pool(list_locations(pool)), []
    if list_locations(labeled):
        columns = TableColumns(path_column, label_column)
        labeled_paths = read_data(labeled, min_class_count=0, excluded=list_locations(pool), columns=columns).paths
        pool_paths = remove_junk(pool_paths, list_locations(labeled))
    extractor, adapt = apply_preset(preset, extractor, adapt, len(pool_paths))
    name, sample_format = extractor or select_extractor(pool_paths, cache), {"value_range": value_range, "bands": bands}
    estimator = SelfJigClassifier(name, size=size, adapt=adapt, cache=cache, seed=seed).set_params(**sample_format)
    embedder, embedded = estimator.embed_pool([*labeled_paths, *pool_paths], range(len(labeled_paths)))
    logger.info("Extractor: %s at %d px.", name, embedder.backbone.size)
    for path, reason in embedded.skipped:
        logger.warning("Skipped %s: %s.", path, reason)
    is_labeled = embedded.source_indices < len(labeled_paths)
    support, images = (embedded.select(np.flatnonzero(mask)) for mask in (is_labeled, ~is_labeled))
    indices = suggest_indices(images, support, embedder.backbone.feature_dims, count)
    if not len(indices):
        raise SelfJigError("The pool has no readable image that is not labeled already.")
    return [images.get_name(index) for index in indices]


def suggest_indices(pool: EmbeddedImages, support: EmbeddedImages, feature_dims: FeatureDims, count: int) -> np.ndarray:
    """Indices in `pool`. None is a copy of a labeled image or of another suggestion."""
    unique = np.sort(np.unique(pool.keys, return_index=True)[1])
    unique = unique[~np.isin(pool.keys[unique], support.keys)]
    return (
        unique[select_informative(pool.features[unique], support.features, feature_dims, count)]
        if len(unique)
        else unique
    )


def select_informative(pool: np.ndarray, support: np.ndarray, feature_dims: FeatureDims, count: int) -> np.ndarray:
    """Up to `count` indices in `pool` [P, D], most useful first. `support` [S, D] is labeled already.

    Smoothing along the neighbor graph contracts each class. The selection then minimizes the uncertainty of a function
    that is smooth in both the smoothed and the plain features, so a class with no label is selected early.
    """
    support = support[subsample_indices(len(support), _MAX_LABELED_NODES)]
    candidates, support_count = select_candidates(pool, feature_dims, max(_MAX_UNIFORM_CANDIDATES, count)), len(support)
    features = np.concatenate([support, pool[candidates]])
    vectors = center_rows(FeatureTransform(feature_dims)(features))
    nodes = find_unique_indices(vectors, DEFAULT_CONFIG.duplicate_similarity, support_count)
    if (shortfall := count + support_count - len(nodes)) > 0:  # near-duplicates fill the count
        nodes = np.union1d(nodes, np.setdiff1d(np.arange(len(features)), nodes)[:shortfall])
    candidates, features = candidates[nodes[support_count:] - support_count], features[nodes]
    if len(candidates) <= count:
        return candidates
    vectors = center_rows(fit_block_weights(features, feature_dims, DEFAULT_CONFIG)(features))
    components = randomized_svd(vectors, min(_MAX_SMOOTHED_DIMS, *vectors.shape), n_iter=2, random_state=0)[2]
    smoothed = normalize_rows(NeighborGraph(vectors, DEFAULT_CONFIG).propagate(vectors @ components.T))
    kernel = np.exp(smoothed @ smoothed.T + vectors @ vectors.T - 2)
    return candidates[minimize_posterior_variance(kernel, support_count, count)]


def select_candidates(pool: np.ndarray, feature_dims: FeatureDims, count: int) -> np.ndarray:
    """A uniform sample of `count` indices in `pool`, and the small clusters that the sample misses."""
    sample = subsample_indices(len(pool), count)
    if len(pool) <= count * (1 + _RARE_FRACTION):
        return np.arange(len(pool))
    vectors = center_rows(FeatureTransform(feature_dims)(pool))
    coverage = find_neighbors(vectors, vectors[sample], 4)[1][:, -1]  # low even if three of a cluster were sampled
    uncovered = np.argsort(coverage)[: _MAX_UNIFORM_CANDIDATES // 3]
    # A member of a cluster is nearer to other uncovered images than to the sample. An isolated outlier is not.
    cohesion = find_neighbors(vectors[uncovered], None, 4)[1].mean(axis=1) - coverage[uncovered]
    order = np.argsort(-cohesion)[: int(count * _RARE_FRACTION)]
    return np.union1d(sample, uncovered[order[cohesion[order] > 0]])


def minimize_posterior_variance(kernel: np.ndarray, observed_count: int, count: int) -> list[int]:
    """Greedily, the `count` points whose observation most lowers a Gaussian process's variance over all points.

    The first `observed_count` rows of `kernel` [N, N] are observed already. The result indexes the others.
    """
    observed, cross = kernel[:observed_count, :observed_count], kernel[:observed_count, observed_count:]
    covariance = kernel[observed_count:, observed_count:].copy()
    covariance -= cross.T @ np.linalg.solve(observed + _LABEL_NOISE * np.eye(observed_count, dtype=kernel.dtype), cross)
    # A region's weight is bounded, so that a small class is not outweighed by the details of very large ones.
    densities = np.square(np.square(kernel[observed_count:, observed_count:])).sum(axis=1)
    weights = np.minimum(1, _MAX_REGION_WEIGHT / densities)
    selected: list[int] = []
    for _ in range(count):
        variances = covariance.diagonal() + _LABEL_NOISE
        gains = np.square(covariance) @ weights / variances
        gains[selected] = -np.inf
        selected.append(index := int(gains.argmax()))
        covariance -= np.outer(covariance[index], covariance[index] / variances[index])
    return selected

"""Whether fine-tuning on a pool would help, assessed before any training.

It helps where the frozen features of all images are similar, and harms where they already separate the classes.
"""

import math
import timeit
from dataclasses import dataclass

import numpy as np
from scipy import stats

from ..arrays import FeatureDims, center_rows, normalize_rows, subsample_indices
from ..estimators.config import DEFAULT_CONFIG
from ..estimators.neighbors import find_neighbors, find_unique_indices
from ..estimators.propagation import propagate_labels
from ..estimators.transform import FeatureTransform
from ..methods.task import FewShotTask
from .recipes import AdaptationRecipe

MIN_POOL_IMAGES, MAX_TRAINING_IMAGES = 150, 1000
_MIN_MEAN_COSINE = 0.47
# The least similar pairs are of different classes, even if one class is 95% of the pool.
_LOW_QUANTILE, _MIN_LOW_COSINE = 0.02, 0.06
_DENSITY_NEIGHBOR_FRACTION, _SIGNIFICANCE_LEVEL = 0.05, 0.01
_MAX_TESTED_LABELS = 20  # with more, the test would detect a harmless imbalance
_MAX_IMPURITY_PER_CLASS, _MAX_IMPURITY = 0.015, 0.06
_DUPLICATE_SIMILARITY = 0.9
_PASSES_PER_VIEW = 2.0  # a forward pass, and a backward pass through half of the network
_EFFICIENCY = 0.85  # of the rate of a large matrix product


@dataclass(frozen=True)
class Assessment:
    """`reason` completes the sentence "It adapts (or does not), because ..."."""

    should_adapt: bool
    reason: str


def select_distinct_indices(features: np.ndarray, feature_dims: FeatureDims) -> np.ndarray:
    """One of each group of near-duplicates. They would be each other's only neighbors, and each other's negatives."""
    vectors = FeatureTransform(feature_dims)(features)
    return find_unique_indices(center_rows(vectors), _DUPLICATE_SIMILARITY)


def assess_size(distinct_count: int) -> Assessment | None:
    """The refusal of a pool that is too small."""
    reason = f"the pool has {distinct_count} distinct images, and adapting needs {MIN_POOL_IMAGES}"
    return Assessment(False, reason) if distinct_count < MIN_POOL_IMAGES else None


def assess_features(pool: np.ndarray, support: np.ndarray) -> Assessment:
    """From DINOv2's class tokens of distinct `pool` images [P, D], and of `support` [S, D], which may be empty."""
    vectors = normalize_rows(pool)
    cosines = (vectors @ vectors.T)[np.triu_indices(len(vectors), 1)]
    mean_cosine = float(cosines.mean())
    if mean_cosine < _MIN_MEAN_COSINE or np.quantile(cosines, _LOW_QUANTILE) < _MIN_LOW_COSINE:
        return Assessment(False, f"the extractor already separates these images (mean cosine {mean_cosine:.2f})")
    if len(support) and _test_support_density(vectors, normalize_rows(support)) < _SIGNIFICANCE_LEVEL:
        return Assessment(False, "few pool images are like the labeled ones, as when one class dominates the pool")
    return Assessment(True, f"the extractor gives all these images similar features (mean cosine {mean_cosine:.2f})")


def assess_separation(task: FewShotTask) -> Assessment | None:
    """The refusal of a task that the frozen features solve: few neighbors get different pseudo-labels.

    Two labels can split a pool cleanly along something other than their classes, so this needs more classes.
    """
    propagation = propagate_labels(
        task.support.features, task.labels, task.pool.features, task.feature_dims, DEFAULT_CONFIG
    )
    predicted = propagation.label_distributions.argmax(axis=1)
    max_impurity = min(_MAX_IMPURITY_PER_CLASS * (task.class_count - 2), _MAX_IMPURITY)
    is_solved = propagation.count_impure_nodes(task.labels, predicted) < max_impurity * len(predicted)
    return Assessment(False, "the labeled classes already form separate clusters in the pool") if is_solved else None


def _test_support_density(pool: np.ndarray, support: np.ndarray) -> float:
    """The p-value that the labeled images lie in regions of the pool as dense as pool images do."""
    count, support = (
        math.ceil(len(pool) * _DENSITY_NEIGHBOR_FRACTION),
        support[subsample_indices(len(support), _MAX_TESTED_LABELS)],
    )
    pool_density, density = (find_neighbors(*arrays, count)[1][:, -1] for arrays in [(pool, None), (support, pool)])
    return float(stats.combine_pvalues((np.searchsorted(np.sort(pool_density), density) + 1) / (len(pool) + 1)).pvalue)


def count_adaptation_passes(image_count: int) -> float:
    """The cost of adapting to a pool of `image_count` images and embedding it, in forward passes of one image."""
    recipe = AdaptationRecipe()
    return recipe.steps * recipe.batch_size * 2 * _PASSES_PER_VIEW + 2 * image_count


def estimate_cpu_minutes(flops: float) -> int:
    """From this machine's rate on a matrix product."""
    matrix = np.ones((1536, 1536), np.float32)
    seconds = min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=3))
    return math.ceil(flops / (2 * len(matrix) ** 3) * seconds / _EFFICIENCY / 60)

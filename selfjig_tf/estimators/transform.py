"""The normalization of features before a head compares them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..arrays import FeatureDims, compute_class_means, flatten_dims, group_dims, normalize_rows, subsample_indices
from .config import GraphConfig

_MAX_ALIGNMENT_SAMPLES = 400
_MIN_ALIGNMENT = 0.05


@dataclass(frozen=True)
class FeatureTransform:
    """Scales each block of a feature vector to its weight, subtracts `center` [D], and normalizes the result.

    With one block and no center, this is the paper's L2 normalization.
    """

    feature_dims: FeatureDims
    block_weights: tuple[float, ...] | None = None
    center: np.ndarray | None = None

    def __call__(self, features: Any, xp: Any = np) -> Any:
        """[N, D] to [N, D]."""
        dims = flatten_dims(self.feature_dims)
        ends = np.cumsum(dims).tolist()
        weights = self.block_weights or [1 / len(ends)] * len(ends)
        blocks = [
            normalize_rows(features[:, end - dim : end], xp, weight**0.5)
            for end, dim, weight in zip(ends, dims, weights, strict=True)
        ]
        vectors = xp.concatenate(blocks, axis=1)
        return vectors if self.center is None else normalize_rows(vectors - self.center, xp)


def fit_block_weights(features: np.ndarray, feature_dims: FeatureDims, config: GraphConfig) -> FeatureTransform:
    """Weights the blocks of each member of `features` [N, D], and the members against each other."""
    groups = group_dims(feature_dims)
    if len(flatten_dims(feature_dims)) == 1 or len(features) < 4:
        return FeatureTransform(feature_dims)
    sample, weights = features[subsample_indices(len(features), _MAX_ALIGNMENT_SAMPLES)], []
    for member, dims in zip(np.split(sample, np.cumsum(list(map(sum, groups)))[:-1], axis=1), groups, strict=True):
        block_weights = _weight_blocks(member, dims, config)
        # Extractors differ in how much of a vector all images share, so each member gets the same variance.
        variance = FeatureTransform(dims, tuple(block_weights.tolist()))(member).var(axis=0).sum() if groups[1:] else 1
        weights += (block_weights / max(float(variance), 1e-6)).tolist()
    return FeatureTransform(feature_dims, tuple(weight / sum(weights) for weight in weights))


def _weight_blocks(features: np.ndarray, dims: tuple[int, ...], config: GraphConfig) -> np.ndarray:
    """Each earlier block counts by its centered kernel alignment with the last. The weights sum to 1.

    On objects the last layer holds information that earlier ones lack. On textures it repeats them with added noise.
    """
    blocks = np.split(features, np.cumsum(dims)[:-1], axis=1)
    kernels = normalize_rows(np.stack([_compute_centered_kernel(normalize_rows(block)) for block in blocks]))
    alignment = np.maximum(kernels[:-1] @ kernels[-1], _MIN_ALIGNMENT)
    shrinkage = len(features) / (len(features) + config.alignment_prior_count)
    weights = np.array([*(config.max_block_weight * alignment**config.alignment_exponent) ** shrinkage, 1], float)
    return weights / weights.sum()


def compute_center(support: np.ndarray, labels: np.ndarray, pool: np.ndarray) -> np.ndarray:
    """[D]: the midpoint between the mean of the class means and the mean of `pool`."""
    class_center = compute_class_means(support, labels).mean(axis=0)
    return (class_center + pool.mean(axis=0)) / 2 if len(pool) else class_center


def _compute_centered_kernel(vectors: np.ndarray) -> np.ndarray:
    """The U-centered Gram matrix, flattened."""
    count = len(vectors)
    kernel = vectors @ vectors.T
    np.fill_diagonal(kernel, 0)
    row_means = kernel.sum(axis=1) / (count - 2)
    kernel -= row_means[:, None] + row_means - row_means.sum() / (count - 1)
    np.fill_diagonal(kernel, 0)
    return kernel.ravel()

"""Array operations that several packages share."""

from typing import Any

import numpy as np

# The widths of the blocks of a feature vector. For joined extractors, one such tuple for each member.
FeatureDims = tuple[Any, ...]


def group_dims(feature_dims: FeatureDims) -> tuple[tuple[int, ...], ...]:
    """The block widths of each member."""
    return tuple(feature_dims) if isinstance(feature_dims[0], tuple) else (tuple(feature_dims),)


def flatten_dims(feature_dims: FeatureDims) -> tuple[int, ...]:
    return tuple(dim for member_dims in group_dims(feature_dims) for dim in member_dims)


def normalize_rows(vectors: Any, xp: Any = np, norm: float = 1.0) -> Any:
    """Scales each row of `vectors` [N, D] to `norm`. `xp` is NumPy or, in a graph, `tensorflow.experimental.numpy`."""
    squared_norms = xp.einsum("nd,nd->n", vectors, vectors)
    return vectors * (norm / xp.sqrt(squared_norms + 1e-20))[:, None]


def center_rows(vectors: np.ndarray) -> np.ndarray:
    """Subtracts the mean row of `vectors` [N, D], which may be empty, and normalizes each row."""
    return normalize_rows(vectors - vectors.sum(axis=0) / max(len(vectors), 1))


def encode_one_hot(labels: np.ndarray, class_count: int) -> np.ndarray:
    """float32 [N, class_count]."""
    return (labels[:, None] == np.arange(class_count)).astype(np.float32)


def compute_class_means(vectors: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """[C, D] from `vectors` [N, D] and `labels` [N], in which each of 0 to C - 1 occurs."""
    membership = encode_one_hot(labels, labels.max() + 1).T
    return membership @ vectors / membership.sum(axis=1, keepdims=True)


def group_indices_by_class(labels: np.ndarray, min_class_count: int = 0) -> list[np.ndarray]:
    """For each class, its indices in `labels`, ascending."""
    return np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels, minlength=min_class_count))[:-1])


def subsample_indices(count: int, max_count: int) -> np.ndarray:
    """At most `max_count` evenly spaced indices below `count`."""
    return np.linspace(0, count - 1, min(count, max_count)).round().astype(np.int64)


def subsample_per_class(labels: np.ndarray, max_per_class: int) -> np.ndarray:
    """Ascending indices in `labels`, at most `max_per_class` of each class."""
    groups = group_indices_by_class(labels)
    return np.sort(np.concatenate([group[subsample_indices(len(group), max_per_class)] for group in groups]))

"""Nearest neighbors by dot product, in blocks of rows, so that no pool-by-pool matrix is ever held."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from .config import GraphConfig

_MAX_BLOCK_ELEMENTS = 2**24
_DEDUPLICATION_BLOCK_ROWS = 1024
_PROPAGATION_ITERATIONS = 25


def iterate_similarities(queries: np.ndarray, references: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """(first row index, block of rows of queries @ references.T)."""
    row_count = max(1, _MAX_BLOCK_ELEMENTS // len(references))
    for start in range(0, len(queries), row_count):
        yield start, queries[start : start + row_count] @ references.T


def find_neighbors(queries: np.ndarray, references: np.ndarray | None, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Indices and similarities, both [N, count], nearest first. With `references` None, among the other queries."""
    indices, similarities = np.empty((len(queries), count), np.int32), np.empty((len(queries), count))
    for start, block in iterate_similarities(queries, queries if references is None else references):
        rows = np.arange(len(block))[:, None]
        if references is None:
            block[rows, start + rows] = -np.inf
        nearest = np.argpartition(block, -count, axis=1)[:, -count:]
        nearest = nearest[rows, np.argsort(-block[rows, nearest], axis=1)]
        indices[start : start + len(block)], similarities[start : start + len(block)] = nearest, block[rows, nearest]
    return indices, similarities


def find_unique_indices(vectors: np.ndarray, similarity_threshold: float, protected_count: int = 0) -> np.ndarray:
    """The rows of `vectors` [N, D] that are no near-duplicate of an earlier one, and the first `protected_count`."""
    is_unique = np.ones(len(vectors), bool)
    unique_vectors, unique_count = np.empty_like(vectors), 0
    for start in range(0, len(vectors), _DEDUPLICATION_BLOCK_ROWS):
        block, mask = (array[start : start + _DEDUPLICATION_BLOCK_ROWS] for array in (vectors, is_unique))
        if unique_count:
            mask &= (block @ unique_vectors[:unique_count].T).max(axis=1) < similarity_threshold
        is_duplicate = np.triu(block @ block.T >= similarity_threshold, 1)
        mask[: max(0, protected_count - start)] = True
        is_duplicate[:, : max(0, protected_count - start)] = False
        for row in np.flatnonzero(is_duplicate.any(axis=1)):
            if mask[row]:
                mask &= ~is_duplicate[row]
        unique_vectors[unique_count : unique_count + mask.sum()] = block[mask]
        unique_count += mask.sum()
    return np.flatnonzero(is_unique)


class NeighborGraph:
    """The symmetrically normalized k-nearest-neighbor graph of `vectors` [N, D], N >= 2."""

    def __init__(self, vectors: np.ndarray, config: GraphConfig) -> None:
        node_count, degree = len(vectors), min(config.neighbor_count, len(vectors) - 1)
        self._alpha = config.propagation_alpha
        self.neighbors, similarities = find_neighbors(vectors, None, degree)
        self.rank_weights = np.exp(-np.arange(degree) / config.rank_scale)
        weights = np.maximum(similarities, 1e-3) ** config.similarity_exponent * self.rank_weights
        is_reverse_edge = self.neighbors[self.neighbors] == np.arange(node_count)[:, None, None]
        reverse_weights = np.einsum("ijk,ijk->ij", is_reverse_edge, weights[self.neighbors])
        weights += config.mutual_edge_weight / 2 * np.sqrt(weights * reverse_weights)
        scale = (weights.sum(axis=1) + np.bincount(self.neighbors.ravel(), weights.ravel(), node_count)) ** -0.5
        values = (weights * scale[:, None] * scale[self.neighbors]).astype(np.float32)
        row_starts = np.arange(node_count + 1, dtype=np.int32) * degree
        directed = sparse.csr_array((values.ravel(), self.neighbors.flatten(), row_starts), (node_count, node_count))
        self.adjacency = directed + directed.T

    def propagate(self, sources: np.ndarray) -> np.ndarray:
        """Label spreading (Zhou et al.) of `sources` [N, K]."""
        transition, scores = self.adjacency * np.float32(self._alpha), sources
        for _ in range(_PROPAGATION_ITERATIONS):
            scores = transition @ scores
            scores += sources
        return scores

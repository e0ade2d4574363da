"""Class names as a prior: zero-shot scores, weighted by how well they agree with the labels and the pool."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import optimize, special

from ..arrays import normalize_rows
from .config import GraphConfig
from .linear import LinearHead


@dataclass(frozen=True)
class TextPrior:
    """`embeddings` [C, d] of the class names, in the space of the feature columns `block`."""

    embeddings: np.ndarray
    block: slice

    def select_classes(self, indices: np.ndarray) -> TextPrior:
        return replace(self, embeddings=self.embeddings[indices])


def fit_text_head(prior: TextPrior, vectors: np.ndarray, class_weights: np.ndarray) -> LinearHead:
    """Zero-shot scores of mean 0 for each class and of deviation 1, over `vectors` [N, D].

    Each column of `class_weights` [N, C] sums to 1, so that a large class does not shift the scores.
    """
    weights = np.zeros((vectors.shape[1], len(prior.embeddings)), np.float32)
    weights[prior.block] = (prior.embeddings - prior.embeddings.mean(axis=0)).T
    scores, sample_weights = vectors @ weights, class_weights.mean(axis=1)
    means = sample_weights @ scores
    deviation = np.sqrt(np.mean(sample_weights @ (scores - means) ** 2))
    return LinearHead(weights, -means.astype(np.float32)) * (1 / max(deviation, 1e-6))


def estimate_name_weight(
    prior: TextPrior, features: np.ndarray, scores: np.ndarray, class_weights: np.ndarray, config: GraphConfig
) -> float:
    """From 0 to 1, for the text head's `scores` [N, C] of `features` [N, D].

    Names that describe nothing in the images give every image the same cosines. Names that belong to other classes
    score lower on their own class than under the best assignment of names to classes.
    """
    class_scores = class_weights.T @ scores
    agreement = np.diagonal(class_scores).mean()
    shortfall = class_scores[optimize.linear_sum_assignment(class_scores, maximize=True)].mean() - agreement
    cosines = normalize_rows(features[:, prior.block]) @ (prior.embeddings - prior.embeddings.mean(axis=0)).T
    relative_variance = min(1.0, cosines.var(axis=0).mean() / config.name_full_deviation**2)
    return float(special.expit(config.name_slope * (agreement - shortfall - config.name_midpoint)) * relative_variance)

"""The exported model on features: calibrated probabilities and the unknown score."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .config import GraphConfig
from .linear import LinearHead, fit_prototypes
from .novelty import NoveltyDetector, fit_novelty_detector
from .propagation import Propagation
from .transform import FeatureTransform

# Below 1, so that an outlier's probabilities still rank the classes.
MAX_OUTLIER_PROBABILITY = 0.99


@dataclass(frozen=True)
class CalibratedModel:
    """The probability that an image is an outlier is spread evenly over the classes."""

    transform: FeatureTransform
    head: LinearHead
    novelty: NoveltyDetector

    def predict(self, features: Any, xp: Any = np) -> dict[str, Any]:
        """`probabilities` [N, C], `unknown` [N] and `unknown_score` [N] for `features` [N, D]."""
        logits = self.head(self.transform(features, xp))
        odds = xp.exp(logits - xp.max(logits, axis=1, keepdims=True))
        unknown_score, outlier_logits = self.novelty.compute_scores(features, xp)
        outlier_probability = MAX_OUTLIER_PROBABILITY * (1 + xp.tanh(outlier_logits[:, None] / 2)) / 2
        probabilities = odds / xp.sum(odds, axis=1, keepdims=True) * (1 - outlier_probability)
        return {
            "probabilities": probabilities + outlier_probability / self.head.bias.shape[0],
            "unknown": unknown_score > self.novelty.threshold,
            "unknown_score": unknown_score,
        }


def calibrate_head(
    transform: FeatureTransform,
    head: LinearHead,
    support: np.ndarray,
    labels: np.ndarray,
    pool: np.ndarray,
    propagation: Propagation,
    unknown_rate: float,
    config: GraphConfig,
) -> CalibratedModel:
    """The model around any method's `head`, with the same ranking of the classes."""
    difficulty = measure_difficulty(transform, head, support, labels, pool, propagation)
    logit_margin = config.logit_scale * np.log(len(head.bias))
    logit_margin *= np.exp(
        -difficulty @ [config.disagreement_temperature, config.impurity_temperature, -config.pool_sharpening]
    )
    scaled_head = head * (logit_margin / head.compute_margin(transform(support), labels))
    return CalibratedModel(
        transform, scaled_head, fit_novelty_detector(support, labels, pool, propagation, unknown_rate, config)
    )


def measure_difficulty(
    transform: FeatureTransform,
    head: LinearHead,
    support: np.ndarray,
    labels: np.ndarray,
    pool: np.ndarray,
    propagation: Propagation,
) -> np.ndarray:
    """How often the head's label for a pool image differs from the nearest labeled mean's, and from its neighbors'.

    A few labels cannot calibrate themselves, so these two fractions estimate the error rate. A third, which
    rises from 0 to 1 with the pool's size, tells a small fraction from a missing measurement.
    """
    nearest = fit_prototypes(propagation.transform(support), labels)(propagation.pool_vectors).argmax(axis=1)
    predicted = head(transform(pool[propagation.pool_indices])).argmax(axis=1)
    counts = [
        np.sum(nearest != predicted) * (1 - propagation.name_weight),  # trusted names overrule the labeled means
        propagation.count_impure_nodes(labels, predicted),
        len(predicted),
    ]
    return np.array(counts) / (len(predicted) + 2 * len(head.bias))

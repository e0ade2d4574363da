"""The default method as a scikit-learn estimator on features."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from ..arrays import FeatureDims, encode_one_hot
from .config import DEFAULT_CONFIG, GraphConfig
from .linear import LinearHead, fit_linear_head, fit_prototypes, measure_overlap, select_ridge_penalty
from .names import TextPrior
from .propagation import Propagation, propagate_labels

UNLABELED = -1
# From the pool's pseudo-labels to the features [M, D] and labels [M] of further training images.
Augment = Callable[[Propagation], tuple[np.ndarray, np.ndarray]]


class GraphClassifier(ClassifierMixin, BaseEstimator):
    """A linear head, fitted on the labeled rows and on pseudo-labels for the rows where `y` is -1.

    Args:
        feature_dims: the width of each block of a feature vector. None means one block.
        classifier: "ridge", "lr", "svm" or "softmax".

    Attributes:
        propagation_: the pseudo-labels, and the feature transform.
        head_: scores for transformed features.
        label_distributions_: [P, C], for the unlabeled rows at `propagation_.pool_indices`.
        pool_uniformity_: from 0 (one class dominates the unlabeled rows) to 1.
        transduction_: [N], the given or predicted label of each row.
    """

    def __init__(
        self,
        feature_dims: FeatureDims | None = None,
        *,
        classifier: str = "ridge",
        config: GraphConfig = DEFAULT_CONFIG,
        random_state: int = 0,
    ) -> None:
        self.feature_dims = feature_dims
        self.classifier = classifier
        self.config = config
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        X, y = validate_data(self, X, y, dtype=np.float32)
        is_labeled = y != UNLABELED
        self.fit_split(X[is_labeled], y[is_labeled], X[~is_labeled])
        self.transduction_ = np.where(is_labeled, y, self.predict(X))
        return self

    def fit_split(
        self,
        support: np.ndarray,
        y: np.ndarray,
        pool: np.ndarray,
        augment: Augment | None = None,
        text_prior: TextPrior | None = None,
    ) -> Self:
        """`fit` on separate float32 arrays, which it does not copy. It sets no `transduction_`."""
        self.classes_, labels = np.unique(y, return_inverse=True)
        self.propagation_ = propagate_labels(
            support, labels, pool, self.feature_dims or support.shape[1:], self.config, text_prior
        )
        self.label_distributions_ = self.propagation_.label_distributions
        self.pool_uniformity_ = self.propagation_.pool_uniformity
        augmented, augmented_labels = augment(self.propagation_) if augment else (support[:0], labels[:0])
        transform = self.propagation_.transform
        self.head_ = self._fit_head(transform(support), labels, transform(augmented), augmented_labels)
        return self

    def predict(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self.classes_[self.head_(self.propagation_.transform(np.asarray(X, np.float32))).argmax(axis=1)]

    def _fit_head(
        self, support: np.ndarray, labels: np.ndarray, augmented: np.ndarray, augmented_labels: np.ndarray
    ) -> LinearHead:
        config, propagation, distributions = self.config, self.propagation_, self.label_distributions_
        class_count, shots = len(self.classes_), np.bincount(labels).astype(np.float32)
        augmented_targets = encode_one_hot(augmented_labels, class_count)
        sample_class_weights = [
            encode_one_hot(labels, class_count) * config.labeled_weight,
            # The augmented copies of one labeled image together weigh as much as one pool image.
            augmented_targets * shots / np.maximum(augmented_targets.sum(axis=0), 1),
            distributions * propagation.confidence[:, None],
        ]
        labeled_nodes = support[propagation.support_indices], labels[propagation.support_indices]
        head = fit_linear_head(
            self.classifier,
            np.concatenate([support, augmented, propagation.pool_vectors]),
            np.concatenate(sample_class_weights),
            select_ridge_penalty(*labeled_nodes, config),
            self.random_state,
        )
        if self.classifier != "ridge":  # the terms below are on the scale of ridge scores
            head *= (1 - 1 / class_count) / head.compute_margin(support, labels)
        # A non-uniform pool biases the head towards its large classes. The labeled prototypes and the bias correct it.
        # A mean of few images is further from its class than a mean of many, which shots ** -0.5 compensates.
        prototypes = LinearHead(fit_prototypes(support, labels).weights, shots**-0.5)
        ambiguity = float(1 - distributions.max(axis=1).mean()) if len(distributions) else 0.0
        prototypes *= (
            config.prototype_weight * (1 - self.pool_uniformity_) + config.ambiguity_prototype_weight * ambiguity**2
        )
        fractions = distributions.sum(axis=0) / max(len(distributions), 1)
        correction = config.class_size_correction * np.log(fractions * max(1, class_count / 5) + 0.1)
        # Overlapping classes give a head with smaller margins, which the full correction would override.
        correction *= (1 - measure_overlap(*labeled_nodes)[1]) ** config.overlap_correction_exponent
        head = LinearHead(head.weights + prototypes.weights, head.bias + prototypes.bias - correction)
        return (
            head + propagation.text_head * (propagation.name_weight * config.name_head_scale)
            if propagation.text_head
            else head
        )

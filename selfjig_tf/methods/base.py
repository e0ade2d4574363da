"""What every method takes and returns."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ..arrays import encode_one_hot
from ..estimators.calibration import CalibratedModel, calibrate_head
from ..estimators.config import DEFAULT_CONFIG
from ..estimators.linear import LinearHead, fit_linear_head, fit_prototypes, select_ridge_penalty
from ..estimators.propagation import Propagation, propagate_labels, select_labeled_nodes
from ..estimators.transform import FeatureTransform
from .augmenter import AugmentedImages, Augmenter
from .task import FewShotTask


@dataclass(frozen=True)
class FitResult:
    """`gallery[c]` holds the indices of the pool images that the method took for class c."""

    task: FewShotTask
    transform: FeatureTransform
    head: LinearHead
    augmented: AugmentedImages
    gallery: Sequence[np.ndarray] = ()
    propagation: Propagation | None = None

    def compute_scores(self, features: np.ndarray) -> np.ndarray:
        """[N, D] to [N, C]."""
        return self.head(self.transform(features))

    def calibrate(self, unknown_rate: float) -> CalibratedModel:
        arrays = self.task.support.features, self.task.labels, self.task.pool.features
        propagation = self.propagation or propagate_labels(*arrays, self.task.feature_dims, DEFAULT_CONFIG)
        return calibrate_head(self.transform, self.head, *arrays, propagation, unknown_rate, DEFAULT_CONFIG)


@dataclass(frozen=True)
class Method(ABC):
    """`images_per_probe` None means 10, or fewer in classes with more than 5 labeled images."""

    uses_pool: ClassVar[bool] = False

    classifier: str = "lr"
    images_per_probe: int | None = None
    min_blocks: int = 1
    max_blocks: int = 2
    seed: int = 0

    @abstractmethod
    def fit(self, task: FewShotTask, augmenter: Augmenter) -> FitResult: ...

    def fit_head(self, task: FewShotTask, augmented: AugmentedImages | None = None) -> FitResult:
        """The classifier on the L2-normalized features of the labeled and the `augmented` images."""
        augmented = augmented or AugmentedImages.create_empty(task)
        transform = FeatureTransform(task.feature_dims)
        vectors = transform(np.concatenate([task.support.features, augmented.features]))
        labels = np.concatenate([task.labels, augmented.labels])
        if self.classifier == "prototype":
            return FitResult(task, transform, fit_prototypes(vectors, labels), augmented)
        indices = select_labeled_nodes(task.labels)
        is_ridge = self.classifier == "ridge"
        penalty = select_ridge_penalty(vectors[indices], labels[indices], DEFAULT_CONFIG) if is_ridge else 0.0
        head = fit_linear_head(self.classifier, vectors, encode_one_hot(labels, task.class_count), penalty, self.seed)
        return FitResult(task, transform, head, augmented)

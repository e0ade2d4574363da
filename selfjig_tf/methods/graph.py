"""`selfjig-graph`: the graph estimator, optionally with jigsaws from its confident pseudo-labels."""

from dataclasses import dataclass

import numpy as np

from ..estimators.config import DEFAULT_CONFIG, GraphConfig
from ..estimators.graph import GraphClassifier
from ..estimators.propagation import Propagation
from .augmenter import AugmentedImages, Augmenter
from .base import FitResult, Method
from .selfjig import select_confident_half
from .task import FewShotTask


@dataclass(frozen=True)
class SelfJigGraph(Method):
    uses_pool = True

    classifier: str = "ridge"
    config: GraphConfig = DEFAULT_CONFIG

    def fit(self, task: FewShotTask, augmenter: Augmenter | None) -> FitResult:
        """Without `augmenter` it makes no jigsaws."""
        gallery: list[np.ndarray] = []
        jigsaws = AugmentedImages.create_empty(task)

        def embed_jigsaws(propagation: Propagation) -> tuple[np.ndarray, np.ndarray]:
            nonlocal gallery, jigsaws
            predicted = propagation.label_distributions.argmax(axis=1)
            nodes = select_confident_half(predicted, propagation.confidence, task.class_count)
            gallery = [propagation.pool_indices[indices] for indices in nodes]
            jigsaws = augmenter.embed_jigsaws(task, self, gallery) if augmenter else jigsaws
            return jigsaws.features, jigsaws.labels

        estimator = GraphClassifier(
            task.feature_dims, classifier=self.classifier, config=self.config, random_state=self.seed
        ).fit_split(task.support.features, task.labels, task.pool.features, embed_jigsaws, task.text_prior)
        return FitResult(
            task, estimator.propagation_.transform, estimator.head_, jigsaws, gallery, estimator.propagation_
        )

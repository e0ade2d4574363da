"""Stage 3 of the paper, and its ablations."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from ..arrays import compute_class_means, group_indices_by_class, normalize_rows
from ..estimators.transform import FeatureTransform
from .augmenter import AugmentedImages, Augmenter
from .base import FitResult, Method
from .task import FewShotTask

_SIMILAR_BASE_IMAGES = 30


@dataclass(frozen=True)
class SelfJig(Method):
    """The paper's method, which has one round. Further rounds follow Continual Local Replacement."""

    uses_pool = True

    round_count: int = 1

    def fit(self, task: FewShotTask, augmenter: Augmenter) -> FitResult:
        result, jigsaws = self.fit_head(task), AugmentedImages.create_empty(task)
        for round_index in range(self.round_count):
            gallery = predict_gallery(result)
            jigsaws += augmenter.embed_jigsaws(task, self, gallery, round_index)
            result = replace(self.fit_head(task, jigsaws), gallery=gallery)
        return result


class SelfTraining(Method):
    """The paper's "Self-T": the gallery images themselves, with their predicted labels."""

    uses_pool = True

    def fit(self, task: FewShotTask, augmenter: Augmenter) -> FitResult:
        gallery = predict_gallery(self.fit_head(task))
        labels = np.repeat(np.arange(task.class_count), list(map(len, gallery)))
        result = self.fit_head(task, AugmentedImages(task.pool.features[np.concatenate(gallery)], labels))
        return replace(result, gallery=gallery, augmented=AugmentedImages.create_empty(task))


class RandomJigsaw(Method):
    """The paper's "Jigsaw": the whole pool is the gallery of every class."""

    uses_pool = True

    def fit(self, task: FewShotTask, augmenter: Augmenter) -> FitResult:
        gallery = [np.arange(len(task.pool))] * task.class_count
        return replace(self.fit_head(task, augmenter.embed_jigsaws(task, self, gallery)), gallery=gallery)


class BaseJigsaw(Method):
    """The paper's "+": the gallery holds the base images most similar to each class mean."""

    def fit(self, task: FewShotTask, augmenter: Augmenter) -> FitResult:
        assert augmenter.base_images
        transform = FeatureTransform(task.feature_dims)
        means = normalize_rows(compute_class_means(transform(task.support.features), task.labels))
        gallery = np.argsort(-means @ transform(augmenter.base_images.features).T, axis=1)[:, :_SIMILAR_BASE_IMAGES]
        return self.fit_head(task, augmenter.embed_jigsaws(task, self, list(gallery), 0, augmenter.base_images))


def predict_gallery(result: FitResult) -> list[np.ndarray]:
    probabilities = special.softmax(result.compute_scores(result.task.pool.features), axis=1)
    return select_confident_half(probabilities.argmax(axis=1), probabilities.max(axis=1), result.task.class_count)


def select_confident_half(predicted: np.ndarray, confidence: np.ndarray, class_count: int) -> list[np.ndarray]:
    """For each class, the indices of the more confident half of its predicted members, most confident first."""
    order = np.argsort(-confidence, kind="stable")
    return [order[group[: (len(group) + 1) // 2]] for group in group_indices_by_class(predicted[order], class_count)]

"""The model behind the app's views. It is fitted on a bounded sample of the pool, so that it follows each label."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import special, stats

from ..arrays import encode_one_hot
from ..config import UNKNOWN_RATE
from ..data.label_table import Annotation
from ..estimators.calibration import CalibratedModel
from ..estimators.linear import LeaveOneOutRidge
from ..estimators.names import TextPrior
from ..features.extractor import EmbeddedImages
from ..labeling.suggest import select_candidates, suggest_indices
from ..methods.base import FitResult
from ..methods.graph import SelfJigGraph
from ..methods.task import FewShotTask

MAX_NODES = 1000
_SHOWN_SUGGESTIONS = 12
_KEPT_SUGGESTIONS = 2  # so that the image about to be labeled does not disappear
_CHECK_FRACTION, _MAX_CHECK_IMAGES = 0.2, 400
_CHUNK_ROWS = 1024
_MISTAKE_PENALTY = 0.03


@dataclass
class Preview:
    """Arrays are indexed by row in the embedded images. Without two classes there is no model, and only suggestions."""

    suggestions: list[int] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)
    result: FitResult | None = None
    model: CalibratedModel | None = None
    predicted: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    confidence: np.ndarray = field(default_factory=lambda: np.zeros(0))
    mistakes: dict[int, str] = field(default_factory=dict)

    def get_guess(self, row: int) -> str:
        return self.classes[self.predicted[row]] if 0 <= row < len(self.predicted) else ""


class PreviewFitter:
    """The first `pool_count` of `images` are the pool. Its random sample `check_order` is never suggested."""

    def __init__(
        self,
        images: EmbeddedImages,
        pool_count: int,
        feature_dims: tuple,
        seed: int,
        unknown_rate: float = UNKNOWN_RATE,
    ) -> None:
        self._unknown_rate = unknown_rate
        self.images, self._pool_count, self._feature_dims = images, pool_count, feature_dims
        # By content, so that the sample is the same after a restart, and mostly the same after images are added.
        order = np.argsort((images.keys[:pool_count] ^ np.uint64(seed)) * np.uint64(0x9E3779B97F4A7C15), kind="stable")
        self.check_order = order[: min(_MAX_CHECK_IMAGES, int(pool_count * _CHECK_FRACTION))]
        self._nodes = select_candidates(images.features[:pool_count], feature_dims, MAX_NODES) if pool_count else order

    def fit_preview(
        self, annotations: Mapping[int, Annotation], text_prior: TextPrior | None, previous: Preview
    ) -> Preview:
        """`annotations` are by row. `text_prior` is for `list_classes(annotations)`."""
        rows = np.array(sorted(row for row, value in annotations.items() if value.is_training_label), int)
        excluded = [*rows, *(row for row, value in annotations.items() if value.is_junk)]
        nodes, support = np.setdiff1d(self._nodes, excluded), self.images.select(rows)
        preview = Preview(classes=list_classes(annotations))
        if len(preview.classes) > 1:
            labels = np.searchsorted(preview.classes, [annotations[row].label for row in rows])
            task = FewShotTask(support, labels, self.images.select(nodes), self._feature_dims, text_prior)
            preview.result = SelfJigGraph().fit(task, None)
            preview.model = model = preview.result.calibrate(self._unknown_rate)
            chunks = np.split(self.images.features, range(_CHUNK_ROWS, len(self.images), _CHUNK_ROWS))
            probabilities = special.softmax(
                np.concatenate([model.head(model.transform(chunk)) for chunk in chunks]), axis=1
            )
            preview.predicted, preview.confidence = probabilities.argmax(axis=1), probabilities.max(axis=1)
            preview.mistakes = {
                int(rows[index]): preview.classes[label] for index, label in find_mistakes(preview.result)
            }
        unavailable = {
            *self.check_order.tolist(),
            *(row for row, value in annotations.items() if value != Annotation()),
        }
        kept = [row for row in previous.suggestions if row not in unavailable][:_KEPT_SUGGESTIONS]
        candidates = np.setdiff1d(nodes, [*unavailable, *kept]).astype(int)
        if len(candidates) < _SHOWN_SUGGESTIONS:  # the sample is used up
            candidates = np.setdiff1d(np.arange(self._pool_count), [*unavailable, *kept])[:MAX_NODES]
        covered = self.images.select([*excluded, *kept])
        indices = suggest_indices(
            self.images.select(candidates), covered, self._feature_dims, _SHOWN_SUGGESTIONS - len(kept)
        )
        preview.suggestions = kept + candidates[indices].tolist()
        return preview


def list_classes(annotations: Mapping[int, Annotation]) -> list[str]:
    return sorted({value.label for value in annotations.values() if value.is_training_label})


def find_mistakes(result: FitResult) -> list[tuple[int, int]]:
    """(index in the support, likelier class) of each labeled image that the others contradict, the clearest first."""
    propagation: Any = result.propagation
    indices = propagation.support_indices
    vectors, labels = result.transform(result.task.support.features[indices]), result.task.labels[indices]
    # Each image is scored by a head fitted on the other labels and on the pool's pseudo-labels.
    weights = [
        encode_one_hot(labels, result.task.class_count),
        propagation.label_distributions * propagation.confidence[:, None],
    ]
    ridge = LeaveOneOutRidge(np.concatenate([vectors, propagation.pool_vectors]), _MISTAKE_PENALTY)
    scores = ridge.compute_scores(np.concatenate(weights))[: len(labels)]
    # The only image of a class has no others to agree with.
    margins = (scores.max(axis=1) - scores[np.arange(len(labels)), labels]) * (np.bincount(labels)[labels] > 1)
    return [(int(indices[row]), int(scores[row].argmax())) for row in np.argsort(-margins) if margins[row] > 0]


def estimate_accuracy(is_correct: Sequence[bool]) -> dict[str, float] | None:
    """The fraction correct in a random sample, with its 95% Wilson interval."""
    if not is_correct:
        return None
    low, high = stats.binomtest(sum(is_correct), len(is_correct)).proportion_ci(method="wilson")
    return {"accuracy": float(np.mean(is_correct)), "low": float(low), "high": float(high), "count": len(is_correct)}

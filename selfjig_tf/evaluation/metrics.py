"""Classification metrics, and intervals over episodes."""

from dataclasses import dataclass

import numpy as np
from scipy import stats
from sklearn import metrics


@dataclass(frozen=True)
class Metrics:
    """`confusion[a, p]` counts the images of class a predicted as p. An undefined precision or recall is NaN."""

    accuracy: float
    confusion: np.ndarray
    precisions: np.ndarray
    recalls: np.ndarray

    @property
    def balanced_accuracy(self) -> float:
        return float(np.nanmean(self.recalls))

    @property
    def majority_accuracy(self) -> float:
        """The accuracy of always predicting the largest class."""
        return float(self.confusion.sum(axis=1).max() / self.confusion.sum())


def compute_metrics(scores: np.ndarray, labels: np.ndarray) -> Metrics:
    """From `scores` [N, C] and `labels` [N]."""
    predicted, classes = scores.argmax(axis=1), np.arange(scores.shape[1])
    precisions, recalls, *_ = metrics.precision_recall_fscore_support(
        labels, predicted, labels=classes, average=None, zero_division=np.nan
    )
    confusion = metrics.confusion_matrix(labels, predicted, labels=classes)
    return Metrics(metrics.accuracy_score(labels, predicted), confusion, precisions, recalls)


def compute_mean_and_ci95(values: np.ndarray) -> tuple[float, float]:
    """The mean of `values` and the half-width of its 95% interval (0 for a single value)."""
    if len(values) < 2:
        return float(values[0]), 0.0
    return float(np.mean(values)), float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values))

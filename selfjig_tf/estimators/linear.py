"""Linear heads, fitted with every class weighted equally."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import sklearn
from scipy import linalg, special
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, ridge_regression
from sklearn.neural_network import MLPClassifier
from sklearn.svm import LinearSVC

from ..arrays import compute_class_means, encode_one_hot, normalize_rows
from .config import GraphConfig

INVERSE_REGULARIZATION = 10.0  # C of the SVM and of logistic regression


@dataclass(frozen=True)
class LinearHead:
    """`weights` is [D, C] and `bias` is [C]."""

    weights: np.ndarray
    bias: np.ndarray

    def __call__(self, vectors: Any) -> Any:
        return vectors @ self.weights + self.bias

    def __add__(self, other: LinearHead) -> LinearHead:
        return LinearHead(self.weights + other.weights, self.bias + other.bias)

    def __mul__(self, factor: float) -> LinearHead:
        return LinearHead(self.weights * np.float32(factor), self.bias * np.float32(factor))

    def compute_margin(self, vectors: np.ndarray, labels: np.ndarray) -> float:
        """The mean excess of an image's score for its own class over its mean score."""
        scores = self(vectors)
        return max(float(np.mean(scores[np.arange(len(labels)), labels] - scores.mean(axis=1))), 1e-6)


def fit_prototypes(vectors: np.ndarray, labels: np.ndarray) -> LinearHead:
    """Cosine similarity to each class mean."""
    means = normalize_rows(compute_class_means(vectors, labels))
    return LinearHead(means.T, np.zeros(len(means), np.float32))


def measure_overlap(support: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """The leave-one-out error of the class means, and that error discounted where classes have few shots."""
    shots = np.bincount(labels)
    is_multi_shot = shots[labels] > 1
    means, vectors, classes = compute_class_means(support, labels), support[is_multi_shot], labels[is_multi_shot]
    scores = vectors @ normalize_rows(means).T
    left_out_means = normalize_rows(means[classes] * shots[classes, None] - vectors)
    scores[np.arange(len(classes)), classes] = np.einsum("nd,nd->n", vectors, left_out_means)
    error = float(np.sum(scores.argmax(axis=1) != classes) / max(len(classes), 1))
    return error, error * float(np.mean(1 - 1 / shots))


def select_ridge_penalty(support: np.ndarray, labels: np.ndarray, config: GraphConfig) -> float:
    """A small penalty, or a large one where the class means have the lower leave-one-out error on the labeled images.

    A small penalty whitens the features. That helps where a few nuisance directions dominate, and overfits otherwise.
    """
    shots, (mean_error, overlap) = np.bincount(labels), measure_overlap(support, labels)
    penalty = config.ridge_penalty / float(shots.mean())
    if not overlap:
        return penalty
    ridge_scores = LeaveOneOutRidge(support, penalty).compute_scores(encode_one_hot(labels, len(shots)))
    ridge_error = np.mean((ridge_scores.argmax(axis=1) != labels)[shots[labels] > 1])
    weight = special.expit((ridge_error - mean_error - config.overlap_offset) * config.overlap_slope)
    return float(penalty + config.overlap_penalty * weight * overlap**2)


def fit_linear_head(
    classifier: str, vectors: np.ndarray, sample_class_weights: np.ndarray, ridge_penalty: float, seed: int
) -> LinearHead:
    """Fits `vectors` [N, D] to `sample_class_weights` [N, C]. Only ridge uses more than each row's largest weight."""
    with sklearn.config_context(assume_finite=True, skip_parameter_validation=True), warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "The number of unique classes")  # true of any one-shot task
        if classifier == "ridge":
            weights, bias = _fit_ridge(vectors, sample_class_weights, ridge_penalty)
        else:
            weights, bias = _fit_classifier(classifier, vectors, sample_class_weights, seed)
    return LinearHead(np.ascontiguousarray(weights, np.float32), bias.astype(np.float32))


def build_ridge_targets(sample_class_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Targets [N, C], and sample weights [N] that sum to 1 within each class."""
    balanced = sample_class_weights / sample_class_weights.sum(axis=0)
    sample_weights = balanced.sum(axis=1) + np.float32(1e-7)
    return balanced / sample_weights[:, None] - np.float32(1 / balanced.shape[1]), sample_weights


class LeaveOneOutRidge:
    """Scores each of `vectors` [N, D] by a ridge head fitted on the others, so that no pseudo-label confirms itself."""

    def __init__(self, vectors: np.ndarray, penalty: float) -> None:
        self._penalty = penalty
        # A constant feature replaces the intercept. The system is solved in the smaller of N and D.
        self._kernel = vectors @ vectors.T + 1 if len(vectors) <= vectors.shape[1] else None
        if self._kernel is None:
            self._vectors = np.pad(vectors, [(0, 0), (0, 1)], constant_values=1)

    def compute_scores(self, sample_class_weights: np.ndarray) -> np.ndarray:
        """[N, C] to [N, C]."""
        targets, weights = build_ridge_targets(sample_class_weights)
        if self._kernel is not None:
            root = _invert_cholesky(self._kernel + np.diag(self._penalty / weights.astype(np.float64)))
            return targets - root.T @ (root @ targets) / np.einsum("ij,ij->j", root, root)[:, None]
        scaled = self._vectors * np.sqrt(weights)[:, None]
        whitened = self._vectors @ _invert_cholesky(scaled.T @ scaled + self._penalty * np.eye(scaled.shape[1])).T
        leverage = np.minimum(weights * np.einsum("nd,nd->n", whitened, whitened), 0.999)[:, None]
        return (whitened @ (whitened.T @ (targets * weights[:, None])) - leverage * targets) / (1 - leverage)


def _invert_cholesky(matrix: np.ndarray) -> np.ndarray:
    """R such that R.T @ R is the inverse of the positive definite `matrix`."""
    factor = linalg.cholesky(matrix, lower=True, check_finite=False)
    return linalg.lapack.dtrtri(factor, lower=True)[0].astype(np.float32)


def _fit_ridge(vectors: np.ndarray, sample_class_weights: np.ndarray, penalty: float) -> tuple[np.ndarray, np.ndarray]:
    targets, sample_weights = build_ridge_targets(sample_class_weights)
    # The targets' weighted mean is zero, so centering the vectors fits the intercept.
    mean = sample_weights @ vectors / sample_weights.sum()
    roots = np.sqrt(sample_weights)[:, None]  # equivalent to sample_weight, whose validation is slow
    weights = ridge_regression((vectors - mean) * roots, targets * roots, penalty, solver="cholesky", check_input=False)
    return weights.T, -mean @ weights.T


def _fit_classifier(
    classifier: str, vectors: np.ndarray, sample_class_weights: np.ndarray, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    labels, sample_weights = sample_class_weights.argmax(axis=1), sample_class_weights.max(axis=1).astype(np.float64)
    sample_weights /= np.bincount(labels, sample_weights)[labels]
    model = {
        "softmax": MLPClassifier((), learning_rate_init=0.05, max_iter=100, random_state=seed % 2**32),
        "svm": LinearSVC(C=INVERSE_REGULARIZATION, random_state=seed % 2**32),
        "lr": LogisticRegression(alpha=1 / INVERSE_REGULARIZATION, max_iter=300),
    }[classifier].fit(vectors, labels, sample_weight=sample_weights / sample_weights.mean())
    if classifier == "softmax":
        weights, bias = model.coefs_[0], model.intercepts_[0]
    else:
        weights, bias = model.coef_.T, model.intercept_
    # For two classes, scikit-learn gives only the difference of the scores.
    return (weights * [-0.5, 0.5], bias * [-0.5, 0.5]) if weights.shape[1] == 1 else (weights, bias)

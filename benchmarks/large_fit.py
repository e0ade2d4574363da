"""Fits the default method on synthetic features, and prints its accuracy and that of `prototype`.

usage: large_fit CLASSES SHOTS POOL_SIZE      The features have 768 dimensions, unit noise and means of deviation 0.4.
"""

import sys
import time

import numpy as np

from selfjig_tf.arrays import normalize_rows
from selfjig_tf.config import UNKNOWN_RATE
from selfjig_tf.estimators.calibration import calibrate_head
from selfjig_tf.estimators.graph import GraphClassifier
from selfjig_tf.estimators.linear import fit_prototypes

(class_count, shots, pool_size), rng = map(int, sys.argv[1:]), np.random.default_rng(0)
means = 0.4 * rng.standard_normal((class_count, 768), np.float32)


def sample_features(count: int) -> tuple[np.ndarray, np.ndarray]:
    labels = np.arange(count) % class_count
    return rng.standard_normal((count, 768), np.float32) + means[labels], labels


(support, labels), (pool, _), (test, test_labels) = map(sample_features, (class_count * shots, pool_size, 5000))
start_time = time.perf_counter()
estimator = GraphClassifier().fit_split(support, labels, pool)
propagation = estimator.propagation_
calibrate_head(
    propagation.transform, estimator.head_, support, labels, pool, propagation, UNKNOWN_RATE, estimator.config
)
seconds = time.perf_counter() - start_time
prototype_accuracy = np.mean(fit_prototypes(normalize_rows(support), labels)(test).argmax(axis=1) == test_labels)
print(f"{seconds:.1f} s, accuracy {estimator.score(test, test_labels):.1%}, prototype {prototype_accuracy:.1%}")

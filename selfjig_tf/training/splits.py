"""The images of one base training run, split by role."""

import hashlib
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..arrays import group_indices_by_class
from ..concurrency import map_concurrently
from ..data.datasets import LabeledImages
from ..errors import ImageError, SelfJigError
from ..images.loading import load_pixels
from ..images.validation import DecodeSpec
from ..progress import track_progress

logger = logging.getLogger(__name__)

_VALIDATION_FRACTION = 0.05
_MAX_VALIDATION_PER_CLASS = 20


@dataclass(frozen=True)
class BaseSplits:
    """`train`, `validation` and `unlabeled` are indices in `paths`. The labels of `unlabeled` are discarded."""

    paths: list[str]
    classes: list[str]
    train: np.ndarray
    train_labels: np.ndarray
    validation: np.ndarray
    validation_labels: np.ndarray
    unlabeled: np.ndarray

    @classmethod
    def split_images(cls, images: LabeledImages, pool: Sequence[str], labeled_fraction: float, seed: int) -> BaseSplits:
        if not 0 < labeled_fraction <= 1:
            raise SelfJigError(f"labeled_fraction must be above 0 and at most 1. Received: {labeled_fraction}")
        rng, targets, class_splits = np.random.default_rng(seed), images.targets, []
        for indices in map(rng.permutation, group_indices_by_class(targets)):
            validation_count = min(int(len(indices) * _VALIDATION_FRACTION), _MAX_VALIDATION_PER_CLASS)
            validation_count *= images.held_out is None
            train_count = max(1, round((len(indices) - validation_count) * labeled_fraction))
            class_splits.append(np.split(indices, [validation_count, validation_count + train_count]))
        validation, train, unlabeled = map(np.concatenate, zip(*class_splits, strict=True))
        paths, unlabeled = [*images.paths, *pool], np.concatenate([unlabeled, len(targets) + np.arange(len(pool))])
        validation_labels = targets[validation]
        if held_out := images.held_out:
            validation, validation_labels = (
                len(paths) + np.arange(len(held_out.paths)),
                np.searchsorted(images.classes, held_out.labels),
            )
            paths += held_out.paths
        return cls(paths, images.classes, train, targets[train], validation, validation_labels, unlabeled)

    def compute_fingerprint(self) -> str:
        """Changes with any file's name, length, label or role, but not when the whole directory moves."""
        digest = hashlib.sha256(repr(self.classes).encode())
        for path in self.paths:
            digest.update(f"{os.path.basename(path)!a} {os.path.getsize(path)}".encode())
        for array in (self.train, self.train_labels, self.validation):
            digest.update(array.tobytes())
        return digest.hexdigest()[:16]


def filter_readable(paths: Sequence[str], spec: DecodeSpec) -> list[str]:
    """`paths` without the unreadable images, each of which is named in a warning."""

    def is_readable(path: str) -> bool:
        try:
            load_pixels(path, spec)
        except ImageError as error:
            logger.warning("Skipped %s: %s.", path, error)
            return False
        return True

    results = track_progress(map_concurrently(is_readable, paths), "Checking the pool", len(paths))
    return [path for path, result in zip(paths, results, strict=True) if result]

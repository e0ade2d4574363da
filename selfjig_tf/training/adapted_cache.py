"""Adapted extractors in the cache directory, found by the content of the images that trained them."""

import hashlib
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock

from ..backbones.base import RECORD_FILE, Backbone
from ..backbones.registry import load_backbone
from ..storage import ADAPTED_DIRECTORY, evict_cached_directories, get_cache_directory, sync_directory

_VERSION = 1  # increment when training would give different weights
_KEYS_FILE = "image-keys.bin"
_MAX_ENTRIES = 8
_MIN_OVERLAP = 0.8


@dataclass(frozen=True)
class AdaptedCache:
    """The entries whose frozen backbone and settings have this `description`."""

    description: str

    def find_backbone(self, keys: np.ndarray, labeled_keys: np.ndarray, excluded_keys: np.ndarray) -> Backbone | None:
        """The last used entry for nearly the images with `keys`, and for none of those with `excluded_keys`.

        An image that has been labeled since does not count as missing.
        """
        entries = (get_cache_directory() / ADAPTED_DIRECTORY).glob(f"{self._prefix}-*")
        for directory in sorted(entries, key=os.path.getmtime, reverse=True):
            if (directory / RECORD_FILE).exists():
                stored_keys = np.fromfile(directory / _KEYS_FILE, "<u8")
                overlap = np.isin(keys, stored_keys).sum() / max(
                    len(keys), len(np.setdiff1d(stored_keys, labeled_keys))
                )
                if overlap >= _MIN_OVERLAP and not np.isin(excluded_keys, stored_keys).any():
                    evict_cached_directories(directory, _MAX_ENTRIES)
                    return load_backbone(directory)
        return None

    def create_backbone(self, keys: np.ndarray, train: Callable[[Path], Backbone]) -> Backbone:
        """Stores the result of `train(checkpoint_directory)`. A concurrent call for the same images waits for it."""
        name = f"{self._prefix}-{hashlib.sha256(np.sort(keys).tobytes()).hexdigest()[:16]}"
        directory = get_cache_directory() / ADAPTED_DIRECTORY / name
        directory.mkdir(parents=True, exist_ok=True)
        evict_cached_directories(directory, _MAX_ENTRIES)
        with FileLock(directory / ".lock"):
            if not (directory / RECORD_FILE).exists():
                keys.astype("<u8").tofile(directory / _KEYS_FILE)
                train(directory / "training").save(directory)
                sync_directory(directory)
                shutil.rmtree(directory / "training", ignore_errors=True)
        return load_backbone(directory)

    @property
    def _prefix(self) -> str:
        return hashlib.sha256(f"{_VERSION} {self.description}".encode()).hexdigest()[:16]

"""Finding duplicates: contradictory labels, and test images that fitting has seen."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from sklearn.neighbors import NearestNeighbors

from ..arrays import FeatureDims, normalize_rows
from ..backbones.base import Backbone
from ..errors import SelfJigError
from ..estimators.config import DEFAULT_CONFIG
from ..estimators.neighbors import find_neighbors
from ..estimators.transform import FeatureTransform, compute_center
from ..images.loading import load_pixels, stream_pixels
from .extractor import EmbeddedImages

# The same pixels in another lossless file give the same features, up to rounding.
_COPY_SIMILARITY = 0.9999
_MAX_DUPLICATE_THRESHOLD = 0.97
_MIN_LAYOUT_CORRELATION = 0.8
_THUMBNAIL_SIZE = 16
_MAX_REENCODING_RATIO, _MAX_REENCODING_ERROR = 0.3, 5.0  # the second is a root mean square, in 8-bit levels


def find_original_indices(images: EmbeddedImages, labels: Sequence[object], feature_dims: FeatureDims) -> np.ndarray:
    """The indices of the images that are no copy of an earlier one. A copy with another label is an error."""
    vectors = FeatureTransform(feature_dims)(images.features).astype(np.float64)
    # Copies are adjacent in any projection, so one sort finds them.
    order = np.argsort(vectors @ np.random.default_rng(0).normal(size=vectors.shape[1]), kind="stable")
    is_copy = np.sum(np.diff(vectors[order], axis=0) ** 2, axis=1) < 1e-9
    first_by_digest: dict[bytes, int] = {}
    pairs = [(first_by_digest.setdefault(digest, index), index) for index, digest in enumerate(images.digests)]
    pairs += [(min(pair), max(pair)) for pair in zip(order[:-1][is_copy], order[1:][is_copy], strict=True)]
    for original, copy in pairs:
        if labels[original] != labels[copy]:
            raise SelfJigError(
                f"The same image has two labels: {images.get_name(original)} is '{labels[original]}' and "
                f"{images.get_name(copy)} is '{labels[copy]}'. Remove one of them."
            )
    return np.setdiff1d(np.arange(len(labels)), [copy for original, copy in pairs if original != copy])


def detect_leakage(
    test: EmbeddedImages, support: EmbeddedImages, labels: np.ndarray, pool: EmbeddedImages, backbone: Backbone
) -> np.ndarray:
    """bool [len(test)]: a copy of a labeled or pool image, or a near-duplicate or re-encoding of a labeled one."""
    sources, spec = [*support.sources, *pool.sources], replace(backbone.decode_spec, size=_THUMBNAIL_SIZE)
    features = np.concatenate([images.features for images in (support, pool, test)])
    vectors = FeatureTransform(backbone.feature_dims)(features)
    vectors = normalize_rows(vectors - compute_center(vectors[: len(support)], labels, vectors[len(support) :]))
    (nearest_labeled, labeled_similarity), (nearest, similarity) = (
        map(np.ravel, find_neighbors(vectors[len(sources) :], vectors[:count], 1))
        for count in (len(support), len(sources))
    )
    # In tight classes ordinary members are similar too, so the threshold rises with the median.
    threshold = 1 - (1 - np.median(labeled_similarity)) / 4
    is_near = labeled_similarity >= np.clip(threshold, DEFAULT_CONFIG.duplicate_similarity, _MAX_DUPLICATE_THRESHOLD)
    thumbnails = np.array(
        [pixels.ravel() for pixels in stream_pixels([*support.sources, *test.sources], spec)], np.float32
    )
    reencoded_from = _find_reencoded(thumbnails, len(support))
    originals = np.select(
        [reencoded_from >= 0, is_near, similarity >= _COPY_SIMILARITY], [reencoded_from, nearest_labeled, nearest], -1
    )
    is_leaked = np.isin(test.keys, np.concatenate([support.keys, pool.keys]))
    for index in np.flatnonzero(~is_leaked & (originals >= 0)):
        # The correlation is low for two samples of one texture.
        pair = thumbnails[len(support) + index], load_pixels(sources[originals[index]], spec)
        gray = np.reshape([np.ravel(pixels) for pixels in pair], (2, -1, 3)).mean(axis=2)
        first, second = normalize_rows(gray - gray.mean(axis=1, keepdims=True))
        is_leaked[index] = first @ second >= _MIN_LAYOUT_CORRELATION
    return is_leaked


def _find_reencoded(thumbnails: np.ndarray, support_count: int) -> np.ndarray:
    """For each test thumbnail, the index of the labeled one that it re-encodes, or -1.

    Compression artifacts move features far, but pixels much less than the distance to any other image.
    """
    test, support = thumbnails[support_count:], thumbnails[:support_count]
    distances, indices = NearestNeighbors(n_neighbors=1).fit(support).kneighbors(test)
    originals = np.full(len(test), -1)
    candidates = np.flatnonzero(distances[:, 0] < _MAX_REENCODING_ERROR * test.shape[1] ** 0.5)
    if len(candidates):
        # The image itself, its original and two further re-encodings may come first.
        neighbors = NearestNeighbors(n_neighbors=min(5, len(thumbnails))).fit(thumbnails)
        is_close = distances[candidates, 0] < _MAX_REENCODING_RATIO * neighbors.kneighbors(test[candidates])[0][:, -1]
        originals[candidates[is_close]] = indices[candidates[is_close], 0]
    return originals

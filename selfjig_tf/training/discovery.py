"""Selecting the extractor when none is named: the run in saved_models/base, if its images are of the same domain."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..arrays import subsample_indices
from ..backbones.registry import load_backbone
from ..config import BASE_DIRECTORY, DEFAULT_EXTRACTOR
from ..data import sample
from ..data.datasets import Location
from ..estimators.transform import FeatureTransform
from ..features.base_images import BASE_IMAGES_FILE, BaseImages, encode_jpeg
from ..features.extractor import Extractor
from ..images.loading import load_pixels
from . import run_directory
from .splits import filter_readable

logger = logging.getLogger(__name__)

_COMPARISON_SIZE = 112
_COMPARISON_IMAGES = 48
_MIN_DOMAIN_SIMILARITY = 0.94


def select_sample_defaults(
    extractor: Location | None, size: int | None
) -> tuple[str, int | None, Sequence[str] | None]:
    """The extractor, size and classes for the built-in sample. An extractor trained on it gets the novel classes."""
    base = Path(BASE_DIRECTORY)
    is_base_usable = run_directory.is_finished(base) and _is_trained_on_sample(base)
    name = str(extractor or (BASE_DIRECTORY if is_base_usable else sample.EXTRACTOR))
    size = size or (sample.SIZE if name == sample.EXTRACTOR else None)
    return name, size, sample.NOVEL_CLASSES if _is_trained_on_sample(Path(name)) else None


def select_extractor(paths: Sequence[str], cache: bool) -> str:
    """The extractor for the images at `paths`."""
    base = Path(BASE_DIRECTORY)
    if not run_directory.is_finished(base) or _is_trained_on_sample(base):
        return DEFAULT_EXTRACTOR
    if not (base / BASE_IMAGES_FILE).exists():
        reason = f"it has no {BASE_IMAGES_FILE} to compare these images with"
    elif measure_domain_similarity(base, paths, cache) < _MIN_DOMAIN_SIMILARITY:
        reason = "it was trained on images unlike these"
    else:
        return BASE_DIRECTORY
    logger.info("%s is not used, because %s. `--extractor %s` selects it.", base, reason, base)
    return DEFAULT_EXTRACTOR


def measure_domain_similarity(base: Path, paths: Sequence[str], cache: bool) -> float:
    """The cosine between the mean features of the run's base images and of `paths`.

    The default extractor computes them, because a base network can be too weak to tell domains apart.
    """
    base_images, spec = BaseImages.load(base).images, load_backbone(base).decode_spec
    readable = filter_readable([paths[index] for index in subsample_indices(len(paths), _COMPARISON_IMAGES)], spec)
    if not readable:
        return 0.0
    samples = (
        [base_images[index] for index in subsample_indices(len(base_images), _COMPARISON_IMAGES)],
        [encode_jpeg(load_pixels(path, spec)) for path in readable],  # at the base images' resolution and quality
    )
    extractor = Extractor(load_backbone(DEFAULT_EXTRACTOR, _COMPARISON_SIZE), cache)
    transform = FeatureTransform(extractor.backbone.feature_dims)
    first, second = (transform(extractor.embed(images).features) for images in samples)
    # Without self-similarities, the estimate does not fall with the number of images.
    squared_norms = [
        (vectors @ vectors.T)[np.triu_indices(len(vectors), len(vectors) > 1)].mean() for vectors in (first, second)
    ]
    return float((first @ second.T).mean() / np.sqrt(np.prod(squared_norms)))


def _is_trained_on_sample(directory: Path) -> bool:
    run = directory.parent if directory.name == run_directory.PLAIN_DIRECTORY else directory
    return bool(run_directory.read_run(run).get("sample"))

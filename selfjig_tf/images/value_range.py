"""Estimating one value range for all the high-bit-depth images of a model."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from ..arrays import subsample_indices
from ..concurrency import map_concurrently
from ..errors import ImageError
from .convert import ImageSource, open_image, read_source
from .rasters import Raster, round_range
from .validation import JPEG_MAGIC, PNG_MAGIC, SampleFormat

logger = logging.getLogger(__name__)

_MAX_CHECKED_IMAGES, _MAX_MEASURED_IMAGES = 2000, 100
_IMAGE_QUANTILE = 0.02  # of the images' own extremes, so that a few corrupt frames have no effect


def fit_sample_format(sources: Sequence[ImageSource], sample_format: SampleFormat) -> SampleFormat:
    """`sample_format`, with a value range from `sources` if it has none and they include high-bit-depth images."""
    if sample_format.value_range:
        return sample_format

    def measure_range(source: ImageSource) -> tuple[float, float, bool] | None:
        with suppress(ImageError), open_image(read_source(source), lambda: sample_format) as (image, _):
            if isinstance(image, Raster) and image.is_high_depth and (extremes := image.measure_range()):
                return *extremes, image.values.dtype.kind == "f"
        return None

    candidates = list(
        filter(_can_be_high_depth, (sources[i] for i in subsample_indices(len(sources), _MAX_CHECKED_IMAGES)))
    )
    sample = [candidates[index] for index in subsample_indices(len(candidates), _MAX_MEASURED_IMAGES)]
    if not (ranges := list(filter(None, map_concurrently(measure_range, sample)))):
        return sample_format
    lows, highs, is_float = np.transpose(ranges)
    low, high = (
        np.quantile(lows, _IMAGE_QUANTILE, method="higher"),
        np.quantile(highs, 1 - _IMAGE_QUANTILE, method="lower"),
    )
    value_range = round_range(float(low), float(high), bool(is_float.any()), stretch=True)
    logger.info(
        "High-bit-depth images are scaled from %g (black) to %g (white). --value-range sets this.", *value_range
    )
    return SampleFormat(value_range, sample_format.bands)


def _can_be_high_depth(source: ImageSource) -> bool:
    """From the first bytes only. False for the 8-bit formats that are slow to decode."""
    if isinstance(source, np.ndarray):
        return source.dtype != np.uint8
    if not isinstance(source, bytes):
        if not os.path.isfile(source) or not os.access(source, os.R_OK):
            return False
        with open(source, "rb") as file:
            source = file.read(32)
    if source.startswith(PNG_MAGIC):
        return source[24:25] == b"\x10"
    return not source.startswith((JPEG_MAGIC, b"RIFF", b"GIF", b"BM")) and source[4:8] != b"ftyp"

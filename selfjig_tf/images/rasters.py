"""Images with more than 8 bits per sample or more than three bands: selecting bands and scaling values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..errors import ImageError
from .validation import MAX_SAMPLE_SIDE, OUTLIER_FRACTION, WHITE_LEVELS, SampleFormat

_NO_DATA_VALUES = (-999, -9999, -99999, -32767, -32768, -(2**31), 2**31 - 1, 2**32 - 1)
_MAX_MAGNITUDE = 1e30  # the extremes of float types mark missing data
_LEVEL_TOLERANCE = 1.05
_MIN_RANGE_USE = 1 / 16


@dataclass(frozen=True)
class Raster:
    """`values` is [H, W, 1 or 3], and `alpha` [H, W] has the same type."""

    values: np.ndarray
    alpha: np.ndarray | None = None
    no_data: float | None = None
    is_inverted: bool = False
    is_premultiplied: bool = False

    @classmethod
    def select_bands(
        cls, values: np.ndarray, bands: Sequence[int] | None, has_alpha: bool, no_data: float | None = None
    ) -> Raster:
        """From `values` [H, W, B]. `bands` count from 1, and apply to images with more than three."""
        count = values.shape[2]
        if bands and count > 3:
            if max(bands) > count:
                raise ImageError(f"--bands selects band {max(bands)}, and the image has {count} bands")
            return cls(values[..., [band - 1 for band in bands]], None, no_data)
        if count > 4:
            raise ImageError(
                f"the image has {count} bands; fit with --bands to select one or three, such as --bands 4,3,2"
            )
        alpha = values[..., -1] if has_alpha and count in (2, 4) else None
        return cls(values[..., : 3 if count > 2 else 1], alpha, no_data)

    @property
    def is_high_depth(self) -> bool:
        return self.values.dtype != np.uint8

    def find_valid(self, values: np.ndarray) -> np.ndarray:
        """False for no-data values."""
        values = values.astype(np.float32) if values.dtype == np.float16 else values
        is_valid = (np.abs(values) < np.float64(_MAX_MAGNITUDE)) & ~np.isin(values, _NO_DATA_VALUES)
        is_valid &= (values != 32767) | (values.dtype != np.int16)
        return is_valid if self.no_data is None else is_valid & (values != self.no_data)

    @cached_property
    def _opaque_value(self) -> float:
        assert self.alpha is not None
        return round_range(0, float(self.alpha.max()), self.alpha.dtype.kind == "f", stretch=False)[1]

    @cached_property
    def sample(self) -> np.ndarray:
        """The valid values on a grid, float64 [N], without the largest 16-bit value."""
        values = subsample_pixels(self.values).ravel()
        return values[self.find_valid(values) & (values != np.float64(WHITE_LEVELS[-1]))].astype(np.float64)

    def _has_saturated_border(self, white: float) -> bool:
        """Whether the largest 16-bit value marks missing data. Elsewhere it is a saturated pixel."""
        corners = self.values[[0, -1]][:, [0, -1]]
        return bool(
            white < WHITE_LEVELS[-1] / 2 and (corners == np.float64(WHITE_LEVELS[-1])).any() and np.ptp(self.sample) > 0
        )

    def measure_range(self) -> tuple[float, float] | None:
        """The lowest and highest value without outliers, or None if there is no valid value."""
        quantiles = [OUTLIER_FRACTION, 1 - OUTLIER_FRACTION]
        return tuple(np.quantile(self.sample, quantiles, method="nearest").tolist()) if len(self.sample) else None

    def select_range(self, sample_format: SampleFormat) -> tuple[float, float]:
        """The values that become black and white."""
        is_float = self.values.dtype.kind == "f"
        if not self.is_high_depth:
            return 0, 255
        if sample_format.value_range:
            return sample_format.value_range
        if sample_format.ignores_outliers:
            low, high = self.measure_range() or (0, WHITE_LEVELS[-1])
            return round_range(low, high, is_float, stretch=False)
        is_finite = np.isfinite(self.values)
        low, high = (float(reduce(self.values, where=is_finite, initial=0)) for reduce in (np.min, np.max))
        return low, low + next((level for level in (1,) * is_float + WHITE_LEVELS if level >= high - low), high - low)

    def scale_rows(self, rows: slice, value_range: tuple[float, float], fill_no_data: bool) -> np.ndarray:
        """uint8 [h, W, 1 or 3, and alpha]. No-data pixels get the mean, which adds no edge to the image."""
        values, (low, high) = self.values[rows], value_range
        if self.is_high_depth:
            is_valid, fill_value = np.isfinite(values), 0.0
            if fill_no_data and len(self.sample):
                is_valid = self.find_valid(values) & (
                    (values != np.float64(WHITE_LEVELS[-1])) | (not self._has_saturated_border(high))
                )
                fill_value = self.sample.clip(low, high).mean()
            values = (
                (np.where(is_valid, values, np.float64(fill_value)).clip(low, high) - low) * (255 / (high - low)) + 0.5
            ).astype(np.uint8)
        values = 255 - values if self.is_inverted else values
        if self.alpha is None:
            return values
        alpha = (self.alpha[rows, :, None] * (255 / self._opaque_value) + 0.5).astype(np.uint8)
        return np.minimum(values, alpha) + (255 - alpha) if self.is_premultiplied else np.dstack([values, alpha])


def subsample_pixels(values: np.ndarray) -> np.ndarray:
    return values[:: len(values) // MAX_SAMPLE_SIDE + 1, :: values.shape[1] // MAX_SAMPLE_SIDE + 1]


def round_range(low: float, high: float, is_float: bool, stretch: bool) -> tuple[float, float]:
    """From 0 to a standard white level. With `stretch`, values that use little of that get their own range.

    Rounding keeps the range, and so the cached features, unchanged when a few images are added.
    """
    levels = (1,) * is_float + WHITE_LEVELS
    white = next((level for level in levels if high <= level * (_LEVEL_TOLERANCE if is_float else 1)), None)
    is_narrow = white and 0 < high - low < _MIN_RANGE_USE * white
    if white and low >= -(_LEVEL_TOLERANCE - 1) * white and not (stretch and is_narrow):
        return 0.0, float(white)
    step = 2.0 ** math.floor(math.log2((high - low or abs(high)) / 4))
    return math.floor(low / step) * step, (math.floor(high / step) + 1) * step

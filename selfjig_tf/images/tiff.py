"""Reading the first full-resolution page of a TIFF file."""

import io
import logging
import math
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from ..errors import ImageError
from .formats import describe_unsupported
from .memory import DECODE_BUDGET
from .rasters import Raster, subsample_pixels
from .validation import MAX_PIXELS, TOO_MANY_PIXELS, SampleFormat

_MAX_DECODED_BYTES = 2**31
_MIN_ALPHA_EXTREMES = 0.25

# It logs each malformed tag, and the library prints nothing.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def read_tiff(content: bytes, sample_format: SampleFormat, stack: ExitStack) -> tuple[Raster, int] | None:
    """The raster and its EXIF orientation, with its memory reserved until `stack` closes.

    None for the color models that Pillow converts: palette, bilevel, CMYK, YCbCr and Lab.
    """
    with tifffile.TiffFile(io.BytesIO(content)) as file:
        first = file.pages.first
        pages = [page for page in (first, *(first.pages or ())) if isinstance(page, tifffile.TiffPage)]
        if first.is_dng or any(page.photometric in (PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW) for page in pages):
            raise ImageError(describe_unsupported("camera RAW (DNG)" if first.is_dng else "camera RAW"))
        if first.is_reduced:  # a thumbnail
            pages += [page.aspage() for page in file.pages[1:3]]
        page = next((page for page in pages if not page.is_reduced), first)
        if page.imagelength * page.imagewidth > MAX_PIXELS:
            raise ImageError(TOO_MANY_PIXELS)
        if page.photometric not in (
            PHOTOMETRIC.MINISWHITE,
            PHOTOMETRIC.MINISBLACK,
            PHOTOMETRIC.RGB,
        ) or page.bitspersample in (1, 2, 4):
            return None
        # A model without a sample format was fitted on first pages, and with no inversion above 8 bits.
        is_current = sample_format.ignores_outliers
        series = file.series[0] if is_current and file.pages.is_multipage and _holds_bands(file.series[0]) else None
        source = page if series is None else series
        byte_count = math.prod(source.shape) * page.bitspersample // 8
        if byte_count > _MAX_DECODED_BYTES:
            raise ImageError(f"the decoded image is larger than {_MAX_DECODED_BYTES // 2**30} GiB")
        stack.enter_context(DECODE_BUDGET.reserve(2 * byte_count))
        values = source.asarray(maxworkers=1)
        axes = source.axes.replace("QYX", "YXC") if series is not None else page.axes
        band_axis = next((axis for axis in "SC" if axis in axes), "")
        values = values[tuple(slice(None) if axis in "YX" + band_axis else 0 for axis in axes)]
        axes = "".join(axis for axis in axes if axis in "YX" + band_axis)
        values = np.atleast_3d(values.transpose([axes.index(axis) for axis in "YX" + band_axis]))
        is_premultiplied = EXTRASAMPLE.ASSOCALPHA in page.extrasamples
        has_alpha = is_premultiplied or (EXTRASAMPLE.UNASSALPHA in page.extrasamples and _resembles_alpha(values))
        raster = Raster.select_bands(values, sample_format.bands, has_alpha, _parse_no_data(page))
        is_inverted = page.photometric == PHOTOMETRIC.MINISWHITE and (is_current or not raster.is_high_depth)
        return replace(raster, is_inverted=is_inverted, is_premultiplied=is_premultiplied), int(
            page.tags.valueof("Orientation", 1)
        )


def _holds_bands(series: tifffile.TiffPageSeries) -> bool:
    """Whether pages are channels (ImageJ, OME), or rows of an [H, W, bands] array that was written with no options."""
    return "C" in series.axes or (series.axes == "QYX" and series.shape[2] < min(series.shape[:2]) / 2)


def _parse_no_data(page: tifffile.TiffPage) -> float | None:
    try:
        return float(page.tags.valueof("GDAL_NODATA", "").replace(",", "."))
    except ValueError:  # also a missing tag, and spellings of NaN and infinity, which are never valid anyway
        return None


def _resembles_alpha(values: np.ndarray) -> bool:
    """Many writers tag any last band as alpha. Real alpha is constant, or largely opaque or transparent."""
    sample = subsample_pixels(values)
    band = sample[sample[..., :-1].any(axis=2), -1]  # a no-data border is zero in every band
    if not band.any():
        return False
    opaque_value = 255 if band.dtype == np.uint8 else band.max()
    return bool(np.ptp(band) == 0 or np.isin(band, (0, opaque_value)).mean() >= _MIN_ALPHA_EXTREMES)

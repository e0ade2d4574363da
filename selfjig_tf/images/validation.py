"""The limits on images, shared by the graph and the converter, and the reasons for refusing one."""

import math
import re
from dataclasses import dataclass
from typing import Any

from ..errors import SelfJigError

JPEG_MAGIC = b"\xff\xd8\xff"
PNG_MAGIC = b"\x89PNG\r\n\x1a\n"

# A 200-megapixel phone camera writes 16,320 x 12,240 pixels in files of up to about 80 MB.
MAX_PIXELS = 250_000_000
MAX_BYTES = 256 * 2**20
TOO_MANY_PIXELS = f"the image has more than {MAX_PIXELS // 10**6} megapixels"
TOO_MANY_BYTES = f"the file is larger than {MAX_BYTES // 2**20} MiB"
# Deflate packs at most 1,032 bytes into one, and a byte holds at most 8 pixels. JPEG compresses less.
MAX_PIXELS_PER_BYTE = 1032 * 8

MIN_SIZE, MAX_SIZE = 16, 1024  # of a backbone's input, in pixels per side
# A larger image is converted in strips and box-filtered down to this side, which bounds the intermediate arrays.
MAX_INTERMEDIATE_SIDE = 4096

# Cameras store 8, 10, 12 or 14 bits in 16-bit files. White is the first of these that covers the values.
WHITE_LEVELS = (255, 1023, 4095, 16383, 65535)
OUTLIER_FRACTION = 0.002  # of an image's values, at each end, takes no part in its range
MAX_SAMPLE_SIDE = 256  # of the grid of pixels that a range is measured on


@dataclass(frozen=True)
class SampleFormat:
    """How an image of high bit depth, or with more than three bands, becomes 8-bit RGB.

    Attributes:
        value_range: the values of black and white. None selects them for each image from its own values.
        bands: one or three band numbers, from 1.
        ignores_outliers: False for a model that stores no sample format, which was fitted on each image's extremes.
    """

    value_range: tuple[float, float] | None = None
    bands: tuple[int, ...] | None = None
    ignores_outliers: bool = True

    @classmethod
    def parse(cls, value_range: Any = None, bands: Any = None, ignores_outliers: bool = True) -> SampleFormat:
        """From a caller's or a record's sequences."""
        value_range = None if value_range is None else tuple(map(float, value_range))
        bands = None if bands is None else tuple(map(int, bands))
        if value_range is not None and not (len(value_range) == 2 and 0 < value_range[1] - value_range[0] < math.inf):
            raise SelfJigError(f"value_range must be two numbers, LOW below HIGH. Received: {value_range}")
        if bands is not None and (len(bands) not in (1, 3) or min(bands) < 1):
            raise SelfJigError(f"bands must be one or three band numbers, counted from 1. Received: {bands}")
        return cls(value_range, bands, ignores_outliers)


PER_IMAGE_EXTREMES = SampleFormat(ignores_outliers=False)


@dataclass(frozen=True)
class DecodeSpec:
    """How a file becomes a backbone's input, uint8 [size, size, 3]. `interpolation` is a `tf.image.resize` method."""

    size: int
    interpolation: str = "bilinear"
    sample_format: SampleFormat = SampleFormat()

    def __post_init__(self) -> None:
        if not MIN_SIZE <= self.size <= MAX_SIZE:
            raise SelfJigError(f"size must be from {MIN_SIZE} to {MAX_SIZE} pixels. Received: {self.size}")


def parse_decode_error(message: str) -> str | None:
    """The reason in a TensorFlow error about an image, without the stack trace. None for any other error."""
    if assertion := re.search(r"assertion failed: \[(.*?)\]", message):
        return assertion[1]
    if "OOM when allocating" in message:
        return "not enough memory to decode the image"
    if match := re.search(r"(?:Invalid|Got) (JPEG|PNG)|(jpeg)::|(PNG) size|Decode(Jpeg|Png)", message):
        return f"damaged or truncated {match[match.lastindex or 0].upper()} file"
    return None

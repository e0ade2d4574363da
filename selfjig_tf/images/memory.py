"""The memory that decoding takes, estimated from headers and bounded for the whole process."""

import math

from ..concurrency import MemoryBudget
from .formats import PNG_BIT_DEPTH_OFFSET, read_shape
from .validation import JPEG_MAGIC, MAX_INTERMEDIATE_SIDE, MAX_PIXELS, MAX_PIXELS_PER_BYTE, PNG_MAGIC

DECODE_BUDGET = MemoryBudget(1280 * 2**20)
_FILE_COPIES = 3  # between the caller and the decoder


def estimate_decode_bytes(data: bytes) -> int:
    """The peak memory of `decode_image` on this file."""
    shape, pixel_count, bytes_per_pixel = read_shape(data), 0, 0
    if data.startswith(PNG_MAGIC) and shape:
        # The RGBA image is held whole, and the conversion to 8-bit RGB copies it unless it runs in strips.
        pixel_count, copy_count = math.prod(shape), 1 if max(shape) > MAX_INTERMEDIATE_SIDE else 6
        bytes_per_pixel = copy_count * (8 if data[PNG_BIT_DEPTH_OFFSET] == 16 else 4)
    elif data.startswith(JPEG_MAGIC):
        bytes_per_pixel = 8  # a progressive file holds 16-bit coefficients for up to four components
        pixel_count = math.prod(shape) if shape else min(len(data) * MAX_PIXELS_PER_BYTE, MAX_PIXELS)
    is_refused = pixel_count > min(len(data) * MAX_PIXELS_PER_BYTE, MAX_PIXELS)
    return _FILE_COPIES * len(data) + (0 if is_refused else pixel_count * bytes_per_pixel)

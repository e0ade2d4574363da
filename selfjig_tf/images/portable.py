"""A backbone's input without TensorFlow. It differs from the graph's decoder by rounding."""

import numpy as np
from PIL import Image

from .convert import ImageSource, convert_to_pixels, read_source
from .validation import DecodeSpec

_FILTERS = {"lanczos3": "LANCZOS", "area": "BOX"}


def load_pixels_with_pillow(source: ImageSource, spec: DecodeSpec) -> np.ndarray:
    """uint8 [size, size, 3]. Raises ImageError."""
    pixels = convert_to_pixels(read_source(source), lambda: spec.sample_format, min_jpeg_side=spec.size * 3 // 2)
    resampling = Image.Resampling[_FILTERS.get(spec.interpolation, spec.interpolation.upper())]
    return np.asarray(Image.fromarray(pixels).resize((spec.size, spec.size), resampling))

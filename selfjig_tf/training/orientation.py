"""Whether a pool's images have an upright, from whether rotated copies can be told from the others.

Without one, training must rotate its views, or it learns to separate images by their angle. With one it must not.
"""

import enum

import numpy as np
from PIL import Image, ImageFilter

from ..arrays import center_rows
from ..concurrency import map_concurrently
from ..estimators.transform import FeatureTransform
from ..features.extractor import EmbeddedImages, Extractor
from ..images.convert import ImageSource, convert_to_pixels, read_source
from ..images.validation import DecodeSpec

_SAMPLE_COUNT = 64
# All three sets are rotated by this angle too, so that they are equally blurred by interpolation.
_BASE_DEGREES = 7
_MAX_SEPARABILITY = 0.83
_NEIGHBOR_COUNT = 3
_BLUR_SOURCE_PIXELS = 0.7


class Orientation(enum.Enum):
    UPRIGHT = enum.auto()
    ARBITRARY = enum.auto()
    DISCRETE = enum.auto()  # a few orientations, which may be the classes or may be irrelevant


def detect_orientation(extractor: Extractor, pool: EmbeddedImages) -> Orientation:
    quarter_turn, eighth_turn = measure_separability(extractor, pool)
    if quarter_turn > _MAX_SEPARABILITY:
        return Orientation.UPRIGHT
    return Orientation.DISCRETE if eighth_turn > _MAX_SEPARABILITY else Orientation.ARBITRARY


def measure_separability(extractor: Extractor, pool: EmbeddedImages) -> list[float]:
    """For 90 and 45 degrees: how often a neighbor is of the same rotation. It is 0.5 where rotation changes nothing."""
    sample = pool.select(np.argsort(pool.keys)[:_SAMPLE_COUNT])
    images = list(
        map_concurrently(lambda source: _load_blurred(source, extractor.backbone.decode_spec), sample.sources)
    )
    transform = FeatureTransform(extractor.backbone.feature_dims)
    original, *rotated_sets = (
        transform(extractor.embed([_rotate_center(image, _BASE_DEGREES + degrees) for image in images]).features)
        for degrees in (0, 90, 45)
    )
    is_rotated, image_indices = np.divmod(np.arange(2 * len(images)), len(images))
    fractions = []
    for rotated in rotated_sets:
        vectors = center_rows(np.concatenate([original, rotated]))
        similarities = np.where(image_indices[:, None] == image_indices, -np.inf, vectors @ vectors.T)
        neighbors = np.argsort(-similarities, axis=1)[:, :_NEIGHBOR_COUNT]
        fractions.append(float(np.mean(is_rotated[neighbors] == is_rotated[:, None])))
    return fractions


def _load_blurred(source: ImageSource, spec: DecodeSpec) -> Image.Image:
    """The blur removes the pixel grid of an enlarged image, which would reveal its angle."""
    pixels = convert_to_pixels(read_source(source), lambda: spec.sample_format, spec.size, spec.size)
    image = Image.fromarray(pixels).resize((spec.size, spec.size), Image.Resampling.LANCZOS)
    return image.filter(ImageFilter.GaussianBlur(_BLUR_SOURCE_PIXELS * max(1, spec.size / min(pixels.shape[:2]))))


def _rotate_center(image: Image.Image, degrees: float) -> np.ndarray:
    """The central square that is inside the image at any angle."""
    margin = int(image.width * (1 - 0.5**0.5) / 2) + 1
    box = (margin, margin, image.width - margin, image.height - margin)
    return np.asarray(image.rotate(degrees, Image.Resampling.BICUBIC).crop(box))

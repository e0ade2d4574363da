"""The built-in sample: scikit-learn's 1,797 handwritten digits, as PNG files in the cache."""

from pathlib import Path

import numpy as np
from PIL import Image

from ..storage import get_cached_directory

EXTRACTOR = "resnet18"
SIZE = 64
BASE_CLASSES = tuple("01234")
NOVEL_CLASSES = tuple("56789")


def get_sample_directory() -> Path:
    """One subdirectory per digit."""
    return get_cached_directory("digits", _write_digits)


def _write_digits(directory: Path) -> None:
    from sklearn.datasets import load_digits

    digits = load_digits()
    for index, (image, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
        (directory / str(digit)).mkdir(exist_ok=True)
        Image.fromarray(np.round(image * 255 / 16).astype(np.uint8)).save(directory / str(digit) / f"{index:04}.png")

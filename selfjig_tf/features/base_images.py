"""A sample of the base images with their features, stored in the directory of a base training run."""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy
from PIL import Image

from ..arrays import group_indices_by_class
from ..data.datasets import LabeledImages, Location
from ..errors import SelfJigError
from ..images.loading import stream_pixels
from .extractor import Extractor

FORMAT = 1
BASE_IMAGES_FILE = "base-images.safetensors"
_MAX_IMAGES = 4000


@dataclass(frozen=True)
class BaseImages:
    """JPEG files at the extractor's size, and their features [N, D]."""

    images: list[bytes]
    features: np.ndarray

    @classmethod
    def sample(cls, data: LabeledImages, extractor: Extractor, rng: np.random.Generator) -> BaseImages:
        per_class = max(1, _MAX_IMAGES // len(data.classes))
        indices = np.concatenate([rng.permutation(group)[:per_class] for group in group_indices_by_class(data.targets)])
        images = list(map(encode_jpeg, stream_pixels(data.select(indices).paths, extractor.backbone.decode_spec)))
        return cls(images, extractor.embed(images, "Indexing base images").raise_if_skipped().features)

    def reembed(self, extractor: Extractor) -> BaseImages:
        """The stored features are valid only for the extractor as it was saved."""
        return BaseImages(self.images, extractor.embed(self.images, "Base images").features)

    def save(self, directory: Path) -> None:
        arrays = {
            "bytes": np.frombuffer(b"".join(self.images), np.uint8),
            "ends": np.cumsum([len(image) for image in self.images]),
            "features": self.features,
        }
        (directory / BASE_IMAGES_FILE).write_bytes(safetensors.numpy.save(arrays, {"format": str(FORMAT)}))

    @classmethod
    def load(cls, directory: Location) -> BaseImages:
        if not (path := Path(directory, BASE_IMAGES_FILE)).exists():
            raise SelfJigError("selfjig-base needs base images, so the extractor must be the --out of train-base.")
        arrays = safetensors.numpy.load_file(path)
        return cls([image.tobytes() for image in np.split(arrays["bytes"], arrays["ends"][:-1])], arrays["features"])


def encode_jpeg(pixels: np.ndarray, quality: int = 92) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=quality, optimize=True)
    return buffer.getvalue()

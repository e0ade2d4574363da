"""Predictions, and the interface that the estimator, a loaded model and the client share."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from ..data.directories import find_images
from ..errors import SelfJigError, UnreadableImageError
from ..images.convert import ImageSource, get_source_name, to_source

# One path (a file or a directory), or many images as paths, bytes, PIL images, or integer arrays or tensors.
Images = Any


@dataclass(frozen=True)
class Prediction:
    """One image. If it could not be read, `error` gives the reason and the rest is empty."""

    classes: Sequence[Any] = ()
    probabilities: np.ndarray | None = None
    unknown: bool | None = None
    error: str | None = None
    unknown_score: float | None = None

    @classmethod
    def create_failed(cls, error: str) -> Prediction:
        return cls(error=error)

    @property
    def label(self) -> Any:
        return None if self.probabilities is None else self.classes[int(self.probabilities.argmax())]

    @property
    def confidence(self) -> float | None:
        return None if self.probabilities is None else float(self.probabilities.max())


class Predictor:
    """Subclasses implement `stream`."""

    def stream(self, sources: Iterable[ImageSource]) -> Iterator[Prediction]:
        """One prediction for each source, in order and lazily. An unreadable image gets one with `error`."""
        raise NotImplementedError

    def predict(self, X: Images) -> np.ndarray:
        """[N]: each image's class."""
        return np.array([prediction.label for prediction in self.stream_or_raise(X)])

    def predict_proba(self, X: Images) -> np.ndarray:
        """[N, C], in the order of `classes_`."""
        return np.array([prediction.probabilities for prediction in self.stream_or_raise(X)])

    def predict_unknown(self, X: Images) -> np.ndarray:
        """bool [N]: true for an image that seems to belong to none of the classes."""
        return np.array([prediction.unknown for prediction in self.stream_or_raise(X)], bool)

    def predict_unknown_score(self, X: Images) -> np.ndarray:
        """[N]: the score behind `predict_unknown`. Higher is less familiar."""
        scores = [prediction.unknown_score for prediction in self.stream_or_raise(X)]
        if None in scores:
            raise SelfJigError("This model has no unknown_score output. Export it again with `selfjig fewshot`.")
        return np.array(scores, np.float32)

    def stream_or_raise(self, images: Images) -> Iterator[Prediction]:
        sources = list_sources(images)
        for index, prediction in enumerate(self.stream(sources)):
            if prediction.error is not None:
                raise UnreadableImageError(f"Cannot read {get_source_name(sources[index], index)}: {prediction.error}.")
            yield prediction


def list_sources(images: Images) -> list[ImageSource]:
    """`images` as a list, with each directory replaced by the images in it."""
    if isinstance(images, str | bytes | os.PathLike | Image.Image):
        images = [images]
    elif hasattr(images, "__array__"):  # also tensors and data frames
        images = np.asarray(images)
        if images.dtype.kind in "UO":
            images = images.ravel()
        elif images.ndim < 3 or (images.ndim == 3 and images.shape[2] in (1, 3, 4)):
            raise SelfJigError(f"Pass a batch, [N, H, W, 3]; for one image, [image]. Received shape: {images.shape}")
    sources: list[ImageSource] = []
    for image in images if isinstance(images, Iterable) else [images]:
        sources += find_images([image]) if isinstance(image, str | os.PathLike) else [to_source(image)]
    return sources


def parse_outputs(outputs: Mapping[str, np.ndarray], classes: Sequence[Any]) -> list[Prediction]:
    """From the outputs of a classifying signature. Models of format 1 have no `unknown_score`."""
    flags = outputs["unknown"].tolist()
    scores = outputs["unknown_score"].tolist() if "unknown_score" in outputs else [None] * len(flags)
    return [
        Prediction(classes, probabilities, flag, unknown_score=score)
        for probabilities, flag, score in zip(outputs["probabilities"], flags, scores, strict=True)
    ]

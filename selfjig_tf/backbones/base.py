"""A backbone as plain data: a layout and named arrays.

Keras builds and trains networks, and keras-hub reads published ones. Both are converted to this form, whose forward
pass is a few fused TensorFlow ops per layer. That pass serves fitting, fine-tuning and the export.
"""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import safetensors.numpy
import tensorflow as tf

from ..arrays import FeatureDims, flatten_dims
from ..errors import SelfJigError
from ..images.convert import ImageSource
from ..images.validation import DecodeSpec, SampleFormat
from ..images.value_range import fit_sample_format
from ..storage import write_record

FORMAT = 3  # 2 has no `preprocessing` or `sample_format`, and 1 also has no RMS pooling
RECORD_FILE = "extractor.json"
WEIGHTS_FILE = "weights.safetensors"
PUBLISHED_SIZE = 224
Weights = Mapping[str, Any]


@dataclass(frozen=True)
class Preprocessing:
    """`mean` and `std` are per channel, for pixels from 0 to 1. The defaults are ImageNet's."""

    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    interpolation: str = "bilinear"

    def standardize(self, pixels: tf.Tensor) -> tf.Tensor:
        """Pixels [N, H, W, 3], from 0 to 255, to float32 of the same shape."""
        # Broadcasting along whole rows is several times faster than along three channels.
        height, width = pixels.shape[1:3]
        mean, std = (np.tile(255 * np.array(values, np.float32), width) for values in (self.mean, self.std))
        rows = tf.reshape(tf.cast(pixels, tf.float32), [-1, width * 3])
        return tf.reshape((rows - mean) * (1 / std), [-1, height, width, 3])


IMAGENET = Preprocessing()


@dataclass(frozen=True)
class Preset:
    """Published weights on huggingface.co, at a fixed commit."""

    repository: str
    revision: str
    preprocessing: Preprocessing
    download_megabytes: int


@dataclass(frozen=True)
class Backbone(ABC):
    """`size` is the input's side in pixels. Each family defines its own `layout` keys and weight names.

    `text_directory` holds the published text tower that matches the last feature block. Only its path is saved.
    If `is_folded`, `weights` are the folded ones of an exported model, which serve only for inference.
    """

    family: ClassVar[str]
    presets: ClassVar[Mapping[str, Preset]]

    size: int
    layout: dict[str, Any]
    weights: dict[str, np.ndarray]
    preprocessing: Preprocessing = IMAGENET
    sample_format: SampleFormat = field(default_factory=SampleFormat)
    text_directory: Path | None = None
    is_folded: bool = False

    @classmethod
    def accepts_config(cls, config: dict[str, Any]) -> bool:
        """Whether a published config.json is of this family. Raises SelfJigError for an unsupported variant of it."""
        return False

    @classmethod
    def convert_published(cls, directory: Path) -> Self:
        """From the files of an accepted config. A family that keras-hub reads implements `convert_keras_model`."""
        import keras_hub

        return cls.convert_keras_model(keras_hub.models.Backbone.from_preset(str(directory.absolute())))

    @classmethod
    def convert_keras_model(cls, model: Any) -> Self:
        raise NotImplementedError

    @property
    @abstractmethod
    def feature_dims(self) -> FeatureDims:
        """The channel count of each feature map. A feature vector concatenates their means."""

    @property
    def feature_count(self) -> int:
        return sum(flatten_dims(self.feature_dims))

    def list_members(self) -> list[Backbone]:
        """The networks that make up this backbone."""
        return [self]

    def split_members(self) -> list[Backbone]:
        """For each member, a backbone that gives its part of the features from this one's pixels."""
        return [self]

    @abstractmethod
    def count_flops(self) -> float:
        """The approximate cost of one image."""

    @abstractmethod
    def list_trainable_weights(self, last_stages_only: bool) -> list[str]:
        """The sorted names of the weights that fine-tuning changes."""

    @abstractmethod
    def fold_weights(self, weights: Weights) -> dict[str, tf.Tensor]:
        """`weights` with every fixed scale and shift multiplied into the adjacent layer."""

    def compute_feature_maps(self, folded_weights: Weights, images: tf.Tensor, training: bool) -> list[tf.Tensor]:
        """Standardized `images` [N, size, size, 3] to one map [N, h, w, dim] for each of `feature_dims`."""
        raise NotImplementedError

    def compute_attribution_maps(self, folded_weights: Weights, pixels: tf.Tensor) -> list[tf.Tensor]:
        """The feature maps of `pixels`, with each 1 x 1 map distributed over the positions that it came from."""
        return self.compute_feature_maps(folded_weights, self.standardize(folded_weights, pixels), training=False)

    def compute_features(self, folded_weights: Weights, pixels: tf.Tensor, training: bool = False) -> tf.Tensor:
        """Pixels [N, size, size, 3], from 0 to 255, to float32 [N, D]."""
        maps = self.compute_feature_maps(folded_weights, self.standardize(folded_weights, pixels), training)
        return tf.concat([tf.reduce_mean(tf.cast(feature_map, tf.float32), [1, 2]) for feature_map in maps], axis=1)

    def standardize(self, folded_weights: Weights, pixels: tf.Tensor) -> tf.Tensor:
        """`pixels` as the network's input, in the dtype of the weights."""
        return tf.cast(self.preprocessing.standardize(pixels), next(iter(folded_weights.values())).dtype)

    def adapt_sample_format(self, sources: Sequence[ImageSource], value_range: Any = None, bands: Any = None) -> Self:
        """With the given value range and bands. The range defaults to that of `sources`, and then to the saved one."""
        bands = self.sample_format.bands if bands is None else bands
        fitted = fit_sample_format(sources, SampleFormat.parse(value_range, bands))
        return replace(
            self, sample_format=replace(fitted, value_range=fitted.value_range or self.sample_format.value_range)
        )

    @property
    def decode_spec(self) -> DecodeSpec:
        return DecodeSpec(self.size, self.preprocessing.interpolation, self.sample_format)

    @cached_property
    def folded_weights(self) -> dict[str, tf.Tensor]:
        with tf.init_scope(), tf.device("CPU:0"):  # a GPU would fold them in TensorFloat-32
            return dict(self.weights) if self.is_folded else self.fold_weights(self.weights)

    @cached_property
    def fingerprint(self) -> str:
        """Differs whenever the features could. Runs and studies store it, so its value is part of their formats."""
        description: list[Any] = [self.family, self.size, self.layout]
        description += [asdict(self.preprocessing)] * (self.preprocessing != IMAGENET)
        description += [asdict(self.sample_format)] * (self.sample_format != SampleFormat())
        digest = hashlib.sha256(json.dumps(description, sort_keys=True).encode())
        for name in sorted(self.weights):
            digest.update(np.ascontiguousarray(self.weights[name]).data)
        return digest.hexdigest()

    def save(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        arrays = {name: np.ascontiguousarray(array) for name, array in self.weights.items()}
        (directory / WEIGHTS_FILE).write_bytes(safetensors.numpy.save(arrays))
        text_record = {"text_directory": self.text_directory} if self.text_directory else {}
        write_record(directory / RECORD_FILE, FORMAT, self.to_record() | text_record)

    def to_record(self) -> dict[str, Any]:
        """What the forward pass and the decoder depend on, other than the weights."""
        record = {"family": self.family, "size": self.size, "layout": self.layout}
        return record | {"preprocessing": asdict(self.preprocessing), "sample_format": asdict(self.sample_format)}


def require_config_values(config: dict[str, Any], supported: dict[str, Any]) -> None:
    """Refuses a variant that the forward pass would compute differently. A missing key has the supported value."""
    for key, expected in supported.items():
        if config.get(key, expected) != expected:
            raise SelfJigError(f"The extractor's config.json must have {key} = {expected!r}. Received: {config[key]!r}")

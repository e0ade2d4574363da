"""`A+B`: several backbones on the same pixels, with their features concatenated."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import tensorflow as tf

from ..arrays import FeatureDims, flatten_dims
from ..errors import SelfJigError
from ..images.decode import compute_resampling_matrix
from ..images.validation import SampleFormat
from ..storage import write_record
from .base import FORMAT, RECORD_FILE, Backbone, Weights


@dataclass(frozen=True)
class JoinedBackbone(Backbone):
    """An image is decoded for the largest member, and resampled for smaller ones. A weight's name is `INDEX:NAME`."""

    family = "joined"

    members: tuple[Backbone, ...] = ()

    @classmethod
    def join(cls, members: Sequence[Backbone]) -> Self:
        members = [member for backbone in members for member in backbone.list_members()]
        largest = max(members, key=lambda member: member.size)
        sample_format = next(
            (member.sample_format for member in members if member.sample_format != SampleFormat()),
            largest.sample_format,
        )
        weights = _merge_weights([member.weights for member in members])
        return cls(
            largest.size, {}, weights, largest.preprocessing, sample_format, None, largest.is_folded, tuple(members)
        )

    def list_members(self) -> list[Backbone]:
        # An unchanged member keeps its cached fingerprint.
        return [
            member if member.sample_format == self.sample_format else replace(member, sample_format=self.sample_format)
            for member in self.members
        ]

    def split_members(self) -> list[Backbone]:
        return [
            member
            if member.decode_spec == self.decode_spec
            else replace(self, weights=_merge_weights([member.weights]), members=(member,))
            for member in self.list_members()
        ]

    @property
    def feature_dims(self) -> FeatureDims:
        return tuple(flatten_dims(member.feature_dims) for member in self.members)

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(
            repr([self.decode_spec, *(member.fingerprint for member in self.members)]).encode()
        ).hexdigest()

    def count_flops(self) -> float:
        return sum(member.count_flops() for member in self.members)

    def list_trainable_weights(self, last_stages_only: bool) -> list[str]:
        raise SelfJigError("Joined extractors cannot be trained together. Name one of them.")

    def fold_weights(self, weights: Weights) -> dict[str, tf.Tensor]:
        return _merge_weights(
            [member.fold_weights(select_member_weights(weights, index)) for index, member in enumerate(self.members)]
        )

    def compute_features(self, folded_weights: Weights, pixels: tf.Tensor, training: bool = False) -> tf.Tensor:
        return tf.concat(self._run_members(lambda member: member.compute_features, folded_weights, pixels), axis=1)

    def compute_attribution_maps(self, folded_weights: Weights, pixels: tf.Tensor) -> list[tf.Tensor]:
        maps = self._run_members(lambda member: member.compute_attribution_maps, folded_weights, pixels)
        return [feature_map for member_maps in maps for feature_map in member_maps]

    def save(self, directory: Path) -> None:
        for index, member in enumerate(self.list_members()):
            member.save(directory / str(index))
        write_record(directory / RECORD_FILE, FORMAT, {"family": self.family, "members": len(self.members)})

    def _run_members(self, get_method: Callable[[Backbone], Any], weights: Weights, pixels: tf.Tensor) -> list[Any]:
        return [
            get_method(member)(select_member_weights(weights, index), self._resample_pixels(pixels, member.size))
            for index, member in enumerate(self.members)
        ]

    def _resample_pixels(self, pixels: tf.Tensor, size: int) -> tf.Tensor:
        if size == self.size:
            return pixels
        with tf.init_scope():
            matrix = compute_resampling_matrix(self.size, size, "bilinear", antialias=True).numpy()
        planes = tf.transpose(tf.cast(pixels, tf.float32), [0, 3, 1, 2])
        for _ in range(2):  # each pass resamples the last axis, and swaps the last two
            resampled = tf.matmul(tf.reshape(planes, [-1, self.size]), matrix, transpose_b=True)
            planes = tf.linalg.matrix_transpose(tf.reshape(resampled, [-1, 3, planes.shape[2], size]))
        return tf.transpose(planes, [0, 2, 3, 1])


def _merge_weights(member_weights: Sequence[Weights]) -> dict[str, Any]:
    return {f"{index}:{name}": value for index, weights in enumerate(member_weights) for name, value in weights.items()}


def select_member_weights(weights: Weights, index: int) -> dict[str, Any]:
    return {name.partition(":")[2]: value for name, value in weights.items() if name.startswith(f"{index}:")}

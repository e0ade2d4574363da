"""Deciding whether to fine-tune an extractor on a pool, and doing so at most once."""

import logging
import os
import tempfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from ..arrays import subsample_indices
from ..backbones.base import PUBLISHED_SIZE, Backbone
from ..backbones.joined import JoinedBackbone
from ..backbones.registry import load_backbone
from ..config import DEFAULT_EXTRACTOR
from ..errors import SelfJigError
from ..features.extractor import EmbeddedImages, Extractor
from ..images.convert import ImageSource
from ..methods.task import FewShotTask
from ..storage import get_cache_directory, is_writable
from .adapted_cache import AdaptedCache
from .assessment import (
    MAX_TRAINING_IMAGES,
    Assessment,
    assess_features,
    assess_separation,
    assess_size,
    count_adaptation_passes,
    estimate_cpu_minutes,
    select_distinct_indices,
)
from .distribution import Distribution, use_default_device
from .orientation import Orientation, detect_orientation
from .recipes import ADAPTATION_SIZE, AdaptationRecipe

logger = logging.getLogger(__name__)

_MAX_ASSESSED_IMAGES = 300


@dataclass(frozen=True)
class Adaptation:
    """`backbone` is the fine-tuned one if `is_adapted`, and else the frozen one. `reason` follows a "because"."""

    backbone: Backbone
    is_adapted: bool
    reason: str
    image_count: int = 0

    def describe(self) -> str:
        if not self.is_adapted:
            return f"Not adapted, because {self.reason}."
        return f"Adapted to {self.image_count} images, because {self.reason}."


class Adapter:
    """Adapts the first member of `frozen` that has no text tower, or else its first member.

    `extractor` is that member before training. Unless `keeps_size`, one of 224 px is run at 112 px.
    """

    def __init__(
        self, frozen: Backbone, keeps_size: bool, cache: bool, seed: int, recipe: AdaptationRecipe | None = None
    ) -> None:
        self._recipe = recipe or AdaptationRecipe()
        self._frozen, self._members, self._seed = frozen, frozen.list_members(), seed
        self._index = int(np.argmin([member.text_directory is not None for member in self._members]))
        member = self._members[self._index]
        self.extractor = Extractor(member if keeps_size else _reduce_size(member), cache)

    def adapt_backbone(
        self,
        pool: EmbeddedImages,
        support: EmbeddedImages | None = None,
        labels: np.ndarray | None = None,
        excluded_keys: np.ndarray | None = None,
        steps: int | None = None,
        distribution: Distribution | None = None,
    ) -> Adaptation:
        """`extractor` has embedded the images. No image with one of `excluded_keys` takes part, or took part earlier.

        Only `pool` is trained on. `support` and its `labels` inform the decision, which `steps` overrides.
        """
        backbone, support = self.extractor.backbone, pool.select([]) if support is None else support
        excluded_keys = np.zeros(0, np.uint64) if excluded_keys is None else excluded_keys
        pool = pool.select(select_sample_indices(pool.sources))
        pool = pool.select([index for index in np.argsort(pool.keys) if pool.keys[index] not in excluded_keys])
        images = pool.select(select_distinct_indices(pool.features, backbone.feature_dims))
        if steps and len(images) < 2:
            raise SelfJigError(f"Adapting needs at least two distinct images. Received: {len(images)}")
        assessment = (
            Assessment(True, "a number of steps was requested") if steps else self.assess_pool(images, support, labels)
        )
        orientation = detect_orientation(self.extractor, images) if assessment.should_adapt else None
        if orientation is Orientation.DISCRETE and not steps:
            assessment = Assessment(
                False, "the images have a few distinct orientations, which may or may not be the classes"
            )
        if distribution:  # a worker that decided otherwise would leave the others waiting
            distribution.require_same_settings(
                [backbone.fingerprint, images.keys.tolist(), assessment.should_adapt, orientation, steps, self._seed]
            )
        if not assessment.should_adapt:
            return Adaptation(self._frozen, False, assessment.reason)
        recipe = replace(
            self._recipe, steps=steps or self._recipe.steps, random_orientation=orientation is Orientation.ARBITRARY
        )

        def train(checkpoint_directory: Path) -> Backbone:
            from .contrastive import train_contrastively  # Keras is imported only for training

            logger.info("Adapting to %d images at %d px, because %s.", len(images), backbone.size, assessment.reason)
            devices = distribution or use_default_device()
            return train_contrastively(backbone, images, recipe, devices, self._seed, checkpoint_directory)

        # Workers have separate caches, and all of them must take part in training.
        if self.extractor.uses_cache and is_writable(get_cache_directory()) and "TF_CONFIG" not in os.environ:
            cache = AdaptedCache(f"{backbone.fingerprint} {recipe} {self._seed}")
            adapted = cache.find_backbone(pool.keys, support.keys, excluded_keys) or cache.create_backbone(
                pool.keys, train
            )
        else:
            with tempfile.TemporaryDirectory() as directory:
                adapted = train(Path(directory))
        members = [*self._members[: self._index], adapted, *self._members[self._index + 1 :]]
        return Adaptation(
            JoinedBackbone.join(members) if members[1:] else adapted, True, assessment.reason, len(images)
        )

    def reembed_images(
        self, adaptation: Adaptation, *image_sets: EmbeddedImages
    ) -> tuple[Extractor, list[EmbeddedImages]]:
        """The extractor that `adaptation` decided on, and `image_sets` with its features."""
        if adaptation.backbone.fingerprint == self.extractor.backbone.fingerprint:
            return self.extractor, list(image_sets)
        extractor = Extractor(adaptation.backbone, self.extractor.uses_cache)
        return extractor, [
            replace(images, features=extractor.embed(images.sources, "Embedding").raise_if_skipped().features)
            for images in image_sets
        ]

    def assess_pool(self, pool: EmbeddedImages, support: EmbeddedImages, labels: np.ndarray | None) -> Assessment:
        """`pool` holds distinct images."""
        if refusal := assess_size(len(pool)):
            return refusal
        if labels is not None and (
            refusal := assess_separation(FewShotTask(support, labels, pool, self.extractor.backbone.feature_dims))
        ):
            return refusal
        samples = [images.select(subsample_indices(len(images), _MAX_ASSESSED_IMAGES)) for images in (pool, support)]
        if self._reference is not self.extractor:
            samples = [self._reference.embed(images.sources, "Assessing").raise_if_skipped() for images in samples]
        return assess_features(
            *(images.features[:, -self._reference.backbone.feature_dims[-1] :] for images in samples)
        )

    @cached_property
    def _reference(self) -> Extractor:
        """The default extractor assesses for every other, whose cosines have scales of their own."""
        try:
            backbone = load_backbone(DEFAULT_EXTRACTOR, ADAPTATION_SIZE)
        except SelfJigError as error:
            advice = f"Assessing a pool needs {DEFAULT_EXTRACTOR}; `selfjig adapt --steps N` trains without that."
            raise SelfJigError(f"{advice} {error}") from error
        backbone = replace(backbone, sample_format=self.extractor.backbone.sample_format)
        is_same = backbone.fingerprint == self.extractor.backbone.fingerprint
        return self.extractor if is_same else Extractor(backbone, self.extractor.uses_cache)


def _reduce_size(backbone: Backbone) -> Backbone:
    return replace(backbone, size=ADAPTATION_SIZE) if backbone.size == PUBLISHED_SIZE else backbone


def recommend_adapting(backbone: Backbone, task: FewShotTask) -> int | None:
    """The minutes that adapting would take on this CPU, if it is likely to help. It embeds no image.

    So it answers only for the default extractor's features, which `task` must have.
    """
    pool_count, pool = len(task.pool), task.pool.select(subsample_indices(len(task.pool), MAX_TRAINING_IMAGES))
    pool = pool.select(select_distinct_indices(pool.features, backbone.feature_dims))
    tokens = (images.features[:, -backbone.feature_dims[-1] :] for images in (pool, task.support))
    if (
        assess_size(len(pool))
        or not assess_features(*tokens).should_adapt
        or assess_separation(replace(task, pool=pool))
    ):
        return None
    return estimate_cpu_minutes(count_adaptation_passes(pool_count) * _reduce_size(backbone).count_flops())


def select_sample_indices(sources: Sequence[ImageSource]) -> np.ndarray:
    """At most `MAX_TRAINING_IMAGES` indices. It reads no file, and selects mostly the same ones after additions."""

    def compute_hash(source: ImageSource) -> int:
        if isinstance(source, str | os.PathLike):
            return zlib.crc32(os.fsencode(Path(*Path(os.path.abspath(source)).parts[-2:])))
        return zlib.crc32(np.asarray(source).tobytes())

    if len(sources) <= MAX_TRAINING_IMAGES:
        return np.arange(len(sources))
    return np.sort(np.argsort(list(map(compute_hash, sources)), kind="stable")[:MAX_TRAINING_IMAGES])

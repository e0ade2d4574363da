"""Fine-tuning without labels: each view of an image must match the other among all views in its batch."""

import gc
import logging
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import keras
import numpy as np

from ..arrays import center_rows
from ..backbones.base import Backbone
from ..estimators.neighbors import find_neighbors
from ..estimators.transform import FeatureTransform
from ..features.extractor import EmbeddedImages
from ..images.validation import MAX_SIZE
from ..progress import open_bar
from . import run_directory
from .augmentation import Augmentation
from .dataset import Gallery, ImageStore, TrainingDataset
from .distribution import Distribution
from .models import ContrastiveModel, PretrainedBackbone
from .optimizers import create_adam
from .recipes import AdaptationRecipe, compute_one_cycle_factor
from .trainer import OptimizerConfig, Trainer

logger = logging.getLogger(__name__)

_STORED_SIZE_FACTOR = 1.5  # crops magnify the image


def train_contrastively(
    backbone: Backbone,
    images: EmbeddedImages,
    recipe: AdaptationRecipe,
    distribution: Distribution,
    seed: int,
    checkpoint_directory: Path,
) -> Backbone:
    """Fine-tunes the last stages of `backbone`, which has embedded `images`. It resumes from a checkpoint."""
    gc.collect()  # the graphs of an earlier call are reference cycles that hold copies of the weights
    keras.utils.set_random_seed(seed)
    transform = FeatureTransform(backbone.feature_dims)
    with distribution.strategy.scope():
        model = ContrastiveModel(PretrainedBackbone(backbone, transform, distribution, True), recipe, distribution)
        trainer = Trainer(model, create_adam(), distribution)
    checkpoint = run_directory.load_checkpoint(checkpoint_directory) if distribution.is_chief else None
    first_step = trainer.restore_state(*(checkpoint[:2] if checkpoint else (0, None)))
    if first_step:
        logger.info("Resuming from step %d of %d.", first_step, recipe.steps)

    dataset = _create_dataset(backbone, images, recipe, distribution.replica_count, seed)
    config = OptimizerConfig(
        lambda step: recipe.learning_rate * compute_one_cycle_factor(step / recipe.steps), clip_norm=1.0
    )
    round_ends = np.unique(np.linspace(0, recipe.steps, recipe.round_count + 1).astype(int)).tolist()
    with open_bar("Adapting", recipe.steps - first_step, "steps") as bar:
        for start, stop in pairwise(step for step in round_ends if step >= first_step):
            if recipe.max_blocks:
                vectors = (
                    trainer.compute_features(dataset.store, backbone.size) if start else transform(images.features)
                )
                dataset = replace(dataset, gallery=_select_neighbors(vectors, recipe.neighbor_count))
            for _ in trainer.run_steps(dataset, config, range(start, stop)):
                bar.update(1)
            if distribution.is_chief and stop < recipe.steps:
                run_directory.save_checkpoint(
                    checkpoint_directory, stop, [variable.numpy() for variable in trainer.state], []
                )
    return model.backbone.to_backbone()


def _create_dataset(
    backbone: Backbone, images: EmbeddedImages, recipe: AdaptationRecipe, replica_count: int, seed: int
) -> TrainingDataset:
    """Each image is its own class, and has two views, of which the first may become a jigsaw."""
    spec = replace(backbone.decode_spec, size=min(round(backbone.size * _STORED_SIZE_FACTOR), MAX_SIZE))
    augmentation = Augmentation(
        backbone.size,
        recipe.min_crop_area,
        jigsaw_fraction=0.5 if recipe.max_blocks else 0.0,
        max_blocks=recipe.max_blocks,
        augments_galleries=True,
        random_orientation=recipe.random_orientation,
    )
    indices, batch_size = (
        np.arange(len(images)),
        max(1, min(recipe.batch_size, len(images)) // replica_count) * replica_count,
    )
    return TrainingDataset(
        ImageStore(images.sources, spec), indices, indices, batch_size, augmentation, seed, view_count=2
    )


def _select_neighbors(vectors: np.ndarray, neighbor_count: int) -> Gallery:
    """The gallery of an image is itself and its nearest neighbors."""
    centered = center_rows(vectors)
    neighbors = find_neighbors(centered, centered, min(neighbor_count + 1, len(vectors)))[0]
    return Gallery(neighbors.ravel().astype(np.int64), np.repeat(np.arange(len(vectors)), neighbors.shape[1]))

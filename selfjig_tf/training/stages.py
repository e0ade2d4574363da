"""Stages 1 and 2 of the paper, with checkpoints and a history."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..backbones.base import Backbone
from ..errors import UnreadableImageError
from ..progress import ProgressBar, open_bar
from . import run_directory
from .augmentation import Augmentation
from .dataset import Gallery, ImageStore, TrainingDataset
from .history import write_history
from .models import PretrainedBackbone
from .recipes import Recipe
from .splits import BaseSplits
from .trainer import OptimizerConfig, StepResult, Trainer

logger = logging.getLogger(__name__)

_CHECKPOINT_INTERVAL_SECONDS = 120
_MAX_CHECKPOINT_TIME_FRACTION = 0.02  # an epoch on a GPU can be too short to justify a checkpoint


class StageRunner:
    """Steps are numbered across both stages, so `step` alone gives a run's progress."""

    def __init__(
        self, trainer: Trainer, splits: BaseSplits, store: ImageStore, recipe: Recipe, seed: int, directory: Path
    ) -> None:
        self.trainer, self.splits, self.recipe, self.directory = trainer, splits, recipe, directory
        augmentation = Augmentation(recipe.size, recipe.min_crop_area, recipe.flip, color_jitter=recipe.colour_jitter)
        self.dataset = TrainingDataset(store, splits.train, splits.train_labels, recipe.batch_size, augmentation, seed)
        self.steps_per_epoch = math.ceil(len(splits.train) / recipe.batch_size)
        self.stage_1_end = recipe.epochs * self.steps_per_epoch
        self.stage_2_end = self.stage_1_end + recipe.robust_epochs * self.steps_per_epoch
        self.step = 0
        self.history: list[dict[str, Any]] = []
        self._is_chief = trainer.distribution.is_chief

    def restore_checkpoint(self) -> None:
        """Resumes from the chief's checkpoint, if it has one. Workers need no shared disk."""
        step, state = 0, None
        if self._is_chief and (checkpoint := run_directory.load_checkpoint(self.directory)):
            step, state, self.history = checkpoint
            logger.info("Resuming from step %d of %d.", step, self.stage_2_end)
        self.step = self.trainer.restore_state(step, state)

    def run_stages(self) -> None:
        if self.dataset.store.is_streaming and not self.step:
            # Removing an unreadable image changes the data, which invalidates a checkpoint. So it is found first.
            indices = np.concatenate([self.splits.train, self.splits.validation])
            self.dataset.store.verify_images(indices, "Checking images")
        try:
            with open_bar("Training", (self.stage_2_end - self.step) * self.recipe.batch_size) as bar:
                if self.step <= self.stage_1_end:
                    self._run_stage_1(bar)
                if self.step < self.stage_2_end:
                    self._run_stage_2(bar)
        except UnreadableImageError:
            self._save_checkpoint()
            raise

    def export_backbone(self) -> Backbone:
        return replace(self.trainer.model.backbone.to_backbone(), sample_format=self.dataset.store.spec.sample_format)

    def _run_stage_1(self, bar: ProgressBar) -> None:
        recipe = self.recipe
        config = self._configure_optimizer(lambda step: recipe.compute_stage_1_rate(step / self.steps_per_epoch))
        rotation = {"rotated_fraction": recipe.turned_share, "class_count": self.dataset.class_count}
        # A pretrained backbone keeps its lower learning rate, and accepts only its own size.
        if not isinstance(self.trainer.model.backbone, PretrainedBackbone):
            config = replace(config, backbone_rate_factor=1.0)
            end_step = int(recipe.epochs * recipe.low_resolution_fraction) * self.steps_per_epoch
            self._train_until(end_step, self._vary_dataset(size=recipe.size * 2 // 3, **rotation), config, bar)
        self._train_until(self.stage_1_end, self._vary_dataset(**rotation), config, bar)
        if self._is_chief:
            self.export_backbone().save(self.directory / run_directory.PLAIN_DIRECTORY)

    def _run_stage_2(self, bar: ProgressBar) -> None:
        recipe, splits = self.recipe, self.splits
        # The gallery holds the unlabeled images with predicted labels, and labeled ones for any class without those.
        predicted = self.trainer.predict_classes(self.dataset, splits.unlabeled)
        is_uncovered = ~np.isin(splits.train_labels, predicted)
        gallery = np.concatenate([splits.unlabeled, splits.train[is_uncovered]])
        labels = np.concatenate([predicted, splits.train_labels[is_uncovered]]) if recipe.gallery == "same" else None
        dataset = self._vary_dataset(
            jigsaw_fraction=recipe.jigsaw_share, min_blocks=recipe.min_blocks, max_blocks=recipe.max_blocks
        )
        config = self._configure_optimizer(
            lambda step: recipe.compute_stage_2_rate((step - self.stage_1_end) / self.steps_per_epoch)
        )
        self._train_until(self.stage_2_end, replace(dataset, gallery=Gallery(gallery, labels)), config, bar)

    def _vary_dataset(self, **changes: Any) -> TrainingDataset:
        return replace(self.dataset, augmentation=replace(self.dataset.augmentation, **changes))

    def _configure_optimizer(self, schedule: Callable[[int], float]) -> OptimizerConfig:
        recipe = self.recipe
        factor = recipe.backbone_rate / recipe.head_rate
        return OptimizerConfig(schedule, factor, recipe.weight_decay, recipe.label_smoothing, recipe.clip_norm)

    def _train_until(self, end_step: int, dataset: TrainingDataset, config: OptimizerConfig, bar: ProgressBar) -> None:
        if self.step >= end_step:
            return
        results: list[StepResult] = []
        epoch_start_time = checkpoint_time = time.monotonic()
        save_seconds = 0.0
        for result in self.trainer.run_steps(dataset, config, range(self.step, end_step)):
            self.step = result.step + 1
            results.append(result)
            bar.update(dataset.batch_size)
            is_epoch_end = self.step % self.steps_per_epoch == 0
            if self._is_chief and is_epoch_end:
                bar.set_postfix_str(self._record_epoch(results, time.monotonic() - epoch_start_time))
            interval = save_seconds / _MAX_CHECKPOINT_TIME_FRACTION if is_epoch_end else _CHECKPOINT_INTERVAL_SECONDS
            if (save_time := time.monotonic()) - checkpoint_time >= interval or self.step == end_step:
                result.raise_if_diverged()
                self._save_checkpoint()
                checkpoint_time = time.monotonic()
                save_seconds = checkpoint_time - save_time
            if is_epoch_end:
                results, epoch_start_time = [], time.monotonic()

    def _save_checkpoint(self) -> None:
        if self._is_chief:
            state = [variable.numpy() for variable in self.trainer.state]
            run_directory.save_checkpoint(self.directory, self.step, state, self.history)

    def _record_epoch(self, results: list[StepResult], seconds: float) -> str:
        """Returns the text for the progress bar."""
        is_correct = self.trainer.predict_classes(self.dataset, self.splits.validation) == self.splits.validation_labels
        row = {
            "epoch": self.step // self.steps_per_epoch,
            "stage": 1 if self.step <= self.stage_1_end else 2,
            "loss": round(float(np.mean([result.loss for result in results])), 4),
            "accuracy": round(float(np.mean([result.accuracy for result in results])), 4),
            "validation_accuracy": round(float(is_correct.mean()), 4) if len(is_correct) else None,
            "rate": results[len(results) // 2].learning_rate,
            "images_per_second": round(len(results) * self.recipe.batch_size / seconds, 1),
        }
        self.history.append(row)
        write_history(self.directory, self.history)
        validation = f", validation {is_correct.mean():.1%}" if len(is_correct) else ""
        return f"epoch {row['epoch']}/{self.stage_2_end // self.steps_per_epoch}, loss {row['loss']:.2f}{validation}"

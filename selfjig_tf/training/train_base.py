"""`train-base`: from a labeled base set to a plain and a robust extractor."""

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np

from ..arrays import compute_class_means, group_indices_by_class, normalize_rows
from ..backbones.base import Backbone
from ..backbones.registry import load_backbone
from ..config import BASE_DIRECTORY, TRAINING_MEMORY_BYTES
from ..data import sample
from ..data.datasets import Data, LabeledImages, Location, list_locations, read_data
from ..data.directories import read_pool
from ..data.tables import TableColumns
from ..errors import SelfJigError
from ..estimators.transform import FeatureTransform
from ..features.base_images import BaseImages
from ..features.extractor import Extractor
from ..images.validation import DecodeSpec, SampleFormat
from ..images.value_range import fit_sample_format
from . import run_directory
from .augmentation import ROTATION_COUNT
from .dataset import ImageStore
from .distribution import Distribution, detect_distribution
from .history import plot_history
from .models import ClassifierModel, KerasResNet, PretrainedBackbone
from .optimizers import create_optimizer
from .recipes import Recipe, create_recipe
from .splits import BaseSplits, filter_readable
from .stages import StageRunner
from .trainer import Trainer

logger = logging.getLogger(__name__)

# Features of norm 1 are too short for a head to reach confident logits in a few epochs.
_PRETRAINED_FEATURE_NORM = 8.0
_IMAGES_PER_CLASS_MEAN = 10


@dataclass(frozen=True)
class BaseResult:
    """`extractor` and `plain` are extractor directories. Only the chief has a history. The fields are public names."""

    extractor: Path
    plain: Path
    classes: list[str]
    images: int
    validation_accuracy: float | None
    seconds: float
    history: list[dict[str, Any]]
    is_chief: bool


def train_base(
    data: Data | LabeledImages = None,
    out: Location = BASE_DIRECTORY,
    *,
    recipe: str | None = None,
    init: Location | None = None,
    classes: Sequence[str] | None = None,
    unlabeled: Data = None,
    labeled_fraction: float = 1.0,
    path_column: str | None = None,
    label_column: str | None = None,
    value_range: tuple[float, float] | None = None,
    bands: Sequence[int] | None = None,
    replicas: int | None = None,
    mixed_precision: bool = True,
    memory: float = TRAINING_MEMORY_BYTES,
    overwrite: bool = False,
    seed: int = 0,
    **overrides: Any,
) -> BaseResult:
    """Runs stages 1 and 2, or resumes the unfinished run in `out`. `overrides` are fields of `Recipe`."""
    start_time, out = time.monotonic(), Path(out)
    is_sample = not isinstance(data, LabeledImages) and not list_locations(data)
    if init and any(overrides.get(name) for name in ("arch", "widths", "strides")):
        raise SelfJigError("--init defines the network, so it cannot be combined with --arch, --widths or --strides.")
    if init and Path(init).resolve().is_relative_to(out.resolve()):
        raise SelfJigError(f"--init is inside {out}, where this run would replace it. Choose another --out.")
    distribution = detect_distribution(replicas, mixed_precision)  # first, because reading TFDS initializes TensorFlow
    if not isinstance(data, LabeledImages):
        classes = classes or (sample.BASE_CLASSES if is_sample else None)
        columns = TableColumns(path_column, label_column)
        data = read_data(data, classes, excluded=[*list_locations(unlabeled), out], columns=columns)
    size = overrides.pop("size", None) or (sample.SIZE if is_sample and not init else None)
    initial = load_backbone(init, size) if init else None
    initial_fingerprint = initial and initial.fingerprint[:16]
    recipe = recipe or ("fine-tune" if init else "short")
    settings = create_recipe(recipe, size=initial.size if initial else size, **overrides)
    if initial and (settings.muon_decay is not None or settings.turned_share):
        raise SelfJigError("--recipe cpu and --turned-share train from random weights, and cannot take --init.")
    if not settings.epochs and not initial:
        raise SelfJigError("With --epochs 0 there is no stage 1, so --init must name the extractor to start from.")
    if settings.batch_size % distribution.replica_count:
        raise SelfJigError(
            f"batch_size must be a multiple of {distribution.replica_count} replicas. Received: {settings.batch_size}"
        )
    if initial:
        initial = initial.adapt_sample_format(data.paths, value_range, bands)
        spec = initial.decode_spec
    else:
        spec = DecodeSpec(
            settings.size, sample_format=fit_sample_format(data.paths, SampleFormat.parse(value_range, bands))
        )
    pool = filter_readable([*data.pool, *read_pool(list_locations(unlabeled))], spec)
    splits = BaseSplits.split_images(data, pool, labeled_fraction, seed)
    identity = {
        "data": splits.compute_fingerprint(),
        "sample": is_sample,
        "init": initial_fingerprint,
        "seed": seed,
        "validation_images": len(splits.validation),
        "loss_scaling": distribution.precision == "mixed_float16",
        **settings.to_record(),
    }
    if value_range is not None or bands is not None:
        identity["sample_format"] = asdict(spec.sample_format)
    distribution.require_same_settings(identity)
    with ExitStack() as stack:
        _lock_on_chief(distribution, out, identity, overwrite, stack)
        logger.info(
            "Training %s at %d px on %d images of %d classes: %d + %d epochs, %d %s, %s.",
            *(init or settings.arch, settings.size, len(splits.train), len(splits.classes)),
            *(settings.epochs, settings.robust_epochs, distribution.replica_count),
            *("GPU" if distribution.on_gpu else "CPU", distribution.precision),
        )
        trainer = create_trainer(settings, len(splits.classes), distribution, seed, initial)
        if initial:
            trainer.model.head.set_weights(_initialize_head(initial, splits))
        runner = StageRunner(trainer, splits, ImageStore(splits.paths, spec, memory, "Decoding"), settings, seed, out)
        runner.restore_checkpoint()
        runner.run_stages()
        if distribution.is_chief:
            robust = runner.export_backbone()
            BaseImages.sample(data.select(splits.train), Extractor(robust), np.random.default_rng(seed)).save(out)
            plot_history(out, runner.history)
            robust.save(out)
            run_directory.delete_checkpoint(out)
        distribution.broadcast_arrays([np.zeros(1)])  # a barrier: the chief treats a worker's early exit as a crash
    history, plain = runner.history, out / run_directory.PLAIN_DIRECTORY
    accuracy, seconds = history[-1]["validation_accuracy"] if history else None, time.monotonic() - start_time
    return BaseResult(out, plain, splits.classes, len(splits.train), accuracy, seconds, history, distribution.is_chief)


def create_trainer(
    recipe: Recipe, class_count: int, distribution: Distribution, seed: int, initial: Backbone | None = None
) -> Trainer:
    """A trainer for `initial`, or for the recipe's network with random weights."""
    keras.utils.set_random_seed(seed)
    with distribution.strategy.scope():
        if initial:
            transform = FeatureTransform(initial.feature_dims)
            backbone = PretrainedBackbone(initial, transform, distribution, False, _PRETRAINED_FEATURE_NORM)
        else:
            backbone = KerasResNet(recipe, distribution)
        output_count = class_count * (ROTATION_COUNT if recipe.turned_share else 1)
        return Trainer(
            ClassifierModel(backbone, output_count), create_optimizer(distribution, recipe.muon_decay), distribution
        )


def _initialize_head(backbone: Backbone, splits: BaseSplits) -> list[np.ndarray]:
    """A nearest-mean classifier, so that stage 2 can predict its gallery even with no stage 1."""
    rows = np.concatenate([group[:_IMAGES_PER_CLASS_MEAN] for group in group_indices_by_class(splits.train_labels)])
    images = Extractor(backbone).embed([splits.paths[index] for index in splits.train[rows]], "Class means")
    vectors = FeatureTransform(backbone.feature_dims)(images.raise_if_skipped().features)
    means = compute_class_means(vectors, splits.train_labels[rows])
    directions = normalize_rows(means - means.mean(axis=0))
    return [directions.T, -_PRETRAINED_FEATURE_NORM * directions @ means.mean(axis=0)]


def _lock_on_chief(
    distribution: Distribution, directory: Path, identity: dict[str, Any], overwrite: bool, stack: ExitStack
) -> None:
    """The chief locks `directory`, and if it cannot, all workers raise."""
    lock_error = None
    if distribution.is_chief:
        try:
            run_directory.lock_run_directory(directory, identity, overwrite, stack)
        except (SelfJigError, OSError) as error:
            lock_error = error
    (has_failed,) = distribution.broadcast_arrays([np.array(lock_error is not None)])
    if has_failed:
        raise lock_error or SelfJigError("The chief could not start. Its output gives the reason.")

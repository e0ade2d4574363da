"""What base training does, as data. Needs no TensorFlow."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from ..errors import SelfJigError
from ..images.validation import MAX_SIZE, MIN_SIZE

# The kind of block, and how many of them each stage has.
ARCHITECTURES = {
    "resnet10": ("basic_block", (1, 1, 1, 1)),
    "resnet18": ("basic_block", (2, 2, 2, 2)),
    "resnet50": ("block", (3, 4, 6, 3)),
}
ADAPTATION_SIZE = 112
GALLERIES = ("same", "any")
_STANDARD_STAGES: dict[str, Any] = {"widths": (64, 128, 256, 512), "strides": (1, 2, 2, 2)}
_WARMUP_FRACTION = 0.15
_STEP_EPOCHS = 30
_RECORD_KEYS = {"min_crop_area": "smallest_crop", "low_resolution_fraction": "small_share"}


@dataclass(frozen=True)
class Recipe:
    """The network and both stages. The defaults are the `short` recipe.

    Fields that are options of `train-base` have the options' names, which are also keywords of `train_base`.
    """

    arch: str = "resnet10"
    widths: tuple[int, ...] = (64, 96, 128, 256)
    strides: tuple[int, ...] = (1, 2, 2, 1)
    size: int = 84
    batch_size: int = 128
    weight_decay: float = 5e-4
    label_smoothing: float = 0.1
    min_crop_area: float = 0.5  # as a fraction of the image's area
    flip: bool = True
    colour_jitter: float = 0.0  # how far brightness, contrast and saturation vary, as a fraction
    clip_norm: float | None = None
    muon_decay: float | None = None  # if set, Muon with this weight decay replaces SGD
    # Stage 1
    epochs: int = 30
    rate: float = 0.2
    one_cycle: bool = True  # or else the paper's steps, and constant rates in stage 2
    low_resolution_fraction: float = 0.7  # of stage 1, spent on images two thirds the size, which run twice as fast
    turned_share: float = 0.0  # of each batch, rotated by quarter turns; each rotation of a class is its own class
    # Stage 2
    robust_epochs: int = 3
    head_rate: float = 0.1
    backbone_rate: float = 0.01
    jigsaw_share: float = 0.5
    min_blocks: int = 1
    max_blocks: int = 4
    gallery: str = "same"
    # The saved extractors pool root mean squares, over the mirror image too if `flip`, at a fifth more than `size`.
    rms_pooling: bool = False

    def __post_init__(self) -> None:
        rules = {
            f"arch must be one of {', '.join(ARCHITECTURES)}": self.arch in ARCHITECTURES,
            f"gallery must be one of {', '.join(GALLERIES)}": self.gallery in GALLERIES,
            "widths and strides must each be four positive numbers": len(self.widths) == len(self.strides) == 4
            and min(*self.widths, *self.strides) > 0,
            f"the size must be from {MIN_SIZE} to {MAX_SIZE} pixels": MIN_SIZE <= self.size <= MAX_SIZE,
            "epochs cannot be negative": min(self.epochs, self.robust_epochs) >= 0,
            "the batch size must be at least 2": self.batch_size >= 2,
            "the jigsaw share must be from 0 to 1": 0 <= self.jigsaw_share <= 1,
            "the turned share must be from 0 to 0.75": 0 <= self.turned_share <= 0.75,
            "Muon has one rate for all layers": self.muon_decay is None or self.head_rate == self.backbone_rate,
            "the colour jitter must be from 0 to 1": 0 <= self.colour_jitter <= 1,
            "blocks must satisfy 0 <= min <= max <= 9": 0 <= self.min_blocks <= self.max_blocks <= 9,
        }
        if violated := [rule for rule, is_satisfied in rules.items() if not is_satisfied]:
            raise SelfJigError(f"In a recipe, {violated[0]}.")
        if self.arch != "resnet50" and (self.widths[0], self.strides[0]) != (64, 1):
            raise SelfJigError("The first stage joins keras-cv's fixed stem, so its width must be 64 and its stride 1.")

    def to_record(self) -> dict[str, Any]:
        """The fields that a checkpoint depends on, under their keys in run.json."""
        return {_RECORD_KEYS.get(name, name): value for name, value in asdict(self).items() if name != "rms_pooling"}

    def compute_stage_1_rate(self, epoch: float) -> float:
        """Stage 1's learning rate after `epoch` epochs."""
        if self.one_cycle:
            return self.rate * compute_one_cycle_factor(epoch / self.epochs)
        return self.rate * 0.1 ** (epoch // _STEP_EPOCHS)

    def compute_stage_2_rate(self, epoch: float) -> float:
        """Stage 2's learning rate for the last layer. The other layers get `backbone_rate / head_rate` of it."""
        return self.head_rate * (compute_one_cycle_factor(epoch / self.robust_epochs) if self.one_cycle else 1)


@dataclass(frozen=True)
class AdaptationRecipe:
    """Contrastive fine-tuning on a pool. A step takes `batch_size` images, and two views of each.

    The views have no color jitter, which would merge classes that differ in color.
    """

    steps: int = 160
    batch_size: int = 16
    round_count: int = 2  # each round ends with a checkpoint, and for jigsaws finds the neighbors again
    neighbor_count: int = 5
    max_blocks: int = 0  # above 0, one view is a jigsaw with a neighbor; benchmarks/adapting.py compares the two
    min_crop_area: float = 0.3
    random_orientation: bool = False  # for a pool with no upright
    temperature: float = 0.2
    learning_rate: float = 5e-5
    head_rate: float = 1e-3


def compute_one_cycle_factor(progress: float) -> float:
    """The fraction of the peak learning rate at `progress` (0 to 1): linear warmup, then cosine decay."""
    if progress < _WARMUP_FRACTION:
        return 0.04 + 0.96 * progress / _WARMUP_FRACTION
    return (1 + math.cos(math.pi * (progress - _WARMUP_FRACTION) / (1 - _WARMUP_FRACTION))) / 2


RECIPES = {
    "short": Recipe(),
    "cpu": Recipe(
        widths=(64, 128, 256, 384),
        size=80,
        batch_size=256,
        weight_decay=0,
        muon_decay=0.15,
        min_crop_area=0.25,
        colour_jitter=0.4,
        epochs=60,
        rate=0.01,
        turned_share=0.375,
        robust_epochs=10,
        head_rate=0.001,
        backbone_rate=0.001,
        rms_pooling=True,
    ),
    "paper": Recipe(
        arch="resnet18",
        size=224,
        epochs=300,
        rate=0.1,
        one_cycle=False,
        low_resolution_fraction=0,
        label_smoothing=0,
        robust_epochs=10,
        **_STANDARD_STAGES,
    ),
    # For --init. A published network has frozen BatchNorm, so it needs gradient clipping.
    "fine-tune": Recipe(batch_size=32, epochs=3, robust_epochs=2, rate=0.1, weight_decay=0, clip_norm=1.0),
}


def create_recipe(name: str, **overrides: Any) -> Recipe:
    """The named recipe, with those of `overrides` that are not None. Naming an `arch` selects its standard stages."""
    if name not in RECIPES:
        raise SelfJigError(f"The recipe must be one of {', '.join(RECIPES)}. Received: {name}")
    specified = {key: value for key, value in overrides.items() if value is not None}
    return replace(RECIPES[name], **(_STANDARD_STAGES if "arch" in specified else {}) | specified)

"""Training, adapting and embedding beside PyTorch in 16 bits, on every GPU. Without one it runs briefly on the CPU."""

import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from selfjig_tf import SelfJigClassifier
from selfjig_tf.arrays import group_indices_by_class, normalize_rows
from selfjig_tf.backbones.registry import load_backbone
from selfjig_tf.concurrency import CPU_COUNT
from selfjig_tf.data.datasets import read_data
from selfjig_tf.devices import describe_devices, list_gpus
from selfjig_tf.features.extractor import Extractor
from selfjig_tf.features.runtimes import DeviceRuntime, LiteRuntime
from selfjig_tf.images.validation import DecodeSpec
from selfjig_tf.progress import ProgressBar, use_bar_factory
from selfjig_tf.training.augmentation import Augmentation
from selfjig_tf.training.contrastive import train_contrastively
from selfjig_tf.training.dataset import Gallery, ImageStore, TrainingDataset
from selfjig_tf.training.distribution import detect_distribution
from selfjig_tf.training.recipes import ADAPTATION_SIZE, AdaptationRecipe, create_recipe
from selfjig_tf.training.train_base import create_trainer
from selfjig_tf.training.trainer import OptimizerConfig

from .harness import (
    COMMAND,
    DATA_DIRECTORY,
    measure_seconds,
    print_header,
    print_ratio,
    print_row,
    run_peer,
    run_sections,
)
from .timing import create_photos, export_model, measure_command

WARMUP_STEPS = 2
BATCH_SIZE, STEP_COUNT = (256, 128) if list_gpus() else (16, 3)
# PyTorch's workers each prepare two batches during the first step. Those must not be in the timed steps.
PEER_WARMUP_STEPS = 3 * CPU_COUNT
PEER_LOADERS = {"usual": "PyTorch", "tuned": "PyTorch, tuned loader", "none": "PyTorch, no loader"}
COMMAND_IMAGE_COUNTS = (1, 1000, 50_000) if list_gpus() else (1,)
AGREEMENT_SETS = ("eurosat", "trash", "flowers", "plant-seedlings")


class StepTimer(ProgressBar):
    """A progress bar that records when each step is queued."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def __enter__(self) -> StepTimer:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def update(self, n: int) -> None:
        self.times.append(time.perf_counter())


def measure_training(paths: Sequence[Path], batch_size: int, step_count: int) -> float:
    indices, recipe = np.arange(len(paths)), create_recipe("paper", size=224)
    dataset = TrainingDataset(
        ImageStore(paths, DecodeSpec(224)), indices, indices % 64, batch_size, Augmentation(224, 0.08, True), 0
    )
    trainer, config = create_trainer(recipe, 64, detect_distribution(), 0), OptimizerConfig(lambda _: 0.01, 1.0, 5e-4)
    list(trainer.run_steps(dataset, config, range(WARMUP_STEPS)))
    return batch_size * step_count / measure_seconds(list, trainer.run_steps(dataset, config, range(step_count)))


def measure_adapting(paths: Sequence[Path], batch_size: int, step_count: int) -> float:
    backbone, timer = load_backbone("dinov2-small", ADAPTATION_SIZE), StepTimer()
    images, recipe = (
        Extractor(backbone).embed(paths),
        AdaptationRecipe(WARMUP_STEPS + step_count, batch_size, round_count=1),
    )
    with tempfile.TemporaryDirectory() as directory, use_bar_factory(lambda *_: timer):
        train_contrastively(backbone, images, recipe, detect_distribution(), 0, Path(directory))
    return batch_size * step_count / (timer.times[-1] - timer.times[WARMUP_STEPS - 1])


def measure_embedding(paths: Sequence[Path], batch_size: int, step_count: int) -> float:
    extractor, count = Extractor(load_backbone("dinov2-small")), batch_size * step_count
    extractor.runtime.uncompiled_batch_count = 0  # the rate of a long job; `commands` includes the compilation
    extractor.embed(paths[:batch_size])
    return count / measure_seconds(extractor.embed, [paths[index % len(paths)] for index in range(count)])


def compare_rates(title: str, work: str, measure: Callable[..., float], batch_size: int) -> None:
    paths = create_photos(4 * BATCH_SIZE)
    rate = measure(paths, batch_size, STEP_COUNT)
    for loader, name in PEER_LOADERS.items():
        peer_rate = run_peer("gpu.py", work, loader, paths[0].parent, batch_size, PEER_WARMUP_STEPS, STEP_COUNT)
        print_ratio(title, rate, peer_rate, "images/s", name)


def report_training() -> None:
    compare_rates("train ResNet-18 at 224 px", "train", measure_training, BATCH_SIZE)


def report_adapting() -> None:
    compare_rates("adapt DINOv2-small at 112 px", "adapt", measure_adapting, AdaptationRecipe.batch_size)


def report_embedding() -> None:
    compare_rates("embed a directory, DINOv2-small", "embed", measure_embedding, BATCH_SIZE)


def report_agreement() -> None:
    """The GPU's runtime against the CPU's, with a 1-shot model of each set. Without a GPU, XLA runs it on the CPU."""
    classifier, backbone = SelfJigClassifier(), load_backbone("dinov2-small")
    cpu_extractor, device_extractor = Extractor(backbone, cache=True), Extractor(backbone)
    cpu_extractor.runtime, device_extractor.runtime = (
        LiteRuntime(backbone),
        DeviceRuntime(backbone, list_gpus() or ["CPU:0"]),
    )
    if not list_gpus():  # TensorFlow's own float16 kernels are very slow on a CPU
        device_extractor.runtime.batch_size, device_extractor.runtime.uncompiled_batch_count = 4, 0
    classifier.load_extractor([])
    for name in AGREEMENT_SETS:
        data = read_data(DATA_DIRECTORY / name)
        expected, actual = (extractor.embed(data.paths) for extractor in (cpu_extractor, device_extractor))
        first_indices = [indices[0] for indices in group_indices_by_class(data.targets)]
        classifier.fit_embedded(
            expected.select(first_indices), data.classes, expected.select(range(1, len(expected), 2))
        )
        labels = [
            [each.label for each in classifier.predict_features(images.features)] for images in (expected, actual)
        ]
        cosines = np.sum(normalize_rows(expected.features) * normalize_rows(actual.features), axis=1)
        print_row(
            f"the same label in float16, {name}",
            f"{np.equal(*labels).sum():,} of {len(cosines):,}",
            f"lowest cosine {cosines.min():.5f}",
            "",
        )


def report_commands() -> None:
    """`selfjig predict`, from the start of the process, beside the same machine's CPU."""
    model = export_model("dinov2-small")
    measure_command(
        *COMMAND, "predict", create_photos(1)[0], "--model", model, CUDA_VISIBLE_DEVICES="-1"
    )  # converts it
    for count in COMMAND_IMAGE_COUNTS:
        command = [*COMMAND, "predict", create_photos(count)[0].parent, "--model", model]
        seconds = measure_command(*command)[0]
        if count > 1000:
            print_row(f"`selfjig predict`, {count:,} images", f"{seconds:.1f} s", "", "")
        else:
            cpu_seconds = measure_command(*command, CUDA_VISIBLE_DEVICES="-1")[0]
            print_ratio(f"`selfjig predict`, {count:,} images", seconds, cpu_seconds, "s", "the CPU")


def report_host() -> None:
    """What the host sends for a set that does not stay on the device: uint8 images, and half as many galleries."""
    indices, store = np.arange(512), ImageStore(create_photos(512), DecodeSpec(84))
    dataset = TrainingDataset(
        store, indices, indices % 64, 128, Augmentation(84, jigsaw_fraction=0.5), 0, Gallery(indices, indices % 64)
    )
    shard = dataset.build_shard(range(500), tf.distribute.InputContext(), augment=False)
    print_row(
        "the host pipeline alone, 84 px",
        f"{128 * 500 / measure_seconds(lambda: sum(1 for _ in shard)):,.0f} images/s",
        "",
        "",
    )


if __name__ == "__main__":
    print(describe_devices())
    print_header("work", "measured", "against", "ratio")
    run_sections([report_training, report_adapting, report_embedding, report_agreement, report_commands, report_host])

"""Scaling, fitting and training, as ratios measured in this run. Run it while nothing else does. Linux only."""

import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import tensorflow as tf

from selfjig_tf import jigsaw
from selfjig_tf.config import MethodSettings
from selfjig_tf.data.datasets import read_data
from selfjig_tf.images.validation import DecodeSpec
from selfjig_tf.training.augmentation import Augmentation
from selfjig_tf.training.dataset import Gallery, ImageStore, TrainingDataset
from selfjig_tf.training.distribution import detect_distribution
from selfjig_tf.training.recipes import create_recipe
from selfjig_tf.training.train_base import create_trainer
from selfjig_tf.training.trainer import OptimizerConfig

from .accuracy import query_peers
from .episodes import create_runner
from .harness import (
    COMMAND,
    DATA_DIRECTORY,
    measure_seconds,
    print_header,
    print_ratio,
    run_peer,
    run_sections,
)
from .timing import SCRATCH_DIRECTORY, create_photos, export_model, measure_command, write_table


def report_scaling() -> None:
    few, many = (
        measure_command(*COMMAND, "predict", create_photos(count)[0].parent, "--model", export_model("resnet18"))
        for count in (100, 1000)
    )
    print_ratio("`predict` on 1,000 images", many[0], few[0], "s", "on 100")
    print_ratio("the same, peak memory", many[1], few[1], "MB", "on 100")
    data, peaks = read_data(DATA_DIRECTORY / "miniimagenet/train"), []
    for stride in (4, 40):
        subset = data.select(range(0, len(data.paths), stride))
        options = ["--memory-mb=0", "--epochs=1", "--robust-epochs=0", "--widths=64,16,16,16"]
        table, output_directory = (
            write_table("stream.csv", subset.paths, subset.labels),
            SCRATCH_DIRECTORY / f"base-{stride}",
        )
        peaks.append(measure_command(*COMMAND, "train-base", table, *options, "--out", output_directory)[1])
    print_ratio("`train-base` streaming 9,600 images, peak memory", *peaks, "MB", "960 images")


def report_episodes() -> None:
    runner = create_runner("flowers", ("resnet18", 112), episodes=20)
    embedding_seconds = measure_seconds(lambda: runner.extractor.embed(runner.images.sources[:280], persist=False))
    episode_seconds = measure_seconds(runner.score_method, MethodSettings("selfjig")) / 20
    print_ratio(
        "a `selfjig` episode, resnet18 at 112 px", episode_seconds, embedding_seconds, "s", "embedding its 280 images"
    )
    runner = create_runner("flowers", episodes=100)
    peer_milliseconds = 1000 * query_peers(runner)["TIM"]["seconds"]
    milliseconds = 10 * measure_seconds(runner.score_method, MethodSettings(jigsaws=0))
    print_ratio("`selfjig-graph` on an episode's features", milliseconds, peer_milliseconds, "ms", "easyfsl's TIM")


def report_training() -> None:
    data = read_data(DATA_DIRECTORY / "miniimagenet/train").select(range(0, 38_400, 150))
    indices = np.arange(len(data.paths))

    def start_training(dataset: TrainingDataset) -> Iterator[object]:
        trainer = create_trainer(create_recipe("short", arch="resnet10"), 64, detect_distribution(None, False), 0)
        return trainer.run_steps(dataset, OptimizerConfig(lambda _: 0.01, 0.1, 5e-4), range(1000))

    for size in (32, 48, 56, 64, 84, 128, 224):
        batch_size, step_count = 128 if size < 128 else 32, 6 if size < 84 else 3
        dataset = TrainingDataset(
            ImageStore(data.paths, DecodeSpec(size)),
            indices,
            data.targets,
            batch_size,
            Augmentation(size, 0.5, True),
            0,
        )
        datasets = [
            dataset,
            *[
                replace(
                    dataset,
                    augmentation=Augmentation(size, 0.5, True, jigsaw_fraction=0.5),
                    gallery=Gallery(indices, data.targets),
                )
            ]
            * (size == 84),
        ]
        rates = [
            batch_size / np.median([measure_seconds(next, steps) for _ in range(step_count + 2)][2:])
            for steps in map(start_training, datasets)
        ]
        peer_rate = run_peer("timing.py", "train", step_count, size, batch_size)
        print_ratio(f"train ResNet-10 at {size} px, float32", rates[0], peer_rate, "images/s", "PyTorch")
        if rates[1:]:
            print_ratio("the same in stage 2", rates[1], rates[0], "images/s", "stage 1")


def report_jigsaws() -> None:
    images = tf.unstack(np.random.default_rng(0).integers(256, size=(2, 128, 84, 84, 3), dtype=np.uint8))
    peer_rate, arguments = run_peer("timing.py", "jigsaw"), (*images, tf.constant([1, 2]))
    for title, use_xla in {"`jigsaw`, 128 images of 84 px, with XLA": True, "the same, without XLA": False}.items():
        function = tf.function(
            lambda probes, galleries, seed: jigsaw(probes, galleries, 4, seed=seed), jit_compile=use_xla
        )
        function(*arguments)
        # Each output is discarded, as in the peer's loop. Retaining them would time page faults.
        seconds = measure_seconds(deque, itertools.starmap(function, [arguments] * 200), 0)
        print_ratio(title, 128 * 200 / seconds, peer_rate, "images/s", "a slicing loop")


if __name__ == "__main__":
    print_header("work", "measured", "against", "ratio")
    run_sections(
        [
            report_scaling,
            report_episodes,
            report_training,
            report_jigsaws,
        ]
    )

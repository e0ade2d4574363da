"""Other readings of the paper, on miniImageNet's val/: does any give the gain that the paper reports?

Takes the --out directory of `train-base --recipe cpu`, and then any runs that differ from it only in stage 2.
"""

import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np

from selfjig_tf.backbones.base import Backbone
from selfjig_tf.backbones.registry import load_backbone
from selfjig_tf.backbones.resnet import RMS_POOLING
from selfjig_tf.config import EpisodeSettings, MethodSettings
from selfjig_tf.data.datasets import read_data
from selfjig_tf.estimators import linear
from selfjig_tf.estimators.transform import FeatureTransform
from selfjig_tf.evaluation.runner import EpisodeRunner, plan_episodes, summarize_scores
from selfjig_tf.features.cache import MemoryCache
from selfjig_tf.features.extractor import Extractor
from selfjig_tf.methods.registry import METHODS
from selfjig_tf.training.run_directory import PLAIN_DIRECTORY, load_mean_pooled_backbone

from .harness import DATA_DIRECTORY, SEED, format_percentages, print_header, print_row

PROTOCOL = EpisodeSettings(episodes=200, seed=SEED)
BASELINE, SELF_JIG, ITERATED = map(MethodSettings, ("baseline", "selfjig", "selfjig-iterated"))
GRAPH = MethodSettings()


def create_runner(backbone: Backbone, protocol: EpisodeSettings = PROTOCOL) -> EpisodeRunner:
    extractor = Extractor(backbone, cache=True, memory_cache=MemoryCache(2**27))
    return EpisodeRunner.embed_episodes(
        *plan_episodes(read_data(DATA_DIRECTORY / "miniimagenet/val"), protocol), extractor
    )


def format_gain(baseline: np.ndarray, scores: np.ndarray) -> str:
    result = summarize_scores(scores, baseline)
    return f"{100 * result.difference:+.1f} ± {100 * result.difference_ci95:.1f}"


def print_gain(title: str, baseline: np.ndarray, scores: np.ndarray) -> None:
    print_row(title, *format_percentages([baseline[:, 0].mean(), scores[:, 0].mean()]), format_gain(baseline, scores))


def report_stage_3(directory: Path) -> None:
    backbones = load_mean_pooled_backbone(directory / PLAIN_DIRECTORY), load_mean_pooled_backbone(directory)
    plain, robust = map(create_runner, backbones)
    baseline = plain.score_method(BASELINE)
    print_header("reading", "baseline", "Self-Jig", "gain")
    print_gain("as built", baseline, robust.score_method(SELF_JIG))
    for c in (0.1, 1, 100):
        with mock.patch.object(linear, "INVERSE_REGULARIZATION", c):
            print_gain(f"C = {c}", plain.score_method(BASELINE), robust.score_method(SELF_JIG))
    for c in (0.01, 1):
        with (
            mock.patch.object(linear, "INVERSE_REGULARIZATION", c),
            mock.patch.object(FeatureTransform, "__call__", lambda _, features: features),
        ):
            print_gain(f"unnormalized features, C = {c}", plain.score_method(BASELINE), robust.score_method(SELF_JIG))
    print_gain("gallery from any class", baseline, robust.score_method(MethodSettings("jigsaw")))
    larger = [create_runner(replace(backbone, size=backbone.size * 6 // 5)) for backbone in backbones]
    print_gain(
        f"{larger[0].extractor.backbone.size} px", larger[0].score_method(BASELINE), larger[1].score_method(SELF_JIG)
    )
    print_gain("exactly 2 blocks", baseline, robust.score_method(replace(SELF_JIG, min_blocks=2)))
    for blocks in (4, 6):
        print_gain(f"up to {blocks} blocks", baseline, robust.score_method(replace(SELF_JIG, max_blocks=blocks)))
    for rounds in (1, 10, 100):
        with mock.patch.dict(METHODS, {ITERATED.method: replace(METHODS[ITERATED.method], round_count=rounds)}):
            scores = robust.score_method(replace(ITERATED, jigsaws=100 // rounds))
        print_gain(f"up to 6 blocks, {rounds} x {100 // rounds} jigsaws", baseline, scores)


def report_stage_2(*directories: Path) -> None:
    baseline = create_runner(load_mean_pooled_backbone(directories[0] / PLAIN_DIRECTORY)).score_method(BASELINE)
    print_header("stage 2", "Rob", "Self-Jig", "`selfjig-graph`")
    for directory in directories:
        runner = create_runner(load_mean_pooled_backbone(directory))
        print_row(
            directory.name,
            *(format_gain(baseline, runner.score_method(settings)) for settings in (BASELINE, SELF_JIG, GRAPH)),
        )


def report_pooling(directory: Path) -> None:
    mean_pooled, saved = load_mean_pooled_backbone(directory), load_backbone(directory)
    steps = {
        "the mean": mean_pooled,
        "the root mean square": replace(mean_pooled, layout={**mean_pooled.layout, RMS_POOLING: {"mirror": False}}),
        "and the mirror image": replace(saved, size=mean_pooled.size),
        f"and {saved.size} px": saved,
    }
    print_header("pooling", "1-shot", "5-shot")
    for title, backbone in steps.items():
        runners = (create_runner(backbone, replace(PROTOCOL, shots=shots, episodes=600)) for shots in (1, 5))
        print_row(
            title,
            *format_percentages([runner.score_method(replace(GRAPH, jigsaws=0))[:, 0].mean() for runner in runners]),
        )


if __name__ == "__main__":
    directories = list(map(Path, sys.argv[1:]))
    report_stage_3(directories[0])
    report_stage_2(*directories)
    report_pooling(directories[0])

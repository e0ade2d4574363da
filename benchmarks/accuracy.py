"""The default method beside the plain ones and easyfsl's, on the same episodes and cached features, without jigsaws."""

import json
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from selfjig_tf.config import MethodSettings
from selfjig_tf.estimators.transform import FeatureTransform
from selfjig_tf.evaluation.runner import EpisodeRunner, score_episode

from .episodes import create_runner
from .harness import USER_SETS, build_peer_command, format_percentages, print_header, print_row, run_sections

METHODS = ("selfjig-graph", "baseline", "prototype")
PEERS = ("SimpleShot", "BD-CSPN", "LaplacianShot", "TIM", "PT-MAP")
POOL_KINDS = {
    "even": {},
    "skewed": {"pool": "skewed"},
    "distractors": {"pool": "distractors"},
    "dominant": {"pool": "dominant"},
    "3 a class": {"pool_size": 3},
    "none": {"pool": "none"},
}


@cache
def _start_peer_process() -> subprocess.Popen:
    return subprocess.Popen(build_peer_command("few_shot.py"), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def query_peers(runner: EpisodeRunner) -> dict[str, Any]:
    roles = ("support", "labels", "pool", "queries")
    episodes = {
        f"{role}{index}": getattr(episode, role) for index, episode in enumerate(runner.episodes) for role in roles
    }
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "episodes.npz")
        np.savez(
            file, features=FeatureTransform(runner.extractor.backbone.feature_dims)(runner.images.features), **episodes
        )
        print(file, file=_start_peer_process().stdin, flush=True)
        return json.loads(_start_peer_process().stdout.readline())


def print_comparison(title: str, sets: tuple[str, ...], with_peers: bool = True, **settings: Any) -> None:
    """One row: the mean over `sets`, and the default's smallest lead on any set over the better plain method."""
    if settings.get("pool") == "distractors":
        sets = tuple(name for name in sets if name != "flowers")  # it has no spare class
    results = []
    for name in sets:
        runner = create_runner(name, **settings)
        scores = [runner.score_method(MethodSettings(method, jigsaws=0)) for method in METHODS]
        means = [each.mean(axis=0) for each in scores]
        for result in query_peers(runner).values() if with_peers else ():
            predictions = zip(runner.episodes, result["predictions"], strict=False)
            peer_scores = np.array(
                [score_episode(episode, np.eye(len(episode.classes))[predicted]) for episode, predicted in predictions]
            )
            # A peer that ran fewer episodes is placed by its paired difference from the default on those.
            means.append(means[0] + (peer_scores - scores[0][: len(peer_scores)]).mean(axis=0))
        results.append(means)
    table = np.array(results)  # [set, method, (balanced, pool-weighted, top-5)]
    leads = table[:, 0, :2] - table[:, 1:3, :2].max(axis=1)
    mean_lead, min_lead = (
        " / ".join(f"{100 * lead:+.1f}" for lead in each) for each in (leads.mean(axis=0), leads.min(axis=0))
    )
    print_row(title, *format_percentages(table[:, :, 0].mean(axis=0)), mean_lead, *[min_lead] * (len(sets) > 1))


def report_user_sets() -> None:
    print_header("5-way, pool", *METHODS, *PEERS, "mean lead", "least lead")
    for shots in (1, 5):
        for title, settings in POOL_KINDS.items():
            print_comparison(f"{shots}-shot, {title}", USER_SETS, shots=shots, **settings)


def report_other_shapes() -> None:
    print_header("shape, pool", *METHODS, *PEERS, "mean lead", "least lead")
    for shape, settings in {"2-way 1-shot": {"ways": 2}, "5-way, 20 shots against 1": {"shots": (20, 1)}}.items():
        for pool in ("even", "3 a class", "none"):
            print_comparison(f"{shape}, {pool}", USER_SETS, episodes=100, **settings, **POOL_KINDS[pool])


def report_held_out() -> None:
    print_header("cifar-fs-test", *METHODS, *PEERS, "lead")
    for shots in (1, 5):
        for title, settings in POOL_KINDS.items():
            print_comparison(f"5-way {shots}-shot, {title}", ("cifar-fs-test",), shots=shots, episodes=100, **settings)
    for ways in (2, 20):
        print_comparison(f"{ways}-way 1-shot, even", ("cifar-fs-test",), ways=ways, episodes=100)
    print_comparison("5-way, 20 shots against 1, even", ("cifar-fs-test",), shots=(20, 1), episodes=100)


def report_hard_pools() -> None:
    print_header("3-shot, pool", *METHODS, "mean lead", "least lead")
    for ways in (2, 5):
        for pool in ("dominant", "one class", "near-duplicates"):
            print_comparison(f"{ways}-way, {pool}", USER_SETS, with_peers=False, ways=ways, shots=3, pool=pool)


if __name__ == "__main__":
    run_sections([report_user_sets, report_other_shapes, report_held_out, report_hard_pools])

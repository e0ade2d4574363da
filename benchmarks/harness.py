"""Where the benchmarks find their data and their peer, and how they print."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path

from selfjig_tf.backbones.registry import load_backbone
from selfjig_tf.features.extractor import Extractor

DATA_DIRECTORY = Path(os.environ.get("SELFJIG_BENCH_DATA", "data")).absolute()
PEER_PYTHON = os.environ.get("SELFJIG_BENCH_PEER", ".peer/bin/python")
COMMAND = [sys.executable, "-m", "selfjig_cli"]
USER_SETS = ("eurosat", "steel-defects", "trash", "flowers")
DEVELOPMENT_SETS = (*USER_SETS, "plant-seedlings", "rice-grains", "hand-digits")
SEED = 1000  # tune.py uses other episodes


def build_peer_command(script: str, *arguments: object) -> list[str]:
    return [PEER_PYTHON, str(Path(__file__).parent / "peer" / script), *map(str, arguments)]


def run_peer(script: str, *arguments: object) -> float:
    """The number that a script of peer/ prints last."""
    return float(subprocess.check_output(build_peer_command(script, *arguments)).splitlines()[-1])


def measure_seconds(function: Callable[..., object], *arguments: object) -> float:
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time


def print_header(*titles: str) -> None:
    print()
    print_row(*titles)
    print_row(*["---"] * len(titles))


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def format_percentages(values: Iterable[float]) -> list[str]:
    return [f"{100 * value:.1f}" for value in values]


def run_sections(sections: Sequence[Callable[[], None]]) -> None:
    """Runs the sections named on the command line, or all of them. The function `report_x` is the section `x`."""
    by_name = {section.__name__.removeprefix("report_"): section for section in sections}
    if not set(sys.argv[1:]) <= by_name.keys():
        sys.exit(f"The sections are: {', '.join(by_name)}")
    for name in sys.argv[1:] or by_name:
        by_name[name]()


@cache
def load_extractor(name: str = "dinov2-small", size: int | None = None) -> Extractor:
    return Extractor(load_backbone(name, size), cache=True)


def print_ratio(work: str, value: float, reference_value: float, unit: str, reference: str) -> None:
    text, reference_text = (f"{each:,.3g}" if each < 100 else f"{each:,.0f}" for each in (value, reference_value))
    print_row(work, f"{text} {unit}", f"{reference}, {reference_text}", f"{value / reference_value:.2f}")

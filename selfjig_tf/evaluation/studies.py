"""The paper's experiments. Each study is a list of table cells, and each row names the extractor that it uses."""

import csv
import itertools
import logging
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from ..arrays import group_indices_by_class
from ..config import BASE_DIRECTORY, STUDY_DIRECTORY, EpisodeSettings, MethodSettings
from ..data.datasets import LabeledImages, Location, read_data
from ..errors import SelfJigError
from ..features.cache import MemoryCache
from ..features.extractor import Extractor
from ..methods.registry import load_base_images
from ..training import run_directory
from ..training.train_base import train_base
from .metrics import compute_mean_and_ci95
from .runner import EpisodeRunner, plan_episodes
from .study_table import NETWORKS_DIRECTORY, Cell, StudyTable

logger = logging.getLogger(__name__)

# The paper's name for a row -> (whether it uses the robust extractor, method)
_ROWS = {
    "baseline": (False, "baseline"),
    "flip": (False, "flip"),
    "pixel noise": (False, "pixel-noise"),
    "feature noise": (False, "feature-noise"),
    "random erasing": (False, "erase"),
    "Rob": (True, "baseline"),
    "Self-T": (False, "self-training"),
    "Jigsaw": (False, "jigsaw"),
    "Rob + Self-T": (True, "self-training"),
    "Rob + Jigsaw": (True, "jigsaw"),
    "Self-T + Jigsaw": (False, "self-training-jigsaw"),
    "Self-Jig": (True, "selfjig"),
    "Self-Jig iterated": (True, "selfjig-iterated"),
    "Self-Jig +": (True, "selfjig-base"),
    "selfjig-graph": (True, "selfjig-graph"),
}
_DEFAULT_ROW = ("selfjig-graph", "ridge")
_PAPER_JIGSAW_COUNT = 10  # at any number of shots
_MEMORY_CACHE_BYTES = 400 * 2**20  # holds the jigsaws of one 5-shot cell of 600 episodes, at 512 features
_HEADS = {"SVM": "svm", "LR": "lr", "softmax": "softmax", "ridge": "ridge"}


@dataclass(frozen=True)
class StudySettings:
    """`data` holds the novel classes, and `extractor` is the --out directory of train-base.

    The studies that train read `base_data` (at most `per_class` images of each class) and pass `training` to
    `train_base`. `values` replaces the steps along a study's rows. The field names are keys of results.json.
    """

    data: Location | None = None
    extractor: Location = BASE_DIRECTORY
    classes: list[str] | None = None
    test: Location | None = None
    base_data: Location | None = None
    per_class: int | None = None
    training: dict[str, Any] = field(default_factory=dict)
    episodes: int | None = None
    values: tuple[float, ...] = ()
    seed: int = 0


class StudyRunner:
    """What the studies share: the data, and the most recently used episode runners."""

    def __init__(self, settings: StudySettings, directory: Path) -> None:
        self.settings, self.directory = settings, directory
        self.protocol = EpisodeSettings(episodes=settings.episodes or EpisodeSettings.episodes, seed=settings.seed)
        # Cells that differ only in the classifier follow each other, and most of their jigsaws are the same.
        self._memory_cache = MemoryCache(_MEMORY_CACHE_BYTES)
        self._get_episode_runner = lru_cache(4)(self._embed_episodes)
        self._get_scores = lru_cache(1)(self._score_method)

    @cached_property
    def _novel_images(self) -> LabeledImages:
        if not self.settings.data:
            raise SelfJigError("This study needs DATA: labeled images of the novel classes.")
        return read_data(self.settings.data, self.settings.classes)

    @cached_property
    def _base_images(self) -> LabeledImages:
        if not self.settings.base_data:
            raise SelfJigError("This study trains networks, so it needs --base-data.")
        images, rng = read_data(self.settings.base_data), np.random.default_rng(self.settings.seed)
        selected = [rng.permutation(rows)[: self.settings.per_class] for rows in group_indices_by_class(images.targets)]
        return images.select(np.sort(np.concatenate(selected)))

    def get_extractor(self, robust: bool) -> Path:
        directory = Path(self.settings.extractor)
        if not run_directory.is_finished(directory) or not (directory / run_directory.PLAIN_DIRECTORY).exists():
            raise SelfJigError(
                f"A study needs the plain and the robust extractor of train-base, and {directory} lacks them."
            )
        return directory if robust else directory / run_directory.PLAIN_DIRECTORY

    def train_network(self, name: str, **overrides: Any) -> Path:
        out = self.directory / NETWORKS_DIRECTORY / name
        if not run_directory.is_finished(out):
            train_base(self._base_images, out, seed=self.settings.seed, **(self.settings.training | overrides))
        return out

    def measure_accuracy(
        self, extractor: Path, protocol: EpisodeSettings, method: MethodSettings, top5: bool = False
    ) -> tuple[float, float]:
        return compute_mean_and_ci95(
            self._get_scores(extractor, protocol, replace(method, seed=self.settings.seed))[:, 2 if top5 else 0]
        )

    def bind_paper_row(
        self, name: str, protocol: EpisodeSettings, classifier: str | None = None, top5: bool = False, **method: Any
    ) -> Callable[[], tuple[float, float]]:
        robust, method_name = _ROWS[name]
        if name != "selfjig-graph":
            method.setdefault("jigsaws", _PAPER_JIGSAW_COUNT)
        return partial(
            self.measure_accuracy,
            self.get_extractor(robust),
            protocol,
            MethodSettings(method_name, classifier, **method),
            top5,
        )

    def list_steps(self, *default: int) -> list[int]:
        return [int(value) for value in self.settings.values] or list(default)

    def _embed_episodes(self, directory: Path, protocol: EpisodeSettings) -> EpisodeRunner:
        paths, episodes = plan_episodes(self._novel_images, protocol, self.settings.test)
        extractor = Extractor(
            run_directory.load_mean_pooled_backbone(directory), cache=True, memory_cache=self._memory_cache
        )
        return EpisodeRunner.embed_episodes(paths, episodes, extractor)

    def _score_method(self, directory: Path, protocol: EpisodeSettings, settings: MethodSettings) -> np.ndarray:
        episode_runner = self._get_episode_runner(directory, protocol)
        episode_runner.base_images = load_base_images([settings.method], directory, episode_runner.extractor)
        return episode_runner.score_method(settings)


def _list_cells_by_shots(runner: StudyRunner, rows: list[tuple[str, str, str]]) -> Iterator[Cell]:
    for shots in runner.list_steps(1, 5):
        for title, name, head in rows:
            yield Cell(
                title, f"{shots}-shot", runner.bind_paper_row(name, replace(runner.protocol, shots=shots), _HEADS[head])
            )


def _list_main_cells(runner: StudyRunner) -> Iterator[Cell]:
    rows = [(name, head) for name in ("baseline", "Self-Jig") for head in ("SVM", "LR", "softmax")]
    rows += [(name, "SVM") for name in ("flip", "pixel noise", "feature noise", "random erasing", "Self-Jig +")]
    return _list_cells_by_shots(
        runner, [(f"{name}, {head}", name, head) for name, head in [*rows, ("Self-Jig iterated", "LR"), _DEFAULT_ROW]]
    )


def _list_ablation_cells(runner: StudyRunner) -> Iterator[Cell]:
    names = ("baseline", "Rob", "Self-T", "Jigsaw", "Rob + Self-T", "Rob + Jigsaw", "Self-T + Jigsaw", "Self-Jig")
    for shots, name, head in itertools.product(runner.list_steps(1, 5), names, ("SVM", "LR")):
        yield Cell(
            name,
            f"{head}, {shots}-shot",
            runner.bind_paper_row(name, replace(runner.protocol, shots=shots), _HEADS[head]),
        )


def _list_m_grid_cells(runner: StudyRunner) -> Iterator[Cell]:
    plain = runner.directory / NETWORKS_DIRECTORY / run_directory.PLAIN_DIRECTORY

    def measure_cell(robust_m: int, novel_m: int) -> tuple[float, float]:
        if not run_directory.is_finished(plain):
            run_directory.load_mean_pooled_backbone(runner.get_extractor(robust=False)).save(plain)
        extractor = runner.train_network(f"m{robust_m}", init=plain, epochs=0, min_blocks=robust_m, max_blocks=robust_m)
        return runner.measure_accuracy(
            extractor, runner.protocol, MethodSettings("selfjig", "svm", None if novel_m else 0, novel_m, novel_m)
        )

    for robust_m in runner.list_steps(*range(9)):
        for novel_m in range(5):
            yield Cell(str(robust_m), f"stage 3, m = {novel_m}", partial(measure_cell, robust_m, novel_m))


def _list_jigsaw_cells(runner: StudyRunner) -> Iterator[Cell]:
    for count in runner.list_steps(0, 1, 2, 5, 10, 100, 1000):
        yield Cell(str(count), "Self-Jig", runner.bind_paper_row("Self-Jig", runner.protocol, "svm", jigsaws=count))


def _list_shot_cells(runner: StudyRunner) -> Iterator[Cell]:
    for shots in runner.list_steps(1, 2, 3, 5, 10, 20):
        for name in ("baseline", "Self-Jig", "selfjig-graph"):
            yield Cell(str(shots), name, runner.bind_paper_row(name, replace(runner.protocol, shots=shots)))


def _list_low_shot_cells(runner: StudyRunner) -> Iterator[Cell]:
    protocol = replace(runner.protocol, ways=0, pool_size=50, episodes=runner.settings.episodes or 5)
    for shots in runner.list_steps(1, 2, 5, 10, 20):
        for name, head in [*itertools.product(("baseline", "Self-Jig", "Self-Jig +"), ("SVM", "LR")), _DEFAULT_ROW]:
            for top in (1, 5):
                measure_cell = runner.bind_paper_row(name, replace(protocol, shots=shots), _HEADS[head], top5=top == 5)
                yield Cell(f"{name}, {head}", f"{shots}-shot, top-{top}", measure_cell)


def _list_semi_supervised_cells(runner: StudyRunner) -> Iterator[Cell]:
    def measure_cell(percent: int, stage: str, jigsaw_fraction: float) -> tuple[float, float]:
        out = runner.train_network(
            f"{percent}-percent-{jigsaw_fraction}", labeled_fraction=percent / 100, jigsaw_share=jigsaw_fraction
        )
        with (out / run_directory.HISTORY_FILE).open() as file:
            last = [row["validation_accuracy"] for row in csv.DictReader(file) if row["stage"] == stage][-1:]
        if not any(last):
            raise SelfJigError("This study needs both stages, and 20 images a class so that some can be held out.")
        accuracy, count = float(last[0]), run_directory.read_run(out)["validation_images"]
        return accuracy, 1.96 * (accuracy * (1 - accuracy) / count) ** 0.5

    for percent in runner.list_steps(10, 20, 50, 100):
        yield Cell(str(percent), "after stage 1", partial(measure_cell, percent, "1", 0.5))
        yield Cell(str(percent), "stage 2, no jigsaws", partial(measure_cell, percent, "2", 0.0))
        yield Cell(str(percent), "stage 2, jigsaws", partial(measure_cell, percent, "2", 0.5))


# name -> (cells, what the rows are, whether they are steps along an axis)
_STUDIES: dict[str, tuple[Callable[[StudyRunner], Iterator[Cell]], str, bool]] = {
    "main": (_list_main_cells, "method", False),
    "ablations": (_list_ablation_cells, "method", False),
    "m-grid": (_list_m_grid_cells, "stage 2, m", True),
    "jigsaws": (_list_jigsaw_cells, "jigsaws per image", True),
    "shots": (_list_shot_cells, "shots", True),
    "low-shot": (_list_low_shot_cells, "method", False),
    "semi-supervised": (_list_semi_supervised_cells, "% labelled", True),
}


def run_study(name: str, settings: StudySettings, out: Location = STUDY_DIRECTORY) -> StudyTable:
    """Measures the cells that `out`/`name` does not hold yet, and writes the table and the plot there."""
    list_cells, row_title, is_line_plot = _STUDIES[name]
    runner = StudyRunner(settings, Path(out, name))
    cells = list(list_cells(runner))
    identity = {key: str(value) for key, value in asdict(settings).items() if key != "values"}
    if list_cells is not _list_semi_supervised_cells:
        identity["weights"] = run_directory.load_mean_pooled_backbone(runner.get_extractor(robust=True)).fingerprint[
            :16
        ]
    table = StudyTable(runner.directory, identity, row_title, is_line_plot)
    for number, cell in enumerate(cells, 1):
        logger.info("%d of %d: %s; %s", number, len(cells), cell.row, cell.column)
        table.fill_cell(cell)
    table.save_outputs()
    return table

"""A study's results: saved after each cell, so that a run can resume, and shown as a table and a plot."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import SelfJigError
from ..storage import describe_differences, read_record, write_atomically, write_record

FORMAT = 1
NETWORKS_DIRECTORY = "networks"


@dataclass(frozen=True)
class Cell:
    """`measure` gives an accuracy and half its 95% interval, as fractions."""

    row: str
    column: str
    measure: Callable[[], tuple[float, float]]


class StudyTable:
    """`row_title` heads the first column. With `is_line_plot`, the rows are steps along an axis."""

    def __init__(self, directory: Path, identity: dict[str, Any], row_title: str, is_line_plot: bool) -> None:
        self.directory, self._identity, self._row_title, self._is_line_plot = (
            directory,
            identity,
            row_title,
            is_line_plot,
        )
        self._record_path = directory / "results.json"
        stored = read_record(self._record_path, FORMAT) if self._record_path.exists() else {}
        self.results: dict[str, dict[str, list[float]]] = stored.get("results", {})
        has_results = self.results or (directory / NETWORKS_DIRECTORY).exists()
        if has_results and (changes := describe_differences(stored.get("settings", {}), identity)):
            raise SelfJigError(f"{directory} holds this study with other settings: {changes}. Choose another --out.")
        self._save_results()

    def fill_cell(self, cell: Cell) -> None:
        if cell.column not in self.results.get(cell.row, {}):
            measured = list(cell.measure())
            self.results.setdefault(cell.row, {})[cell.column] = measured
            self._save_results()

    def _save_results(self) -> None:
        write_record(self._record_path, FORMAT, {"settings": self._identity, "results": self.results})

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self.results.values() for column in row))

    def format_markdown(self) -> str:
        def format_cell(cell: list[float] | None) -> str:
            return f"{100 * cell[0]:.1f} ± {100 * cell[1]:.1f}" if cell else ""

        rows = [
            [name, *(format_cell(cells.get(column)) for column in self.columns)] for name, cells in self.results.items()
        ]
        rows = [[self._row_title, *self.columns], ["---"] * (len(self.columns) + 1), *rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("| " + " | ".join(map(str.ljust, row, widths, strict=True)) + " |" for row in rows)

    def save_outputs(self) -> None:
        """Writes table.md and plot.png."""
        from matplotlib.figure import Figure

        (self.directory / "table.md").write_text(self.format_markdown() + "\n", encoding="utf-8")
        figure = Figure(figsize=(8, 4.5), layout="constrained")
        axes = figure.subplots()
        for index, column in enumerate(self.columns):
            means, errors = 100 * np.array([cells.get(column, (np.nan, np.nan)) for cells in self.results.values()]).T
            x_values = np.arange(len(means)) + 0.4 * (index + 0.5) / len(self.columns) - 0.2
            axes.errorbar(
                x_values, means, errors, fmt="o-" if self._is_line_plot else "o", capsize=2, markersize=4, label=column
            )
        rotation, alignment = (0, "center") if self._is_line_plot else (30, "right")
        axes.set_xticks(range(len(self.results)), self.results, rotation=rotation, ha=alignment)
        axes.set(title=self.directory.name, xlabel=self._row_title, ylabel="accuracy (%), with 95% intervals")
        axes.grid(axis="y", alpha=0.3)
        figure.legend(loc="outside right upper")
        with write_atomically(self.directory / "plot.png") as temporary_path:
            figure.savefig(temporary_path, dpi=110)

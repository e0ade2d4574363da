"""The metrics of each epoch: a CSV file, TensorBoard logs and a plot."""

from pathlib import Path
from typing import Any

import tensorflow as tf

from ..data.csv_output import create_row_writer
from ..storage import write_atomically
from .run_directory import CURVES_FILE, HISTORY_FILE, LOG_DIRECTORY


def write_history(directory: Path, history: list[dict[str, Any]]) -> None:
    """Rewrites the history file, and appends the last row of `history` to the logs."""
    with write_atomically(directory / HISTORY_FILE) as temporary_path, temporary_path.open("w", newline="") as file:
        write_row = create_row_writer(file, history[-1])
        for row in history:
            write_row(row.values())
    writer = tf.summary.create_file_writer(str(directory / LOG_DIRECTORY))
    with writer.as_default(step=history[-1]["epoch"]):
        for name, value in history[-1].items():
            if isinstance(value, float):
                tf.summary.scalar(name, value)
    writer.close()


def plot_history(directory: Path, history: list[dict[str, Any]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.4), layout="constrained")
    epochs = [row["epoch"] for row in history]
    stage_2_epochs = [row["epoch"] for row in history if row["stage"] == 2]
    panels = {"Loss": ["loss"], "Accuracy": ["accuracy", "validation_accuracy"], "Rate of the last layer": ["rate"]}
    for axes, (title, names) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        for name in names:
            axes.plot(epochs, [row[name] for row in history], marker=".", label=name.replace("_", " "))
        if stage_2_epochs:
            axes.axvspan(stage_2_epochs[0] - 0.5, stage_2_epochs[-1] + 0.5, color="0.9", label="stage 2")
        axes.set(title=title, xlabel="epoch")
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.legend()
    with write_atomically(directory / CURVES_FILE) as temporary_path:
        figure.savefig(temporary_path, dpi=110)

"""Writes the fixtures of one release, through that release's public API only.

usage, in this directory:  PYTHONPATH=CHECKOUT_OF_THE_COMMIT python generate.py COMMIT

Fixtures are never regenerated. A release that adds a format gets a directory of its own.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
from PIL import Image

import selfjig_tf
from selfjig_tf import progress
from selfjig_tf.evaluation.studies import StudySettings, run_study

TRAINING = {"widths": (64, 8, 8, 16), "size": 24, "batch_size": 8, "epochs": 3, "robust_epochs": 1, "rate": 0.05}
COLORS = {"blue": (40, 40, 200), "green": (40, 200, 40), "red": (200, 40, 40)}
METHODS = ("baseline", "prototype", "self-training", "selfjig", "selfjig-base", "selfjig-graph")


def write_images():
    rng = np.random.default_rng(0)
    for name, color in COLORS.items():
        Path("images", name).mkdir(parents=True)
        for index in range(8):
            coarse = rng.normal(color, 70, (4, 4, 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(coarse.repeat(8, axis=0).repeat(8, axis=1)).save(f"images/{name}/{index}.png")


class InterruptingBar:
    """Interrupts training in its second epoch, after the first checkpoint."""

    def __init__(self, title, *_):
        self.remaining_steps = 5 if title == "Training" else float("inf")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def set_postfix_str(self, _):
        pass

    def update(self, _):
        self.remaining_steps -= 1
        if not self.remaining_steps:
            raise KeyboardInterrupt


def fit(extractor, method):
    support = sorted(Path("images").glob("*/0.png"))
    return selfjig_tf.SelfJigClassifier(extractor, method=method, cache=False, seed=3).fit(
        support, list(COLORS), "images"
    )


output_directory = Path(sys.argv[1])
run_directory = output_directory / "run"
if not Path("images").exists():
    write_images()
if output_directory.name == "38d802c":
    selfjig_tf.train_base("images", run_directory, **TRAINING)
    try:
        with progress.showing(InterruptingBar):
            selfjig_tf.train_base("images", output_directory / "unfinished", **TRAINING)
    except KeyboardInterrupt:
        pass
    fit(run_directory, "selfjig-graph").export(output_directory / "model")
    # A study needs 46 images per class.
    Path("novel.csv").write_text(
        "path,label\n"
        + "".join(f"{path},{path.parent.name}{copy}\n" for copy in "ab" for path in [*Path("images").glob("*/*")] * 6)
    )
    run_study("shots", StudySettings("novel.csv", run_directory, episodes=2, values=(1,)), output_directory / "studies")
    for path in output_directory.glob("studies/*/plot.png"):
        path.unlink()
else:
    selfjig_tf.train_base("images", run_directory, recipe="cpu", **{**TRAINING, "rate": 0.01})
    shutil.rmtree(run_directory / "plain")
models = {method: fit(run_directory, method) for method in METHODS}
predictions = {
    method: {
        "labels": model.predict("images").tolist(),
        "probabilities": model.predict_proba("images").astype(float).round(5).tolist(),
    }
    for method, model in models.items()
}
(output_directory / "predictions.json").write_text(json.dumps(predictions) + "\n")
for path in output_directory.glob("*/logs"):
    shutil.rmtree(path)
for pattern in ("*/curves.png", "*/.lock"):
    for path in output_directory.glob(pattern):
        path.unlink()

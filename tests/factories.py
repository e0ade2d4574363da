"""Synthetic data that tests share."""

import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from selfjig_tf.config import MethodSettings
from selfjig_tf.features.extractor import EmbeddedImages
from selfjig_tf.methods.augmenter import Augmenter
from selfjig_tf.methods.registry import create_method
from selfjig_tf.methods.task import FewShotTask
from selfjig_tf.serving.saved_model import Session
from selfjig_tf.training.recipes import Recipe

REFERENCE_DIRECTORY = Path(__file__).parent / "backbones/reference"
BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
BROWSER_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
COMMAND = [sys.executable, "-m", "selfjig_cli"]
TRAINING = {"widths": (64, 16, 16, 32), "size": 24, "batch_size": 8, "epochs": 3, "robust_epochs": 1, "rate": 0.05}
TRAINING["low_resolution_fraction"] = 0  # each resolution is traced anew; `cpu_recipe_result` has two
TRAINING_OPTIONS = ["--widths=64,16,16,32", "--size=24", "--batch-size=8", "--rate=0.05"]
RECIPE = Recipe(**TRAINING)
MUON_RECIPE = Recipe(**TRAINING, muon_decay=0.1, head_rate=0.01)
_COLORS = [
    (40, 40, 200),
    (40, 200, 40),
    (200, 40, 40),
    (200, 200, 40),
    (40, 200, 200),
    (200, 40, 200),
    (120, 120, 120),
]


def create_toy_image(class_index, rng):
    """Coarse noise around the class's color."""
    coarse = (np.array(_COLORS[class_index]) + rng.normal(0, 60, (4, 4, 3))).clip(0, 255).astype(np.uint8)
    return coarse.repeat(8, axis=0).repeat(8, axis=1)


def write_classes(root, names, count, seed=0):
    rng = np.random.default_rng(seed)
    for class_index, name in enumerate(names):
        (root / name).mkdir(parents=True)
        for index in range(count):
            Image.fromarray(create_toy_image(class_index, rng)).save(root / name / f"{index:02}.png")
    return root


def encode_image(image, image_format, **options):
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(buffer, image_format, **options)
    return buffer.getvalue()


def create_tiny_siglip(directory):
    """Random weights, and a tokenizer that knows three words."""
    shutil.copytree(REFERENCE_DIRECTORY / "siglip", directory)
    text, end = {"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": "<eos>", "type_id": 0}}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {
            "type": "WordLevel",
            "unk_token": "<pad>",
            "vocab": {"<pad>": 0, "<eos>": 1, "red": 2, "green": 3, "blue": 4},
        },
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [text, end],
            "pair": [text, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"<eos>": {"id": "<eos>", "ids": [1], "tokens": ["<eos>"]}},
        },
    }
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer))
    (directory / "tokenizer_config.json").write_text(json.dumps({"pad_token": "<pad>"}))
    return directory


def run_cpp_loader(version, paths):
    """The probabilities [N, C] from the loader that TF-Serving uses."""
    signature = Session(version).signatures["serving_default"]
    tensors = signature.inputs["images"].name, signature.outputs["probabilities"].name
    output = subprocess.check_output(
        [sys.executable, Path(__file__).with_name("c_loader.py"), version, *tensors, *paths]
    )
    return np.reshape(json.loads(output), (len(paths), -1))


class GaussianClasses:
    """Features of overlapping classes."""

    def __init__(self, class_count, seed=0, width=64, noise=1.3):
        self.rng, self.noise = np.random.default_rng(seed), noise
        self.centers = self.rng.normal(0.5, 1, (class_count, width))

    def sample(self, counts):
        labels = np.repeat(np.arange(len(counts)), counts)
        return self.rng.normal(self.centers[labels], self.noise).astype(np.float32), labels


def wrap_features(features, first_id=0):
    """Embedded images whose sources are their row indices."""
    indices = np.arange(len(features))
    digests = [int(first_id + index).to_bytes(8) for index in indices]
    return EmbeddedImages(indices.tolist(), features, digests, indices, [])


def create_task(support, labels, pool):
    return FewShotTask(wrap_features(support), labels, wrap_features(pool, len(support)), (support.shape[1],))


def fit_features(task, method="selfjig-graph", classifier=None):
    return create_method(MethodSettings(method, classifier, jigsaws=0)).fit(task, Augmenter(None))


def compute_accuracy(result, queries, query_labels):
    return np.mean(result.compute_scores(queries).argmax(axis=1) == query_labels)

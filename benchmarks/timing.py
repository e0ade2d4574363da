"""The photos, models and processes that the speed benchmarks time."""

import base64
import http.client
import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from selfjig_tf import SelfJigClassifier, SelfJigError
from selfjig_tf.arrays import group_indices_by_class
from selfjig_tf.backbones.registry import PRESETS
from selfjig_tf.data.datasets import read_data
from selfjig_tf.serving.predictor import Prediction

from .harness import COMMAND, DATA_DIRECTORY

_TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory()
SCRATCH_DIRECTORY = Path(_TEMPORARY_DIRECTORY.name)


@cache
def create_photos(count: int, is_large: bool = False) -> list[Path]:
    """A directory of trash photos (512 x 384) or, scaled up and given a sensor's noise, of 12-megapixel JPEGs."""
    directory = SCRATCH_DIRECTORY / f"photos-{count}-{is_large}"
    directory.mkdir()
    originals = read_data(DATA_DIRECTORY / "trash").paths
    if is_large:
        noise = np.random.default_rng(0).integers(-6, 7, (3000, 4000, 3), np.int16)
        for index, path in enumerate(originals[::120]):
            large = np.asarray(Image.open(path).resize((4000, 3000))) + noise
            Image.fromarray(large.clip(0, 255).astype(np.uint8)).save(
                SCRATCH_DIRECTORY / f"large-{index}.jpg", quality=90
            )
        originals = sorted(SCRATCH_DIRECTORY.glob("large-*.jpg"))
    return [
        Path(shutil.copy(originals[index % len(originals)], directory / f"{index:06}.jpg")) for index in range(count)
    ]


@cache
def export_model(extractor: str, size: int | None = None) -> Path:
    data = read_data(DATA_DIRECTORY / "trash")
    first = [rows[0] for rows in group_indices_by_class(data.targets)]
    model = SelfJigClassifier(extractor, size=size).fit(data.select(first).paths, data.classes, data.paths[1::4])
    return model.export(SCRATCH_DIRECTORY / f"{extractor}-{size}").parent


def export_plain_keras(extractor: str) -> Path:
    """keras-hub's network behind the usual decode and resize, with a dense head and the outputs that clients read."""
    import keras
    import keras_hub
    import tensorflow as tf

    shape = {"image_shape": (224, 224, 3)} if extractor.startswith("dinov2") else {}
    backbone, pixels = (
        keras_hub.models.Backbone.from_preset(f"hf://{PRESETS[extractor].repository}", **shape),
        keras.Input((224, 224, 3)),
    )
    features = backbone({"images": pixels})[:, 0] if shape else keras.ops.mean(backbone(pixels), (1, 2))
    model = keras.Model(pixels, keras.layers.Dense(6, "softmax")(features))

    def classify_files(images: tf.Tensor) -> dict[str, tf.Tensor]:
        def decode_file(data: tf.Tensor) -> tf.Tensor:
            return tf.image.resize(tf.io.decode_jpeg(data, 3), (224, 224), antialias=True) / 127.5 - 1

        results = model(tf.map_fn(decode_file, images, fn_output_signature=tf.float32))
        return {
            "probabilities": results,
            "unknown": results[:, 0] < 0,
            "classes": tf.tile([list("abcdef")], [tf.shape(results)[0], 1]),
        }

    archive, directory = keras.export.ExportArchive(), SCRATCH_DIRECTORY / f"plain-{extractor}"
    archive.add_endpoint("serving_default", classify_files, [tf.TensorSpec([None], tf.string, "images")])
    archive.write_out(str(directory / "1"), verbose=False)
    return directory


@contextmanager
def run_server(directory: Path) -> Iterator[tuple[dict[str, str], int]]:
    """The address of each protocol, and the process id, of `selfjig serve` on free loopback ports."""
    with subprocess.Popen(
        [*COMMAND, "serve", directory, "--port=0", "--rest-port=0"],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    ) as server:
        try:
            yield (
                {"gRPC": server.stdout.readline().split()[-1], "REST": server.stdout.readline().split("/")[2]},
                server.pid,
            )
        finally:
            server.terminate()


def measure_command(*command: object, **environment: str) -> tuple[float, float]:
    """The seconds and peak megabytes of a whole command."""
    start_time, peak_megabytes = time.perf_counter(), 0.0
    redirections = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command)), env=os.environ | environment, **redirections) as process:
        while process.poll() is None:
            peak_megabytes = max(peak_megabytes, read_megabytes(process.pid, "VmHWM"))
            time.sleep(0.01)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - start_time, peak_megabytes


def read_megabytes(pid: int, field_name: str = "VmRSS") -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith(field_name)) / 1024


def write_table(name: str, paths: list[str], labels: list[str]) -> Path:
    rows = "".join(f"{path},{label}\n" for path, label in zip(paths, labels, strict=True))
    (SCRATCH_DIRECTORY / name).write_text("path,label\n" + rows)
    return SCRATCH_DIRECTORY / name


class RestClient:
    """`stream` as on `Client`, with one image for each request over one connection."""

    def __init__(self, address: str) -> None:
        self._connection = http.client.HTTPConnection(address)

    def __enter__(self) -> RestClient:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()

    def stream(self, files: list[bytes]) -> Iterator[Prediction]:
        for file in files:
            body = json.dumps({"instances": [{"b64": base64.b64encode(file).decode()}]}).encode()
            self._connection.request("POST", "/v1/models/selfjig:predict", body)
            response = self._connection.getresponse()
            content = json.load(response)
            if response.status not in (200, 400):
                raise SelfJigError(content["error"])
            yield Prediction(error=content.get("error"))

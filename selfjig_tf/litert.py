"""LiteRT, which runs a forward pass faster on a CPU than TensorFlow does. Only conversion imports TensorFlow."""

import contextlib
import io
import os
import queue
import threading
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from .concurrency import CPU_COUNT
from .storage import LITERT_DIRECTORY, evict_cached_directories, get_cache_directory, get_cached_directory

# Each interpreter holds its own packed copy of the weights.
MAX_INTERPRETERS = min(CPU_COUNT, 4)
FORWARD_VERSION = 1  # increment when a forward pass or its folded weights change
_MAX_CACHED_MODELS = 16
_MODEL_FILE = "extractor.tflite"


def convert_function(function: Any, owner: Any, int8: bool = False) -> bytes:
    """A concrete function of static shapes as a .tflite file. `owner` is a `tf.Module` with its variables."""
    import tensorflow as tf

    converter = tf.lite.TFLiteConverter.from_concrete_functions([function], owner)
    converter.optimizations = [tf.lite.Optimize.DEFAULT] * int8
    with contextlib.redirect_stdout(io.StringIO()):
        return converter.convert()


def find_cached_model(key: str) -> Path | None:
    path = get_cache_directory() / _get_cache_name(key) / _MODEL_FILE
    return path if os.path.exists(path) else None


def get_cached_model(key: str, convert: Callable[[], bytes]) -> Path:
    """The file with the result of `convert`, which runs on first use of `key`."""
    directory = get_cached_directory(_get_cache_name(key), lambda path: (path / _MODEL_FILE).write_bytes(convert()))
    evict_cached_directories(directory, _MAX_CACHED_MODELS)
    return directory / _MODEL_FILE


def _get_cache_name(key: str) -> str:
    return f"{LITERT_DIRECTORY}/{FORWARD_VERSION}-{version('tensorflow')}-{key[:32]}"


class LiteModel:
    """A .tflite file whose one signature takes `images` [1, size, size, 3]. It is thread-safe.

    A call that is alone uses every core. Concurrent calls share the cores, which wastes less time between ops.
    """

    def __init__(self, path: Path) -> None:
        self._content = path.read_bytes()
        self._idle: dict[int, queue.SimpleQueue[Any]] = {}
        self._slots, self._lock, self._call_count = threading.Semaphore(MAX_INTERPRETERS), threading.Lock(), 0

    def __call__(self, pixels: np.ndarray, is_bulk: bool = False) -> dict[str, np.ndarray]:
        """The outputs for `pixels` [N, size, size, 3]. `is_bulk` says that concurrent calls will follow."""
        with self._lock:
            self._call_count += 1
        try:
            with self._slots:
                rows = [self._run_image(image, is_bulk or self._call_count > 1) for image in pixels]
        finally:
            with self._lock:
                self._call_count -= 1
        return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}

    def _run_image(self, image: np.ndarray, is_shared: bool) -> dict[str, np.ndarray]:
        from ai_edge_litert.interpreter import Interpreter

        thread_count = CPU_COUNT // MAX_INTERPRETERS if is_shared else CPU_COUNT
        idle = self._idle.setdefault(thread_count, queue.SimpleQueue())
        try:
            runner = idle.get_nowait()
        except queue.Empty:
            runner = Interpreter(model_content=self._content, num_threads=thread_count).get_signature_runner()
        outputs = runner(images=image[None])
        idle.put(runner)
        return outputs

"""The fastest way to run a backbone on this machine, derived from its one forward pass."""

import itertools
import queue
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from ..backbones.base import Backbone
from ..concurrency import CPU_COUNT, cache_once
from ..devices import list_gpus
from ..errors import ImageError
from ..images.batch_loading import load_batch
from ..images.loading import load_pixels_or_error
from ..litert import MAX_INTERPRETERS, LiteModel, convert_function, get_cached_model

_PIXELS_PER_CPU_BATCH, _PIXELS_PER_GPU_BATCH = 2 * 224 * 224, 128 * 224 * 224


class Runtime(Protocol):
    """`worker_count` threads may call it at once, with up to `batch_size` images each, after `prepare`.

    Likewise, `loader_count` threads call `load_images` with up to `loading_batch_size` images each.
    """

    precision: str
    batch_size: int
    worker_count: int
    loading_batch_size: int
    loader_count: int

    def prepare(self) -> None: ...

    def load_images(self, contents: Iterable[bytes | np.ndarray]) -> list[np.ndarray | ImageError]:
        """The network's input for each result of `read_source`."""

    def __call__(self, pixels: np.ndarray, is_bulk: bool) -> np.ndarray:
        """uint8 [N, size, size, 3] to float32 [N, D]."""


def create_runtime(backbone: Backbone) -> Runtime:
    gpus = list_gpus()
    return DeviceRuntime(backbone, gpus) if gpus else LiteRuntime(backbone)


def create_weight_module(backbone: Backbone) -> tf.Module:
    """Its `weights` are the folded weights, as variables."""
    module = tf.Module()
    folded_weights = backbone.fold_weights(backbone.weights)
    module.weights = {name: tf.Variable(value, trainable=False) for name, value in folded_weights.items()}
    return module


def trace_forward(backbone: Backbone, module: tf.Module, batch_size: int | None) -> Any:
    """The function from `images`, uint8 [batch_size, size, size, 3], to `features` [batch_size, D]."""
    function = tf.function(
        lambda images: {"features": backbone.compute_features(module.weights, images)}, autograph=False
    )
    return function.get_concrete_function(
        tf.TensorSpec([batch_size, backbone.size, backbone.size, 3], tf.uint8, "images")
    )


class LiteRuntime:
    """LiteRT on the CPU. The conversion takes a few seconds, and is cached."""

    precision = "float32"
    worker_count = MAX_INTERPRETERS
    loading_batch_size, loader_count = 1, CPU_COUNT

    def __init__(self, backbone: Backbone) -> None:
        self._backbone = backbone
        self._model: Any = None
        self.batch_size = min(32, max(2, _PIXELS_PER_CPU_BATCH // backbone.size**2))

    def prepare(self) -> None:
        def convert() -> bytes:
            module = create_weight_module(self._backbone)
            return convert_function(trace_forward(self._backbone, module, 1), module)

        self._model = self._model or LiteModel(get_cached_model(self._backbone.fingerprint, convert))

    def load_images(self, contents: Iterable[bytes | np.ndarray]) -> list[np.ndarray | ImageError]:
        return [load_pixels_or_error(content, self._backbone.decode_spec) for content in contents]

    def __call__(self, pixels: np.ndarray, is_bulk: bool) -> np.ndarray:
        return self._model(pixels, is_bulk)["features"]


class DeviceRuntime:
    """Float16 on each of `devices`. A batch that overflows is computed again in float32.

    Compiling takes longer than a small job does, so XLA takes over after `uncompiled_batch_count` full batches.
    """

    precision = "float16"
    loader_count = min(CPU_COUNT * 3 // 2, 32)  # each also waits for the device, and holds its images
    uncompiled_batch_count = 64

    def __init__(self, backbone: Backbone, devices: Sequence[str]) -> None:
        self._backbone, self._resizing_devices = backbone, itertools.cycle(devices)
        self._copy_weights, self._trace_forward = cache_once(self._create_weights), cache_once(self._create_function)
        self._full_batch_indices = itertools.count()
        self.batch_size = min(1024, max(1, _PIXELS_PER_GPU_BATCH // backbone.size**2))
        self.loading_batch_size = max(1, min(32, self.batch_size // 4))
        self.worker_count = 2 * len(devices)  # one batch is copied while another runs
        self._idle_devices: queue.SimpleQueue[str] = queue.SimpleQueue()
        for device in itertools.chain(devices, devices):
            self._idle_devices.put(device)

    def prepare(self) -> None:
        """Each device gets its weights on first use, so a small job loads only one."""

    def load_images(self, contents: Iterable[bytes | np.ndarray]) -> list[np.ndarray | ImageError]:
        return load_batch(contents, self._backbone.decode_spec, next(self._resizing_devices))

    def __call__(self, pixels: np.ndarray, is_bulk: bool) -> np.ndarray:
        # Tracing, and cuDNN's search for kernels, are repeated for each shape, so there are only three.
        count = len(pixels)
        padded_count = next(size for size in (1, self.batch_size // 8, self.batch_size, count) if size >= count)
        padded = pixels if count == padded_count else pixels[np.minimum(np.arange(padded_count), count - 1)]
        is_full = is_bulk and padded_count == self.batch_size
        use_xla = is_full and next(self._full_batch_indices) >= self.uncompiled_batch_count
        device = self._idle_devices.get()
        try:
            with tf.device(device):
                for dtype in (tf.float16, tf.float32):
                    features = self._trace_forward(device, dtype, use_xla)(padded).numpy()[:count]
                    if np.isfinite(features).all():
                        break
        finally:
            self._idle_devices.put(device)
        return features

    def _create_weights(self, device: str, dtype: tf.DType) -> dict[str, tf.Variable]:
        folded_weights = self._backbone.folded_weights
        with tf.device(device):
            return {name: tf.Variable(tf.cast(value, dtype), trainable=False) for name, value in folded_weights.items()}

    def _create_function(self, device: str, dtype: tf.DType, use_xla: bool) -> Any:
        backbone, weights = self._backbone, self._copy_weights(device, dtype)
        return tf.function(
            lambda pixels: backbone.compute_features(weights, pixels), jit_compile=use_xla, autograph=False
        )

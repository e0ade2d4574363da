"""Which GPUs TensorFlow can use, and why it cannot use one that is present."""

import contextlib
import ctypes
import os
from functools import cache
from importlib.util import find_spec

from .concurrency import CPU_COUNT


@cache
def list_gpus() -> tuple[str, ...]:
    """The names of the visible GPUs. Each takes memory as it needs it, instead of all at once."""
    import tensorflow as tf

    gpus = tf.config.get_visible_devices("GPU")
    with contextlib.suppress(RuntimeError, ValueError):  # the calling program has initialized or configured them
        for gpu in gpus:
            tf.config.experimental.set_memory_growth(gpu, True)
    return tuple(f"GPU:{index}" for index in range(len(gpus)))


@cache
def get_gpu_memory_bytes() -> int:
    """The memory that TensorFlow may take on the smallest visible GPU."""
    import tensorflow as tf

    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        return min(device.memory_limit_bytes for device in session.list_devices() if device.device_type == "GPU")


def describe_devices() -> str:
    """One line that names the devices in use."""
    import tensorflow as tf

    if list_gpus():
        details = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
        return f"Device: {', '.join(each.get('device_name', 'GPU') for each in details)}."
    return f"Device: CPU, {CPU_COUNT} core{'s' * (CPU_COUNT > 1)}." + _explain_unused_gpu(tf.test.is_built_with_cuda())


def _explain_unused_gpu(is_built_with_cuda: bool) -> str:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return ""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return " CUDA_VISIBLE_DEVICES hides the GPUs."
    if status := driver.cuInit(0):
        return f" The NVIDIA driver gives no GPU (CUDA error {status}). Check `nvidia-smi` and CUDA_VISIBLE_DEVICES."
    if not is_built_with_cuda:
        cause = "this TensorFlow was built without CUDA"
    elif not (find_spec("nvidia") and find_spec("nvidia.cudnn")):
        cause = "the CUDA libraries are not installed"
    else:
        return " The NVIDIA GPU is not used, because its CUDA libraries do not load. SELFJIG_DEBUG=1 shows why."
    return f" The NVIDIA GPU is not used, because {cause}. `pip install -e '.[gpu]'` in the repository fixes that."

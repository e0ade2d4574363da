"""Whether TensorFlow uses oneDNN's CPU kernels, and with which instructions."""

import os
import platform
import sys
from functools import cache
from pathlib import Path

_VARIABLE = "TF_ENABLE_ONEDNN_OPTS"
_DEFAULT_ON_FLAGS = {"avx512_vnni", "avx512_bf16", "avx_vnni", "amx_tile"}


def enable_onednn() -> None:
    """TensorFlow leaves oneDNN off on AVX2 CPUs, where training is faster with it. It reads the variable on import."""
    if platform.machine() == "x86_64" and "tensorflow" not in sys.modules:
        os.environ.setdefault(_VARIABLE, "1")


def is_onednn_enabled() -> bool:
    return os.environ.get(_VARIABLE, "1" if _read_cpu_flags() & _DEFAULT_ON_FLAGS else "0") != "0"


def has_avx512(flag: str = "avx512f") -> bool:
    """Whether the CPU has `flag`, and ONEDNN_MAX_CPU_ISA does not exclude AVX-512."""
    return flag in _read_cpu_flags() and not os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper().startswith("AVX2")


@cache
def _read_cpu_flags() -> set[str]:
    path = Path("/proc/cpuinfo")
    return set(path.read_text().split()) if path.exists() else set()

import ctypes
from types import SimpleNamespace

import pytest

from selfjig_tf import devices
from selfjig_tf.backbones.registry import load_backbone
from tests.factories import RECIPE, REFERENCE_DIRECTORY


@pytest.mark.parametrize(
    ("status", "visible", "expected"),
    [(0, None, "[gpu]"), (100, None, "CUDA error 100"), (100, "-1", "CUDA_VISIBLE_DEVICES hides")],
)
def test_an_unused_nvidia_driver_is_explained(monkeypatch, status, visible, expected):
    monkeypatch.setattr(devices, "list_gpus", tuple)
    monkeypatch.setattr(devices, "find_spec", lambda _: None)
    monkeypatch.setattr(devices, "ctypes", SimpleNamespace(CDLL=lambda _: SimpleNamespace(cuInit=lambda _: status)))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "0")
    assert expected in devices.describe_devices()


def test_without_a_driver_the_line_names_only_the_cpu(monkeypatch):
    monkeypatch.setattr(devices, "list_gpus", tuple)
    monkeypatch.setattr(devices, "ctypes", SimpleNamespace(CDLL=lambda _: ctypes.CDLL("missing-driver.so")))
    assert devices.describe_devices().removesuffix(".").removesuffix("s").endswith("core")


def test_the_gpu_benchmark_runs_on_a_cpu(monkeypatch, toy_directory):
    from benchmarks import gpu

    monkeypatch.setattr(gpu, "load_backbone", lambda *_: load_backbone(REFERENCE_DIRECTORY / "siglip"))
    monkeypatch.setattr(gpu, "create_recipe", lambda *_, **__: RECIPE)
    paths = sorted(toy_directory.glob("red/0[0-3].png"))
    for measure in (gpu.measure_training, gpu.measure_adapting, gpu.measure_embedding):
        assert measure(paths, 2, 1) > 0

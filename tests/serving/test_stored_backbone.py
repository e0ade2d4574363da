import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import selfjig_tf
from selfjig_tf.features import runtimes
from selfjig_tf.serving import saved_model
from tests.factories import REFERENCE_DIRECTORY


def simulate_gpu(monkeypatch):
    for module in (runtimes, saved_model):
        monkeypatch.setattr(module, "list_gpus", lambda: ("CPU:0",))
    monkeypatch.setattr(runtimes, "_PIXELS_PER_GPU_BATCH", 8 * 32 * 32)


@pytest.mark.parametrize("is_joined", [False, True])
def test_a_model_predicts_in_16_bits_on_a_device_as_on_the_cpu(monkeypatch, toy_directory, tiny_extractor, is_joined):
    extractor = f"{REFERENCE_DIRECTORY / 'siglip'}+{tiny_extractor}" if is_joined else tiny_extractor
    labeled, files = sorted(toy_directory.glob("*/00.png")), sorted(toy_directory.glob("*/1*.png"))
    classifier = selfjig_tf.SelfJigClassifier(extractor).fit(labeled, list("bgr"), unlabeled=toy_directory)
    version, expected = classifier.export("model"), classifier.predict_proba(files)
    simulate_gpu(monkeypatch)
    model = selfjig_tf.load(version)
    assert model._session.gpu_extractor.runtime.precision == "float16"
    broken, *predictions = model.stream([b"broken", *files])
    assert "not an image" in broken.error
    np.testing.assert_allclose([each.probabilities for each in predictions], expected, atol=0.02)
    served = model._session.run_signature("serving_default", list(map(Path.read_bytes, files)), ["probabilities"])
    np.testing.assert_allclose(served["probabilities"], expected, atol=0.02)


def test_a_version_with_another_forward_pass_runs_its_own_graph(
    monkeypatch, exported_version, fitted_classifier, red_png
):
    path = shutil.copytree(exported_version, Path("1")) / "assets.extra/extractor.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"forward_version": 0}))
    simulate_gpu(monkeypatch)
    model = selfjig_tf.load("1")
    assert model._session.gpu_extractor is None
    np.testing.assert_allclose(model.predict_proba([red_png]), fitted_classifier.predict_proba([red_png]), atol=1e-3)

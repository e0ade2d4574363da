from dataclasses import replace

import numpy as np

from selfjig_tf.backbones.registry import load_backbone
from selfjig_tf.features.runtimes import DeviceRuntime


def test_a_batch_that_overflows_float16_is_computed_in_float32(tiny_extractor):
    backbone = load_backbone(tiny_extractor)
    scales = {name: value * 10 for name, value in backbone.weights.items() if name.endswith("/scale")}
    backbone = replace(backbone, weights=backbone.weights | scales)
    pixels = np.random.default_rng(0).integers(256, size=(1, 24, 24, 3), dtype=np.uint8)
    expected = backbone.compute_features(backbone.folded_weights, pixels).numpy()
    assert expected.max() > np.finfo(np.float16).max
    np.testing.assert_allclose(DeviceRuntime(backbone, ["CPU:0"])(pixels, False), expected, atol=1e-4 * expected.max())

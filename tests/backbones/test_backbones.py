import dataclasses
import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import keras
import keras_hub
import numpy as np
import pytest

from selfjig_tf.backbones.base import IMAGENET, Preprocessing
from selfjig_tf.backbones.dinov2 import DinoV2
from selfjig_tf.backbones.registry import PRESETS, load_backbone
from selfjig_tf.backbones.resnet import ResNet
from selfjig_tf.errors import SelfJigError
from selfjig_tf.features.extractor import Extractor
from selfjig_tf.training.distribution import detect_distribution
from selfjig_tf.training.models import KerasResNet
from tests.factories import RECIPE, TRAINING

PIXELS = np.random.default_rng(0).integers(256, size=(3, 56, 56, 3), dtype=np.uint8)


def perturb_weights(model):
    """Fresh layers have scales of 1 and shifts of 0, which would hide mistakes in folding them."""
    rng = np.random.default_rng(1)
    for weight in model.weights:
        if weight.ndim == 1 or "bias" in weight.name:
            weight.assign(weight.numpy() + rng.uniform(0, 0.3, weight.shape))
    return model


def find_snapshot(name):
    preset = PRESETS[name]
    return os.path.dirname(
        huggingface_hub.try_to_load_from_cache(preset.repository, "config.json", revision=preset.revision)
    )


def embed_last_block(network):
    return Extractor(network).embed(list(PIXELS)).features[:, -network.feature_dims[-1] :]


@pytest.mark.parametrize("arch", ["resnet10", "resnet18", "resnet50"])
def test_a_trained_resnet_runs_as_in_keras(arch):
    backbone = perturb_weights(
        KerasResNet(dataclasses.replace(RECIPE, arch=arch, size=56), detect_distribution(mixed_precision=False))
    )
    np.testing.assert_allclose(embed_last_block(backbone.to_backbone()), backbone(PIXELS), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("flip", [True, False])
def test_the_rich_readout_is_a_root_mean_square_and_mirrors_only_if_training_did(flip):
    recipe = dataclasses.replace(RECIPE, size=47, flip=flip, rms_pooling=True)
    backbone = perturb_weights(KerasResNet(recipe, detect_distribution(mixed_precision=False)))
    network = backbone.to_backbone()
    views = [backbone.resnet(IMAGENET.standardize(view)) for view in (PIXELS, PIXELS[:, :, ::-1])[: 1 + flip]]
    assert network.size == 56
    np.testing.assert_allclose(
        embed_last_block(network), np.square(views).mean(axis=(0, 2, 3)) ** 0.5, rtol=1e-3, atol=1e-3
    )


def test_a_published_resnet_runs_as_in_keras_hub():
    model = perturb_weights(
        keras_hub.models.ResNetBackbone([64], [7], [64, 16, 32], [2, 2, 2], [1, 2, 2], "basic_block")
    )
    network = dataclasses.replace(ResNet.convert_keras_model(model), size=56)
    assert network.feature_dims == (16, 32)
    np.testing.assert_allclose(
        embed_last_block(network), keras.ops.mean(model(IMAGENET.standardize(PIXELS)), (1, 2)), rtol=1e-3, atol=1e-4
    )


def test_dinov2_runs_as_in_keras_hub():
    model = keras_hub.models.DINOV2Backbone(
        14, 6, 32, 4, 64, image_shape=(56, 56, 3), position_embedding_shape=(56, 56)
    )
    embeddings = perturb_weights(model).get_layer("embeddings")
    for table in (embeddings.position_embeddings, embeddings.interpolated_position_embeddings):
        table.assign(np.random.default_rng(2).normal(size=table.shape))
    network = dataclasses.replace(DinoV2.convert_keras_model(model), size=56)
    np.testing.assert_allclose(
        embed_last_block(network), model({"images": IMAGENET.standardize(PIXELS)})[:, 0], atol=1e-4
    )
    tokens, patch_means = embeddings(IMAGENET.standardize(PIXELS)), []
    for index, layer in enumerate(model.get_layer("encoder").layers):
        if index in (3, 4):
            patch_means.append(np.mean(keras.layers.LayerNormalization(epsilon=1e-6)(tokens)[:, 1:], axis=1))
        tokens = layer(tokens)
    np.testing.assert_allclose(
        Extractor(network).embed(list(PIXELS)).features[:, :64], np.hstack(patch_means), atol=1e-4
    )
    with pytest.raises(SelfJigError, match="multiple of 14"):
        embed_last_block(dataclasses.replace(network, size=64))


def test_the_default_extractor_matches_keras_hub_on_its_real_weights(load_published):
    network = load_published("dinov2-small", 56)
    model = keras_hub.models.Backbone.from_preset(find_snapshot("dinov2-small"), image_shape=(56, 56, 3))
    np.testing.assert_allclose(
        embed_last_block(network), model({"images": IMAGENET.standardize(PIXELS)})[:, 0], atol=5e-3
    )


def test_a_local_directory_of_published_weights_is_the_same_network(load_published):
    network = load_published("resnet18")
    directory = find_snapshot("resnet18")
    assert load_backbone(directory).fingerprint == network.fingerprint


def test_without_network_or_copy_the_message_says_what_to_do(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", "empty")
    with pytest.raises(SelfJigError, match="put them in a directory"):
        load_backbone("resnet50")


def test_a_saved_network_comes_back_and_a_newer_format_is_refused(tiny_extractor, tmp_path):
    load_backbone(tiny_extractor).save(tmp_path)
    assert (
        load_backbone(tmp_path).fingerprint
        == load_backbone(tiny_extractor).fingerprint
        != load_backbone(tiny_extractor, 32).fingerprint
    )
    record = tmp_path / "extractor.json"
    record.write_text(json.dumps({**json.loads(record.read_text()), "format": 1}))
    assert load_backbone(tmp_path).fingerprint == load_backbone(tiny_extractor).fingerprint
    record.write_text(json.dumps({**json.loads(record.read_text()), "format": 99}))
    with pytest.raises(SelfJigError, match="Upgrade"):
        load_backbone(tmp_path)


def test_published_weights_use_their_own_preprocessing_and_keep_it_when_saved(load_published):
    preset_backbone, snapshot = load_published("resnet18", 32), Path(find_snapshot("resnet18"))
    config = json.loads((snapshot / "config.json").read_text())
    config["pretrained_cfg"] |= {"mean": [0.5] * 3, "std": [0.25] * 3, "interpolation": "bicubic"}
    Path("config.json").write_text(json.dumps(config))
    Path("model.safetensors").symlink_to(snapshot / "model.safetensors")
    load_backbone(".", 32).save(Path("saved"))
    backbone = load_backbone("saved")
    assert backbone.preprocessing == Preprocessing((0.5,) * 3, (0.25,) * 3, "bicubic")
    bilinear = dataclasses.replace(backbone, preprocessing=Preprocessing((0.5,) * 3, (0.25,) * 3))
    variants = (preset_backbone, bilinear, backbone)
    assert len({variant.fingerprint for variant in variants}) == 3
    assert np.abs(np.diff(list(map(embed_last_block, variants)), axis=0)).max(axis=(1, 2)).min() > 0.01


def test_a_hub_name_takes_a_revision_and_reads_the_image_processor(load_published):
    backbone = load_published(f"hf://facebook/dinov2-small@{PRESETS['dinov2-small'].revision}")
    assert backbone.preprocessing == Preprocessing(interpolation="bicubic")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"architecture": "resnetv2_50"}, "Pre-activation"),
        ({"architecture": "resnet50", "model_args": {"act_layer": "silu"}}, "act_layer"),
        ({"architecture": "resnet50", "model_args": {"output_stride": 16}}, "output_stride"),
        ({"architecture": "resnet50", "model_args": {"aa_layer": "blur"}}, "aa_layer"),
        ({"model_type": "dinov2", "hidden_act": "relu"}, "hidden_act"),
        ({"model_type": "siglip", "vision_config": {"hidden_act": "relu"}}, "hidden_act"),
        ({"model_type": "siglip2"}, "fixed resolution"),
        ({"model_type": "vit"}, "Received: vit"),
    ],
)
def test_a_variant_with_another_forward_pass_is_refused_by_name(config, cause):
    Path("config.json").write_text(json.dumps(config))
    with pytest.raises(SelfJigError, match=cause):
        load_backbone(".")


def test_a_gated_model_asks_for_a_login(monkeypatch):
    def raise_gated(*_, **__):
        raise huggingface_hub.errors.GatedRepoError.__new__(huggingface_hub.errors.GatedRepoError)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", raise_gated)
    with pytest.raises(SelfJigError, match="hf auth login"):
        load_backbone("hf://owner/gated")


def test_one_image_gives_the_features_that_it_has_in_a_batch(tiny_extractor):
    extractor = Extractor(load_backbone(tiny_extractor))
    single, batch = (extractor.embed(list(images)).features for images in (PIXELS[:1], PIXELS))
    np.testing.assert_allclose(single, batch[:1], atol=1e-5)


def test_no_convolution_runs_in_onednns_reference_kernel(exported_version, toy_directory):
    released_model = Path(__file__).parents[1] / "released/38d802c/model"
    script = f"""
import selfjig_tf
image = {str(toy_directory / "red/00.png")!r}
for directory in {[str(exported_version), str(released_model)]}:
    selfjig_tf.load(directory).predict([image])
base = selfjig_tf.train_base({str(toy_directory)!r}, "base", **{TRAINING | {"epochs": 1, "robust_epochs": 0}})
model = selfjig_tf.SelfJigClassifier(base.extractor, jigsaws=0, cache=False)
model.fit([image, image.replace("/red/", "/blue/")], [0, 1]).predict([image])
"""
    environment = os.environ | {"ONEDNN_VERBOSE": "1", "ONEDNN_MAX_CPU_ISA": "AVX2"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    kernels = {line.split(",convolution,")[1].split(",")[0] for line in output.splitlines() if ",convolution," in line}
    assert kernels or platform.machine() != "x86_64"
    assert "ref:any" not in kernels

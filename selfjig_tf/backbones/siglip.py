"""SigLIP and SigLIP 2 at a fixed resolution: the image tower, from transformers' checkpoints."""

import json
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import safetensors
import tensorflow as tf

from .base import Preprocessing, Preset, Weights, require_config_values
from .transformer import LAYER_NORM_EPSILON, Transformer
from .vit import VisionTransformer

_PREPROCESSING = Preprocessing((0.5,) * 3, (0.5,) * 3)
_TOWER_DEFAULTS = {"num_hidden_layers": 12, "num_attention_heads": 12, "patch_size": 16, "image_size": 224}
_LAYER_NAMES = {"norm1": "layer_norm1", "norm2": "layer_norm2", "fc1": "mlp.fc1", "fc2": "mlp.fc2"}
_LAYER_NAMES |= {name: f"self_attn.{name[0]}_proj" for name in ("query", "key", "value")}
_LAYER_NAMES |= {"attention_output": "self_attn.out_proj"}


class SigLip(VisionTransformer):
    """The pooled token is in the space of the text tower's embeddings."""

    family = "siglip"
    approximate_gelu = True
    presets: ClassVar = {
        "siglip2-base": Preset(
            "google/siglip2-base-patch16-224", "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2", _PREPROCESSING, 1535
        ),
        "siglip-base": Preset(
            "google/siglip-base-patch16-224",
            "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
            Preprocessing(_PREPROCESSING.mean, _PREPROCESSING.std, "bicubic"),
            815,
        ),
    }

    @classmethod
    def accepts_config(cls, config: dict[str, Any]) -> bool:
        if config.get("model_type") != "siglip":
            return False
        supported = {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": LAYER_NORM_EPSILON, "num_channels": 3}
        for tower in ("vision_config", "text_config"):
            require_config_values(config.get(tower, {}), supported | {"vision_use_head": True})
        return True

    @classmethod
    def convert_published(cls, directory: Path) -> Self:
        config, checkpoint = read_tower_config(directory, "vision"), Checkpoint(directory, "vision_model.")
        block_count = config["num_hidden_layers"]
        weights = checkpoint.read_blocks(block_count) | checkpoint.read_layer("patches", "embeddings.patch_embedding")
        weights["positions"] = checkpoint.read_array("embeddings.position_embedding.weight")
        # The attention pooling head is stored as one more block, whose query is a constant.
        head_layers = {"norm1": "post_layernorm", "attention_output": "head.attention.out_proj"}
        head_layers |= {"norm2": "head.layernorm", "fc1": "head.mlp.fc1", "fc2": "head.mlp.fc2"}
        for layer, source in head_layers.items():
            weights |= checkpoint.read_layer(f"{block_count}/{layer}", source)
        kernels, biases = (
            np.split(checkpoint.read_array(f"head.attention.in_proj_{name}"), 3) for name in ("weight", "bias")
        )
        weights["pooling_query"] = checkpoint.read_array("head.probe")[0] @ kernels[0].T + biases[0]
        for layer, kernel, bias in zip(("key", "value"), kernels[1:], biases[1:], strict=True):
            weights |= {f"{block_count}/{layer}/kernel": kernel.T, f"{block_count}/{layer}/bias": bias}
        layout = {"blocks": block_count, "heads": config["num_attention_heads"], "patch": config["patch_size"]}
        layout["patch_features"] = [block_count // 2, block_count * 2 // 3]
        return cls(config["image_size"] // config["patch_size"] * config["patch_size"], layout, weights)

    @property
    def pooling_block(self) -> int:
        return self.layout["blocks"]

    def fold_weights(self, weights: Weights) -> dict[str, tf.Tensor]:
        query = weights["pooling_query"]
        scale = (query.shape[1] // self.layout["heads"]) ** -0.5
        return super().fold_weights(weights) | {"pooling_query": tf.multiply(query, scale)}

    def pool_tokens(self, transformer: Transformer, tokens: tf.Tensor, normed: tf.Tensor) -> tuple[tf.Tensor, ...]:
        block, queries = self.pooling_block, transformer.split_heads(transformer.weights["pooling_query"], 1)
        attention, values = transformer.attend(block, queries, normed)
        return transformer.apply_mlp(block, transformer.mix_values(block, attention, values)), attention, values


def read_tower_config(directory: Path, tower: str) -> dict[str, Any]:
    return _TOWER_DEFAULTS | json.loads((directory / "config.json").read_bytes()).get(f"{tower}_config", {})


class Checkpoint:
    """The tensors of one tower, read on demand from the safetensors files in `directory`."""

    def __init__(self, directory: Path, prefix: str) -> None:
        files = [safetensors.safe_open(path, "numpy") for path in sorted(directory.glob("model*.safetensors"))]
        self._files, self._prefix = {name: file for file in files for name in file.keys()}, prefix  # noqa: SIM118

    def read_array(self, name: str, rows: slice = slice(None)) -> np.ndarray:
        return self._files[self._prefix + name].get_slice(self._prefix + name)[rows].astype(np.float32)

    def read_layer(self, name: str, source: str) -> dict[str, np.ndarray]:
        """A norm, a dense layer or a convolution, in TensorFlow's axis order."""
        weight, bias = self.read_array(f"{source}.weight"), self.read_array(f"{source}.bias")
        if weight.ndim == 1:
            return {f"{name}/gamma": weight, f"{name}/beta": bias}
        return {f"{name}/kernel": weight.transpose(*range(2, weight.ndim), 1, 0), f"{name}/bias": bias}

    def read_blocks(self, block_count: int) -> dict[str, np.ndarray]:
        weights: dict[str, np.ndarray] = {}
        for block in range(block_count):
            for layer, source in _LAYER_NAMES.items():
                weights |= self.read_layer(f"{block}/{layer}", f"encoder.layers.{block}.{source}")
        return weights

"""DINOv2, with or without register tokens."""

from typing import Any, ClassVar, Self

import tensorflow as tf

from .base import IMAGENET, PUBLISHED_SIZE, Preset, Weights, require_config_values
from .transformer import LAYER_NORM_EPSILON, Transformer, normalize_layer
from .vit import VisionTransformer


class DinoV2(VisionTransformer):
    """The pooled token is the class token."""

    family = "dinov2"
    presets: ClassVar = {
        "dinov2-small": Preset("facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056", IMAGENET, 88),
        "dinov2-base": Preset("facebook/dinov2-base", "f9e44c814b77203eaa57a6bdbbd535f21ede1415", IMAGENET, 346),
        "dinov2-small-registers": Preset(
            "facebook/dinov2-with-registers-small", "0d9846e56b43a21fa46d7f3f5070f0506a5795a9", IMAGENET, 88
        ),
    }

    @classmethod
    def accepts_config(cls, config: dict[str, Any]) -> bool:
        if not config.get("model_type", config.get("class_name", "")).lower().startswith("dinov2"):
            return False
        supported = {"hidden_act": "gelu", "layer_norm_eps": LAYER_NORM_EPSILON, "qkv_bias": True, "num_channels": 3}
        supported |= {"use_swiglu_ffn": False}
        require_config_values(config.get("config", config), supported)
        return True

    @classmethod
    def convert_keras_model(cls, model: Any) -> Self:
        source = {weight.path: weight.numpy() for weight in model.weights}
        weights = {
            "patches/kernel": source["embeddings/patch_embeddings/projection/kernel"],
            "patches/bias": source["embeddings/patch_embeddings/projection/bias"],
            "class_token": source["embeddings/cls_token"][0],
            "positions": source["embeddings/position_embeddings"][0],
            "norm/gamma": source["layernorm/gamma"],
            "norm/beta": source["layernorm/beta"],
        }
        for block in range(model.num_layers):
            for path in (path for path in source if path.startswith(f"encoder/layers_{block}/")):
                (layer, name), value = path.split("/")[-2:], source[path]
                if name == "kernel" and value.ndim == 3:  # one slice per attention head
                    value = value.reshape(model.hidden_dim, model.hidden_dim)
                weights[f"{block}/{layer}/{name}"] = value if name == "kernel" else value.ravel()
        layout = {"blocks": model.num_layers, "heads": model.num_heads, "patch": model.patch_size}
        layout["patch_features"] = [model.num_layers // 2, model.num_layers * 2 // 3]
        if model.num_register_tokens:
            weights["registers"], layout["antialias"] = source["embeddings/register_tokens"][0], True
        return cls(PUBLISHED_SIZE, layout, weights)

    @property
    def pooling_block(self) -> int:
        return self.layout["blocks"] - 1

    def fold_weights(self, weights: Weights) -> dict[str, tf.Tensor]:
        prefix = [weights["class_token"] + weights["positions"][:1]]
        prefix += [weights["registers"]] if "registers" in weights else []
        folded = {name: tf.convert_to_tensor(weights[name]) for name in ("norm/gamma", "norm/beta")}
        return super().fold_weights(weights) | folded | {"prefix_tokens": tf.concat(prefix, axis=0)}

    def pool_tokens(self, transformer: Transformer, tokens: tf.Tensor, normed: tf.Tensor) -> tuple[tf.Tensor, ...]:
        block, weights, stride = self.pooling_block, transformer.weights, transformer.token_count
        queries = transformer.split_heads(transformer.apply_dense(normed[::stride], f"{block}/query"), 1)
        attention, values = transformer.attend(block, queries, normed)
        pooled = transformer.apply_mlp(block, transformer.mix_values(block, attention, values) + tokens[::stride])
        return normalize_layer(pooled) * weights["norm/gamma"] + weights["norm/beta"], attention, values

"""Pre-norm transformer blocks, as plain matrix products that TensorFlow fuses.

A block B has the weights `B/LAYER/kernel` and `B/LAYER/bias` for the layers query, key, value, attention_output, fc1
and fc2, `gamma` and `beta` for norm1 and norm2, and optionally `lambda1` for layer_scale1 and layer_scale2.
"""

from dataclasses import dataclass

import tensorflow as tf

from .base import Weights

LAYER_NORM_EPSILON = 1e-6


def fold_block(weights: Weights, block: object, head_count: int) -> dict[str, tf.Tensor]:
    """The block's dense layers, with its norms, its layer scales and the attention scale multiplied in."""
    folded = {}
    for layer, norm in {"query": "norm1", "key": "norm1", "value": "norm1", "fc1": "norm2"}.items():
        name, gamma, beta = f"{block}/{layer}", weights[f"{block}/{norm}/gamma"], weights[f"{block}/{norm}/beta"]
        if (kernel := weights.get(f"{name}/kernel")) is not None:
            scale = (kernel.shape[1] // head_count) ** -0.5 if layer == "query" else 1.0
            folded[f"{name}/kernel"] = tf.multiply(kernel, gamma[:, None] * scale)
            folded[f"{name}/bias"] = (
                weights[f"{name}/bias"] + tf.linalg.matvec(kernel, beta, transpose_a=True)
            ) * scale
    for layer, layer_scale in {"attention_output": "layer_scale1", "fc2": "layer_scale2"}.items():
        for name in (f"{block}/{layer}/kernel", f"{block}/{layer}/bias"):
            folded[name] = tf.multiply(weights[name], weights.get(f"{block}/{layer_scale}/lambda1", 1.0))
    return folded


@dataclass(frozen=True)
class Transformer:
    """Runs folded blocks on sequences of `token_count` tokens, stored as one matrix [N * token_count, width]."""

    weights: Weights
    head_count: int
    token_count: int
    approximate_gelu: bool = False

    def run_block(self, block: object, tokens: tf.Tensor, normed: tf.Tensor) -> tf.Tensor:
        """`normed` is `normalize_layer(tokens)`."""
        queries = self.split_heads(self.apply_dense(normed, f"{block}/query"), self.token_count)
        return self.apply_mlp(block, self.mix_values(block, *self.attend(block, queries, normed)) + tokens)

    def attend(self, block: object, queries: tf.Tensor, normed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The attention [N, heads, Q, T] of `queries` [N, heads, Q, d], and the values [N, heads, T, d]."""
        keys, values = (
            self.split_heads(self.apply_dense(normed, f"{block}/{name}"), self.token_count) for name in ("key", "value")
        )
        return tf.nn.softmax(tf.matmul(queries, keys, transpose_b=True)), values

    def mix_values(self, block: object, attention: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        return self.apply_dense(self.merge_heads(tf.matmul(attention, values)), f"{block}/attention_output")

    def apply_mlp(self, block: object, tokens: tf.Tensor) -> tf.Tensor:
        hidden = tf.nn.gelu(self.apply_dense(normalize_layer(tokens), f"{block}/fc1"), self.approximate_gelu)
        return self.apply_dense(hidden, f"{block}/fc2") + tokens

    def apply_dense(self, x: tf.Tensor, name: str) -> tf.Tensor:
        return tf.nn.bias_add(tf.matmul(x, self.weights[f"{name}/kernel"]), self.weights[f"{name}/bias"])

    def split_heads(self, x: tf.Tensor, length: int) -> tf.Tensor:
        return tf.transpose(tf.reshape(x, [-1, length, self.head_count, x.shape[-1] // self.head_count]), [0, 2, 1, 3])

    def merge_heads(self, x: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.transpose(x, [0, 2, 1, 3]), [-1, self.head_count * x.shape[-1]])


def normalize_layer(x: tf.Tensor) -> tf.Tensor:
    """Computed in float32, because the squares of a few large activations overflow float16."""
    centered = tf.cast(x, tf.float32)
    centered -= tf.reduce_mean(centered, axis=1, keepdims=True)
    variance = tf.reduce_mean(tf.square(centered), axis=1, keepdims=True)
    return tf.cast(centered * tf.math.rsqrt(variance + LAYER_NORM_EPSILON), x.dtype)

"""The forward pass of every vision transformer. A family adds its weights and how it pools the tokens."""

from abc import abstractmethod
from typing import ClassVar

import tensorflow as tf

from ..errors import SelfJigError
from ..images.decode import compute_resampling_matrix
from .base import Backbone, Weights
from .transformer import Transformer, fold_block, normalize_layer


class VisionTransformer(Backbone):
    """The features are the mean patch token after each block in `layout["patch_features"]`, and the pooled token.

    `layout` also has the numbers of `blocks` and `heads`, and the side of a `patch`.
    """

    approximate_gelu: ClassVar[bool] = False

    @property
    @abstractmethod
    def pooling_block(self) -> int:
        """The block in which one query attends to all tokens. The blocks before it update every token."""

    @abstractmethod
    def pool_tokens(self, transformer: Transformer, tokens: tf.Tensor, normed: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """The pooling block's output [N, width], its attention [N, heads, 1, T] and its values [N, heads, T, d]."""

    @property
    def feature_dims(self) -> tuple[int, ...]:
        return (self.weights["patches/kernel"].shape[-1],) * (len(self.layout["patch_features"]) + 1)

    def list_trainable_weights(self, last_stages_only: bool) -> list[str]:
        first_block = self.layout["blocks"] // 2 * last_stages_only
        blocks = set(map(str, range(first_block, self.pooling_block + 1)))
        return sorted(name for name in self.weights if name.split("/")[0] in blocks)

    def fold_weights(self, weights: Weights) -> dict[str, tf.Tensor]:
        patch_size = self.layout["patch"]
        if self.size % patch_size:
            raise SelfJigError(f"This extractor needs a size that is a multiple of {patch_size}. Received: {self.size}")
        positions = tf.convert_to_tensor(weights["positions"])[int("class_token" in weights) :]
        trained_side, width = round(positions.shape[0] ** 0.5), positions.shape[1]
        with tf.init_scope():
            resampling = compute_resampling_matrix(
                trained_side, self.size // patch_size, "bicubic", self.layout.get("antialias", False)
            ).numpy()
        grid = tf.einsum("ai,bj,ijw->abw", resampling, resampling, tf.reshape(positions, [trained_side, -1, width]))
        folded = {"patches/kernel": tf.convert_to_tensor(weights["patches/kernel"])}
        folded["patches/offset"] = grid + weights["patches/bias"]
        for block in range(self.pooling_block + 1):
            folded |= fold_block(weights, block, self.layout["heads"])
        return folded

    def compute_feature_maps(self, folded_weights: Weights, images: tf.Tensor, training: bool) -> list[tf.Tensor]:
        return self._run_blocks(folded_weights, images)

    def compute_attribution_maps(self, folded_weights: Weights, pixels: tf.Tensor) -> list[tf.Tensor]:
        """The last map is what each patch contributes to the pooled token through the pooling block's attention."""
        return self._run_blocks(folded_weights, self.standardize(folded_weights, pixels), attribute=True)

    def count_flops(self) -> float:
        kernel_size = sum(value.size for name, value in self.weights.items() if name.endswith("/kernel"))
        return 2.0 * kernel_size * (self.size // self.layout["patch"]) ** 2

    def _run_blocks(self, weights: Weights, images: tf.Tensor, attribute: bool = False) -> list[tf.Tensor]:
        side, _, width = weights["patches/offset"].shape
        patch_size = self.layout["patch"]
        # A matrix product, because oneDNN has no AVX2 kernel for a 2-D convolution of one image.
        patches = tf.transpose(tf.reshape(images, [-1, patch_size, side, patch_size * 3]), [0, 2, 1, 3])
        patches = tf.reshape(patches, [-1, patch_size**2 * 3]) @ tf.reshape(weights["patches/kernel"], [-1, width])
        tokens = tf.reshape(patches, [-1, side * side, width]) + tf.reshape(weights["patches/offset"], [-1, width])
        if (prefix := weights.get("prefix_tokens")) is not None:
            tokens = tf.concat([tf.broadcast_to(prefix, [tf.shape(images)[0], *prefix.shape]), tokens], axis=1)
        transformer = Transformer(weights, self.layout["heads"], tokens.shape[1], self.approximate_gelu)

        def reshape_to_map(rows: tf.Tensor) -> tf.Tensor:
            return tf.reshape(
                tf.reshape(rows, [-1, transformer.token_count, width])[:, -side * side :], [-1, side, side, width]
            )

        tokens, maps = tf.reshape(tokens, [-1, width]), []
        for block in range(self.pooling_block + 1):
            normed = normalize_layer(tokens)
            if block in self.layout["patch_features"]:
                maps.append(reshape_to_map(normed))
            if block < self.pooling_block:
                tokens = transformer.run_block(block, tokens, normed)
        pooled, attention, values = self.pool_tokens(transformer, tokens, normed)
        if not attribute:
            return [*maps, tf.reshape(pooled, [-1, 1, 1, width])]
        weighted_values = transformer.merge_heads(tf.linalg.matrix_transpose(attention) * values)
        contributions = weighted_values @ weights[f"{self.pooling_block}/attention_output/kernel"]
        return [*maps, reshape_to_map(contributions * weights.get("norm/gamma", 1.0))]

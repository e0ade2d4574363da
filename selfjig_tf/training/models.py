"""The Keras models that get trained: a backbone that gives features, and a last layer that gives logits."""

import dataclasses
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tensorflow.experimental.numpy as tnp

from ..backbones.base import IMAGENET, Backbone
from ..backbones.convolution import convolve_for_training
from ..backbones.resnet import RMS_POOLING, ResNet
from ..estimators.transform import FeatureTransform
from ..images.validation import MAX_SIZE
from .augmentation import Batch
from .distribution import Distribution
from .recipes import ARCHITECTURES, AdaptationRecipe, Recipe

# keras-cv's 0.99 lags behind the weights in short runs.
_BATCH_NORM_MOMENTUM = 0.9


class FusedBatchNorm(keras.layers.BatchNormalization):
    """Keras 3 implements BatchNorm as a dozen float32 ops. TensorFlow's single op trains a quarter faster."""

    def call(self, inputs: tf.Tensor, training: bool | None = None, mask: Any = None) -> tf.Tensor:
        if self.synchronized or not training:
            return super().call(inputs, training=training)
        outputs, *statistics = tf.compat.v1.nn.fused_batch_norm(
            inputs, self.gamma.value, self.beta.value, epsilon=self.epsilon
        )
        for moving, batch_statistic in zip((self.moving_mean, self.moving_variance), statistics, strict=True):
            moving.assign(moving.value * self.momentum + batch_statistic * (1 - self.momentum))
        return outputs


class UnrolledConv2D(keras.layers.Conv2D):
    def compute_output_spec(self, inputs: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor(self.compute_output_shape(inputs.shape), self.compute_dtype)

    def convolution_op(self, inputs: tf.Tensor, kernel: keras.Variable) -> tf.Tensor:
        return convolve_for_training(inputs, tf.convert_to_tensor(kernel), self.strides[0], self.padding.upper())


class KerasResNet(keras.Layer):
    """A keras-cv ResNet with random weights."""

    def __init__(self, recipe: Recipe, distribution: Distribution) -> None:
        import keras_cv

        super().__init__(dtype="float32")
        block_type, blocks = ARCHITECTURES[recipe.arch]
        reference = keras_cv.models.ResNetBackbone(
            stackwise_filters=recipe.widths,
            stackwise_blocks=blocks,
            stackwise_strides=recipe.strides,
            block_type=block_type,
            include_rescaling=False,
        )
        last_norm = "_2_bn" if block_type == "basic_block" else "_3_bn"

        def clone_for_training(layer: keras.Layer) -> keras.Layer:
            config = {**layer.get_config(), "dtype": distribution.precision}
            if isinstance(layer, keras.layers.Conv2D):
                return UnrolledConv2D.from_config(config)
            if not isinstance(layer, keras.layers.BatchNormalization):
                return type(layer).from_config(config)
            config |= {"momentum": _BATCH_NORM_MOMENTUM, "synchronized": distribution.replica_count > 1}
            if layer.name.endswith(last_norm):  # each block starts close to its shortcut, which converges faster
                config["gamma_initializer"] = keras.initializers.Constant(0.25)
            return FusedBatchNorm.from_config(config)

        self.resnet = keras.models.clone_model(
            keras.Model(reference.input, reference.output), clone_function=clone_for_training
        )
        self._recipe = recipe
        self.width = self.resnet.output.shape[-1]
        self.built = True

    def call(self, pixels: tf.Tensor, training: bool = False) -> tf.Tensor:
        return tf.reduce_mean(tf.cast(self.resnet(IMAGENET.standardize(pixels), training=training), tf.float32), [1, 2])

    def to_backbone(self) -> Backbone:
        size, backbone = self._recipe.size, ResNet.convert_keras_model(self.resnet, feature_stage_count=1)
        if self._recipe.rms_pooling:
            backbone.layout[RMS_POOLING] = {"mirror": self._recipe.flip}
            size = min(size * 6 // 5, MAX_SIZE)  # training crops magnify the image
        return dataclasses.replace(backbone, size=size)


class PretrainedBackbone(keras.Layer):
    """An existing extractor with some trainable weights, and frozen BatchNorm statistics.

    Its output is the features under `transform`, scaled to `output_norm`.
    """

    def __init__(
        self,
        backbone: Backbone,
        transform: FeatureTransform,
        distribution: Distribution,
        last_stages_only: bool,
        output_norm: float = 1.0,
    ) -> None:
        super().__init__(dtype="float32")
        self._original, self._transform = backbone, transform
        self._output_norm = output_norm
        # With no BatchNorm, activations can overflow float16.
        self._compute_tf_dtype = tf.bfloat16 if distribution.precision == "mixed_bfloat16" else tf.float32
        self.width = backbone.feature_count
        trainable_names = backbone.list_trainable_weights(last_stages_only)
        self.weights_by_name = {}
        for name, value in sorted(backbone.weights.items()):
            self.weights_by_name[name] = self.add_weight(
                value.shape, "zeros", name=name.replace("/", "_"), trainable=name in trainable_names
            )
            self.weights_by_name[name].assign(value)
        self.built = True

    def call(self, pixels: tf.Tensor, training: bool = False) -> tf.Tensor:
        features = self._original.compute_features(self._fold_weights(), pixels, training=True)
        return self._transform(features, tnp) * self._output_norm

    def _fold_weights(self) -> dict[str, tf.Tensor]:
        weights = {name: tf.convert_to_tensor(weight.value) for name, weight in self.weights_by_name.items()}
        return {
            name: tf.cast(value, self._compute_tf_dtype) for name, value in self._original.fold_weights(weights).items()
        }

    def to_backbone(self) -> Backbone:
        weights = {name: np.array(weight.numpy()) for name, weight in self.weights_by_name.items()}
        return dataclasses.replace(self._original, weights=weights, text_directory=None)


class ClassifierModel(keras.Layer):
    """Pixels [N, H, W, 3] to logits [N, classes]."""

    def __init__(self, backbone: KerasResNet | PretrainedBackbone, class_count: int) -> None:
        super().__init__(dtype="float32")
        self.backbone = backbone
        self.head = keras.layers.Dense(class_count, dtype="float32")
        self.head.build((None, backbone.width))
        self.built = True

    def call(self, pixels: tf.Tensor, training: bool = False) -> tf.Tensor:
        return self.head(self.backbone(pixels, training=training))

    def compute_logits(self, batch: Batch) -> tuple[tf.Tensor, tf.Tensor]:
        """The training logits [N, classes], and the index of each row's target."""
        return self(batch["images"], training=True), batch["labels"]


class ContrastiveModel(keras.Layer):
    """NT-Xent as classification: among all views in a batch, each must find the other view of its image."""

    def __init__(self, backbone: PretrainedBackbone, recipe: AdaptationRecipe, distribution: Distribution) -> None:
        super().__init__(dtype="float32")
        self.backbone, self._recipe = backbone, recipe

        # The head's output does not depend on the scale of its kernels, and Adam's steps have a fixed size. Smaller
        # kernels therefore give it the higher learning rate.
        def create_dense(width: int) -> keras.Layer:
            initializer = keras.initializers.VarianceScaling((recipe.learning_rate / recipe.head_rate) ** 2 / 3)
            return keras.layers.Dense(width, use_bias=False, kernel_initializer=initializer, dtype="float32")

        def create_norm() -> keras.Layer:
            is_replicated = distribution.replica_count > 1
            return keras.layers.BatchNormalization(epsilon=1e-12, synchronized=is_replicated, dtype="float32")

        layers = [create_dense(1024), create_norm(), keras.layers.ReLU(dtype="float32"), create_dense(128)]
        self.head = keras.Sequential([keras.Input([backbone.width]), *layers])
        self.built = True

    def compute_logits(self, batch: Batch) -> tuple[tf.Tensor, tf.Tensor]:
        """`batch` holds one view of each image, and then the other."""
        features = self.backbone(batch["images"], training=True)
        local = tf.math.l2_normalize(self.head(features, training=True), axis=1, epsilon=1e-20)
        context, count = tf.distribute.get_replica_context(), local.shape[0]
        is_replicated = context.num_replicas_in_sync > 1
        candidates = context.all_gather(local, axis=0) if is_replicated else local
        candidates = tf.ensure_shape(candidates, [count * context.num_replicas_in_sync, None])
        own_indices = tf.range(count, dtype=tf.int64) + (
            tf.cast(context.replica_id_in_sync_group, tf.int64) * count if is_replicated else 0
        )
        logits = tf.matmul(local, candidates, transpose_b=True) / self._recipe.temperature
        return logits - 1e4 * tf.one_hot(own_indices, candidates.shape[0]), tf.roll(own_indices, count // 2, axis=0)

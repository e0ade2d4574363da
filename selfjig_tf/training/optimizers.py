"""Keras's optimizers, adapted to the custom loop and to convolution kernels."""

from typing import Any

import keras
import tensorflow as tf

from .distribution import Distribution

_SGD_MOMENTUM = 0.9


class _LocalOptimizer(keras.optimizers.Optimizer):
    """Skips the all-reduce on a single device: it registers a custom gradient, whose graph TensorFlow never frees."""

    def apply(self, grads: list[tf.Tensor], trainable_variables: list[keras.Variable] | None = None) -> None:
        update = super().apply
        if tf.distribute.has_strategy():
            update(grads, trainable_variables)
        else:
            tf.distribute.get_replica_context().merge_call(lambda _: update(grads, trainable_variables))


class LocalSGD(_LocalOptimizer, keras.optimizers.SGD):
    pass


class FusedAdam(_LocalOptimizer, keras.optimizers.Adam):
    """Keras 3 implements Adam as a dozen ops on each weight. TensorFlow's single op passes over its memory once."""

    def update_step(self, gradient: tf.Tensor, variable: Any, learning_rate: tf.Tensor) -> None:
        index, step = self._get_variable_index(variable), tf.cast(self.iterations + 1, tf.float32)
        moments = self._momentums[index].value.handle, self._velocities[index].value.handle
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=moments[0],
            v=moments[1],
            beta1_power=self.beta_1**step,
            beta2_power=self.beta_2**step,
            lr=learning_rate,
            beta1=self.beta_1,
            beta2=self.beta_2,
            epsilon=self.epsilon,
            grad=gradient,
        )


class ConvolutionMuon(_LocalOptimizer, keras.optimizers.Muon):
    """Muon for each convolution's kernel, seen as a matrix of inputs by outputs, and Adam for the other weights.

    Keras's own takes only matrices, and would leave a whole ResNet to Adam.
    """

    def __init__(self, weight_decay: float, compute_dtype: tf.DType) -> None:
        super().__init__(weight_decay=weight_decay, adam_weight_decay=None)
        self._compute_dtype = compute_dtype

    def _should_use_adamw(self, variable: keras.Variable) -> bool:
        return len(variable.shape) != 4

    def zeropower_via_newtonschulz5(self, x: tf.Tensor, steps: int) -> tf.Tensor:
        matrix = tf.cast(tf.reshape(tf.math.l2_normalize(x), [-1, x.shape[-1]]), self._compute_dtype)
        return tf.reshape(tf.cast(super().zeropower_via_newtonschulz5(matrix, steps), x.dtype), x.shape)

    def lr_adjust(self, x: tf.Tensor) -> tf.Tensor:
        return x * (max(x.shape[:-1].num_elements(), x.shape[-1]) ** 0.5 * self.rms_rate)


def create_optimizer(distribution: Distribution, muon_decay: float | None) -> keras.optimizers.Optimizer:
    """SGD or, if `muon_decay` is given, Muon with that weight decay."""
    if muon_decay is None:
        optimizer = LocalSGD(momentum=_SGD_MOMENTUM)
    else:
        optimizer = ConvolutionMuon(
            muon_decay, tf.bfloat16 if distribution.precision == "mixed_bfloat16" else tf.float32
        )
    return keras.optimizers.LossScaleOptimizer(optimizer) if distribution.precision == "mixed_float16" else optimizer


def create_adam() -> keras.optimizers.Optimizer:
    return FusedAdam(beta_2=0.99, epsilon=1e-8)

"""The one training loop: for both stages, for adapting, and for every distribution strategy."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ..devices import get_gpu_memory_bytes
from ..errors import SelfJigError
from .augmentation import Augmentation, Batch
from .dataset import ImageStore, TrainingDataset, fetch_batch
from .distribution import Distribution
from .models import ClassifierModel, ContrastiveModel

_STEPS_PER_LOSS_CHECK = 25
_MAX_RESIDENT_FRACTION = 0.25  # of the memory of a GPU; copying the images takes twice that


@dataclass(frozen=True)
class OptimizerConfig:
    """`schedule` maps a step to the head's learning rate. The backbone's is `backbone_rate_factor` times that."""

    schedule: Callable[[int], float]
    backbone_rate_factor: float = 1.0
    weight_decay: float = 0.0
    label_smoothing: float = 0.0
    clip_norm: float | None = None


@dataclass(frozen=True)
class StepResult:
    """`metrics` stays on the device until `loss` or `accuracy` is read, so the host can queue the next steps."""

    step: int
    metrics: tf.Tensor
    learning_rate: float

    @cached_property
    def loss(self) -> float:
        return float(self.metrics.numpy()[0])

    @property
    def accuracy(self) -> float:
        return float(self.metrics.numpy()[1])

    def raise_if_diverged(self) -> None:
        if not math.isfinite(self.loss):
            raise SelfJigError(
                f"Loss is {self.loss} at step {self.step + 1} with learning rate {self.learning_rate:g}. Lower --rate."
            )


class Trainer:
    """`model` and `optimizer` must have been created in the scope of `distribution.strategy`."""

    def __init__(
        self,
        model: ClassifierModel | ContrastiveModel,
        optimizer: keras.optimizers.Optimizer,
        distribution: Distribution,
    ) -> None:
        self.model, self.optimizer, self.distribution = model, optimizer, distribution
        with distribution.strategy.scope():
            self.optimizer.build(model.trainable_variables)
        self._compute_logits = tf.function(
            lambda pixels: model(pixels, training=False), autograph=False, reduce_retracing=True
        )
        self._compute_features = tf.function(
            lambda pixels: model.backbone(pixels), autograph=False, reduce_retracing=True
        )
        self._copy_to_devices = lru_cache(1)(lambda store: distribution.create_on_each_device(store.copy_to_device))
        self._last_trace: tuple[object, Any] = None, None

    @property
    def state(self) -> list[keras.Variable]:
        """Everything that a checkpoint has to hold."""
        return [*self.model.variables, *self.optimizer.variables]

    def restore_state(self, step: int, state: list[np.ndarray] | None) -> int:
        """Gives every worker the chief's `state` (its current one if None), and returns the chief's `step`."""
        state = state or [np.asarray(variable.numpy()) for variable in self.state]
        chief_step, *state = self.distribution.broadcast_arrays([np.array(step), *state])
        for variable, value in zip(self.state, state, strict=True):
            variable.assign(value)
        return int(chief_step)

    def run_steps(self, dataset: TrainingDataset, config: OptimizerConfig, steps: range) -> Iterator[StepResult]:
        """Takes each of `steps`, and yields after each."""
        # tf.data maps run on the host. Where there are other devices, each augments its own shard.
        on_device, store = self.distribution.on_gpu or self.distribution.replica_count > 1, dataset.store
        if self.distribution.on_gpu:
            is_resident = store.byte_count <= _MAX_RESIDENT_FRACTION * get_gpu_memory_bytes()
        else:
            is_resident = on_device and not store.is_streaming
        arguments = config, dataset.augmentation if on_device else None, store if is_resident else None
        if self._last_trace[0] != arguments:
            self._last_trace = arguments, self.trace_step(*arguments)
        batches = iter(
            self.distribution.strategy.distribute_datasets_from_function(
                lambda context: dataset.build_shard(steps, context, not is_resident, not on_device)
            )
        )
        for step in steps:
            try:
                batch = next(batches)
            except tf.errors.OpError:
                dataset.verify_step(step)
                raise
            learning_rate = config.schedule(step)
            self.optimizer.learning_rate = learning_rate
            result = StepResult(step, self._last_trace[1](batch), learning_rate)
            if step % _STEPS_PER_LOSS_CHECK == 0 or step == steps[-1]:
                result.raise_if_diverged()
            yield result

    def trace_step(
        self, config: OptimizerConfig, augmentation: Augmentation | None = None, store: ImageStore | None = None
    ) -> Callable[[Batch], tf.Tensor]:
        """The traced step on a distributed batch. It returns the loss and the accuracy over all replicas.

        Each device applies `augmentation`, and fetches the images from its own copy of `store`, if these are given.
        """
        model, strategy, replica_count = self.model, self.distribution.strategy, self.distribution.replica_count
        weights = model.trainable_variables
        head_ids = {id(weight) for weight in model.head.trainable_variables}
        resident_images = store and self._copy_to_devices(store)

        def compute_gradients(batch: Batch) -> tuple[list[tf.Tensor], tf.Tensor]:
            with tf.GradientTape() as tape:
                logits, labels = model.compute_logits(batch)
                class_count, smoothing = logits.shape[1], config.label_smoothing
                targets = tf.one_hot(labels, class_count) * (1 - smoothing) + smoothing / class_count
                loss = tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(targets, logits)) / replica_count
                scaled = self.optimizer.scale_loss(loss)
            gradients = tape.gradient(scaled, [weight.value for weight in weights], unconnected_gradients="zero")
            gradient_scale = self.optimizer.scale_loss(tf.constant(1 / replica_count))
            if replica_count > 1 and (config.clip_norm or self.distribution.precision == "mixed_float16"):
                # Clipping, and skipping a step that overflowed, must use the gradient of the whole batch.
                gradients = tf.distribute.get_replica_context().all_reduce("MEAN", gradients)
            if config.clip_norm:
                gradients, _ = tf.clip_by_global_norm(gradients, config.clip_norm * gradient_scale)
            for index, weight in enumerate(weights):
                if config.weight_decay and weight.ndim > 1:
                    gradients[index] += config.weight_decay * gradient_scale * weight.value
                # SGD is linear in the gradient, so scaling that is the same as a separate learning rate.
                if config.backbone_rate_factor != 1 and id(weight) not in head_ids:
                    gradients[index] *= config.backbone_rate_factor
            accuracy = tf.reduce_mean(tf.cast(tf.argmax(logits, axis=1) == labels, tf.float32)) / replica_count
            return gradients, tf.stack([loss, accuracy])

        def run_replica_step(batch: Batch, images: tf.Tensor | None) -> tf.Tensor:
            if images is not None:
                batch = fetch_batch(batch, lambda indices: _gather_images(images, indices), images.shape[1])
            gradients, metrics = compute_gradients(augmentation(batch) if augmentation else batch)
            self.optimizer.apply(gradients, weights)
            return metrics

        run_step = tf.function(
            lambda batch, images: strategy.reduce("SUM", strategy.run(run_replica_step, (batch, images)), axis=None),
            jit_compile=self.distribution.use_xla,
            autograph=False,
        )
        return partial(run_step, images=resident_images)

    def compute_features(self, store: ImageStore, size: int) -> np.ndarray:
        """[N, D]: the backbone's output for each of the store's images at `size`, computed by this worker alone."""
        batches = store.stream_batches(np.arange(len(store.sources)))
        return np.concatenate(
            [self._compute_features(tf.image.resize(images, [size, size], antialias=True)) for images in batches]
        )

    def predict_classes(self, dataset: TrainingDataset, indices: np.ndarray) -> np.ndarray:
        """The class of each of the store's images at `indices`, computed by this worker alone."""
        predictions = [
            self._compute_logits(pixels).numpy()[:, : dataset.class_count].argmax(axis=1)
            for pixels in dataset.store.stream_batches(indices, dataset.batch_size)
        ]
        return np.concatenate(predictions) if predictions else np.zeros(0, np.int64)


@tf.function(jit_compile=True, autograph=False)
def _gather_images(images: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """Without XLA a GPU has no gather for uint8, and would copy the whole store to the host in each step."""
    return tf.gather(images, indices)

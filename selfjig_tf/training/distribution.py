"""Where training runs: one device, several, or several machines, and in which precision."""

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from ..devices import list_gpus
from ..errors import SelfJigError
from ..onednn import has_avx512, is_onednn_enabled

_COLLECTIVE_KEY = 2**30  # above those that the strategy uses


@dataclass(frozen=True)
class Distribution:
    """A strategy and how to use it. `precision` is a Keras dtype policy."""

    strategy: tf.distribute.Strategy
    precision: str = "float32"
    use_xla: bool = False
    on_gpu: bool = False

    @property
    def replica_count(self) -> int:
        return self.strategy.num_replicas_in_sync

    @property
    def is_distributed(self) -> bool:
        return isinstance(self.strategy, tf.distribute.MirroredStrategy | tf.distribute.MultiWorkerMirroredStrategy)

    @property
    def is_chief(self) -> bool:
        return self.strategy.extended.should_checkpoint

    def create_on_each_device(self, create: Callable[[str], tf.Tensor]) -> Any:
        """The results of `create(device)`, as an argument of `strategy.run` that gives each replica its own."""
        if not self.is_distributed:
            return create(next(iter(list_gpus()), "CPU:0"))
        devices = self.strategy.extended.worker_devices
        return self.strategy.experimental_distribute_values_from_function(
            lambda context: create(devices[context.replica_id_in_sync_group % len(devices)])
        )

    def require_same_settings(self, settings: object) -> None:
        """Raises on every worker if any has other `settings` or another precision than the chief."""
        digest = np.frombuffer(hashlib.sha256(repr([settings, self.precision]).encode()).digest(), np.uint8)
        is_different = not np.array_equal(digest, self.broadcast_arrays([digest])[0])
        if self._sum_over_workers(np.array([is_different], np.float64), chief_only=False).any():
            subject = "This worker's" if is_different else "Another worker's"
            raise SelfJigError(
                f"{subject} data, settings or precision differ from the chief's. Run the same command on each."
            )

    def broadcast_arrays(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The chief's `arrays` on every worker. Each worker calls this, with arrays of the same shapes."""
        if not isinstance(self.strategy, tf.distribute.MultiWorkerMirroredStrategy):
            return list(arrays)
        reduced = self._sum_over_workers(
            np.concatenate([array.ravel() for array in arrays], dtype=np.float64), chief_only=True
        )
        segments = np.split(reduced, np.cumsum([array.size for array in arrays])[:-1])
        return [
            segment.reshape(array.shape).astype(array.dtype) for segment, array in zip(segments, arrays, strict=True)
        ]

    def _sum_over_workers(self, values: np.ndarray, chief_only: bool) -> np.ndarray:
        if not isinstance(self.strategy, tf.distribute.MultiWorkerMirroredStrategy):
            return values

        def reduce_values(tensor: tf.Tensor) -> tf.Tensor:
            context = tf.distribute.get_replica_context()
            return context.all_reduce(
                "SUM", tf.where(tf.equal(context.replica_id_in_sync_group, 0) | (not chief_only), tensor, 0)
            )

        reduced = tf.function(self.strategy.run)(reduce_values, (tf.constant(values),))
        return self.strategy.experimental_local_results(reduced)[0].numpy()


def _require_same_gpu_counts(strategy: tf.distribute.MultiWorkerMirroredStrategy, gpu_count: int) -> None:
    """A collective on each worker's one CPU. On the GPUs it would wait forever for a missing member."""
    cluster = strategy.cluster_resolver.cluster_spec()
    worker_count = sum(cluster.num_tasks(job) for job in cluster.jobs if job in ("chief", "worker"))
    with tf.device("CPU:0"):
        counts = tf.raw_ops.CollectiveGatherV2(
            input=[gpu_count],
            group_size=worker_count,
            group_key=_COLLECTIVE_KEY,
            instance_key=_COLLECTIVE_KEY,
            ordering_token=[],
        ).numpy()
    if len(set(counts)) > 1:
        raise SelfJigError(
            f"Each worker needs the same number of GPUs (CUDA_VISIBLE_DEVICES). Received: {counts.tolist()}"
        )


def detect_distribution(replica_count: int | None = None, mixed_precision: bool = True) -> Distribution:
    """Every visible GPU (or the first `replica_count`), or else that many logical CPUs; all workers under TF_CONFIG."""
    gpus = list_gpus()
    if gpus and (replica_count or 0) > len(gpus):
        raise SelfJigError(f"{replica_count} replicas were requested, and there are {len(gpus)} GPUs.")
    if os.environ.get("TF_CONFIG"):
        if replica_count:
            raise SelfJigError("Under TF_CONFIG each worker uses all of its devices. Omit --replicas.")
        try:
            strategy = tf.distribute.MultiWorkerMirroredStrategy()
        except (ValueError, AttributeError, KeyError) as error:
            raise SelfJigError(f"TF_CONFIG does not describe a cluster and this task in it: {error}") from error
        _require_same_gpu_counts(strategy, len(gpus))
    elif len(gpus[:replica_count]) > 1:
        strategy = tf.distribute.MirroredStrategy(list(gpus[:replica_count]))
    elif (replica_count or 1) > 1:
        strategy = tf.distribute.MirroredStrategy(_create_logical_cpus(replica_count or 1))
    else:
        strategy = tf.distribute.get_strategy()
    return _configure_precision(strategy, mixed_precision)


def use_default_device() -> Distribution:
    """TensorFlow's default device, whatever cluster this process may belong to."""
    return _configure_precision(tf.distribute.get_strategy(), mixed_precision=True)


def _configure_precision(strategy: tf.distribute.Strategy, mixed_precision: bool) -> Distribution:
    gpus = tf.config.get_visible_devices("GPU")
    if gpus:
        has_bfloat16 = tf.config.experimental.get_device_details(gpus[0]).get("compute_capability", (0, 0)) >= (8, 0)
        precision = "mixed_bfloat16" if has_bfloat16 else "mixed_float16"
    else:
        precision = "mixed_bfloat16" if is_onednn_enabled() and has_avx512("avx512_bf16") else "float32"
    # XLA's CPU convolutions are slower than TensorFlow's, and it cannot compile synchronized BatchNorm.
    use_xla = bool(gpus) and strategy is tf.distribute.get_strategy()
    return Distribution(strategy, precision if mixed_precision else "float32", use_xla, bool(gpus))


def _create_logical_cpus(count: int) -> list[str]:
    try:
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * count
        )
    except RuntimeError as error:
        if len(tf.config.list_logical_devices("CPU")) < count:
            raise SelfJigError("Logical CPU replicas must be created before anything else runs TensorFlow.") from error
    return [f"CPU:{index}" for index in range(count)]

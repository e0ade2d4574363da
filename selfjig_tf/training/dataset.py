"""The input of training: the stored images, and which of them each step gets."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from ..arrays import group_indices_by_class
from ..concurrency import CPU_COUNT
from ..errors import ImageError
from ..images.convert import ImageSource, encode_for_graph
from ..images.decode import is_decodable
from ..images.loading import stream_pixels, trace_decode
from ..images.validation import DecodeSpec
from ..progress import open_bar
from .augmentation import DRAW_COUNT, Augmentation, Batch

_BATCH_SIZE = 32


class ImageStore:
    """Holds the decoded images if they fit in `memory` bytes. Otherwise it streams `sources`, which must be paths."""

    def __init__(
        self, sources: Sequence[ImageSource], spec: DecodeSpec, memory: float = math.inf, title: str | None = None
    ) -> None:
        self.sources, self.spec, self._shape = sources, spec, (spec.size, spec.size, 3)
        self.byte_count = len(sources) * math.prod(self._shape)
        self.is_streaming = self.byte_count > memory
        pixels = stream_pixels(sources, spec, title)
        values = sources if self.is_streaming else np.fromiter(pixels, (np.uint8, self._shape), len(sources))
        with tf.device("CPU:0"):
            # A variable, because tf.data would copy a constant into its graph.
            self._values = tf.Variable(values, trainable=False)

    def fetch_images(self, indices: tf.Tensor) -> tf.Tensor:
        """uint8 [N, size, size, 3], as graph ops."""
        values = tf.gather(self._values, indices)
        if not self.is_streaming:
            return values
        output_spec = tf.TensorSpec(self._shape, tf.uint8)
        # Callers run several batches at once, and each should hold only one full-size image.
        return tf.map_fn(self._read_image, values, fn_output_signature=output_spec, parallel_iterations=1)

    def stream_batches(self, indices: np.ndarray, batch_size: int = _BATCH_SIZE) -> Iterator[tf.Tensor]:
        """`fetch_images` on consecutive batches of `indices`, in parallel. Raises UnreadableImageError."""
        dataset = tf.data.Dataset.from_tensor_slices(indices).batch(batch_size)
        batches = iter(dataset.map(self.fetch_images, num_parallel_calls=CPU_COUNT))
        for start in range(0, len(indices), batch_size):
            try:
                yield next(batches)
            except tf.errors.InvalidArgumentError:
                # Decoding each image alone gives the name and the reason.
                list(stream_pixels([self.sources[index] for index in indices[start : start + batch_size]], self.spec))
                raise

    def copy_to_device(self, device: str) -> tf.Tensor:
        """uint8 [N, size, size, 3]. The host holds only a few batches at a time."""
        batches = []
        for batch in self.stream_batches(np.arange(len(self.sources))):
            with tf.device(device):
                batches.append(tf.identity(batch))
        with tf.device(device):
            return tf.concat(batches, axis=0)

    def verify_images(self, indices: np.ndarray, title: str | None = None) -> None:
        """Raises UnreadableImageError for the first of these images that cannot be decoded."""
        with open_bar(title, len(indices)) as bar:
            for batch in self.stream_batches(indices):
                bar.update(len(batch))

    def _read_image(self, path: tf.Tensor) -> tf.Tensor:
        data = tf.io.read_file(path)
        data = tf.cond(
            is_decodable(data), lambda: data, lambda: tf.numpy_function(self._convert_file, [path], tf.string)
        )
        return trace_decode(self.spec)(tf.ensure_shape(data, []))

    def _convert_file(self, path: bytes) -> bytes:
        try:
            return encode_for_graph(path.decode(), lambda: self.spec.sample_format)
        except ImageError:
            return b""  # the decoder refuses it, and `stream_batches` then gives the reason


@dataclass(frozen=True)
class Gallery:
    """The store's images at `indices`, from which a probe draws one whose entry in `labels` is its class.

    If `labels` is None, it draws any of them.
    """

    indices: np.ndarray
    labels: np.ndarray | None

    def sample_indices(self, probe_labels: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        draws = tf.random.stateless_uniform(tf.shape(probe_labels), seed, 0, 2**62, tf.int64)
        if self.labels is None:
            return tf.gather(self.indices, draws % len(self.indices))
        groups, counts = group_indices_by_class(self.labels), np.bincount(self.labels)
        offsets = tf.gather(np.cumsum(counts) - counts, probe_labels) + draws % tf.gather(counts, probe_labels)
        return tf.gather(self.indices[np.concatenate(groups)], offsets)


@dataclass(frozen=True)
class TrainingDataset:
    """Batches of the `store`'s images at `indices`, which have `labels`. A batch repeats them `view_count` times.

    The images form one infinite stream, reshuffled for each pass, and step s takes its s-th `batch_size` images.
    So no batch is short, and any worker can start at any step.
    """

    store: ImageStore
    indices: np.ndarray
    labels: np.ndarray
    batch_size: int
    augmentation: Augmentation
    seed: int
    gallery: Gallery | None = None
    view_count: int = 1

    @property
    def class_count(self) -> int:
        return int(self.labels.max()) + 1

    def build_shard(
        self, steps: range, context: tf.distribute.InputContext, fetch: bool = True, augment: bool = True
    ) -> tf.data.Dataset:
        """This worker's shard of `steps`: for each step, one element for each of its replicas.

        Without `augment` the images are uint8, and without `fetch` they are indices in the store.
        """
        replica_count = context.num_replicas_in_sync
        local_count = replica_count // context.num_input_pipelines
        replica_ids = tf.range(local_count, dtype=tf.int64) + context.input_pipeline_id * local_count
        count = context.get_per_replica_batch_size(self.batch_size)

        def load_batch(batch_id: tf.Tensor) -> Batch:
            batch = self._select_batch(batch_id, count, replica_count)
            batch = fetch_batch(batch, self.store.fetch_images, self.store.spec.size) if fetch else batch
            return self.augmentation(batch) if augment else batch

        batch_ids = tf.data.Dataset.range(steps.start, steps.stop).map(lambda step: step * replica_count + replica_ids)
        dataset = batch_ids.unbatch().map(tf.function(load_batch, autograph=False), num_parallel_calls=tf.data.AUTOTUNE)
        options = tf.data.Options()
        options.autotune.ram_budget = 2**28
        return dataset.prefetch(2 * local_count).with_options(options)

    def verify_step(self, step: int) -> None:
        """Raises UnreadableImageError if `step` can read an image that cannot be decoded."""
        rows = self._shuffle_rows(tf.constant(step * self.batch_size, tf.int64), self.batch_size).numpy()
        self.store.verify_images(
            np.concatenate([self.indices[rows], self.gallery.indices if self.gallery else rows[:0]])
        )

    def _select_batch(self, batch_id: tf.Tensor, count: int, replica_count: int) -> Batch:
        rows = tf.ensure_shape(
            tf.tile(self._shuffle_rows(batch_id * count, count), [self.view_count]), [count * self.view_count]
        )
        seed, step_seed = (
            tf.stack([tf.cast(self.seed, tf.int64), key]) for key in (batch_id, batch_id // replica_count)
        )
        batch = {"images": tf.gather(self.indices, rows), "labels": tf.gather(self.labels, rows), "seed": seed}
        # Drawn for the whole step, so that an image's crop does not depend on the number of replicas.
        shape = [2 * self.view_count, replica_count, count, DRAW_COUNT]
        draws = tf.reshape(
            tf.random.stateless_uniform(shape, step_seed + 2**33)[:, batch_id % replica_count], [-1, DRAW_COUNT]
        )
        gallery_count = round(rows.shape[0] * self.augmentation.jigsaw_fraction)
        if self.gallery and gallery_count:
            batch["galleries"] = self.gallery.sample_indices(batch["labels"][:gallery_count], seed + 2**32)
        return batch | {"draws": draws[: rows.shape[0] + gallery_count]}

    def _shuffle_rows(self, start: tf.Tensor, count: int) -> tf.Tensor:
        offsets, total = start + tf.range(count, dtype=tf.int64), len(self.indices)
        passes = offsets // total
        seeds = tf.stack([tf.zeros_like(passes) + self.seed, passes, passes + 1], axis=1)
        max_index = tf.constant(total - 1, tf.int64)
        return tf.raw_ops.RandomIndexShuffle(index=offsets % total, seed=seeds, max_index=max_index, rounds=8)


def fetch_batch(batch: Batch, fetch_images: Callable[[tf.Tensor], tf.Tensor], size: int) -> Batch:
    """`batch` with its indices replaced by their images."""
    return batch | {
        name: tf.ensure_shape(fetch_images(batch[name]), [batch[name].shape[0], size, size, 3])
        for name in ("images", "galleries")
        if name in batch
    }

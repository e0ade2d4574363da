"""Batched augmentation for training: crops, flips, color jitter, rotations and jigsaws.

Every op runs on a GPU or in `Dataset.map`, and takes its randomness from the batch, so a resumed run repeats it.
"""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from ..images.jigsaw import jigsaw

# "images" [N, H, W, 3] and "labels" [N]. Before augmentation the images are uint8, and there are also "seed" [2],
# "galleries" [K, H, W, 3] and "draws" [N + K, DRAW_COUNT], uniform from 0 to 1.
Batch = dict[str, tf.Tensor]
DRAW_COUNT = 10
ROTATION_COUNT = 4
_MAX_ASPECT_RATIO = 4 / 3
_LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)


@dataclass(frozen=True)
class Augmentation:
    """Turns a batch of stored images into the network's input, float32 of side `size`.

    Attributes:
        flip: whether half of the images are mirrored left to right.
        random_orientation: whether each image gets one of the 8 combinations of mirroring and quarter turns.
        rotated_fraction, class_count: the arguments of `rotate_images`.
        jigsaw_fraction: the first images of a batch, which become jigsaws.
        augments_galleries: False resizes the gallery images, and leaves them otherwise unchanged.
    """

    size: int
    min_crop_area: float = 1.0
    flip: bool = False
    color_jitter: float = 0.0
    rotated_fraction: float = 0.0
    class_count: int = 0
    jigsaw_fraction: float = 0.0
    min_blocks: int = 1
    max_blocks: int = 4
    augments_galleries: bool = False
    random_orientation: bool = False

    def __call__(self, batch: Batch) -> Batch:
        count, labels = batch["images"].shape[0], batch["labels"]
        images = self._transform_images(batch["images"], batch["draws"][:count])
        if self.rotated_fraction:
            images, labels = rotate_images(images, labels, self.rotated_fraction, self.class_count)
        if "galleries" in batch:
            galleries = batch["galleries"]
            if self.augments_galleries:
                galleries = self._transform_images(galleries, batch["draws"][count:])
            elif galleries.shape[1] != self.size:
                galleries = tf.image.resize(tf.cast(galleries, tf.float32), [self.size, self.size])
            probes, others = tf.split(images, [galleries.shape[0], -1])
            jigsaws = jigsaw(
                probes, tf.cast(galleries, tf.float32), self.max_blocks, seed=batch["seed"], min_blocks=self.min_blocks
            )
            images = tf.concat([jigsaws, others], axis=0)
        return {"images": images, "labels": labels}

    def _transform_images(self, images: tf.Tensor, draws: tf.Tensor) -> tf.Tensor:
        mirrored_axes = [self.random_orientation, self.flip or self.random_orientation]
        boxes = _compute_boxes(draws[:, :4], self.min_crop_area, (draws[:, 4:6] < 0.5) & mirrored_axes)
        images = crop_and_resize(images, boxes, self.size)
        if self.random_orientation:
            images = tf.where(draws[:, 6, None, None, None] < 0.5, tf.transpose(images, [0, 2, 1, 3]), images)
        return (
            apply_color_jitter(images, 1 + self.color_jitter * (2 * draws[:, 7:] - 1)) if self.color_jitter else images
        )


@tf.function(jit_compile=True, autograph=False)
def crop_and_resize(images: tf.Tensor, boxes: tf.Tensor, size: int) -> tf.Tensor:
    """`tf.image.crop_and_resize` with a box for each image. XLA lacks that op, and on a GPU it waits for the host."""
    for axis in (1, 2):
        max_position = images.shape[axis] - 1
        starts, stops = boxes[:, axis - 1, None], boxes[:, axis + 1, None]
        positions = (starts + (stops - starts) * np.linspace(0, 1, size, dtype=np.float32)) * max_position
        indices = tf.clip_by_value(tf.cast(positions, tf.int32), 0, max_position - 1)
        low, high = (
            tf.cast(tf.gather(images, each, axis=axis, batch_dims=1), tf.float32) for each in (indices, indices + 1)
        )
        weights = tf.reshape(
            positions - tf.cast(indices, tf.float32), [-1, size, 1, 1] if axis == 1 else [-1, 1, size, 1]
        )
        images = low + (high - low) * weights
    return images


def _compute_boxes(draws: tf.Tensor, min_area: float, is_mirrored: tf.Tensor) -> tf.Tensor:
    """[N, 4] from `draws` [N, 4]. A box's ends are swapped along each axis that is true in `is_mirrored` [N, 2]."""
    area, aspect_ratio = min_area + (1 - min_area) * draws[:, :1], _MAX_ASPECT_RATIO ** (2 * draws[:, 1:2] - 1)
    sides = tf.minimum(tf.sqrt(area * tf.concat([1 / aspect_ratio, aspect_ratio], axis=1)), 1)
    starts = (1 - sides) * draws[:, 2:]
    return tf.concat(
        [tf.where(is_mirrored, starts + sides, starts), tf.where(is_mirrored, starts, starts + sides)], axis=1
    )


def apply_color_jitter(images: tf.Tensor, factors: tf.Tensor) -> tf.Tensor:
    """Scales the brightness, contrast and saturation of `images` [N, H, W, 3] by `factors` [N, 3].

    All three are linear, so one matrix product replaces keras-cv's passes through HSV.
    """
    brightness, contrast, saturation = tf.unstack(factors[:, :, None, None], axis=1)
    pixels = tf.reshape(images, [images.shape[0], -1, 3])
    matrices = (saturation * tf.eye(3) + (1 - saturation) * _LUMA) * brightness * contrast
    offsets = tf.reduce_mean(pixels, [1, 2], keepdims=True) * brightness * (1 - contrast)
    return tf.reshape(tf.clip_by_value(pixels @ matrices + offsets, 0, 255), images.shape)


def rotate_images(
    images: tf.Tensor, labels: tf.Tensor, fraction: float, class_count: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """Rotates `fraction` of the square `images`. After k quarter turns, a label becomes `label + k * class_count`."""
    per_rotation = int(images.shape[0] * fraction / (ROTATION_COUNT - 1))
    counts = [images.shape[0] - (ROTATION_COUNT - 1) * per_rotation, *[per_rotation] * (ROTATION_COUNT - 1)]
    rotated = [tf.image.rot90(group, k) for k, group in enumerate(tf.split(images, counts))]
    return tf.concat(rotated, axis=0), labels + class_count * np.repeat(np.arange(ROTATION_COUNT), counts)

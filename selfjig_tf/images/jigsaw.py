"""The paper's jigsaw: blocks of a gallery image put into the same positions of a probe image."""

from typing import Any

import tensorflow as tf

from ..errors import SelfJigError

GRID_SIZE = 3
BLOCK_COUNT = GRID_SIZE * GRID_SIZE


def jigsaw(probes: Any, galleries: Any, max_blocks: int = 2, *, seed: Any, min_blocks: int = 1) -> tf.Tensor:
    """Replaces random blocks of each probe's 3 x 3 grid with the same blocks of its gallery image.

    Args:
        probes: [N, H, W, C], of any dtype. A result keeps its probe's label.
        galleries: [N, H, W, C], of the same dtype.
        max_blocks: the paper's m. Each image swaps a number of blocks drawn uniformly from `min_blocks` to m.
        seed: two integers. The same seed gives the same result, eagerly, in `Dataset.map` and under XLA.
        min_blocks: set it to `max_blocks` to swap exactly m.

    Returns:
        [N, H, W, C]. Where a side does not divide by 3, blocks differ by at most one pixel.
    """
    probes, galleries = tf.convert_to_tensor(probes), tf.convert_to_tensor(galleries)
    if probes.shape.rank not in (4, None) or not probes.shape.is_compatible_with(galleries.shape):
        raise SelfJigError(
            f"probes and galleries must share one shape [N, H, W, C]. Received: {probes.shape} and {galleries.shape}"
        )
    shape = tf.shape(probes)
    count, height, width, channels = shape[0], shape[1], shape[2], shape[3]
    swapped = sample_swapped_blocks(count, max_blocks, seed=seed, min_blocks=min_blocks)
    # A row of pixels has one of 8 masks. Copying whole rows from a table of them is far faster than broadcasting.
    bits = 2 ** tf.range(GRID_SIZE)
    row_masks = (
        tf.range(2**GRID_SIZE)[:, None]
        // tf.gather(bits, tf.range(width * channels) // channels * GRID_SIZE // width)
        % 2
    )
    mask_indices = tf.gather(
        tf.reduce_sum(tf.cast(swapped, tf.int32) * bits, 2), tf.range(height) * GRID_SIZE // height, axis=1
    )
    is_integer = probes.dtype.is_integer
    mask = tf.reshape(tf.gather(tf.cast(row_masks, probes.dtype if is_integer else tf.bool), mask_indices), shape)
    # On integers the sum is exact, even where it wraps around, and several times as fast as tf.where.
    mixed = probes + (galleries - probes) * mask if is_integer else tf.where(mask, galleries, probes)
    return tf.ensure_shape(mixed, probes.shape)


def sample_swapped_blocks(count: Any, max_blocks: int, *, seed: Any, min_blocks: int = 1) -> tf.Tensor:
    """bool [count, 3, 3]: the blocks that `jigsaw` takes from the gallery, given the same arguments."""
    if not 0 <= min_blocks <= max_blocks <= BLOCK_COUNT:
        raise SelfJigError(
            f"Blocks must satisfy 0 <= min <= max <= {BLOCK_COUNT}. Received: {min_blocks} and {max_blocks}"
        )
    draws = _sample_integers(count, BLOCK_COUNT + 1, seed)
    swap_counts = min_blocks + draws[:, :1] % (max_blocks - min_blocks + 1)
    keys = draws[:, 1:] * BLOCK_COUNT + tf.range(BLOCK_COUNT, dtype=tf.int64)  # no two are equal
    rank = tf.reduce_sum(tf.cast(keys[:, :, None] > keys[:, None, :], tf.int64), axis=2)
    return tf.reshape(rank < swap_counts, [-1, GRID_SIZE, GRID_SIZE])


def _sample_integers(rows: Any, columns: int, seed: Any) -> tf.Tensor:
    """int64 [rows, columns] in [0, 2^32)."""
    # TensorFlow's seeded ops pick their algorithm by device and compiler. Naming Philox makes all of them agree.
    seed = tf.cast(tf.convert_to_tensor(seed, dtype_hint=tf.int64), tf.int64)
    bits = tf.random.stateless_uniform([rows, columns], seed, minval=None, maxval=None, dtype=tf.uint32, alg="philox")
    return tf.cast(bits, tf.int64)

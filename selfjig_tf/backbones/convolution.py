"""A convolution whose gradient stays fast on small feature maps."""

from itertools import product

import tensorflow as tf

_MAX_UNROLLED_SIDE = 3


def convolve_for_training(images: tf.Tensor, kernel: tf.Tensor, stride: int, padding: str) -> tf.Tensor:
    """`tf.nn.conv2d` on square `images`, on a CPU unrolled into matrix products where the output is at most 3 x 3.

    On such maps TensorFlow's CPU weight gradients are up to 400 times slower than the products, which also skip
    the padding.
    """
    side, kernel_side = images.shape[1], kernel.shape[0]
    output_side = -(-side // stride) if padding == "SAME" else (side - kernel_side) // stride + 1
    if output_side > _MAX_UNROLLED_SIDE or tf.config.list_physical_devices("GPU"):
        return tf.nn.conv2d(images, kernel, stride, padding)
    offset = max((output_side - 1) * stride + kernel_side - side, 0) // 2
    pixels = tf.unstack(tf.reshape(images, [-1, side * side, images.shape[3]]), axis=1)
    taps = tf.unstack(tf.reshape(kernel, [kernel_side**2, *kernel.shape[2:]]))
    # For each output coordinate, the (input coordinate, kernel coordinate) pairs outside the padding.
    windows = [
        [(start + tap, tap) for tap in range(kernel_side) if 0 <= start + tap < side]
        for start in range(-offset, output_side * stride - offset, stride)
    ]
    outputs = [
        tf.add_n([pixels[y * side + x] @ taps[i * kernel_side + j] for (y, i), (x, j) in product(rows, columns)])
        for rows, columns in product(windows, repeat=2)
    ]
    return tf.reshape(tf.stack(outputs, axis=1), [-1, output_side, output_side, kernel.shape[3]])

import itertools

import numpy as np
import tensorflow as tf

from selfjig_tf.training.augmentation import (
    DRAW_COUNT,
    Augmentation,
    apply_color_jitter,
    crop_and_resize,
    rotate_images,
)

IMAGES = np.random.default_rng(0).uniform(0, 255, (16, 6, 6, 3)).astype(np.float32)


def test_a_label_tells_the_class_and_how_far_the_image_was_turned():
    labels = np.arange(16) % 5
    images, targets = rotate_images(tf.constant(IMAGES), tf.constant(labels), 0.375, class_count=5)
    turns, classes = np.divmod(targets.numpy(), 5)
    assert classes.tolist() == labels.tolist()
    assert np.bincount(turns).tolist() == [10, 2, 2, 2]
    np.testing.assert_array_equal(images, [np.rot90(image, count) for image, count in zip(IMAGES, turns, strict=True)])


def test_colors_vary_with_the_factors_and_stay_in_range():
    factors = np.random.default_rng(1).uniform(0.6, 1.4, (16, 3)).astype(np.float32)
    jittered = apply_color_jitter(tf.constant(IMAGES), factors).numpy()
    assert np.abs(jittered - IMAGES).mean() > 10
    assert (jittered.min(), jittered.max()) == (0, 255)
    np.testing.assert_allclose(apply_color_jitter(tf.constant(IMAGES), tf.ones([16, 3])), IMAGES, atol=1e-3)


def test_a_uniform_gray_only_gets_brighter_or_darker():
    factors = np.random.default_rng(1).uniform(0.6, 1.4, (20, 3)).astype(np.float32)
    gray = apply_color_jitter(tf.fill([20, 2, 2, 3], 100.0), factors).numpy().reshape(20, -1)
    np.testing.assert_allclose(gray, np.broadcast_to(100 * factors[:, :1], gray.shape), atol=1e-3)


def test_random_orientation_gives_all_eight_symmetries():
    image, draws = IMAGES[0], np.full((8, DRAW_COUNT), 0.5, np.float32)
    draws[:, 4:7] = list(itertools.product([0.1, 0.9], repeat=3))
    views = Augmentation(6, random_orientation=True)(
        {"images": tf.stack([image] * 8), "labels": None, "draws": tf.constant(draws)}
    )["images"]
    expected = [np.rot90(each, turns) for each in (image, image[::-1]) for turns in range(4)]
    assert all(any(np.allclose(view, each, atol=0.01) for view in views) for each in expected)


def test_crops_equal_those_of_tensorflow_also_when_mirrored():
    images, boxes = IMAGES.astype(np.uint8), np.random.default_rng(1).random((16, 4), np.float32)
    boxes[0] = [0, 1, 1, 0]
    expected = tf.image.crop_and_resize(images, boxes, range(16), [11, 11])
    np.testing.assert_allclose(crop_and_resize(images, boxes, 11), expected, atol=0.01)

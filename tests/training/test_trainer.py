from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from selfjig_tf import SelfJigError
from selfjig_tf.backbones.convolution import convolve_for_training
from selfjig_tf.images.validation import DecodeSpec
from selfjig_tf.training.augmentation import Augmentation
from selfjig_tf.training.dataset import Gallery, ImageStore, TrainingDataset
from selfjig_tf.training.distribution import detect_distribution
from selfjig_tf.training.recipes import RECIPES
from selfjig_tf.training.train_base import create_trainer
from selfjig_tf.training.trainer import OptimizerConfig
from tests.factories import MUON_RECIPE, RECIPE

SPEC = DecodeSpec(24)
LABELS = np.arange(24) % 3


@pytest.fixture(scope="module")
def dataset():
    """Image i is filled with the value i."""
    store = ImageStore([np.full((24, 24, 3), index, np.uint8) for index in range(24)], SPEC)
    return TrainingDataset(store, np.arange(24), LABELS, 8, Augmentation(24, 0.5, True), seed=0)


def read_image_ids(dataset, steps, *context):
    batches = dataset.build_shard(steps, tf.distribute.InputContext(*context))
    return [batch["images"][:, 0, 0, 0].round().astype(int).tolist() for batch in batches.as_numpy_iterator()]


def compute_updates(dataset, config, recipe=RECIPE, **devices):
    trainer = create_trainer(recipe, 3, replace(detect_distribution(mixed_precision=False), **devices), seed=0)
    parts = trainer.model.backbone, trainer.model.head

    def flatten_weights():
        return [np.concatenate([weight.numpy().ravel() for weight in part.trainable_variables]) for part in parts]

    before = flatten_weights()
    list(trainer.run_steps(dataset, config, range(1)))
    return [new - old for new, old in zip(flatten_weights(), before, strict=True)]


def test_each_pass_shows_every_image_once_in_a_new_order(dataset):
    first, second = np.reshape(read_image_ids(dataset, range(6)), (2, 24)).tolist()
    assert sorted(first) == sorted(second) == list(range(24))
    assert first != second


def test_workers_read_their_own_part_of_a_step_and_can_start_anywhere(dataset):
    (one,), (other,) = (read_image_ids(dataset, range(4, 5), 2, worker, 2) for worker in range(2))
    assert one + other == read_image_ids(dataset, range(5))[4]


@pytest.mark.parametrize("same_class", [True, False])
def test_stage_2_mixes_jigsaws_with_plain_images_in_the_graph(dataset, same_class):
    gallery = Gallery(np.arange(24), LABELS if same_class else None)
    shard = replace(
        dataset, augmentation=replace(dataset.augmentation, jigsaw_fraction=0.5), gallery=gallery
    ).build_shard(range(9), tf.distribute.InputContext())
    images = np.stack([batch["images"].round() for batch in shard.as_numpy_iterator()]).reshape(9, 8, -1)
    low, high = images.min(axis=2), images.max(axis=2)
    assert (low == high)[:, 4:].all()
    assert (low != high)[:, :4].mean() > 0.7
    assert (low % 3 == high % 3).all() == same_class
    assert (
        b"PyFunc"
        not in shard._as_serialized_graph(external_state_policy=tf.data.experimental.ExternalStatePolicy.IGNORE).numpy()
    )


def test_crops_vary_and_half_the_images_are_flipped(dataset):
    ramp = ImageStore([np.tile(np.arange(24, dtype=np.uint8), (24, 1))] * 24, SPEC)
    (batch,) = (
        replace(dataset, store=ramp, batch_size=400)
        .build_shard(range(1), tf.distribute.InputContext())
        .as_numpy_iterator()
    )
    spans = batch["images"][:, 0, -1, 0] - batch["images"][:, 0, 0, 0]
    assert (spans < 0).mean() == pytest.approx(0.5, abs=0.1)
    assert 13 < np.abs(spans).min() < 17 < 22 < np.abs(spans).max()


def test_a_resumed_run_repeats_its_crops_and_two_workers_give_those_of_one(dataset):
    noise = ImageStore(list(np.random.default_rng(0).integers(256, size=(24, 24, 24, 3), dtype=np.uint8)), SPEC)
    dataset = replace(dataset, store=noise, augmentation=replace(dataset.augmentation, color_jitter=0.3))

    def read_last_images(steps, *context):
        return list(dataset.build_shard(steps, tf.distribute.InputContext(*context)))[-1]["images"].numpy()

    expected = read_last_images(range(5))
    np.testing.assert_array_equal(read_last_images(range(4, 5)), expected)
    np.testing.assert_allclose(
        np.concatenate([read_last_images(range(4, 5), 2, worker, 2) for worker in range(2)]), expected, atol=1e-3
    )


def test_the_host_sends_uint8_or_only_indices_to_a_device(dataset):
    for fetch, dtype in {True: tf.uint8, False: tf.int64}.items():
        assert (
            dataset.build_shard(range(1), tf.distribute.InputContext(), fetch, augment=False)
            .element_spec["images"]
            .dtype
            == dtype
        )


def test_streamed_images_equal_in_memory_ones(toy_directory):
    Image.open(toy_directory / "red/00.png").save("other.bmp")
    paths = [str(toy_directory / "blue/00.png"), "other.bmp"]
    in_memory, streamed = ImageStore(paths, SPEC), ImageStore(paths, SPEC, memory=0)
    assert streamed.is_streaming
    np.testing.assert_array_equal(
        tf.function(streamed.fetch_images, autograph=False)(tf.range(2)), in_memory.fetch_images(tf.range(2))
    )


def test_the_two_rates_reach_the_right_layers(dataset):
    (backbone, head), (slow_backbone, same_head) = (
        compute_updates(dataset, OptimizerConfig(lambda _: 0.1, factor)) for factor in (1.0, 0.1)
    )
    np.testing.assert_allclose(same_head, head, atol=1e-6)
    np.testing.assert_allclose(slow_backbone, backbone / 10, atol=1e-6)
    assert np.abs(backbone).max() > 1e-3


@pytest.mark.parametrize(
    ("devices", "recipe", "tolerance"),
    [
        ({"precision": "mixed_float16"}, RECIPE, 0.15),
        ({"precision": "mixed_float16"}, MUON_RECIPE, 0.5),
    ],
    ids=["loss scaling", "loss scaling with Muon"],
)
def test_the_gpu_settings_give_the_same_update(dataset, devices, recipe, tolerance):
    noise = replace(
        dataset,
        store=ImageStore(list(np.random.default_rng(0).integers(256, size=(24, 24, 24, 3), dtype=np.uint8)), SPEC),
    )
    config = OptimizerConfig(lambda _: 0.1, weight_decay=0.5)
    (plain, _), (other, _) = compute_updates(noise, config, recipe), compute_updates(noise, config, recipe, **devices)
    assert np.linalg.norm(other - plain) < tolerance * np.linalg.norm(plain)


def test_a_loss_that_turns_nan_stops_the_run(dataset):
    trainer = create_trainer(RECIPE, 3, detect_distribution(), seed=0)
    with pytest.raises(SelfJigError, match="Loss is"):
        list(trainer.run_steps(dataset, OptimizerConfig(lambda _: 1e30), range(9)))


def test_the_papers_schedule():
    paper = RECIPES["paper"]
    assert (paper.arch, paper.epochs, paper.robust_epochs, paper.batch_size, paper.max_blocks) == (
        "resnet18",
        300,
        10,
        128,
        4,
    )
    assert [paper.compute_stage_1_rate(epoch) for epoch in (0, 29.9, 30, 60, 299)] == pytest.approx(
        [0.1, 0.1, 0.01, 0.001, 1e-10]
    )
    assert (paper.compute_stage_2_rate(0), paper.compute_stage_2_rate(9), paper.backbone_rate) == (0.1, 0.1, 0.01)


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize(("kernel_side", "stride"), [(1, 2), (3, 1), (3, 2), (7, 2)])
def test_the_unrolled_convolution_equals_conv2d(kernel_side, stride, padding):
    rng = np.random.default_rng(0)
    for side in range(1 if padding == "SAME" else kernel_side, 9):
        images, kernel = (
            tf.constant(rng.normal(size=shape), tf.float32)
            for shape in [(2, side, side, 3), (kernel_side, kernel_side, 3, 4)]
        )
        expected = tf.nn.conv2d(images, kernel, stride, padding)
        np.testing.assert_allclose(convolve_for_training(images, kernel, stride, padding), expected, atol=1e-4)


def test_one_compiled_step_fetches_augments_and_updates_as_the_host_pipeline_does(dataset, monkeypatch):
    monkeypatch.setattr("selfjig_tf.training.trainer.get_gpu_memory_bytes", lambda: 2**30)
    augmentation = Augmentation(
        20, 0.5, True, color_jitter=0.3, rotated_fraction=0.375, jigsaw_fraction=0.5, random_orientation=True
    )
    noise = np.random.default_rng(0).integers(256, size=(24, 24, 24, 3), dtype=np.uint8)
    dataset = replace(
        dataset, store=ImageStore(list(noise), SPEC), augmentation=augmentation, gallery=Gallery(np.arange(24), LABELS)
    )
    config = OptimizerConfig(lambda _: 0.1, weight_decay=0.1)
    on_host, on_device = (
        np.concatenate(compute_updates(dataset, config, **devices))
        for devices in ({}, {"use_xla": True, "on_gpu": True})
    )
    assert np.linalg.norm(on_device - on_host) < 0.02 * np.linalg.norm(on_host)

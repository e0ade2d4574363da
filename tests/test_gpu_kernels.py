"""An op with no GPU kernel for its types silently runs on the host. The kernel registry shows that without a GPU."""

from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

from selfjig_tf.backbones.registry import load_backbone
from selfjig_tf.backbones.resnet import RMS_POOLING
from selfjig_tf.features.runtimes import DeviceRuntime
from selfjig_tf.images import batch_loading
from selfjig_tf.images.validation import DecodeSpec
from selfjig_tf.training.augmentation import Augmentation
from selfjig_tf.training.dataset import Gallery, ImageStore, TrainingDataset
from selfjig_tf.training.distribution import use_default_device
from selfjig_tf.training.train_base import create_trainer
from selfjig_tf.training.trainer import OptimizerConfig
from tests.factories import MUON_RECIPE, RECIPE, REFERENCE_DIRECTORY

pytestmark = pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="needs TensorFlow's CUDA build")


def has_kernel(op, device_type):
    def is_satisfied(constraint):
        value = op.node_def.attr[constraint.name]
        return set([value.type] if value.type else value.list.type) <= set(constraint.allowed_values.list.type)

    return any(
        kernel.device_type in (device_type, "DEFAULT") and all(map(is_satisfied, kernel.constraint))
        for kernel in kernels.get_registered_kernels_for_op(op.type).kernel
    )


def list_host_ops(function):
    """Integer ops are left out, because TensorFlow computes shapes and indices on the host by design."""
    return {
        (op.type, *(tensor.dtype.name for tensor in op.inputs))
        for op in function.graph.get_operations()
        if any(tensor.dtype.is_floating or tensor.dtype == tf.uint8 for tensor in [*op.inputs, *op.outputs])
        and not has_kernel(op, "GPU")
    }


def test_the_check_finds_the_host_resize():
    function = tf.function(lambda images: tf.image.resize(images, [4, 4], antialias=True))
    assert [name for name, *_ in list_host_ops(function.get_concrete_function(tf.zeros([8, 8, 3])))] == [
        "ScaleAndTranslate"
    ]


def test_resizing_a_batch_stays_on_the_gpu():
    assert not list_host_ops(batch_loading._resize_padded.get_concrete_function())


def test_float16_embedding_without_xla_stays_on_the_gpu(tiny_extractor):
    members = [REFERENCE_DIRECTORY / "siglip", REFERENCE_DIRECTORY / "dinov2-registers", tiny_extractor]
    backbone = load_backbone("+".join(map(str, members)), 32)
    backbone.members[-1].layout[RMS_POOLING] = {"mirror": True}
    function = DeviceRuntime(backbone, ["CPU:0"])._trace_forward("CPU:0", tf.float16, False)
    assert not list_host_ops(function.get_concrete_function(tf.TensorSpec([4, 32, 32, 3], tf.uint8)))


@pytest.mark.parametrize(("precision", "recipe"), [("mixed_bfloat16", MUON_RECIPE), ("mixed_float16", RECIPE)])
def test_a_training_step_without_xla_stays_on_the_gpu(monkeypatch, precision, recipe):
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda _: ["GPU"])  # for `convolve_for_training`
    indices, augmentation = (
        np.arange(8),
        Augmentation(20, 0.5, True, 0.3, 0.375, jigsaw_fraction=0.5, random_orientation=True),
    )
    store = ImageStore(list(np.zeros((8, 24, 24, 3), np.uint8)), DecodeSpec(24))
    dataset = TrainingDataset(store, indices, indices % 2, 8, augmentation, 0, Gallery(indices, indices % 2))
    trainer = create_trainer(recipe, 2, replace(use_default_device(), precision=precision), seed=0)
    step = trainer.trace_step(OptimizerConfig(lambda _: 0.1, 0.5, 0.1, 0.1, 1.0), augmentation, store)
    batch = dataset.build_shard(range(1), tf.distribute.InputContext(), fetch=False, augment=False).element_spec
    assert not list_host_ops(step.func.get_concrete_function(batch, **step.keywords))
    # An int32 variable would stay on the host, where a compiled step cannot reach it.
    assert tf.int32 not in {variable.value.dtype for variable in trainer.state}

"""Prints, as JSON, what training does on two logical CPUs. They can only be made in a fresh process."""

import json
import re
import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from selfjig_tf.arrays import normalize_rows
from selfjig_tf.backbones.registry import load_backbone
from selfjig_tf.features.extractor import Extractor
from selfjig_tf.features.runtimes import DeviceRuntime
from selfjig_tf.images.validation import DecodeSpec
from selfjig_tf.training import augmentation
from selfjig_tf.training.contrastive import train_contrastively
from selfjig_tf.training.dataset import Gallery, ImageStore, TrainingDataset
from selfjig_tf.training.distribution import detect_distribution
from selfjig_tf.training.models import ClassifierModel, FusedBatchNorm
from selfjig_tf.training.optimizers import create_optimizer
from selfjig_tf.training.recipes import AdaptationRecipe
from selfjig_tf.training.train_base import create_trainer
from selfjig_tf.training.trainer import OptimizerConfig, Trainer
from tests.factories import RECIPE, REFERENCE_DIRECTORY

two, one = detect_distribution(2, mixed_precision=False), detect_distribution(1, mixed_precision=False)
images = np.random.default_rng(0).integers(256, size=(9, 24, 24, 3), dtype=np.uint8)
labels = np.arange(9) % 3
config = OptimizerConfig(lambda _: 0.1, backbone_rate_factor=0.5, weight_decay=0.1, clip_norm=0.5)


def create_shallow_trainer(devices, muon_decay=None):
    """One convolution and BatchNorm. A replicated ResNet takes many seconds to trace, so only one check has it."""
    keras.utils.set_random_seed(0)
    with devices.strategy.scope():
        norm = FusedBatchNorm(synchronized=devices.replica_count > 1)
        layers = keras.layers.Conv2D(8, 3, use_bias=False), norm, keras.layers.GlobalMaxPooling2D()
        network = keras.Sequential([keras.Input([24, 24, 3]), *layers])
        network.width = 8
        return Trainer(ClassifierModel(network, 3), create_optimizer(devices, muon_decay), devices)


def compute_update(trainer):
    weights, strategy = trainer.model.trainable_variables, trainer.distribution.strategy
    before = [weight.numpy() for weight in weights]
    batches = tf.data.Dataset.from_tensors({"images": images[:8].astype(np.float32), "labels": labels[:8]})
    trainer.optimizer.learning_rate = 0.1
    trainer.trace_step(config)(next(iter(strategy.experimental_distribute_dataset(batches))))
    return np.concatenate([(weight.numpy() - old).ravel() for weight, old in zip(weights, before, strict=True)])


op_devices, original_call = {}, augmentation.Augmentation.__call__


def record_op_devices(self, batch):
    result = original_call(self, batch)
    for op in result["images"].graph.get_operations():
        name = re.findall("[a-z]+", op.get_attr("f").name)[1] if op.type == "PartitionedCall" else op.type
        if name in ("gather", "crop", "BatchMatMulV2", "SelectV2"):
            op_devices.setdefault(name, set()).add(tf.DeviceSpec.from_string(op.device).device_index)
    return result


single_update, replicated_update = (
    compute_update(create_trainer(RECIPE, 3, devices, seed=0)) for devices in (one, two)
)
muon_alone, muon_together = (compute_update(create_shallow_trainer(devices, 0.1)) for devices in (one, two))
augmentation.Augmentation.__call__ = record_op_devices
trainer = create_shallow_trainer(two)
dataset = TrainingDataset(
    ImageStore(list(images), DecodeSpec(24)),
    np.arange(9),
    labels,
    8,
    augmentation.Augmentation(24, 0.5, True, color_jitter=0.3, jigsaw_fraction=0.5),
    0,
    Gallery(np.arange(9), labels),
)
steps = len(list(trainer.run_steps(dataset, config, range(4))))
augmentation.Augmentation.__call__ = original_call
backbone = load_backbone(REFERENCE_DIRECTORY / "siglip", 24)
embedded = Extractor(backbone).embed(list(images))


def compute_adaptation_update(distribution):
    recipe = AdaptationRecipe(steps=2, batch_size=8, round_count=1, max_blocks=0)
    with tempfile.TemporaryDirectory() as directory:
        weights = train_contrastively(backbone, embedded, recipe, distribution, 0, Path(directory)).weights
    return np.concatenate([(weights[name] - value).ravel() for name, value in backbone.weights.items()])


adapted_alone, adapted_together = compute_adaptation_update(one), compute_adaptation_update(two)
runtime, embedding_devices = DeviceRuntime(backbone, ["CPU:0", "CPU:1"]), []
runtime.batch_size, runtime.uncompiled_batch_count = 8, 1
trace_forward = runtime._trace_forward


def record_embedding_device(device, dtype, use_xla):
    def compute_features(pixels):
        features = trace_forward(device, dtype, use_xla)(pixels)
        embedding_devices.append([tf.DeviceSpec.from_string(features.device).device_index, dtype.name, use_xla])
        return features

    return compute_features


runtime._trace_forward = record_embedding_device
device_features = np.concatenate([runtime(batch, is_bulk=True) for batch in np.split(images, [3, 6, 8])])
report = {
    "difference": float(np.linalg.norm(single_update - replicated_update) / np.linalg.norm(single_update)),
    "muon_difference": float(np.linalg.norm(muon_alone - muon_together) / np.linalg.norm(muon_alone)),
    "op_devices": {name: sorted(indices) for name, indices in op_devices.items()},
    "adaptation_difference": float(np.linalg.norm(adapted_alone - adapted_together) / np.linalg.norm(adapted_alone)),
    "embedding_cosine": float(
        np.sum(normalize_rows(device_features) * normalize_rows(embedded.features), axis=1).min()
    ),
    "embedding_devices": embedding_devices,
    "finite": steps == 4 and all(np.isfinite(variable.numpy()).all() for variable in trainer.model.variables),
}
print(json.dumps(report))

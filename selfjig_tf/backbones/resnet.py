"""The forward pass of any ResNet v1, derived from its Keras graph (keras-cv's or keras-hub's)."""

from typing import Any, ClassVar, Self

import keras
import numpy as np
import tensorflow as tf

from ..errors import SelfJigError
from .base import IMAGENET, PUBLISHED_SIZE, Backbone, Preset, Weights, require_config_values
from .convolution import convolve_for_training

# An optional layout key, {"mirror": bool}. The features are then root mean squares, optionally over the mirror image.
RMS_POOLING = "rms_pooling"
_LAST_STAGE_COUNT = 2


class ResNet(Backbone):
    """`layout` lists the `steps`, the `stage_ends`, and the `features` among those."""

    family = "resnet"
    presets: ClassVar = {
        "resnet18": Preset("timm/resnet18.tv_in1k", "bbd144b3e5565108aad885f145491d11bc6ce807", IMAGENET, 47),
        "resnet50": Preset("timm/resnet50.tv_in1k", "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa", IMAGENET, 102),
    }

    @classmethod
    def accepts_config(cls, config: dict[str, Any]) -> bool:
        architecture = config.get("architecture", config.get("class_name", ""))
        if not architecture.lower().startswith("resnet"):
            return False
        if architecture.startswith("resnetv2") or config.get("config", {}).get("use_pre_activation"):
            raise SelfJigError(f"Pre-activation ResNets are not supported. Received: {architecture}")
        # keras-hub ignores timm's constructor arguments, and would build the standard network from these weights.
        arguments = {
            name: value for name, value in config.get("model_args", {}).items() if not name.startswith(("drop", "num_"))
        }
        standard = {"act_layer": "relu", "output_stride": 32, "in_chans": 3}
        require_config_values(arguments, dict.fromkeys(arguments) | standard)
        return True

    @classmethod
    def convert_keras_model(cls, model: Any, feature_stage_count: int = _LAST_STAGE_COUNT) -> Self:
        """The default includes stage 3, whose textures separate classes that ImageNet does not have."""
        steps: list[dict[str, Any]] = []
        weights: dict[str, np.ndarray] = {}
        producers = {id(model.inputs[0]): "images"}
        for layer in model.layers[1:]:
            inputs = [producers[id(tensor)] for tensor in keras.tree.flatten(layer.input)]
            if isinstance(layer, keras.layers.BatchNormalization) and f"{inputs[0]}/kernel" in weights:
                gamma, beta, mean, variance = layer.get_weights()
                scale = gamma / np.sqrt(variance + layer.epsilon)
                weights |= {f"{inputs[0]}/scale": scale, f"{inputs[0]}/bias": beta - mean * scale}
                producers[id(layer.output)] = inputs[0]
                continue
            if isinstance(layer, keras.layers.Conv2D):
                weights[f"{layer.name}/kernel"] = layer.get_weights()[0]
            steps.append({"name": layer.name, "inputs": inputs, **_describe_layer(layer)})
            producers[id(layer.output)] = layer.name
        # Both libraries name a block's output like "stack3_block1_out". A stage ends with its last block.
        outputs = [layer.name for layer in model.layers if layer.name.endswith("_out")]
        stage_ends = list({name.partition("_block")[0]: name for name in outputs}.values())
        layout = {"steps": steps, "stage_ends": stage_ends, "features": stage_ends[-feature_stage_count:]}
        return cls(PUBLISHED_SIZE, layout, weights)

    @property
    def feature_dims(self) -> tuple[int, ...]:
        dims = {"images": 3}
        for step in self.layout["steps"]:
            name = step["name"]
            dims[name] = len(self.weights[f"{name}/bias"]) if step["op"] == "conv" else dims[step["inputs"][0]]
        return tuple(dims[name] for name in self.layout["features"])

    def count_flops(self) -> float:
        sides = {"images": float(self.size)}
        for step in self.layout["steps"]:
            sides[step["name"]] = sides[step["inputs"][0]] / step.get("stride", 1)
        return sum(
            2 * side**2 * self.weights[f"{name}/kernel"].size
            for name, side in sides.items()
            if f"{name}/kernel" in self.weights
        )

    def list_trainable_weights(self, last_stages_only: bool) -> list[str]:
        names = [step["name"] for step in self.layout["steps"]]
        frozen_stages = self.layout["stage_ends"][:-_LAST_STAGE_COUNT] if last_stages_only else []
        trainable = names[names.index(frozen_stages[-1]) :] if frozen_stages else names
        return sorted(name for name in self.weights if name.split("/")[0] in trainable and not name.endswith("/scale"))

    def fold_weights(self, weights: Weights) -> dict[str, tf.Tensor]:
        folded = {}
        for name in (step["name"] for step in self.layout["steps"] if step["op"] == "conv"):
            folded[f"{name}/kernel"] = tf.multiply(weights[f"{name}/kernel"], weights[f"{name}/scale"])
            folded[f"{name}/bias"] = tf.convert_to_tensor(weights[f"{name}/bias"])
        return folded

    def compute_feature_maps(self, folded_weights: Weights, images: tf.Tensor, training: bool) -> list[tf.Tensor]:
        pooling = self.layout.get(RMS_POOLING)
        if pooling and pooling["mirror"]:
            maps = self._run_steps(folded_weights, tf.concat([images, tf.reverse(images, [2])], 0), training)
        elif training or images.shape[0] is not None:  # a fixed batch size is for LiteRT or XLA
            maps = self._run_steps(folded_weights, images, training)
        else:
            # Without AVX-512, oneDNN runs a 2-D convolution of one image in its reference kernel, 500 times slower.
            # A 3-D convolution of depth 1 gives the same values in an optimized kernel.
            maps = tf.cond(
                tf.shape(images)[0] == 1,
                lambda: [volume[:, 0] for volume in self._run_steps(folded_weights, images[:, None], training)],
                lambda: self._run_steps(folded_weights, images, training),
            )
        return [_rescale_to_rms(feature_map, 1 + pooling["mirror"]) for feature_map in maps] if pooling else maps

    def _run_steps(self, weights: Weights, images: tf.Tensor, training: bool) -> list[tf.Tensor]:
        """`images` is [N, H, W, 3] or [N, 1, H, W, 3]."""
        outputs, depth = {"images": images}, [1] * (images.shape.rank - 4)
        for step in self.layout["steps"]:
            name, x = step["name"], outputs[step["inputs"][0]]
            strides = [1, *depth, step.get("stride"), step.get("stride"), 1]
            match step["op"]:
                case "conv":
                    kernel = weights[f"{name}/kernel"]
                    if depth:
                        x = tf.nn.conv3d(x, tf.expand_dims(kernel, 0), strides, step["padding"])
                    else:
                        convolve = convolve_for_training if training else tf.nn.conv2d
                        x = convolve(x, kernel, step["stride"], step["padding"])
                    x = tf.nn.bias_add(x, weights[f"{name}/bias"])
                case "pool":
                    x = tf.nn.max_pool(x, [1, *depth, step["window"], step["window"], 1], strides, step["padding"])
                case "pad":
                    x = tf.pad(x, [[0, 0]] * (1 + len(depth)) + [*step["sides"], [0, 0]])
                case "add":
                    x = x + outputs[step["inputs"][1]]
                case "relu":
                    x = tf.nn.relu(x)
            outputs[name] = x
        return [outputs[name] for name in self.layout["features"]]


def _describe_layer(layer: keras.Layer) -> dict[str, Any]:
    if isinstance(layer, keras.layers.Conv2D) and not layer.use_bias:
        return {"op": "conv", "stride": layer.strides[0], "padding": layer.padding.upper()}
    if isinstance(layer, keras.layers.MaxPooling2D):
        window, stride = layer.pool_size[0], layer.strides[0]
        return {"op": "pool", "window": window, "stride": stride, "padding": layer.padding.upper()}
    if isinstance(layer, keras.layers.ZeroPadding2D):
        return {"op": "pad", "sides": [list(side) for side in layer.padding]}
    if isinstance(layer, keras.layers.Add):
        return {"op": "add"}
    if isinstance(layer, keras.layers.Activation) and layer.activation is keras.activations.relu:
        return {"op": "relu"}
    raise SelfJigError(f"Only the original ResNet design is supported. This one has the layer {layer.name}.")


def _rescale_to_rms(feature_map: tf.Tensor, view_count: int) -> tf.Tensor:
    """[view_count * N, h, w, C] to a map [N, h, w, C] whose spatial mean is the root mean square."""
    # Squaring directly after a ReLU would stop Grappler from fusing the convolutions, so the reshape comes first.
    first, *mirrored = tf.unstack(
        tf.square(tf.cast(tf.reshape(feature_map, [view_count, -1, *feature_map.shape[1:]]), tf.float32))
    )
    squares = tf.add_n([first, *(tf.reverse(view, [2]) for view in mirrored)]) / view_count
    return squares * tf.math.rsqrt(tf.reduce_mean(squares, [1, 2], keepdims=True) + 1e-12)

"""DINOv2 (Oquab et al., 2024), a self-supervised vision transformer, as a feature pyramid.

The transformer sees the image at 14/16 of its size, so that a patch is a stride of 16. Level 4
joins the outputs of four of its blocks, and level 5 pools that. A patch is too coarse to place a
small object, so the levels 2 and 3 come from a few new convolutions on the image itself.

The transformer is that of Dosovitskiy et al. (2021), for images of any shape. Its tokens are
[batch * windows, 1 + patches, channels]. Each window has its own copy of the class token, as in
RF-DETR (Robinson et al., 2025). With one window, this is the published network.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import tensorflow as tf
import tf_keras

from configs.errors import InputError, as_input_error
from configs.schema import Params
from modeling import layers
from modeling.base_backbone import BuiltInBackbone
from modeling.layers.transformer import Attention, LayerNorm, Linear, gelu
from modeling.metrics.evaluator import Arrays
from modeling.weights import pretrained
from modeling.weights.published import config_beside
from modeling.weights.pytorch_formats import convert_weights, require_values

PATCH_SIZE, _STRIDE, _STORED_SIDE = 14, 16, 37
_EPSILON = 1e-6  # the layer norms' epsilon
# Adam moves all weights of a layer at one rate. On some 1,500 channels of unit size, the layers
# that read level 4 would change their outputs far faster than those of the head do.
_GAIN = 0.1
_SMALL = "hf://facebook/dinov2-small@ed25f3a31f01632728cabb09d1542f84ab7b0056"
_IN_CONFIG = {  # our settings, as the config.json of `transformers` calls them
    "dinov2.hidden_size": "hidden_size",
    "dinov2.num_heads": "num_attention_heads",
    "dinov2.num_blocks": "num_hidden_layers",
}
_ONLY = {"model_type": "dinov2", "patch_size": PATCH_SIZE, "image_size": PATCH_SIZE * _STORED_SIDE}
_ONLY |= {"hidden_act": "gelu", "use_swiglu_ffn": False, "mlp_ratio": 4, "layer_norm_eps": _EPSILON}
_LAYERS = {  # from the names of `transformers` to ours; applied in order
    r"^embeddings\.cls_token": "embedding.class_token",
    r"^embeddings\.position_embeddings": "embedding.positions",
    r"^embeddings\.patch_embeddings\.projection": "embedding",
    r"^encoder\.layer\.": "block",
    r"^layernorm": "norm",
    r"attention\.attention": "attention",
    r"output\.dense": "output",
    r"layer_(scale\d)\.lambda1": r"\1",
    r"mlp\.": "",
    r"^": "backbone.",
}


@dataclass(frozen=True)
class Windows:
    """A grid of patches that is divided into equal windows."""

    counts: tuple[int, int]  # the number of windows down and across
    size: tuple[int, int]  # the height and width of a window, in patches

    @classmethod
    def covering(cls, height: int, width: int, longest: int | None) -> "Windows":
        """The fewest windows that cover a grid and have no side above `longest`."""
        down, across = (math.ceil(side / (longest or side)) for side in (height, width))
        return cls((down, across), (math.ceil(height / down), math.ceil(width / across)))

    @property
    def grid(self) -> tuple[int, int]:
        return self.counts[0] * self.size[0], self.counts[1] * self.size[1]

    def split(self, x: tf.Tensor) -> tf.Tensor:
        """From [batch, *grid, channels] to [batch * windows, patches, channels]."""
        (height, width), channels = self.size, x.shape[-1]
        x = tf.reshape(x, [-1, height, self.counts[1], width * channels])
        return tf.reshape(tf.transpose(x, [0, 2, 1, 3]), [-1, height * width, channels])

    def join(self, x: tf.Tensor) -> tf.Tensor:
        """The inverse of `split`."""
        (height, width), channels = self.size, x.shape[-1]
        x = tf.reshape(x, [-1, self.counts[1], height, width * channels])
        return tf.reshape(tf.transpose(x, [0, 2, 1, 3]), [-1, *self.grid, channels])


class DINOv2(BuiltInBackbone):
    """Returns the features of levels 2 to 5, as far as the pyramid uses them."""

    needs_static_size = True
    weight_settings = (*_IN_CONFIG,)
    new_layers = ("backbone/detail/",)
    first_kernel = "backbone/embedding/kernel"

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        self._settings = params.dinov2
        channels, num_heads, num_blocks = _sizes(params).values()
        if channels % num_heads:
            fault = f"dinov2.hidden_size is {channels}, which {num_heads} heads cannot share evenly"
            raise InputError(f"{fault}. Change it or dinov2.num_heads.")
        self.embedding = _Embedding(channels, PATCH_SIZE, _STORED_SIDE)
        self.blocks = [_Block(f"block{index}", channels, num_heads) for index in range(num_blocks)]
        self.norm = LayerNorm("norm", _EPSILON)
        self.detail = _Detail(params) if params.architecture.levels[0] < 4 else None

    def call(self, images: tf.Tensor, training: bool = False) -> layers.Features:
        if None in images.shape[1:3]:
            raise InputError("The dinov2 backbone needs images whose size is known when tracing.")
        height, width = _grid(images.shape[1:3])
        windows = Windows.covering(height, width, self._settings.window_size)
        padded = tf.image.pad_to_bounding_box(images, 0, 0, *(_STRIDE * n for n in windows.grid))
        resized = tf.image.resize(padded, [PATCH_SIZE * n for n in windows.grid])
        x = _GAIN * tf.concat(self.block_outputs(resized, windows), axis=-1)[:, :height, :width]
        features = {4: x, 5: tf.nn.avg_pool2d(x, 2, 2, "SAME")}
        return (self.detail(images, x, training=training) if self.detail else {}) | features

    def block_outputs(self, images: tf.Tensor, windows: Windows) -> list[tf.Tensor]:
        """The normalised patches after each quarter of the blocks, [batch, *grid, channels]."""
        ends = {math.ceil(len(self.blocks) * quarter / 4) for quarter in (1, 2, 3, 4)}
        x, outputs = self.embedding(images, windows), []
        for number, block in enumerate(self.blocks, start=1):
            is_global = number % self._settings.global_every == 0
            x = block(x, math.prod(windows.counts) if is_global else 1)
            if number in ends:
                outputs.append(windows.join(self.norm(x[:, 1:])))
        return outputs

    @classmethod
    def depth(cls, name: str) -> int:
        found = re.match(r"backbone/block(\d+)", name)
        return int(found[1]) + 1 if found else 0

    @classmethod
    def auto_settings(cls, params: Params) -> dict[str, Any]:
        return _sizes(params)

    @classmethod
    def settings_at_other_sizes(cls, params: Params) -> dict[str, Any]:
        """Attention stays as it was trained: global, or within windows of at most that size."""
        windows = Windows.covering(*_grid(params.input.size), params.dinov2.window_size)
        return {"dinov2.window_size": None if windows.counts == (1, 1) else max(windows.size)}

    @classmethod
    def published_weights(cls, params: Params) -> str:
        return _SMALL

    @classmethod
    def rename_weights(cls, arrays: Arrays) -> Arrays:
        """`encoder.layer.0.mlp.fc1.weight` is our `backbone/block0/fc1/kernel:0`."""
        if "encoder.layer.0.layer_scale1.lambda1" not in arrays:
            return {}
        used = {k: v for k, v in arrays.items() if k != "embeddings.mask_token"}  # for pretraining
        return convert_weights(used, _LAYERS)

    @classmethod
    def check_settings(cls, params: Params, origin: str) -> None:
        """A wrong number of heads changes no tensor's shape, so only the config can tell."""
        published, own = _published_sizes(origin) or {}, _sizes(params)
        for key in ("dinov2.hidden_size", "dinov2.num_heads"):
            if published.get(key, own[key]) != own[key]:
                fault = f"The weights of {origin} need {key}: {published[key]}"
                raise InputError(f"{fault}. Set it so, or to auto.")


class _Embedding(tf_keras.layers.Layer):
    """Turns images of whole patches into tokens. Positions are stored for a square of patches."""

    def __init__(self, channels: int, patch_size: int, stored_side: int) -> None:
        super().__init__(name="embedding")
        self._channels, self._patch_size, self._stored_side = channels, patch_size, stored_side

    def build(self, shape: tf.TensorShape) -> None:
        channels = self._channels
        self.kernel = self.add_weight("kernel", [*[self._patch_size] * 2, shape[-1], channels])
        self.bias = self.add_weight("bias", [channels], initializer="zeros")
        self.class_token = self.add_weight(
            "class_token", [1, 1, channels], initializer=layers.normal(0.02)
        )
        count = 1 + self._stored_side**2  # the first is the class token's
        self.positions = self.add_weight(
            "positions", [1, count, channels], initializer=layers.normal(0.02)
        )

    def call(self, images: tf.Tensor, windows: Windows) -> tf.Tensor:
        x = tf.nn.bias_add(tf.nn.conv2d(images, self.kernel, self._patch_size, "VALID"), self.bias)
        patches = windows.split(x + self._resized_positions(*windows.grid))
        first = tf.zeros_like(patches[:, :1]) + (self.class_token + self.positions[:, :1])
        return tf.concat([first, patches], axis=1)

    def _resized_positions(self, height: int, width: int) -> tf.Tensor:
        """Bicubic resizing as two matrix products, which compile and export.

        OpenCV's cubic kernel is PyTorch's, which the weights expect. TensorFlow's differs.
        """
        side, x = self._stored_side, self.positions[0, 1:]
        for new in (height, width):
            weights = cv2.resize(np.eye(side), (side, new), interpolation=cv2.INTER_CUBIC)
            x = tf.cast(weights.astype(np.float32), x.dtype) @ tf.reshape(x, [side, -1])
            x = tf.transpose(tf.reshape(x, [new, -1, self._channels]), [1, 0, 2])
        return x


class _Block(tf_keras.layers.Layer):
    """Attention and an MLP, each after a layer norm and before LayerScale (Touvron et al., 2021).

    Attention joins `num_windows` windows in a row: all of an image's to be global, or else one.
    """

    def __init__(self, name: str, channels: int, num_heads: int) -> None:
        super().__init__(name=name)
        self.norm1, self.norm2 = LayerNorm("norm1", _EPSILON), LayerNorm("norm2", _EPSILON)
        self.attention = Attention("attention", channels, num_heads)
        self.fc1, self.fc2 = Linear("fc1", 4 * channels), Linear("fc2", channels)

    def build(self, shape: tf.TensorShape) -> None:
        self.scale1 = self.add_weight("scale1", shape[-1:], initializer="ones")
        self.scale2 = self.add_weight("scale2", shape[-1:], initializer="ones")

    def call(self, x: tf.Tensor, num_windows: int, training: bool = False) -> tf.Tensor:
        _, count, channels = x.shape
        y = tf.reshape(self.norm1(x), [-1, num_windows * count, channels])
        y = self.attention(y, y, y, None, training=training)
        x += self.scale1 * tf.reshape(y, [-1, count, channels])
        y = self.fc2(gelu(self.fc1(tf.reshape(self.norm2(x), [-1, channels]))))
        return x + self.scale2 * tf.reshape(y, [-1, count, channels])


class _Detail(tf_keras.layers.Layer):
    """The levels below 4: convolutions on the image, beside the patches' four quarters."""

    def __init__(self, params: Params) -> None:
        super().__init__(name="detail")
        norm = params.norm_activation

        def conv(name: str, filters: int, stride: int) -> layers.Conv:
            options: dict[str, Any] = {"bias": None, "initializer": "variance_scaling"}
            options |= {"norms": [layers.batch_norm(norm)], "activation": layers.activation(norm)}
            return layers.Conv(name, filters, 3, stride=stride, **options)

        self.level2 = layers.Chain("level2", [conv("conv1", 16, 2), conv("conv2", 32, 2)])
        self.level3 = layers.Chain("level3", [conv("conv1", 64, 2), conv("conv2", 64, 1)])
        self.quarters = layers.Conv("quarters", 4 * 64, 1)

    def call(self, images: tf.Tensor, patches: tf.Tensor, training: bool) -> layers.Features:
        level2 = self.level2(images, training=training)
        level3 = self.level3(level2, training=training)
        quarters = tf.nn.depth_to_space(self.quarters(patches), 2)
        quarters = quarters[:, : level3.shape[1], : level3.shape[2]]
        return {2: level2, 3: tf.concat([level3, quarters], axis=-1)}


def _grid(size: Sequence[int]) -> tuple[int, int]:
    """The number of patches down and across an image of that size."""
    height, width = (math.ceil(side / _STRIDE) for side in size)
    return height, width


def _sizes(params: Params) -> dict[str, int]:
    """The settings of `_IN_CONFIG`, with each `auto` read from the weights' config.json."""
    sizes = {key: params.flattened()[key] for key in _IN_CONFIG}
    if not (missing := [key for key, value in sizes.items() if value == "auto"]):
        return sizes
    if not (published := _published_sizes(params.train.checkpoint.path)):
        fault = "train.checkpoint.path has no config.json, so DINOv2's size is unknown"
        raise InputError(f"{fault}. Set {', '.join(missing)}.")
    return sizes | {key: published[key] for key in missing}


def _published_sizes(origin: str) -> dict[str, int] | None:
    """The settings that the config.json beside the weights gives, if there is one."""
    origin = _SMALL if origin == "imagenet" else origin
    if not (config := config_beside(origin, pretrained.ADVICE)):
        return None
    require_values(config, _ONLY, origin)
    with as_input_error(origin, "Give a Dinov2Model as `transformers` saves it.", KeyError):
        return {key: config[theirs] for key, theirs in _IN_CONFIG.items()}

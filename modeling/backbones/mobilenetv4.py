"""MobileNetV4-Conv-Small (Qin et al., 2024), padded as timm's ImageNet weights expect.

It has only convolutions, ReLU and sums, which every mobile accelerator runs in int8.
"""

import re
from typing import NamedTuple

import tensorflow as tf
import tf_keras

from configs.network import NormActivation
from configs.schema import Params
from modeling import layers
from modeling.base_backbone import BuiltInBackbone
from modeling.metrics.evaluator import Arrays
from modeling.weights import pytorch_formats

_WEIGHTS = (
    "hf://timm/mobilenetv4_conv_small.e2400_r224_in1k@331fb803779522b685cf942e15f914fb6741c1eb"
)
_TIMM_LAYERS = {
    r"^conv_stem": "stem",
    r"^bn1": "stem.norm",
    r"^blocks\.(\d)\.(\d+)": r"stage\1.block\2",
    r"\.conv\.": ".",
    r"\.bn1?\.": ".norm.",
}


class _UIB(NamedTuple):
    """A row of the paper's table: a universal inverted bottleneck."""

    start: int  # the size of the depthwise kernel before the expansion; 0 is none
    middle: int  # the size of the one after it
    expansion: int


_FUSED = [(32, 32), (96, 64)]  # the channels of a strided 3 x 3 convolution, and of a 1 x 1
_BOTTLENECKS = {  # by the stage's channels
    96: [_UIB(5, 5, 3), *[_UIB(0, 3, 2)] * 4, _UIB(3, 0, 4)],
    128: [_UIB(3, 3, 6), _UIB(5, 5, 4), _UIB(0, 5, 4), _UIB(0, 5, 3), *[_UIB(0, 3, 4)] * 2],
}


class MobileNetV4(BuiltInBackbone):
    """Returns the features of levels 2 to 5. Stages above `max_level` are left out."""

    first_kernel = "backbone/stem/kernel"

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        norm = params.norm_activation.replace({"batch_norm_epsilon": 1e-5})
        stages = [
            [_conv("block0", wide, 3, norm, stride=2), _conv("block1", out, 1, norm)]
            for wide, out in _FUSED
        ]
        inputs = _FUSED[-1][1]
        for channels, rows in _BOTTLENECKS.items():
            blocks = [_Block("block0", rows[0], inputs, channels, norm)]
            blocks += [
                _Block(f"block{index}", row, channels, channels, norm)
                for index, row in enumerate(rows[1:], start=1)
            ]
            stages, inputs = [*stages, blocks], channels
        stages.append([_conv("block0", 960, 1, norm)])  # it widens level 5
        top = params.architecture.levels[-1]
        self.stem = _conv("stem", 32, 3, norm, stride=2)
        self.stages = [
            layers.Chain(f"stage{index}", blocks)
            for index, blocks in enumerate(stages if top >= 5 else stages[: top - 1])
        ]

    def call(self, images: tf.Tensor, training: bool = False) -> layers.Features:
        x, features = self.stem(images, training=training), {}
        for level, stage in enumerate(self.stages, start=2):
            x = features[min(level, 5)] = stage(x, training=training)
        return features

    @classmethod
    def depth(cls, name: str) -> int:
        return int(found[1]) + 1 if (found := re.match(r"backbone/stage(\d)", name)) else 0

    @classmethod
    def published_weights(cls, params: Params) -> str:
        return _WEIGHTS

    @classmethod
    def rename_weights(cls, arrays: Arrays) -> Arrays:
        """timm's `blocks.2.0.pw_exp.bn.bias` is `backbone/stage2/block0/pw_exp/norm/beta:0`."""
        if "blocks.2.0.dw_start.conv.weight" not in arrays:
            return {}
        renamed = pytorch_formats.convert_weights(arrays, _TIMM_LAYERS)
        return {f"backbone/{name}": array for name, array in renamed.items()}


class _Block(tf_keras.layers.Layer):
    """A block that changes the channels also halves the size, and has no shortcut."""

    def __init__(
        self, name: str, row: _UIB, inputs: int, channels: int, norm: NormActivation
    ) -> None:
        super().__init__(name=name)
        self._has_shortcut, wide, convs = inputs == channels, row.expansion * inputs, []
        if row.start:
            convs.append(_conv("dw_start", inputs, row.start, norm, depthwise=True, linear=True))
        convs.append(_conv("pw_exp", wide, 1, norm))
        if row.middle:
            stride = 1 if self._has_shortcut else 2
            convs.append(_conv("dw_mid", wide, row.middle, norm, stride, depthwise=True))
        self.convs = [*convs, _conv("pw_proj", channels, 1, norm, linear=True)]

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        y = x
        for conv in self.convs:
            y = conv(y, training=training)
        return x + y if self._has_shortcut else y


def _conv(
    name: str,
    filters: int,
    size: int,
    norm: NormActivation,
    stride: int = 1,
    depthwise: bool = False,
    linear: bool = False,
) -> layers.Conv:
    return layers.Conv(
        name,
        filters,
        size,
        stride=stride,
        norms=[layers.batch_norm(norm)],
        activation=None if linear else layers.activation(norm),
        bias=None,
        initializer="variance_scaling",
        symmetric=True,
        depthwise=depthwise,
    )

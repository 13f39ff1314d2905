"""ResNet (He et al., 2016), with the stride on the 3 x 3 convolution of a bottleneck."""

import tensorflow as tf
import tf_keras

from configs.schema import NormActivation, Params
from modeling.architecture import layers
from modeling.architecture.layers import Conv, Features

BLOCKS = {
    10: (1, 1, 1, 1),
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
    200: (3, 24, 36, 3),
}
_TIMM_EPSILON = 1e-5


class ResNet(tf_keras.layers.Layer):
    """Normalised images to the features of levels 2 to 5. Stages above `max_level` are left out.

    The two flavours of pretrained weights differ in three ways. timm's pad their pooling evenly,
    project the first shortcut only where its channels change, and have their own epsilon.
    """

    def __init__(self, params: Params) -> None:
        super().__init__(name="backbone")
        depth, norm = params.resnet.resnet_depth, params.norm_activation
        self._timm = params.resnet_flavor == "timm"
        if self._timm:
            norm = norm.replace({"batch_norm_epsilon": _TIMM_EPSILON})
        bottleneck = depth >= 50
        self.stem = _conv("stem", 64, 7, 2, norm)
        self.stages = []
        for index, count in enumerate(BLOCKS[depth][: params.architecture.levels[-1] - 1]):
            width, stride = 64 * 2**index, 2 if index else 1
            project = index > 0 or bottleneck or not self._timm
            blocks = [_Block("block0", width, stride, bottleneck, project, norm)]
            blocks += [
                _Block(f"block{i}", width, 1, bottleneck, False, norm) for i in range(1, count)
            ]
            self.stages.append(_Stage(f"stage{index + 1}", blocks))

    def call(self, images: tf.Tensor, training: bool = False) -> Features:
        x = self.stem(images, training=training)
        if self._timm:  # after a ReLU, zeros pad a maximum as well as minus infinity does
            x = tf.nn.max_pool2d(layers.pad(x, 1), 3, 2, "VALID")
        else:
            x = tf.nn.max_pool2d(x, 3, 2, "SAME")
        features = {}
        for level, stage in enumerate(self.stages, start=2):
            x = features[level] = stage(x, training=training)
        return features


class _Stage(tf_keras.layers.Layer):
    def __init__(self, name: str, blocks: list["_Block"]) -> None:
        super().__init__(name=name)
        self.blocks = blocks

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        for block in self.blocks:
            x = block(x, training=training)
        return x


class _Block(tf_keras.layers.Layer):
    def __init__(
        self,
        name: str,
        width: int,
        stride: int,
        bottleneck: bool,
        project: bool,
        norm: NormActivation,
    ) -> None:
        super().__init__(name=name)
        out = 4 * width if bottleneck else width
        plan = [(1, 1), (3, stride)] if bottleneck else [(3, stride)]  # (size, stride)
        self.convs = [_conv(f"conv{i + 1}", width, *each, norm) for i, each in enumerate(plan)]
        # A last scale of zero starts the block as the identity (Goyal et al., 2017).
        last, size = f"conv{len(plan) + 1}", 1 if bottleneck else 3
        self.convs.append(_conv(last, out, size, 1, norm, linear=True, gamma="zeros"))
        self.shortcut = _conv("shortcut", out, 1, stride, norm, linear=True) if project else None
        self._activation = layers.activation(norm)

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        shortcut = x if self.shortcut is None else self.shortcut(x, training=training)
        for conv in self.convs:
            x = conv(x, training=training)
        return self._activation(x + shortcut)


def _conv(
    name: str,
    filters: int,
    size: int,
    stride: int,
    norm: NormActivation,
    linear: bool = False,
    gamma: str = "ones",
) -> Conv:
    return Conv(
        name,
        filters,
        size,
        stride=stride,
        norms=[layers.batch_norm(norm, gamma=gamma)],
        activation=None if linear else layers.activation(norm),
        bias=None,
        initializer="variance_scaling",
        symmetric=True,
    )

"""The box and mask heads of the second stage. They take [batch, regions, side, side, channels]."""

import math

import tensorflow as tf
import tf_keras

from configs.mask_rcnn import BoxHead as BoxSettings, ConvHead
from configs.network import NormActivation
from modeling.architecture import layers
from modeling.architecture.layers import Conv


class BoxHead(tf_keras.layers.Layer):
    """Returns float32 logits [batch, regions, classes] and deltas [batch, regions, classes, 4]."""

    def __init__(self, settings: BoxSettings, norm: NormActivation, num_classes: int) -> None:
        super().__init__(name="box_head")
        dense = tf_keras.layers.Dense
        self.convs = [_conv(f"conv{index}", settings, norm) for index in range(settings.num_convs)]
        self.fcs = [dense(settings.fc_dims, name=f"fc{index}") for index in range(settings.num_fcs)]
        normed = range(settings.num_fcs if settings.use_batch_norm else 0)
        self.norms = [layers.batch_norm(norm, f"fc{index}_norm") for index in normed]
        self.classes = dense(num_classes, kernel_initializer=layers.normal(0.01), name="classes")
        self.boxes = dense(4 * num_classes, kernel_initializer=layers.normal(0.001), name="boxes")
        self._activation, self._num_classes = layers.activation(norm), num_classes

    def call(self, regions: tf.Tensor, training: bool = False) -> tuple[tf.Tensor, tf.Tensor]:
        x = tf.reshape(regions, [-1, *regions.shape[2:]])
        for conv in self.convs:
            x = conv(x, training=training)
        x = tf.reshape(x, [-1, math.prod(x.shape[1:])])
        for index, fc in enumerate(self.fcs):
            x = fc(x)
            x = self._activation(self.norms[index](x, training=training) if self.norms else x)
        shape = [-1, regions.shape[1], self._num_classes]
        logits, deltas = tf.cast(self.classes(x), tf.float32), tf.cast(self.boxes(x), tf.float32)
        return tf.reshape(logits, shape), tf.reshape(deltas, [*shape, 4])


class MaskHead(tf_keras.layers.Layer):
    """Returns float32 logits [batch, regions, 2 side, 2 side] for each region's given class."""

    def __init__(self, settings: ConvHead, norm: NormActivation, num_classes: int) -> None:
        super().__init__(name="mask_head")
        self.convs = [_conv(f"conv{index}", settings, norm) for index in range(settings.num_convs)]
        # The paper's 2 x 2 deconvolution of stride 2: each location yields its four quarters.
        self.upsample = _conv("upsample", settings, norm, size=1, outputs=4)
        self.masks = Conv("masks", num_classes, 1, initializer=layers.normal(0.01))

    def call(self, regions: tf.Tensor, classes: tf.Tensor, training: bool = False) -> tf.Tensor:
        _, count, side, _, channels = regions.shape
        x = tf.reshape(regions, [-1, side, side, channels])
        for conv in [*self.convs, self.upsample]:
            x = conv(x, training=training)
        logits = self.masks(tf.reshape(x, [-1, side * side, 4, x.shape[-1] // 4]))
        logits = tf.reshape(tf.cast(logits, tf.float32), [-1, 4 * side * side, logits.shape[-1]])
        wanted = tf.one_hot(tf.reshape(classes, [-1]), logits.shape[-1])[..., None]
        quarters = tf.reshape(logits @ wanted, [-1, side, 2, 2])  # [rows, column, down, across]
        return tf.reshape(tf.transpose(quarters, [0, 2, 1, 3]), [-1, count, 2 * side, 2 * side])


def _conv(name: str, head: ConvHead, norm: NormActivation, size: int = 3, outputs: int = 1) -> Conv:
    return Conv(
        name,
        outputs * head.num_filters,
        size,
        norms=[layers.batch_norm(norm)] if head.use_batch_norm else [],
        activation=layers.activation(norm),
        initializer="he_normal",
        separable=head.use_separable_conv and size > 1,
    )

"""The parts of a vision transformer (Dosovitskiy et al., 2021), for images of any shape.

Tokens are [batch * windows, 1 + patches, channels]. Each window has its own copy of the class
token, as in RF-DETR (Robinson et al., 2025). With one window, this is the published network.
"""

import math
from dataclasses import dataclass

import cv2
import numpy as np
import tensorflow as tf
import tf_keras

from modeling.architecture.layers import normal
from modeling.architecture.transformer import Attention, LayerNorm, Linear, gelu

EPSILON = 1e-6  # of every layer norm


@dataclass(frozen=True)
class Windows:
    """A grid of patches that is divided into equal windows."""

    counts: tuple[int, int]  # the number of windows down and across
    size: tuple[int, int]  # the height and width of each, in patches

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


class Embedding(tf_keras.layers.Layer):
    """Turns images of whole patches into tokens. Positions are stored for a square of patches."""

    def __init__(self, channels: int, patch_size: int, stored_side: int) -> None:
        super().__init__(name="embedding")
        self._channels, self._patch_size, self._stored_side = channels, patch_size, stored_side

    def build(self, shape: tf.TensorShape) -> None:
        channels = self._channels
        self.kernel = self.add_weight("kernel", [*[self._patch_size] * 2, shape[-1], channels])
        self.bias = self.add_weight("bias", [channels], initializer="zeros")
        self.class_token = self.add_weight(
            "class_token", [1, 1, channels], initializer=normal(0.02)
        )
        count = 1 + self._stored_side**2  # the first is the class token's
        self.positions = self.add_weight(
            "positions", [1, count, channels], initializer=normal(0.02)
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


class Block(tf_keras.layers.Layer):
    """Attention and an MLP, each after a layer norm and before LayerScale (Touvron et al., 2021).

    Attention joins `num_windows` windows in a row: all of an image's to be global, or else one.
    """

    def __init__(self, name: str, channels: int, num_heads: int) -> None:
        super().__init__(name=name)
        self.norm1, self.norm2 = LayerNorm("norm1", EPSILON), LayerNorm("norm2", EPSILON)
        self.attention = Attention("attention", channels, num_heads)
        self.fc1, self.fc2 = Linear("fc1", 4 * channels), Linear("fc2", channels)

    def build(self, shape: tf.TensorShape) -> None:
        self.scale1 = self.add_weight("scale1", shape[-1:], initializer="ones")
        self.scale2 = self.add_weight("scale2", shape[-1:], initializer="ones")

    def call(self, x: tf.Tensor, num_windows: int) -> tf.Tensor:
        _, count, channels = x.shape
        y = tf.reshape(self.norm1(x), [-1, num_windows * count, channels])
        x += self.scale1 * tf.reshape(self.attention(y, y, y, None), [-1, count, channels])
        y = self.fc2(gelu(self.fc1(tf.reshape(self.norm2(x), [-1, channels]))))
        return x + self.scale2 * tf.reshape(y, [-1, count, channels])

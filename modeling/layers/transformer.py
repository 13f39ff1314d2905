"""The layers that the transformers of DETR, D-FINE and DINOv2 are made of.

Tokens are [batch, tokens, channels]. Their number may be unknown until the graph runs.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf
import tf_keras

from modeling.layers import Activation
from modeling.ops import sampling

_FIRST_STREAM = 100
Bias: TypeAlias = tf.Tensor | None  # [batch, 1, 1, tokens], added to the logits to hide padding
_Image: TypeAlias = tuple[tf.Tensor, tf.Tensor, Bias] | None  # cross-attention's keys and values


class Dropout:
    """Stateless dropout from each image's seed, new at each call. Without seeds it is off."""

    def __init__(self, rate: float, seeds: tf.Tensor | None) -> None:
        self._rate, self._seeds, self._streams = rate, seeds, itertools.count(_FIRST_STREAM)

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        if self._seeds is None or not self._rate:
            return x
        noise = sampling.uniform(self._seeds, next(self._streams), math.prod(x.shape[1:]))
        kept = tf.cast(tf.reshape(noise, [-1, *x.shape[1:]]) >= self._rate, x.dtype)
        return x * kept / (1 - self._rate)


class Block(tf_keras.layers.Layer):
    """DETR's block: self-attention, cross-attention if `cross`, and a feed-forward network.

    Positions are added to the queries and keys of every attention, and never to the values.
    """

    def __init__(
        self,
        name: str,
        hidden_size: int,
        num_heads: int,
        feedforward_size: int,
        cross: bool = False,
        activation: Activation | None = None,
    ) -> None:
        """The default `activation` is a ReLU."""
        super().__init__(name=name)
        size, self._activation = (hidden_size, num_heads), activation or (lambda x: x)
        self.self_attention = Attention("self_attention", *size)
        self.self_norm = LayerNorm(name="self_attention_norm")
        if cross:
            self.cross_attention = Attention("cross_attention", *size)
            self.cross_norm = LayerNorm(name="cross_attention_norm")
        self.fc1 = Linear("fc1", feedforward_size, relu=activation is None)
        self.fc2 = Linear("fc2", hidden_size)
        self.feedforward_norm = LayerNorm(name="feedforward_norm")

    def call(
        self, x: tf.Tensor, positions: tf.Tensor, bias: Bias, drop: Dropout, image: _Image = None
    ) -> tf.Tensor:
        positions = tf.cast(positions, x.dtype)
        placed = x + positions
        x = self.self_norm(x + drop(self.self_attention(placed, placed, x, bias)))
        if image:
            x = self.cross_norm(x + drop(self.cross_attention(x + positions, *image)))
        return self.feedforward_norm(x + drop(self.fc2(self._activation(self.fc1(x)))))


class Attention(tf_keras.layers.Layer):
    """Multi-head attention (Vaswani et al., 2017)."""

    def __init__(self, name: str, hidden_size: int, num_heads: int) -> None:
        super().__init__(name=name)
        self._heads, self._size = num_heads, hidden_size
        names = "query", "key", "value", "output"
        self.query, self.key, self.value, self.merge = (Linear(part, hidden_size) for part in names)

    def call(
        self, query: tf.Tensor, key: tf.Tensor, value: tf.Tensor, bias: Bias, training: bool = False
    ) -> tf.Tensor:
        width = self._size // self._heads

        def by_head(x: tf.Tensor) -> tf.Tensor:
            return tf.transpose(tf.reshape(x, [*_shape(x)[:2], self._heads, width]), [0, 2, 1, 3])

        scaled = self.query(query) * width**-0.5
        q, k, v = (by_head(x) for x in (scaled, self.key(key), self.value(value)))
        mixed = tf.transpose(attend(q, k, v, bias, training), [0, 2, 1, 3])
        return self.merge(tf.reshape(mixed, [*_shape(mixed)[:2], self._size]))


def attend(q: tf.Tensor, k: tf.Tensor, v: tf.Tensor, bias: Bias, training: bool) -> tf.Tensor:
    """softmax(q k^T + bias) v, on [batch, heads, tokens, width]. Training has a faster gradient."""

    def forward(q: tf.Tensor, k: tf.Tensor, v: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        logits = tf.matmul(q, k, transpose_b=True)
        weights = tf.nn.softmax(logits if bias is None else logits + tf.cast(bias, logits.dtype))
        mixed = weights @ v

        def backward(upstream: tf.Tensor) -> tuple[tf.Tensor, ...]:
            # The softmax's row sums come from the small tensors, as in FlashAttention (Dao et al.,
            # 2022). Subtracting them within the product saves further passes over the weights.
            sums = tf.reduce_sum(upstream * mixed, axis=-1, keepdims=True)
            left = tf.concat([upstream, -sums], axis=-1)
            right = tf.concat([v, tf.ones_like(v[..., :1])], axis=-1)
            d_logits = weights * tf.matmul(left, right, transpose_b=True)
            d_k = tf.matmul(d_logits, q, transpose_a=True)
            return d_logits @ k, d_k, tf.matmul(weights, upstream, transpose_a=True)

        return mixed, backward

    return tf.custom_gradient(forward)(q, k, v) if training else forward(q, k, v)[0]


class Linear(tf_keras.layers.Layer):
    """Keras's `Dense` as one matrix product, which TensorFlow fuses with its bias and ReLU."""

    def __init__(
        self,
        name: str,
        units: int,
        relu: bool = False,
        kernel: str = "glorot_uniform",
        bias: float | np.ndarray = 0.0,
    ) -> None:
        """`kernel` names its initializer, and `bias` is the initial value."""
        super().__init__(name=name)
        self._units, self._relu = units, relu
        self._initial_kernel, self._initial_bias = kernel, bias

    def build(self, shape: tf.TensorShape) -> None:
        kernel, bias = self._initial_kernel, tf.constant_initializer(self._initial_bias)
        self.kernel = self.add_weight("kernel", [shape[-1], self._units], initializer=kernel)
        self.bias = self.add_weight("bias", [self._units], initializer=bias)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        y = tf.nn.bias_add(tf.reshape(x, [-1, x.shape[-1]]) @ self.kernel, self.bias)
        return tf.reshape(tf.nn.relu(y) if self._relu else y, [*_shape(x)[:-1], self._units])


class MLP(tf_keras.layers.Layer):
    """Linear layers of these widths, with ReLUs between them."""

    def __init__(self, name: str, widths: Sequence[int], starts_at_zero: bool = False) -> None:
        super().__init__(name=name)
        *hidden, last = widths
        self.hidden = [Linear(f"layer{i}", width, relu=True) for i, width in enumerate(hidden)]
        kernel = "zeros" if starts_at_zero else "glorot_uniform"
        self.last = Linear(f"layer{len(hidden)}", last, kernel=kernel)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        for layer in self.hidden:
            x = layer(x)
        return self.last(x)


class LayerNorm(tf_keras.layers.Layer):
    """Layer norm. Keras's own uses the batch norm kernel, which is slower and does not export."""

    def __init__(self, name: str, epsilon: float = 1e-5) -> None:
        super().__init__(name=name)
        self._epsilon = epsilon

    def build(self, shape: tf.TensorShape) -> None:
        self.gamma = self.add_weight("gamma", shape[-1:], initializer="ones")
        self.beta = self.add_weight("beta", shape[-1:], initializer="zeros")

    def call(self, x: tf.Tensor) -> tf.Tensor:
        centred = tf.cast(x, tf.float32)
        centred -= tf.reduce_mean(centred, axis=-1, keepdims=True)
        variance = tf.reduce_mean(centred * centred, axis=-1, keepdims=True)
        standardised = centred * tf.math.rsqrt(variance + self._epsilon)
        return tf.cast(standardised, x.dtype) * self.gamma + self.beta


def gelu(x: tf.Tensor) -> tf.Tensor:
    """`tf.nn.gelu` uses `erfc`, which ONNX lacks. LiteRT knows this form as one operator."""
    return 0.5 * x * (1 + tf.math.erf(x * math.sqrt(0.5)))


def _shape(x: tf.Tensor) -> list[int | tf.Tensor]:
    return [side or tf.shape(x)[axis] for axis, side in enumerate(x.shape)]

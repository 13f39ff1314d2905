"""Each of a box's four deltas as a distribution over evenly spaced values (Li et al., 2020)."""

import tensorflow as tf

# A box's centre is within 0.6 sides of its anchor's, and its sides are from 1/20 to 20 times those.
_RANGE = (0.6, 0.6, 3.0, 3.0)


def expected_deltas(logits: tf.Tensor) -> tf.Tensor:
    """The means [..., 4] of the distributions whose logits are [..., 4, bins]."""
    values = tf.linspace(-1.0, 1.0, logits.shape[-1])
    return tf.reduce_sum(tf.nn.softmax(logits) * values, axis=-1) * _RANGE


def spread(deltas: tf.Tensor, bins: int) -> tf.Tensor:
    """Two-hot targets [..., 4, bins]: each delta is split linearly between its two nearest bins."""
    position = (tf.clip_by_value(deltas / _RANGE, -1, 1) + 1) * (bins - 1) / 2
    return tf.nn.relu(1 - tf.abs(position[..., None] - tf.range(bins, dtype=tf.float32)))

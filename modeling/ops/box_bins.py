"""Each of a box's four deltas as a distribution over evenly spaced values (Li et al., 2020)."""

import tensorflow as tf

# A box's centre is within 0.6 sides of its anchor's, and its sides are from 1/20 to 20 times those.
_REACH = (0.6, 0.6, 3.0, 3.0)


def expected_deltas(logits: tf.Tensor) -> tf.Tensor:
    """[..., 4, bins] to the distributions' means, [..., 4]."""
    values = tf.linspace(-1.0, 1.0, logits.shape[-1])
    return tf.reduce_sum(tf.nn.softmax(logits) * values, axis=-1) * _REACH


def spread(deltas: tf.Tensor, bins: int) -> tf.Tensor:
    """[..., 4] to [..., 4, bins]: each is shared between its two nearest bins, as their mean."""
    place = (tf.clip_by_value(deltas / _REACH, -1, 1) + 1) * (bins - 1) / 2
    return tf.nn.relu(1 - tf.abs(place[..., None] - tf.range(bins, dtype=tf.float32)))

"""The sampling of deformable attention (Zhu et al., 2021)."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf


def weighted_samples(
    values: tf.Tensor,
    shapes: Sequence[tuple[int, int]],
    counts: Sequence[int],
    points: tf.Tensor,
    weights: tf.Tensor,
) -> tf.Tensor:
    """Each head's weighted sum of bilinear samples of its own channels, which are 0 off the image.

    values: [batch, locations, channels], the feature maps of these `shapes`, one after another
    counts: how many of the points lie on each of those maps
    points: [batch, queries, heads, points, 2], y and x as fractions of the image
    weights: [batch, queries, heads, points]

    Returns [batch, queries, channels] in float32. A gather is the one form of this that compiles
    under XLA and converts to LiteRT and ONNX.
    """
    _, locations, channels = values.shape
    _, queries, heads, count = weights.shape
    table = tf.reshape(tf.cast(values, tf.float32), [-1, channels // heads])
    heights, widths = np.repeat(shapes, counts, axis=0).T.astype(np.int32)
    starts = np.repeat(np.cumsum([0, *np.prod(shapes, axis=1)[:-1]]), counts).astype(np.int32)
    y, x = (tf.reshape(each, [-1, count]) for each in tf.split(tf.reshape(points, [-1, 2]), 2, -1))

    weights, places, shares = tf.reshape(weights, [-1, count]), [], []
    rows, columns = _neighbours(y, heights), _neighbours(x, widths)
    for row, row_share in rows:
        for column, column_share in columns:
            places.append(starts + row * widths + column)
            shares.append(weights * row_share * column_share)
    place = tf.reshape(tf.concat(places, axis=-1), [-1, queries, heads, 4 * count])
    place += locations * tf.reshape(tf.range(tf.shape(values)[0]), [-1, 1, 1, 1])
    samples = tf.gather(table, tf.reshape(place * heads + tf.range(heads)[:, None], [-1]))
    samples = tf.reshape(samples, [-1, 4 * count, channels // heads])
    mixed = tf.expand_dims(tf.concat(shares, axis=-1), 1) @ samples
    return tf.reshape(mixed, [-1, queries, channels])


def _neighbours(fractions: tf.Tensor, lengths: np.ndarray) -> list[tuple[tf.Tensor, tf.Tensor]]:
    """Along one axis: the index and share of the feature before each point, and of that after."""
    at = fractions * lengths.astype(np.float32) - 0.5
    before, result = tf.floor(at), []
    for index, share in ((before, before + 1 - at), (before + 1, at - before)):
        is_inside = (index >= 0) & (index < lengths.astype(np.float32))  # false for a NaN too
        inside = tf.cast(tf.where(is_inside, index, 0.0), tf.int32)
        result.append((inside, share * tf.cast(is_inside, tf.float32)))
    return result

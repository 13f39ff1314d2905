"""D-FINE's boxes: each edge of a first box moves by the mean of a distribution over offsets.

Edges are in the order y0 x0 y1 x1. An offset is outwards, in sides of the first box.
"""

import numpy as np
import tensorflow as tf

from configs.dfine import DeformableDecoder
from modeling.ops import boxes as box_ops

_OUTWARDS = np.array([-1, -1, 1, 1], np.float32)


def bin_offsets(settings: DeformableDecoder) -> np.ndarray:
    """The paper's weighting function W(n): fine steps near 0, and a long last one at each end."""
    half, curvature = settings.num_bins // 2, settings.bin_curvature
    growth = (1 + curvature * settings.max_offset / 2) ** (1 / (half - 1))
    outwards = np.append((growth ** np.arange(1, half) - 1) / curvature, settings.max_offset)
    return np.concatenate([-outwards[::-1], [0], outwards]).astype(np.float32)


def refined(first: tf.Tensor, probabilities: tf.Tensor, offsets: np.ndarray) -> tf.Tensor:
    """Boxes [..., 4] from the first ones and the distributions [..., 4, bins] of their edges."""
    return first + tf.reduce_sum(probabilities * offsets, axis=-1) * _outward_sides(first)


def targets(first: tf.Tensor, true_boxes: tf.Tensor, offsets: np.ndarray) -> tf.Tensor:
    """The inverse of `refined`: each edge is shared between the two bins on either side of it."""
    wanted = tf.math.divide_no_nan(true_boxes - first, _outward_sides(first))[..., None]
    passed = tf.clip_by_value((wanted - offsets[:-1]) / np.diff(offsets), 0, 1)
    ones = tf.ones_like(wanted)
    return tf.concat([ones, passed], axis=-1) - tf.concat([passed, 0 * ones], axis=-1)


def _outward_sides(boxes: tf.Tensor) -> tf.Tensor:
    size = box_ops.centre_and_size(boxes)[1]
    return tf.concat([size, size], axis=-1) * _OUTWARDS

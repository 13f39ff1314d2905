"""Rotated boxes, as each anchor's correction to its upright box.

A rectangle of angle t is predicted as its centre, its area, its elongation, which is
log(length / width) (cos 2t, sin 2t), and its squareness (cos 4t, sin 4t). None of these jumps where
the angle wraps or where length and width change places. A square has no elongation, so the last
gives its angle.
"""

from typing import Any

import tensorflow as tf

from configs.retinanet import RetinaNetParams
from modeling import losses
from modeling.base_model import Tensors
from modeling.branches import Branch, Inputs, PerAnchor, rows
from modeling.ops import boxes as box_ops, rotated_boxes
from modeling.ops.assignment import Matches

_PARTS = [2, 1, 2, 2]  # the centre, the area, the elongation and the squareness
_SQUARENESS = 0.25  # its weight beside the elongation, in the loss and in the angle
_MAX_LOG = 4.0  # keeps an untrained head's `exp` finite


class CornersBranch(Branch):
    def __init__(self, params: RetinaNetParams) -> None:
        super().__init__(name="corner_head")
        self.per_anchor = PerAnchor(params, sum(_PARTS), size=3)
        self.loss_weights = {"corner_loss": params.corner_head.loss_weight}

    def call(self, inputs: Inputs, training: bool = False) -> Tensors:
        """corner_deltas: [batch, anchors, 7]."""
        return {"corner_deltas": self.per_anchor(inputs.tower)}

    def branch_losses(
        self, labels: Tensors, outputs: Tensors, matches: Matches, boxes: tf.Tensor
    ) -> Tensors:
        """An object whose corners all lie on one point has no known angle, and is left out."""
        corners = matches.take(labels["corners"])
        known = matches.positive & (_norm(corners[..., 0, :] - corners[..., 2, :]) > 1e-2)
        per_anchor = distance(outputs["corner_deltas"], corners, boxes)
        return {"corner_loss": losses.mean_per(per_anchor, known, known)}

    def nms_options(self, outputs: Tensors, boxes: tf.Tensor) -> dict[str, Any]:
        rectangles = decode(outputs["corner_deltas"], boxes)
        return {"shapes": rectangles, "suppress": rotated_boxes.suppress}

    def predict(
        self, outputs: Tensors, found: Tensors, boxes: tf.Tensor, image_size: tf.Tensor
    ) -> Tensors:
        """The boxes become those around the corners, as far as they lie in the image."""
        kept = (rows(each, found["indices"]) for each in (outputs["corner_deltas"], boxes))
        real = tf.cast(found["classes"] > 0, tf.float32)[..., None]
        x, y = (each * real for each in rotated_boxes.corners(decode(*kept)))
        edges = [extreme(each, -1) for extreme in (tf.reduce_min, tf.reduce_max) for each in (y, x)]
        around = box_ops.clip(tf.stack(edges, axis=-1), image_size)
        return {"corners": tf.stack([x, y], axis=-1), "boxes": around}


def encode(corners: tf.Tensor, boxes: tf.Tensor) -> tf.Tensor:
    """Deltas [..., 7] of corners [..., 4, 2] from boxes [..., 4]. Any corner may come first."""
    a, b, c, d = tf.unstack(corners, axis=-2)
    along, across = (b - a + c - d) / 2, (d - a + c - b) / 2
    length, width = (tf.maximum(_norm(each), 1e-2)[..., None] for each in (along, across))
    direction = _doubled(along) - _doubled(across)  # twice the angle, by both pairs of sides
    direction /= _norm(direction)[..., None]
    centre, side, upright = _reference(boxes)
    shift, growth = ((a + b + c + d) / 4 - centre) / side, tf.math.log(length * width / side**2) / 2
    elongation = tf.math.log(length / width) * direction - upright
    return tf.concat([shift, growth, elongation, _doubled(direction)], axis=-1)


def decode(deltas: tf.Tensor, boxes: tf.Tensor) -> tf.Tensor:
    """The rectangles [..., 5] of `rotated_boxes`, from deltas [..., 7] and boxes [..., 4]."""
    shift, growth, elongation, squareness = tf.split(deltas, _PARTS, axis=-1)
    centre, side, upright = _reference(boxes)
    elongation += upright
    cos, sin = tf.split(_doubled(elongation) + _SQUARENESS * squareness, 2, axis=-1)
    angle = tf.atan2(sin, cos) / 4
    aspect = elongation[..., :1] * tf.cos(2 * angle) + elongation[..., 1:] * tf.sin(2 * angle)
    logs = growth + tf.concat([aspect, -aspect], axis=-1) / 2
    sides = side * tf.exp(tf.minimum(logs, _MAX_LOG))
    return tf.concat([centre + shift * side, sides, angle], axis=-1)


def distance(deltas: tf.Tensor, corners: tf.Tensor, boxes: tf.Tensor) -> tf.Tensor:
    """The loss [...]: the sum of the Euclidean errors of the four parts."""
    errors = tf.split(deltas - encode(corners, boxes), _PARTS, axis=-1)
    shift, growth, elongation, squareness = map(_norm, errors)
    return shift + growth + elongation + _SQUARENESS * squareness


def _reference(boxes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """An upright box's centre as x y, the root of its area, and its own elongation."""
    centre, size = box_ops.centre_and_size(boxes)
    (y, x), (height, width) = tf.split(centre, 2, -1), tf.split(tf.maximum(size, 1e-2), 2, -1)
    elongation = tf.concat([tf.math.log(width / height), 0 * width], axis=-1)
    return tf.concat([x, y], axis=-1), tf.sqrt(height * width), elongation


def _doubled(vectors: tf.Tensor) -> tf.Tensor:
    """The complex squares of vectors [..., 2], whose angles are twice theirs."""
    x, y = tf.split(vectors, 2, axis=-1)
    return tf.concat([x * x - y * y, 2 * x * y], axis=-1)


def _norm(vectors: tf.Tensor) -> tf.Tensor:
    """Its gradient is finite at 0."""
    return tf.sqrt(tf.reduce_sum(tf.square(vectors), axis=-1) + 1e-8)

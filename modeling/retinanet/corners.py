"""Rotated boxes, as each anchor's correction to its upright box, and their overlap and NMS.

A rectangle of angle t is predicted as its centre, its area, its elongation, which is
log(length / width) (cos 2t, sin 2t), and its squareness (cos 4t, sin 4t). None of these jumps where
the angle wraps or where length and width change places. A square has no elongation, so the last
gives its angle.

A decoded rectangle is five numbers on the last axis: x and y of its centre, its length and width,
and the angle of its length, in radians from the x axis towards the y axis.
"""

from typing import Any

import tensorflow as tf

from configs.retinanet import RetinaNetParams
from modeling import losses
from modeling.base_model import Tensors
from modeling.losses import Weights
from modeling.ops import boxes as box_ops
from modeling.ops.assignment import Matches
from modeling.retinanet.branch import Branch, BranchInputs, PerAnchor, gather_anchors

_PARTS = [2, 1, 2, 2]  # the centre, the area, the elongation and the squareness
_SQUARENESS = 0.25  # its weight beside the elongation, in the loss and in the angle
_MAX_LOG = 4.0  # keeps an untrained head's `exp` finite
_TINY = 1e-6
_BLOCK = 64  # the candidates that an iteration of NMS compares with all others
_ROUNDS = 3  # the rounds of suppression within a block
_ALONG, _ACROSS = (-0.5, 0.5, 0.5, -0.5), (-0.5, -0.5, 0.5, 0.5)  # the corners, in turn


class CornersBranch(Branch):
    def __init__(self, params: RetinaNetParams) -> None:
        super().__init__(name="corner_head")
        self.per_anchor = PerAnchor(params, sum(_PARTS), size=3)
        self.loss_weights = {"corner_loss": params.corner_head.loss_weight}

    def call(self, inputs: BranchInputs, training: bool = False) -> Tensors:
        """corner_deltas: [batch, anchors, 7]."""
        return {"corner_deltas": self.per_anchor(inputs.tower)}

    def branch_losses(
        self,
        labels: Tensors,
        outputs: Tensors,
        matches: Matches,
        boxes: tf.Tensor,
        weights: Weights,
    ) -> Tensors:
        """An object whose corners all lie on one point has no known angle, and is left out."""
        corners = matches.take(labels["corners"])
        known = matches.positive & (_norm(corners[..., 0, :] - corners[..., 2, :]) > 1e-2)
        per_anchor = distance(outputs["corner_deltas"], corners, boxes)
        return {"corner_loss": losses.mean_per(per_anchor, known, known, weights=weights)}

    def nms_options(self, outputs: Tensors, boxes: tf.Tensor) -> dict[str, Any]:
        rectangles = decode(outputs["corner_deltas"], boxes)
        return {"shapes": rectangles, "suppress": rotated_nms}

    def predict(
        self, outputs: Tensors, found: Tensors, boxes: tf.Tensor, image_size: tf.Tensor
    ) -> Tensors:
        """The boxes become those around the corners, as far as they lie in the image."""
        kept = (
            gather_anchors(values, found["indices"]) for values in (outputs["corner_deltas"], boxes)
        )
        real = tf.cast(found["classes"] > 0, tf.float32)[..., None]
        x, y = (along * real for along in to_corners(decode(*kept)))
        edges = [tf.reduce_min(y, -1), tf.reduce_min(x, -1)]
        edges += [tf.reduce_max(y, -1), tf.reduce_max(x, -1)]
        around = box_ops.clip(tf.stack(edges, axis=-1), image_size)
        return {"corners": tf.stack([x, y], axis=-1), "boxes": around}


def encode(corners: tf.Tensor, boxes: tf.Tensor) -> tf.Tensor:
    """Deltas [..., 7] of corners [..., 4, 2] from boxes [..., 4]. Any corner may come first."""
    a, b, c, d = tf.unstack(corners, axis=-2)
    along, across = (b - a + c - d) / 2, (d - a + c - b) / 2
    length, width = (tf.maximum(_norm(side), 1e-2)[..., None] for side in (along, across))
    direction = _double_angle(along) - _double_angle(across)  # both pairs of sides count
    direction /= _norm(direction)[..., None]
    centre, side, upright = _reference(boxes)
    shift, growth = ((a + b + c + d) / 4 - centre) / side, tf.math.log(length * width / side**2) / 2
    elongation = tf.math.log(length / width) * direction - upright
    return tf.concat([shift, growth, elongation, _double_angle(direction)], axis=-1)


def decode(deltas: tf.Tensor, boxes: tf.Tensor) -> tf.Tensor:
    """Rectangles [..., 5] from deltas [..., 7] and boxes [..., 4]."""
    shift, growth, elongation, squareness = tf.split(deltas, _PARTS, axis=-1)
    centre, side, upright = _reference(boxes)
    elongation += upright
    cos, sin = tf.split(_double_angle(elongation) + _SQUARENESS * squareness, 2, axis=-1)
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


def _double_angle(vectors: tf.Tensor) -> tf.Tensor:
    """The complex squares of vectors [..., 2], whose angles are twice theirs."""
    x, y = tf.split(vectors, 2, axis=-1)
    return tf.concat([x * x - y * y, 2 * x * y], axis=-1)


def _norm(vectors: tf.Tensor) -> tf.Tensor:
    """The Euclidean norm, with a gradient that is finite at 0."""
    return tf.sqrt(tf.reduce_sum(tf.square(vectors), axis=-1) + 1e-8)


def to_corners(rectangles: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """x and y of the corners, each [..., 4]. On the screen they run clockwise."""
    x, y, length, width, angle = tf.split(rectangles, 5, axis=-1)
    along, across, cos, sin = length * _ALONG, width * _ACROSS, tf.cos(angle), tf.sin(angle)
    return x + along * cos - across * sin, y + along * sin + across * cos


def rotated_iou(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """The IoU [...] of pairs of rectangles [..., 5], whose other axes broadcast.

    In its own frame, `b` is an upright box. Pressing the outline of `a` into that box leaves the
    outline of what they share, whose area is the integral of x dy along it (Green's theorem).
    """
    x, y, length, width, angle = tf.unstack(b, axis=-1)
    cos, sin = tf.cos(angle), tf.sin(angle)
    # The corners go on the first axis, since a CPU broadcasts slowly along a short last one.
    xs, ys = (tf.stack(tf.unstack(values, axis=-1)) for values in to_corners(a))
    u, v = (xs - x) * cos + (ys - y) * sin, (ys - y) * cos - (xs - x) * sin
    du, dv = (tf.concat([values[1:], values[:1]], axis=0) - values for values in (u, v))
    start, end = _clamped(v, width / 2), _clamped(v + dv, width / 2)
    rise = tf.where(tf.abs(dv) < _TINY, _TINY, dv)
    first, last = (u + du * tf.clip_by_value((at - v) / rise, 0.0, 1.0) for at in (start, end))
    mean = _mean_clamped(tf.minimum(first, last), tf.maximum(first, last), length / 2)
    shared = tf.nn.relu(tf.reduce_sum(mean * (end - start), axis=0))
    return shared / (a[..., 2] * a[..., 3] + length * width - shared + _TINY)


def rotated_nms(
    rectangles: tf.Tensor,
    scores: tf.Tensor,
    groups: tf.Tensor,
    limit: int,
    iou_threshold: float,
    score_threshold: float,
) -> tuple[tf.Tensor, tf.Tensor]:
    """`nms.suppress` for rectangles [batch, n, 5], which must come by falling score.

    Each iteration takes the best of the undecided candidates. One of them is kept if no better
    one that may yet be kept overlaps it, and it then suppresses all that it overlaps. The result is
    that of greedy NMS, in a few iterations and in memory that is linear in n.
    """
    count = scores.shape[1]
    places = tf.range(count)
    rank = tf.cast(count - places, tf.float32)

    # Sets of candidates are floats of 0 and 1, so that a product of matrices follows a relation.
    def iterate(undecided: tf.Tensor, kept: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        ranks, block = tf.math.top_k(undecided * rank, min(_BLOCK, count))
        own = tf.gather(rectangles, block, batch_dims=1)
        own_groups = tf.gather(groups, block, batch_dims=1)
        close = rotated_iou(own[:, :, None], rectangles[:, None]) > iou_threshold
        later = (block[..., None] < places) & (own_groups[..., None] == groups[:, None])
        suppresses = tf.cast(close & later, tf.float32)
        picks = tf.cast(block[..., None] == places, tf.float32)
        among = tf.matmul(suppresses, picks, transpose_b=True)
        alive = tf.minimum(ranks, 1.0)[:, None]
        for _ in range(_ROUNDS):
            survivors = alive * tf.nn.relu(1 - alive @ among)
            alive *= tf.nn.relu(1 - survivors @ among)
        decided = (survivors @ (picks + suppresses))[:, 0]
        return undecided * tf.nn.relu(1 - decided), kept + (survivors @ picks)[:, 0]

    def has_more(undecided: tf.Tensor, kept: tf.Tensor) -> tf.Tensor:
        best = tf.reduce_max(undecided * rank, axis=1, keepdims=True)
        final = tf.reduce_sum(kept * tf.cast(rank > best, tf.float32), axis=1, keepdims=True)
        return tf.reduce_max(best * tf.cast(final < limit, tf.float32)) > 0

    candidates = tf.cast(scores > score_threshold, tf.float32)
    _, kept = tf.while_loop(has_more, iterate, (candidates, 0 * candidates))
    most = min(limit, count)
    ranks, indices = (
        tf.pad(x, [[0, 0], [0, limit - most]]) for x in tf.math.top_k(kept * rank, most)
    )
    return tf.where(ranks > 0, indices, 0), ranks > 0


def _clamped(values: tf.Tensor, reach: tf.Tensor) -> tf.Tensor:
    return tf.maximum(tf.minimum(values, reach), -reach)


def _mean_clamped(low: tf.Tensor, high: tf.Tensor, reach: tf.Tensor) -> tf.Tensor:
    """The mean of `_clamped` from `low` to `high`, which lie below, within or above the reach."""
    start, end = _clamped(low, reach), _clamped(high, reach)
    below = tf.nn.relu(tf.minimum(high, -reach) - low)
    above = tf.nn.relu(high - tf.maximum(low, reach))
    # A graph's optimizer turns `end - start + tiny` into `end + tiny - start`, which rounds to 0.
    within = tf.maximum(end - start, _TINY)
    return (within * (start + end) / 2 + (above - below) * reach) / (below + within + above)

"""Assigns each anchor or region to a ground-truth object, or to the background.

`labels` is a batch, with `boxes` [batch, objects, 4], and `valid` and `crowd`, bool
[batch, objects]. Matrices are [batch, objects, anchors].
"""

from typing import NamedTuple

import tensorflow as tf

from modeling.ops import boxes as box_ops
from modeling.ops.anchors import Anchors

Labels = dict[str, tf.Tensor]
_RESCUE_CHOICES = 4


class Matches(NamedTuple):
    """Each is [batch, anchors]. An anchor that is neither positive nor negative is ignored."""

    index: tf.Tensor  # int32, the matched object; it means nothing unless the anchor is positive
    positive: tf.Tensor  # bool, whether the anchor has an object
    negative: tf.Tensor  # bool, whether it is background

    def take(self, per_object: tf.Tensor) -> tf.Tensor:
        """Gathers each anchor's target, from [batch, objects, ...] to [batch, anchors, ...]."""
        return tf.gather(per_object, self.index, batch_dims=1)


def match_by_iou(
    anchors: tf.Tensor,  # [anchors, 4] or [batch, anchors, 4], y0 x0 y1 x1 in pixels
    labels: Labels,
    positive_from: float,  # the lowest IoU of a positive
    negative_below: float,  # the IoU that a negative must stay below
    negative_from: float = 0.0,  # the lowest IoU of a negative
    rescue: bool = True,  # allow low-quality matches, so that every object gets an anchor
) -> Matches:
    """Matches each anchor to the object of the highest IoU, as Faster R-CNN and RetinaNet do."""
    iou, on_crowd = _overlaps(anchors, labels)
    index, best = tf.argmax(iou, axis=1, output_type=tf.int32), tf.reduce_max(iou, axis=1)
    positive = (best >= positive_from) & (best > 0)
    negative = (best < negative_below) & (best >= negative_from) & ~positive & ~on_crowd
    matches = Matches(index, positive, negative)
    none_held = tf.fill(tf.shape(labels["valid"]), -1)
    return _rescue(matches, iou, labels["valid"], none_held) if rescue else matches


def match_by_atss(anchors: Anchors, labels: Labels, top_k: int = 9) -> Matches:
    """Adaptive training sample selection (Zhang et al., 2020).

    An object's candidates are the anchors of its `top_k` nearest locations on each level. Those
    centred in it are positive if their IoU reaches the candidates' mean plus standard deviation.
    """
    iou, on_crowd = _overlaps(anchors.boxes, labels)
    y, x = ((anchors.boxes[:, axis] + anchors.boxes[:, axis + 2]) / 2 for axis in (0, 1))
    centre, size = box_ops.centre_and_size(labels["boxes"])
    dy, dx = y - centre[..., :1], x - centre[..., 1:]
    nearness = -(dy * dy + dx * dx)

    nearest, start = [], 0
    for level in tf.split(nearness, anchors.per_level, axis=-1):
        count = min(top_k * anchors.per_location, level.shape[-1])
        nearest.append(start + tf.math.top_k(level, count).indices)
        start += level.shape[-1]
    candidates = tf.concat(nearest, axis=-1)  # [batch, objects, candidates]

    overlap = tf.gather(iou, candidates, batch_dims=2)
    mean, variance = tf.nn.moments(overlap, axes=[-1], keepdims=True)
    inside_y = 2 * tf.abs(tf.gather(y, candidates) - centre[..., :1]) < size[..., :1]
    inside_x = 2 * tf.abs(tf.gather(x, candidates) - centre[..., 1:]) < size[..., 1:]
    # The margin keeps rounding from deciding ties, which are usual among anchors of one size.
    chosen = inside_y & inside_x & (overlap >= (mean + tf.sqrt(variance)) * (1 - 1e-4))
    index, best = _best_claim(candidates, tf.where(chosen, overlap, 0.0), len(anchors.boxes))
    matches = Matches(index, best > 0, (best <= 0) & ~on_crowd)

    owner = tf.gather(index, candidates, batch_dims=1)
    won = chosen & (owner == tf.range(iou.shape[1])[:, None]) & (overlap > 0)
    held = tf.reduce_max(tf.where(won, candidates, -1), axis=-1)
    return _rescue(matches, nearness[..., : anchors.per_level[0]], labels["valid"], held)


def _overlaps(anchors: tf.Tensor, labels: Labels) -> tuple[tf.Tensor, tf.Tensor]:
    """The IoU matrix, 0 for all but valid objects, and which anchors lie on a crowd."""
    iou = box_ops.iou(labels["boxes"][:, :, None], tf.expand_dims(anchors, -3))
    on_crowd = box_ops.on_crowd(anchors, labels["boxes"], labels["crowd"])
    return iou * tf.cast(labels["valid"][..., None], tf.float32), on_crowd


def _best_claim(claims: tf.Tensor, weight: tf.Tensor, anchors: int) -> tuple[tf.Tensor, tf.Tensor]:
    """For each anchor, the object that claims it with the highest weight, and that weight or 0.

    claims, weight: [batch, objects, k], the anchor index and the weight of each claim.
    """
    batch, objects = tf.shape(claims)[0], claims.shape[1]
    slots = claims + anchors * tf.range(batch)[:, None, None]
    best = tf.nn.relu(tf.math.unsorted_segment_max(weight, slots, batch * anchors))
    winners = tf.where(weight >= tf.gather(best, slots), tf.range(objects)[:, None], 0)
    index = tf.maximum(tf.math.unsorted_segment_max(winners, slots, batch * anchors), 0)
    return tf.reshape(index, [-1, anchors]), tf.reshape(best, [-1, anchors])


def _rescue(matches: Matches, quality: tf.Tensor, valid: tf.Tensor, held: tf.Tensor) -> Matches:
    """Adds low-quality matches, so that small and thin objects get an anchor too.

    held: [batch, objects], an anchor that the object has already, or -1. The others get that of
    the highest `quality`; where several want the same one, all but the first try their next best.
    """
    objects, anchors = valid.shape[1], matches.index.shape[1]
    choices = tf.math.top_k(quality, min(_RESCUE_CHOICES, quality.shape[-1])).indices
    earlier = tf.range(objects)[:, None] > tf.range(objects)
    for choice in tf.unstack(choices, axis=-1):
        asking = valid & (held < 0)
        taken = choice[:, :, None] == held[:, None]
        contested = (choice[:, :, None] == choice[:, None]) & asking[:, None] & earlier
        held = tf.where(asking & ~tf.reduce_any(taken | contested, axis=2), choice, held)
    claims = tf.maximum(held, 0)[..., None]
    index, weight = _best_claim(claims, tf.cast(held >= 0, tf.float32)[..., None], anchors)
    forced = weight > 0
    index = tf.where(forced, index, matches.index)
    return Matches(index, matches.positive | forced, matches.negative & ~forced)

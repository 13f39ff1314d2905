"""Greedy NMS for a whole batch at once, in the form that suits an accelerator.

XLA compiles TensorFlow's own NMS to a loop of one box a turn, for one image at a time. Here the
boxes go by falling score, a tile at a time. Within a tile, "a box stays if no box that stays beats
it" is applied to all boxes at once until nothing changes (Zheng et al., 2020, Cluster-NMS).
"""

import tensorflow as tf

from modeling.ops import boxes as box_ops

_TILE = 2048  # boxes
# A turn settles two more links of every chain in which each box beats the next. Beyond that depth,
# a few boxes may stay that greedy NMS would drop.
_TURNS = 32


def suppress(
    boxes: tf.Tensor,
    scores: tf.Tensor,
    groups: tf.Tensor,
    limit: int,
    iou_threshold: float,
    score_threshold: float,
) -> tuple[tf.Tensor, tf.Tensor]:
    """What `nms.suppress` takes and gives."""
    count = scores.shape[1]
    size = min(_TILE, count)
    tiles, (ranked, order) = -(-count // size), tf.math.top_k(scores, count)
    groups = tf.broadcast_to(groups, tf.shape(scores))

    def by_tile(values: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.pad(values, [[0, 0], [0, -count % size]]), [-1, tiles, size])

    def beats(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        """bool [batch, n, m], for the boxes of these indices."""
        a, b = (tf.gather(boxes, each, batch_dims=1) for each in (first, second))
        ours, theirs = (tf.gather(groups, each, batch_dims=1) for each in (first, second))
        close = box_ops.iou(a[:, :, None], b[:, None]) > iou_threshold
        return close & (ours[:, :, None] == theirs[:, None])

    indices, open_ = by_tile(order), by_tile(ranked > score_threshold)

    def add_tile(tile: tf.Tensor, kept: tf.Tensor, real: tf.Tensor) -> tuple[tf.Tensor, ...]:
        own, alive = (tf.gather(each, tile, axis=1) for each in (indices, open_))
        alive &= ~tf.reduce_any(real[..., None] & beats(kept, own), axis=1)
        staying = _staying(alive, beats(own, own) & (tf.range(size)[:, None] < tf.range(size)))
        earliness = tf.where(tf.concat([real, staying], 1), tf.range(limit + size, 0, -1), 0)
        ranks, places = tf.math.top_k(tf.cast(earliness, tf.float32), limit)
        return tile + 1, tf.gather(tf.concat([kept, own], 1), places, batch_dims=1), ranks > 0

    def has_more(tile: tf.Tensor, _: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
        is_open = tf.gather(open_[..., 0], tf.minimum(tile, tiles - 1), axis=1)
        return tf.reduce_any(is_open & ~real[:, -1])

    nothing = tf.tile(tf.zeros_like(order[:, :1]), [1, limit])
    start = tf.constant(0), nothing, nothing > 0
    _, kept, real = tf.while_loop(has_more, add_tile, start, maximum_iterations=tiles)
    return tf.where(real, kept, 0), real


def _staying(alive: tf.Tensor, beats: tf.Tensor) -> tf.Tensor:
    """alive: bool [batch, n]; beats: bool [batch, n, n], whether the first beats the second."""

    def unbeaten(by: tf.Tensor) -> tf.Tensor:
        return alive & ~tf.reduce_any(by[..., None] & beats, axis=1)

    def turn(_: tf.Tensor, may_stay: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        must_stay = unbeaten(may_stay)
        return tf.reduce_any(must_stay != may_stay), unbeaten(must_stay)

    start = tf.constant(True), alive
    return tf.while_loop(lambda is_open, _: is_open, turn, start, maximum_iterations=_TURNS)[1]

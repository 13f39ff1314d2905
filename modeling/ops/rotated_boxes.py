"""The overlap of rotated boxes, and NMS by it.

A rectangle is on the last axis, as x and y of its centre, its length and width, and the radians
from the x axis towards the y axis of its length. All other axes broadcast.
"""

import tensorflow as tf

_TINY = 1e-6
_BLOCK = 64  # the candidates that a turn of NMS compares with all others
_ROUNDS = 3  # of deciding among those
_ALONG, _ACROSS = (-0.5, 0.5, 0.5, -0.5), (-0.5, -0.5, 0.5, 0.5)  # the corners, in turn


def corners(rectangles: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """x and y of the corners, each [..., 4]. On the screen they run clockwise."""
    x, y, length, width, angle = tf.split(rectangles, 5, axis=-1)
    along, across, cos, sin = length * _ALONG, width * _ACROSS, tf.cos(angle), tf.sin(angle)
    return x + along * cos - across * sin, y + along * sin + across * cos


def iou(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """The IoU [...] of pairs of rectangles [..., 5].

    In its own frame, `b` is an upright box. Pressing the outline of `a` into that box leaves the
    outline of what they share, whose area is the integral of x dy along it (Green's theorem).
    """
    x, y, length, width, angle = tf.unstack(b, axis=-1)
    cos, sin = tf.cos(angle), tf.sin(angle)
    # The corners go on the first axis, since a CPU broadcasts slowly along a short last one.
    xs, ys = (tf.stack(tf.unstack(each, axis=-1)) for each in corners(a))
    u, v = (xs - x) * cos + (ys - y) * sin, (ys - y) * cos - (xs - x) * sin
    du, dv = (tf.concat([each[1:], each[:1]], axis=0) - each for each in (u, v))
    start, end = _clamped(v, width / 2), _clamped(v + dv, width / 2)
    rise = tf.where(tf.abs(dv) < _TINY, _TINY, dv)
    first, last = (u + du * tf.clip_by_value((at - v) / rise, 0.0, 1.0) for at in (start, end))
    mean = _mean_clamped(tf.minimum(first, last), tf.maximum(first, last), length / 2)
    shared = tf.nn.relu(tf.reduce_sum(mean * (end - start), axis=0))
    return shared / (a[..., 2] * a[..., 3] + length * width - shared + _TINY)


def suppress(
    rectangles: tf.Tensor,
    scores: tf.Tensor,
    groups: tf.Tensor,
    limit: int,
    iou_threshold: float,
    score_threshold: float,
) -> tuple[tf.Tensor, tf.Tensor]:
    """`nms.suppress` for rectangles [batch, n, 5], which must come by falling score.

    Each turn takes the best of the undecided candidates. One of them stays for certain if no better
    one that may yet stay overlaps it, and it then removes all that it overlaps. The result is that
    of greedy NMS, in a few turns and in memory that is linear in n.
    """
    count = scores.shape[1]
    places = tf.range(count)
    rank = tf.cast(count - places, tf.float32)

    # Sets of candidates are floats of 0 and 1, so that a product of matrices follows a relation.
    def turn(undecided: tf.Tensor, kept: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        ranks, block = tf.math.top_k(undecided * rank, min(_BLOCK, count))
        own, own_groups = (tf.gather(each, block, batch_dims=1) for each in (rectangles, groups))
        close = iou(own[:, :, None], rectangles[:, None]) > iou_threshold
        later = (block[..., None] < places) & (own_groups[..., None] == groups[:, None])
        beats = tf.cast(close & later, tf.float32)
        picks = tf.cast(block[..., None] == places, tf.float32)
        among, alive = tf.matmul(beats, picks, transpose_b=True), tf.minimum(ranks, 1.0)[:, None]
        for _ in range(_ROUNDS):
            staying = alive * tf.nn.relu(1 - alive @ among)
            alive *= tf.nn.relu(1 - staying @ among)
        decided = (staying @ (picks + beats))[:, 0]
        return undecided * tf.nn.relu(1 - decided), kept + (staying @ picks)[:, 0]

    def goes_on(undecided: tf.Tensor, kept: tf.Tensor) -> tf.Tensor:
        best = tf.reduce_max(undecided * rank, axis=1, keepdims=True)
        final = tf.reduce_sum(kept * tf.cast(rank > best, tf.float32), axis=1, keepdims=True)
        return tf.reduce_max(best * tf.cast(final < limit, tf.float32)) > 0

    candidates = tf.cast(scores > score_threshold, tf.float32)
    _, kept = tf.while_loop(goes_on, turn, (candidates, 0 * candidates))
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
    above, within = tf.nn.relu(high - tf.maximum(low, reach)), end - start + _TINY
    return (within * (start + end) / 2 + (above - below) * reach) / (below + within + above)

"""Non-maximum suppression, by TensorFlow's kernel or in the tiles that suit an accelerator.

XLA compiles TensorFlow's own NMS to a loop over single boxes and single images. Here the boxes go
by falling score, a tile at a time. Within a tile, "keep a box if no kept box suppresses it" is
applied to all boxes at once until nothing changes (Zheng et al., 2020, Cluster-NMS).
"""

from collections.abc import Callable
from functools import partial

import tensorflow as tf

from configs.network import Postprocess
from configs.section import resolved
from modeling import private_api
from modeling.ops import boxes as box_ops, loops
from modeling.ops.loops import map_images

_TILE = 2048  # boxes
# An iteration settles two more links of every chain in which each box suppresses the next. Beyond
# that depth, a few boxes may be kept that greedy NMS would drop.
_ITERATIONS = 32
_MAX_UNCHUNKED = 1024  # detections; more take a loop


def suppress(
    boxes: tf.Tensor,
    scores: tf.Tensor,
    groups: tf.Tensor,
    limit: int,
    iou_threshold: float,
    score_threshold: float,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Greedy NMS within each group. boxes: [batch, n, 4], not negative; scores, groups: [batch, n].

    Returns the survivors' indices by falling score, [batch, limit], and which of them are valid.
    """
    if private_api.is_compiling_with_xla():
        return _suppress_in_tiles(boxes, scores, groups, limit, iou_threshold, score_threshold)
    # Batched NMS: with these offsets, boxes of two groups never overlap, so one call serves all.
    reach = tf.reduce_max(boxes, axis=[1, 2], keepdims=True) + 1
    apart = boxes + tf.cast(groups, tf.float32)[..., None] * reach
    most = min(limit, scores.shape[1])

    def one_image(image: tuple[tf.Tensor, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        # Only this form, with padded output, means the same in LiteRT and ONNX.
        indices, count = tf.raw_ops.NonMaxSuppressionV4(
            boxes=image[0],
            scores=image[1],
            max_output_size=most,
            iou_threshold=iou_threshold,
            score_threshold=score_threshold,
            pad_to_max_output_size=True,
        )
        return indices, count

    signature = tf.TensorSpec([most], tf.int32), tf.TensorSpec([], tf.int32)
    indices, counts = map_images(one_image, (apart, scores), signature)
    real = tf.range(limit) < counts[:, None]
    return tf.where(real, tf.pad(indices, [[0, 0], [0, limit - most]]), 0), real


def detect(
    boxes: tf.Tensor,
    scores: tf.Tensor,
    image_size: tf.Tensor,
    settings: Postprocess,
    shapes: tf.Tensor | None = None,
    suppress: Callable[..., tuple[tf.Tensor, tf.Tensor]] = suppress,
) -> dict[str, tf.Tensor]:
    """Picks the detections from a detector's scored boxes.

    boxes: [batch, n, 4], or [batch, n, classes, 4] with a box for each class
    scores: [batch, n, classes], without the background
    shapes: [batch, n, ...], what a `suppress` of the caller's own compares in place of the boxes

    Returns, by falling score and padded with zeros to `max_total_size`: boxes, scores, classes
    (from 1), and the indices among the n, by which other fields are gathered; and num_detections
    [batch]. Boxes are y0 x0 y1 x1, in pixels of the input, and are clipped to `image_size`.
    """
    _, count, num_classes = scores.shape
    flat = tf.reshape(scores, [-1, count * num_classes])
    most: int = resolved(settings.pre_nms_num_boxes, "postprocess.pre_nms_num_boxes")
    scores, pairs = tf.math.top_k(flat, min(most, count * num_classes))
    classes = pairs % num_classes
    if boxes.shape.rank == 4:
        boxes = tf.gather(tf.reshape(boxes, [-1, count * num_classes, 4]), pairs, batch_dims=1)
    else:
        boxes = tf.gather(boxes, pairs // num_classes, batch_dims=1)
    boxes = box_ops.clip(boxes, image_size)
    scores = tf.where(box_ops.area(boxes) > 0, scores, 0.0)  # such as those on the padding

    limit: int = resolved(settings.max_total_size, "postprocess.max_total_size")
    thresholds = settings.nms_iou_threshold, settings.score_threshold
    shapes = boxes if shapes is None else tf.gather(shapes, pairs // num_classes, batch_dims=1)
    groups = tf.zeros_like(classes) if settings.class_agnostic else classes
    kept, real = suppress(shapes, scores, groups, limit, *thresholds)
    kept_boxes = tf.gather(boxes, kept, batch_dims=1)
    kept_classes = tf.gather(classes, kept, batch_dims=1)
    if settings.voting_iou is not None:
        voters = (values[:, : settings.num_voters] for values in (boxes, classes, scores))
        vote = partial(_box_voting, settings.voting_iou, *voters)
        survivors = {"boxes": kept_boxes, "classes": kept_classes}
        kept_boxes = box_ops.clip(loops.map_rows(vote, survivors, real, _MAX_UNCHUNKED), image_size)
    return {
        "boxes": tf.where(real[..., None], kept_boxes, 0.0),
        "scores": tf.where(real, tf.gather(scores, kept, batch_dims=1), 0.0),
        "classes": tf.where(real, kept_classes + 1, 0),
        "indices": tf.where(real, tf.gather(pairs // num_classes, kept, batch_dims=1), 0),
        "num_detections": tf.reduce_sum(tf.cast(real, tf.int32), axis=1),
    }


def _box_voting(
    min_iou: float, boxes: tf.Tensor, classes: tf.Tensor, scores: tf.Tensor, kept: loops.Rows
) -> tf.Tensor:
    """Box voting (Gidaris and Komodakis, 2015): each kept box becomes the mean of those near it."""
    near = box_ops.iou(kept["boxes"][:, :, None], boxes[:, None]) >= min_iou
    agreeing = near & (kept["classes"][:, :, None] == classes[:, None])
    weights = tf.cast(agreeing, tf.float32) * tf.square(scores)[:, None]
    own = 1e-9  # for a box that has no voter
    total = tf.reduce_sum(weights, axis=-1, keepdims=True) + own
    # In a product of matrices, a GPU would round the pixels to 10 bits, and a TPU to 7.
    sums = [tf.reduce_sum(weights * boxes[:, None, :, edge], axis=-1) for edge in range(4)]
    return (tf.stack(sums, axis=-1) + own * kept["boxes"]) / total


def _suppress_in_tiles(
    boxes: tf.Tensor,
    scores: tf.Tensor,
    groups: tf.Tensor,
    limit: int,
    iou_threshold: float,
    score_threshold: float,
) -> tuple[tf.Tensor, tf.Tensor]:
    """`suppress` for XLA, with the same arguments and results."""
    count = scores.shape[1]
    size = min(_TILE, count)
    tiles, (ranked, order) = -(-count // size), tf.math.top_k(scores, count)
    groups = tf.broadcast_to(groups, tf.shape(scores))

    def by_tile(values: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.pad(values, [[0, 0], [0, -count % size]]), [-1, tiles, size])

    def overlaps(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        """bool [batch, n, m], for the boxes of these indices."""
        a, b = (tf.gather(boxes, rows, batch_dims=1) for rows in (first, second))
        ours, theirs = (tf.gather(groups, rows, batch_dims=1) for rows in (first, second))
        close = box_ops.iou(a[:, :, None], b[:, None]) > iou_threshold
        return close & (ours[:, :, None] == theirs[:, None])

    indices, eligible = by_tile(order), by_tile(ranked > score_threshold)

    def add_tile(tile: tf.Tensor, kept: tf.Tensor, real: tf.Tensor) -> tuple[tf.Tensor, ...]:
        own, alive = (tf.gather(values, tile, axis=1) for values in (indices, eligible))
        alive &= ~tf.reduce_any(real[..., None] & overlaps(kept, own), axis=1)
        is_earlier = tf.range(size)[:, None] < tf.range(size)
        survivors = _cluster_nms(alive, overlaps(own, own) & is_earlier)
        earliness = tf.where(tf.concat([real, survivors], 1), tf.range(limit + size, 0, -1), 0)
        ranks, places = tf.math.top_k(tf.cast(earliness, tf.float32), limit)
        return tile + 1, tf.gather(tf.concat([kept, own], 1), places, batch_dims=1), ranks > 0

    def has_more(tile: tf.Tensor, _: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
        is_open = tf.gather(eligible[..., 0], tf.minimum(tile, tiles - 1), axis=1)
        return tf.reduce_any(is_open & ~real[:, -1])

    nothing = tf.tile(tf.zeros_like(order[:, :1]), [1, limit])
    start = tf.constant(0), nothing, nothing > 0
    _, kept, real = tf.while_loop(has_more, add_tile, start, maximum_iterations=tiles)
    return tf.where(real, kept, 0), real


def _cluster_nms(alive: tf.Tensor, suppresses: tf.Tensor) -> tf.Tensor:
    """alive: bool [batch, n]; suppresses: bool [batch, n, n], from a row to a column."""

    def unsuppressed(by: tf.Tensor) -> tf.Tensor:
        return alive & ~tf.reduce_any(by[..., None] & suppresses, axis=1)

    def iterate(_: tf.Tensor, possible: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        certain = unsuppressed(possible)
        return tf.reduce_any(certain != possible), unsuppressed(certain)

    start = tf.constant(True), alive
    _, survivors = tf.while_loop(
        lambda is_open, _: is_open, iterate, start, maximum_iterations=_ITERATIONS
    )
    return survivors

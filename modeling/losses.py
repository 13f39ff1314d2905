"""Losses, entry by entry, and the ways to average them."""

import tensorflow as tf

from modeling.ops import box_bins, boxes as box_ops


def focal(logits: tf.Tensor, targets: tf.Tensor, alpha: float, gamma: float) -> tf.Tensor:
    """-alpha_t (1 - p_t)^gamma log p_t, for targets of 0 and 1 (Lin et al., 2017)."""
    wrongness = (1 - 2 * targets) * logits  # 1 - p_t is its sigmoid
    # In logarithms, the gradient stays finite where p_t is 1 and gamma is under 1.
    modulation = tf.exp(-gamma * tf.nn.softplus(-wrongness))
    alpha_t = targets * alpha + (1 - targets) * (1 - alpha)
    return alpha_t * modulation * tf.nn.softplus(wrongness)


def quality_focal(logits: tf.Tensor, targets: tf.Tensor, gamma: float) -> tf.Tensor:
    """|y - p|^gamma times the cross-entropy, for targets y from 0 to 1 (Li et al., 2020)."""
    gap = targets - tf.sigmoid(logits)
    modulation = tf.square(gap) if gamma == 2 else (tf.abs(gap) + 1e-12) ** gamma
    return modulation * binary_cross_entropy(logits, targets)


def binary_cross_entropy(logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    return tf.nn.softplus(logits) - targets * logits


def huber(predicted: tf.Tensor, targets: tf.Tensor, delta: float) -> tf.Tensor:
    """Half the square of an error up to `delta` and linear beyond, averaged over the last axis."""
    error = tf.abs(predicted - targets)
    square = tf.minimum(error, delta)
    return tf.reduce_mean(square * square / 2 + delta * (error - square), axis=-1)


def giou(predicted: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    return 1 - box_ops.giou(predicted, targets)


def distribution_focal(logits: tf.Tensor, true_deltas: tf.Tensor) -> tf.Tensor:
    """The cross-entropy of box bins [..., 4, bins], averaged over the four (Li et al., 2020)."""
    targets = box_bins.spread(true_deltas, logits.shape[-1])
    return -tf.reduce_mean(tf.reduce_sum(targets * tf.nn.log_softmax(logits), axis=-1), axis=-1)


def balancing_weights(targets: tf.Tensor) -> tf.Tensor:
    """One-hot [batch, n, classes] to [batch, n]: by the inverse root of each class's count.

    AP counts every class alike, however few its objects. An image's positives still average 1.
    """
    counts = tf.reduce_sum(targets, axis=1, keepdims=True)
    weights = tf.reduce_sum(targets * tf.math.rsqrt(tf.maximum(counts, 1)), axis=-1)
    return weights * tf.reduce_sum(counts, -1) / tf.maximum(tf.reduce_sum(tf.sqrt(counts), -1), 1)


def mean_per(loss: tf.Tensor, where: tf.Tensor, count: tf.Tensor, by: str = "image") -> tf.Tensor:
    """The sum of `loss` `where` it applies, per true entry of `count`. Each is [batch, n].

    By `image`, each image is divided by its own count and the images are averaged, so the result
    does not depend on how a batch is shared among devices or accumulated. By `replica`, this
    device's images share one count, plus one, as in the Model Garden's legacy RetinaNet.
    """
    sums = tf.reduce_sum(tf.where(where, loss, 0.0), axis=1)
    counts = tf.reduce_sum(tf.cast(count, tf.float32), axis=1)
    if by == "replica":
        return tf.reduce_sum(sums) / (tf.reduce_sum(counts) + 1)
    return tf.reduce_mean(sums / tf.maximum(counts, 1))

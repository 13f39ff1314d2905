"""Unreduced losses on float32 tensors, and `mean_per` to average them over a batch."""

from typing import TypeAlias

import tensorflow as tf

from modeling.ops import boxes as box_ops

Weights: TypeAlias = tf.Tensor | float  # [batch], or one for all images


def focal(logits: tf.Tensor, targets: tf.Tensor, alpha: float, gamma: float) -> tf.Tensor:
    """-alpha_t (1 - p_t)^gamma log p_t per logit; targets are 0 or 1 (Lin et al., 2017)."""
    error_logits = (1 - 2 * targets) * logits  # 1 - p_t is their sigmoid
    # In logarithms, the gradient stays finite where p_t is 1 and gamma is under 1.
    modulation = tf.exp(-gamma * tf.nn.softplus(-error_logits))
    alpha_t = targets * alpha + (1 - targets) * (1 - alpha)
    return alpha_t * modulation * tf.nn.softplus(error_logits)


def without_unlabelled(
    per_class: tf.Tensor, positive: tf.Tensor, labels: dict[str, tf.Tensor]
) -> tf.Tensor:
    """Sigmoid losses [batch, ..., classes], with 0 for a class that its image is not labelled for.

    A `positive` [batch, ...] keeps all its losses, since a labelled object is of no other class.
    """
    if (unlabelled := labels.get("unlabelled_classes")) is None:
        return per_class
    count = per_class.shape[-1]  # it may leave out the background
    unlabelled = tf.reshape(unlabelled[:, -count:], [-1, *[1] * (len(per_class.shape) - 2), count])
    return tf.where(unlabelled & ~positive[..., None], 0.0, per_class)


def unlabelled_as_background(log_scores: tf.Tensor, labels: dict[str, tf.Tensor]) -> tf.Tensor:
    """Log-softmax scores [batch, ..., classes + 1] whose background includes unlabelled classes.

    What has no label is then free to be of a class that its image is not labelled for.
    """
    if (unlabelled := labels.get("unlabelled_classes")) is None:
        return log_scores
    count = log_scores.shape[-1]
    unlabelled = tf.reshape(unlabelled, [-1, *[1] * (len(log_scores.shape) - 2), count])
    allowed = tf.where(unlabelled | (tf.range(count) == 0), log_scores, -1e9)
    return tf.concat([tf.reduce_logsumexp(allowed, -1, keepdims=True), log_scores[..., 1:]], -1)


def quality_focal(logits: tf.Tensor, targets: tf.Tensor, gamma: float) -> tf.Tensor:
    """|y - p|^gamma times each logit's cross-entropy; targets y are 0 to 1 (Li et al., 2020)."""
    gap = targets - tf.sigmoid(logits)
    modulation = tf.square(gap) if gamma == 2 else (tf.abs(gap) + 1e-12) ** gamma
    return modulation * binary_cross_entropy(logits, targets)


def varifocal(
    logits: tf.Tensor, one_hot: tf.Tensor, quality: tf.Tensor, alpha: float, gamma: float
) -> tf.Tensor:
    """Each logit's cross-entropy against its quality q, or against 0 (Zhang et al., 2021).

    A positive weighs q, and a negative alpha p^gamma.
    """
    targets = one_hot * quality
    weights = targets + (1 - one_hot) * alpha * tf.sigmoid(tf.stop_gradient(logits)) ** gamma
    return weights * binary_cross_entropy(logits, targets)


def distillation(logits: tf.Tensor, teacher: tf.Tensor, temperature: float) -> tf.Tensor:
    """T^2 times the KL divergence of two softened softmaxes (Hinton et al., 2015)."""
    ours, theirs = (tf.nn.log_softmax(values / temperature) for values in (logits, teacher))
    return temperature**2 * tf.reduce_sum(tf.exp(theirs) * (theirs - ours), axis=-1)


def binary_cross_entropy(logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """The sigmoid cross-entropy per logit, for targets of the same shape from 0 to 1."""
    return tf.nn.softplus(logits) - targets * logits


def huber(predicted: tf.Tensor, targets: tf.Tensor, delta: float) -> tf.Tensor:
    """Half the square of an error up to `delta` and linear beyond, averaged over the last axis."""
    error = tf.abs(predicted - targets)
    square = tf.minimum(error, delta)
    return tf.reduce_mean(square * square / 2 + delta * (error - square), axis=-1)


def giou(predicted: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """1 - GIoU, from 0 to 2, for pairs of boxes [..., 4] as y0 x0 y1 x1. Returns [...]."""
    return 1 - box_ops.giou(predicted, targets)


def distribution_focal(logits: tf.Tensor, true_deltas: tf.Tensor) -> tf.Tensor:
    """The mean cross-entropy of bins [..., 4, bins] against deltas [..., 4] (Li et al., 2020)."""
    targets = box_ops.delta_bins(true_deltas, logits.shape[-1])
    return -tf.reduce_mean(tf.reduce_sum(targets * tf.nn.log_softmax(logits), axis=-1), axis=-1)


def balancing_weights(targets: tf.Tensor) -> tf.Tensor:
    """Weights [batch, n] for one-hot targets [batch, n, classes], as 1 / sqrt(class count).

    AP counts every class alike, however few its objects. An image's positives still average 1.
    """
    counts = tf.reduce_sum(targets, axis=1, keepdims=True)
    weights = tf.reduce_sum(targets * tf.math.rsqrt(tf.maximum(counts, 1)), axis=-1)
    return weights * tf.reduce_sum(counts, -1) / tf.maximum(tf.reduce_sum(tf.sqrt(counts), -1), 1)


def mean_per(
    loss: tf.Tensor,
    where: tf.Tensor,
    count: tf.Tensor,
    by: str = "image",
    weights: Weights = 1.0,
) -> tf.Tensor:
    """Sums `loss` over the mask `where`, and divides by the true entries of the mask `count`.

    All three are [batch, n], and the result is a scalar. By `image`, each image has its own count
    and the images are averaged with their `weights`, so neither devices nor accumulation change the
    result. By `replica`, a device's images share one count, plus one, as in the legacy RetinaNet.
    """
    sums = tf.reduce_sum(tf.where(where, loss, 0.0), axis=1)
    counts = tf.reduce_sum(tf.cast(count, tf.float32), axis=1)
    if by == "replica":
        return tf.reduce_sum(sums) / (tf.reduce_sum(counts) + 1)
    return tf.reduce_mean(weights * sums / tf.maximum(counts, 1))


def image_weights(positive: tf.Tensor, normalizer: str | float) -> Weights:
    """The `weights` of `mean_per` for the mask `positive` [batch, n].

    Where the normalizer is a number, an image weighs its positives over that, so every object in
    the data counts alike. Otherwise every image does.
    """
    if isinstance(normalizer, str):
        return 1.0
    return tf.maximum(tf.reduce_sum(tf.cast(positive, tf.float32), axis=1), 1) / normalizer

"""The one resize that training, prediction and exported files share."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from configs.data import Input
from dataloader import sizes


def fit(
    image: tf.Tensor, settings: Input, zoom: tf.Tensor | float = 1.0, portable: bool = False
) -> dict[str, tf.Tensor]:
    """Scales an image until it just fits the input, times `zoom`, and pads it below and right.

    image: uint8 [any, any, channels]. `zoom` is at most 1. `portable` computes the same with
    operators that LiteRT and ONNX have, which in TensorFlow is slower.

    Returns
        images: uint8 [*settings.size, channels]
        image_size: float32 [2], the height and width that the picture covers
        scale: float32 [2], pixels of the result per pixel of the original, along y and x
    """
    scaled = sizes.fitted(tf.cast(tf.shape(image)[:2], tf.float32), settings, zoom, tf)
    return to_size(image, scaled, settings, portable)


def fit_static(images: tf.Tensor, settings: Input) -> dict[str, tf.Tensor]:
    """What `fit` gives, for a batch of a known shape, and with its `images` as float32.

    Each axis is resized by a constant matrix, which every accelerator can multiply by.
    """
    batch, height, width, _ = images.shape
    original = np.array([height, width], np.float32)
    scaled, values = (
        sizes.fitted(original, settings, np.float32(1), np),
        tf.cast(images, tf.float32),
    )
    method, half = _portable_method(settings), _half(settings)
    for axis, order in enumerate([(0, 3, 2, 1), (0, 1, 3, 2)]):
        if (length := int(original[axis])) != scaled[axis]:
            with tf.init_scope():  # what the method makes of each single line of pixels
                lengths = (tf.constant([each, 1], tf.float32) for each in (length, scaled[axis]))
                matrix = method(tf.eye(length)[:, None], *lengths, (int(scaled[axis]), 1)).numpy()
            lines = tf.transpose(values, order)
            resized = tf.reshape(lines, [-1, length]) @ matrix[:, 0].T
            values = tf.transpose(tf.reshape(resized, [*lines.shape[:3], -1]), order)
    values = tf.floor(values + half) if (scaled != original).any() else values
    if (margin := settings.size - scaled.astype(int)).any():
        values = tf.pad(values, [[0, 0], [0, margin[0]], [0, margin[1]], [0, 0]])
    covered, scales = (
        tf.constant(np.tile(each, (batch, 1))) for each in (scaled, scaled / original)
    )
    return {"images": values, "image_size": covered, "scale": scales}


def to_size(
    image: tf.Tensor, scaled: tf.Tensor, settings: Input, portable: bool = False
) -> dict[str, tf.Tensor]:
    """What `fit` returns, for an image whose fitted size is known."""
    original, size = tf.cast(tf.shape(image)[:2], tf.float32), settings.size
    half = _half(settings)
    if portable:
        padded = tf.cast(_portable_method(settings)(image, original, scaled, size) + half, tf.uint8)
    else:
        image = tf.convert_to_tensor(image)
        resized = tf.cond(
            tf.reduce_all(scaled == original),
            lambda: tf.cast(image, tf.uint8),
            lambda: tf.cast(
                _by_kernels(image, original, scaled, bool(settings.antialias)) + half, tf.uint8
            ),
        )
        margin = size - tf.cast(scaled, tf.int32)
        padded = tf.pad(resized, [[0, margin[0]], [0, margin[1]], [0, 0]])
    padded = tf.ensure_shape(padded, [*size, image.shape[2]])
    return {"images": padded, "image_size": scaled, "scale": scaled / original}


def _half(settings: Input) -> float:
    """Means over areas often end in exactly a half, which all the methods must round alike."""
    return 0.513 if settings.antialias else 0.5


def _portable_method(settings: Input) -> Callable[..., tf.Tensor]:
    return _by_running_sums if settings.antialias else _by_gathers


def _by_kernels(
    image: tf.Tensor, original: tf.Tensor, scaled: tf.Tensor, antialias: bool
) -> tf.Tensor:
    """TensorFlow's own take milliseconds even where they change nothing, so those are skipped."""

    def to(size: tf.Tensor, method: str, image: tf.Tensor) -> tf.Tensor:
        return tf.image.resize(image, tf.cast(size, tf.int32), method)

    if not antialias:
        return to(scaled, "bilinear", image)
    shrunk = tf.cond(
        tf.reduce_any(scaled < original),
        lambda: to(tf.minimum(original, scaled), "area", image),
        lambda: tf.cast(image, tf.float32),
    )
    return tf.cond(
        tf.reduce_any(scaled > original), lambda: to(scaled, "bilinear", shrunk), lambda: shrunk
    )


def _by_gathers(
    image: tf.Tensor, original: tf.Tensor, scaled: tf.Tensor, size: tuple[int, int]
) -> tf.Tensor:
    """Bilinear, with no shape that depends on a value: LiteRT would leave its fast kernels."""

    def neighbours(axis: int) -> tuple[list[tf.Tensor], tf.Tensor, tf.Tensor]:
        places = tf.range(size[axis], dtype=tf.float32)
        at = (places + 0.5) * (original[axis] / scaled[axis]) - 0.5
        around = [tf.clip_by_value(tf.floor(at) + each, 0, original[axis] - 1) for each in (0, 1)]
        inside = tf.cast(places < scaled[axis], tf.float32)
        return [tf.cast(each, tf.int32) for each in around], at - tf.floor(at), inside

    (rows, down, inside_y), (columns, across, inside_x) = neighbours(0), neighbours(1)
    lines = []
    for row in rows:
        picked = tf.gather(image, row)
        left, right = (tf.cast(tf.gather(picked, each, axis=1), tf.float32) for each in columns)
        lines.append(left + (right - left) * across[:, None])
    mixed = lines[0] + (lines[1] - lines[0]) * down[:, None, None]
    return mixed * inside_y[:, None, None] * inside_x[:, None]


def _by_running_sums(
    image: tf.Tensor, original: tf.Tensor, scaled: tf.Tensor, size: tuple[int, int]
) -> tf.Tensor:
    """Each pixel is the mean over its area, or over one old pixel's, which is the bilinear value.

    A mean is the difference of two running sums, so again no shape depends on a value.
    """
    values = tf.cast(image, tf.float32)
    for axis, shape in enumerate([(-1, 1, 1), (-1, 1)]):
        places, length = tf.range(size[axis], dtype=tf.float32), original[axis]
        step = length / scaled[axis]
        width = tf.maximum(step, 1.0)
        start = tf.clip_by_value((places + 0.5) * step - width / 2, 0, length - width)
        sums, ends = tf.cumsum(values, axis), []
        for edge in (start, start + width):
            pixel = tf.minimum(tf.floor(edge), length - 1)
            through, own = (
                tf.gather(x, tf.cast(pixel, tf.int32), axis=axis) for x in (sums, values)
            )
            ends.append(through - own * tf.reshape(pixel + 1 - edge, shape))
        inside = tf.cast(places < scaled[axis], tf.float32)
        values = (ends[1] - ends[0]) * tf.reshape(inside / width, shape)
    return values

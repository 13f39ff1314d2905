"""The one resize that training and prediction share, in operators that LiteRT and ONNX have."""

import tensorflow as tf


def fit(
    image: tf.Tensor, size: tuple[int, int], zoom: tf.Tensor | float = 1.0
) -> dict[str, tf.Tensor]:
    """Scales an image until it just fits `size`, times `zoom`, and pads it at the bottom and right.

    image: uint8 [any, any, 3]. `zoom` is at most 1.

    Returns
        images: uint8 [*size, 3]
        image_size: float32 [2], the height and width that the picture covers
        scale: float32 [2], pixels of the result per pixel of the original, along y and x
    """
    original = tf.cast(tf.shape(image)[:2], tf.float32)
    limit = tf.constant(size, tf.float32)
    scaled = tf.clip_by_value(tf.round(original * tf.reduce_min(limit / original) * zoom), 1, limit)
    resized = tf.cast(tf.image.resize(image, tf.cast(scaled, tf.int32)) + 0.5, tf.uint8)
    margin = tf.cast(limit - scaled, tf.int32)
    padded = tf.pad(resized, [[0, margin[0]], [0, margin[1]], [0, 0]])
    return {
        "images": tf.ensure_shape(padded, [*size, 3]),
        "image_size": scaled,
        "scale": scaled / original,
    }

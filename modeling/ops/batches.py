"""For the few operations that take one image at a time."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

_MAX_UNROLLED = 4


def each_image(function: Callable[[Any], Any], batch: Any, signature: Any) -> Any:
    """`tf.map_fn`; but a small batch gets no loop, which is slow to trace and hard to export."""
    count = tf.nest.flatten(batch)[0].shape[0]
    if count is None or count > _MAX_UNROLLED:
        return tf.map_fn(function, batch, fn_output_signature=signature)
    results = [function(tf.nest.map_structure(lambda x, i=i: x[i], batch)) for i in range(count)]
    return tf.nest.map_structure(lambda *each: tf.stack(each), *results)

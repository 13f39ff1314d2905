"""For the few operations that take one image at a time."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf


def each_image(function: Callable[[Any], Any], batch: Any, signature: Any) -> Any:
    """`tf.map_fn`; but a batch of known size gets no loop.

    A loop's turns would run one after the other on an accelerator, and it is hard to export.
    """
    if (count := tf.nest.flatten(batch)[0].shape[0]) is None:
        return tf.map_fn(function, batch, fn_output_signature=signature)
    results = [function(tf.nest.map_structure(lambda x, i=i: x[i], batch)) for i in range(count)]
    return tf.nest.map_structure(lambda *each: tf.stack(each), *results)

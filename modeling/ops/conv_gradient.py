"""A correct kernel gradient for strided 1 x 1 convolutions of few input channels.

On a CPU, oneDNN writes past its workspace for such a layer when the channels do not fill a vector
register. The gradient is then wrong, or the process crashes:
https://github.com/uxlfoundation/oneDNN/issues/6035. No shipped recipe has such a layer, but a
user's may, and may build it from any library. So the fix replaces the operation's gradient.
"""

import tensorflow as tf
from tensorflow.python.framework import ops, registry

_REGISTER_WIDTH = 16  # floats with AVX-512; AVX2 holds 8
_REGISTERED = ops._gradient_registry._registry["Conv2D"]  # TensorFlow has no public way to replace
_tensorflows_gradient = _REGISTERED[registry._TYPE_TAG]


def register() -> None:
    """Takes effect in the whole process. Other convolutions keep TensorFlow's own gradient."""
    _REGISTERED[registry._TYPE_TAG] = _gradient


def _gradient(op: tf.Operation, upstream: tf.Tensor) -> list[tf.Tensor]:
    if not _is_affected(op):
        return _tensorflows_gradient(op, upstream)
    x, kernel = op.inputs
    strides = op.get_attr("strides")
    sampled = x[:, :: strides[1], :: strides[2]]  # the pixels that the kernel meets
    return [
        tf.nn.conv2d_transpose(upstream, kernel, tf.shape(x), strides, "VALID"),
        tf.einsum("bhwi,bhwo->io", sampled, upstream)[None, None],
    ]


def _is_affected(op: tf.Operation) -> bool:
    if max(op.get_attr("strides")) == 1 or any(op.get_attr("explicit_paddings")):
        return False
    x, kernel = (each.shape for each in op.inputs)
    return (
        tf.compat.as_str(op.get_attr("data_format")) == "NHWC"
        and kernel.is_fully_defined()
        and kernel[:2] == [1, 1]
        and kernel[2] < _REGISTER_WIDTH
        and x[-1] == kernel[2]  # a grouped convolution has more
    )

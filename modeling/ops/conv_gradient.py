"""A correct kernel gradient for strided 1 x 1 convolutions of few channels, and their transposes.

On a CPU, oneDNN writes past its workspace for such a layer when the channels of its finer side do
not fill a vector register. The gradient is then wrong, or the process crashes:
https://github.com/uxlfoundation/oneDNN/issues/6035. No shipped recipe has such a layer, but a
user's may, and may build it from any library. So the fix replaces the operations' gradients.
"""

import tensorflow as tf
from tensorflow.python.framework import ops, registry

_REGISTER_WIDTH = 16  # floats with AVX-512; AVX2 holds 8
_tensorflows_gradient = ops._gradient_registry.lookup("Conv2D")
_tensorflows_transposed_gradient = ops._gradient_registry.lookup("Conv2DBackpropInput")


def register() -> None:
    """Takes effect in the whole process. Other convolutions keep TensorFlow's own gradient."""
    entries = ops._gradient_registry._registry  # TensorFlow has no public way to replace one
    entries["Conv2D"][registry._TYPE_TAG] = _gradient
    entries["Conv2DBackpropInput"][registry._TYPE_TAG] = _transposed_gradient


def _gradient(op: tf.Operation, upstream: tf.Tensor) -> list[tf.Tensor]:
    x, kernel = op.inputs
    if not _is_affected(op, x, kernel):
        return _tensorflows_gradient(op, upstream)
    strides = op.get_attr("strides")
    by_x = tf.nn.conv2d_transpose(upstream, kernel, tf.shape(x), strides, "VALID")
    return [by_x, _kernel_gradient(x, upstream, strides)]


def _transposed_gradient(op: tf.Operation, upstream: tf.Tensor) -> list[tf.Tensor | None]:
    _, kernel, x = op.inputs
    if not _is_affected(op, upstream, kernel):
        return _tensorflows_transposed_gradient(op, upstream)
    strides = op.get_attr("strides")
    by_x = tf.nn.conv2d(upstream, kernel, strides, "VALID")
    return [None, _kernel_gradient(upstream, x, strides), by_x]


def _kernel_gradient(fine: tf.Tensor, coarse: tf.Tensor, strides: list[int]) -> tf.Tensor:
    sampled = fine[:, :: strides[1], :: strides[2]]  # the pixels that the kernel meets
    return tf.einsum("bhwi,bhwo->io", sampled, coarse)[None, None]


def _is_affected(op: tf.Operation, fine: tf.Tensor, kernel: tf.Tensor) -> bool:
    return (
        max(op.get_attr("strides")) > 1
        and not any(op.get_attr("explicit_paddings"))
        and tf.compat.as_str(op.get_attr("data_format")) == "NHWC"
        and kernel.shape.is_fully_defined()
        and kernel.shape[:2] == [1, 1]
        and kernel.shape[2] < _REGISTER_WIDTH
        and fine.shape[-1] == kernel.shape[2]  # a grouped convolution has more
    )

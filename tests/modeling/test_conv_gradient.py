"""The gradients of strided 1 x 1 convolutions, against sums that are written out."""

import numpy as np
import pytest
import tensorflow as tf

import detection
from tests.builders import resolved


@pytest.fixture(autouse=True, scope="module")
def _model_was_made():
    detection.RetinaNet(resolved("retinanet.yaml"))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
@pytest.mark.parametrize(
    ("channels", "size", "strides", "padding"),
    [
        (3, (64, 96), (2, 2), "VALID"),
        (3, (64, 96), (8, 8), "SAME"),
        (7, (64, 96), (2, 2), "SAME"),
        (12, (15, 23), (2, 3), "SAME"),
        (16, (64, 96), (2, 2), "VALID"),
    ],
)
def test_a_strided_pointwise_convolution_has_the_right_gradients(
    transposed, mode, channels, size, strides, padding
):
    rng = np.random.default_rng(0)
    fine = rng.normal(size=(2, *size, channels)).astype(np.float32)
    kernel = rng.normal(size=(1, 1, channels, 4)).astype(np.float32)
    met = np.s_[:, :: strides[0], :: strides[1]]
    coarse = rng.normal(size=(*fine[met].shape[:3], 4)).astype(np.float32)

    def gradients(x, kernel):
        with tf.GradientTape() as tape:
            tape.watch([x, kernel])
            if transposed:
                loss = tf.nn.conv2d_transpose(x, kernel, fine.shape, strides, padding) * fine
            else:
                loss = tf.nn.conv2d(x, kernel, strides, padding) * coarse
        return tape.gradient(loss, [x, kernel])

    if mode != "eager":
        gradients = tf.function(gradients, autograph=False, jit_compile=mode == "xla")
    by_x, by_kernel = gradients(tf.constant(coarse if transposed else fine), tf.constant(kernel))

    if transposed:
        expected = fine[met] @ kernel[0, 0]
    else:
        expected = np.zeros_like(fine)
        expected[met] = coarse @ kernel[0, 0].T
    np.testing.assert_allclose(by_x, expected, atol=1e-4)
    expected = fine[met].reshape(-1, channels).T @ coarse.reshape(-1, 4)
    np.testing.assert_allclose(by_kernel, expected[None, None], atol=1e-3)

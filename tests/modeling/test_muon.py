"""Muon's update, against the singular value decomposition and on paper."""

import numpy as np
import pytest
import tensorflow as tf

import detection
from modeling.optimizers import orthogonalized
from modeling.variables import variables_by_name
from tests.builders import resolved


def by_decomposition(matrix):
    left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


@pytest.mark.parametrize(("rows", "columns", "rank"), [(864, 96, 96), (27, 64, 27), (96, 32, 2)])
@pytest.mark.parametrize("scale", [1e-8, 1e4])
def test_the_iterations_change_only_the_singular_values(rows, columns, rank, scale):
    rng = np.random.default_rng(0)
    matrix = scale * rng.normal(size=(rows, rank)) @ rng.normal(size=(rank, columns))
    ours = orthogonalized(tf.constant(matrix, tf.float32)).numpy()
    np.testing.assert_allclose(ours, by_decomposition(matrix), atol=1e-3)
    assert 0.6 < np.linalg.norm(ours, 2) < 1.25


def test_no_gradient_gives_no_update():
    assert not orthogonalized(tf.zeros([8, 4])).numpy().any()


def test_the_hidden_kernels_take_muons_steps_and_all_else_adams():
    rate = "train.learning_rate={type: constant, init_learning_rate: 0.01, warmup_steps: 0}"
    model = detection.RetinaNet(resolved("retinanet.yaml", rate, "train.gradient_clip_norm=0"))
    names = "head/conv0/kernel:0", "head/conv0/bias:0", "head/classes/kernel:0"
    variables = [variables_by_name(model.network)[name] for name in names]
    rng, before = np.random.default_rng(0), [variable.numpy() for variable in variables]
    gradients = [rng.normal(size=variable.shape).astype(np.float32) for variable in variables]
    model.build_optimizer().apply_gradients(zip(gradients, variables, strict=True))
    kernel, *others = (old - new.numpy() for old, new in zip(before, variables, strict=True))
    expected = 0.01 * 0.4 * 12 * by_decomposition(gradients[0].reshape(144, 32))
    np.testing.assert_allclose(kernel.reshape(144, 32), expected, atol=1e-6)
    for step, gradient in zip(others, gradients[1:], strict=True):
        np.testing.assert_allclose(step, 0.01 * gradient / (abs(gradient) + 4.5e-7), atol=1e-5)

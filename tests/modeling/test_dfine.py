"""D-FINE's sampling, bins, denoising queries and losses."""

import math

import numpy as np
import pytest
import tensorflow as tf
from scipy import ndimage

import detection
from configs.detr import DeformableDecoder
from modeling.dfine import decoder, denoising
from modeling.ops import set_prediction
from tests.builders import batch, resolved


def test_each_head_samples_its_own_channels_bilinearly_with_zeros_around():
    rng, shapes, counts = np.random.default_rng(0), [(3, 5), (2, 2)], [2, 1]
    maps = [rng.normal(size=(2, *shape, 2, 3)).astype(np.float32) for shape in shapes]
    points = rng.uniform(-0.3, 1.3, (2, 4, 2, 3, 2)).astype(np.float32)
    weights = rng.random((2, 4, 2, 3), np.float32)
    expected = np.zeros((2, 4, 2, 3))
    for image, query, head, point, channel in np.ndindex(2, 4, 2, 3, 3):
        plane, key = maps[point // 2][image, ..., head, channel], (image, query, head, point)
        at = (points[key] * plane.shape - 0.5)[:, None]
        sample = ndimage.map_coordinates(plane, at, order=1, mode="grid-constant")[0]
        expected[image, query, head, channel] += weights[key] * sample
    values = tf.concat([level.reshape(2, -1, 6) for level in maps], axis=1)
    got = decoder.deformable_sampling(values, shapes, counts, points, tf.constant(weights))
    np.testing.assert_allclose(got, expected.reshape(2, 4, 6), atol=1e-5)


def test_points_that_are_not_finite_do_not_crash_the_sampling():
    points = tf.reshape([math.nan, 0.5, math.inf, 1e30], [1, 1, 1, 2, 2])
    got = decoder.deformable_sampling(
        tf.ones([1, 4, 1]), [(2, 2)], [2], points, tf.ones([1, 1, 1, 2])
    )
    assert np.isnan(got).all()  # so the step is skipped


def test_an_edges_target_has_that_edge_as_its_mean_as_far_as_the_bins_reach():
    offsets = decoder.bin_offsets(DeformableDecoder(num_bins=6))
    step = math.sqrt(3)
    np.testing.assert_allclose(offsets[3:], [0, (step - 1) / 4, (step**2 - 1) / 4, 1], rtol=1e-6)
    first, wanted = tf.constant([0.4, 0.4, 0.5, 0.6]), tf.constant([0.41, 0.25, 0.9, 0.6])
    targets = decoder.bin_targets(first, wanted, offsets)
    assert (np.count_nonzero(targets.numpy() > 1e-5, axis=-1) == [2, 2, 1, 1]).all()
    got = decoder.refine_boxes(first, targets, offsets)
    np.testing.assert_allclose(got, [0.41, 0.25, 0.6, 0.6], atol=1e-6)


def noisy(objects, **changes):
    labels = batch(objects, (100, 100))
    return denoising.queries(labels, labels["boxes"] / 100, 5, DeformableDecoder(**changes))


def test_denoising_repeats_the_objects_in_whole_groups_and_passes_over_crowds():
    a, crowd, b = (10, 10, 20, 20, 1), (0, 0, 9, 9, 0), (50, 50, 70, 90, 2)
    made = noisy([[a, crowd, b], [], [a] * 4], num_denoising=5, label_noise=0)
    assert made.owners.numpy()[:, :5].tolist() == [[0, 2, 0, 2, -1], [-1] * 5, [0, 1, 2, 3, -1]]
    assert (made.owners[:, 5:] == -1).numpy().all()
    assert made.groups.numpy()[:2].tolist() == [[0, 0, 1, 1, -1] * 2, [-1] * 10]
    assert made.classes.numpy()[0, :4].tolist() == [0, 1, 0, 1]
    assert noisy([[a] * 4], num_denoising=3).owners.numpy()[0, :3].tolist() == [0, 1, 2]


def test_negative_queries_lie_further_off_than_positive_ones():
    made = noisy([[(40, 30, 60, 70, 2)]], num_denoising=500, box_noise=0.4)
    edges = set_prediction.corners(made.boxes[0]).numpy()
    shifts = (edges - [0.4, 0.3, 0.6, 0.7]) / [0.04, 0.08, 0.04, 0.08]
    np.testing.assert_allclose(np.percentile(shifts[:500], [0, 50, 100]), [-1, 0, 1], atol=0.06)
    np.testing.assert_allclose(np.percentile(abs(shifts[500:]), [0, 100]), [1, 2], atol=0.02)
    assert (made.classes.numpy() != 1).mean() == pytest.approx(0.25 * 4 / 5, abs=0.04)


def test_the_labels_do_not_leak_into_the_ordinary_queries():
    model = detection.DFINE(resolved("dfine.yaml"))
    inputs = batch([[(8, 8, 32, 36, 1), (36, 44, 60, 72, 2)]])
    other = inputs | {"classes": 3 - inputs["classes"], "boxes": inputs["boxes"] / 2}
    first, second = (model.model_outputs(given, "train") for given in (inputs, other))
    np.testing.assert_allclose(first["logits"], second["logits"], atol=1e-6)
    assert np.abs(first["noisy_logits"] - second["noisy_logits"]).max() > 0.01


def test_every_stage_regresses_to_the_matches_of_all_and_classifies_by_its_own():
    """Query 0 is right in the last stage, and query 1 in the others. Query 2 is on a crowd."""
    labels = batch([[(0, 0, 32, 40, 1), (48, 60, 64, 80, 0)]])
    right, half, far = [0, 0, 0.5, 0.5], [0, 0, 0.25, 0.5], [0.8, 0.8, 0.9, 0.9]
    outputs = {
        "boxes": tf.constant([[[half, right, far]] * 3 + [[right, half, far]]]),
        "logits": tf.zeros([1, 4, 3, 2]),
        "bins": tf.zeros([1, 2, 3, 4, 9]),
    }
    losses = detection.DFINE(resolved("dfine.yaml")).build_loss_fn()(labels, outputs)
    expected = {
        "cls_loss": 4 * (1 + 3 * 0.75 * 0.5**2) * math.log(2),
        "box_loss": 4 * (0.125 + 0.25) / 2,
        "giou_loss": 4 * 0.5 / 2,
        "bin_loss": 2 * (1 + 0.5) * 4 * math.log(9) / 2,
        "distillation_loss": 0,
    }
    assert {name: float(losses[name]) for name in expected} == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_prediction_merges_the_branches_of_each_repvgg_block():
    model = detection.DFINE(resolved("dfine.yaml"))

    def convolutions(mode):
        step = tf.function(lambda x: model.model_outputs(x, mode), autograph=False)
        graph = step.get_concrete_function(batch([[]])).graph
        return sum(operation.type == "Conv2D" for operation in graph.get_operations())

    assert convolutions("train") - convolutions("predict") == 4  # two fusions of two branches


def test_more_levels_than_the_backbone_has_are_refused():
    model = detection.DFINE(resolved("dfine.yaml", "dfine_decoder.num_points=[1, 1, 1, 1]"))
    with pytest.raises(detection.InputError, match="4 levels, and the backbone 3"):
        model.network  # noqa: B018

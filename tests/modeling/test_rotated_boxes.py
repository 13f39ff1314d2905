"""The overlap, NMS, encoding and metrics of rotated boxes, against Shapely's polygons."""

import json

import numpy as np
import pytest
import shapely
import tensorflow as tf
from shapely import affinity

import detection
from modeling.ops.assignment import Matches
from modeling.retinanet.corners import (
    CornersBranch,
    decode,
    distance,
    encode,
    rotated_iou,
    rotated_nms,
    to_corners,
)
from tests.builders import resolved


def polygon(x, y, length, width, radians):
    upright = shapely.box(x - length / 2, y - width / 2, x + length / 2, y + width / 2)
    return affinity.rotate(upright, radians, use_radians=True)


def corners(*rectangle):
    return np.float32(polygon(*rectangle).exterior.coords[:4])


def true_iou(a, b):
    shared = shapely.intersection(a, b, grid_size=1e-7).area
    return shared / (a.area + b.area - shared)


def scattered(count, seed, extent=40):
    low, high = (500, 300, 3, 2, -7), (500 + extent, 300 + extent, 60, 25, 7)
    return np.float32(np.random.default_rng(seed).uniform(low, high, (count, 5)))


@pytest.mark.parametrize("scale", [1, 16])
def test_the_overlap_is_that_of_the_polygons_even_where_edges_coincide(scale):
    square, bar = (520, 320, 20, 20), (520, 320, 40, 10)
    awkward = [(*shape, turns * np.pi / 4) for shape in (square, bar) for turns in range(-1, 3)]
    awkward += [(540, 320, 20, 20, 0), (530, 320, 20, 20, 0), (520, 320, 2, 2, 0), (*bar, 1e-6)]
    rectangles = np.vstack([scattered(40, 0), np.float32(awkward)])
    rectangles[:, :4] *= scale
    polygons = [polygon(*rectangle) for rectangle in rectangles.astype(float)]
    expected = [[true_iou(a, b) for b in polygons] for a in polygons]
    in_a_graph = tf.function(rotated_iou, autograph=False)  # whose optimizer reorders sums
    found = in_a_graph(tf.constant(rectangles[:, None]), tf.constant(rectangles[None]))
    assert np.count_nonzero(expected) > 1000
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("limit", [20, 300])
def test_nms_keeps_what_greedy_nms_on_the_polygons_keeps(limit):
    rectangles = np.stack([scattered(200, 1, extent=60), scattered(200, 2, extent=10)])
    scores, groups = np.float32([np.linspace(1, 0, 200)] * 2), np.int32([np.arange(200) % 2] * 2)
    given = map(tf.constant, (rectangles, scores, groups))
    indices, real = rotated_nms(*given, limit, 0.3, 0.1)
    for image, candidates in enumerate(rectangles):
        polygons, kept = [polygon(*row) for row in candidates], []
        for row in np.flatnonzero(scores[image] > 0.1):
            rivals = (polygons[other] for other in kept if other % 2 == row % 2)
            kept += [row] if all(true_iou(polygons[row], x) <= 0.3 for x in rivals) else []
        assert 10 < len(kept) < 150
        assert indices[image][real[image]].numpy().tolist() == kept[:limit]


def test_a_chain_of_overlaps_longer_than_a_turn_keeps_every_other_one():
    rectangles = tf.constant([[(4.0 * k, 0, 10, 10, 0) for k in range(30)]])
    scores, groups = tf.linspace(1.0, 0.5, 30)[None], tf.zeros([1, 30], tf.int32)
    indices, real = rotated_nms(rectangles, scores, groups, 30, 0.3, 0)
    assert indices[real].numpy().tolist() == list(range(0, 30, 2))


BOX = tf.constant([10.0, 20, 50, 45])


@pytest.mark.parametrize("sides", [(40, 10), (20, 20), (10, 11)])
def test_decoding_gives_the_rectangle_back_whichever_corner_came_first(sides):
    for radians in np.linspace(-np.pi, np.pi, 17):
        points = corners(33, 28, *sides, radians)
        deltas = encode(tf.constant(points), BOX)
        for other in (np.roll(points, 1, axis=0), np.roll(points, 2, axis=0), points[::-1]):
            np.testing.assert_allclose(encode(tf.constant(other), BOX), deltas, atol=1e-4)
        decoded = np.transpose(to_corners(decode(deltas, BOX)))
        assert true_iou(shapely.Polygon(decoded), shapely.Polygon(points)) > 0.999


@pytest.mark.parametrize("sides", [(40, 10), (20, 20)])
def test_the_loss_has_no_jump_at_any_angle_and_tells_the_right_one(sides):
    angles = np.radians(np.arange(-200, 200, 0.5))
    turned = tf.constant([corners(33, 28, *sides, angle) for angle in angles])
    predicted = encode(tf.constant(corners(33, 28, *sides, 0.3)), BOX)
    loss = distance(predicted, turned, tf.tile(BOX[None], [len(angles), 1])).numpy()
    assert np.abs(np.diff(loss)).max() < 0.04
    assert abs((angles[loss.argmin()] - 0.3 + 0.1) % (np.pi / 2) - 0.1) < 0.01
    assert loss.max() > 0.45


def test_an_object_of_unknown_angle_adds_nothing_to_the_loss():
    known, unknown = corners(30, 20, 20, 10, 0.5), np.full((4, 2), 7, np.float32)
    deltas, boxes = tf.ones([1, 2, 7]), tf.constant([[[10.0, 19, 30, 41]] * 2])
    matches = Matches(tf.constant([[0, 1]]), tf.ones([1, 2], bool), tf.zeros([1, 2], bool))
    head = CornersBranch(resolved("rotated.yaml"))

    def loss(*objects):
        labels, outputs = {"corners": tf.stack(objects)[None]}, {"corner_deltas": deltas}
        return float(head.branch_losses(labels, outputs, matches, boxes, 1.0)["corner_loss"])

    assert loss(known, unknown) == pytest.approx(loss(known, known))
    assert loss(unknown, unknown) == 0 < loss(known, known)


def scored(tmp_path, true, found):
    """Each rectangle has an image of its own. The results have no `bbox`."""
    images = [{"id": k, "height": 900, "width": 900} for k in range(len(true))]

    def entry(image, rectangle):
        return {
            "image_id": image,
            "category_id": 1,
            "corners": corners(*rectangle).ravel().tolist(),
        }

    annotations = [entry(*pair) for pair in enumerate(true)]
    for annotation, rectangle in zip(annotations, true, strict=True):
        x0, y0, x1, y1 = polygon(*rectangle).bounds
        annotation["bbox"] = [x0, y0, x1 - x0, y1 - y0]
    truth = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "a"}]}
    (tmp_path / "truth.json").write_text(json.dumps(truth))
    results = [entry(*pair) | {"score": 0.9} for pair in enumerate(found)]
    (tmp_path / "results.json").write_text(json.dumps(results))
    return detection.score(tmp_path / "truth.json", tmp_path / "results.json")


def test_scoring_matches_by_the_true_overlap(tmp_path):
    true = scattered(200, 3).astype(float)
    found = true + np.random.default_rng(4).normal(0, (1.5, 1.5, 0.3, 0.3, 0.1), true.shape)
    overlaps = np.array(
        [true_iou(polygon(*a), polygon(*b)) for a, b in zip(true, found, strict=True)]
    )
    recall = (overlaps[:, None] >= np.linspace(0.5, 0.95, 10)).mean()
    metrics = scored(tmp_path, true, found)
    assert metrics["rotated_ARmax100"] == pytest.approx(recall, abs=1e-9)
    assert 0.2 < recall < metrics["ARmax100"]


def test_the_angle_error_wraps_and_leaves_out_stubby_objects(tmp_path):
    degree = np.pi / 180
    true = [(99, 99, 60, 20, 89 * degree), (99, 99, 20, 60, 0), (99, 99, 30, 20, 0)]
    found = [(99, 99, 60, 20, -88 * degree), (99, 99, 60, 20, 85 * degree), (99, 99, 30, 20, 0.3)]
    assert scored(tmp_path, true, found)["rotated_angle_error"] == pytest.approx(4, abs=0.01)

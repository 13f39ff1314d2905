"""Intervals, thresholds and kinds of error, against scoring resampled data and sums on paper."""

import numpy as np
import pytest

from modeling.metrics.analysis import Analysis
from modeling.metrics.coco import score

CATEGORIES = [{"id": 9, "name": "cat"}, {"id": 2, "name": "dog"}]


def truth_of(images, objects):
    annotations = [
        {"image_id": image, "category_id": kind, "bbox": box, "area": 1, "iscrowd": crowd}
        for image, kind, box, crowd in objects
    ]
    return {
        "images": [{"id": i} for i in images],
        "categories": CATEGORIES,
        "annotations": annotations,
    }


def results_of(found):
    return [dict(zip(("image_id", "category_id", "bbox", "score"), e, strict=True)) for e in found]


@pytest.mark.parametrize("seed", range(5))
def test_weighting_images_gives_the_ap_of_really_repeating_them(seed):
    rng, objects, found = np.random.default_rng(seed), [], []
    for _ in range(40):
        image, kind, box = int(rng.integers(8)), int(rng.choice([9, 2])), rng.uniform(20, 90, 4)
        objects.append((image, kind, box.tolist(), int(rng.random() < 0.15)))
        for _ in range(rng.integers(3)):
            found.append((image, kind, (box + rng.normal(0, 4, 4)).tolist(), rng.random()))
    copies = rng.multinomial(8, [1 / 8] * 8)

    def repeated(entries):
        return [(10 * image + n, *rest) for image, *rest in entries for n in range(copies[image])]

    images = [each for (each,) in repeated([(image,) for image in range(8)])]
    expected = score(truth_of(images, repeated(objects)), results_of(repeated(found)), ["boxes"])
    analysis = Analysis(truth_of(range(8), objects), results_of(found))
    (ap,) = analysis.ap(copies[None])
    assert [ap.mean(), ap[0]] == pytest.approx([expected["AP"], expected["AP50"]], abs=1e-6)
    low, high = analysis.intervals()["AP"]
    assert low < analysis.ap(np.ones((1, 8))).mean() < high


def test_one_error_of_each_kind():
    objects = [(1, 9, [100 * index, 0, 50, 50], 0) for index in range(5)]
    found = [
        (1, 9, [0, 0, 50, 50], 0.9),
        (1, 9, [100, 0, 50, 50], 0.8),
        (1, 9, [1, 0, 50, 50], 0.5),  # again
        (1, 2, [200, 0, 50, 50], 0.4),  # as a dog
        (1, 9, [330, 0, 50, 50], 0.3),  # well off
        (1, 9, [0, 300, 50, 50], 0.2),  # on nothing
    ]
    analysis = Analysis(truth_of([1], objects), results_of(found))
    counts = {name: count for name, (_, count) in analysis.errors().items() if count}
    assert counts == dict.fromkeys(
        ["wrong class", "poor box", "duplicate", "background", "missed"], 1
    )
    assert analysis.best_threshold() == 0.66  # halfway between the last right and the first wrong
    curves = analysis.curves()
    assert (curves.precision[44], curves.recall[44], curves.f1[44]) == (2 / 3, 2 / 5, 1 / 2)
    assert analysis.confusion(0.35).tolist() == [[2, 1, 2], [0, 0, 0], [1, 0, 0]]


@pytest.mark.parametrize("objects", [[], [(1, 9, [0, 0, 5, 5], 0)]])
def test_no_detections_give_no_threshold(objects):
    analysis = Analysis(truth_of([1], objects), [])
    assert analysis.best_threshold() is None
    assert analysis.intervals().get("AP") == ((0, 0) if objects else None)
    assert analysis.confusion(0.5).sum() == len(objects)

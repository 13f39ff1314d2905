"""Whatever is done to an image, its labels still lie on their objects."""

from dataclasses import replace

import numpy as np
import pytest

from dataloader import datasets, resize
from dataloader.augmentation import augment, jitter_colour, mosaic
from dataloader.labelled_images import LabelledImages
from dataloader.pipeline import Pipeline
from dataloader.samples import Sample
from tests.builders import resolved, write_coco

ONLY_FLIPS = "input={aug_mosaic: 0, aug_scale_min: 1, aug_scale_max: 1}"
CHANGES = {
    "flips and turns": "aug_rand_vflip: true, aug_rand_quarter_turns: true",
    "large-scale jitter": "aug_scale_min: 0.3, aug_scale_max: 2",
    "affine": "aug_rotate_degrees: 30, aug_shear_degrees: 10",
    "mosaic": "aug_mosaic: 1",
    "stretching": "keep_aspect_ratio: false",
}
CHANGES["all"] = ", ".join(CHANGES.values())


def one_object(rng, number):
    """An L, which no flip or turn maps onto itself, in a colour that tells its class."""
    image = np.zeros((*rng.integers(90, 160, 2), 3), np.uint8)
    y, x = rng.integers(0, 40, 2)
    mask = np.zeros((48, 48), np.uint8)
    mask[:, :20] = mask[:14] = 255
    image[y : y + 48, x : x + 48][mask > 0] = COLOURS[number]
    fields = {"boxes": np.float32([[y, x, y + 48, x + 48]]), "masks": mask[None]}
    return Sample(image, np.int32([number]), np.array([False]), fields)


COLOURS = np.array([(255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 0)])


@pytest.mark.parametrize("change", CHANGES)
def test_labels_lie_on_their_objects(change):
    own = f"input={{{CHANGES[change]}, output_size: [240, 280]}}"
    settings = resolved("mask_rcnn.yaml", ONLY_FLIPS, own).input
    overlaps = []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        samples = [one_object(rng, number) for number in range(4)]
        sample = augment(samples.pop(), settings, rng, samples.pop)
        fitted = {k: v.numpy() for k, v in resize.fit(sample.image, settings, sample.zoom).items()}
        for number, colour in enumerate(COLOURS):
            painted = np.abs(fitted["images"] - colour).max(axis=-1) < 100
            rows = np.flatnonzero(sample.classes == number)
            if painted.sum() < 200:
                continue
            box, mask = (values[rows[0]] for values in sample.fields.values())
            box = box * np.tile(fitted["scale"], 2)
            pixels = np.argwhere(painted) + 0.5
            assert ((pixels > box[:2] - 1.5) & (pixels < box[2:] + 1.5)).all(), seed
            if (
                change in ("flips and turns", "affine")
                and (box > 0).all()
                and (box[2:] < fitted["image_size"] - 1).all()
            ):
                np.testing.assert_allclose(box, [*pixels.min(0), *pixels.max(0)], atol=4)
            centres = box[:2, None] + (box[2:] - box[:2])[:, None] * (np.arange(48) + 0.5) / 48
            seen = painted[np.ix_(*np.minimum(centres.astype(int), [[239], [279]]))]
            overlaps.append((seen & (mask > 127)).sum() / (seen | (mask > 127)).sum())
    assert len(overlaps) > 25
    assert min(overlaps) > 0.75
    assert np.median(overlaps) > 0.93


@pytest.mark.parametrize(("limit", "objects"), [(4, 4), (3, 1)])
def test_a_mosaic_is_passed_over_rather_than_lose_objects(limit, objects):
    change = f"input={{aug_mosaic: 1, max_num_instances: {limit}}}"
    settings, rng = resolved("mask_rcnn.yaml", ONLY_FLIPS, change).input, np.random.default_rng(0)
    sample = replace(one_object(rng, 1), image=np.zeros((9, 9, 3), np.uint8))
    filled = replace(sample, fields={"boxes": np.float32([[0, 0, 9, 9]])})  # no crop can miss it
    assert len(augment(filled, settings, rng, lambda: filled).classes) == objects


def test_a_mosaic_stretches_and_enlarges_its_images_and_averages_what_it_shrinks():
    change = "input={aug_mosaic_scale: [1.25, 1.25], keep_aspect_ratio: false}"
    settings = resolved("retinanet.yaml", change).input  # of 64 x 80
    stripes = np.tile(np.uint8([[0], [0], [0], [200]]), (160, 100, 3))
    sample = Sample(stripes, np.int32([]), np.zeros(0, bool), {"boxes": np.zeros((0, 4))})
    joined = mosaic([sample] * 4, settings, np.random.default_rng(0))
    assert (joined.image == 50).all()  # no padding, and each pixel is the mean of four columns


def test_colour_jitter_does_what_each_number_says():
    image = np.array([[[150, 90, 60], [100, 100, 100]]], np.uint8)
    sample = Sample(image, np.zeros(0), np.zeros(0), {})
    for numbers, expected in (
        ((0, 0, 0, 0), [150, 90, 60]),
        ((0.2, 0, 0, 0), [180, 108, 72]),
        ((0, 0.5, 0, 0), [175, 85, 40]),
        ((0, 0, -1, 0), [100, 100, 100]),
        ((0, 0, 0, 8 / 3), [60, 150, 90]),  # a third of a turn
    ):
        assert jitter_colour(sample, *numbers).image[0, 0].tolist() == expected


def test_images_of_rare_classes_come_more_often(tmp_path):
    categories = [{"id": 1, "name": "a"}, {"id": 2, "name": "b"}]
    annotations = [
        {"image_id": n, "category_id": 1 + (n == 1), "bbox": [1, 1, 9, 9]} for n in range(1, 21)
    ]
    path = write_coco(
        tmp_path / "a.json", [[]] * 20, categories=categories, annotations=annotations
    )
    params = resolved("retinanet.yaml", "input.repeat_factor_threshold=0.45")
    pipeline = Pipeline(
        LabelledImages(datasets.read(path).splits["train"], params, params.default_task())
    )
    # One image in twenty is nine times too rare, so it comes three times.
    assert (
        np.bincount([pipeline.row_at(position) for position in range(44)]).tolist()
        == [6] + [2] * 19
    )

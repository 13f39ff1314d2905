"""Keypoints and rotated boxes on their way from labels to batches, and what they settle."""

import json
from dataclasses import astuple, replace
from pathlib import Path

import numpy as np
import pytest
import shapely

import detection
from configs import recipes
from dataloader import datasets, tiling
from dataloader.labelled_images import LabelledImages, RandomCrops
from detection import cli, settings
from detection.data import provenance
from detection.data.splits import Splits
from detection.devices.hardware import Power
from detection.inference import tiles
from detection.training import auto_recipe, auto_settings
from detection_fields import fields, skeletons
from detection_fields.records import Object, Record, Skeleton, Split
from tests import darts
from tests.builders import resolved

EVERY_AUGMENTATION = (
    "input={aug_rand_vflip: true, aug_rand_quarter_turns: true, aug_rotate_degrees: 180, "
    "aug_rotate_probability: 0.5, aug_shear_degrees: 5, max_num_instances: 40, classes: [dart]}"
)


@pytest.fixture(scope="module")
def drawn(tmp_path_factory):
    return darts.draw(tmp_path_factory.mktemp("darts"), count=4, size=192)


def augmented(recipe, labels, tile):
    """The pixels of augmented images with each of their objects that is wholly in view."""
    (split,) = datasets.read(labels).splits.values()
    params = resolved(
        recipe, EVERY_AUGMENTATION, "input.output_size=[192, 192]", f"input.tile={tile}"
    )
    params = auto_settings.with_field_settings(params, split)
    kind = RandomCrops if params.input.tile_size else LabelledImages
    examples = kind(split, params, settings.task_of(params))
    for seed in range(30):
        example = examples.load(seed % 4, np.random.default_rng(seed))
        image = np.asarray(examples.finish(example)["images"])
        for row in np.flatnonzero(example["valid"]):
            yield image, {key: x[row] for key, x in example.items() if not key.startswith("image")}


def colour_at(image, point):
    x, y = np.floor(point).astype(int).clip(0, 191)
    return image[y, x].astype(int)


def is_red(colour):
    return colour[0] > colour[2] + 80


@pytest.mark.parametrize("tile", ["off", "[96, 96]"])
def test_keypoints_follow_every_augmentation_and_a_mirror_swaps_left_and_right(drawn, tile):
    right, cut = [], 0
    for image, labels in augmented("keypoints.yaml", drawn, tile):
        points, visibility = labels["keypoints"][:, :2], labels["keypoints"][:, 2]
        assert ((points >= -1) & (points <= 193)).all()
        assert not points[visibility == 0].any()
        cut += not visibility.all()
        if visibility.all():
            (ax, ay), (bx, by) = points[1:] - points[0]
            assert ax * by - ay * bx < 0  # the left fin is on the left, as seen towards the tip
            assert sorted(visibility) == [1, 2, 2]
            right.append(is_red(colour_at(image, points.T @ [0.9, 0.05, 0.05])))
    assert cut > 5
    assert len(right) > 20
    assert np.mean(right) > 0.95


@pytest.mark.parametrize("tile", ["off", "[96, 96]"])
def test_corners_follow_every_augmentation_and_boxes_stay_around_them(drawn, tile):
    covered = []
    for image, labels in augmented("rotated.yaml", drawn, tile):
        corners, (y0, x0, y1, x1) = labels["corners"], labels["boxes"]
        around = np.concatenate([corners.min(axis=0), corners.max(axis=0)])
        assert shapely.box(*around).buffer(0.2).contains(shapely.box(x0, y0, x1, y1))
        if np.allclose(around, [x0, y0, x1, y1], atol=0.2):
            inner = corners.mean(axis=0) + 0.7 * (corners - corners.mean(axis=0))
            covered += [colour_at(image, each)[0] > 150 for each in inner]
    assert len(covered) > 80
    assert np.mean(covered) > 0.97


def test_a_polygon_gives_its_smallest_rectangle_and_a_plain_box_its_own_corners():
    outline = [10, 0, 40, 30, 30, 40, 15, 24, 0, 10]
    label = fields.find("corners").label
    corners = np.reshape(label(Object("a", (0, 0, 40, 40), mask=[outline])), (4, 2))
    assert sorted(corners.round().tolist()) == [[0, 10], [10, 0], [30, 40], [40, 30]]
    assert label(Object("a", (1, 2, 3, 4))) == [2, 1, 4, 1, 4, 3, 2, 3]


@pytest.mark.parametrize(
    ("names", "flip"),
    [
        (["nose", "left_eye", "right_eye"], [0, 2, 1]),
        (["LShoulder", "Neck", "RShoulder"], [2, 1, 0]),
        (["paw_l", "paw_r", "Top Right", "top left"], [1, 0, 3, 2]),
        (["leftEar1", "leftEar2", "rightEar2", "rightEar1"], [3, 2, 1, 0]),
        (["head", "tail"], []),
        (["bright spot", "bleft spot"], []),
        (["left_eye", "right_eye", "left_ear"], []),
    ],
)
def test_names_say_how_to_flip_only_if_every_side_has_its_twin(names, flip):
    assert skeletons.flip_by_names(names) == flip


def split_of(*labels):
    """Each is a skeleton and its points' x. The object's box is 100 pixels square."""
    objects = tuple(
        Object(
            "a",
            (0, 0, 100, 100),
            extra={"keypoints": [v for x in xs for v in (x, 50, 2)]},
            skeleton=skeleton,
        )
        for skeleton, xs in labels
    )
    return Split([Record(1, Path("1.png"), 200, 200, objects, Path(), stored=object)], {"a": 1})


def settled(split, *overrides):
    return auto_settings.with_field_settings(resolved("keypoints.yaml", *overrides), split)


HEAD_AND_TAIL = Skeleton(("head", "tail"), ((0, 1),))


def test_without_a_known_flip_there_is_none_and_the_run_says_so(caplog):
    split = split_of((HEAD_AND_TAIL, [10, 90]))
    params = settled(split, "input.aug_rand_vflip=true")
    assert not params.input.aug_rand_hflip
    assert not params.input.aug_rand_vflip
    assert "Images are not flipped" in caplog.text
    assert "OKS uses a sigma of 0.05" in caplog.text
    assert auto_settings.with_field_settings(params, split) == params
    assert settled(split, "keypoints.flip=[0, 1]").input.aug_rand_hflip
    stated = settled(split_of((replace(HEAD_AND_TAIL, flip=(1, 0)), [10, 90])))
    assert (stated.input.aug_rand_hflip, stated.keypoints.flip) == (True, (1, 0))


def test_points_join_by_name_and_numbered_ones_by_place():
    other = Skeleton(("fin", "head"), ((0, 1),))
    params = settled(split := split_of((HEAD_AND_TAIL, [10, 90]), (other, [30, 40])))
    assert params.keypoints.names == ("head", "tail", "fin")
    assert params.keypoints.edges == ((0, 1), (2, 0))
    field = fields.find("keypoints", settings.task_of(params))
    assert field.load(split.records[0], params)[..., 0].tolist() == [[10, 90, 0], [40, 0, 30]]
    numbered = split_of((Skeleton(("1", "2", "3")), [5, 6, 7]))
    assert field.load(numbered.records[0], params)[0, :, 0].tolist() == [5, 6, 7]


def test_the_grid_reaches_points_that_lie_outside_their_box():
    assert settled(split_of((HEAD_AND_TAIL, [10, 90]))).keypoint_head.margin == 0.125
    assert settled(split_of((HEAD_AND_TAIL, [140, 140]))).keypoint_head.margin == 0.5


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("keypoints.names=[head, toe, tail]", "has toe, which the training labels lack"),
        ("keypoints.flip=[0, 2, 1]", "flip has 3 values for 2 points"),
        ("keypoints.flip=[1, 1]", "must swap points in pairs"),
        ("keypoints.sigmas=[0.1]", "sigmas has 1 values for 2 points"),
        ("keypoints.edges=[[1, 2]]", "must count the 2 points from 0"),
        ("retinanet_head.branches=[corners, masks]", "cannot join corners with others"),
    ],
)
def test_settings_that_do_not_fit_the_points_are_refused(override, message):
    with pytest.raises(detection.InputError, match=message):
        settled(split_of((HEAD_AND_TAIL, [10, 90])), override)


def test_labels_with_other_points_than_the_models_are_refused():
    params = settled(split_of((HEAD_AND_TAIL, [10, 90])))
    other = split_of((Skeleton(("base", "tip")), [10, 90]))
    with pytest.raises(detection.InputError, match=r"base, tip.*none of the model's.*head, tail"):
        fields.find("keypoints", settings.task_of(params)).check(other.records, "the data")


@pytest.mark.parametrize(
    ("recipe", "message"), [("keypoints.yaml", "no keypoints"), ("rotated.yaml", "neither rotated")]
)
def test_plain_boxes_are_refused(recipe, message, drawn, tmp_path):
    coco = json.loads(drawn.read_text())
    kept = "image_id", "category_id", "bbox"
    coco["annotations"] = [{key: each[key] for key in kept} for each in coco["annotations"]]
    (path := tmp_path / "boxes.json").write_text(json.dumps(coco))
    with pytest.raises(detection.InputError, match=message):
        detection.train(detection.load_params(recipe), path, tmp_path / "run", images=drawn.parent)


def test_a_moved_point_is_other_data_only_to_a_model_that_learns_it():
    before, after = split_of((HEAD_AND_TAIL, [10, 90])), split_of((HEAD_AND_TAIL, [10, 80]))
    learnt = settings.task_of(settled(before))
    assert provenance.label_fingerprint(before, detection.Task()) == provenance.label_fingerprint(
        after
    )
    assert provenance.label_fingerprint(before, learnt) != provenance.label_fingerprint(
        after, learnt
    )


def test_inspect_counts_them_and_a_conversion_keeps_them(drawn, tmp_path, capsys):
    assert cli.main(["inspect", str(drawn), "--json", "--to_coco", str(tmp_path)]) == 0
    counts = json.loads(capsys.readouterr().out)["splits"]["train"]
    assert counts["objects"] == counts["keypoints"] == counts["corners"] == 32
    old, new = (datasets.read(x).splits["train"].records for x in (drawn, tmp_path / "train.json"))
    for a, b in zip(old[0].objects, new[0].objects, strict=True):
        assert (
            a.skeleton is b.skeleton is None or astuple(a.skeleton)[:2] == astuple(b.skeleton)[:2]
        )
        assert all(a.extra[key] == b.extra[key] for key in ("keypoints", "corners"))


@pytest.mark.parametrize(
    ("kept", "overrides", "recipe"),
    [
        (["keypoints", "corners"], [], "keypoints.yaml"),
        (["corners"], [], "rotated.yaml"),
        ([], [], "mask_rcnn.yaml"),
        ([], ["type=retinanet"], "retinanet.yaml"),
        ([], ["retinanet_head.branches=[masks]"], "masks.yaml"),
        (["keypoints"], ["retinanet_head.branches=[]"], "retinanet.yaml"),
        (["corners"], ["architecture.backbone=dinov2"], "retinanet_dinov2.yaml and rotated.yaml"),
    ],
)
def test_auto_picks_the_task_from_the_labels(kept, overrides, recipe, drawn):
    def reduced(each):
        skeleton = each.skeleton if "keypoints" in kept else None
        return replace(each, extra={key: each.extra[key] for key in kept}, skeleton=skeleton)

    (split,) = datasets.read(drawn).splits.values()
    split = split.with_records(
        [replace(x, objects=(*map(reduced, x.objects),)) for x in split.records]
    )
    asked = detection.load_params("auto", ["train.total_steps=0.01 minutes", *overrides])
    data = Splits(split, {"val": split}, [])
    assert auto_recipe.choose(asked, data, Power(1)).recipe == recipe


def test_a_recipe_may_extend_several_whose_common_base_applies_once():
    tree = recipes.read({"extends": ["retinanet_dinov2.yaml", "keypoints.yaml"]})
    assert tree["train"] == recipes.read("retinanet_dinov2.yaml")["train"]
    assert tree["retinanet_head"] == recipes.read("keypoints.yaml")["retinanet_head"]


def seen(score, **values):
    """A tile's one detection. Its box is around its first field's points."""
    values = {key: np.float32([each]) for key, each in values.items()}
    points = next(iter(values.values()))[0, :, :2]
    box = np.concatenate([points.min(axis=0), points.max(axis=0)]).clip(0, 100)[None]
    return detection.Detections.from_fields(
        {"boxes": box} | values, [score], [("a", 1)], (100, 100)
    )


def test_each_point_of_a_cut_object_comes_from_the_tile_that_is_surest():
    left = seen(0.9, keypoints=[[20, 10, 0.9], [100, 40, 0.1]])
    right = seen(0.8, keypoints=[[0, 10, 0.2], [80, 40, 0.7]])
    merged = tiles.merge([left, right], tiling.windows((100, 150), (100, 100)), 0)
    np.testing.assert_allclose(merged.get("keypoints"), [[[20, 10, 0.9], [130, 40, 0.7]]])


def test_slanted_neighbours_in_two_tiles_stay_apart_and_two_views_of_one_do_not():
    bar = np.array([[55, 10], [57, 8], [87, 38], [85, 40]])
    windows = tiling.windows((100, 150), (100, 100))
    for shift, count in ((5, 2), (0.5, 1)):
        views = [seen(0.9, corners=bar), seen(0.8, corners=bar + np.array([shift - 50, 0]))]
        merged = tiles.merge(views, windows, 0)
        np.testing.assert_allclose(merged.get("corners"), [bar, bar + np.array([5, 0])][:count])

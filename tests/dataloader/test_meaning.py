"""Labels are read as they were meant, where a file leaves room for another reading."""

import json
import math
import shutil
import zipfile

import numpy as np
import pytest
import tifffile
from PIL import Image

import detection
from configs import limits
from dataloader import datasets, images
from dataloader.labelled_images import LabelledImages
from dataloader.reading.folder import Options
from detection.data import splits
from detection_fields import fields, segmentations, skeletons
from tests.builders import resolved, toy, write_coco, write_image, write_voc
from tests.dataloader.label_files import kinds, shape, write_labelme
from tests.detection.scripted import Scripted

BOX = [5, 5, 20, 20]


def objects(path, split="train", **options):
    records = datasets.read(path, options=Options(**options)).splits[split].records
    return [found for record in records for found in record.objects]


def annotated(path, annotations, count=1, **changes):
    listed = [
        {"image_id": 1, "category_id": 1, "bbox": BOX} | annotation for annotation in annotations
    ]
    return write_coco(path, [[]] * count, annotations=listed, **changes)


@pytest.mark.parametrize(
    ("names", "stated", "flip"),
    [
        ("nose left_ear right_ear LF_paw RF_paw", None, [0, 2, 1, 4, 3]),
        ("FL FR RL RR tail_base", None, [1, 0, 3, 2, 4]),
        ("leye reye lefthand righthand spine_2", None, [1, 0, 3, 2, 4]),
        ("left_ear right_ear paw_a paw_b", None, []),
        ("left_eye right_eye mouth_1 mouth_2", None, []),
        ("left_eye right_eye oreja_izq oreja_der", None, []),
        ("nose left_eye right_eye", [0, 1, 2], [0, 2, 1]),
        ("nose left_eye right_eye", [1, 0, 2], [0, 2, 1]),
        ("1 2 3", [0, 1, 2], []),
        ("1 2 3", [0, 2, 1], [0, 2, 1]),
    ],
)
def test_a_flip_is_known_only_if_every_twin_is(names, stated, flip):
    assert skeletons.known_flip(names.split(), stated) == flip


@pytest.mark.parametrize(
    ("second", "flip"), [([0, 2, 1, 3], []), (None, []), ([1, 0, 2, 3], [1, 0, 2, 3])]
)
def test_one_class_never_gets_anothers_mirror_pairs(second, flip, tmp_path):
    categories = [
        {"id": 1, "name": "crate", "keypoints": list("123"), "flip_idx": [1, 0, 2]},
        {"id": 2, "name": "cart", "keypoints": list("1234"), "flip_idx": second},
    ]
    posed = [{"keypoints": [9, 9, 2] * 3}, {"category_id": 2, "keypoints": [9, 9, 2] * 4}]
    path = annotated(tmp_path / "a.json", posed, categories=categories)
    records = datasets.read(path).splits["train"].records
    params = detection.load_params("keypoints.yaml")
    found = fields.find("keypoints").settings_for(records, params)
    assert found["keypoints.flip"] == flip
    assert found.get("input.aug_rand_hflip", True) == bool(flip)


def test_a_flip_idx_that_contradicts_the_names_is_a_problem(tmp_path):
    category = {"id": 1, "name": "cat", "keypoints": ["left_eye", "right_eye"], "flip_idx": [0, 1]}
    path = annotated(tmp_path / "a.json", [{"keypoints": [9, 9, 2] * 2}], categories=[category])
    assert kinds(datasets.read(path)) == ["broken_flip"]


def angle_of(found):
    """In degrees, clockwise on the screen."""
    x0, y0, x1, y1 = found.extra["corners"][:4]
    return round(math.degrees(math.atan2(y1 - y0, x1 - x0)), 3)


def test_all_splits_follow_one_convention_of_five_numbers(tmp_path):
    annotated(tmp_path / "data/train/a.json", [{"bbox": [48, 30, 16, 6, 30]}], count=2)
    annotated(tmp_path / "data/val/a.json", [{"bbox": [48, 30, 16, 6, 5]}])
    assert [*map(angle_of, objects(tmp_path / "data", "val"))] == [-5]
    params = toy(f"data.val_path={tmp_path / 'data/val'}")
    found = splits.read(params, tmp_path / "data/train", detection.Task())
    assert angle_of(found.evaluated["val"].records[0].objects[0]) == -5
    assert found.rotated_boxes == "centre degrees anticlockwise"


@pytest.mark.parametrize(
    ("convention", "angle"), [("auto", -68.755), ("corner radians clockwise", 68.755)]
)
def test_a_corner_and_radians_turn_anticlockwise_unless_stated(convention, angle, tmp_path):
    path = annotated(tmp_path / "a.json", [{"bbox": [0, 6, 20, 8, 1.2]}])
    assert [*map(angle_of, objects(path, rotated_boxes=convention))] == [angle]


def write_points(format_, folder, points):
    """A cat from 5, 5 to 25, 25, and these `(name, x, y)`."""
    image = write_image(folder / "a.png")
    if format_ == "labelme":
        drawn = [shape(name, [[x, y]], "point") for name, x, y in points]
        write_labelme(image, [shape("cat", [[5, 5], [25, 25]]), *drawn])
    elif format_ == "voc":
        drawn = "".join(f"<{name}><x>{x}</x><y>{y}</y></{name}>" for name, x, y in points)
        write_voc(
            folder / "a.xml", [("cat", 5, 5, 25, 25)], extra=f"<keypoints>{drawn}</keypoints>"
        )
    elif format_ == "cvat":
        drawn = "".join(f'<points label="{name}" points="{x},{y}"/>' for name, x, y in points)
        drawn += '<box label="cat" xtl="5" ytl="5" xbr="25" ybr="25"/>'
        (folder / "a.xml").write_text(
            f'<annotations><image name="a.png">{drawn}</image></annotations>'
        )
    elif format_ == "via":
        drawn = [("cat", {"name": "rect", "x": 5, "y": 5, "width": 20, "height": 20})]
        drawn += [(name, {"name": "point", "cx": x, "cy": y}) for name, x, y in points]
        regions = [{"shape_attributes": x, "region_attributes": {"class": k}} for k, x in drawn]
        (folder / "a.json").write_text(json.dumps({"a": {"filename": "a.png", "regions": regions}}))
    else:
        box = {
            "x": 500 / 60,
            "y": 12.5,
            "width": 2000 / 60,
            "height": 50,
            "rectanglelabels": ["cat"],
        }
        drawn = [{"id": "b", "value": box}] + [
            {
                "id": name,
                "parentID": "b",
                "value": {"x": x / 0.6, "y": y / 0.4, "keypointlabels": [name]},
            }
            for name, x, y in points
        ]
        results = [instance | {"from_name": "shape"} for instance in drawn]
        task = {"data": {"image": "a.png"}, "annotations": [{"result": results}]}
        (folder / "a.json").write_text(json.dumps([task]))


@pytest.mark.parametrize("format_", ["labelme", "voc", "cvat", "via", "label_studio"])
def test_named_points_are_the_keypoints_of_their_box(format_, tmp_path):
    write_points(format_, tmp_path, [("head", 9, 12), ("tail", 21, 12)])
    (cat,) = objects(tmp_path)
    assert cat.skeleton.names == ("head", "tail")
    assert cat.extra["keypoints"] == pytest.approx([9, 12, 2, 21, 12, 2])
    assert kinds(datasets.read(tmp_path)) == []


def test_a_point_in_two_boxes_is_given_to_neither(tmp_path):
    boxes = [shape("cat", [[5, 5], [25, 25]]), shape("cat", [[9, 9], [30, 30]])]
    write_labelme(write_image(tmp_path / "a.png"), [*boxes, shape("head", [[12, 12]], "point")])
    assert [cat.skeleton for cat in objects(tmp_path)] == [None, None]
    assert kinds(datasets.read(tmp_path)) == ["broken_keypoints"]


def cvat(folder, drawn):
    for number in range(len(drawn)):
        write_image(folder / f"{number}.png")
    listed = "".join(f'<image name="{k}.png">{shapes}</image>' for k, shapes in enumerate(drawn))
    (folder / "a.xml").write_text(f"<annotations>{listed}</annotations>")


CVAT_BOX = '<box label="cat" xtl="5" ytl="5" xbr="25" ybr="25" group_id="1"/>'


def test_cvats_unnamed_points_count_only_where_none_is_missing(tmp_path):
    lists = "6,6;9,9;40,9", "6,6;9,9"
    cvat(tmp_path, [f'{CVAT_BOX}<points label="cat" points="{x}" group_id="1"/>' for x in lists])
    whole, short = objects(tmp_path)
    assert (whole.extra["keypoints"], short.skeleton) == ([6, 6, 2, 9, 9, 2, 40, 9, 2], None)


@pytest.mark.parametrize(
    ("config", "row"),
    [
        ("", "0.25 0.375 0.3333333 0.5"),
        ("", "0.0833333 0.125 0.4166667 0.125 0.4166667 0.625"),
        ("kpt_shape: [1, 3]", "0.25 0.375 0.3333333 0.5 0.2 0.2 2"),
        ("kpt_shape: [2, 2]", "0.25 0.375 0.3333333 0.5 0.2 0.2 0.3 0.3"),
    ],
)
def test_a_yolo_row_may_end_in_its_track(config, row, tmp_path):
    write_image(tmp_path / "a.png")
    (tmp_path / "data.yaml").write_text(f"names: [cat]\n{config}")
    (tmp_path / "a.txt").write_text(f"0 {row} 7")
    (cat,) = objects(tmp_path)
    assert cat.box == pytest.approx((5, 5, 25, 25), abs=1e-3)
    assert bool(cat.skeleton) == bool(config)


@pytest.mark.parametrize(
    ("attributes", "crowd"),
    [({"occluded": False}, False), ({"occluded": False, "is_crowd": True}, True), (None, True)],
)
def test_cvats_brush_masks_are_objects(attributes, crowd, tmp_path):
    mask = {"segmentation": {"size": [40, 60], "counts": [205, 20, 2175]}, "iscrowd": 1}
    assert (
        objects(annotated(tmp_path / "a.json", [mask | {"attributes": attributes}]))[0].crowd
        == crowd
    )


def test_roboflows_parent_category_is_no_class(tmp_path):
    categories = [{"id": 0, "name": "pets"}, {"id": 1, "name": "cat", "supercategory": "pets"}]
    path = annotated(tmp_path / "a.json", [{}], categories=[*categories, {"id": 2, "name": "dog"}])
    assert datasets.read(path).splits["train"].category_ids == {"cat": 1, "dog": 2}


@pytest.mark.parametrize(
    ("stated", "box", "expected"),
    [
        ((80, 120), [10, 10, 40, 30], (5, 5, 20, 25)),  # halved since
        ((20, 30), [5, 5, 10, 10], (10, 10, 30, 30)),  # doubled since
        ((80, 60), [5, 10, 20, 60], (5, 5, 35, 25)),  # squeezed since
        ((20, 30), [5, 5, 40, 30], (5, 5, 35, 45)),  # the stated size is the wrong one
        ((60, 40), [5, 5, 20, 20], (5, 5, 25, 25)),  # its sides are swapped
    ],
)
def test_the_labels_of_a_resized_image_are_scaled(stated, box, expected, tmp_path):
    x, y, width, height = box
    outline = {"bbox": box, "segmentation": [[x, y, x + width, y, x, y + height]]}
    image = {"id": 1, "file_name": "1.png", "height": stated[0], "width": stated[1]}
    path = annotated(tmp_path / "a.json", [outline | {"keypoints": [x, y, 2]}], images=[image])
    (cat,) = objects(path)
    y0, x0, y1, x1 = expected
    assert cat.box == expected
    assert segmentations.bounding_box(cat.mask) == [x0, y0, x1 - x0, y1 - y0]
    assert cat.extra["keypoints"] == [x0, y0, 2]


def test_many_boxes_that_fit_the_smaller_image_were_drawn_on_it(tmp_path):
    image = {"id": 1, "file_name": "1.png", "height": 80, "width": 120}
    boxes = [{"bbox": [x, 5, 20, 20]} for x in range(30)]
    assert objects(annotated(tmp_path / "a.json", boxes, images=[image]))[5].box == (5, 5, 25, 25)


@pytest.mark.parametrize(
    ("drawn", "rule", "kept"),
    [
        ([CVAT_BOX] * 3 + [""] * 17, "auto", 3),
        ([CVAT_BOX] * 3 + [""] * 17, "background", 20),
        ([CVAT_BOX] * 3 + ['<tag label="empty"/>'] * 3, "auto", 6),
        ([CVAT_BOX, "", *[CVAT_BOX] * 18] + [""] * 4, "auto", 20),
        ([CVAT_BOX, "", *[CVAT_BOX] * 8], "auto", 10),
        ([CVAT_BOX, "", *[CVAT_BOX] * 8], "unlabelled", 9),
    ],
)
def test_untouched_images_are_no_background(drawn, rule, kept, tmp_path):
    cvat(tmp_path, drawn)
    data = datasets.read(tmp_path, options=Options(empty_images=rule))
    assert len(data.splits["train"].records) == kept
    assert kinds(data) == ["untouched_image"] * (len(drawn) - kept)


@pytest.mark.parametrize("format_", ["via", "cvat_coco", "coco"])
def test_so_it_is_in_other_exports(format_, tmp_path):
    cvats = {"attributes": {"occluded": False}} if format_ == "cvat_coco" else {}
    path = annotated(tmp_path / "a.json", [cvats], count=8)
    if format_ == "via":
        region = {"shape_attributes": {"name": "rect", "x": 5, "y": 5, "width": 9, "height": 9}}
        entries = {n: {"filename": f"{n}.png", "regions": [region] * (n == 1)} for n in range(1, 9)}
        path.write_text(json.dumps(entries))
    expected = ["mostly_background"] if format_ == "coco" else ["untouched_image"] * 7
    assert kinds(datasets.read(path)) == expected


@pytest.fixture
def joined(tmp_path):
    """A set that lists only cats, and one that lists cats and cars."""
    both = [{"id": 1, "name": "cat"}, {"id": 2, "name": "car"}]
    annotated(tmp_path / "cats/a.json", [{}])
    annotated(tmp_path / "both/a.json", [{"category_id": 2}], categories=both)
    return [tmp_path / "cats", tmp_path / "both"]


@pytest.mark.parametrize("converted", [None, "to_coco"])
def test_a_class_that_a_source_does_not_list_is_unlabelled_in_its_images(
    converted, joined, tmp_path
):
    if converted:
        detection.inspect(joined, **{converted: tmp_path / "out"})
    split = datasets.read(tmp_path / "out" if converted else joined).splits["train"]
    params = resolved("retinanet.yaml", "input.classes=[cat, car]")
    examples = LabelledImages(split, params, detection.Task())
    flags = [examples.load(row, None)["unlabelled_classes"].tolist() for row in (0, 1)]
    assert flags == [[False, False, True], [False] * 3]
    # The same car in both images is right in one, and not wrong in the other.
    metrics = Scripted([(5, 5, 25, 25, "car", 0.9)]).evaluate_split(split).metrics
    assert metrics["per_class"]["car"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("values", "table", "sign"),
    [
        ([(1, 2)] * 3, "Pixel Value, Class\n0, background\n1, crate\n2, cart", "lists classes"),
        ([(1001, 2002)] * 3, "", "1000 times a class"),
        ([(1, 2), (0, 2), (0, 3), (1, 3)], "", "lack the first"),
        ([(1, 2)] * 10, "", "the same 2 values"),
    ],
)
def test_class_masks_are_not_read_as_instances(values, table, sign, tmp_path):
    for number, (left, right) in enumerate(values):
        write_image(tmp_path / f"{number}.png")
        mask = np.zeros((40, 60), np.uint16)
        mask[5:20, 5:20], mask[5:20, 30:50] = left, right
        Image.fromarray(mask).save(tmp_path / f"{number}_mask.png")
    if table:
        (tmp_path / "_classes.csv").write_text(table)
    with pytest.raises(detection.InputError, match=sign):
        datasets.read(tmp_path)
    named = datasets.read(tmp_path, None, "instance_masks")
    assert named.splits["train"].class_counts()["object"] == np.count_nonzero(values)


@pytest.mark.parametrize(
    ("dtype", "no_data"), [("float32", 9999), ("int16", -999), ("uint16", 9999)]
)
def test_a_geotiffs_no_data_value_is_outside_its_range(dtype, no_data, tmp_path):
    path = annotated(tmp_path / "a.json", [{}])
    pixels = np.linspace(2, 30, 2400).reshape(40, 60).astype(dtype)
    pixels[:, 50:] = no_data
    tifffile.imwrite(tmp_path / "1.png", pixels, extratags=[(42113, "s", 0, str(no_data), True)])
    assert detection.inspect(path)["splits"]["train"]["pixel_range"] == [(0, 31)]


@pytest.mark.parametrize("compression", ["zstd", "lzma", "lerc"])
@pytest.mark.parametrize("kind", ["rgb", "minisblack", "palette"])
def test_a_tiff_is_read_whatever_its_compression(compression, kind, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 255, (40, 60, 3), np.uint8)
    options = {"photometric": kind}
    if kind == "palette":
        options["colormap"] = np.random.default_rng(0).integers(0, 255, (3, 256), np.uint16) * 257
    for name, used in (("plain.tif", None), ("packed.tif", compression)):
        values = pixels if kind == "rgb" else pixels[..., 0]
        tifffile.imwrite(tmp_path / name, values, compression=used, **options)
    np.testing.assert_array_equal(
        *(images.read_image(tmp_path / x) for x in ("packed.tif", "plain.tif"))
    )


def test_a_tiff_past_the_limit_on_bytes_is_refused_by_its_header(tmp_path):
    options = {"photometric": "minisblack", "planarconfig": "contig", "bigtiff": True}
    tifffile.imwrite(tmp_path / "a.tif", shape=(11_800, 11_800, 16), dtype="float32", **options)
    with pytest.raises(limits.LimitError, match="8,911,360,000 bytes"):
        images.read_header(tmp_path / "a.tif")
    (tmp_path / "a.tif").unlink()


def test_a_zip_is_read_as_it_was_downloaded(tmp_path, cache):
    annotated(tmp_path / "data/train/a.json", [{}])
    archive = shutil.make_archive(tmp_path / "export", "zip", tmp_path / "data")
    shutil.rmtree(tmp_path / "data")
    with zipfile.ZipFile(archive, "a") as file:
        file.writestr("../../../../outside.md", "")
    assert objects(archive) == objects(archive) != []
    assert {path.name for path in tmp_path.iterdir()} == {"export.zip", "cache"}


def test_a_table_may_have_other_names_for_its_columns(tmp_path):
    write_image(tmp_path / "a.png")
    (tmp_path / "a.csv").write_text("image_path,x_min,y_min,x_max,y_max,Label\na.png,5,6,25,26,cat")
    assert [(cat.name, cat.box) for cat in objects(tmp_path)] == [("cat", (6, 5, 26, 25))]

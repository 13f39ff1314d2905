"""KITTI's object labels."""

import pytest

from configs.errors import InputError
from dataloader import datasets
from dataloader.reading.folder import Options
from tests.dataloader.labelled_folders import boxes, problems, read

CALIBRATION = "P0: " + " ".join(["7.07e+02"] * 12)


def row(name="Car", x=10):
    return f"{name} 0.00 0 -1.57 {x}.50 5.00 30.00 35.25 1.65 1.67 3.64 -0.65 1.71 46.70 -1.59\n"


def test_the_official_layout_is_split_by_its_lists(tmp_path):
    files = {"ImageSets/train.txt": "0\n9", "ImageSets/val.txt": "1", "ImageSets/test.txt": "0"}
    for n in range(3):
        files |= {f"training/image_2/{n}.png": None, f"training/calib/{n}.txt": CALIBRATION}
        files[f"training/label_2/{n}.txt"] = row(x=n)
    data = read(
        tmp_path, files | dict.fromkeys(["testing/image_2/0.png", "training/image_3/0.png"])
    )
    assert (data.format, set(data.splits)) == ("kitti", {"train", "val"})
    assert boxes(data, tmp_path) == {"training/image_2/0.png": [("Car", 0.5, 5, 30, 35.25)]}
    assert boxes(data, tmp_path, "val") == {"training/image_2/1.png": [("Car", 1.5, 5, 30, 35.25)]}
    assert problems(data) == {"missing_labels": 1, "unlisted_labels": 1, "unlabelled_image": 2}


def test_dont_care_is_a_region_to_ignore_and_no_class(tmp_path):
    ignored = "DontCare -1 -1 -10 40.00 2.00 50.00 8.00 -1 -1 -1 -1000 -1000 -1000 -10"
    split = read(tmp_path, {"images/a.png": None, "labels/a.txt": row() + ignored}).splits["train"]
    assert (list(split.category_ids), split.class_counts()) == (["Car"], {"Car": 1})
    assert [region.box for region in split.records[0].ignored] == [(2, 40, 8, 50)]


def test_dont_care_is_ignored_in_converted_labels_too_unless_a_run_began_with_it(tmp_path):
    rows = "0 0.5 0.5 0.5 0.5\n1 0.25 0.25 0.5 0.5"
    files = {"images/a.png": None, "labels/a.txt": rows, "classes.txt": "dontcare\nCar"}
    split = read(tmp_path, files).splits["train"]
    earlier = datasets.read(tmp_path, options=Options(version=1)).splits["train"]
    assert earlier.class_counts() == {"dontcare": 1, "Car": 1}
    assert split.category_ids == {"Car": earlier.category_ids["Car"]}
    assert split.class_counts() == {"Car": 1}
    assert [region.box for region in split.records[0].ignored] == [(10, 15, 30, 45)]


def test_cvats_rows_have_a_score_and_may_have_spaces(tmp_path):
    text = "traffic light 0.0 1 -1 1.0 2.0 9.0 8.0 -1 -1 -1 -1 -1 -1 -1 1.0"
    files = {"default/image_2/a.jpg": None, "default/label_2/a.txt": text}
    data = read(tmp_path, files | {"label_colors.txt": "0 0 0 background"})
    assert boxes(data, tmp_path) == {"default/image_2/a.jpg": [("traffic light", 1, 2, 9, 8)]}


def test_labels_beside_images_and_a_list_of_classes_are_accounted_for(tmp_path):
    files = {"a.txt": row(), "b.txt": "", "c.txt": row(), "classes.txt": "Car"}
    data = read(tmp_path, files | dict.fromkeys(["a.png", "b.png", "d.png"]))
    assert boxes(data, tmp_path) == {"a.png": [("Car", 10.5, 5, 30, 35.25)], "b.png": []}
    assert problems(data) == {"missing_image": 1, "unlabelled_image": 1}


@pytest.mark.parametrize("bad", ["Car 0 0 0 1 2 3 4", row("Type 1"), row().replace(".", ",")])
def test_a_row_that_could_be_misread_is_refused(tmp_path, bad):
    with pytest.raises(InputError, match=r"a\.txt, line 2: .* cannot be read"):
        read(tmp_path, {"a.png": None, "a.txt": row() + bad})


def test_a_yolo_polygon_of_as_many_numbers_stays_yolo(tmp_path):
    polygon = "0 0.1 0 0.5 0.1 0.9 0.2 0.9 0.5 0.8 0.9 0.4 0.9 0.1 0.5"
    assert read(tmp_path, {"a.png": None, "a.txt": polygon, "classes.txt": "cat"}).format == "yolo"

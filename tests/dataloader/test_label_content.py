"""Labels that parse, but cannot be what was meant."""

import json

import numpy as np
import pytest
from pycocotools import mask as rle

import detection
from dataloader import datasets
from dataloader.checks import dataset_warnings
from dataloader.formats import tfrecord
from detection_fields import segmentations
from tests.builders import write_coco
from tests.dataloader.label_files import kinds, objects, write_annotations, write_labels

BOX, OTHER = {"bbox": [5, 5, 20, 10]}, {"bbox": [30, 20, 20, 10]}


def score(truth, results):
    path = truth.with_name("results.txt")
    path.write_text(json.dumps([{"image_id": 1, "score": 1} | result for result in results]))
    return detection.score(truth, path)


@pytest.mark.parametrize("format_", ["coco", "voc", "labelme", "yolo"])
def test_a_split_with_no_objects_is_named(format_, tmp_path):
    assert kinds(datasets.read(write_labels(format_, tmp_path, [[], []]))) == ["no_objects"]


@pytest.mark.parametrize("blank", ["", " "])
@pytest.mark.parametrize("format_", ["coco", "labelme", "yolo"])
def test_an_object_with_no_class_name_is_dropped_and_counted(format_, blank, tmp_path):
    labels = [[("cat", 5, 5, 25, 15), (blank, 30, 20, 50, 30)]]
    data = datasets.read(write_labels(format_, tmp_path, labels))
    assert (kinds(data), [instance.name for instance in objects(data)]) == (
        ["unnamed_object"],
        ["cat"],
    )
    assert list(data.splits["train"].category_ids) == ["cat"]


@pytest.mark.parametrize(("format_", "message"), [("voc", "no <name>"), ("csv", "but no class")])
def test_an_object_with_no_class_name_is_refused_with_its_place(format_, message, tmp_path):
    with pytest.raises(detection.InputError, match=message):
        datasets.read(write_labels(format_, tmp_path, [[(" ", 5, 5, 25, 15)]]))


@pytest.mark.parametrize("category", [{"id": 2}, {"id": 2, "name": None}])
def test_a_coco_category_may_lack_its_name(category, tmp_path):
    categories = [{"id": 1, "name": "cat"}, category]
    path = write_annotations(tmp_path, [BOX, OTHER | {"category_id": 2}], categories=categories)
    assert kinds(datasets.read(path)) == ["unnamed_object"]
    per_class = score(path, [BOX | {"category_id": 1}])["per_class"]
    assert per_class == pytest.approx({"cat": 1, "unnamed 2": 0})


@pytest.mark.parametrize(("second", "expected"), [(2, ["shared_class_name"]), (1, [])])
def test_two_ids_of_one_name_are_a_problem_if_both_are_used(second, expected, tmp_path):
    categories = [{"id": 1, "name": "crane"}, {"id": 2, "name": "crane"}]
    path = write_annotations(
        tmp_path, [BOX, OTHER | {"category_id": second}], categories=categories
    )
    data = datasets.read(path)
    assert (kinds(data), data.splits["train"].category_ids) == (expected, {"crane": second})


def test_tfrecords_with_two_ids_of_one_name_say_so(tmp_path, cache):
    split = datasets.read(write_annotations(tmp_path / "coco", [BOX])).splits["train"]
    for id_ in (1, 2):
        tfrecord.write(type(split)(split.records, {"cat": id_}), f"{tmp_path}/train{id_}")
    assert kinds(datasets.read(tmp_path, format_="tfrecord")) == ["shared_class_name"]


@pytest.mark.parametrize(
    ("second", "kind", "counts"), [(OTHER, "merged_entries", [2]), (BOX, "repeated_image", [1, 1])]
)
def test_one_file_under_two_ids_is_merged_unless_both_agree(second, kind, counts, tmp_path):
    entries = [{"id": id_, "file_name": "1.png"} for id_ in (1, 2)]
    data = datasets.read(
        write_annotations(tmp_path, [BOX, second | {"image_id": 2}], images=entries)
    )
    assert kinds(data) == [kind]
    assert [len(record.objects) for record in data.splits["train"].records] == counts


def test_an_image_may_be_named_by_its_url_alone(tmp_path):
    entry = {"id": 1, "coco_url": "http://example.invalid/train2017/1.png"}
    write_coco(tmp_path / "lvis.json", [[BOX["bbox"]]], tmp_path / "train2017", images=[entry])
    data = datasets.read(tmp_path)
    assert (kinds(data), len(objects(data))) == ([], 1)


@pytest.mark.parametrize(("height", "count"), [(0.5, 1), (1.0, 0)])
def test_a_long_object_is_small_if_it_is_under_two_pixels_thick(height, count, tmp_path):
    data = datasets.read(write_annotations(tmp_path, [{"bbox": [2, 5, 55, height]}]))
    assert len(dataset_warnings.too_small(data.splits["train"], (80, 120))) == count


@pytest.mark.parametrize("seed", range(10))
def test_compressed_rle_is_usable_at_its_own_size_only(seed):
    rng = np.random.default_rng(seed)
    pixels = rng.random((300, 200)) < [0, 1, 0.5, 0.001, 0.999][seed % 5]
    counts = rle.encode(np.asfortranarray(pixels, np.uint8))["counts"].decode()
    assert segmentations.usable({"size": [300, 200], "counts": counts})
    for size in ([300, 199], [301, 200]):
        with pytest.raises(segmentations.BrokenRuns):
            segmentations.usable({"size": size, "counts": counts})


@pytest.mark.parametrize("counts", ["Pa1PPP3PPP3", "", "é~", "P", [5, 5], [2500, -100]])
def test_a_broken_mask_is_dropped_in_labels_and_refused_in_results(counts, tmp_path, caplog):
    broken = BOX | {"segmentation": {"size": [40, 60], "counts": counts}}
    data = datasets.read(path := write_annotations(tmp_path, [broken]))
    assert (kinds(data), objects(data)[0].mask) == (["broken_mask"], None)
    assert score(path, [BOX | {"category_id": 1}])["AP"] == pytest.approx(1)
    assert "Masks dropped whose runs do not add up" in caplog.text
    with pytest.raises(detection.InputError, match="do not add up"):
        score(path, [broken | {"category_id": 1}])

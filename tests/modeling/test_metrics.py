import json
import re

import pytest

import detection
from tests.builders import NAMES, write_coco


def written(path, content):
    path.write_text(json.dumps(content))
    return path


@pytest.mark.parametrize(("kind", "prefix"), [("bbox", ""), ("segm", "mask_")])
def test_the_published_numbers(kind, prefix, shared):
    folder = shared / "coco_scores"
    text = (folder / "val2014_fake_eval_res.txt").read_text().split(f"type={kind}")[1]
    published = [float(value) for value in re.findall(r"\] = +(\S+)", text)[:12]]
    results = folder / f"instances_val2014_fake{kind}100_results.json"
    metrics = detection.score(folder / "instances_val2014_100.json", results)
    assert [round(metrics[prefix + name], 3) for name in NAMES] == published


@pytest.mark.parametrize(
    "rename", [lambda id_: f"img{id_}", lambda id_: id_ * 2**70, lambda id_: id_ - 1]
)
def test_ids_are_opaque(rename, shared, tmp_path):
    paths = [
        shared / f"coco_scores/instances_val2014_{n}.json" for n in ("100", "fakebbox100_results")
    ]
    truth, results = (json.loads(path.read_text()) for path in paths)
    for entry in truth["images"] + truth["categories"]:
        entry["id"] = rename(entry["id"])
    for entry in truth["annotations"] + results:
        entry |= {key: rename(entry[key]) for key in ("image_id", "category_id")} | {"id": 0}
    renamed = written(tmp_path / "t.json", truth), written(tmp_path / "r.json", results)
    assert detection.score(*renamed) == detection.score(*paths)


def test_no_detections_score_zero_and_no_truth_scores_null(tmp_path):
    categories = [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}]
    truth = write_coco(tmp_path / "t.json", [[[1, 1, 9, 9]]], categories=categories)
    metrics = detection.score(truth, written(tmp_path / "r.json", []))
    assert (metrics["AP"], metrics["APs"], metrics["APl"]) == (0, 0, None)
    assert metrics["per_class"] == {"cat": 0, "dog": None}


def test_a_crowded_image_is_also_scored_at_a_limit_that_fits(tmp_path):
    boxes = [[3 * (i % 20), 4 * (i // 20), 2, 3] for i in range(200)]
    results = [{"image_id": 1, "category_id": 1, "bbox": box, "score": 1} for box in boxes]
    metrics = detection.score(
        write_coco(tmp_path / "t.json", [boxes]), written(tmp_path / "r.json", results)
    )
    assert (metrics["AP"], metrics["APmax300"]) == pytest.approx((51 / 101, 1))


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ({"image_id": 5, "bbox": [1, 1, 2, 2]}, "images that .* lacks: 5"),
        ({"image_id": 1, "bbox": [1, 1, 2]}, "at 0.bbox"),
        ({"image_id": 1}, "no bbox and no segmentation"),
    ],
)
def test_results_that_do_not_fit_are_refused(result, message, tmp_path):
    results = written(tmp_path / "r.json", [{"category_id": 1, "score": 1} | result])
    with pytest.raises(detection.InputError, match=message):
        detection.score(write_coco(tmp_path / "t.json", [[]]), results)

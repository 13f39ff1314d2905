"""`score` on the output of `predict`, which names its images and classes."""

import json

import numpy as np
import pytest
from pycocotools import mask as rle

import detection
from configs import user_code
from detection import cli
from tests.builders import write_coco


def box(number):
    return [10 * number, 0, 8, 8]


@pytest.fixture
def score(tmp_path):
    """Image k of the truth has a cat at `box(k)`. `found` maps file names to the k of a result."""

    def score(files, found, annotation=(), categories=(), **result):
        images = [
            {"id": k, "file_name": name, "height": 8, "width": 40} for k, name in enumerate(files)
        ]
        cats = [{"image_id": k, "category_id": 5, "bbox": box(k)} for k in range(len(files))]
        cats[0].update(annotation)
        categories = [{"id": 1, "name": "dog"}, {"id": 5, "name": "cat"}, *categories]
        truth = {"images": images, "annotations": cats, "categories": categories}
        usual = {"category": "cat", "category_id": 1, "score": 0.9} | result
        results = [{"file_name": name, "bbox": box(k)} | usual for name, k in found.items()]
        (tmp_path / "truth.json").write_text(json.dumps(truth))
        (tmp_path / "found.json").write_text(json.dumps(results))
        return detection.score(tmp_path / "truth.json", tmp_path / "found.json")

    return score


@pytest.mark.parametrize(
    ("files", "found"),
    [
        (["north/a.jpg", "south/a.jpg"], {"south/a.jpg": 1, "north/a.jpg": 0}),
        (["a.jpg", "south/a.jpg"], {"a.jpg": 0, "south/a.jpg": 1}),
        (["C:\\photos\\north\\a.jpg", "/x/south/a.jpg"], {"north/a.jpg": 0, "south/a.jpg": 1}),
        (["a.jpg", "é.jpg"], {"val/a.jpg": 0, "val/e\u0301.jpg": 1}),
    ],
)
def test_results_find_their_images_and_classes_by_name(files, found, score):
    assert score(files, found)["per_class"] == {"dog": None, "cat": pytest.approx(1)}


def test_an_image_without_results_counts_as_missed_and_a_threshold_is_named(score, caplog):
    assert score(["a.jpg", "b.jpg"], {"a.jpg": 0})["ARmax100"] == 0.5
    assert "--min_score 0" in caplog.text
    assert "1 of the 2 labelled images have no result" in caplog.text


@pytest.mark.parametrize(
    ("files", "found", "message"),
    [
        (["north/a.jpg", "south/a.jpg"], {"a.jpg": 0}, "could be any of north/a.jpg"),
        (["a.jpg", "south/a.jpg"], {"a.jpg": 0}, "could be any of"),
        (["a.jpg", "a.jpg"], {"a.jpg": 0}, "could be any of"),
        (["a.jpg"], {"north/a.jpg": 0, "south/a.jpg": 0}, "could each be a.jpg"),
        (["north/a.jpg"], {"south/a.jpg": 0}, "lacks: south/a.jpg"),
        (["a.jpg"], {"a.png": 0}, "lacks: a.png"),
    ],
)
def test_a_name_that_fits_no_image_or_several_is_refused(files, found, message, score):
    with pytest.raises(detection.InputError, match=message):
        score(files, found)


def test_frames_of_a_video_are_refused(score):
    with pytest.raises(detection.InputError, match=r"videos a\.mp4"):
        score(["a.mp4"], {"a.mp4": 0}, frame=0)


def test_masks_are_scored_too(score):
    pixels = np.zeros((8, 40), np.uint8, order="F")
    pixels[:, :8] = 1
    mask = {"size": [8, 40], "counts": rle.encode(pixels)["counts"].decode()}
    metrics = score(["a.jpg"], {"a.jpg": 0}, {"segmentation": mask}, segmentation=mask)
    assert metrics["mask_AP"] == pytest.approx(1)


def test_two_ids_of_one_name_are_one_class(score, caplog):
    second = [{"id": 6, "name": "cat"}]
    metrics = score(["a.jpg", "b.jpg"], {"a.jpg": 0}, {"category_id": 6}, second)
    assert metrics["AP"] == metrics["per_class"]["cat"] == pytest.approx(51 / 101)
    assert "several ids for cat" in caplog.text


def test_dont_care_is_no_class_and_a_result_in_it_is_no_mistake(score):
    region, found = {"category_id": 6}, {"a.jpg": 0, "b.jpg": 1}
    metrics = score(["a.jpg", "b.jpg"], found, region, [{"id": 6, "name": "DontCare"}])
    assert metrics["per_class"] == {"dog": None, "cat": pytest.approx(1)}
    assert metrics["AP"] == pytest.approx(1)


@pytest.mark.parametrize("key", ["segmentation", "keypoints", "corners"])
def test_dont_care_with_only_a_box_is_ignored_by_the_other_metrics_too(key, tmp_path):
    def entry(k, **more):
        x = 10 * k
        outline = [x, 0, x + 8, 0, x + 8, 8, x, 8]
        forms = {"segmentation": [outline], "keypoints": [x + 4, 4, 2], "corners": outline}
        return {"image_id": 1, "category_id": 1, "bbox": box(k), key: forms[key]} | more

    truth = {
        "images": [{"id": 1, "file_name": "a.jpg", "height": 8, "width": 40}],
        "annotations": [entry(0), {"image_id": 1, "category_id": 2, "bbox": box(2)}],
        "categories": [
            {"id": 1, "name": "cat", "keypoints": ["nose"]},
            {"id": 2, "name": "DontCare"},
        ],
    }
    (tmp_path / "truth.json").write_text(json.dumps(truth))
    (tmp_path / "found.json").write_text(json.dumps([entry(0, score=0.5), entry(2, score=0.9)]))
    metrics = detection.score(tmp_path / "truth.json", tmp_path / "found.json")
    found = [value for name, value in metrics.items() if name.endswith("AP")]
    assert found == pytest.approx([1, 1])


def test_predict_and_score_give_the_metrics_of_the_run(trained, shapes, tmp_path):
    line = ["predict", trained.model_dir, shapes / "val", "--out", tmp_path, "--min_score", 0]
    assert cli.main(list(map(str, line))) == 0
    found = detection.score(
        shapes / "annotations/instances_val.json", tmp_path / "predictions.json"
    )
    assert found["AP50"] > 0
    assert found["per_class"] == pytest.approx(trained.metrics["per_class"], abs=1e-3)


TIPS = """
import numpy as np
import detection


class Tip(detection.Field):
    name, shape = "tip", (2,)

    def score(self, truth, results):
        pairs = zip(truth["annotations"], results)
        return {"error": max(np.hypot(*np.subtract(a["tip"], b["tip"])) for a, b in pairs)}
"""


@pytest.fixture
def tips(tmp_path, monkeypatch):
    """Writes a labelled tip and a result, and gives the arguments of `detection score`."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tips.py").write_text(TIPS)

    def write(result, label=(10, 10)):
        box = {"image_id": 1, "category_id": 1, "bbox": [5, 5, 20, 20]}
        write_coco(tmp_path / "truth.json", [[]], annotations=[box | {"tip": label}])
        (tmp_path / "results.json").write_text(
            json.dumps([{"bbox": box["bbox"], "score": 0.05} | result])
        )
        return ["score", "truth.json", "results.json", "--field", "tips.py:Tip", "--json"]

    return write


@pytest.mark.parametrize(
    "place", [{"image_id": 1, "category_id": 1}, {"file_name": "1.png", "category": "cat"}]
)
def test_a_users_field_is_scored(place, tips, capsys):
    assert cli.main(tips(place | {"tip": [13, 14]})) == 0
    metrics = json.loads(capsys.readouterr().out)
    assert (metrics["tip_error"], metrics["AP"]) == pytest.approx((5, 1))
    tip = user_code.find("tips.py:Tip", "--field")
    assert detection.score("truth.json", "results.json", fields=[tip]) == metrics


@pytest.mark.parametrize(
    ("result", "label", "message"),
    [
        ({}, [1, 2], "results.json has no tip"),
        ({"tip": [1, 2]}, None, "truth.json has no tip"),
        ({"tip": [1, 2, 3]}, [1, 2], "Give 2 finite numbers"),
    ],
)
def test_a_users_field_that_cannot_be_scored_is_an_error(result, label, message, tips, capsys):
    assert cli.main(tips({"image_id": 1, "category_id": 1} | result, label)) == 2
    assert message in capsys.readouterr().err

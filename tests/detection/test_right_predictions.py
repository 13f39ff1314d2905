"""A prediction is right, or is refused."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

import detection
from configs import data
from dataloader import datasets
from detection.exporting import graph, verification
from detection.reporting import compare, gallery
from detection.reporting.validation import RelativePaths
from detection_fields import affine, fields, matching
from detection_fields.records import Object, Record, Split
from modeling.weights import pytorch_formats
from tests.builders import resolved, write_coco
from tests.detection.scripted import Scripted

IMAGE = np.zeros((40, 60, 3), np.uint8)


@pytest.mark.parametrize(
    "format_",
    [
        None,
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("litert", "onnx", "saved_model")),
    ],
)
def test_threads_that_share_a_model_get_the_serial_results(format_, trained, shapes, tmp_path):
    path = trained.model_dir
    model = detection.load(detection.export(path, format_, tmp_path / "file") if format_ else path)
    images = sorted(shapes.glob("*/*.png")) * 3
    with ThreadPoolExecutor(4) as pool:
        shared = list(pool.map(lambda image: model.predict(image, 0).to_coco(), images))
    assert shared == [model.predict(image, 0).to_coco() for image in images]


def test_labels_and_ids_compare_as_arrays_do_and_are_still_lists():
    found = Scripted([(0, 0, 9, 9, "cat", 0.9), (9, 9, 20, 20, "car", 0.8)]).predict(IMAGE)
    assert found[found.labels == "car"].labels == ["car"]
    assert found[found.category_ids != 2].labels == ["cat"]
    assert found[(found.labels == "cat") & (found.scores < 0.5)].labels == []
    assert found.labels[found.scores < 0.85] == found.labels[1:] == ["car"]
    assert json.dumps(found.labels) == '["cat", "car"]'
    with pytest.raises(detection.InputError, match="picks no detections"):
        found[found.labels == ["cat"]]


@pytest.mark.slow
@pytest.mark.parametrize("is_wrong", [False, True])
def test_an_export_that_detects_nothing_is_checked_by_its_candidates(
    is_wrong, trained, tmp_path, monkeypatch, caplog
):
    model = shutil.copytree(trained.model_dir / "model", tmp_path / "model")
    settings = (model / "params.yaml").read_text()
    (model / "params.yaml").write_text(
        re.sub(r" score_threshold: .*", " score_threshold: 1", settings)
    )
    if not is_wrong:
        detection.export(model, "litert", tmp_path / "a.tflite")
        assert re.search(r" ([3-9]\d) of \1 detections", caplog.text)
        return
    right = graph._detections
    monkeypatch.setattr(
        graph, "_detections", lambda *x: (y := right(*x)) | {"boxes": y["boxes"] / 2}
    )
    with pytest.raises(detection.ExportError, match="detects other things"):
        detection.export(model, "litert", tmp_path / "a.tflite")


def test_score_matches_points_by_name_and_takes_the_models_sigmas(tmp_path):
    posed = {"image_id": 1, "category_id": 1, "bbox": [5, 5, 20, 20], "area": 400}
    truth = write_coco(
        tmp_path / "truth.json",
        [[]],
        annotations=[posed | {"keypoints": [20, 20, 2, 8, 8, 2]}],
        categories=[{"id": 1, "name": "cat", "keypoints": ["tail", "head"]}],
    )

    def keypoint_ap(sigma):
        task = detection.Task().with_field("keypoints", names=["head", "tail"], sigmas=[sigma] * 2)
        values = {"boxes": np.float32([[5, 5, 25, 25]])}
        values[task.fields[1]] = np.float32([[[8, 12, 1], [20, 24, 1]]])  # each 4 pixels off
        found = detection.Detections.from_fields(values, [0.9], [("cat", 1)], (40, 60), task)
        scores = []
        for place, entries in (
            ({"image_id": 1}, found.to_coco()),
            ({"file_name": "1.png"}, found.entries()),
        ):
            (tmp_path / "results.json").write_text(json.dumps([place | entries[0]]))
            scores.append(detection.score(truth, tmp_path / "results.json")["keypoint_AP"])
        return scores

    # OKS is exp(-16 / (2 * 400 * (2 sigma)^2)): 0.135 and 0.882, which passes 8 of 10 thresholds.
    assert keypoint_ap(0.05) == [0, 0]
    assert keypoint_ap(0.2) == pytest.approx([0.8, 0.8])


def test_rotated_boxes_stay_rectangles_when_an_image_was_stretched():
    corners = np.reshape(affine.turned_corners((50, 40), (60, 10), 0.6), (1, 4, 2))
    field = fields.find("corners")
    np.testing.assert_allclose(
        field.map_back(corners, np.float32([2, 2]), None, np), corners / 2, atol=1e-4
    )
    a, b, c, d = mapped = field.map_back(corners, np.float32([1, 0.5]), None, np)[0]
    assert np.dot(b - a, d - a) == pytest.approx(0, abs=1e-2)
    np.testing.assert_allclose(b - a, (corners[0, 1] - corners[0, 0]) * [2, 1], atol=1e-3)
    np.testing.assert_allclose((a + c) / 2, [100, 40], atol=1e-3)
    assert cv2.contourArea(np.float32(mapped)) == pytest.approx(1200, rel=1e-4)


def test_a_model_of_rotated_boxes_trains_on_unstretched_images():
    params = resolved("rotated.yaml", "input.keep_aspect_ratio=false")
    assert fields.find("corners").settings_for([], params) == {"input.keep_aspect_ratio": True}


def test_cocos_classes_in_vocs_spelling_are_cocos(tmp_path):
    spelt = ["motorbike", "aeroplane", "sofa", "pottedplant", "diningtable", "tvmonitor"]
    names = [*spelt, *map(str, range(74))]
    published = [
        name for name, _ in pytorch_formats.read_classes({"id2label": dict(enumerate(names))})
    ]
    assert published[:6] == [
        "motorcycle",
        "airplane",
        "couch",
        "potted plant",
        "dining table",
        "tv",
    ]
    assert data.as_in_coco(spelt) == spelt
    path = write_coco(
        tmp_path / "a.json", [[[5, 5, 20, 20]]], categories=[{"id": 1, "name": "sofa"}]
    )
    model = Scripted([(5, 5, 25, 25, "couch", 0.9)], ["couch"])
    assert model.evaluate_split(datasets.read(path).splits["train"]).metrics["AP"] == pytest.approx(
        1
    )


def compared(boxes, labels=()):
    """Detections of cats at these x, y, width and height, beside labels at y0 x0 y1 x1."""
    objects = tuple(Object("cat", box) for box in labels)
    record = Record(1, Path("a.png"), 400, 400, objects, Path("a.json"))
    results = [{"bbox": box, "score": 0.9 - row / 100} for row, box in enumerate(boxes)]
    return gallery.MatchedImage(record, results, ["cat"] * len(boxes))


def test_an_object_that_not_all_models_detect_counts_once_whoever_has_it():
    shared, lone = [0, 0, 9, 9], [50, 50, 9, 9]
    views = [compared([shared, lone]), compared([shared]), compared([shared])]
    assert compare._count_disputed(views) == compare._count_disputed(views[::-1]) == 1
    assert compare._count_disputed([views[1], views[0], views[0]]) == 1
    assert compare._count_disputed([views[0]] * 3) == 0


def test_a_spot_with_no_label_is_listed_once_and_a_loose_box_never():
    around_a_label, spot = (
        [0, 0, 100, 100],
        [[200, 200, 60, 60], [205, 205, 60, 60], [210, 210, 20, 20]],
    )
    image = compared([around_a_label, *spot], [(10, 10, 40, 40)])
    listed = gallery._suspects_in(image, 0.5, RelativePaths({}, Split([image.record], {})))
    assert [suspect.box.tolist() for suspect in listed] == [[200, 200, 260, 260]]


def test_a_detection_in_an_ignored_region_is_no_mistake():
    region = Object("DontCare", (0, 0, 50, 50))
    record = Record(1, Path("a.png"), 100, 100, (), Path("a.txt"), ignored=(region,))
    results = [{"bbox": [x, 10, 20, 20], "score": 0.9} for x in (10, 60)]
    assert gallery.MatchedImage(record, results, ["car", "car"]).wrong.tolist() == [False, True]


def test_each_detection_in_turn_takes_the_free_label_that_it_overlaps_most():
    overlaps = np.array([[0.6, 0.7, 0], [0.5, 0.9, 0], [0.8, 0.8, 0.49]])
    assert matching.match(overlaps).tolist() == [1, 0, matching.UNMATCHED]
    assert matching.match(np.zeros((2, 0))).tolist() == [matching.UNMATCHED] * 2


def test_the_check_of_an_export_notices_a_duplicate():
    cat = (0, 0, 9, 9, "cat", 0.9)
    pair = Scripted([cat]), Scripted([cat, cat])
    verdicts = verification.compare_detectors(*pair, [IMAGE], verification.TOLERANCES["float32"])
    assert verdicts == [True, True, False]


def test_a_frames_time_is_the_one_that_a_player_shows(tmp_path):
    with av.open(path := tmp_path / "clip.mp4", "w") as container:
        stream = container.add_stream("libx264", 40, width=64, height=48)
        for tick in (*range(10), *range(10, 80, 7)):  # the rate falls to a seventh
            frame = av.VideoFrame.from_ndarray(np.zeros((48, 64, 3), np.uint8), "rgb24")
            frame.pts = tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    seconds = [found.seconds for found in Scripted([]).stream(path)]
    assert seconds[9:12] == [0.225, 0.25, 0.425]

"""Thresholds by class, videos and cameras in Python, and what `Detections` can do."""

import json
import signal

import cv2
import numpy as np
import pytest
from PIL import Image

import detection
from dataloader import datasets, video
from dataloader.formats import coco
from detection import cli
from detection.cli import arguments
from detection.inference import loading
from detection_fields import matching
from detection_fields.boxes import iou
from tests.builders import write_image
from tests.detection.scripted import Scripted

FOUND = [(1, 1, 20, 20, "cat", 0.9), (30, 5, 50, 30, "car", 0.6), (5, 22, 15, 38, "cat", 0.3)]
IMAGE = np.zeros((40, 60, 3), np.uint8)


@pytest.mark.parametrize(
    ("options", "scores"),
    [
        ({}, [0.9, 0.6]),
        ({"min_score": {"cat": 0.3}}, [0.9, 0.6, 0.3]),
        ({"min_score": {"cat": 0.2, "*": 0.7}}, [0.9, 0.3]),
        ({"classes": "car"}, [0.6]),
        ({"classes": ["cat,car"], "min_score": 0.7}, [0.9]),
        ({"min_precision": 0.6}, [0.9, 0.6, 0.3]),
        ({"min_precision": 0.9}, [0.9]),
    ],
)
def test_each_class_has_its_threshold(options, scores):
    model = Scripted(FOUND, precisions=[[(0.1, 0.6), (0.8, 1.0)], [(0.01, 0.2), (0.55, 0.7)]])
    assert model.predict(IMAGE, **options).scores == pytest.approx(scores)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": ["cats"]}, "Did you mean 'cat'"),
        ({"min_score": {"dog": 0.3}}, "no class 'dog'"),
        ({"min_score": {"cat": 30}}, "from 0 to 1"),
        ({"min_precision": 90}, "such as 0.9"),
        ({"min_precision": 0.9, "min_score": 0.1}, "Give one"),
        ({"min_precision": 0.9}, "give labelled images with --data"),
    ],
)
def test_thresholds_that_cannot_be_right_are_refused(options, message):
    with pytest.raises(detection.InputError, match=message):
        Scripted(FOUND).predict(IMAGE, **options)


def test_the_flag_takes_a_score_for_all_classes_and_for_single_ones():
    line = ["predict", "m", "a", "--min_score", "0.5", "--min_score", "a,b=0.1,c=d=0.2"]
    assert arguments.build_parser().parse_args(line).min_score == {"*": 0.5, "a,b": 0.1, "c=d": 0.2}


def test_the_stored_precisions_are_those_of_the_validation_data(trained, shapes):
    model, val = detection.load(trained.model_dir), datasets.read(shapes).splits["val"]
    wanted = 0.5 * max(curve[-1][1] for curve in model.manifest.precisions if curve)
    lowest = model.thresholds(min_precision=wanted)
    assert lowest == model.thresholds(min_precision=wanted, data=shapes)
    results = json.loads((trained.model_dir / "predictions.json").read_text())
    for name, id_ in ((k, v) for k, v in val.category_ids.items() if lowest[k] <= 1):
        kept = [
            result
            for result in results
            if result["category_id"] == id_ and result["score"] >= lowest[name]
        ]
        right = sum(bool(found) for _, found in matching.match_results(coco.to_coco(val), kept))
        assert right / len(kept) >= wanted


def test_the_size_and_the_nms_can_be_overridden(trained, shapes):
    path = shapes / "val/val_0001.png"
    model = detection.load(trained.model_dir, size=160, nms_iou=0)
    assert model.params.input.size == (128, 160)
    found = model.predict(path, min_score=0)
    same_class = np.equal.outer(found.category_ids, found.category_ids)
    # Box voting moves the survivors a little, so they may come to touch.
    assert np.triu(iou(found.boxes, found.boxes) * same_class, 1).max() < 0.3
    assert found.image_size == Image.open(path).size[::-1]


def test_a_video_streams_its_numbered_frames(tmp_path):
    with video.open_writer(tmp_path / "clip.mp4", 10) as add:
        for _ in range(4):
            add(IMAGE)
    given = [write_image(tmp_path / "a.png"), str(tmp_path / "clip.mp4")]
    results = list(Scripted(FOUND).stream(given))
    assert [(found.frame, found.seconds) for found in results] == [
        (None, None),
        (0, 0),
        (1, 0.1),
        (2, 0.2),
        (3, 0.3),
    ]
    assert results[-1].draw().size == (360, 240)
    listed = Scripted(FOUND).predict(given[1])
    assert [found.pixels for found in listed] == [None] * 4


def test_an_iterator_gives_each_result_before_its_next_frame_is_taken():
    events = []

    def frames():
        for _ in range(4):
            events.append("frame")
            yield IMAGE

    for _ in Scripted(FOUND).stream(frames()):
        events.append("result")
    assert events == ["frame", "result"] * 4


@pytest.fixture
def camera(monkeypatch):
    """A device at index 0 that shows blue without end. It lists what is done to it."""
    events, real = [], cv2.VideoCapture

    class Device:
        def __init__(self, index):
            self.isOpened = lambda: index == 0
            self.get = self.set = lambda *_: 0
            self.release = lambda: events.append("release")

        def read(self):
            events.append("frame")
            if events.count("frame") == 5:
                signal.raise_signal(signal.SIGINT)
            return True, IMAGE + np.uint8([255, 0, 0])

    monkeypatch.setattr(cv2, "VideoCapture", lambda x, *more: real(x, *more) if more else Device(x))
    return events


def test_a_camera_gives_each_result_at_once_and_is_let_go(camera):
    results = Scripted(FOUND).stream(0)
    for frame in range(2):
        found = next(results)
        assert (found.frame, len(camera), found.pixels[0, 0].tolist()) == (
            frame,
            frame + 1,
            [0, 0, 255],
        )
    results.close()
    assert camera[-1] == "release"
    with pytest.raises(detection.InputError, match="Camera 1 cannot be opened"):
        next(Scripted(FOUND).stream(1))


def test_ctrl_c_ends_a_cameras_recording_and_keeps_it(camera, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "require", lambda _: None)
    monkeypatch.setattr(loading, "load", lambda *_, **__: Scripted(FOUND))
    assert cli.main(["predict", "model", "0", "--out", str(tmp_path), "--classes", "car"]) == 0
    assert [
        entry["frame"] for entry in json.loads((tmp_path / "predictions.json").read_text())
    ] == [*range(5)]
    assert video.Video(tmp_path / "camera0.mp4").length == 5


def test_detections_count_select_draw_and_save_themselves(tmp_path):
    found = Scripted(FOUND).predict(path := write_image(tmp_path / "a.png", (200, 200)), 0)
    assert found.counts() == {"cat": 2, "car": 1}
    weak = found[found.scores < 0.7]
    assert (weak.labels, weak.boxes[0].tolist(), weak.path) == (
        ["car", "cat"],
        [30, 5, 50, 30],
        path,
    )
    changed = np.asarray(Image.open(found.save(tmp_path / "b.png"))) != np.asarray(Image.open(path))
    assert changed[30, 40].any()
    assert not changed[100:180].any()
    assert changed[180:].any()  # a legend, since not every caption fits
    assert json.loads(found.save(tmp_path / "a.json").read_text())[1]["category"] == "car"
    assert found._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(detection.InputError, match="the image itself"):
        found.save(path)

"""A detector that is not ours, in one file, works in every command that takes a model."""

import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import detection
from detection import cli
from tests.builders import ROOT, toy, write_coco
from tests.detection.fake_step import fake_step

SOURCE = """
import numpy as np
import detection
from PIL import ImageColor


class Colours(detection.Detector):
    words = ["red", "blue"]

    def __init__(self):
        super().__init__(self.words, min_score=0.5)

    def detect(self, batch, min_score):
        for image in batch:
            boxes, labels = [], []
            for word in self.class_names:
                rows, columns = np.nonzero((image == ImageColor.getrgb(word)).all(axis=2))
                if len(rows):
                    boxes.append([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
                    labels.append(word)
            yield self.make_detections(image, boxes, [0.9] * len(labels), labels)


class Blind(Colours):
    def detect(self, batch, min_score):
        return [self.make_detections(image, [], [], []) for image in batch]


class Demanding(Colours):
    def __init__(self, words):
        pass
"""
RED = [5, 5, 20, 20]


def paint(path, seed):
    pixels = np.random.default_rng(seed).integers(60, 200, (4, 6, 3), np.uint8)
    image = Image.fromarray(pixels).resize((60, 40))
    image.paste("red", (5, 5, 25, 25))
    path.parent.mkdir(exist_ok=True)
    image.save(path)


@pytest.fixture
def model(tmp_path, monkeypatch):
    """Also writes `data`, of 12 labelled images, and `photos`, of 3 unlabelled ones."""
    monkeypatch.chdir(tmp_path)
    write_coco(tmp_path / "data/a.json", [[RED]] * 12, categories=[{"id": 1, "name": "red"}])
    for number in range(1, 16):
        paint(tmp_path / ("data" if number <= 12 else "photos") / f"{number}.png", number)
    (tmp_path / "colours.py").write_text(SOURCE)
    return "colours.py:Colours"


def test_it_predicts(model, tmp_path):
    assert cli.main(["predict", model, "photos", "--out", "out", "--trust"]) == 0
    written = json.loads((tmp_path / "out/predictions.json").read_text())
    assert [(entry["category"], entry["bbox"]) for entry in written] == [("red", RED)] * 3
    assert detection.load(model).predict("photos/13.png", tile=32).to_coco()[0]["bbox"] == RED


def test_it_is_evaluated_and_compared(model):
    assert detection.evaluate(model, "data", trust=True)["AP"] == pytest.approx(1)
    compared = detection.compare([model, "colours.py:Blind"], "data", out="page.html")
    (difference,) = compared["differences"]
    assert (difference["AP"], difference["verdict"]) == (pytest.approx(-1), "worse")


def test_it_suggests_images_with_labels(model, tmp_path):
    assert len(detection.suggest(model, "photos", 2, "next", trust=True)) == 2
    labels = json.loads((tmp_path / "next/labels.json").read_text())
    assert [annotation["bbox"] for annotation in labels["annotations"]] == [RED] * 2


def test_it_teaches(model, caplog):
    params = toy("train.total_steps=2")
    with fake_step():
        detection.train(params, "data", "run", teacher=model, unlabelled="photos", trust=True)
    assert "3 objects in 3 unlabelled images" in caplog.text


def test_its_file_is_not_run_without_trust(model, tmp_path):
    with pytest.raises(detection.InputError, match="--trust"):
        detection.load(model)
    assert str((tmp_path / "colours.py").resolve()) not in sys.modules


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("absent.py:Colours", {}, "absent.py does not exist"),
        ("colours.py:Absent", {}, "no subclass of detection.Detector"),
        ("colours.py:Demanding", {}, "must take no arguments"),
        ("colours.py:Colours", {"size": 64}, "neither --size nor"),
    ],
)
def test_a_wrong_reference_is_refused(name, options, message, model):
    with pytest.raises(detection.InputError, match=message):
        detection.load(name, trust=True, **options)


def test_wrong_detections_are_refused(model):
    detector, image = detection.load(model, trust=True), np.zeros((9, 9, 3), np.uint8)
    with pytest.raises(detection.InputError, match="no class 'green'"):
        detector.make_detections(image, [RED], [0.9], ["green"])
    with pytest.raises(detection.InputError, match="a box, a score and a label"):
        detector.make_detections(image, [RED], [0.9, 0.8], ["red", "red"])
    with pytest.raises(detection.InputError, match="Give --tile a side"):
        detector.predict(image, tile=True)


@pytest.mark.slow
def test_loading_a_model_imports_nothing_of_exports_checkpoints_or_held_out_data(trained):
    code = "import sys, detection; detection.load(sys.argv[1]); print(*sys.modules)"
    line = [sys.executable, "-c", code, trained.model_dir]
    modules = subprocess.check_output(line, cwd=ROOT, text=True).split()
    assert "detection.inference.predictor" in modules
    unwanted = "detection.exporting", "detection.storage", "detection.data."
    assert [name for name in modules if name.startswith(unwanted)] == []

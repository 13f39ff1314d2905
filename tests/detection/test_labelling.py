"""`detection label`. The quick tests need no PyTorch, and the slow ones run real models."""

import importlib.util
import json
import re
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image, ImageDraw

import detection
from dataloader import datasets
from detection import cli
from detection.inference import foundation, labeller
from detection_fields import masks, segmentations
from detection_fields.boxes import iou
from tests.builders import TOY, command, flags, write_coco, write_image
from tests.detection.fake_step import fake_step
from tests.detection.scripted import Scripted

OWL = "hf://google/owlvit-base-patch32"
CAT = (5, 5, 25, 25, "cat", 0.9)
needs_pytorch = pytest.mark.skipif(
    not importlib.util.find_spec("transformers"), reason="the extra [label] is not installed"
)


@pytest.fixture
def photos(tmp_path):
    for name in ("a.png", "b.png", "deep/a.png", "é <b>.png", "e.png", "f.png"):
        write_image(tmp_path / "photos" / name)
    return tmp_path / "photos"


def read(path):
    return datasets.read(path).splits["train"].records


def test_the_output_trains_as_it_is_and_its_ap_is_called_agreement(photos, tmp_path, capsys):
    (photos / "cut.jpg").write_bytes(b"\xff\xd8\xff")
    model = Scripted([CAT, (5, 5, 25, 25, "car", 0.6), (30, 5, 50, 25, "car", 0.2)])
    assert detection.label(photos, tmp_path / "first", model=model) == {"cat": 6, "car": 0}
    assert sorted(path.name for path in (tmp_path / "first").iterdir()) == [
        *(".detection-outputs", "contact_sheet.png", "labels.json")
    ]
    data = datasets.read(tmp_path / "first")
    assert [problem.kind for problem in data.problems] == []
    assert {
        (r.is_model_labelled, r.objects[0].extra["score"]) for r in data.splits["train"].records
    } == {(True, 0.9)}
    line = ["train", "--config", "retinanet.yaml", *flags(TOY), "--data", str(tmp_path / "first")]
    with fake_step():
        assert cli.main([*line, "--model_dir", str(tmp_path / "run")]) == 0
    assert capsys.readouterr().out.startswith("\nThe validation labels are a model's")
    assert "AP, as agreement with the labeller" in detection.report(tmp_path / "run").read_text()


def test_a_stopped_job_resumes_to_the_same_labels(photos, tmp_path):
    seen = []

    def found(image):
        seen.append(image)
        if len(seen) == 4:
            raise KeyboardInterrupt
        return [(5, 5, 10 + image[0, 0, 0] / 10, 25, "cat", 0.9)]

    with pytest.raises(KeyboardInterrupt):
        detection.label(photos, tmp_path / "out", model=Scripted(found))
    (journal,) = tmp_path.glob("out/.detection-label-*/labels.jsonl")
    journal.write_bytes(journal.read_bytes()[:-9])  # as after a kill
    detection.label(photos, tmp_path / "out", model=Scripted(found))
    assert len(seen) == 4 + 4
    detection.label(photos, tmp_path / "whole", model=Scripted(found))
    assert (tmp_path / "out/labels.json").read_text() == (
        tmp_path / "whole/labels.json"
    ).read_text()


def test_corrected_labels_are_not_written_over(photos, tmp_path):
    for _ in range(2):
        detection.label(photos, photos / "out", model=Scripted([CAT]))
    assert len(read(photos / "out")) == 6
    (labels := photos / "out/labels.json").write_text(labels.read_text().replace("20.0", "21.0"))
    with pytest.raises(detection.InputError, match="has changed since"):
        detection.label(photos, photos / "out", model=Scripted([CAT]))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "give --classes or --examples"),
        ("--masks", "give --classes or --examples"),
        ("--classes cat cat", "Give each once"),
        ("--classes cat,dog", "with spaces between"),
        ("--classes cat", r"pip install '\.\[label\]'"),
    ],
)
def test_a_request_that_cannot_be_met_says_what_to_do(line, message, photos, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert cli.main(["label", str(photos), "--out", str(photos / "out"), *line.split()]) == 2
    assert re.search(message, capsys.readouterr().err)
    assert not (photos / "out").exists()


def test_inspect_points_bare_images_to_label(photos):
    with pytest.raises(detection.InputError, match=r"detection label .*photos --classes"):
        detection.inspect(photos)


@pytest.mark.parametrize("scale", [1, 0.05])
def test_thresholds_follow_each_classs_own_scores_and_an_absent_class_gets_nothing(scale):
    rng, names = np.random.default_rng(0), ["loud", "quiet", "absent"]
    scores = {
        "loud": [*rng.uniform(0, 0.15, 90), *rng.uniform(0.6, 0.9, 10)],
        "quiet": [*rng.uniform(0, 0.05, 90), *rng.uniform(0.3, 0.4, 10)],
        "absent": rng.uniform(0, 0.05, 100),
    }
    image, model = np.zeros((9, 9, 3)), Scripted([], names)
    found = [
        model.make_detections(image, [[0, 0, 5, 5]], [scale * score], [name])
        for name in names
        for score in scores[name]
    ]
    thresholds = labeller.natural_thresholds(found, names)
    kept = [sum(scale * score >= thresholds[name] for score in scores[name]) for name in names]
    assert kept == [10, 10, 0]


@pytest.fixture
def network(tmp_path, monkeypatch):
    """Makes a folder that passes for a model of `transformers`, with a function as its network."""

    def network(model_type, function):
        (folder := tmp_path / model_type).mkdir()
        config = {"model_type": model_type, "architectures": ["ItsForObjectDetection"]}
        (folder / "config.json").write_text(json.dumps(config))
        monkeypatch.setattr(foundation, "Process", lambda *_: function)
        monkeypatch.setattr(foundation, "require_extra", lambda: None)
        return folder

    return network


def confused(image):
    """Its words prefer a wrong patch, and its box is too wide. Its features know better."""
    return {
        "boxes": np.array([[5, 5, 31, 25], [35, 5, 55, 25]], np.float32),
        "logits": np.array([[-3], [-1]], np.float32),
        "class_features": np.eye(2, dtype=np.float32),
        "box_features": np.eye(2, dtype=np.float32),
    }


def test_examples_mend_classes_and_boxes_and_the_labeller_is_a_model(network, photos, tmp_path):
    examples = write_coco(tmp_path / "corrected/a.json", [[[5, 5, 20, 20]]] * 40)
    detection.label(photos, tmp_path / "out", examples=examples, model=network("owlvit", confused))
    boxes = np.vstack([record.boxes for record in read(tmp_path / "out")])
    np.testing.assert_allclose(boxes, [[5, 5, 25, 25]] * 6, atol=1)
    assert detection.predict(tmp_path / "out/labeller", photos)["counts"] == {"cat": 6}
    with pytest.raises(detection.InputError, match="is a training image of a model"):
        detection.evaluate(tmp_path / "out/labeller", examples)


def test_a_fit_that_only_learns_its_examples_by_heart_is_not_used(network, photos, tmp_path):
    def unrelated(image):
        features = np.random.default_rng(image.ravel()[:9]).normal(0, 3, (2, 8)).astype("f4")
        boxes = np.array([[5, 5, 25, 25], [35, 5, 55, 25]], np.float32)
        logits = np.array([[-1], [-1.1]], np.float32)
        return {
            "boxes": boxes,
            "logits": logits,
            "class_features": features,
            "box_features": features,
        }

    examples = write_coco(tmp_path / "corrected/a.json", [[[5, 5, 20, 20]]] * 8)
    detection.label(photos, tmp_path / "out", examples=examples, model=network("owlvit", unrelated))
    assert detection.load(tmp_path / "out/labeller").heads == {}


def test_an_object_under_its_own_threshold_does_not_get_its_second_guess(network, photos, tmp_path):
    def unsure(image):  # it scores 0.5 as a cat, and 0.27 as a dog
        return {"boxes": np.float32([[5, 5, 25, 25]]), "logits": np.float32([[0, -1]])}

    options = {"classes": ["cat", "dog"], "min_score": {"cat": 0.6, "dog": 0.1}}
    counts = detection.label(photos, tmp_path / "out", model=network("owlvit", unsure), **options)
    assert counts == {"cat": 0, "dog": 0}


def spots(image):
    """It sees a white spot, whatever the words."""
    rows, columns = np.nonzero(image.min(axis=2) == 255)
    box = (
        [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        if len(rows)
        else [0, 0, 9, 9]
    )
    logits = [[1 if len(rows) else -6], [-6]]
    return {
        "boxes": np.array([box, [0, 0, 5, 5]], np.float32),
        "logits": np.array(logits, np.float32),
    }


@pytest.mark.parametrize(("side", "tile"), [(30, (768, 768)), (600, None)])
def test_large_images_are_tiled_only_where_the_objects_are_small(side, tile, network, tmp_path):
    image = Image.new("RGB", (2000, 1500))
    ImageDraw.Draw(image).rectangle((1300, 800, 1299 + side, 799 + side), "white")
    image.save(tmp_path / "large.png")
    model = network("owlvit", spots)
    detection.label(tmp_path / "large.png", tmp_path / "out", classes="spot", model=model)
    assert detection.load(tmp_path / "out").tile_size == tile
    (record,) = read(tmp_path / "out")
    np.testing.assert_allclose(record.boxes, [[800, 1300, 800 + side, 1300 + side]], atol=0.01)


def test_a_zero_shot_model_serves_in_every_command(network, photos, tmp_path):
    model = network("owlvit", lambda image: confused(image) | {"logits": np.array([[0.0], [-5]])})
    data = write_coco(tmp_path / "data/a.json", [[[5, 5, 26, 20]]] * 4)
    assert detection.evaluate(model, data)["AP"] == pytest.approx(1)
    assert detection.predict(model, photos, classes="bin=a rubbish bin")["counts"] == {"bin": 6}
    assert len(detection.suggest(model, photos, 2, tmp_path / "next", classes=["bin"])) == 2
    with fake_step():
        run = detection.train(
            "retinanet.yaml",
            data,
            tmp_path / "run",
            overrides=TOY,
            teacher=model,
            unlabelled=photos,
        )
    assert len(json.loads((run.model_dir / "teacher_labels.json").read_text())["annotations"]) == 6
    with pytest.raises(detection.InputError, match="Give --classes"):
        detection.predict(model, photos)
    with pytest.raises(detection.InputError, match="Call calibrate"):
        detection.load(model, classes=["bin"]).predict(photos / "a.png")


def test_masks_leave_boxes_classes_and_splits_as_they_are(network, tmp_path):
    def diamonds(image, boxes):
        """It outlines a diamond in each box, and only a speck in a wide one."""
        for x0, y0, x1, y1 in boxes:
            x, y, mask = (x0 + x1) / 2, (y0 + y1) / 2, Image.new("1", image.shape[1::-1])
            corners = [(x, y0), (x1, y), (x, y1), (x0, y)]
            ImageDraw.Draw(mask).polygon(
                corners if x1 - x0 < 30 else [(x, y), (x + 2, y), (x, y + 2)], 1
            )
            yield masks.encode(np.asarray(mask), 0, 0, *image.shape[:2])

    write_coco(tmp_path / "data/train/a.json", [[[5, 5, 20, 20]], [], [[5, 5, 40, 20]]])
    own = [[5, 5, 25, 5, 25, 25]]
    drawn = {"image_id": 1, "category_id": 1, "bbox": [5, 5, 20, 20], "segmentation": own}
    write_coco(tmp_path / "data/val/a.json", [[]], annotations=[drawn])
    sam = network("sam", lambda *given: list(diamonds(*given)))
    detection.label(tmp_path / "data", tmp_path / "out", masks=True, rotated=True, model=sam)
    before, after = (datasets.read(tmp_path / name).splits for name in ("data", "out"))
    for name in ("train", "val"):
        for old, new in zip(before[name].records, after[name].records, strict=True):
            assert (new.path.resolve(), new.boxes.tolist()) == (old.path, old.boxes.tolist())
    diamond = after["train"].records[0].objects[0]
    assert segmentations.area(diamond.mask) == pytest.approx(200, rel=0.15)
    points = np.reshape(diamond.extra["corners"], (4, 2))
    assert np.linalg.norm(points - np.roll(points, 1, 0), axis=1) == pytest.approx(
        [15] * 4, abs=1.5
    )
    assert [record.is_model_labelled for record in after["train"].records] == [True, False, True]
    assert after["val"].records[0].objects[0].mask == own
    assert (tmp_path / "out/review.txt").read_text() == "3.png: cat at [5.0, 5.0, 40.0, 20.0]\n"


def test_label_studio_gets_predictions_and_gives_back_only_what_was_reviewed(photos, tmp_path):
    turned = [10.0, 10, 30, 20, 25, 30, 5, 20]
    model = Scripted([(5, 10, 30, 30, '<a "b">', 0.9)], ['<a "b">'])
    detection.label(photos, tmp_path / "first", model=model)
    labels = json.loads((tmp_path / "first/labels.json").read_text())
    labels["annotations"][0]["corners"] = turned  # a person's correction
    (tmp_path / "first/labels.json").write_text(json.dumps(labels))
    detection.inspect(tmp_path / "first", to_label_studio=tmp_path / "tasks")
    template = ElementTree.parse(tmp_path / "tasks/template.xml")
    assert {label.get("value") for label in template.iter("Label")} == {'<a "b">'}
    tasks = json.loads((tmp_path / "tasks/tasks.json").read_text())
    assert [[*task][1] for task in tasks] == ["annotations", *["predictions"] * 5]

    reviewed = next(task for task in tasks if "%C3%A9" in task["data"]["image"])
    reviewed["annotations"] = reviewed["predictions"]
    (photos / "export.json").write_text(json.dumps(tasks))
    first, second = read(photos)
    assert first.objects[0].extra["corners"] == pytest.approx(turned, abs=1e-3)
    assert (second.path.name, second.objects[0].name) == ("é <b>.png", '<a "b">')
    np.testing.assert_allclose(second.boxes, [[10, 5, 30, 30]], atol=1e-4)


@pytest.mark.slow
@pytest.mark.hub
@needs_pytorch
def test_owl_vit_and_sam_find_and_outline_a_disc_from_its_name(tmp_path):
    image = Image.new("RGB", (400, 300), "white")
    ImageDraw.Draw(image).ellipse((220, 60, 340, 180), "red")
    ImageDraw.Draw(image).rectangle((30, 170, 130, 270), "blue")
    image.save(tmp_path / "shapes.png")
    line = ["label", tmp_path / "shapes.png", "--classes", "disc=a red circle", "box=a blue square"]
    result = command(
        *line, "--model", OWL, "--masks", "--min_score", 0.1, "--out", tmp_path / "out"
    )
    assert result.returncode == 0, result.stderr
    (record,) = read(tmp_path / "out")
    disc = next(instance for instance in record.objects if instance.name == "disc")
    assert iou(np.array([disc.box]), np.array([[60, 220, 181, 341]])) > 0.85
    assert segmentations.area(disc.mask) == pytest.approx(np.pi * 60.5**2, rel=0.05)


MAKE_TINY = """
import sys, torch, transformers as T
small = dict(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32)
torch.manual_seed(0)
config = T.YolosConfig(**small, image_size=[64, 64], id2label={0: "cat", 1: "dog"})
T.YolosForObjectDetection(config).save_pretrained(f"{sys.argv[1]}/yolos")
T.YolosImageProcessor(size={"height": 64, "width": 64}).save_pretrained(f"{sys.argv[1]}/yolos")
vision = small | {"image_size": 64, "patch_size": 16}
config = T.Owlv2Config(text_config=small, vision_config=vision, projection_dim=32)
owl = T.Owlv2ForObjectDetection(config)
for layer in (owl.box_head.dense2, owl.class_head.logit_shift, owl.class_head.logit_scale):
    layer.weight.data.zero_(), layer.bias.data.zero_()
owl.save_pretrained(f"{sys.argv[1]}/owlv2")
tokenizer = T.AutoTokenizer.from_pretrained("google/owlvit-base-patch32")
images = T.Owlv2ImageProcessor(size={"height": 64, "width": 64})
T.Owlv2Processor(images, tokenizer).save_pretrained(f"{sys.argv[1]}/owlv2")
"""


@pytest.mark.slow
@pytest.mark.hub
@needs_pytorch
def test_other_detectors_of_transformers_run_apart_from_tensorflow(tmp_path):
    subprocess.run([sys.executable, "-c", MAKE_TINY, tmp_path], check=True)
    image = np.zeros((200, 400, 3), np.uint8)
    assert set(detection.load(tmp_path / "yolos").predict(image, 0).labels) <= {"cat", "dog"}
    # With no offsets, OWLv2's boxes are its patches, of an image that it has padded to a square.
    boxes = detection.load(tmp_path / "owlv2", classes=["cat"]).predict(image, 0).boxes
    assert np.abs(boxes - [50, 50, 150, 150]).max(axis=1).min() < 1
    assert "torch" not in sys.modules

"""New classes start from the known ones that fire on them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import detection
from dataloader import datasets
from detection.data.splits import Splits
from detection.devices.hardware import Power
from detection.training import auto_recipe, starting_detector
from detection_fields.records import Object, Record, Split
from modeling.variables import weights_of
from modeling.weights import model_folder
from tests.builders import ACCURATE, resolved, small


def test_an_objects_most_confident_match_votes_with_its_score():
    here, there = (0, 0, 10, 20), (50, 50, 60, 60)
    objects = [Object("raccoon", here), Object("raccoon", there), Object("fox", here, crowd=True)]
    boxes = np.float32([[30, 30, 40, 40], [0, 0, 20, 9], [0, 0, 20, 10]])
    found = detection.Detections(boxes, np.float32([0.9, 0.8, 0.7]), [*"abc"], [1, 2, 3], (99, 99))
    record = Record(1, Path(), 99, 99, tuple(objects), Path())
    assert starting_detector.mean_scores([record], [found]) == {
        "raccoon": {"b": pytest.approx(0.4)}
    }


def test_a_detector_is_scored_by_the_classes_that_would_start_from_its_own():
    """A sofa is its couch by name, a raccoon its cat by votes, and nothing fires on the fox."""
    boxes = {"sofa": (0, 0, 10, 10), "raccoon": (20, 20, 30, 30), "fox": (40, 40, 50, 50)}
    objects = tuple(Object(name, box) for name, box in boxes.items())
    split = Split([Record(1, Path(), 99, 99, objects, Path())], {"sofa": 1, "raccoon": 2, "fox": 3})
    seen, scores = np.float32([*boxes.values()][:2]), np.float32([0.9, 0.8])
    found = detection.Detections(seen, scores, ["couch", "cat"], [1, 2], (99, 99))
    per_class = starting_detector.ap_by_class(split, [found], ["couch", "cat"])
    assert per_class == pytest.approx({"sofa": 1, "raccoon": 1, "fox": 0})


def tried(split, *overrides):
    params = detection.load_params("auto", overrides)
    choice = auto_recipe.choose(params, Splits(split, {"val": split}, []), Power(1))
    return starting_detector.try_published(params.asked, choice.params, split)


@pytest.fixture
def plain():
    objects = (Object("fish", (100, 100, 200, 200)),)
    return Split([Record(1, Path("1.jpg"), 480, 640, objects, Path())], {"fish": 1})


@pytest.fixture
def offline(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def test_offline_auto_goes_on_without_a_detector_and_says_so(plain, offline, caplog):
    assert tried(plain) is None
    assert "auto goes on without D-FINE: " in caplog.text
    assert "auto goes on without DETR: " in caplog.text
    assert "HF_HUB_OFFLINE" in caplog.text


@pytest.mark.parametrize(
    "override",
    [
        "type=retinanet",
        "architecture.backbone=resnet",
        "train.checkpoint.path=",
        "retinanet_loss.box_loss_weight=2",
        "train.frozen_variable_prefix=backbone/",
        "input.tile=[256,256]",
        "teacher.path=hf://facebook/detr-resnet-50",
    ],
)
def test_settings_of_the_network_rule_a_published_detector_out(override, plain, offline, caplog):
    assert tried(plain, override) is None
    assert not caplog.text


@pytest.mark.slow
@pytest.mark.hub
def test_auto_starts_from_a_detector_only_where_it_knows_the_objects(shared):
    formats = shared / "formats"
    (known,) = datasets.read(formats / "gts/pascalvoc_format", formats / "images").splits.values()
    names = {name: f"class {id_}" for name, id_ in known.category_ids.items()}
    trial = tried(datasets.with_classes(known, names).sample(12))
    assert trial.is_good
    choice = starting_detector.with_trial(auto_recipe.Choice({}, "", []), {"seed": 3}, trial)
    assert (choice.params.seed, choice.params.eval.at_start) == (3, True)
    trial = tried(datasets.read(shared / "blood_cells").splits["train"])
    assert (trial.is_good, trial.num_images) == (False, 8)


@pytest.fixture
def restored(tmp_path):
    params = resolved("detr.yaml", "input.classes=[cat, dog, bear]")
    weights = weights_of(detection.DETR(params).network)
    weights["class_head/bias:0"] = np.float32([1, 10, 20, 40])
    manifest = model_folder.Manifest({"cat": 1, "dog": 2, "bear": 3})
    for name, content in model_folder.files(weights, params, manifest).items():
        (tmp_path / name).write_bytes(content)

    def restore(given):
        start = f"train.checkpoint={{path: {tmp_path}, start_classes: {given}}}"
        model = detection.DETR(resolved("detr.yaml", "input.classes=[raccoon, dog, fox]", start))
        model.make_restore_checkpoint_fn()(model.network)
        return model.network.class_head.bias.numpy().tolist()

    return restore


def test_auto_fine_tunes_a_run_of_detr_as_detr_unless_told_otherwise(restored, plain, tmp_path):
    def fine_tuned(*overrides):
        params = detection.load_params("auto", [f"train.checkpoint.path={tmp_path}", *overrides])
        choice = auto_recipe.choose(params, Splits(plain, {"val": plain}, []), Power(1))
        return starting_detector.fine_tuned(params.asked, choice.params)

    params = fine_tuned().params
    assert (params.type, params.detr.num_queries, params.resnet.resnet_depth) == ("detr", 10, 10)
    assert params.train.checkpoint.path == str(tmp_path)
    assert fine_tuned("type=retinanet") is None


def test_a_class_starts_from_the_mean_of_those_that_the_setting_names(restored):
    assert restored("{raccoon: [cat, bear]}") == [1, 25, 20, 0]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("{racoon: [cat]}", "racoon, which the model lacks"),
        ("{fox: [wolf]}", "are: cat, dog, bear"),
    ],
)
def test_a_name_that_is_no_class_is_refused(given, message, restored):
    with pytest.raises(detection.InputError, match=message):
        restored(given)


@pytest.mark.slow
def test_renamed_classes_are_found_again_and_detected_before_any_training(
    accurate, shapes, tmp_path, caplog
):
    data, secret = shutil.copytree(shapes, tmp_path / "data"), {}
    for path in data.glob("annotations/*.json"):
        labels = json.loads(path.read_text())
        for category in labels["categories"]:
            secret[f"class {category['id']}"] = [category["name"]]
            category["name"] = f"class {category['id']}"
        path.write_text(json.dumps(labels))
    start = {"path": str(accurate.model_dir), "start_classes": "auto"}
    params = small("retinanet.yaml", *ACCURATE, f"train.checkpoint={json.dumps(start)}")
    params = params.replace({"train.total_steps": 1, "eval.at_start": True})
    run = detection.train(params, data, tmp_path / "run")
    assert run.params.as_dict()["train"]["checkpoint"]["start_classes"] == secret
    assert f"class 1 starts from {secret['class 1'][0]} (mean score 0." in caplog.text
    at_start = next(each for each in run.history if each["split"] == "val")
    as_named = detection.load(accurate.model_dir).evaluate_split(
        datasets.read(shapes).splits["val"]
    )
    assert at_start["AP"] == pytest.approx(as_named.metrics["AP"], abs=0.02)

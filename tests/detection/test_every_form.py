"""A function that takes a model, a recipe or an image takes every form of one."""

import io

import numpy as np
import pytest
from PIL import Image

import detection
from configs import section
from detection import cli
from detection.data import splits
from tests.builders import TOY, toy, write_coco
from tests.detection.fake_step import fake_step
from tests.detection.scripted import Scripted


@pytest.mark.parametrize(
    "overrides", [{"train.batch_size": 4}, {"train": {"batch_size": 4}}, "train.batch_size=4"]
)
@pytest.mark.parametrize("recipe", ["auto", "retinanet.yaml"])
def test_any_recipe_takes_any_overrides(recipe, overrides):
    expected = detection.load_params(recipe, ["seed=3", "train.batch_size=4"])
    for form in ({"extends": recipe, "seed": 3}, detection.load_params(recipe, ["seed=3"])):
        params = detection.load_params(form, overrides)
        assert (params.as_dict(), params.asked) == (expected.as_dict(), expected.asked)


def test_train_takes_a_name_and_the_everyday_settings(shapes, tmp_path):
    with fake_step():
        run = detection.train(
            "retinanet.yaml", shapes, tmp_path, epochs=3, batch_size=4, size=32, overrides=TOY
        )
    assert (run.last_step, run.params.input.size) == (3 * 8 // 4, (32, 32))
    assert len(repr(run)) < len(str(tmp_path)) + 60


def test_a_run_its_folder_and_a_loaded_model_are_the_same_model(trained, shapes, tmp_path):
    model, photo = detection.load(trained), shapes / "val/val_0001.png"
    assert model.evaluate(shapes)["AP"] == pytest.approx(trained.metrics["AP"], abs=1e-6)
    assert detection.evaluate(model, shapes) == model.evaluate(shapes)
    counts = dict(model.predict(photo, min_score=0.05).counts())
    assert detection.predict(model, photo, min_score=0.05) == {"images": 1, "counts": counts}
    assert len(detection.suggest(model, photo_folder(tmp_path), 1, tmp_path / "next")) == 1
    assert detection.report(trained) == trained.model_dir / "report.html"
    with pytest.raises(detection.InputError, match="is a training image of a model"):
        model.evaluate(shapes / "annotations/instances_train.json")


def photo_folder(folder):
    return write_coco(folder / "photos/a.json", [[]]).parent


@pytest.mark.slow
def test_a_loaded_model_is_exported_as_it_was_loaded(accurate, tmp_path):
    model = detection.load(accurate, size=(96, 128), agnostic_nms=True)
    file = detection.load(detection.export(model, "onnx", tmp_path / "mine.onnx"))
    assert file.input_size == (96, 128)
    assert file.runtime.metadata["settings"]["postprocess.class_agnostic"] is True
    with pytest.raises(detection.InputError, match="Give the run that it came from"):
        detection.export(file, "litert", tmp_path / "again.tflite")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: detection.train(3), "A recipe cannot be a int. Give a name"),
        (lambda: detection.check(None), "A recipe cannot be a NoneType"),
        (lambda: detection.train("auto", overrides=[3]), "An override cannot be a int"),
        (lambda: detection.train("auto", data=3), "Give a path"),
        (lambda: detection.train("auto", epochs="3"), "--epochs cannot be 3"),
        (lambda: detection.train("auto", epochs=3, minutes=1), "Give one of them"),
        (lambda: detection.train("auto", batch_size=0), "train.batch_size cannot be 0"),
        (lambda: detection.train("auto", "a", teacher=Scripted([])), "exists only in memory"),
        (lambda: detection.load(toy()), "A model cannot be a .*Params. Give a Run"),
        (lambda: detection.evaluate(3, "data"), "A model cannot be a int"),
        (lambda: detection.export({}, "onnx", "a.onnx"), "A model cannot be a dict"),
        (lambda: detection.compare([1, 2], "data"), "A model cannot be a int"),
        (lambda: detection.predict(Scripted([]), np.zeros((9, 9, 3))), "Give a path"),
        (lambda: Scripted([]).predict(None), "not NoneType. A path, a file's bytes"),
        (lambda: Scripted([]).predict(b"no image"), "The bytes"),
    ],
)
def test_a_wrong_type_is_told_what_fits(call, message):
    with pytest.raises(detection.InputError, match=message):
        call()


def test_bytes_and_grey_arrays_are_images():
    grey = np.random.default_rng(0).integers(0, 255, (20, 30), np.uint8)
    Image.fromarray(grey).save(content := io.BytesIO(), "PNG")
    for image in (content.getvalue(), grey, grey[..., None]):
        for found in (Scripted([]).predict(image), *Scripted([]).stream(image)):
            np.testing.assert_array_equal(found.pixels, np.dstack([grey] * 3))


def test_detections_go_to_supervision():
    model = Scripted([(1, 2, 8, 9, "car", 0.9), (0, 0, 5, 5, "cat", 0.6)])
    theirs = model.predict(np.zeros((20, 30), np.uint8)).to_supervision()
    assert theirs.xyxy.tolist() == [[1, 2, 8, 9], [0, 0, 5, 5]]
    assert (theirs.class_id.tolist(), theirs["class_name"].tolist()) == ([1, 0], ["car", "cat"])
    assert len(Scripted([]).predict(np.zeros((20, 30), np.uint8)).to_supervision()) == 0


def test_the_folds_share_out_all_images_and_keep_near_copies_together(tmp_path):
    for split in ("train", "val"):
        write_coco(tmp_path / f"data/{split}/labels.json", [[[5, 5, 20, 20]]] * 6)
    Image.open(tmp_path / "data/train/1.png").save(tmp_path / "data/val/2.png", "JPEG", quality=100)
    folds = []
    for number in (1, 2, 3):
        params = toy(f"data.fold={number}/3")
        found = splits.read(params, tmp_path / "data", detection.Task())
        folds.append({record.path for record in found.evaluated["val"].records})
        assert len(found.train.records) == 8
        assert not folds[-1] & {record.path for record in found.train.records}
    assert len(set.union(*folds)) == 12
    assert any(
        {tmp_path / "data/train/1.png", tmp_path / "data/val/2.png"} <= fold for fold in folds
    )


@pytest.mark.parametrize(
    "flags", ["--fold 0/5", "--fold 1/1", "--fold 2", "--fold 1/2 --val_data b"]
)
def test_a_fold_that_cannot_be_is_refused(flags, capsys):
    assert cli.main(["train", "--config", "auto", "--data", "a", *flags.split()]) == 2
    assert "fold" in capsys.readouterr().err


@pytest.mark.parametrize("total", [1024, 1025, 1026, 1027])
def test_a_quarter_of_the_run_comes_four_times(total):
    period = section.period_in_steps("25%", 10, total)
    assert len({*range(period, total, period), total}) == 4

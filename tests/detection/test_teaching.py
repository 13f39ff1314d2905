"""`train --teacher` and `suggest`: what a model's detections become as labels."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import detection
from dataloader import datasets, demo
from dataloader.samples import SampleLoader
from detection import cli
from detection.data import splits
from detection.devices.cluster import Cluster
from detection.labelling import teacher
from detection.storage import files
from detection.storage.run_folder import PSEUDO_LABELS, RunFolder
from detection_fields import affine
from detection_fields.records import Split
from tests.builders import resolved, toy, write_coco, write_image
from tests.detection.scripted import Scripted

SURE, UNSURE = (5, 5, 25, 25, "cat", 0.9), (35, 10, 55, 30, "cat", 0.3)


@pytest.fixture
def teach(tmp_path, monkeypatch):
    """Gives the training records, with a teacher that detects these in every image."""
    write_coco(tmp_path / "data/train.json", [[[5, 5, 20, 20]]] * 4)
    val = write_coco(tmp_path / "other/val.json", [[[5, 5, 20, 20]]])
    for name in ("a.png", "deeper/a.png"):
        write_image(tmp_path / "more" / name)

    def teach(*found, settings=(), resumes=False, model=None, task=None):
        monkeypatch.setattr(teacher.loading, "load_for", lambda *_: model or Scripted(found))
        places = f"data.val_path={val}", f"teacher={{path: it, unlabelled: {tmp_path / 'more'}}}"
        params, task = toy(*places, *settings), task or detection.Task()
        data = splits.read(params, tmp_path / "data", detection.Task())
        folder = RunFolder(tmp_path / "run")
        labels = teacher.pseudo_labels(data, params, folder, Cluster(), resumes, False)
        files.write(folder.path / PSEUDO_LABELS, files.to_json(labels).encode())
        taught = teacher.with_pseudo_labels(data, labels, params, task, folder)
        assert taught.evaluated == data.evaluated
        teach.provenance = taught.manifest(task).provenance
        return taught.train.records

    return teach


def boxes(objects):
    return [each.box for each in objects]


def test_sure_detections_become_objects_and_unsure_ones_are_no_background(teach):
    repeat, faint = (6, 5, 25, 25, "cat", 0.3), (0, 30, 9, 39, "cat", 0.1)
    *_, first, second = teach(SURE, UNSURE, repeat, faint)
    assert [each.path.parent.name for each in (first, second)] == ["more", "deeper"]
    assert (boxes(first.objects), boxes(first.ignored)) == ([(5, 5, 25, 25)], [(10, 35, 30, 55)])
    assert first.objects[0].extra["score"] == 0.9


def test_peoples_labels_stand_and_what_else_the_teacher_sees_is_no_background(teach):
    labelled = teach((7, 7, 26, 26, "cat", 0.9), (35, 10, 55, 30, "cat", 0.9))[0]
    assert boxes(labelled.objects) == [(5, 5, 25, 25)]
    assert boxes(labelled.ignored) == [(10, 35, 30, 55)]


def test_the_thresholds_are_settings(teach):
    last = teach(SURE, UNSURE, settings=["teacher={sure_from: 0.95, unsure_from: 0.5}"])[-1]
    assert (boxes(last.objects), boxes(last.ignored)) == ([], [(5, 5, 25, 25)])


def test_classes_go_by_name_and_the_teachers_others_are_background(teach):
    last = teach(SURE, (35, 10, 55, 30, "car", 0.9), settings=["input.classes={cat: pet}"])[-1]
    assert ([each.name for each in last.objects], last.ignored) == (["pet"], ())
    with pytest.raises(detection.InputError, match="include none of the data's"):
        teach(model=Scripted([], names=["car"]))


def test_a_teachers_plain_box_has_no_angle_and_does_not_swell_when_turned(teach):
    params, task = resolved("rotated.yaml", "input.classes=[cat]"), detection.Task()
    task = task.with_field("corners")
    labelled, *_, taught = teach(SURE, task=task)
    scenes = SampleLoader(Split([labelled, taught], {"cat": 1}), params, task, 0)
    assert np.ptp(scenes[0].fields["corners"][0], axis=0).tolist() == [20, 20]
    turn = np.sqrt(0.5) * np.array([[1, -1, 0], [1, 1, 0], [0, 0, np.sqrt(2)]])
    turned = scenes[1].warped(scenes[1].image, affine.upright(shift=(0, 30)) @ turn).fields
    assert np.ptp(turned["corners"][0], axis=0).tolist() == [0, 0]
    y, x = 15 * np.sqrt(2), 30  # where the centre goes
    np.testing.assert_allclose(turned["boxes"][0], [y - 10, x - 10, y + 10, x + 10], atol=0.01)


def test_validation_images_among_the_unlabelled_ones_are_not_trained_on(teach, tmp_path, caplog):
    shutil.copy(tmp_path / "other/1.png", tmp_path / "more/renamed.png")
    shutil.copy(tmp_path / "data/2.png", tmp_path / "more/again.png")
    assert len(teach(SURE)) == 6
    assert "2 images of" in caplog.text


def test_peoples_labels_stay_a_quarter_of_an_epoch(teach, tmp_path):
    for number in range(22):
        write_image(tmp_path / f"more/{number}.png")
    folders = [each.path.parent.name for each in teach(SURE)]
    assert (folders.count("data"), len(folders)) == (8, 32)


def test_what_only_a_teacher_has_labelled_can_still_be_suggested(teach):
    records = teach(SURE)
    assert teach.provenance.trained_rows(Split(records, {})) == {*range(6)}
    assert teach.provenance.labelled_rows(records) == {*range(4)}


def test_a_resumed_run_keeps_the_labels_that_it_began_with(teach):
    first = teach(SURE)
    assert [each.objects for each in teach(resumes=True)] == [each.objects for each in first]
    assert teach()[-1].objects == ()


def test_unlabelled_images_need_a_teacher(tmp_path, capsys):
    assert cli.main(["train", "--config", "retinanet.yaml", "--unlabelled", str(tmp_path)]) == 2
    assert "--unlabelled needs --teacher" in capsys.readouterr().err


@pytest.mark.slow
def test_a_student_learns_from_a_real_teacher_and_resumes_without_it(accurate, shapes, tmp_path):
    shutil.copytree(accurate.model_dir / "model", tmp_path / "teacher")
    places = {"teacher": tmp_path / "teacher", "unlabelled": f"{accurate.params.data.path}/val"}
    run = detection.train(toy("train.total_steps=3"), shapes, tmp_path / "run", **places)
    labels = json.loads((run.model_dir / "teacher_labels.json").read_text())
    assert len(labels["annotations"]) > len(labels["images"]) > 8
    assert run.params.train.samples_per_epoch >= 8 + len(labels["images"])
    shutil.rmtree(tmp_path / "teacher")
    params = detection.load_params(run.model_dir / "params.yaml", ["train.total_steps=4"])
    assert detection.train(params, model_dir=run.model_dir).last_step == 4


def test_suggestions_are_labels_to_train_on_without_copies_or_known_images(
    trained, shapes, tmp_path, caplog
):
    pool = shutil.copytree(shapes, tmp_path / "pool", ignore=shutil.ignore_patterns("*.json"))
    demo.draw(tmp_path / "new", seed=1, images={"val": 5})
    shutil.move(tmp_path / "new/val", pool / "new")
    Image.open(pool / "new/val_0001.png").save(pool / "copy.jpg", quality=90)
    line = ["suggest", trained.model_dir, pool, "--count", 6, "--out", tmp_path / "next"]
    assert cli.main(list(map(str, line))) == 0
    assert "Passing over 13 images" in caplog.text
    assert "Only 5 images are left" in caplog.text
    (split,) = datasets.read(shutil.move(tmp_path / "next", tmp_path / "moved")).splits.values()
    assert len(split.records) == len(list((tmp_path / "moved/images").rglob("*.*"))) == 5
    model = detection.load(trained.model_dir)
    for record in split.records:
        found = model.predict(record.path)
        np.testing.assert_allclose(record.boxes[:, [1, 0, 3, 2]], found.boxes, atol=0.05)


def test_corrected_suggestions_are_not_written_over(trained, tmp_path):
    shapes = demo.draw(tmp_path / "new", seed=1, images={"val": 5})
    assert len(detection.suggest(trained.model_dir, shapes / "val", 2, tmp_path)) == 2
    (tmp_path / "labels.json").write_text("{}")
    with pytest.raises(detection.InputError, match="has changed since"):
        detection.suggest(trained.model_dir, shapes / "val", 2, tmp_path)

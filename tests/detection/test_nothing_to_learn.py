"""A run with nothing to learn does not start, and one with nothing to score says so first."""

import pytest

import detection
from detection.data import splits
from tests.builders import toy, write_coco
from tests.dataloader.test_matching import ROW, write as write_files

CAT, DOG, CROWD = {"category_id": 1}, {"category_id": 2}, {"category_id": 1, "iscrowd": 1}


def write(folder, train, val):
    """Two images to a split, with all the objects in the second."""
    for name, objects in (("train", train), ("val", val)):
        annotations = [{"image_id": 2, "bbox": [1, 1, 20, 20]} | each for each in objects]
        categories = [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}]
        write_coco(
            folder / name / "a.json", [[], []], annotations=annotations, categories=categories
        )
    return folder


@pytest.mark.parametrize(
    ("objects", "classes", "message"),
    [
        ([], "auto", "no objects to train on"),
        ([DOG], "[cat]", "check input.classes"),
        ([CROWD], "auto", "input.crowds_as_objects=true"),
        ([CROWD, DOG], "[cat]", "all 1 training objects are marked as crowds"),
    ],
)
def test_a_run_with_nothing_to_learn_does_not_start(objects, classes, message, tmp_path):
    data = write(tmp_path / "data", objects, [CAT])
    with pytest.raises(detection.InputError, match=message):
        detection.train(toy(f"input.classes={classes}"), data, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_crowds_that_count_as_objects_can_be_learnt(tmp_path, caplog):
    params = toy("input.skip_crowd_during_training=false")
    found = splits.read(params, write(tmp_path, [CROWD], [CAT]), detection.Task())
    assert found.train.class_counts() == {"cat": 1}
    assert "Nothing can be scored" not in caplog.text


@pytest.mark.parametrize(
    ("objects", "override", "cause"),
    [
        ([], "seed=0", "its 2 images have no objects"),
        ([CROWD], "seed=0", "all its objects are marked as crowds"),
        ([DOG], "input.classes=[cat]", "input.classes leaves out all its classes, dog"),
        ([CAT], "eval.eval_samples=1", "its sample has no objects"),
    ],
)
def test_validation_data_with_nothing_to_score_is_named(objects, override, cause, tmp_path, caplog):
    splits.read(toy(override), write(tmp_path, [CAT], objects), detection.Task())
    assert f"Nothing can be scored on val, so its AP will be null: {cause}" in caplog.text


def test_validation_images_whose_label_files_all_miss_them_are_no_background(tmp_path):
    files = {"data.yaml": "train: train/images\nval: valid/images\nnames: [crate]"}
    files |= {"valid/images/a.png": None, "valid/labels/3f2a-a.txt": ROW}
    for n in range(9):
        files |= {f"train/images/{n}.png": None, f"train/labels/{n}.txt": ROW}
    with pytest.raises(detection.InputError, match=r"no label file matches.*3f2a-a\.txt"):
        splits.read(toy(), write_files(tmp_path, files), detection.Task())

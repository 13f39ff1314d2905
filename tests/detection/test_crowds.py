"""Crowds and ignore regions, and data that leaves nothing to learn or to score."""

import json

import pytest

import detection
from dataloader import datasets
from dataloader.formats import coco
from dataloader.samples import SampleLoader
from detection import cli
from detection.data import splits
from tests.builders import resolved, small, toy, write_coco, write_image, write_voc
from tests.dataloader.label_files import kinds, shape, write_annotations, write_labelme
from tests.dataloader.test_matching import ROW, write as write_files

SETTING = "input.crowds_as_objects=true"


@pytest.fixture
def difficult(tmp_path):
    for name in ("train/a", "train/b", "val/c"):
        write_image(tmp_path / f"data/{name}.png")
        boxes = [("cat", 5, 5, 35, 35)]
        write_voc(tmp_path / f"data/{name}.xml", boxes, extra="<difficult>1</difficult>")
    return tmp_path / "data"


def output(capsys, *args):
    assert cli.main([*map(str, args), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_inspect_names_splits_of_crowds_until_the_setting_is_given(difficult, capsys):
    found = output(capsys, "inspect", difficult)["problems"]
    assert [each["kind"] for each in found] == ["all_crowds"] * 2
    assert "all 2 objects of train" in found[0]["message"]
    assert output(capsys, "inspect", difficult, "--set", SETTING)["problems"] == []


@pytest.mark.parametrize(
    ("cats", "dogs", "expected"),
    [
        ([1] * 5 + [0], [], ["many_crowds"]),
        ([0] * 6, [1] * 5, ["many_crowds"]),
        ([0, 0, 0, 1], [1], []),
    ],
)
def test_a_split_or_a_class_mostly_of_crowds_is_named(cats, dogs, expected, tmp_path):
    annotations = [
        {"category_id": id_, "iscrowd": crowd, "bbox": [index, 1, 20, 20]}
        for id_, flags in ((1, cats), (2, dogs))
        for index, crowd in enumerate(flags)
    ]
    categories = [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}]
    path = write_annotations(tmp_path, annotations, categories=categories)
    assert kinds(datasets.read(path)) == expected


@pytest.mark.slow
def test_the_setting_follows_a_model_into_eval_and_report(difficult, tmp_path, capsys, caplog):
    """Crowds have no AP, so a number shows that they were scored as objects."""
    params = small("retinanet.yaml", SETTING, "train.total_steps=2")
    run = detection.train(params, difficult, tmp_path / "run")
    assert run.metrics["AP"] is not None
    capsys.readouterr()
    assert output(capsys, "eval", run.model_dir, "--data", difficult)["AP"] == run.metrics["AP"]
    assert cli.main(["report", str(run.model_dir)]) == 0
    assert "nothing but crowds" not in caplog.text + (run.model_dir / "report.html").read_text()
    assert "does without the data" not in caplog.text


def test_labelmes_ignored_region_is_no_class_no_background_and_no_error(tmp_path):
    shapes = [shape("a", [[2, 2], [20, 20]]), shape("__ignore__", [[30, 5], [58, 38]])]
    write_labelme(write_image(tmp_path / "data/x.png"), shapes)
    data = datasets.read(tmp_path / "data")
    split = data.splits["train"]
    assert (kinds(data), split.class_counts(), list(split.category_ids)) == ([], {"a": 1}, ["a"])

    params = resolved("retinanet.yaml", "input.skip_crowd_during_training=false")
    scene = SampleLoader(split, params, detection.Task(), 0)[0]
    assert scene.crowd.tolist() == [False, True]
    assert scene.fields["boxes"][1].tolist() == [5, 30, 38, 58]

    truth, results = tmp_path / "truth.json", tmp_path / "results.json"
    truth.write_text(json.dumps(coco.to_coco(split)))
    found = [{"bbox": [35, 10, 10, 10], "score": 0.9}, {"bbox": [2, 2, 18, 18], "score": 0.5}]
    results.write_text(json.dumps([{"image_id": "x", "category_id": 1} | x for x in found]))
    assert detection.score(truth, results)["AP"] == pytest.approx(1)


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


@pytest.mark.parametrize("override", ["seed=0", SETTING])
def test_dont_care_in_the_validation_file_is_a_region_to_ignore(override, tmp_path, caplog):
    caplog.set_level("INFO")
    data = write(tmp_path / "data", [CAT], [CAT])
    annotations = [{"image_id": 2, "bbox": [1, 1, 20, 20]} | each for each in (CAT, DOG)]
    categories = [{"id": 1, "name": "cat"}, {"id": 2, "name": "DontCare"}]
    truth = tmp_path / "truth/a.json"
    write_coco(truth, [[], []], annotations=annotations, categories=categories)
    found = splits.read(toy(override, f"eval.val_json_file={truth}"), data, detection.Task())
    val = found.evaluated["val"]
    assert "DontCare" not in found.classes
    assert caplog.text.count("DontCare marks regions to ignore") == 1
    assert val.class_counts() == {"cat": 1}
    assert [len(record.ignored) for record in val.records] == [0, 1]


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

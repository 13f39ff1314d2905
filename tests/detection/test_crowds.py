"""Crowds that were meant as objects, and regions that are to be ignored."""

import json

import pytest

import detection
from dataloader import datasets
from dataloader.formats import coco
from dataloader.scenes import Scenes
from detection import cli
from tests.builders import resolved, small, write_image, write_voc
from tests.dataloader.label_files import kinds, shape, write_annotations, write_labelme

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
    scene = Scenes(split, params, detection.Task(), 0)[0]
    assert scene.crowd.tolist() == [False, True]
    assert scene.fields["boxes"][1].tolist() == [5, 30, 38, 58]

    truth, results = tmp_path / "truth.json", tmp_path / "results.json"
    truth.write_text(json.dumps(coco.to_coco(split)))
    found = [{"bbox": [35, 10, 10, 10], "score": 0.9}, {"bbox": [2, 2, 18, 18], "score": 0.5}]
    results.write_text(json.dumps([{"image_id": "x", "category_id": 1} | x for x in found]))
    assert detection.score(truth, results)["AP"] == pytest.approx(1)

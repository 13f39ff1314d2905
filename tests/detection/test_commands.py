"""The command line, and the run folder that it leaves."""

import json
import os
import pty
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import detection
from detection import cli
from detection.data import splits
from detection.devices.cluster import Cluster
from detection.training.resolve import resolve
from tests.builders import (
    NAMES,
    ROOT,
    TOY,
    command,
    flags,
    journal,
    small_overrides,
    toy,
    write_coco,
)


def main(*args):
    return cli.main([str(arg) for arg in args])


def by_pycocotools(truth_file, results_file, kind):
    truth = COCO(truth_file)
    truth.dataset["info"] = {}
    evaluation = COCOeval(truth, truth.loadRes(str(results_file)), kind)
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    return [None if value < 0 else value for value in evaluation.stats]


def test_a_runs_metrics_are_those_of_pycocotools_and_of_eval(trained, shapes, tmp_path, capsys):
    metrics = json.loads((trained.model_dir / "metrics.json").read_text())
    assert metrics["AP50"] > 0
    assert metrics.keys() >= {"step", "train_seconds", "images_per_second", "per_class"}
    assert [record["step"] for record in journal(trained.model_dir, "val")] == [30, 60]
    copied = shutil.copytree(trained.model_dir / "model", tmp_path / "anywhere")
    assert main("eval", copied, "--data", shapes, "--json", "--out", tmp_path / "out.json") == 0
    assert json.loads(capsys.readouterr().out).items() <= metrics.items()
    results = trained.model_dir / "predictions.json"
    assert (tmp_path / "out.json").read_text() == results.read_text()
    expected = by_pycocotools(shapes / "annotations/instances_val.json", results, "bbox")
    assert [metrics[name] for name in NAMES] == pytest.approx(expected, abs=1e-12)


@pytest.mark.slow
def test_mask_metrics_are_those_of_pycocotools(with_masks, shapes):
    run, truth = with_masks, shapes / "annotations/instances_train.json"
    results = run.model_dir / "predictions.json"
    assert run.metrics["mask_AP"] > 0.2
    for kind, prefix in (("bbox", ""), ("segm", "mask_")):
        expected = by_pycocotools(truth, results, kind)
        assert [run.metrics[prefix + name] for name in NAMES] == pytest.approx(expected, abs=1e-12)
    assert detection.score(truth, results).items() <= run.metrics.items()


def test_eval_matches_classes_by_name_and_answers_in_the_datas_ids(
    trained, shapes, tmp_path, capsys
):
    coco = json.loads((shapes / "annotations/instances_val.json").read_text())
    for entries, key in ((coco["categories"], "id"), (coco["annotations"], "category_id")):
        for entry in entries:
            entry[key] = 40 - 10 * entry[key]
    for entries, key in ((coco["images"], "id"), (coco["annotations"], "image_id")):
        for entry in entries:
            entry[key] = f"photo {entry[key]}"
    coco["categories"].reverse()
    (tmp_path / "other.json").write_text(json.dumps(coco))
    options = ["--images", shapes / "val", "--json", "--out", tmp_path / "out.json"]
    assert main("eval", trained.model_dir, "--data", tmp_path / "other.json", *options) == 0
    assert json.loads(capsys.readouterr().out)["per_class"] == trained.metrics["per_class"]
    first = json.loads((tmp_path / "out.json").read_text())[0]
    assert first["image_id"] == "photo 1"
    assert first["category_id"] in (0, 10, 20, 30)


def test_eval_scores_the_images_that_the_run_held_out(shapes, tmp_path, capsys):
    data = shapes / "annotations/instances_train.json"
    detection.train(toy("train.total_steps=1"), data, tmp_path)
    for options, count in (([], 2), (["--split", "train"], 8)):
        assert main("eval", tmp_path, "--data", data, "--json", *options) == 0
        assert json.loads(capsys.readouterr().out)["examples"] == count


def test_predict_gives_the_detections_of_evaluation_and_draws_them(
    trained, shapes, tmp_path, caplog
):
    folder = shutil.copytree(shapes / "val", tmp_path / "in")
    (folder / "broken.jpg").write_text("no picture")
    assert (
        main("predict", trained.model_dir, folder, "--out", tmp_path / "out", "--min_score", 0) == 0
    )
    assert "broken.jpg" in caplog.text
    found = json.loads((tmp_path / "out/predictions.json").read_text())[0]
    expected = json.loads((trained.model_dir / "predictions.json").read_text())[0]
    assert found.keys() == {"file_name", "category", "category_id", "score", "bbox"}
    assert (found["file_name"], found["category_id"]) == ("val_0001.png", expected["category_id"])
    assert found["bbox"] == pytest.approx(expected["bbox"], abs=0.02)
    plain, drawn = (
        np.asarray(Image.open(tmp_path / folder / "val_0001.png")) for folder in ("in", "out")
    )
    assert plain.shape == drawn.shape
    assert (plain != drawn).any()
    assert main("predict", trained.model_dir, folder, "--out", folder) == 2


def test_files_arrays_and_pil_images_give_the_same_detections(trained, shapes):
    predictor, path = detection.load(trained.model_dir), shapes / "val/val_0001.png"
    forms = [str(path), Image.open(path).convert("RGBA"), np.asarray(Image.open(path))]
    first, *others = (predictor.predict(form, min_score=0).to_coco() for form in forms)
    assert first
    assert others == [first, first]
    with pytest.raises(detection.InputError, match="uint8 RGB"):
        predictor.predict(np.zeros((9, 9, 3)))


def test_a_model_of_a_users_class_runs_its_code_only_with_consent(
    trained, shapes, tmp_path, capsys
):
    model, code = (
        shutil.copytree(trained.model_dir / "model", tmp_path / "model"),
        tmp_path / "mine.py",
    )
    code.write_text("import detection\nprint('ran')\nclass Mine(detection.RetinaNet): pass")
    text = (model / "params.yaml").read_text()
    (model / "params.yaml").write_text(text.replace("type: retinanet", f"type: {code}:Mine"))
    assert main("eval", model, "--data", shapes) == 2
    assert capsys.readouterr().out == ""
    assert main("eval", model, "--data", shapes, "--trust") == 0
    assert capsys.readouterr().out.startswith("ran")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --config retinanet.yaml --data absent", "absent: no such file or folder"),
        ("train --config retinanet.yaml --data empty", "holds no labelled images"),
        ("train --config absent.yaml", "no such recipe"),
        ("train --config retinanet.yaml --set train.batch_size=x", "train.batch_size cannot be"),
        ("train --config retinanet.yaml --minutes 0", "--minutes cannot be"),
        ("train --config mask_rcnn.yaml --data boxes", "retinanet.yaml or faster_rcnn.yaml"),
        (
            "train --config retinanet.yaml --data boxes --set input.classes=[dog]",
            "Its classes are cat",
        ),
        (
            "train --config retinanet.yaml --data boxes "
            "--set architecture.num_classes=9,input.classes=[cat]",
            "make 2",
        ),
        (
            "train --config retinanet.yaml --data boxes --model_dir boxes/a.json",
            "another --model_dir",
        ),
        ("eval empty --data boxes", "empty holds no model"),
        ("eval stopped --data boxes", "run its command again with --model_dir stopped"),
        ("predict absent boxes --out out", "absent does not exist"),
        ("predict absent boxes", "absent does not exist"),
        ("predict absent boxes --out out --tile 3", "--tile cannot be 3"),
        ("export empty --format litert --out a.tflite", "empty holds no model"),
        ("report empty", "empty is no run's folder"),
        ("score boxes/a.json absent.json", "absent.json: No such file"),
    ],
)
def test_bad_input_gets_one_message_before_tensorflow_loads(arguments, message, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "stopped/checkpoints").mkdir(parents=True)
    (tmp_path / "stopped/params.yaml").write_text("type: retinanet")
    write_coco(tmp_path / "boxes/a.json", [[[1, 1, 9, 9]]] * 2)
    (tmp_path / "tensorflow.py").write_text("raise SystemExit('TensorFlow was imported')")
    result = command(*arguments.split(), cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
    assert not list(tmp_path.glob("runs/*"))


@pytest.mark.slow
def test_the_demo_trains_quietly_in_a_new_folder_and_says_what_to_type_next(tmp_path):
    settings = flags([*small_overrides("retinanet.yaml"), "train.total_steps=2"])
    line = [sys.executable, ROOT / "train.py", "--config", "retinanet.yaml", *settings]
    env = {key: value for key, value in os.environ.items() if not key.startswith("TF_")}
    result = subprocess.run(line, cwd=tmp_path, env=env, capture_output=True, text=True, check=True)
    assert [line.split()[0] for line in result.stderr.splitlines()] == [
        "Data:",
        "Training",
        *["step"] * 3,
    ]
    (run,) = tmp_path.glob("runs/*")
    assert "Stopped at step 2: the schedule ended" in result.stdout
    assert f"detection predict runs/{run.name} runs/{run.name}/demo_data/val" in result.stdout


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar(shapes, tmp_path):
    ours, theirs = pty.openpty()
    arguments = ["train", "--config", "retinanet.yaml", "--data", shapes, "--model_dir", tmp_path]
    env = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    line = [sys.executable, "-m", "detection", *arguments, *flags(TOY)]
    shown = b""
    with subprocess.Popen(line, cwd=ROOT, env=env, stdout=theirs, stderr=theirs):
        while b"Next:" not in shown and b"Error" not in shown:
            shown += os.read(ours, 4096)
    assert "━" in shown.decode()
    assert b"images/s" in shown


def resolved_for(path, recipe, *overrides):
    params = detection.load_params(recipe, overrides)
    return resolve(params, splits.read(params, path, detection.Task()), Cluster()).params


@pytest.mark.parametrize(
    ("image", "side", "size", "levels"),
    [
        ((480, 640), 60, (288, 384), (3, 4)),
        ((480, 640), 400, (288, 384), (3, 5)),
        ((128, 128), 12, (128, 128), (2, 4)),
        ((1000, 2000), 20, (384, 800), (2, 4)),
    ],
)
def test_image_size_and_pyramid_suit_the_objects(image, side, size, levels, tmp_path):
    path = write_coco(tmp_path / "a.json", [[[0, 0, side, side]] * 150] * 2)
    for number in (1, 2):
        Image.new("RGB", image[::-1], (number, 0, 0)).save(tmp_path / f"{number}.png")
    params = resolved_for(path, "retinanet.yaml", "input.tile=off")
    assert params.input.output_size == size
    assert (params.architecture.min_level, params.architecture.max_level) == levels
    assert (params.input.max_num_instances, params.postprocess.max_total_size) == (150, 300)


@pytest.mark.parametrize(("small", "finest"), [(3, 3), (7, 2)])
def test_the_finest_level_is_for_data_whose_objects_are_mostly_small(small, finest, tmp_path):
    boxes = [[0, 0, 10, 10]] * small + [[0, 0, 100, 100]] * (10 - small)
    path = write_coco(tmp_path / "a.json", [boxes] * 2)
    for number in (1, 2):
        Image.new("RGB", (320, 320), (number, 0, 0)).save(tmp_path / f"{number}.png")
    assert resolved_for(path, "retinanet.yaml").architecture.min_level == finest


@pytest.mark.parametrize(
    ("objects", "mosaic", "limit"), [(5, 0, 5), (5, 0.5, 20), (60, 0.5, 100), (150, 0.5, 150)]
)
def test_the_object_limit_makes_room_for_mosaics(objects, mosaic, limit, tmp_path):
    path = write_coco(tmp_path / "a.json", [[[0, 0, 9, 9]] * objects] * 2)
    params = resolved_for(path, "retinanet.yaml", f"input.aug_mosaic={mosaic}")
    assert params.input.max_num_instances == limit


def test_a_limit_that_would_drop_objects_is_warned_of(tmp_path, caplog):
    path = write_coco(tmp_path / "a.json", [[[0, 0, 9, 9]] * 150] * 2)
    resolved_for(path, "retinanet_r50_coco.yaml", "train.batch_size=2")
    for key in ("input.max_num_instances", "postprocess.max_total_size"):
        assert key in caplog.text
    assert "1 of the training images are held out" in caplog.text


def test_a_rate_made_for_a_far_larger_batch_is_warned_of(shapes, tmp_path, caplog):
    detection.train(toy("train.optimizer.type=momentum", "train.total_steps=1"), shapes, tmp_path)
    assert "init_learning_rate to about 0.0025" in caplog.text

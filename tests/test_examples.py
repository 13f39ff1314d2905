"""The examples, copied away from the checkout; and parts of a user's own."""

import ast
import json
import runpy
import shutil

import pytest

import detection
from detection import cli
from tests.builders import ROOT, assert_same_weights, journal, small, stored_weights

PARTS = """
import tf_keras

class Backbone(tf_keras.layers.Layer):
    def __init__(self, params):
        super().__init__()
        images = tf_keras.Input((None, None, 3))
        levels = {k: tf_keras.layers.Conv2D(4, 1, 2**k, name=f"to{k}")(images) for k in (3, 4)}
        self.body = tf_keras.Model(images, levels)

    def call(self, images, training=False):
        return self.body(images)

class Neck(tf_keras.layers.Layer):
    def __init__(self, params):
        super().__init__()
        self.mix = tf_keras.layers.Dense(8, name="mix")

    def call(self, features, training=False):
        return {level: self.mix(x) for level, x in features.items()}
"""


@pytest.fixture
def copied(tmp_path):
    return shutil.copytree(ROOT / "examples", tmp_path / "mine")


@pytest.mark.parametrize("name", ["fcos.py", "text_lines.py"])
def test_an_example_uses_public_names_only(name):
    used = set()
    for node in ast.walk(ast.parse((ROOT / "examples" / name).read_text())):
        if isinstance(node, ast.Import):
            used |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            used |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Attribute):
            used.add(ast.unparse(node))
    ours = {
        name
        for name in used
        if name.split(".")[0] in ("configs", "dataloader", "detection_fields", "modeling")
    }
    assert not ours
    assert {name.split(".")[1] for name in used if name.startswith("detection.")} <= {
        *detection.__all__
    }


@pytest.mark.slow
def test_fcos_passes_the_checks_and_gets_all_that_a_detector_gets(copied, shapes, tmp_path):
    own = f"type={copied}/fcos.py:FCOS", "fcos.num_filters=24", "fcos.num_convs=1"
    params = small("retinanet.yaml", *own, "train.learning_rate.init_learning_rate=5e-3")
    assert detection.check(params, shapes) == []
    with pytest.raises(detection.InputError, match=r"Did you mean fcos\.reach"):
        small("retinanet.yaml", *own, "fcos.raech=1")

    run = detection.train(params.replace({"train.total_steps": 30}), shapes, tmp_path / "run")
    assert "Where the AP went" in (run.model_dir / "report.html").read_text("utf-8")
    predictor = detection.load(run.model_dir)
    assert predictor.params.fcos.num_filters == 24
    assert len(predictor.predict(shapes / "val/val_0001.png", min_score=0))
    assert detection.export(run.model_dir, "onnx", tmp_path / "fcos.onnx").is_file()


@pytest.mark.slow
def test_text_lines_are_trained_judged_kept_and_resumed_like_boxes(
    copied, tmp_path, caplog, capsys
):
    example = runpy.run_path(str(copied / "text_lines.py"))
    assert example["edit_distance"]("kitten", "sitting") == 3
    overrides = ["text={letters: ab, channels: 4}", "train={total_steps: 60, batch_size: 8}"]
    params = detection.load_params(example["RECIPE"], [*overrides, "eval.every=20"])
    run = detection.train(params, model_dir=tmp_path / "whole")
    history = journal(run.model_dir, "val")
    assert run.metrics["CER"] == min(record["CER"] for record in history) < history[0]["CER"]
    kept = [json.loads(path.read_text()) for path in run.model_dir.glob("best/*/metrics.json")]
    assert min(record["WER"] for record in kept) == min(record["WER"] for record in history)
    truth = json.loads((run.model_dir / "shown.json").read_text())[0]["truth"]
    assert f"truth  {truth}\n  read " in caplog.text
    assert f"<td>{truth}</td>" in (run.model_dir / "report.html").read_text("utf-8")

    assert cli.main(["eval", str(run.model_dir), "--json"]) == 0
    assert json.loads(capsys.readouterr().out).items() <= run.metrics.items()
    start = str(min(run.model_dir.glob("checkpoints/*")))
    resumed = detection.train(params, model_dir=tmp_path / "resumed", resume_from=start)
    assert_same_weights(run.model_dir / "last", resumed.model_dir / "last")


def test_a_backbone_and_a_neck_can_be_the_users_own(shapes, tmp_path):
    (tmp_path / "parts.py").write_text(PARTS)
    (tmp_path / "recipe.yaml").write_text(
        "extends: retinanet.yaml\n"
        "architecture: {backbone: 'parts.py:Backbone', multilevel_features: 'parts.py:Neck'}"
    )
    params = small(str(tmp_path / "recipe.yaml"), "train.total_steps=2")
    run = detection.train(params, shapes, tmp_path / "run")
    names = stored_weights(run.model_dir / "model").keys()
    assert {"backbone/to3/kernel:0", "neck/neck/mix/kernel:0"} <= names

    shutil.copy(tmp_path / "parts.py", tmp_path / "unseen.py")
    settings = run.model_dir / "model/params.yaml"
    settings.write_text(settings.read_text().replace("parts.py:Neck", "unseen.py:Neck"))
    with pytest.raises(detection.InputError, match=r"unseen\.py:Neck.*trust"):
        detection.load(run.model_dir)
    assert detection.load(run.model_dir, trust=True).class_names[0] == "disc"
    with pytest.raises(
        detection.InputError, match=r"^architecture.backbone: .* the levels \[2, 3, 4\]"
    ):
        detection.train(params.replace({"architecture.min_level": 2}), shapes, tmp_path / "finer")

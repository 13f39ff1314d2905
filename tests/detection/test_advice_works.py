"""The settings and flags that errors name exist, and following the advice ends the error."""

import ast
import json
import re
import shlex

import pytest

import detection
from configs import schema
from detection import cli, settings
from detection.cli import arguments
from tests.builders import ROOT, TOY, flags, write_coco
from tests.detection.fake_step import fake_step

PACKAGES = "configs", "dataloader", "detection", "detection_fields", "modeling"
KEYS = {key for kind, _ in settings.BUILT_IN.values() for key, _ in schema.declared(kind)}
SECTIONS = "|".join({key.partition(".")[0] for key in KEYS if "." in key})
KEY = rf"(?<![\w./`-])(?:{SECTIONS})(?:\.[a-z_\d]+)+"
FILE_TYPES = ".yaml", ".json", ".txt", ".py", ".data"
OF_PIP = {"--no-deps"}


def messages():
    """Every text in the source that holds a sentence."""
    for path in (path for package in PACKAGES for path in (ROOT / package).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and " " in node.value:
                yield node.value


def test_every_setting_that_a_message_names_exists_and_takes_the_value_given():
    text = "\n".join(messages())
    named = {key for key in re.findall(KEY, text) if not key.endswith(FILE_TYPES)}
    assert len(named) > 50
    assert named - KEYS == set()
    advised = set(
        re.findall(
            rf"({KEY})(?:=| to )(true|false|auto|off|background|unlabelled|float32|\d+)\b", text
        )
    )
    assert len(advised) >= 8
    for key, value in advised:
        detection.load_params("retinanet.yaml", [f"{key}={value}"])


def test_every_flag_that_a_message_names_exists():
    (commands,) = arguments.build_parser()._subparsers._group_actions
    known = {flag for parser in commands.choices.values() for flag in parser._option_string_actions}
    assert set(re.findall(r"(?<![\w-])--[a-z][\w-]+", "\n".join(messages()))) - known == OF_PIP


def run(line, capsys):
    capsys.readouterr()
    with fake_step():
        status = cli.main(line)
    return status, capsys.readouterr()


@pytest.mark.parametrize(
    ("mistake", "key", "value"),
    [
        ("epochs=3", "train.total_steps", "3 epochs"),
        ("train.epochs=3", "train.total_steps", "3 epochs"),
        ("train.lr=0.01", "train.learning_rate.init_learning_rate", 0.01),
        ("train.learning_rate=1e-5", "train.learning_rate.init_learning_rate", 1e-5),
        ("batch=4", "train.batch_size", 4),
        ("imgsz=416", "input.output_size", [416, 416]),
        ("train.batchsize=4", "train.batch_size", 4),
        ("patience=5", "eval.early_stopping.patience", 5),
        ("train.seed=5", "seed", 5),
    ],
)
def test_the_advice_on_an_unknown_setting_does_what_was_meant(mistake, key, value, capsys):
    status, printed = run(["settings", "auto", "--set", mistake], capsys)
    assert status == 2
    if meant := re.search(r"Did you mean (\S+)\?", printed.err):
        advised = ["--set", f"{meant[1]}={mistake.partition('=')[2]}"]
    else:
        advised = shlex.split(re.search(r"Give (--set .*)\.$", printed.err)[1])
    status, printed = run(["settings", "auto", *advised], capsys)
    assert json.loads(re.search(rf"^{key} = (.*)", printed.out, re.MULTILINE)[1]) == value


def test_a_word_that_is_like_no_setting_gets_no_guess(capsys):
    assert "Did you mean" not in run(["settings", "auto", "--set", "device=0"], capsys)[1].err


@pytest.mark.parametrize(
    "recipe", ["masks.yaml", "mask_rcnn.yaml", "rotated.yaml", "keypoints.yaml"]
)
def test_the_recipe_that_is_advised_for_boxes_takes_them(recipe, tmp_path, capsys):
    line = ["train", "--data", str(write_coco(tmp_path / "a.json", [[[5, 5, 20, 20]]] * 4))]
    line += ["--model_dir", str(tmp_path / "run")]
    status, printed = run([*line, "--config", recipe], capsys)
    assert status == 2
    advised = re.search(r"\w+\.yaml", printed.err.rpartition("Error")[2])[0]
    assert run([*line, "--config", advised, *flags(TOY)], capsys)[0] == 0


@pytest.mark.parametrize(
    ("is_crowd", "mistake"), [(True, "seed=1"), (False, "architecture.num_classes=7")]
)
def test_the_setting_that_is_advised_lets_the_run_start(is_crowd, mistake, tmp_path, capsys):
    labels = json.loads(write_coco(tmp_path / "a.json", [[[5, 5, 20, 20]]] * 4).read_text())
    labels["categories"][0]["id"] = 9
    for annotation in labels["annotations"]:
        annotation |= {"iscrowd": int(is_crowd), "category_id": 9}
    (tmp_path / "a.json").write_text(json.dumps(labels))
    line = ["train", "--config", "retinanet.yaml", *flags([*TOY, mistake])]
    line += ["--data", str(tmp_path / "a.json"), "--model_dir", str(tmp_path / "run")]
    status, printed = run(line, capsys)
    assert status == 2
    advised = re.search(rf"({KEY})(?:=| is .* Set it to )(\w+)", printed.err.rpartition("Error")[2])
    assert run([*line, "--set", "=".join(advised.groups())], capsys)[0] == 0


def test_a_teacher_without_data_does_not_train_on_the_demo(trained, capsys):
    status, printed = run(
        ["train", "--config", "auto", "--teacher", str(trained.model_dir)], capsys
    )
    assert (status, "Give them as --data" in printed.err) == (2, True)

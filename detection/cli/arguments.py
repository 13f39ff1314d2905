"""The command line's flags. It imports little, so that `--help` is quick."""

import argparse
import json
import os
import re
from collections.abc import Iterator
from math import isnan
from typing import Any

from configs import recipes
from configs.errors import InputError, as_input_error, log
from detection import __version__

_DEVICE_FLAGS = ("num_gpus", "cpu_replicas", "all_reduce_alg", "num_packs")
_CLUSTER_FLAGS = ("worker_hosts", "task_index", "tpu")
_SETTING_FLAGS = {
    "strategy_type": "strategy_type",
    **{name: f"strategy_config.{name}" for name in _DEVICE_FLAGS + _CLUSTER_FLAGS},
    "enable_xla": "enable_xla",
    "training_file_pattern": "data.path",
    "eval_file_pattern": "data.val_path",
    "save_checkpoint_freq": "train.checkpoint_every",
    "log_steps": "train.log_every",
}
_RECIPE = "auto, a YAML file, or a shipped recipe such as retinanet.yaml"
_DATA = "a data set's folder or annotation file; several are joined"
_MODEL = "a run's folder, its model/ folder, or a published detector as hf://OWNER/NAME"


class _Once(argparse.Action):
    """Stores a flag's value, and refuses a second one where argparse would drop the first."""

    def __call__(
        self, parser: object, args: argparse.Namespace, value: Any, flag: str | None = None
    ) -> None:
        value = self.const if self.nargs == 0 else value
        first = vars(args).setdefault("given", {}).setdefault(self.dest, value)
        if first != value:
            fault = f"--{self.dest} is given twice, as {first} and as {value}"
            raise InputError(f"{fault}, but it takes one value. Give one of them.")
        setattr(args, self.dest, value)


class _MinScore(argparse.Action):
    """Gathers `0.5` and `cat=0.3,dog=0.6` into one map, in which `*` stands for all others."""

    def __call__(
        self, parser: object, args: argparse.Namespace, value: Any, flag: str | None = None
    ) -> None:
        scores = args.min_score = args.min_score or {}
        for part in re.split(r"(?<=[\d.]),\s*", value):
            name, _, number = part.rpartition("=")
            with as_input_error(f"--min_score {value}", "Give S, or CLASS=S.", ValueError):
                score = float(number)
            if (first := scores.setdefault(name or "*", score)) != score and not isnan(score):
                fault = f"--min_score is given twice{name and f' for {name}'}"
                raise InputError(f"{fault}, as {first} and as {score}. Give one of them.")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("detection", description="Trains and uses object detectors.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, meaning: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=meaning, description=meaning, allow_abbrev=False)
        added.register("action", None, _Once)  # for every flag that names no action
        return added

    several: dict[str, Any] = {"action": "append", "metavar": "PATH"}
    train = command("train", "Train, evaluate and save a model.")
    train.epilog = "`detection settings RECIPE` lists every setting with its value and meaning."
    train.usage = "%(prog)s --config RECIPE [--data PATH] [--model_dir RUN] [option ...]"
    train.add_argument("--config", metavar="RECIPE", help=_RECIPE)
    train.add_argument("--data", **several, help=f"{_DATA}; without it, a demo set")
    train.add_argument("--val_data", metavar="PATH", help="a separate validation data set")
    train.add_argument("--model_dir", metavar="RUN", help="the run's folder; an old run resumes")
    train.add_argument("--minutes", type=float, metavar="M", help="train for about this long")
    train.add_argument("--epochs", type=float, metavar="N", help="or for so many epochs")
    train.add_argument("--batch_size", type=int, metavar="N", help="the images in a step")
    meaning = "the side of the model's input, or its height and width"
    train.add_argument("--size", nargs="+", type=int, metavar="SIDE", help=meaning)
    meaning = "cross-validate: hold out this part of the train and val images, as in 2/5"
    train.add_argument("--fold", metavar="K/N", help=meaning)
    train.add_argument("--resume_from", metavar="CHECKPOINT", help="a name, step, pattern or best")
    train.add_argument("--teacher", metavar="MODEL", help="a larger model to learn from too")
    train.add_argument("--unlabelled", metavar="DIR", help="images for the teacher to label")
    meaning = "run the code that the teacher or the starting model brings"
    train.add_argument("--trust", action="store_true", help=meaning)
    _add_device_and_legacy_flags(train)

    inspect = command("inspect", "Say what a data set holds and what is wrong with it.")
    inspect.add_argument("path", nargs="+", metavar="PATH", help=_DATA)
    meaning = "the recipe whose input size the objects are checked against"
    inspect.add_argument("--config", default="auto", metavar="RECIPE", help=meaning)
    inspect.add_argument("--show", metavar="FILE.png", help="draw a sheet of labelled samples")
    inspect.add_argument("--to_coco", metavar="DIR", help="write each split as DIR/SPLIT.json")
    inspect.add_argument("--to_tfrecord", metavar="DIR", help="or as DIR/SPLIT-*.tfrecord")

    meaning = "or as Label Studio's tasks, with a model's labels as predictions to review"
    inspect.add_argument("--to_label_studio", metavar="DIR", help=meaning)

    label = command("label", "Have a model label images: boxes from words, masks from boxes.")
    label.add_argument("images", nargs="+", metavar="IMAGES_OR_DATA", help="images, or a data set")
    label.add_argument("--out", required=True, metavar="DIR", help="a stopped job there resumes")
    label.add_argument("--examples", **several, help="a few labelled images to learn from")
    label.add_argument("--masks", action="store_true", help="outline the object in each box")
    label.add_argument("--rotated", action="store_true", help="add each outline's least rectangle")
    meaning = "a detector or a SAM, such as hf://OWNER/NAME or a run; one of each may be given"
    label.add_argument("--model", action="append", default=[], metavar="MODEL", help=meaning)
    label.add_argument("--tile", type=int, metavar="SIDE", help="detect on tiles of this size")
    label.add_argument("--trust", action="store_true", help="run the code that the model brings")

    evaluate = command("eval", "Print a model's metrics on labelled data.")
    predict = command("predict", "Detect the objects in images and videos.")
    export = command("export", "Write a model as a file that runs without this project.")
    compare = command("compare", "Score models and exports on the same images, against the first.")
    suggest = command("suggest", "Pick the images to label next, and give them labels to correct.")
    for subparser in (evaluate, predict, export, compare, suggest):
        meaning = (
            _MODEL
            if subparser is export
            else f"{_MODEL}; or an export, or a Detector as FILE.py:CLASS"
        )
        subparser.add_argument(
            "model", nargs="+" if subparser is compare else None, metavar="MODEL", help=meaning
        )
        subparser.add_argument(
            "--trust", action="store_true", help="run the code that the model brings"
        )
    for subparser in (evaluate, compare):
        subparser.add_argument("--data", **several, required=subparser is compare, help=_DATA)
        subparser.add_argument("--split", metavar="NAME", help="train, val or test; by default val")
    compare.add_argument("--out", metavar="PAGE.html", help="also show where they disagree most")
    suggest.add_argument("images", nargs="+", metavar="IMAGE_OR_FOLDER")
    suggest.add_argument("--count", type=int, required=True, metavar="N", help="how many to pick")
    suggest.add_argument("--out", required=True, metavar="DIR", help="for images/ and labels.json")
    evaluate.add_argument("--out", metavar="RESULTS.json", help="also write the detections")
    meaning = "images, videos, folders, or a camera's index such as 0"
    predict.add_argument("images", nargs="+", metavar="IMAGE_OR_FOLDER", help=meaning)
    predict.add_argument("--out", metavar="DIR", help="for predictions.json and the pictures")
    predict.add_argument("--to_coco", metavar="FILE", help="write them as labels to correct")
    meaning = "the lowest confidence to keep, of all classes or of one; by default the model's own"
    for subparser in (predict, label):
        subparser.add_argument("--min_score", action=_MinScore, metavar="[CLASS=]S", help=meaning)
    meaning = "take each class's threshold from the validation data, for this precision"
    predict.add_argument("--min_precision", type=float, metavar="P", help=meaning)
    predict.add_argument("--data", **several, help="other labelled images for --min_precision")
    for subparser in (label, predict, evaluate, suggest):
        meaning = "what a zero-shot detector looks for, as in: cat 'bin=a rubbish bin'"
        meaning += "; of another, the classes to keep" * (subparser in (label, predict))
        subparser.add_argument(
            "--classes", nargs="+", action="extend", metavar="NAME[=WORDS]", help=meaning
        )
    for subparser in (evaluate, predict, export):
        meaning = "run the network at another size: its longer side, or its height and width"
        subparser.add_argument("--size", nargs="+", type=int, metavar="SIDE", help=meaning)
        meaning = "the overlap above which the weaker of two boxes is dropped"
        subparser.add_argument("--nms_iou", type=float, metavar="IOU", help=meaning)
        meaning = "drop the weaker of two such boxes even if their classes differ"
        subparser.add_argument("--agnostic_nms", action="store_true", help=meaning)
    meaning = "follow each object through a video, and count it once"
    predict.add_argument("--track", action="store_true", help=meaning)
    meaning = "track, and count only the objects that cross this line, in pixels"
    predict.add_argument(
        "--line", nargs=4, type=float, metavar=("X0", "Y0", "X1", "Y1"), help=meaning
    )
    meaning = "predict on tiles, by default as large as the training images or crops"
    optional_side: dict[str, Any] = {"nargs": "?", "type": int, "const": True, "default": None}
    predict.add_argument("--tile", metavar="SIDE", help=meaning, **optional_side)
    export.add_argument(
        "--format", required=True, choices=["saved_model", "litert", "mediapipe", "onnx"]
    )
    export.add_argument("--out", required=True, metavar="PATH")
    precisions = ["float32", "float16", "int8"]
    export.add_argument(
        "--precision", default="float32", choices=precisions, help="onnx has no float16"
    )
    meaning = "take images of only this size, so that every shape is static"
    export.add_argument("--input_size", nargs=2, type=int, metavar=("H", "W"), help=meaning)
    export.add_argument("--batch", type=int, default=1, metavar="N", help="take so many at once")
    meaning = "return every box with its class scores, for a runtime's own NMS"
    export.add_argument("--no_nms", action="store_true", help=meaning)
    meaning = "for a model of tiles: take one tile at a time, which your program cuts and merges"
    export.add_argument("--per_tile", action="store_true", help=meaning)
    meaning = "the images to calibrate and check the export on; by default the run's data"
    export.add_argument("--data", **several, help=meaning)

    report = command("report", "Rewrite a run's report.html, even while the run goes on.")
    report.add_argument("run", metavar="RUN")

    check = command("check", "Try a model class in about a minute, and say what is wrong with it.")
    check.add_argument("--config", required=True, metavar="RECIPE", help=_RECIPE)
    check.add_argument("--data", **several, help=f"{_DATA}; without it, a demo set")

    doctor = command("doctor", "Check that the devices compute what the CPU does, and time them.")
    doctor.add_argument("--config", metavar="RECIPE", help="by default retinanet.yaml, untrained")
    doctor.add_argument("--data", **several, help=f"{_DATA}; without it, a demo set")

    score = command("score", "Print the COCO metrics of a result file, or of predict's output.")
    score.add_argument("truth", metavar="TRUTH.json")
    score.add_argument("results", metavar="RESULTS.json")
    meaning = "also score a field of your own; may be repeated"
    score.add_argument(
        "--field", action="append", default=[], metavar="FILE.py:CLASS", help=meaning
    )

    settings = command("settings", "List a recipe's settings, with their values and meanings.")
    settings.add_argument("config", metavar="RECIPE", help=_RECIPE)

    flags = "--set", "--params_override"
    meaning = "override a setting, as in train.batch_size=8; may be repeated"
    for subparser in (train, settings, inspect, check, doctor):
        subparser.add_argument(
            *flags, action="append", default=[], dest="overrides", metavar="KEY=VALUE", help=meaning
        )
    for subparser in (train, evaluate, compare, inspect):
        subparser.add_argument(
            "--images", metavar="DIR", help="the images' folder, if it is elsewhere"
        )
        subparser.add_argument(
            "--format", help="which labels to read, where a folder holds several"
        )
    for subparser in (evaluate, predict, compare, score, inspect, doctor):
        subparser.add_argument("--json", action="store_true", help="print one JSON object")
    meaning = "replace files other than this command's own unchanged output"
    for subparser in (inspect, label, evaluate, predict, export, compare, suggest, report):
        subparser.add_argument("--overwrite", action="store_true", help=meaning)
    return parser


def _add_device_and_legacy_flags(train: argparse.ArgumentParser) -> None:
    group = train.add_argument_group("devices, and the flags of official.legacy.detection")
    for flag, key in _SETTING_FLAGS.items():
        optional: dict[str, Any] = {"nargs": "?", "const": "true"} if flag == "enable_xla" else {}
        group.add_argument(f"--{flag}", metavar="VALUE", help=f"sets {key}", **optional)
    group.add_argument("--noenable_xla", nargs=0, const="false", dest="enable_xla", help="no XLA")
    modes = ["train", "eval", "eval_once"]
    group.add_argument("--mode", choices=modes, default="train", help="eval follows a run")
    group.add_argument("--model", help="retinanet or mask_rcnn: its legacy default is the recipe")
    group.add_argument("--config_file", metavar="FILE", help="settings on top of the recipe")
    group.add_argument("--checkpoint_path", metavar="PATH", help="what eval_once scores")


def warn_of_repeated_settings(overrides: list[str]) -> None:
    """Scripts count on a later `--set` replacing an earlier one, so it is only warned of."""
    values: dict[str, Any] = {}
    log.addFilter(quiet := lambda _: False)  # the command reads them again, and says the rest then
    try:
        trees = [recipes.read({}, [text]) for text in overrides if not os.path.isfile(text)]
    finally:
        log.removeFilter(quiet)
    for key, value in (pair for tree in trees for pair in _flattened(tree)):
        if values.get(key, value) != value:
            log.warning("--set gives %s twice: %r replaces %r.", key, value, values[key])
        values[key] = value


def _flattened(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A map that an override replaces whole, such as `input.classes`, counts as one value."""
    for key, value in tree.items():
        if isinstance(value, dict) and recipes.merge({key: value}, {key: {}})[key]:
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def recipe_and_overrides(args: argparse.Namespace) -> tuple[str, list[str]]:
    """The recipe and the overrides that the flags of `train` give, legacy flags included."""
    overrides, recipe = list(args.overrides), args.config
    if args.config_file:
        if not os.path.isfile(args.config_file):
            raise InputError(f"--config_file {args.config_file}: no such file.")
        overrides.insert(0, args.config_file)
    if recipe and args.model:
        raise InputError("--config and --model each name a recipe. Give one of them.")
    if not recipe:
        has_legacy_flag = args.model or args.config_file or args.training_file_pattern
        if not has_legacy_flag and args.mode == "train" and (args.data or not overrides):
            shipped = ", ".join(recipes.shipped_recipes())
            raise InputError(f"Give --config: auto, a YAML file, or one of {shipped}.")
        kind = args.model or (args.config_file and recipes.read(args.config_file).get("type"))
        if (recipe := f"{kind or 'retinanet'}_r50_coco.yaml") not in recipes.shipped_recipes():
            supported = "retinanet and mask_rcnn"
            raise InputError(f"The legacy model {kind} is not supported; {supported} are.")
    if args.checkpoint_path and args.mode != "eval_once":
        advice = "Train from train.checkpoint.path."
        raise InputError(f"--checkpoint_path is for --mode eval_once. {advice}")
    ours = {"data": args.data or [], "val_data": [args.val_data] if args.val_data else []}
    for flag, legacy in (("data", "training_file_pattern"), ("val_data", "eval_file_pattern")):
        if (theirs := getattr(args, legacy)) and set(ours[flag]) - {theirs}:
            raise InputError(f"--{flag} and --{legacy} name the same setting. Give one of them.")
    for flag, key in (_SETTING_FLAGS | {"format": "data.format"}).items():
        if (value := getattr(args, flag)) is not None:
            overrides.append(json.dumps(recipes.nested(key, value)))
    return recipe, overrides

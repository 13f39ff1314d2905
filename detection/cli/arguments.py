"""The command line's flags. It imports little, so that `--help` is quick."""

import argparse
import json
import os
from collections.abc import Iterator
from typing import Any

from configs import recipes
from configs.errors import InputError
from configs.messages import log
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
_DATA = "a data set's folder or annotation file"
_MODEL = "a run's folder, its model/ folder, or a DETR or D-FINE as hf://OWNER/NAME"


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


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("detection", description="Trains and uses object detectors.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, meaning: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=meaning, description=meaning, allow_abbrev=False)
        added.register("action", None, _Once)  # for every flag that names no action
        return added

    train = command("train", "Train, evaluate and save a model.")
    train.epilog = "`detection settings RECIPE` lists every setting with its value and meaning."
    train.add_argument("--config", metavar="RECIPE", help=_RECIPE)
    train.add_argument("--data", metavar="PATH", help=f"{_DATA}; without it, a demo set")
    train.add_argument("--val_data", metavar="PATH", help="a separate validation data set")
    train.add_argument("--model_dir", metavar="RUN", help="the run's folder; an old run resumes")
    train.add_argument("--minutes", type=float, metavar="M", help="train for about this long")
    train.add_argument("--resume_from", metavar="CHECKPOINT", help="a name, step, pattern or best")
    _add_device_and_legacy_flags(train)

    inspect = command("inspect", "Say what a data set holds and what is wrong with it.")
    inspect.add_argument("path", metavar="PATH", help=_DATA)
    meaning = "the recipe whose input size the objects are checked against"
    inspect.add_argument("--config", default="auto", metavar="RECIPE", help=meaning)
    inspect.add_argument("--show", metavar="FILE.png", help="draw a sheet of labelled samples")
    inspect.add_argument("--to_coco", metavar="DIR", help="write each split as DIR/SPLIT.json")
    inspect.add_argument("--to_tfrecord", metavar="DIR", help="or as DIR/SPLIT-*.tfrecord")

    evaluate = command("eval", "Print a model's metrics on labelled data.")
    predict = command("predict", "Detect the objects in images and videos.")
    export = command("export", "Write a model as a file that runs without this project.")
    for each in (evaluate, predict, export):
        meaning = _MODEL if each is export else f"{_MODEL}; or an exported model"
        each.add_argument("model", metavar="MODEL", help=meaning)
        each.add_argument("--trust", action="store_true", help="run the model's own class's code")
    evaluate.add_argument("--data", metavar="PATH", help=_DATA)
    evaluate.add_argument("--split", metavar="NAME", help="train, val or test; by default val")
    evaluate.add_argument("--out", metavar="RESULTS.json", help="also write the detections")
    predict.add_argument("images", nargs="+", metavar="IMAGE_OR_FOLDER")
    predict.add_argument("--out", metavar="DIR", help="for predictions.json and the pictures")
    predict.add_argument("--to_coco", metavar="FILE", help="write them as labels to correct")
    meaning = "the lowest confidence to keep; by default the model's own threshold"
    predict.add_argument("--min_score", type=float, metavar="S", help=meaning)
    meaning = "predict on tiles, by default as large as the training images or crops"
    optional_side: dict[str, Any] = {"nargs": "?", "type": int, "const": True, "default": None}
    predict.add_argument("--tile", metavar="SIDE", help=meaning, **optional_side)
    export.add_argument("--format", required=True, choices=["saved_model", "litert", "onnx"])
    export.add_argument("--out", required=True, metavar="PATH")
    precisions = ["float32", "float16", "int8"]
    export.add_argument("--precision", default="float32", choices=precisions, help="for litert")
    meaning = "the images to calibrate and check the export on; by default the run's data"
    export.add_argument("--data", metavar="PATH", help=meaning)

    report = command("report", "Rewrite a run's report.html, even while the run goes on.")
    report.add_argument("run", metavar="RUN")

    check = command("check", "Try a model class in about a minute, and say what is wrong with it.")
    check.add_argument("--config", required=True, metavar="RECIPE", help=_RECIPE)
    check.add_argument("--data", metavar="PATH", help=f"{_DATA}; without it, a demo set")

    score = command(
        "score", "Print the COCO metrics of a COCO result file, or of predict's output."
    )
    score.add_argument("truth", metavar="TRUTH.json")
    score.add_argument("results", metavar="RESULTS.json")

    settings = command("settings", "List a recipe's settings, with their values and meanings.")
    settings.add_argument("config", metavar="RECIPE", help=_RECIPE)

    flags = "--set", "--params_override"
    meaning = "override a setting, as in train.batch_size=8; may be repeated"
    for each in (train, settings, inspect, check):
        each.add_argument(
            *flags, action="append", default=[], dest="overrides", metavar="KEY=VALUE", help=meaning
        )
    for each in (train, evaluate, inspect):
        each.add_argument("--images", metavar="DIR", help="the images' folder, if it is elsewhere")
        each.add_argument("--format", help="which labels to read, where a folder holds several")
    for each in (evaluate, score, inspect):
        each.add_argument("--json", action="store_true", help="print one JSON object")
    meaning = "replace files other than this command's own unchanged output"
    for each in (inspect, evaluate, predict, export, report):
        each.add_argument("--overwrite", action="store_true", help=meaning)
    return parser


def _add_device_and_legacy_flags(train: argparse.ArgumentParser) -> None:
    group = train.add_argument_group("devices, and the flags of official.legacy.detection")
    for flag, key in _SETTING_FLAGS.items():
        optional: dict[str, Any] = {"nargs": "?", "const": "true"} if flag == "enable_xla" else {}
        group.add_argument(f"--{flag}", metavar="VALUE", help=f"sets {key}", **optional)
    group.add_argument("--noenable_xla", nargs=0, const="false", dest="enable_xla")
    group.add_argument("--mode", choices=["train", "eval", "eval_once"], default="train")
    group.add_argument("--model", help="retinanet or mask_rcnn: its legacy default is the recipe")
    group.add_argument("--config_file", metavar="FILE", help="settings on top of the recipe")
    group.add_argument("--checkpoint_path", metavar="PATH", help="what eval_once scores")


def warn_of_repeated_settings(overrides: list[str]) -> None:
    """Scripts count on a later `--set` replacing an earlier one, so it is only warned of."""
    values: dict[str, Any] = {}
    log.addFilter(quiet := lambda _: False)  # the command reads them again, and says the rest then
    try:
        trees = [recipes.read({}, [each]) for each in overrides if not os.path.isfile(each)]
    finally:
        log.removeFilter(quiet)
    for key, value in (each for tree in trees for each in _flattened(tree)):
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
    for flag, legacy in (("data", "training_file_pattern"), ("val_data", "eval_file_pattern")):
        if len({getattr(args, flag), getattr(args, legacy)} - {None}) > 1:
            raise InputError(f"--{flag} and --{legacy} name the same setting. Give one of them.")
    for flag, key in (_SETTING_FLAGS | {"format": "data.format"}).items():
        if (value := getattr(args, flag)) is not None:
            overrides.append(json.dumps(recipes.nested(key, value)))
    return recipe, overrides

"""The command line's flags and exit statuses. It imports little, so that `--help` is quick."""

import argparse
import signal
import sys
from collections.abc import Sequence

from configs.errors import InputError
from detection import __version__
from detection.errors import Interrupted, TrainingError


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)

    from detection import commands, terminal

    terminal.show_messages()
    try:
        getattr(commands, f"run_{args.command}")(args)
    except (InputError, TrainingError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except Interrupted as stop:
        print(stop, file=sys.stderr)
        return 128 + stop.signal_number
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("detection", description="Trains and uses object detectors.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, meaning: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=meaning, description=meaning, allow_abbrev=False)

    train = command("train", "Train, evaluate and save a model.")
    train.epilog = "`detection settings RECIPE` lists every setting with its value and meaning."
    train.add_argument("--config", required=True, metavar="RECIPE", help=_RECIPE)
    train.add_argument("--data", metavar="PATH", help=f"{_DATA}; without it, a demo set")
    train.add_argument("--val_data", metavar="PATH", help="validation data that lies apart")
    train.add_argument("--model_dir", metavar="RUN", help="the run's folder; one in use resumes")
    train.add_argument("--minutes", type=float, metavar="M", help="train for about this long")
    train.add_argument(
        "--resume_from", metavar="CHECKPOINT", help="a name, step, pattern or `best`"
    )

    evaluate = command("eval", "Print a model's COCO metrics on labelled data.")
    predict = command("predict", "Detect the objects in images.")
    for each in (evaluate, predict):
        each.add_argument("model", metavar="MODEL", help="a run's folder, or its model/ folder")
        each.add_argument("--trust", action="store_true", help="run the model's own class's code")
    evaluate.add_argument("--data", required=True, metavar="PATH", help=_DATA)
    evaluate.add_argument("--split", metavar="NAME", help="train, val or test; by default val")
    evaluate.add_argument("--out", metavar="RESULTS.json", help="also write the detections")
    predict.add_argument("images", nargs="+", metavar="IMAGE_OR_FOLDER")
    predict.add_argument("--out", required=True, metavar="DIR", help="for the JSON and pictures")
    predict.add_argument("--min_score", type=float, metavar="S", help="the lowest score to keep")

    score = command("score", "Print the COCO metrics of any COCO result file.")
    score.add_argument("truth", metavar="TRUTH.json")
    score.add_argument("results", metavar="RESULTS.json")

    settings = command("settings", "List a recipe's settings, with their values and meanings.")
    settings.add_argument("config", metavar="RECIPE", help=_RECIPE)

    for each in (train, settings):
        each.add_argument(
            "--set",
            "--params_override",
            action="append",
            default=[],
            dest="overrides",
            metavar="KEY=VALUE",
            help="override a setting, as in train.batch_size=8; repeats",
        )
    for each in (train, evaluate):
        each.add_argument("--images", metavar="DIR", help="images that lie apart from their labels")
    for each in (evaluate, score):
        each.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


_RECIPE = "a YAML file, or a shipped recipe such as retinanet.yaml"
_DATA = "a data set's folder or annotation file"

"""What each command does. Each checks its input before it imports what is slow to load."""

import itertools
import json
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic_core import to_json

from configs import validation
from configs.errors import InputError
from configs.schema import Data, Params
from detection import settings, terminal
from detection.cli import arguments, summary
from detection.storage import files, unrecorded
from detection.storage.writer import Writer, local_path

if TYPE_CHECKING:
    from detection.predicting.detector import Detector


def run_train(args: Namespace) -> None:
    params = settings.load_params(*arguments.recipe_and_overrides(args))

    from detection.training.train import train

    if args.mode != "train":
        if params.asked is not None:
            advice = "Give the run's params.yaml as --config."
            raise InputError(
                f"`auto` picks a recipe for training, not --mode {args.mode}. {advice}"
            )
        places = args.data, args.val_data, args.images, args.model_dir
        _evaluate_checkpoints(settings.with_arguments(params, *places, None), args)
        return
    run = train(
        params,
        args.data,
        args.model_dir,
        val_data=args.val_data,
        images=args.images,
        minutes=args.minutes,
        resume_from=args.resume_from,
    )
    terminal.say(f"\n{terminal.metrics_table(run.metrics)}\n\n{summary.closing_summary(run)}")


def _evaluate_checkpoints(params: Params, args: Namespace) -> None:
    from detection.evaluating import legacy_evaluation

    results = legacy_evaluation.follow(params)
    if args.mode == "eval_once":
        results = iter([legacy_evaluation.evaluate_once(params, args.checkpoint_path)])
    for metrics in results:
        heading = f"Step {metrics['step']}\n" if "step" in metrics else ""
        terminal.say(f"{heading}{terminal.metrics_table(metrics)}\n")


def run_inspect(args: Namespace) -> None:
    from detection.data import conversions, inspection

    params = settings.load_params(args.config, args.overrides)
    data = inspection.open_data(
        args.path, params.replace({"data.images": args.images, "data.format": args.format})
    )
    data, pixels = inspection.with_pixels(data, params)
    conversions.write(data, args.show, args.to_coco, args.to_tfrecord, args.overwrite)
    found = data, pixels
    terminal.say(json.dumps(inspection.summary(*found)) if args.json else inspection.text(*found))


def run_eval(args: Namespace) -> None:
    from detection.data import held_out, splits
    from detection.exporting.exported import Exported
    from detection.exporting.formats import format_of
    from modeling.weights import published

    out = local_path(args.out, "--out") if args.out else None

    def claimed(inputs: Iterable[Path]) -> Writer:
        writer = Writer("eval", args.overwrite, itertools.chain([args.model], inputs))
        if out:
            writer.claim(out, "--out", recognise=unrecorded.is_results)
        return writer

    exported = stored = None
    if format_ := format_of(args.model):
        exported = Exported(Path(args.model), format_, args.trust)
        mark, as_objects = exported.trained_on, exported.crowds_as_objects
    else:
        mark = held_out.mark_of(stored := published.require(args.model))
        as_objects = stored.settings().get("input", {}).get("crowds_as_objects", False)
    if stored and not stored.manifest.task:
        from detection.data.sources import evaluate_on_own_examples

        writer = claimed([Path(args.data)] if args.data else [])
        evaluation = evaluate_on_own_examples(args.model, args.trust, args.data, args.split)
    elif not args.data:
        raise InputError("Give the labelled images to evaluate on, with --data.")
    else:
        where = Data(images=args.images, format=args.format)
        data = splits.open_data(args.data, where, crowds_as_objects=as_objects)
        writer = claimed(itertools.chain([Path(args.data)], splits.files_of(data)))
        split = splits.to_score(data, args.data, args.split, mark)
        evaluation = (exported or _detector(args)).evaluate(split)
    if out:
        with writer.writing(out) as partial:
            partial.write_text(files.to_json(evaluation.predictions), "utf-8")
    _print_metrics(evaluation.metrics, args.json)


def run_score(args: Namespace) -> None:
    from detection.evaluating.scoring import score

    _print_metrics(score(args.truth, args.results), args.json)


def run_predict(args: Namespace) -> None:
    from detection.exporting.formats import format_of
    from detection.predicting import detector, outputs
    from modeling.weights import published

    out = local_path(args.out, "--out") if args.out else None
    to_coco = local_path(args.to_coco, "--to_coco") if args.to_coco else None
    if not out and not to_coco:
        raise InputError("Give --out, a folder for the detections and their pictures.")
    detector.check_options(args.min_score, args.tile)
    if not format_of(args.model):
        published.require(args.model)
    names = outputs.name_inputs([Path(each) for each in args.images], out)
    writer = Writer("predict", args.overwrite, [args.model, *names])
    outputs.claim(writer, names, out, to_coco)
    outputs.write(_detector(args), names, out, to_coco, args.min_score, args.tile, writer)


def _detector(args: Namespace) -> "Detector":
    from detection.exporting.exported import Exported
    from detection.exporting.formats import format_of

    if format_ := format_of(args.model):
        return Exported(Path(args.model), format_, args.trust)

    from detection.predicting.predictor import load

    return load(args.model, args.trust)


def run_export(args: Namespace) -> None:
    from detection.exporting.export import export

    options = {"precision": args.precision, "data": args.data, "trust": args.trust}
    export(args.model, args.format, args.out, overwrite=args.overwrite, **options)


def run_report(args: Namespace) -> None:
    from detection.reporting.report import report

    terminal.say(report(args.run, overwrite=args.overwrite))


def run_check(args: Namespace) -> int:
    params = settings.load_params(args.config, args.overrides)

    from detection.training.model_check import findings

    faults = 0
    for finding in findings(params, args.data):
        terminal.say(finding)
        faults += finding.fault is not None
    return int(faults > 0)


def run_settings(args: Namespace) -> None:
    params = settings.load_params(args.config, args.overrides)
    values = params.flattened()
    for key, field in validation.declared(type(params)):
        if field.description:
            shown = f" = {to_json(values[key]).decode()}" if key in values else ""
            terminal.say(f"{key}{shown}\n    {field.description}")


def _print_metrics(metrics: dict[str, Any], as_json: bool) -> None:
    text = files.to_json(metrics, ascii_only=True) if as_json else terminal.metrics_table(metrics)
    terminal.say(text)

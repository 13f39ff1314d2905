"""What each command does. Each checks its input before it imports what is slow to load."""

import json
import os
import shlex
from argparse import Namespace
from typing import TYPE_CHECKING, Any

from pydantic_core import to_json

from configs import recipes, schema
from configs.errors import InputError
from configs.schema import Params
from detection import settings, terminal
from detection.cli import arguments
from detection.storage import files

if TYPE_CHECKING:
    from detection.training.train import Run

_NOISE = 0.01  # a change by less than this share of a metric's value is no trend


def run_train(args: Namespace) -> None:
    params = settings.load_params(*arguments.recipe_and_overrides(args))

    from detection.data.splits import AGREEMENT
    from detection.training.train import train

    if args.mode != "train":
        if params.asked is not None:
            advice = "Give the run's params.yaml as --config."
            raise InputError(
                f"`auto` picks a recipe for training, not --mode {args.mode}. {advice}"
            )
        places = args.data, args.val_data, args.images, args.model_dir
        _evaluate_checkpoints(settings.with_arguments(params, *places), args)
        return
    run = train(
        params,
        args.data,
        args.model_dir,
        val_data=args.val_data,
        images=args.images,
        **_flags(args, "minutes epochs batch_size size fold resume_from teacher unlabelled trust"),
    )
    heading = f"{AGREEMENT}\n" if run.is_agreement else ""
    terminal.say(f"\n{heading}{terminal.metrics_table(run.metrics)}\n\n{closing_summary(run)}")


def _evaluate_checkpoints(params: Params, args: Namespace) -> None:
    from detection.training import legacy_evaluation

    results = legacy_evaluation.follow(params)
    if args.mode == "eval_once":
        results = iter([legacy_evaluation.evaluate_once(params, args.checkpoint_path)])
    for metrics in results:
        heading = f"Step {metrics['step']}\n" if "step" in metrics else ""
        terminal.say(f"{heading}{terminal.metrics_table(metrics)}\n")


def run_inspect(args: Namespace) -> None:
    from detection.reporting import inspection

    params = settings.load_params(args.config, args.overrides)
    given = {"data.images": args.images, "data.format": args.format}
    params = params.replace({key: value for key, value in given.items() if value})
    found = inspection.inspect(
        args.path, params, **_flags(args, "show to_coco to_tfrecord to_label_studio overwrite")
    )
    terminal.say(json.dumps(found) if args.json else inspection.text(found))


def run_eval(args: Namespace) -> None:
    from detection.evaluation.evaluate import evaluate

    options = _flags(
        args, "split out images format size nms_iou agnostic_nms classes trust overwrite"
    )
    _print_metrics(evaluate(args.model, args.data, **options), args.json)


def run_compare(args: Namespace) -> None:
    from detection.reporting import compare

    options = _flags(args, "split out images format trust overwrite")
    found = compare.compare(args.model, args.data, **options)
    terminal.say(files.to_json(found, ascii_only=True) if args.json else compare.text(found))


def run_score(args: Namespace) -> None:
    from detection.evaluation.scoring import score

    _print_metrics(score(args.truth, args.results, fields=args.field), args.json)


def run_predict(args: Namespace) -> None:
    from detection.inference.predict import predict

    given = [
        int(word) if word.isdecimal() and not os.path.exists(word) else word for word in args.images
    ]
    options = _flags(args, "to_coco min_score classes min_precision data tile size nms_iou")
    options |= _flags(args, "agnostic_nms track line trust overwrite")
    found = predict(args.model, given, args.out, **options)
    width = max(map(len, found["counts"]), default=0)
    rows = (f"{name.ljust(width)}  {count}" for name, count in found["counts"].items())
    terminal.say(json.dumps(found) if args.json else "\n".join(rows) or "No objects.")


def run_label(args: Namespace) -> None:
    from detection.labelling.label import label

    options = _flags(args, "classes examples masks rotated model min_score tile trust overwrite")
    label(args.images, args.out, **options)


def run_suggest(args: Namespace) -> None:
    from detection.labelling.suggest import suggest

    suggest(
        args.model, args.images, args.count, args.out, **_flags(args, "classes trust overwrite")
    )


def run_export(args: Namespace) -> None:
    from detection.exporting.export import export

    options = _flags(args, "precision data trust overwrite input_size batch no_nms size nms_iou")
    options |= _flags(args, "per_tile agnostic_nms")
    export(args.model, args.format, args.out, **options)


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


def run_doctor(args: Namespace) -> int:
    from detection.training import doctor

    recipe, overrides = (args.config, ()) if args.config else doctor.DEFAULT
    found = doctor.doctor(settings.load_params(recipe, [*overrides, *args.overrides]), args.data)
    terminal.say(files.to_json(found, ascii_only=True) if args.json else doctor.text(found))
    return int(not found["sound"])


def run_settings(args: Namespace) -> None:
    params = settings.load_params(args.config, args.overrides)
    values = params.flattened()
    for key, field in schema.declared(type(params)):
        if field.description:
            shown = f" = {to_json(values[key]).decode()}" if key in values else ""
            terminal.say(f"{key}{shown}\n    {field.description}")


def _print_metrics(metrics: dict[str, Any], as_json: bool) -> None:
    text = files.to_json(metrics, ascii_only=True) if as_json else terminal.metrics_table(metrics)
    terminal.say(text)


def _flags(args: Namespace, names: str) -> dict[str, Any]:
    """The flags that a function takes as arguments of the same names."""
    return {name: getattr(args, name) for name in names.split()}


def closing_summary(run: "Run") -> str:
    folder = str(run.model_dir)
    metric = next((best.metric for best in run.params.eval.keep_best), "")
    judged = "/" in metric or run.metrics.get(metric) is not None
    lines = [
        f"Stopped at step {run.last_step}: {run.stop_reason}.",
        f"{folder}/model is that of step {run.metrics['step']}, "
        f"{f'the best by {metric}' if judged else 'the last'}.",
        *(_on_training_longer(run) if judged else []),
        f"Look at {folder}/report.html. Next:",
        _command(*_next_command(run)),
    ]
    return "\n".join(lines)


def _on_training_longer(run: "Run") -> list[str]:
    """Compares the last evaluation with the best of those in the first four fifths of the run."""
    best, folder = run.params.eval.keep_best[0], str(run.model_dir)
    split, _, metric = best.metric.rpartition("/")
    sign, name = (1 if best.mode == "max" else -1), best.metric if split else f"Validation {metric}"
    records = (record for record in run.history if record["split"] == (split or "val"))
    scores = {
        record["step"]: record[metric] for record in records if record.get(metric) is not None
    }
    earlier = [step for step in scores if 0 < step <= 0.8 * run.last_step]
    steps = 2 * max(run.last_step, int(run.params.train.total_steps))
    longer = _command(
        *("train", "--config", f"{folder}/params.yaml", "--model_dir", folder),
        *("--set", f"train.total_steps={steps}"),
    )
    if not earlier:
        return [f"{name} was measured too rarely to show a trend. To train longer:", longer]
    before, last = max(earlier, key=lambda step: sign * scores[step]), max(scores)
    figures = f"{scores[before]:.3f} at step {before}, {scores[last]:.3f} at step {last}"
    gain, noise = sign * (scores[last] - scores[before]), _NOISE * abs(scores[before])
    if gain > noise:
        trend = "rising" if sign > 0 else "falling"
        return [f"{name} was still {trend}: {figures}. To train longer:", longer]
    level = f"{name} had levelled off: {figures}. More labelled images may help."
    if gain < -noise or run.last_step < int(run.params.train.total_steps):
        return [level]
    # A schedule's last, low rates flatten the curve, even of a run that was far too short.
    return [f"{level} So may a longer run:", longer]


def _next_command(run: "Run") -> list[str]:
    folder, data = str(run.model_dir), run.params.data.paths
    command = ["eval", folder, *(word for path in data for word in ("--data", path))]
    if terminal.ap_prefixes(run.metrics):
        images = "IMAGE_OR_FOLDER" if data else f"{folder}/demo_data/val"
        command = ["predict", folder, images, "--out", "detected"]
    elif not data and settings.task_of(run.params):
        command += ["--data", f"{folder}/demo_data"]
    return command + (["--trust"] if recipes.class_settings(run.params.as_dict()) else [])


def _command(*words: str) -> str:
    return f"  {shlex.join(['detection', *words])}"

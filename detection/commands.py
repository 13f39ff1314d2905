"""What each command does. Each checks its input before it imports what is slow to load."""

import json
import logging
import os
import shlex
from argparse import Namespace
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic_core import to_json

from configs import validation
from configs.errors import InputError, blaming
from configs.schema import Data, Params
from detection import arguments, files, settings, terminal

if TYPE_CHECKING:
    from detection.training import Run

log = logging.getLogger("detection")


def run_train(args: Namespace) -> None:
    params = settings.load_params(*arguments.recipe_and_overrides(args))

    from detection import training

    if args.mode != "train":
        places = args.data, args.val_data, args.images, args.model_dir
        _evaluate_checkpoints(training.with_arguments(params, *places, None), args)
        return
    run = training.train(
        params,
        args.data,
        args.model_dir,
        val_data=args.val_data,
        images=args.images,
        minutes=args.minutes,
        resume_from=args.resume_from,
    )
    terminal.say(f"\n{terminal.metrics_table(run.metrics)}\n\n{_closing_summary(run)}")


def _closing_summary(run: "Run") -> str:
    folder, data = str(run.model_dir), run.params.data.path
    metric = next((each.metric for each in run.params.eval.keep_best), "")
    judged = "/" in metric or run.metrics.get(metric) is not None
    command = ["eval", folder, "--data", data or f"{folder}/demo_data"]
    if "per_class" in run.metrics:  # it is a detector
        images = "IMAGE_OR_FOLDER" if data else f"{folder}/demo_data/val"
        command = ["predict", folder, images, "--out", "detected"]
    command += [] if run.params.type in settings.BUILT_IN else ["--trust"]
    return (
        f"Stopped at step {run.last_step}: {run.stop_reason}.\n"
        f"{folder}/model is that of step {run.metrics['step']}, "
        f"{f'the best by {metric}' if judged else 'the last'}. Next:\n"
        f"  {shlex.join(['detection', *command])}"
    )


def _evaluate_checkpoints(params: Params, args: Namespace) -> None:
    from detection import following

    results = following.follow(params)
    if args.mode == "eval_once":
        results = iter([following.evaluate_once(params, args.checkpoint_path)])
    for metrics in results:
        heading = f"Step {metrics['step']}\n" if "step" in metrics else ""
        terminal.say(f"{heading}{terminal.metrics_table(metrics)}\n")


def run_inspect(args: Namespace) -> None:
    from detection import inspection

    params = settings.load_params(args.config, args.overrides)
    data = inspection.open_data(
        args.path, params.replace({"data.images": args.images, "data.format": args.format})
    )
    if args.show:
        inspection.show(data, Path(args.show))
    if args.to_coco:
        inspection.to_coco(data, Path(args.to_coco))
    if args.to_tfrecord:
        inspection.to_tfrecord(data, args.to_tfrecord)
    terminal.say(json.dumps(inspection.summary(data)) if args.json else inspection.text(data))


def run_eval(args: Namespace) -> None:
    from dataloader.folder import split_named
    from detection import splits
    from modeling import model_folder

    trained = model_folder.require(args.model).settings()
    data = splits.open_data(args.data, Data(images=args.images, format=args.format))
    split = splits.for_evaluation(
        data, args.data, args.split and (split_named(args.split) or args.split)
    )
    name = next(each for each in data.splits if data.splits[each] is split)
    # Unless asked to, do not score a model on the images that it was trained on.
    its_data = {"path": os.path.abspath(args.data), "val_path": None}.items() <= trained[
        "data"
    ].items()
    if (
        its_data
        and not args.split
        and name != "test"
        and (tenth := splits.held_out(data, args.data, trained["seed"]))
    ):
        split, name = tenth, f"those of {name} that its run held out"
    log.info("Evaluating on %d images (%s).", len(split.records), name)

    from detection.predictor import load

    evaluation = load(args.model, args.trust).evaluate(split)
    if args.out:
        _write(Path(args.out), evaluation.predictions)
    _print_metrics(evaluation.metrics, args.json)


def run_score(args: Namespace) -> None:
    from detection.scoring import score

    _print_metrics(score(args.truth, args.results), args.json)


def run_predict(args: Namespace) -> None:
    from dataloader.images import read_image
    from detection import drawing
    from modeling import model_folder
    from modeling.detections import DEFAULT_MIN_SCORE

    min_score = DEFAULT_MIN_SCORE if args.min_score is None else args.min_score
    if not 0 <= min_score <= 1:
        raise InputError(f"--min_score cannot be {min_score}: scores lie from 0 to 1.")
    model_folder.require(args.model)
    out = Path(args.out)
    images = _images_by_name([Path(each) for each in args.images], out)

    from detection.predictor import load

    predictor, results, done = load(args.model, args.trust), [], 0
    for name, path in images.items():
        try:
            pixels = read_image(path)
        except InputError as error:
            log.warning("Skipping %s", error)
            continue
        found = predictor.predict(pixels, min_score)
        for label, entry in zip(found.labels, found.to_coco(), strict=True):
            results.append({"file_name": name, "category": label} | entry)
        with blaming(out / name, "Give another --out."):
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            drawing.draw(pixels, found, predictor.class_names).save(out / name, quality=92)
        done += 1
    if not done:
        raise InputError("None of the images could be read.")
    _write(out / "predictions.json", results)
    log.info("%d objects in %d images; see %s", len(results), done, out)


def run_settings(args: Namespace) -> None:
    params = settings.load_params(args.config, args.overrides)
    values = params.flattened()
    for key, field in validation.declared(type(params)):
        if field.description:
            shown = f" = {to_json(values[key]).decode()}" if key in values else ""
            terminal.say(f"{key}{shown}\n    {field.description}")


def _images_by_name(given: list[Path], out: Path) -> dict[str, Path]:
    """Each image under the name that it gets in `out`: its path within the folder given."""
    from dataloader.folder import files_under
    from dataloader.images import SUFFIXES

    names: dict[Path, str] = {}
    for path in given:
        if not path.exists():
            raise InputError(f"{path}: no such file or folder.")
        inside = [each for each in files_under(path) if each.suffix.lower() in SUFFIXES]
        for image in [path] if path.is_file() else inside:
            # Pictures that an earlier call drew into a folder within the input are no input.
            is_ours = (
                out.resolve() in image.resolve().parents and path.resolve() in out.resolve().parents
            )
            if not is_ours:
                name = image.name if path.is_file() else image.relative_to(path).as_posix()
                names.setdefault(Path(os.path.abspath(image)), name)
    if not names:
        raise InputError(
            f"No images in {', '.join(map(str, given))}. They end in {', '.join(SUFFIXES)}."
        )
    if max(Counter(names.values()).values()) > 1:
        root = os.path.commonpath(list(names))
        names = {path: path.relative_to(root).as_posix() for path in names}
    inputs = {path.resolve() for path in names}
    for name in names.values():
        if (out / name).resolve() in inputs:
            raise InputError(f"--out {out} would write over the image {out / name}. Give another.")
    return {name: path for path, name in names.items()}


def _write(path: Path, content: Any) -> None:
    with blaming(path, "Give another --out."):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(files.to_json(content), "utf-8")


def _print_metrics(metrics: dict[str, Any], as_json: bool) -> None:
    terminal.say(
        files.to_json(metrics, ascii_only=True) if as_json else terminal.metrics_table(metrics)
    )

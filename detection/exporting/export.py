"""`detection.export`: writes a file, runs it, and keeps it only if it detects as the model does."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from configs.errors import InputError, blaming
from configs.messages import log
from configs.schema import Data
from configs.task import built_in_fields
from dataloader import datasets, demo, images
from dataloader.folder import files_under
from dataloader.records import DataSet, Record
from detection import fields, terminal
from detection.data import splits
from detection.errors import ExportError
from detection.exporting import comparison
from detection.exporting.exported import Exported
from detection.exporting.formats import FORMATS, Content, format_of
from modeling.weights import published

PathLike = str | os.PathLike[str]

_TO_CALIBRATE, _TO_COMPARE = 48, 6  # images


def export(
    model: PathLike,
    format: str,
    out: PathLike,
    *,
    precision: str = "float32",
    data: PathLike | None = None,
    trust: bool = False,
) -> Path:
    """The arguments are those of `detection export`. `data` is a data set or a folder of images."""
    terminal.show_messages()
    out = Path(os.path.abspath(os.path.expanduser(out)))
    _check(format, precision, out)
    stored = published.require(model)
    settings = stored.settings()
    FORMATS[format].require_packages()
    with blaming(out, "Give another --out."):
        out.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".export", dir=out.parent)
    with scratch as folder:
        samples = _samples(data, Data(**settings.get("data", {})), stored.path, precision)
        samples = samples or _images(demo.draw(Path(folder, "demo"), images={"val": _TO_COMPARE}))

        from detection.exporting.graph import Graph, exported_ids
        from detection.predicting.predictor import Predictor, open_model

        predictor = Predictor(*open_model(model, trust, "float32"))
        params, partial = predictor.params, Path(folder, "export")
        ids, task, threshold = exported_ids(predictor), predictor.task, predictor.min_score
        manifest = replace(stored.manifest, category_ids=ids, min_score=threshold, task=task)
        if ids != stored.manifest.category_ids:
            log.warning("Not all category ids are numbers, so `classes` counts from 1 instead.")
        classes = manifest.as_dict() | {
            "renames": params.input.renames,
            "input_size": params.input.size,
            **{name: name in task.fields for name in built_in_fields(fields.__name__)[1:]},
            "trained_on": splits.held_out_mark(settings),
        }
        log.info("Converting to %s in %s.", format, precision)
        text, calibration = json.dumps(classes, indent=2), _spread(samples, _TO_CALIBRATE)
        graph = Graph(predictor)
        graph.detect.get_concrete_function()  # a fault of the model's own is not the converter's
        try:
            FORMATS[format].write(Content(graph, text, precision, calibration), partial)
            tolerance = comparison.TOLERANCES[precision]
            compared = _of_other_sizes_too(_spread(samples, _TO_COMPARE))
            exported = Exported(partial, format)
            agreeing = comparison.agreement(predictor, exported, compared, tolerance)
        except Exception as error:  # converters and runtimes raise all kinds
            reason = " ".join(str(error).split())
            raise ExportError(f"The model does not work as {format}: {reason[:600]}") from error
        _judge(agreeing, tolerance, format)
        with blaming(out, "Give another --out."):
            if out.is_dir():
                shutil.move(out, Path(folder, "replaced"))
            partial.replace(out)
    log.info("Wrote %s. Its usual threshold is %g.", out, threshold)
    return out


def _check(format_: str, precision: str, out: Path) -> None:
    if format_ not in FORMATS:
        raise InputError(f"--format cannot be '{format_}': give one of {', '.join(FORMATS)}.")
    if precision not in FORMATS[format_].precisions:
        offered = ", ".join(FORMATS[format_].precisions)
        raise InputError(f"--precision cannot be {precision} for {format_}, which has {offered}.")
    if out.is_dir():
        ours = {"saved_model.pb", "fingerprint.pb", "variables", "assets", "assets.extra"}
        replaceable = format_ == "saved_model" and set(os.listdir(out)) <= ours
    else:
        replaceable = not out.exists() or not out.stat().st_size or format_of(out) == format_
    if not replaceable:
        raise InputError(f"{out} exists, and is not just an earlier export. Give another --out.")


def _samples(
    given: PathLike | None, trained_on: Data, model: Path, precision: str
) -> Sequence[Record | Path]:
    """Images from the data given, or else from the model's own training data if that is at hand."""
    if given:
        return _images(Path(given).expanduser(), must_exist=True)
    if trained_on.path and os.path.exists(trained_on.path):
        data = datasets.read(trained_on.path, trained_on.images, trained_on.format)
        return _training_records(data)
    if found := _images(model.parent / "demo_data" / "train"):
        return found
    if precision == "int8":
        raise InputError("int8 is calibrated on images like yours. Name some with --data.")
    log.warning("The export is checked on drawn shapes. For a better check, give --data.")
    return []


def _images(path: Path, must_exist: bool = False) -> Sequence[Record | Path]:
    """Those of a data set, or of a folder with no labels."""
    try:
        return _training_records(datasets.read(path))
    except InputError:
        everything = [path] if path.is_file() else files_under(path)
        found = [each for each in everything if each.suffix.lower() in images.SUFFIXES]
        if must_exist and not found:
            raise
        return found


def _training_records(data: DataSet) -> Sequence[Record]:
    return (data.splits.get("train") or next(iter(data.splits.values()))).records


def _spread(samples: Sequence[Record | Path], count: int) -> Iterator[np.ndarray]:
    for index in np.unique(np.linspace(0, len(samples) - 1, count).astype(int)):
        each = samples[index]
        try:
            yield images.pixels_of(each) if isinstance(each, Record) else images.read_image(each)
        except InputError as error:
            log.warning("Skipping %s", error)


def _of_other_sizes_too(samples: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    """Every other one is stretched, since a file may be right only at the size it was made on."""
    for index, image in enumerate(samples):
        yield cv2.resize(image, None, fx=1.75, fy=2) if index % 2 else image


def _judge(agreeing: list[bool], tolerance: comparison.Tolerance, format_: str) -> None:
    figures = f"{sum(agreeing)} of {len(agreeing)} detections on the sample images agree"
    if sum(agreeing) < tolerance.share * len(agreeing):
        raise ExportError(
            f"As {format_}, the model detects other things than `predict`: only {figures}. Nothing "
            "was written. Try another --precision or --format."
        )
    if agreeing:
        log.info("Run as %s, %s with `predict`.", format_, figures)
    else:
        log.warning("Nothing is detected on the sample images, so the check says little.")

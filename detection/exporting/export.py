"""`detection.export`: writes a file, runs it, and keeps it only if it detects as the model does."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import cv2
import numpy as np

from configs.errors import InputError
from configs.messages import log
from configs.schema import Data
from configs.task import built_in_fields
from dataloader import datasets, demo, images
from dataloader.reading.folder import files_under
from dataloader.records import DataSet, Record
from detection import fields, terminal
from detection.data import held_out
from detection.errors import ExportError
from detection.exporting import comparison
from detection.exporting.exported import Exported
from detection.exporting.formats import CLASSES, FORMATS, Content, format_of
from detection.predicting.detector import Detector
from detection.storage.writer import Writer, local_path
from modeling.weights import published

PathLike = str | os.PathLike[str]

_TO_CALIBRATE, _TO_COMPARE = 48, 6  # images
_SAVED_MODEL = {
    *("saved_model.pb", "fingerprint.pb", "assets", "assets.extra", f"assets.extra/{CLASSES}"),
    *("variables", "variables/variables.index", "variables/variables.data-00000-of-00001"),
}


def export(
    model: PathLike,
    format: str,
    out: PathLike,
    *,
    precision: str = "float32",
    data: PathLike | None = None,
    trust: bool = False,
    overwrite: bool = False,
) -> Path:
    """The arguments are those of `detection export`. `data` is a data set or a folder of images."""
    terminal.show_messages()
    out = Path(os.path.abspath(local_path(out, "--out")))
    _check(format, precision)
    writer = Writer("export", overwrite, filter(None, [model, data]))
    _claim(writer, out, format)
    stored = published.require(model)
    settings = stored.settings()
    FORMATS[format].require_packages()
    with tempfile.TemporaryDirectory() as folder:
        samples = _samples(data, Data(**settings.get("data", {})), stored.path, precision)
        if not samples and settings.get("input", {}).get("pixel_type"):
            raise InputError("The export is checked on images like yours. Name some with --data.")
        if not samples:
            log.warning("The export is checked on drawn shapes. For a better check, give --data.")
            samples = _images(demo.draw(Path(folder, "demo"), images={"val": _TO_COMPARE}))

        from detection.exporting.graph import Graph, exported_ids
        from detection.predicting.predictor import Predictor, open_model

        predictor = Predictor(*open_model(model, trust, "float32"))
        params = predictor.params
        ids, task, threshold = exported_ids(predictor), predictor.task, predictor.min_score
        manifest = replace(stored.manifest, category_ids=ids, min_score=threshold, task=task)
        if ids != stored.manifest.category_ids:
            log.warning("Not all category ids are numbers, so `classes` counts from 1 instead.")
        classes = manifest.as_dict() | {
            "renames": params.input.renames,
            "crowds_as_objects": params.input.crowds_as_objects,
            "input_size": params.input.size,
            "tile": predictor.tile_size,
            "pixels": predictor.pixel_format and asdict(predictor.pixel_format),
            **{name: name in task.kinds for name in built_in_fields(fields.__name__)[1:]},
            "trained_on": held_out.mark_of(stored),
        }
        log.info("Converting to %s in %s.", format, precision)
        text, calibration = (
            json.dumps(classes, indent=2),
            _spread(samples, _TO_CALIBRATE, predictor),
        )
        graph = Graph(predictor)
        graph.detect.get_concrete_function()  # a fault of the model's own is not the converter's
        with writer.writing(out) as partial:
            with _converting(format):
                FORMATS[format].write(Content(graph, text, precision, calibration), partial)
                tolerance = comparison.TOLERANCES[precision]
                compared = _of_other_sizes_too(_spread(samples, _TO_COMPARE, predictor))
                exported = Exported(partial, format)
                agreeing = comparison.agreement(predictor, exported, compared, tolerance)
            _judge(agreeing, tolerance, format)
    log.info("Wrote %s. Its usual threshold is %g.", out, threshold)
    return out


def _check(format_: str, precision: str) -> None:
    if format_ not in FORMATS:
        raise InputError(f"--format cannot be '{format_}': give one of {', '.join(FORMATS)}.")
    if precision not in FORMATS[format_].precisions:
        offered = ", ".join(FORMATS[format_].precisions)
        raise InputError(f"--precision cannot be {precision} for {format_}, which has {offered}.")


def _claim(writer: Writer, out: Path, format_: str) -> None:
    if out.is_dir() and not set(os.listdir(out)) <= {path.split("/")[0] for path in _SAVED_MODEL}:
        fault = "is a folder that holds other things than a SavedModel, so it is never replaced"
        raise InputError(f"{out} {fault}. Give another --out.")

    def is_export(path: Path) -> bool:
        """Earlier releases kept no record of their exports, but put `classes.json` into each."""
        if format_of(path) != format_:
            return False
        if path.is_dir():
            within = (each.relative_to(path).as_posix() for each in path.rglob("*"))
            return set(within) == _SAVED_MODEL
        return b'"trained_on"' in path.read_bytes()

    writer.claim(out, "--out", is_folder=format_ == "saved_model", recognise=is_export)


@contextlib.contextmanager
def _converting(format_: str) -> Iterator[None]:
    try:
        yield
    except OSError:  # a full disk is no fault of the model's
        raise
    except Exception as error:  # converters and runtimes raise all kinds
        reason = " ".join(str(error).split())
        raise ExportError(f"The model does not work as {format_}: {reason[:600]}") from error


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


def _spread(samples: Sequence[Record | Path], count: int, model: Detector) -> Iterator[np.ndarray]:
    """The images as the exported file takes them. For a model of tiles, each is one tile."""
    for index in np.unique(np.linspace(0, len(samples) - 1, count).astype(int)):
        each = samples[index]
        try:
            pixels = images.pixels_of(each) if isinstance(each, Record) else images.read_image(each)
        except InputError as error:
            log.warning("Skipping %s", error)
            continue
        pixels = model.intake(pixels, getattr(each, "path", each))
        if model.tile_size:
            height, width = model.tile_size
            y, x = each.objects[0].box[:2] if isinstance(each, Record) and each.objects else (0, 0)
            pixels = pixels[max(0, int(y) - height // 2) :, max(0, int(x) - width // 2) :]
            pixels = pixels[:height, :width].copy()
        yield pixels


def _of_other_sizes_too(samples: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    """Every other one is stretched, since a file may be right only at the size it was made on."""
    for index, image in enumerate(samples):
        yield np.atleast_3d(cv2.resize(image, None, fx=1.75, fy=2)) if index % 2 else image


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

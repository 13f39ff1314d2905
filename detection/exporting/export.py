"""`detection.export`: writes a file, runs it, and keeps it only if it detects as the model does."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic_core import to_json

from configs.data import CONVENTIONS, Data, Place, Places, listed
from configs.errors import ExportError, InputError, log
from configs.task import BUILT_IN_FIELDS, Task
from dataloader import demo
from detection import terminal
from detection.exporting import tflite_metadata, verification
from detection.exporting.formats import FORMATS, Content
from detection.inference import loading
from detection.inference.detector import Detector
from detection.inference.exported import Exported, Signature, import_onnx_extra
from detection.storage.writer import Writer, local_path
from modeling.weights import published
from modeling.weights.model_folder import ModelFolder

if TYPE_CHECKING:
    from detection.inference.predictor import Predictor

_TO_CALIBRATE, _TO_COMPARE = 48, 6  # images
_SIDES, _BATCHES = range(32, 8193), range(1, 65)
_SAVED_MODEL = {"saved_model.pb", "fingerprint.pb", "assets", "assets.extra", "variables"}


def export(
    model: loading.AnyModel,
    format: str,
    out: Place,
    *,
    precision: str = "float32",
    data: Places | None = None,
    trust: bool = False,
    overwrite: bool = False,
    input_size: Sequence[int] | None = None,
    batch: int = 1,
    no_nms: bool = False,
    per_tile: bool = False,
    size: loading.Size = None,
    nms_iou: float | None = None,
    agnostic_nms: bool = False,
) -> Path:
    """The arguments are those of `detection export`. `data` is a data set or a folder of images."""
    terminal.show_messages()
    out = Path(os.path.abspath(local_path(out, "--out")))
    _check_arguments(format, precision, input_size, batch)
    sides = loading.check_overrides(size, nms_iou)
    writer = Writer("export", overwrite, [name := loading.name_of(model), *listed(data or ())])
    _claim(writer, out, format)
    stored = model.as_model() if isinstance(model, Detector) else published.require(name)
    if not stored:
        raise InputError(f"{name} is no model of ours. Give the run that it came from.")
    agnostic_nms |= getattr(model, "agnostic_iou", None) is not None
    if format == "mediapipe":
        _check_for_mediapipe(stored, {"--no_nms": no_nms, "--batch": batch > 1})
    _check_tiles(stored.settings().get("input", {}).get("tile"), input_size, per_tile)
    for package in FORMATS[format].extras:
        import_onnx_extra(package)

    with tempfile.TemporaryDirectory() as scratch:
        samples, drawn_size = _samples(data, stored, precision, Path(scratch))

        import tensorflow as tf

        from detection.inference import predictor

        record = loading.training_of(model).provenance.as_record()
        conversion = _Conversion(
            format,
            precision,
            input_size,
            batch,
            no_nms,
            samples,
            drawn_size,
            record.name if record else None,
        )
        with tf.device("CPU"):  # a GPU is to change neither the file nor its check
            loaded = predictor.load(
                name,
                trust,
                precision="float32",
                size=sides,
                nms_iou=nms_iou,
                agnostic_nms=agnostic_nms,
                stored=stored,
            )
            with writer.writing(out) as partial:
                if not (verdicts := conversion.write_and_compare(loaded, partial)):
                    log.info("Nothing is detected, so the best candidates are compared.")
                    candidates = _without_threshold(loaded)
                    verdicts = conversion.write_and_compare(candidates, Path(scratch, "candidates"))
                _require_agreement(verdicts, verification.TOLERANCES[precision], format)
                if format == "mediapipe" and not drawn_size:
                    verification.check_stretching(loaded, Exported(partial, format), samples)
    if record:
        writer.claim(out.with_name(record.name), "--out")
        with writer.writing(out.with_name(record.name)) as partial:
            partial.write_text(record.text)
    log.info("Wrote %s. Its usual threshold is %g.", out, loaded.min_score)
    return out


@dataclass(frozen=True)
class _Conversion:
    """What `export` was asked for, and the images to calibrate and check it on."""

    format: str
    precision: str
    input_size: Sequence[int] | None
    batch: int
    no_nms: bool
    samples: verification.Samples
    drawn_size: tuple[int, int] | None  # what drawn samples are resized to
    provenance: str | None  # the name of the file beside it that lists the run's images

    def write_and_compare(self, model: "Predictor", path: Path) -> list[bool]:
        """Writes the file and runs it. Returns whether each detection agrees with the model's."""
        from detection.exporting.graph import (
            Graph,
            exported_ids,
            mediapipe_signature,
            signature_for,
        )

        signature = signature_for(model, self.input_size, self.batch, self.no_nms)
        if self.format == "mediapipe":
            _require_boxes_alone(model.task)  # an older model's manifest lists only its boxes
            signature = mediapipe_signature(model, self.input_size)
        log.info("Converting to %s in %s.", self.format, self.precision)
        metadata = self._metadata(model, exported_ids(model), signature)
        graph = Graph(model, signature)
        graph.detect.get_concrete_function()  # so that the model's faults are not the converter's
        calibration = verification.calibration_images(self.samples.images, _TO_CALIBRATE, model)
        batches = (np.stack([signature.fit(image)[0]] * self.batch) for image in calibration)
        images = list(
            verification.check_images(
                self.samples.images, _TO_COMPARE, model, signature, self.drawn_size
            )
        )
        with _converting(self.format):
            content = Content(graph, model, signature, metadata, self.precision, batches)
            FORMATS[self.format].write(content, path)
            exported = Exported(path, self.format, trust=True)
            tolerance = verification.TOLERANCES[self.precision]
            return verification.compare_detectors(model, exported, images, tolerance)

    def _metadata(self, model: "Predictor", ids: dict[str, Any], signature: Signature) -> str:
        """The text of `classes.json`."""
        if ids != model.manifest.category_ids:
            log.warning("Not all category ids are numbers, so `classes` counts from 1 instead.")
        manifest = replace(
            model.manifest, category_ids=ids, min_score=model.min_score, task=model.task
        )
        settings = model.params.flattened()
        postprocess = {key: settings[key] for key in settings if key.startswith("postprocess.")}
        metadata = manifest.as_dict() | {
            "renames": model.renames,
            "crowds_as_objects": model.crowds_as_objects,
            "data": {key: settings[f"data.{key}"] for key in CONVENTIONS},
            "input_size": model.input_size,
            "tile": model.tile_size,
            "pixels": model.pixel_format and asdict(model.pixel_format),
            **{name: name in model.task.fields for name in BUILT_IN_FIELDS[1:]},
            "signature": signature,
            "settings": {"format": self.format, "architecture.precision": self.precision}
            | postprocess,
            "provenance": self.provenance,
        }
        return to_json(metadata, indent=2).decode()


def _samples(
    data: Places | None, stored: ModelFolder, precision: str, scratch: Path
) -> tuple[verification.Samples, tuple[int, int] | None]:
    """Real images if there are any. Otherwise drawn ones, and the size of the real ones."""
    settings = stored.settings()
    trained_on = Data(**settings.get("data", {}))
    samples = verification.find_samples(data, trained_on, stored.path, precision)
    if samples.images:
        return samples, None
    if settings.get("input", {}).get("pixel_type"):
        raise InputError("The export is checked on images like yours. Name some with --data.")
    log.warning("The export is checked on drawn shapes. For a better check, give --data.")
    drawn = demo.draw(scratch / "demo", images={"val": _TO_COMPARE})
    return verification.samples_in(drawn), stored.manifest.image_size


def _without_threshold(model: "Predictor") -> "Predictor":
    """The same detector, which keeps its best candidates however low they score."""
    from detection.inference.predictor import Predictor, with_weights
    from modeling.variables import weights_of

    params = model.params.replace({"postprocess.score_threshold": 0})
    copy = Predictor(
        with_weights(params, weights_of(model.model.network), ""), model.manifest.category_ids
    )
    copy.use_manifest(model.manifest)
    return copy


def _check_for_mediapipe(stored: ModelFolder, flags: dict[str, bool]) -> None:
    _require_boxes_alone(stored.manifest.task)
    given = stored.settings().get("input", {})
    if isinstance(given.get("tile"), list):
        advice = "Give --format litert --per_tile, or train with mobile.yaml"
        raise InputError(f"The model predicts on tiles, and MediaPipe cuts none. {advice}.")
    if given.get("pixel_type"):
        fault = "MediaPipe takes only 8-bit RGB images, and the model is trained on other pixels"
        raise InputError(f"{fault}. Give --format litert.")
    for flag in filter(flags.get, flags):
        fault = "MediaPipe gives a file one image, and expects its final detections"
        raise InputError(f"{fault}. Leave {flag} out, or give --format litert.")
    if not tflite_metadata.load_schema():
        fault = "The file's metadata needs the schema in the mediapipe package"
        raise InputError(f"{fault}. Run: {tflite_metadata.INSTALL}")


def _require_boxes_alone(task: Task | None) -> None:
    if task and task.fields[1:]:
        fault = f"MediaPipe's detector gives only boxes, and the model has {task.fields[1]} too"
        raise InputError(f"{fault}. Give --format litert, which keeps them.")


def _check_tiles(tile: object, input_size: Sequence[int] | None, per_tile: bool) -> None:
    """A file cannot cut and merge tiles, so it would find other things in a whole image."""
    if not isinstance(tile, list):
        if per_tile:
            raise InputError("--per_tile is for a model that is trained on tiles. Leave it out.")
    elif input_size and list(input_size) != tile:
        fault = f"The model takes tiles of {tile[0]} x {tile[1]} pixels, and not whole images"
        raise InputError(
            f"{fault}. Give --input_size {tile[0]} {tile[1]}, or train with input.tile=off."
        )
    elif not (per_tile or input_size):
        raise InputError(
            "The model predicts on tiles, which an exported file cannot cut and merge. Give "
            "--per_tile for a file that takes one tile at a time, or train with input.tile=off."
        )


def _check_arguments(
    format_: str, precision: str, input_size: Sequence[int] | None, batch: int
) -> None:
    if format_ not in FORMATS:
        raise InputError(f"--format cannot be '{format_}': give one of {', '.join(FORMATS)}.")
    if precision not in FORMATS[format_].precisions:
        offered = ", ".join(FORMATS[format_].precisions)
        raise InputError(f"--precision cannot be {precision} for {format_}, which has {offered}.")
    if input_size is not None and [side in _SIDES for side in input_size] != [True, True]:
        advice = f"give a height and a width, each from {_SIDES[0]} to {_SIDES[-1]}"
        raise InputError(f"--input_size cannot be {' '.join(map(str, input_size))}: {advice}.")
    if batch not in _BATCHES:
        raise InputError(f"--batch cannot be {batch}: give 1 to {_BATCHES[-1]} images.")


def _claim(writer: Writer, out: Path, format_: str) -> None:
    if out.is_dir() and not set(os.listdir(out)) <= _SAVED_MODEL:
        fault = "is a folder that holds other things than a SavedModel, so it is never replaced"
        raise InputError(f"{out} {fault}. Give another --out.")
    writer.claim(out, "--out", is_folder=format_ == "saved_model")


@contextlib.contextmanager
def _converting(format_: str) -> Iterator[None]:
    try:
        yield
    except OSError:  # a full disk is no fault of the model's
        raise
    except Exception as error:  # converters and runtimes raise all kinds
        reason = " ".join(str(error).split())
        raise ExportError(f"The model does not work as {format_}: {reason[:600]}") from error


def _require_agreement(
    agreeing: list[bool], tolerance: verification.Tolerance, format_: str
) -> None:
    figures = f"{sum(agreeing)} of {len(agreeing)} detections on the sample images agree"
    if sum(agreeing) < tolerance.share * len(agreeing):
        raise ExportError(
            f"As {format_}, the model detects other things than `predict`: only {figures}. Nothing "
            "was written. Try another --precision or --format."
        )
    if not agreeing:
        raise ExportError(
            "The model finds not even a candidate on the sample images, so nothing can be checked. "
            "Give --data, with images in which it detects objects."
        )
    log.info("Run as %s, %s with `predict`.", format_, figures)

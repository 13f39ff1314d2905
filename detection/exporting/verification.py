"""Checks that an exported file detects what its model does, and picks the images for that.

The images that int8 is calibrated on come from the same samples.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import cv2
import numpy as np

from configs.data import Data, Places, listed
from configs.errors import ExportError, InputError, log
from dataloader import datasets, images
from dataloader.reading.folder import Options, files_under
from detection.inference.detector import Detector
from detection.inference.exported import Exported, Signature
from detection_fields import fields, matching
from detection_fields.boxes import iou
from detection_fields.detections import Detections
from detection_fields.records import DataSet, Record, Split

if TYPE_CHECKING:
    from detection.inference.predictor import Predictor

Images = Sequence[Record | Path]


class Samples(NamedTuple):
    images: Images  # to calibrate and to compare on
    labelled: Split | None = None  # to score on; validation images, if there are any


class Tolerance(NamedTuple):
    iou: float  # the least overlap, of each field
    score: float  # the largest difference
    share: float  # of the detections that must agree: rounding can tip NMS between near equals


TOLERANCES = {
    "float32": Tolerance(0.95, 0.005, 0.95),
    "float16": Tolerance(0.9, 0.02, 0.9),
    "int8": Tolerance(0.6, 0.15, 0.9),
}
_ALWAYS_COMPARED = 3  # detections of each image, even if they are not confident
_TO_SCORE, _MOST_LOST_AP = 100, 0.02  # images, and what another way of resizing them may cost


def compare_detectors(
    model: Detector, exported: Detector, samples: Iterable[np.ndarray], tolerance: Tolerance
) -> list[bool]:
    """For each confident detection of either side, whether the other side has it too."""
    pixels = list(samples)  # the file takes them in batches, so each row of its outputs is checked
    ours = (model.predict(image, min_score=0) for image in pixels)
    pairs = zip(ours, exported.stream(pixels, min_score=0), strict=True)
    return compare_detections(pairs, model.min_score, tolerance)


def compare_detections(
    pairs: Iterable[tuple[Detections, Detections]], min_score: float, tolerance: Tolerance
) -> list[bool]:
    """The same, for each image's pair of results."""
    verdicts: list[bool] = []
    for ours, theirs in pairs:
        overlaps = iou(ours.boxes, theirs.boxes) * _within_tolerance(ours, theirs, tolerance)
        matches = matching.match(overlaps, tolerance.iou)
        sides = (
            (ours, matches != matching.UNMATCHED),
            (theirs, np.isin(range(len(theirs)), matches)),
        )
        for found, is_matched in sides:
            count = max(_ALWAYS_COMPARED, int((found.scores >= min_score).sum()))
            verdicts += is_matched[:count].tolist()
    return verdicts


def check_stretching(model: "Predictor", file: Exported, samples: Samples) -> None:
    """Refuses a file that detects worse than its model, once MediaPipe has resized the images."""
    if not (model.params.input.keep_aspect_ratio or model.params.input.antialias):
        return
    if samples.labelled and samples.labelled.class_counts().keys() & model.renames.keys():
        split = samples.labelled.sample(_TO_SCORE)
        ours, theirs = (each.evaluate_split(split).metrics["AP"] or 0 for each in (model, file))
        figures = f"AP goes from {ours:.3f} to {theirs:.3f} on {len(split.records)} labelled images"
        is_harmless = ours - theirs <= min(_MOST_LOST_AP, ours / 10)
    else:
        tolerance = TOLERANCES["int8"]
        pixels = (pixels for _, pixels in _read_evenly(samples.images, _TO_SCORE // 4, model))
        verdicts = compare_detectors(model, file, pixels, tolerance)
        figures = f"{sum(verdicts)} of {len(verdicts)} detections stay the same"
        is_harmless = sum(verdicts) >= tolerance.share * len(verdicts)
    finding = (
        f"MediaPipe resizes images in another way than the model is trained for, and {figures}"
    )
    if not is_harmless:
        advice = "Train with mobile.yaml or input.keep_aspect_ratio=false, or give --format litert"
        raise ExportError(f"{finding}. Nothing was written. {advice}.")
    log.info("%s.", finding)


def _within_tolerance(ours: Detections, theirs: Detections, tolerance: Tolerance) -> np.ndarray:
    close = np.abs(ours.scores[:, None] - theirs.scores) <= tolerance.score
    close &= matching.same_class(ours.labels, theirs.labels)
    for key, values in ours.field_values.items():
        close &= fields.find(key, ours.task).agree(values, theirs.field_values[key], tolerance.iou)
    return close


def find_samples(given: Places | None, trained_on: Data, model: Path, precision: str) -> Samples:
    """Images from the data given, or else from the model's own training data if that is at hand."""
    if given:
        places = (Path(path).expanduser() for path in listed(given))
        found = [samples_in(place, must_exist=True) for place in places]
        return Samples([image for each in found for image in each.images], found[0].labelled)
    if at_hand := [*filter(os.path.exists, trained_on.paths)]:
        options = Options.from_settings(trained_on)
        data = datasets.read(at_hand, trained_on.images, trained_on.format, options)
        return _of_data_set(data)
    if (drawn := samples_in(model.parent / "demo_data" / "train")).images:
        return drawn
    if precision == "int8":
        raise InputError("int8 is calibrated on images like yours. Name some with --data.")
    return Samples([])


def samples_in(path: Path, must_exist: bool = False) -> Samples:
    """The training images of a data set, or the images of a folder with no labels."""
    try:
        return _of_data_set(datasets.read(path))
    except InputError:
        everything = [path] if path.is_file() else files_under(path)
        found = [file for file in everything if file.suffix.lower() in images.SUFFIXES]
        if must_exist and not found:
            raise
        return Samples(found)


def _of_data_set(data: DataSet) -> Samples:
    train = data.splits.get("train") or next(iter(data.splits.values()))
    return Samples(train.records, data.splits.get("val", train))


def calibration_images(samples: Images, count: int, model: Detector) -> Iterator[np.ndarray]:
    """Images as the exported file takes them. For a model of tiles, each is one tile."""
    for sample, pixels in _read_evenly(samples, count, model):
        if model.tile_size:
            height, width = model.tile_size
            objects = sample.objects if isinstance(sample, Record) else ()
            y, x = objects[0].box[:2] if objects else (0, 0)
            pixels = pixels[max(0, int(y) - height // 2) :, max(0, int(x) - width // 2) :]
            pixels = pixels[:height, :width].copy()
        yield pixels


def check_images(
    samples: Images,
    count: int,
    model: Detector,
    signature: Signature,
    size: tuple[int, int] | None = None,
) -> Iterator[np.ndarray]:
    """Whole images to check a file on. Drawn ones are given the `size` of the real ones.

    Every other one is stretched, since a file may be right only at the size that it was made on.
    """
    for index, (_, pixels) in enumerate(_read_evenly(samples, count, model)):
        pixels = cv2.resize(pixels, size[::-1]) if size else pixels
        if model.tile_size and np.greater_equal(pixels.shape[:2], model.tile_size).all():
            yield pixels
            continue
        if index % 2:
            pixels = np.atleast_3d(cv2.resize(pixels, None, fx=1.75, fy=2))
        yield signature.fit(pixels)[0]


def _read_evenly(
    samples: Images, count: int, model: Detector
) -> Iterator[tuple[Record | Path, np.ndarray]]:
    rows, faults = np.unique(np.linspace(0, len(samples) - 1, count).astype(int)), []
    for index in rows:
        sample = samples[index]
        try:
            if isinstance(sample, Record):
                pixels = model.intake(images.pixels_of(sample), sample.path)
            else:
                pixels = model.intake(images.read_image(sample), sample)
        except InputError as error:
            faults.append(error)
            log.warning("Skipping %s", error)
            continue
        yield sample, pixels
    if len(faults) == len(rows):
        raise faults[0]

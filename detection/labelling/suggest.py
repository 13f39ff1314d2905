"""`detection.suggest`: picks the images to label next, and gives them labels to correct."""

import shutil
from collections import Counter
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from configs.data import Place, Places, listed
from configs.errors import InputError, log
from dataloader import video
from dataloader.checks import near_copies
from dataloader.pixels import for_display
from detection import terminal
from detection.inference import loading, predict
from detection.inference.detector import Classes
from detection.storage.writer import Writer, local_path
from detection_fields.detections import Detections
from detection_fields.records import Object, Record

LABELS, IMAGES = "labels.json", "images"
_LOWEST = 0.25  # of the model's threshold: weaker detections say nothing about an image


def suggest(
    model: loading.AnyModel,
    images: Places,
    count: int,
    out: Place,
    *,
    classes: Classes = None,
    trust: bool = False,
    overwrite: bool = False,
) -> list[Path]:
    """Copies the `count` images to label next into `out`, with their detections as `labels.json`.

    It skips near copies, and the images that the model's run had labels for. `classes` are for a
    zero-shot detector.
    Returns the chosen images, the most useful first.
    """
    terminal.show_messages()
    folder = local_path(out, "--out")
    if count < 1:
        raise InputError(f"--count cannot be {count}: give the number of images to label.")
    loading.require(model)
    names = predict.name_inputs([Path(path).expanduser() for path in listed(images)], folder)
    if videos := [path for path in names if video.has_video_suffix(path)]:
        log.warning("Only images can be suggested, not videos such as %s.", videos[0])
    writer = Writer("suggest", overwrite, [loading.name_of(model), *names])
    writer.claim(folder / LABELS, "--out")
    writer.claim(folder / IMAGES, "--out", is_folder=True)
    if any(path.resolve().is_relative_to((folder / IMAGES).resolve()) for path in names):
        raise InputError(f"{folder / IMAGES} holds images to choose from. Give another --out.")

    detector = loading.load(model, trust, classes=classes)
    paths = [path for path in names if not video.has_video_suffix(path)]
    if labelled := loading.training_of(model).provenance.labelled_rows(paths):
        log.info("Passing over %d images that the model's run had labels for.", len(labelled))
    pool = [path for row, path in enumerate(paths) if row not in labelled]
    detector.calibrate(pool)
    threshold, by_class = detector.min_score, detector.thresholds()
    results = detector.run(
        detector.read(pool), detector.thresholds(_LOWEST * min(by_class.values()))
    )
    candidates, confident, records = [], [], []
    for found in terminal.counting(results, len(pool), "images"):
        kept = found[found.scores >= np.array([by_class[name] for name in found.labels])]
        records.append(_as_record(kept))
        candidates.append(replace(found, pixels=None))
        confident.append(replace(kept, pixels=None))
    if not candidates:
        raise InputError("There is no unlabelled image to choose from. Give other images.")
    counts = Counter(name for found in confident for name in found.labels)
    uncertainty = np.array([_uncertainty(found, threshold, counts) for found in candidates])
    order = np.argsort(-uncertainty, kind="stable")
    distinct = near_copies.distinct_rows([records[row] for row in order])
    chosen = order[list(islice(distinct, count))]
    if len(chosen) < count:
        log.warning("Only %d images are left without their near copies.", len(chosen))

    labels = predict.Labels(folder / LABELS, detector.manifest.category_ids)
    with writer.writing(folder / IMAGES) as partial:
        for row in chosen:
            name = names[records[row].path]
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(records[row].path, partial / name)
            labels.add(name, folder.resolve() / IMAGES / name, confident[row])
    labels.write(writer)
    log.info("Chose %d of %d images. Correct %s.", len(chosen), len(records), folder / LABELS)
    return [records[row].path for row in chosen]


def _uncertainty(found: Detections, threshold: float, counts: Counter[str]) -> float:
    """How near to the threshold an image's detections lie. Rare classes weigh more."""
    nearness = np.interp(found.scores, [_LOWEST * threshold, threshold, 1], [0, 1, 0])
    weighted = nearness / np.sqrt([1 + counts[name] for name in found.labels])
    return float(np.sort(weighted)[-10:].sum())


def _as_record(found: Detections) -> Record:
    """What the search for near copies needs."""
    assert found.path and found.pixels is not None
    pairs = zip(found.labels, found.boxes.tolist(), strict=True)
    objects = tuple(Object(name, (y0, x0, y1, x1)) for name, (x0, y0, x1, y1) in pairs)
    record = Record(str(found.path), found.path, *found.image_size, objects, found.path)
    return replace(record, thumbnail=near_copies.thumbnail_of(for_display(found.pixels)))

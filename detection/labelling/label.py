"""`detection.label`: boxes from words or from a few examples, and masks from boxes."""

import contextlib
import hashlib
import itertools
import os
import shlex
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import filelock

from configs.data import Data, Place, Places, listed
from configs.errors import InputError, as_input_error, log, some_of
from configs.task import Task
from dataloader import datasets, images, video
from dataloader.formats import NoLabels, coco
from dataloader.pixels import for_display
from dataloader.reading import model_labels
from detection import terminal
from detection.data import provenance, splits
from detection.inference import foundation, loading, predict
from detection.inference.detector import (
    NEVER,
    Classes,
    Detector,
    Thresholds,
    check_thresholds,
    check_tile,
)
from detection.inference.labeller import Labeller, words_for, words_of
from detection.labelling import fitting, progress
from detection.labelling.outlines import Outliner
from detection.labelling.progress import Coco, Journal
from detection.reporting import inspection
from detection.storage.writer import Writer, local_path
from detection_fields import fields
from detection_fields.records import Object, Record, Split

# The first that can be fetched. OWLv2 finds far more small objects, in ten times the time.
DETECTORS = "hf://google/owlv2-base-patch16-ensemble", "hf://google/owlvit-base-patch32"
SAM = "hf://facebook/sam2.1-hiera-tiny@de431c4043854a71d8101e17995dfe596bf101a5"
LABELLER, SHEET, REVIEW = "labeller", model_labels.SHEET, "review.txt"
_BARE, _ON_SHEET = "labels", 12  # the file of images that are in no split, and those to draw


def label(
    images: Places,
    out: Place,
    *,
    classes: Classes = None,
    examples: Places | None = None,
    masks: bool = False,
    rotated: bool = False,
    model: loading.AnyModel | Sequence[loading.AnyModel] = (),
    min_score: float | dict[str, float] | None = None,
    tile: int | None = None,
    trust: bool = False,
    overwrite: bool = False,
) -> dict[str, int]:
    """Writes what `detection label` does, and returns the number of objects of each class.

    `images` are bare ones or a data set. `model` is a detector, a SAM, or one of each.
    """
    terminal.show_messages()
    folder, words = local_path(out, "--out"), words_of(classes)
    check_thresholds(min_score, None)
    check_tile(tile)
    detector, sam = _sorted_models(model)
    if sam and not (masks or rotated):
        raise InputError(f"{sam} outlines boxes. Give --masks or --rotated too.")
    parts, detects = _read(images, folder), bool(words or examples or detector)
    if not detects and (_BARE in parts or not (masks or rotated)):
        raise InputError("Say what to label: give --classes or --examples, or --masks for boxes.")
    if detects and _BARE not in parts:
        log.info("The data's own labels are not used. Without a detector, its boxes are outlined.")
    taught = _read_examples(examples) if examples else None
    if masks or rotated or not detector:
        foundation.require_extra()

    records = [record for split in parts.values() for record in split.records]
    inputs = [*parts.values(), *([taught] if taught else [])]
    sources = (record for split in inputs for record in split.records)
    writer = Writer("label", overwrite, (path for r in sources for path in (r.path, r.label_file)))
    for name in (*(f"{name}.json" for name in parts), SHEET, REVIEW, LABELLER):
        writer.claim(folder / name, "--out", is_folder=name == LABELLER)
    request = [words, detector and loading.name_of(detector), sam, masks, rotated, min_score, tile]
    work = folder / f".detection-label-{_digest(request, inputs)}"
    advice = "Put that right, and the same command resumes."
    with as_input_error(folder, advice), filelock.FileLock(work / "lock", blocking=False):
        job = _Job(folder)
        if detects:
            job.detector = _detector(detector, words, taught, records, work, tile, trust)
            kept = None if taught or not words else list(words)
            job.thresholds, job.tile = job.detector.thresholds(min_score, kept), tile
        if masks or rotated:
            job.outliner = Outliner(foundation.require(sam or SAM), masks, rotated)
        journals = {name: Journal(work / f"{name}.jsonl") for name in parts}
        for name, split in parts.items():
            noun = "images" if name == _BARE else f"{name} images"
            root = os.path.commonpath([record.path.parent for record in split.records])
            task = fields.held_by(split.records)
            journals[name].fill(split.records, partial(job.label, split, task, root), noun)
        counts = _write(journals, work, folder, writer)
    shutil.rmtree(work)
    _say_what_is_next(counts, folder)
    return dict(counts)


@dataclass
class _Job:
    folder: Path
    detector: Detector | None = None
    thresholds: Thresholds = field(default_factory=dict)
    tile: int | None = None
    outliner: Outliner | None = None

    def label(self, split: Split, task: Task, root: str, record: Record) -> Coco | None:
        """The image's COCO file. Its key `review` names the masks that disagree with their box."""
        try:
            pixels = images.pixels_of(record)
            taken = self.detector.intake(pixels, record.path) if self.detector else pixels
        except InputError as error:
            log.warning("Skipping %s", error)
            return None
        if self.detector:
            (found,) = self.detector.run([(taken, None)], self.thresholds, self.tile)
            ids = self.detector.manifest.category_ids
            known = {name: id_ for name, id_ in ids.items() if self.thresholds[name] != NEVER}
            (labels := predict.Labels(None, known)).add("", record.path, found)
            content = labels.content()
        else:
            content = coco.to_coco(split.with_records([record]), task)
        (image,), annotations = content["images"], content["annotations"]
        image |= {"id": record.id} | inspection.place_of(record, root, self.folder)
        for entry in annotations:
            entry["image_id"] = record.id
        before = [dict(entry) for entry in annotations]
        doubtful = self.outliner.outline(for_display(pixels), annotations) if self.outliner else []
        if self.detector or annotations != before:
            model_labels.mark(content, [record.id])
        names = {category["id"]: category["name"] for category in content["categories"]}
        content["review"] = [
            f"{image['file_name']}: {names[entry['category_id']]} at {entry['bbox']}"
            for entry in doubtful
        ]
        return content


def _sorted_models(given: Any) -> tuple[loading.AnyModel | None, str | None]:
    """The detector and the SAM among them."""
    detectors, sams = [], []
    for model in given if isinstance(given, list | tuple) else [given]:
        found = None if isinstance(model, Detector) else foundation.find(loading.name_of(model))
        if found and found.kind == "Sam":
            sams.append(found.origin)
        else:
            loading.require(model)
            detectors.append(model)
    if len(detectors) > 1 or len(sams) > 1:
        raise InputError("--model takes one detector and one SAM. Leave the others out.")
    return next(iter(detectors), None), next(iter(sams), None)


def _read(given: Places, out: Path) -> dict[str, Split]:
    """A data set's splits, or else bare images as one."""
    places = [Path(place).expanduser() for place in listed(given)]
    earlier = (out / f"{_BARE}.json").resolve()  # an earlier call's, which may lie among the images
    has_earlier = earlier.exists() and any(place.resolve() in earlier.parents for place in places)
    if not (has_earlier or any(place.suffix.lower() in images.SUFFIXES for place in places)):
        with contextlib.suppress(NoLabels):
            data = splits.open_data(places, Data())
            if any(record.stored for split in data.splits.values() for record in split.records):
                raise InputError(
                    f"{splits.named(places)} holds no image files. Give the originals."
                )
            return {name: split for name, split in splits.in_order(data) if split.records}
    paths = [path for path in predict.name_inputs(places, out) if not video.has_video_suffix(path)]
    if not paths:
        raise InputError(
            f"{splits.named(places)} has only videos. Give images, such as their frames."
        )
    return {
        _BARE: Split([Record(id_, path, 0, 0, (), path) for id_, path in enumerate(paths, 1)], {})
    }


def _read_examples(given: Places) -> Split:
    """The training images that people have labelled. Any validation images stay fit to score on."""
    data = splits.open_data(given, Data())
    split = next(split for _, split in splits.in_order(data) if split.records)
    split = split.without(split.model_labelled_rows())
    if sum(bool(record.objects) for record in split.records) < 2:
        fault = f"{splits.named(given)} has people's labels in fewer than two images"
        raise InputError(f"{fault}. {splits.CORRECT_FIRST}")
    return split


def _digest(request: Sequence[object], parts: list[Split]) -> str:
    """Tells whether an earlier call's work is that of this one."""
    digest = hashlib.sha256(ascii(request).encode())
    for split in parts:
        digest.update(provenance.label_fingerprint(split).encode())
        for record in split.records:
            digest.update(ascii([record.path, record.label_file.stat().st_mtime_ns]).encode())
    return digest.hexdigest()[:16]


def _detector(
    model: loading.AnyModel | None,
    words: dict[str, str],
    examples: Split | None,
    records: list[Record],
    work: Path,
    tile: int | None,
    trust: bool,
) -> Detector:
    """A labeller is stored in `work` once it has its thresholds, and a resumed job takes that."""
    if (work / LABELLER).exists():
        return loading.load(work / LABELLER, agnostic_nms=True)
    model = model or foundation.first_available(DETECTORS)
    if not loading.needs_classes(model) and (examples or words != words_for(words)):
        fault = f"{loading.name_of(model)} has its classes, and takes no words or examples"
        raise InputError(f"{fault}. Leave out --model, or train on the examples.")
    if examples:
        words = words_for(examples.category_ids, words)
    detector = loading.load_for(model, words, trust, agnostic_nms=True)
    if isinstance(detector, Labeller):
        detector.tile_size = (tile, tile) if tile else detector.tile_size
        if examples:
            fitting.fit(detector, datasets.with_classes(examples, detector.renames))
        detector.calibrate([record.path for record in records])
        shutil.rmtree(unfinished := work / "unfinished", ignore_errors=True)
        detector.save(unfinished)
        unfinished.rename(work / LABELLER)
    return detector


def _write(journals: dict[str, Journal], work: Path, folder: Path, writer: Writer) -> Counter[str]:
    """Writes the outputs, and returns the number of objects of each class."""
    counts, total = Counter[str](), 0
    for part in itertools.chain(*journals.values()):
        names = {category["id"]: category["name"] for category in part["categories"]}
        counts.update(dict.fromkeys(names.values(), 0))
        counts.update(names[entry["category_id"]] for entry in part["annotations"])
        total += 1
    if not total:
        raise InputError("None of the images could be read.")
    for name, journal in journals.items():
        with writer.writing(folder / f"{name}.json") as unfinished:
            progress.write_joined(journal.__iter__, unfinished)
    with writer.writing(folder / SHEET) as unfinished:
        step = max(1, total // _ON_SHEET)
        shown = itertools.islice(itertools.chain(*journals.values()), 0, step * _ON_SHEET, step)
        inspection.contact_sheet([_drawn(part, folder) for part in shown], list(counts)).save(
            unfinished
        )
    if doubtful := [
        line for part in itertools.chain(*journals.values()) for line in part["review"]
    ]:
        log.warning("%d masks disagree with their box. See %s.", len(doubtful), folder / REVIEW)
    if doubtful or (folder / REVIEW).exists():
        with writer.writing(folder / REVIEW) as unfinished:
            unfinished.write_text("".join(f"{line}\n" for line in doubtful), "utf-8", "replace")
    if (work / LABELLER).exists():
        with writer.writing(folder / LABELLER) as unfinished:
            shutil.copytree(work / LABELLER, unfinished)
    return counts


def _drawn(part: Coco, folder: Path) -> Record:
    """An image's file as a record, with what the contact sheet shows of it."""
    (image,), names = part["images"], {each["id"]: each["name"] for each in part["categories"]}
    objects = []
    for entry in part["annotations"]:
        x, y, width, height = entry["bbox"]
        box, mask = (y, x, y + height, x + width), entry.get("segmentation") or None
        extra = {"corners": entry["corners"]} if "corners" in entry else None
        objects.append(Object(names[entry["category_id"]], box, mask=mask, extra=extra))
    path = folder.resolve() / image["path"]
    return Record(image["id"], path, image["height"], image["width"], (*objects,), path)


def _say_what_is_next(counts: Counter[str], folder: Path) -> None:
    found = some_of((f"{name} {count}" for name, count in counts.items() if count), 30)
    log.info("Wrote %s, which is model-labelled: %s.", folder, found or "no objects")
    if absent := [name for name, count in counts.items() if not count]:
        log.warning("Nothing was found of %s. Try other words, or --examples.", some_of(absent, 10))
    quoted = shlex.quote(str(folder))
    log.info(
        "Look at %s. To train on it, or to correct it in Label Studio:\n"
        "  detection train --config auto --data %s\n"
        "  detection inspect %s --to_label_studio tasks",
        *(folder / SHEET, quoted, quoted),
    )

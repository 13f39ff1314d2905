"""`train --teacher`: a larger model's detections as further labels (self-training).

The teacher looks at each image once, before training. In an unlabelled image, what it is sure of
becomes an object, and what it is unsure of is neither object nor background. In a labelled image
the people's labels stand, and what the teacher sees besides them is no longer background.
"""

import json
import math
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from configs.data import with_synonyms
from configs.errors import InputError, as_input_error, log, some_of
from configs.schema import Params
from configs.task import Task
from dataloader import datasets, identity, images, problems
from dataloader.checks import near_copies
from dataloader.reading.folder import files_under, image_files
from detection import terminal
from detection.data.splits import Splits, with_near_copies_marked
from detection.devices.cluster import Cluster
from detection.inference import loading
from detection.inference.labeller import pictures_of, words_for
from detection.inference.predict import Labels
from detection.storage import files
from detection.storage.run_folder import PSEUDO_LABELS, RunFolder
from detection_fields import fields
from detection_fields.boxes import iou
from detection_fields.detections import Detections
from detection_fields.matching import MATCH_IOU
from detection_fields.records import Object, Record

# A COCO file of the unlabelled images. It also lists each image's ignore regions, first those of
# the labelled training images and then its own.
PseudoLabels = dict[str, Any]
_IGNORE_REGIONS = "doubts"  # their key in stored runs

_SAME_BOX = 0.8  # IoU; of two classes on one box, only the likelier becomes a label
_LEAST_LABELLED = 0.25  # of an epoch; the people's images repeat until they make up this much


def check(params: Params, task: Task | None) -> None:
    """Finds what is wrong with the flags before anything slow has been done."""
    settings = params.teacher
    if not settings.path:
        if settings.unlabelled:
            raise InputError("--unlabelled needs --teacher, the model that labels those images.")
        return
    if not task:
        raise InputError("--teacher is for detectors, and this model has examples of its own.")
    if not params.data.path:
        advice = "With no labels at all, `detection label` makes some."
        raise InputError(f"--teacher needs labelled images too. Give them as --data. {advice}")
    if settings.unlabelled and not Path(settings.unlabelled).is_dir():
        raise InputError(f"--unlabelled {settings.unlabelled} is no folder. Give one of images.")


def pseudo_labels(
    data: Splits, params: Params, folder: RunFolder, cluster: Cluster, is_resumed: bool, trust: bool
) -> PseudoLabels:
    """The teacher's detections. A resumed run takes those that it has stored."""
    stored, labels = folder.path / PSEUDO_LABELS, None
    if cluster.is_chief and is_resumed and stored.is_file():
        with as_input_error(stored, "Delete it, and the teacher labels anew.", ValueError):
            labels = json.loads(stored.read_bytes())
    elif cluster.is_chief:
        labels = json.loads(files.to_json(_run_teacher(data, params, trust)))
    return dict(cluster.broadcast(labels))


def with_pseudo_labels(
    data: Splits, labels: PseudoLabels, params: Params, task: Task, folder: RunFolder
) -> Splits:
    """The data with the teacher's labels in its training split."""
    regions, count = labels[_IGNORE_REGIONS], len(data.train.records)
    if len(regions) != count + len(labels["images"]):
        raise InputError(f"{folder.name} holds a run on other data. Give another --model_dir.")

    def ignoring(record: Record, row: int) -> Record:
        ignored = (Object("", tuple(box), True) for box in regions[row])
        return replace(record, ignored=(*record.ignored, *ignored))

    own = [ignoring(record, row) for row, record in enumerate(data.train.records)]
    unlabelled = _records(labels, params, data, task)  # their ids count from 1
    more = [ignoring(record, count + int(record.id) - 1) for record in unlabelled]
    repeats = max(1, math.ceil(len(more) * _LEAST_LABELLED / (1 - _LEAST_LABELLED) / len(own)))
    log.info(
        "The teacher labels %d objects in %d unlabelled images, and is unsure of %d regions.",
        *(len(labels["annotations"]), len(more), sum(map(len, regions))),
    )
    alike = near_copies.find_near_copies(more, data.evaluated["val"].records, "--unlabelled", "val")
    for line in problems.summarise(alike):
        log.warning(line)
    evaluated = data.evaluated | {"val": with_near_copies_marked(data.evaluated["val"], alike)}
    return replace(
        data, train=data.train.with_records([*own * repeats, *more]), evaluated=evaluated
    )


def _run_teacher(data: Splits, params: Params, trust: bool) -> PseudoLabels:
    settings, renames = params.teacher, _renames(params, data)
    paths = _unlabelled(data, settings.unlabelled)
    teacher = loading.load_for(str(settings.path), words_for(data.train.category_ids), trust)
    known = {name: renames[name] for name in teacher.class_names if name in renames}
    if not known:
        fault = f"The teacher's classes ({some_of(teacher.class_names)}) include none of the data's"
        raise InputError(f"{fault} ({some_of(renames)}). Match them by name with input.classes.")
    lacking = [name for name in data.train.class_counts() if name not in known.values()]
    if paths and lacking:
        fault = f"The teacher does not know {some_of(lacking, 10)}"
        log.info("%s. In the unlabelled images, those are neither objects nor background.", fault)
    teacher.calibrate(paths or pictures_of(data.train))
    sure, regions = teacher.thresholds(settings.sure_from, known), []
    lowest = {name: score / 2 for name, score in sure.items()}
    if (unsure := settings.unsure_from) is not None:
        if unsure > (most := min(sure.values())):
            raise InputError(f"teacher.unsure_from is {unsure:g}. Set it to at most {most:g}.")
        lowest = teacher.thresholds(unsure, known)

    results = teacher.run_on_records(data.train.records, lowest)
    for record, found in zip(data.train.records, results, strict=True):
        regions.append(_ignore_regions(found, record.boxes[:, [1, 0, 3, 2]]))
    labels = Labels(None, {name: teacher.manifest.category_ids[name] for name in known})
    for found in terminal.counting(teacher.stream(paths, lowest), len(paths), "unlabelled images"):
        assert found.path and settings.unlabelled
        is_outranked = np.triu(iou(found.boxes, found.boxes) > _SAME_BOX, 1).any(axis=0)
        is_sure = found.scores >= np.array([sure[name] for name in found.labels])
        certain = found[is_sure & ~is_outranked]
        labels.add(found.path.relative_to(settings.unlabelled).as_posix(), found.path, certain)
        regions.append(_ignore_regions(found, certain.boxes))
    return labels.content() | {_IGNORE_REGIONS: regions}


def _renames(params: Params, data: Splits) -> dict[str, str]:
    """The student's class for each name that a teacher may have."""
    return with_synonyms(params.input.replace({"classes": data.classes}).renames)


def _ignore_regions(found: Detections, objects: np.ndarray) -> list[list[float]]:
    """The detected regions that are none of the objects, each once, as y0 x0 y1 x1."""
    regions = objects
    for box in found.boxes:
        if not (iou(box[None], regions) > MATCH_IOU).any():
            regions = np.vstack([regions, box])
    return regions[len(objects) :, [1, 0, 3, 2]].astype(float).round(2).tolist()


def _unlabelled(data: Splits, folder: str | None) -> list[Path]:
    """The folder's images, without those that have people's labels."""
    if not folder:
        return []
    if not (paths := image_files(files_under(Path(folder)))):
        raise InputError(f"No images in {folder}. They end in {', '.join(images.SUFFIXES)}.")
    if labelled := identity.copies(paths, of=[*data.train.records, *data.scored]):
        log.info(
            "%d images of %s are in the labelled data, and are skipped.", len(labelled), folder
        )
    return [path for row, path in enumerate(paths) if row not in labelled]


def _records(labels: PseudoLabels, params: Params, data: Splits, task: Task) -> Sequence[Record]:
    """Pseudo-labels go through the COCO reader, so each field is read as people's labels are."""
    if not labels["images"]:
        return []
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, PSEUDO_LABELS)).write_text(files.to_json(labels), "utf-8")
        (split,) = datasets.read(path, params.teacher.unlabelled, "coco").splits.values()
    for field in fields.for_task(task):
        split = split.with_records(field.taught(split.records))
    renames = _renames(params, data)
    known = frozenset(renames[name] for name in split.category_ids if name in renames)
    records = datasets.with_classes(split, renames).records
    if known >= set(renames.values()) or data.lineage.version < 2:
        return records
    return [replace(record, labelled_classes=known) for record in records]

"""The label formats, and detecting which of them a folder holds.

Each format is one module with a subclass of `reading.reader.Reader`, and one row in `FORMATS`.
A module is imported only for a folder that has files of its type.
"""

import contextlib
import enum
import pkgutil
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from configs.errors import InputError, log
from dataloader import images
from dataloader.reading import matching
from dataloader.reading.folder import Folder, grouped, read_json
from dataloader.reading.reader import UnknownLayout, all_records, read_labels
from detection_fields.records import DataSet, Object, Problem

_TOLERANCE = 1.5  # pixels; converters round, and some shift VOC's corners by one


class Rank(enum.IntEnum):
    """A format is read only if the folder holds none of an earlier rank."""

    EXCHANGE = 0
    TOOL = 1  # a tool's own files often stay beside the export that was made from them
    MASKS = 2
    DERIVED = 3  # usually converted from other labels for one trainer, and left beside them


class Format(NamedTuple):
    reader: str  # the name of the class, in the format's module
    rank: Rank
    suffixes: tuple[str, ...] = ()  # a folder needs a file with one of these, if any are given


FORMATS = {
    "automl_csv": Format("AutoMlReader", Rank.DERIVED, (".csv", ".tsv")),
    "coco": Format("CocoReader", Rank.EXCHANGE, (".json",)),
    "createml": Format("CreateMlReader", Rank.TOOL, (".json",)),
    "csv": Format("CsvReader", Rank.EXCHANGE, (".csv", ".tsv")),
    "cvat": Format("CvatReader", Rank.TOOL, (".xml",)),
    "dota": Format("DotaReader", Rank.TOOL, (".txt",)),
    "imagefolder": Format("ImageFolderReader", Rank.DERIVED, ("metadata.jsonl",)),
    "instance_masks": Format("MaskReader", Rank.MASKS),
    "keras_yolo": Format("KerasYoloReader", Rank.DERIVED, (".txt",)),
    "kitti": Format("KittiReader", Rank.TOOL, (".txt",)),
    "label_studio": Format("LabelStudioReader", Rank.TOOL, (".json",)),
    "labelme": Format("LabelMeReader", Rank.EXCHANGE, (".json",)),
    "tfrecord": Format(
        "TfRecordReader",
        Rank.EXCHANGE,
        ("record", "records", *"0123456789"),  # or `-of-00032`
    ),
    "via": Format("ViaReader", Rank.TOOL, (".json",)),
    "visdrone": Format("VisDroneReader", Rank.DERIVED, (".txt",)),
    "voc": Format("VocReader", Rank.EXCHANGE, (".xml",)),
    "yolo": Format("YoloReader", Rank.EXCHANGE, (".txt", ".yaml", ".yml", ".data", ".names")),
}


class NoLabels(InputError):
    """A folder holds no labels in any known format."""


def read_folder(folder: Folder, format_: str | None = None) -> DataSet:
    """The folder's labels, in the given format or else in the one that is detected."""
    tried = [format_] if format_ else list(FORMATS)
    by_rank = grouped(tried, lambda name: FORMATS[name].rank)
    for rank in Rank:
        if readings := _read_each(by_rank[rank], folder):
            data = _most_detailed(readings, folder.path)
            # Masks are costly to read, and often lie beside other labels, so they are not compared.
            for name in by_rank[Rank.TOOL] + by_rank[Rank.DERIVED]:
                if FORMATS[name].rank > rank:
                    _report_if_different(data, name, folder)
            return matching.with_unlabelled_images(data, folder)

    for path in folder.files(".json"):  # a file that was cut short may have lost its telling keys
        read_json(path)
    if archives := folder.files(".zip"):
        raise NoLabels(f"{folder.path} holds no unpacked labels. Give {archives[0]} itself.")
    is_bare = bool(folder.files(*images.SUFFIXES))
    holds = "images but no labels" if is_bare else "no labelled images"
    labelling = f"detection label {shlex.quote(str(folder.path))} --classes NAME... --out DIR"
    raise NoLabels(
        f"{folder.path} holds {holds} in a known format: {', '.join(tried)}. "
        "YOLO's text files need a data.yaml, obj.names or classes.txt, and their images "
        "beside them, in a folder `images` beside `labels`, or named with --images."
        + f" A model can label them from their classes' names: {labelling}"
        * is_bare
    )


def _read(name: str, folder: Folder) -> DataSet | None:
    class_name, _, suffixes = FORMATS[name]
    if not folder.files(*suffixes):
        return None
    reader = pkgutil.resolve_name(f"{__name__}.{name}:{class_name}")
    return read_labels(name, reader(folder))


def _read_each(names: list[str], folder: Folder) -> list[DataSet]:
    """A file of an unknown layout is an error, unless another format labels most of the images."""
    readings, errors = [], []
    for name in names:
        try:
            if data := _read(name, folder):
                readings.append(data)
        except UnknownLayout as error:
            errors.append(error)
    if errors and not any(
        0 < len(folder.images()) < 2 * len(all_records(data)) for data in readings
    ):
        raise errors[0]
    skipped = [Problem("other_labels", folder.path, str(error)) for error in errors]
    return [replace(data, problems=data.problems + skipped) for data in readings]


def _most_detailed(readings: Sequence[DataSet], origin: Path) -> DataSet:
    """Chooses among formats of one rank, which must hold the same boxes."""
    if len(readings) == 1:
        return readings[0]
    best, *others = sorted(readings, key=_detail, reverse=True)
    for other in others:
        if difference := _difference(best, other):
            listed = ", ".join(data.format for data in readings)
            raise InputError(
                f"{origin} holds labels in several formats: {listed}. Choose with --format, since "
                f"they differ: {difference}."
            )
    listed = " and ".join(data.format for data in others)
    log.info("The labels are read as %s. Those in %s agree with them.", best.format, listed)
    return best


def _report_if_different(chosen: DataSet, name: str, folder: Folder) -> None:
    """Adds a problem if the folder also has labels in this format, and they differ."""
    with contextlib.suppress(InputError):  # an error in labels that are not used does no harm
        if (other := _read(name, folder)) and (difference := _difference(chosen, other)):
            message = f"{name}, where {difference}"
            chosen.problems.append(Problem("other_labels", folder.path, message))


def _detail(data: DataSet) -> tuple[int, ...]:
    """The numbers of splits, masks, crowds, objects with points, image files and images."""
    records = all_records(data)
    objects = [instance for record in records for instance in record.objects]
    return (
        len(data.splits),
        sum(bool(instance.mask) for instance in objects),
        sum(instance.crowd for instance in objects),
        sum(bool(instance.skeleton or "corners" in (instance.extra or ())) for instance in objects),
        sum(not record.stored for record in records),
        len(records),
    )


def _difference(first: DataSet, second: DataSet) -> str | None:
    """Describes the first image on which two readings disagree, if there is one."""
    first_images, second_images = _by_image(first, second), _by_image(second, first)
    both_have_splits = len(first.splits) > 1 and len(second.splits) > 1
    for image in first_images | second_images:
        our_split, ours = first_images.get(image, ("", ()))
        their_split, theirs = second_images.get(image, ("", ()))
        if len(ours) != len(theirs):
            counts = f"{len(ours)} objects in {first.format} and {len(theirs)} in {second.format}"
            return f"{image} has {counts}"
        if not (_all_among(ours, theirs) and _all_among(theirs, ours)):
            return f"{image} has other boxes or classes in {first.format} than in {second.format}"
        if ours and both_have_splits and our_split != their_split:
            splits = f"{our_split} by {first.format}, and in {their_split} by {second.format}"
            return f"{image} is in {splits}"
    return None


def _by_image(data: DataSet, other: DataSet) -> dict[Path, tuple[str, Sequence[Object]]]:
    """Each image's split and objects. A TFRecord's images map to `other`'s by name or id."""
    files = {}
    if data.format == "tfrecord":
        for record in all_records(other):
            files[str(record.id)] = files[record.path.name] = record.path
    return {
        files.get(record.path.name, record.path): (name, record.objects)
        for name, split in data.splits.items()
        for record in split.records
    }


def _all_among(objects: Sequence[Object], others: Sequence[Object]) -> bool:
    """Whether each object has one of its class and about its box among the others."""
    by_class = grouped(others, lambda other: other.name)
    boxes = {name: np.array([other.box for other in same]) for name, same in by_class.items()}
    return all(
        instance.name in boxes
        and np.abs(boxes[instance.name] - instance.box).max(axis=1).min() <= _TOLERANCE
        for instance in objects
    )

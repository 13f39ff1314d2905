"""The labelled images of a run: which train, which validate, and under which classes."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from configs.data import Data, Places, is_url, listed
from configs.errors import InputError, some_of
from configs.messages import log
from configs.schema import Params
from configs.task import Task
from dataloader import datasets, fields, holding_out, statistics
from dataloader.checks import crowds, near_copies, problems
from dataloader.formats import coco
from dataloader.reading.folder import split_named, split_of_folder
from dataloader.records import DataSet, Problem, Record, Split
from detection.data import classes, held_out
from modeling.weights.model_folder import Manifest


@dataclass(frozen=True)
class Splits:
    train: Split
    evaluated: dict[str, Split]  # `val` first
    problems: list[Problem]
    classes: Any = "auto"  # what `input.classes` resolves to
    tenth: Split | None = None  # what was held out, where the data has no validation split
    model_labelled: Sequence[Record] = ()  # those of the training images that a teacher labelled

    def manifest(self, task: Task) -> Manifest:
        height, width = np.median(statistics.image_sizes(self.train), axis=0).astype(int).tolist()
        ids, size = self.train.category_ids, (height, width)
        taught = set(map(id, self.model_labelled))
        own = {id(each): each for each in self.train.records if id(each) not in taught}
        tenth = self.tenth.records if self.tenth else ()
        mark = held_out.mark([*own.values()], self.model_labelled, tenth)
        return held_out.MarkedManifest(ids, image_size=size, task=task, mark=mark)

    def fingerprint(self, references: Sequence[str] = ()) -> dict[str, str]:
        """Tells whether a run resumes on the same data, wherever that lies now."""
        named = {"train": self.train, "val": self.evaluated["val"]}
        return {name: held_out.fingerprint(split, references) for name, split in named.items()}


def open_data(
    path: Places, where: Data, strict: bool = False, crowds_as_objects: bool = False
) -> DataSet:
    data = datasets.read(path, where.images, where.format)
    data = crowds.as_objects(data) if crowds_as_objects else data
    problems.report(data, strict)
    return data


def named(paths: Places) -> str:
    """What messages call the data."""
    return " with ".join(listed(paths))


def in_order(data: DataSet) -> list[tuple[str, Split]]:
    return [(name, data.splits[name]) for name in ("train", "val", "test") if name in data.splits]


def files_of(data: DataSet) -> Iterator[Path]:
    """The images and label files that the data was read from."""
    records = [record for split in data.splits.values() for record in split.records]
    yield from {record.label_file for record in records}
    yield from (record.path for record in records)


def for_evaluation(data: DataSet, path: object, name: str | None = None) -> Split:
    """The split of that name; or else `val`, the only split there is, or `test`."""
    name = name or ("val" if "val" in data.splits else "test" if "test" in data.splits else "train")
    if name not in data.splits or not data.splits[name].records:
        have = [each for each, split in data.splits.items() if split.records]
        raise InputError(f"{path} has no images in a split '{name}'. It has: {', '.join(have)}.")
    return data.splits[name]


def read(params: Params, paths: Places, task: Task) -> Splits:
    """Reads the splits, and checks that they have labels for the task's fields."""
    where, strict, path = params.data, params.input.strict, named(paths)
    data = open_data(paths, where, strict, params.input.crowds_as_objects)
    train, val = _train_and_val(data, path)

    def apart(other: str) -> Split:
        more = open_data(other, where, strict, params.input.crowds_as_objects)
        data.problems.extend(more.problems)
        return for_evaluation(more, other)

    val = apart(where.val_path) if where.val_path else val
    if val and not val.class_counts():
        _refuse_unmatched_validation_labels(data.problems)
    tenth = None
    if val is None:
        if len(train.records) < 2:
            raise InputError(f"{path} has one image, too few to hold any out. Give --val_data.")
        train, val = holding_out.tenth(train, params.seed, where.hold_out)
        tenth = val
        log.info("No validation data: %d of the training images are held out.", len(val.records))
    if where.val_path or tenth:  # reading has compared only the data's own splits
        name = "the held-out tenth" if tenth else "val"
        leaks = near_copies.between(train.records, val.records, "train", name)
        data.problems.extend(leaks)
        for line in problems.summarise(leaks):
            log.warning(line)
    if params.eval.val_json_file:
        val = _relabelled(val, params.eval.val_json_file, params.input.crowds_as_objects)
        train = classes.named_after(train, val.category_ids)
    if taken := where.more_val.keys() & {"train", "val", "train_sample"}:
        raise InputError(f"data.more_val: the name '{taken.pop()}' is taken. Choose another.")
    evaluated = {"val": val} | {name: apart(other) for name, other in where.more_val.items()}
    if params.eval.train_samples:
        evaluated["train_sample"] = train.sample(params.eval.train_samples)

    chosen, train = classes.choose(params, train, val, path)
    _require_objects_to_learn(train, chosen.skip_crowd_during_training, path)
    for name, split in evaluated.items():
        sample = split.sample(params.eval.eval_samples)
        evaluated[name] = datasets.with_classes(sample, chosen.renames)
        if cause := _nothing_to_score(split, sample, evaluated[name]):
            more = " It cannot tell the best model." if name == "val" else ""
            log.warning(
                "Nothing can be scored on %s, so its AP will be null: %s%s", name, cause, more
            )
    for field in map(fields.of, task.fields):
        field.check(train.records, f"the training data of {path}")
        field.check(evaluated["val"].records, f"the validation data of {path}")
    sizes = [f"{len(split.records)} {name}" for name, split in evaluated.items()]
    log.info(
        "Data: %s (%s), %d train and %s images; classes: %s",
        *(path, data.format, len(train.records), ", ".join(sizes)),
        some_of(chosen.class_names, 10),
    )
    return Splits(train, evaluated, data.problems, chosen.classes, tenth)


def validation(params: Params) -> Split:
    """The validation data alone."""
    where = params.data
    path = named(paths := where.val_path or where.paths)
    data = open_data(paths, where, params.input.strict, params.input.crowds_as_objects)
    split = (not where.val_path and _tenth(data, path, params)) or for_evaluation(data, path)
    if params.eval.val_json_file:
        split = _relabelled(split, params.eval.val_json_file, params.input.crowds_as_objects)
    return split.sample(params.eval.eval_samples)


def to_score(data: DataSet, path: str, name: str | None, mark: held_out.Mark) -> Split:
    """The split for `detection eval`. Unless named, it is none that the model trained on."""
    split = for_evaluation(data, path, name and (split_named(name) or name))
    chosen = next(each for each in data.splits if data.splits[each] is split)
    is_lone = sum(bool(each.records) for each in data.splits.values()) == 1
    found = held_out.find(split, path, mark) if is_lone and not name else None
    if found and len(found.records) < len(split.records):
        split, chosen = found, f"those that its run held out; --split {chosen} takes all"
    elif not is_lone and chosen != "train":
        held_out.warn_if_trained_on(split, f"the split {chosen}", mark)
    log.info("Evaluating on %d images (%s).", len(split.records), chosen)
    return split


def _require_objects_to_learn(train: Split, skip_crowds: bool, path: object) -> None:
    if skip_crowds and not _has_ordinary_objects(train):
        raise InputError(
            f"{path} has nothing to train on: all {train.class_counts().total()} training objects "
            "are marked as crowds or as difficult, and those are ignored. If they are single "
            "objects, set input.crowds_as_objects=true."
        )


def _refuse_unmatched_validation_labels(found: list[Problem]) -> None:
    """An image without a label file may be background, but not when its labels lie beside it."""
    unmatched = (each for each in found if each.kind in ("missing_image", "ambiguous_image"))
    if lost := [each for each in unmatched if split_of_folder(each.file) == "val"]:
        fault = "The validation images have no objects, because no label file matches one."
        raise InputError(f"{fault} {problems.summarise(lost)[0]}")


def _nothing_to_score(whole: Split, sample: Split, kept: Split) -> str | None:
    """The cause and the remedy. `kept` is the sample of the whole, in the model's classes."""
    if _has_ordinary_objects(kept):
        return None
    if kept.class_counts():
        return f"all its objects are marked as crowds or as difficult. {problems.CROWDS_REMEDY}"
    if present := sample.class_counts():
        return f"input.classes leaves out all its classes, {some_of(present)}. Add one of them."
    if whole.class_counts():
        return "its sample has no objects. Raise eval.eval_samples."
    return f"its {len(whole.records)} images have no objects. Label them, or give --val_data."


def _has_ordinary_objects(split: Split) -> bool:
    return any(not each.crowd for record in split.records for each in record.objects)


def _tenth(data: DataSet, path: object, params: Params) -> Split | None:
    """The tenth that a run on this data holds out; None if the data has a validation split."""
    train, val = _train_and_val(data, path)
    return None if val else holding_out.tenth(train, params.seed, params.data.hold_out)[1]


def _train_and_val(data: DataSet, path: object) -> tuple[Split, Split | None]:
    found = {name: split for name, split in data.splits.items() if split.records}
    if "train" not in found and len(found) > 1:
        others = " and ".join(found)
        raise InputError(f"{path} has no training split, only {others}. Name one file.")
    train = found.pop("train", None) or found.popitem()[1]  # a lone split is all there is to use
    return train, found.get("val")


def _relabelled(split: Split, json_file: str, crowds_as_objects: bool) -> Split:
    if is_url(json_file):
        from detection.storage import buckets

        with tempfile.TemporaryDirectory() as scratch:
            split = coco.relabelled(split, buckets.fetch(json_file, Path(scratch)))
    else:
        split = coco.relabelled(split, Path(json_file))
    return crowds.split_as_objects(split) if crowds_as_objects else split

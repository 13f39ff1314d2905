"""The labelled images of a run: which train, which validate, and under which classes."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from configs.data import Data, Input, Places, is_url, listed
from configs.errors import InputError, log, some_of
from configs.schema import Params
from configs.task import Task
from dataloader import crowds, datasets, identity, problems, splitting, statistics
from dataloader.checks import near_copies
from dataloader.formats import coco
from dataloader.reading.folder import Options, split_named, split_of_folder
from detection.data import provenance
from detection.data.provenance import Provenance, TrainedManifest
from detection.storage import migrations
from detection_fields import fields
from detection_fields.records import DATA_VERSION, DataSet, Id, Problem, Record, Split, without_gc
from modeling.weights.model_folder import Manifest

AGREEMENT = (
    "The validation labels are a model's, so AP is agreement with that model, and not accuracy. "
    "For a real figure, correct about 20 images and give them as --val_data."
)
CORRECT_FIRST = "Correct them in a labelling tool, and give its export."
_UNFIT = "they are model-labelled, or the starting model or the teacher has trained on them"
_ONE_IMAGE = "one image, or copies of one, which is too few to hold any out"


@dataclass(frozen=True)
class Lineage:
    """What decides a run's splits besides its settings. Checkpoints hold it."""

    ancestors: Sequence[Provenance] = ()  # of its starting model and its teacher
    version: int = DATA_VERSION
    hold_out: str = "content"  # what picks the tenth to validate on: content or position

    @classmethod
    def for_new_run(cls, params: Params, ancestors: Sequence[Provenance] = ()) -> Self:
        return cls(ancestors, hold_out=migrations.hold_out_rule(params.data))

    @classmethod
    def from_checkpoint(cls, values: dict[str, Any]) -> Self:
        return cls.from_dict(values["lineage"])

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        ancestors = [Provenance.from_dict(ancestor) for ancestor in stored["ancestors"]]
        return cls(ancestors, stored["version"], stored["hold_out"])

    def as_dict(self) -> dict[str, Any]:
        return vars(self) | {"ancestors": [ancestor.as_dict() for ancestor in self.ancestors]}

    def trained_rows(self, split: Split, path: str | None) -> set[int]:
        """The rows of the images that an ancestor has trained on."""
        return {row for model in self.ancestors for row in model.trained_rows(split, path)}

    def labelled_rows(self, split: Split) -> set[int]:
        """The rows of the images that an ancestor's run had people's labels for."""
        return {row for model in self.ancestors for row in model.labelled_rows(split.records)}


@dataclass(frozen=True)
class Splits:
    train: Split
    evaluated: dict[str, Split]  # `val` first
    problems: list[Problem]
    classes: Any = "auto"  # what `input.classes` resolves to
    rotated_boxes: str = "auto"  # and `data.rotated_boxes`
    tenth: Split | None = None  # what was held out, where the data has no validation split
    scored: Sequence[Record] = ()  # all of every validation and test split, evaluated or not
    lineage: Lineage = field(default_factory=Lineage)
    is_trained_on: bool = True

    @property
    def is_agreement(self) -> bool:
        return bool(self.evaluated["val"].model_labelled_rows())

    @without_gc()
    def manifest(self, task: Task) -> Manifest:
        height, width = np.median(statistics.image_sizes(self.train), axis=0).astype(int).tolist()
        ids, size = self.train.category_ids, (height, width)
        if not self.is_trained_on:
            return Manifest(ids, image_size=size, task=task)
        tenth = self.tenth.records if self.tenth else ()
        seen = Provenance.from_run(self.train.records, self.scored, tenth, self.lineage.ancestors)
        return TrainedManifest(ids, image_size=size, task=task, provenance=seen)

    @without_gc()
    def fingerprint(self, task: Task | None = None) -> dict[str, str]:
        """Tells whether a run resumes on the same data, wherever that lies now."""
        found = {}
        for name, split in {"train": self.train, "val": self.evaluated["val"]}.items():
            found[name] = provenance.label_fingerprint(split, task)
            found[f"{name} image or mask"] = provenance.content_fingerprint(split, task)
        return found


def open_data(
    path: Places,
    where: Data,
    strict: bool = False,
    crowds_as_objects: bool = False,
    version: int = DATA_VERSION,
    is_further: bool = False,
) -> DataSet:
    options = Options.from_settings(where, version)
    data = datasets.read(path, where.images, where.format, options, is_further=is_further)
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
        have = [key for key, split in data.splits.items() if split.records]
        raise InputError(f"{path} has no images in a split '{name}'. It has: {', '.join(have)}.")
    return data.splits[name]


@without_gc()
def read(
    params: Params,
    paths: Places,
    task: Task,
    lineage: Lineage | None = None,
    is_trained_on: bool = True,
) -> Splits:
    """Reads the splits, and checks that they have labels for the task's fields.

    Unless it `is_trained_on`, the training split gives only classes and sizes, and may be scored.
    """
    where, path = params.data, named(paths)
    lineage = lineage or Lineage.for_new_run(params)
    if taken := where.more_val.keys() & {"train", "val", "train_sample"}:
        raise InputError(f"data.more_val: the name '{taken.pop()}' is taken. Choose another.")
    options = params.input.strict, params.input.crowds_as_objects, lineage.version
    data = open_data(paths, where, *options)
    if where.rotated_boxes == "auto" and lineage.version > 1:
        where = where.replace({"rotated_boxes": data.rotated_boxes})
    train, scored = _own_splits(data, path)
    if where.fold and "val" in scored:
        train = splitting.pooled(train, scored.pop("val"))
    apart = ({"val": where.val_path} if where.val_path else {}) | where.more_val
    for name, other in apart.items():
        more = open_data(other, where, *options, is_further=True)
        data.problems.extend(more.problems)
        if name in scored:  # it is no longer evaluated, but stays out of training
            scored[f"the data's own {name}"] = scored[name]
        scored[name] = for_evaluation(more, other)
    if "val" in scored and not scored["val"].class_counts():
        _refuse_unmatched_validation_labels(data.problems)
    reserved = [record for split in scored.values() for record in split.records]
    tenth = None
    if is_trained_on:
        train, scored, tenth = _divide(train, scored, params, lineage, path)

    evaluated = {name: scored[name] for name in ("val", *where.more_val) if name in scored}
    for name, split in evaluated.items():
        # Reading has compared the data's own splits.
        if is_trained_on and (name in apart or (tenth and name == "val")):
            shown = "the held-out tenth" if tenth and name == "val" else name
            alike = near_copies.find_near_copies(train.records, split.records, "train", shown)
            data.problems.extend(alike)
            for line in problems.summarise(alike):
                log.warning(line)
        evaluated[name] = with_near_copies_marked(split, data.problems)
    if params.eval.val_json_file:
        val = _relabelled(evaluated["val"], params, Options.from_settings(where, lineage.version))
        both = {"train": _with_class_names(train, val.category_ids), "val": val}
        train, evaluated["val"] = crowds.with_dont_care_ignored(both, lineage.version).values()
    val = evaluated["val"]
    if params.eval.train_samples:
        evaluated["train_sample"] = train.sample(params.eval.train_samples)

    chosen, train = _choose_classes(params, train, val, path)
    _require_objects_to_learn(train, chosen.skip_crowd_during_training, path)
    for name, split in evaluated.items():
        sample = split.sample(params.eval.eval_samples)
        evaluated[name] = datasets.with_classes(sample, chosen.renames)
        if cause := _nothing_to_score(split, sample, evaluated[name]):
            cause += " It cannot tell the best model." if name == "val" else ""
            log.warning("Nothing can be scored on %s, so its AP will be null: %s", name, cause)
    for kind in fields.for_task(task):
        kind.check(train.records, f"the training data of {path}")
        kind.check(evaluated["val"].records, f"the validation data of {path}")
    sizes = [f"{len(split.records)} {name}" for name, split in evaluated.items()]
    log.info(
        "Data: %s (%s), %d train and %s images; classes: %s",
        *(path, data.format, len(train.records), ", ".join(sizes)),
        some_of(chosen.class_names, 10),
    )
    reserved += tenth.records if tenth else ()
    found = chosen.classes, where.rotated_boxes
    return Splits(train, evaluated, data.problems, *found, tenth, reserved, lineage, is_trained_on)


def _divide(
    train: Split, scored: dict[str, Split], params: Params, lineage: Lineage, path: str
) -> tuple[Split, dict[str, Split], Split | None]:
    """The training split, the scored ones with `val` first, and the tenth if one is held out."""
    splits = (train, *scored.values())
    by_people = any(not record.is_model_labelled for split in splits for record in split.records)

    def unfit_rows(split: Split, origin: str | None = None) -> set[int]:
        if lineage.version < 2:
            return set()
        model_labelled = split.model_labelled_rows() if by_people else set()
        return model_labelled | lineage.trained_rows(split, origin)

    if lineage.version > 1:
        fit = {}
        for name in scored:
            if rows := unfit_rows(scored[name]):
                log.info("%d images are left out of %s, since %s.", len(rows), name, _UNFIT)
            if len(rows) < len(scored[name].records):
                fit[name] = scored[name].without(rows)
        train, scored = splitting.without_leaks(train, fit)
    tenth = None
    if "val" not in scored:
        barred = unfit_rows(train, path)
        preferred = lineage.labelled_rows(train)
        rule = params.seed, lineage.hold_out, barred, preferred - barred, lineage.version
        if fold := params.data.fold:
            train, tenth = splitting.hold_out_fold(train, params.seed, fold, barred)
        else:
            train, tenth = splitting.hold_out_tenth(train, *rule)
        if tenth.records and lineage.version > 1:
            train = train.without(identity.copies(train.records, of=tenth.records))
        if not (train.records and tenth.records):
            fault = f"no image to hold out, since {_UNFIT}" if barred else _ONE_IMAGE
            raise InputError(f"{path} has {fault}. Give other labelled images as --val_data.")
        scored = {"val": tenth} | scored
        reason = f"Fold {fold}" if fold else "No validation data"
        log.info("%s: %d of the training images are held out.", reason, len(tenth.records))
    if scored["val"].model_labelled_rows():
        log.warning(AGREEMENT)
    return train, scored, tenth


def with_near_copies_marked(split: Split, found: Sequence[Problem]) -> Split:
    """Marks the images of which these problems name a near copy, for the metrics without them."""
    alike = {problem.file for problem in found if problem.kind == "near_copy"}
    marked = (
        replace(record, has_near_copy=True) if record.path in alike else record
        for record in split.records
    )
    return split.with_records([*marked])


def validation(params: Params, lineage: Lineage) -> Split:
    """The validation data alone."""
    where = params.data
    if not where.val_path or (where.path and os.path.exists(where.path)):
        return read(params, where.paths, Task(), lineage).evaluated["val"]
    options = where, params.input.strict, params.input.crowds_as_objects, lineage.version
    split = for_evaluation(open_data(where.val_path, *options, is_further=True), where.val_path)
    if params.eval.val_json_file:
        split = _relabelled(split, params, Options.from_settings(where, lineage.version))
        split = crowds.with_dont_care_ignored({"val": split}, lineage.version)["val"]
    return split.sample(params.eval.eval_samples)


def to_score(data: DataSet, path: str, name: str | None, models: Sequence[Provenance]) -> Split:
    """The images on which a command scores these models: none that any of them has trained on.

    Only `--split train` takes those too. Images with a model's own labels are never scored.
    """
    name = name and (split_named(name) or name)
    present = [key for key, split in data.splits.items() if split.records]
    split = for_evaluation(data, path, None if name == "train" and name not in present else name)
    chosen = next(key for key in data.splits if data.splits[key] is split)
    if chosen == "train" and not name and any(model.is_lost for model in models):
        raise InputError(
            f"{path} has no validation split, and an export does not tell which images it has "
            "trained on, except in the folder that it was written to. Score it there, or give "
            "--split train to score every image."
        )
    model_labelled, seen = split.model_labelled_rows(), set[int]()
    for model in models if name != "train" else ():
        if chosen != "train" and "train" in present:
            model = model.with_training_split(data.splits["train"])
        seen |= model.trained_rows(split, path if len(present) == 1 else None)
    if len(models) == len(present) == 1 and not name:
        if held_out := models[0].held_out_rows(split, path):
            seen |= set(range(len(split.records))) - held_out
            chosen = "those that its run held out; --split train takes all"
        if held_out and (lost := len(wanted := models[0].held_out or ()) - len(held_out)) > 0:
            log.warning("%s lacks %d of the %d images that were held out.", path, lost, len(wanted))
    if seen and chosen in present:
        chosen += f", without {len(seen)} that a model has trained on"
    if len(model_labelled) == len(split.records):
        raise InputError(f"The labels of {path} are a model's. {CORRECT_FIRST}")
    if len(model_labelled | seen) == len(split.records):
        fault = f"Every image of {path} that could be scored is a training image of a model"
        raise InputError(f"{fault}. Give other images, or --split train to score these anyway.")
    if model_labelled:
        chosen += f", without {len(model_labelled)} that are model-labelled"
    split = with_near_copies_marked(split.without(model_labelled | seen), data.problems)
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
    unmatched = (
        problem for problem in found if problem.kind in ("missing_image", "ambiguous_image")
    )
    if lost := [problem for problem in unmatched if split_of_folder(problem.file) == "val"]:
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
    return any(not instance.crowd for record in split.records for instance in record.objects)


def _own_splits(data: DataSet, path: object) -> tuple[Split, dict[str, Split]]:
    """The training split, and the others."""
    found = {name: split for name, split in data.splits.items() if split.records}
    if "train" not in found and len(found) > 1:
        others = " and ".join(found)
        raise InputError(f"{path} has no training split, only {others}. Name one file.")
    train = found.pop("train", None) or found.popitem()[1]  # a lone split is all there is to use
    return train, found


def _relabelled(split: Split, params: Params, options: Options) -> Split:
    if is_url(json_file := params.eval.val_json_file):
        from detection.storage import buckets

        with tempfile.TemporaryDirectory() as scratch:
            split = coco.relabelled(split, buckets.fetch(json_file, Path(scratch)), options)
    else:
        split = coco.relabelled(split, Path(json_file), options)
    return crowds.split_as_objects(split) if params.input.crowds_as_objects else split


def _choose_classes(params: Params, train: Split, val: Split, path: object) -> tuple[Input, Split]:
    """The input settings with `classes` resolved, and the training split under those classes."""
    declared = list(train.category_ids | val.category_ids)
    if not declared:
        raise InputError(f"{path} has no objects to train on. Label some first.")
    settings, expected, asked = params.input, declared, params.architecture.num_classes
    if settings.classes == "auto":
        ids = _numbered_classes(val.category_ids | train.category_ids, asked)
        train = Split(train.records, ids or train.category_ids)
        settings = settings.replace({"classes": list(ids or declared)})
    else:
        expected = settings.class_names
    train = datasets.with_classes(train, settings.renames)

    if not (counts := train.class_counts()):
        raise InputError(
            f"{path} has no objects to train on. Its classes are {some_of(declared, 10)}: "
            "check input.classes, and that the training images are labelled."
        )
    if left_out := [name for name in declared if name not in settings.renames]:
        log.info("input.classes leaves out: %s", some_of(left_out, 10))
    if absent := [name for name in expected if name not in counts]:
        log.warning("No training objects, so nothing to learn from, for: %s", some_of(absent, 10))
    if asked not in ("auto", (count := len(settings.class_names)) + 1):
        raise InputError(
            f"architecture.num_classes is {asked}, but {count} classes and the background make "
            f"{count + 1}. Set it to auto, or list input.classes."
        )
    return settings, train


def _with_class_names(split: Split, category_ids: dict[str, Id]) -> Split:
    """TFRecords may only number their classes. Then they take the names of those numbers."""
    if any(name != str(id_) for name, id_ in split.category_ids.items()):
        return split
    names = {str(id_): name for name, id_ in category_ids.items()}
    renames = {number: names.get(number, number) for number in split.category_ids}
    return datasets.with_classes(split, renames)


def _numbered_classes(category_ids: dict[str, Id], num_classes: int | str) -> dict[str, Id] | None:
    """Given a number of classes, class k is the category of id k, as the legacy code has it."""
    names = {id_: name for name, id_ in category_ids.items()}
    if isinstance(num_classes, str) or len(names) < len(category_ids):
        return None
    if not names.keys() <= set(range(1, num_classes)):
        return None
    return {names.get(id_, f"unused {id_}"): id_ for id_ in range(1, num_classes)}

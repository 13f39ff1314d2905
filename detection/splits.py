"""The labelled images of a run: which train, which validate, and under which classes."""

import hashlib
import logging
from dataclasses import dataclass
from pathlib import Path

from configs.errors import InputError, some_of
from configs.schema import Params
from dataloader import datasets, problems
from dataloader.records import DataSet, Split

log = logging.getLogger("detection")


@dataclass(frozen=True)
class Splits:
    train: Split
    evaluated: dict[str, Split]  # `val` first

    def fingerprint(self) -> dict[str, str]:
        """Tells whether a run resumes on the same data, wherever that lies now."""
        prints = {}
        for name, split in (("train", self.train), ("val", self.evaluated["val"])):
            digest = hashlib.sha256()
            for record in split.records:
                labels = [(each.name, each.box, each.crowd, each.mask) for each in record.objects]
                digest.update(repr((record.path.name, record.path.stat().st_size, labels)).encode())
            objects = sum(len(record.objects) for record in split.records)
            prints[name] = (
                f"{len(split.records)} images, {objects} objects, {digest.hexdigest()[:8]}"
            )
        return prints


def open_data(path: str | Path, images: str | Path | None, strict: bool) -> DataSet:
    data = datasets.read(Path(path).expanduser(), Path(images).expanduser() if images else None)
    problems.report(data, strict)
    return data


def for_evaluation(data: DataSet, path: object, name: str | None = None) -> Split:
    """The split of that name; or else `val`, the only split there is, or `test`."""
    name = name or ("val" if "val" in data.splits else "test" if "test" in data.splits else "train")
    if name not in data.splits or not data.splits[name].records:
        have = [each for each, split in data.splits.items() if split.records]
        raise InputError(f"{path} has no images in a split '{name}'. It has: {', '.join(have)}.")
    return data.splits[name]


def read(params: Params, path: str | Path) -> tuple[Splits, Params]:
    """The splits, and the settings with `input.classes` resolved."""
    where, strict = params.data, params.input.strict
    data = open_data(path, where.images, strict)
    found = {name: split for name, split in data.splits.items() if split.records}
    if "train" not in found and len(found) > 1:
        raise InputError(
            f"{path} has no training split, only {' and '.join(found)}. Name one file."
        )
    train = found.pop("train", None) or found.popitem()[1]  # a lone split is all there is to use

    def apart(other: str) -> Split:
        return for_evaluation(open_data(other, where.images, strict), other)

    val = apart(where.val_path) if where.val_path else found.get("val")
    if val is None:
        if len(train.records) < 2:
            raise InputError(f"{path} has one image, too few to hold any out. Give --val_data.")
        train, val = datasets.hold_out(train, params.seed)
        log.info("No validation data: %d of the training images are held out.", len(val.records))
    if taken := where.more_val.keys() & {"train", "val", "train_sample"}:
        raise InputError(f"data.more_val: the name '{taken.pop()}' is taken. Choose another.")
    evaluated = {"val": val} | {name: apart(other) for name, other in where.more_val.items()}
    if params.eval.train_samples:
        evaluated["train_sample"] = train.sample(params.eval.train_samples)

    names = list(train.category_ids | val.category_ids)
    if params.input.classes == "auto" and names:
        params = params.replace({"input.classes": names})
    renames = params.input.renames if names else {}
    splits = Splits(
        datasets.with_classes(train, renames),
        {
            name: datasets.with_classes(split.sample(params.eval.eval_samples), renames)
            for name, split in evaluated.items()
        },
    )
    _check_classes(splits, names, renames, path)
    for name, split in (("training", splits.train), ("validation", splits.evaluated["val"])):
        objects = [each for record in split.records for each in record.objects]
        if params.mask_crop_size and objects and not any(each.mask for each in objects):
            raise InputError(
                f"The {name} data of {path} has no masks. To train on its boxes, set "
                "architecture.include_mask=false, or use faster_rcnn.yaml."
            )
    sizes = [f"{len(split.records)} {name}" for name, split in splits.evaluated.items()]
    log.info(
        "Data: %s (%s), %d train and %s images; classes: %s",
        *(path, data.format, len(train.records), ", ".join(sizes)),
        some_of(params.input.class_names, 10),
    )
    return splits, params


def _check_classes(splits: Splits, names: list[str], renames: dict[str, str], path: object) -> None:
    trained = datasets.class_counts(splits.train)
    if not trained:
        hint = f"Its classes are {some_of(names, 10)}: check input.classes." if names else ""
        raise InputError(f"{path} has no objects to train on. {hint or 'Label some first.'}")
    if left_out := [name for name in names if name not in renames]:
        log.info("input.classes leaves out: %s", some_of(left_out, 10))
    if absent := [name for name in splits.train.category_ids if name not in trained]:
        log.warning("No training objects, so nothing to learn from, for: %s", some_of(absent, 10))

"""Opens a data set of any format, and shapes its splits and classes for a run."""

import importlib
import pkgutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from configs.errors import InputError
from dataloader import checks, formats, images
from dataloader.folder import Folder
from dataloader.records import DataSet, Id, Split


def read(path: Path, images_dir: Path | None = None) -> DataSet:
    folder = Folder(path, images_dir)
    names = [module.name for module in pkgutil.iter_modules(formats.__path__)]
    readers = [importlib.import_module(f"{formats.__name__}.{name}") for name in names]
    found = [data for reader in readers if (data := reader.read(folder))]
    if not found:
        holds = "images but no labels" if folder.files(*images.SUFFIXES) else "no labelled images"
        raise InputError(
            f"{path} holds {holds}. Give a folder or annotation file in one of these formats: "
            f"{', '.join(names)}."
        )
    if len(found) > 1:
        raise InputError(
            f"{path} holds labels in several formats: {', '.join(each.format for each in found)}. "
            "Give --data the folder or file of one, and --images the images' folder."
        )
    if not any(split.records for split in found[0].splits.values()):
        raise InputError(f"{path}: the labels list no images. Export them again.")
    return checks.checked(_with_distinct_ids(found[0]))


def hold_out(split: Split, seed: int) -> tuple[Split, Split]:
    """Parts a split into nine tenths and one tenth."""
    count = len(split.records)
    held = set(np.random.default_rng(seed).permutation(count)[: max(1, round(count / 10))].tolist())
    return (
        split.with_records([each for row, each in enumerate(split.records) if row not in held]),
        split.with_records([each for row, each in enumerate(split.records) if row in held]),
    )


def with_classes(split: Split, renames: dict[str, str]) -> Split:
    """Keeps the classes in `renames`, under their new names and their ids in this split.

    A merged class has the id of its first part. A class that the split lacks gets an unused id.
    """
    ids: dict[str, Id] = {}
    for name, id_ in split.category_ids.items():
        if name in renames:
            ids.setdefault(renames[name], id_)
    highest = max((id_ for id_ in split.category_ids.values() if isinstance(id_, int)), default=0)
    names = list(dict.fromkeys(renames.values()))
    absent = [name for name in names if name not in ids]
    ids |= {name: highest + 1 + index for index, name in enumerate(absent)}
    records = split.records
    if any(renames.get(name) != name for name in split.category_ids):
        records = [
            replace(
                record,
                objects=tuple(
                    replace(each, name=renames[each.name])
                    for each in record.objects
                    if each.name in renames
                ),
            )
            for record in records
        ]
    return Split(records, {name: ids[name] for name in names})


def class_counts(split: Split) -> Counter[str]:
    return Counter(each.name for record in split.records for each in record.objects)


def _with_distinct_ids(data: DataSet) -> DataSet:
    """Where ids are file names, two folders can hold the same one: those take their path."""
    splits = {}
    for name, split in data.splits.items():
        uses = Counter(record.id for record in split.records)
        splits[name] = split.with_records(
            [
                replace(each, id=str(each.path)) if uses[each.id] > 1 else each
                for each in split.records
            ]
        )
    return replace(data, splits=splits)

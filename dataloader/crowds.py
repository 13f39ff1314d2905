"""Crowds and ignore regions, in which a detection counts as neither right nor wrong."""

from collections.abc import Iterable
from dataclasses import replace

from configs.errors import log
from dataloader.reading.reader import map_records
from detection_fields.records import DataSet, Object, Record, Split


def as_objects(data: DataSet) -> DataSet:
    """The data as `input.crowds_as_objects` reads it."""
    kinds = "all_crowds", "many_crowds"
    problems = [problem for problem in data.problems if problem.kind not in kinds]
    return replace(map_records(_without_crowd_flags, data), problems=problems)


def split_as_objects(split: Split) -> Split:
    return split.with_records([_without_crowd_flags(record) for record in split.records])


def is_dont_care(name: str) -> bool:
    """KITTI's name for an ignore region, which other data sets and converted labels use too."""
    return name.casefold() == "dontcare"


def with_dont_care_ignored(splits: dict[str, Split], version: int) -> dict[str, Split]:
    """Ignore regions take that class's place, unless a run began with it under data version 1."""
    declared = {name for split in splits.values() for name in split.category_ids}
    if version < 2 or not (names := set(filter(is_dont_care, declared))):
        return splits
    log.info("%s marks regions to ignore. To learn it as a class, rename it.", min(names))
    return {name: _with_classes_ignored(split, names) for name, split in splits.items()}


def _with_classes_ignored(split: Split, names: set[str]) -> Split:
    """The other classes keep their ids."""

    def moved(record: Record) -> Record:
        objects = tuple(each for each in record.objects if each.name not in names)
        regions = (each for each in record.objects if each.name in names)
        return replace(record, objects=objects, ignored=(*record.ignored, *regions))

    ids = {name: id_ for name, id_ in split.category_ids.items() if name not in names}
    return Split([*map(moved, split.records)], ids)


def with_ignored(record: Record, names: Iterable[str]) -> tuple[Object, ...]:
    """The record's objects, and then each ignore region as a crowd of each of these classes."""
    if not record.ignored:
        return record.objects
    crowds = (replace(region, name=name, crowd=True) for name in names for region in record.ignored)
    return (*record.objects, *crowds)


def _without_crowd_flags(record: Record) -> Record:
    objects = (
        replace(instance, crowd=False) if instance.crowd else instance
        for instance in record.objects
    )
    return replace(record, objects=tuple(objects))

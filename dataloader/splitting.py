"""Keeps training images apart from scored ones, and holds out a tenth of them, or a fold."""

import hashlib
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from configs.errors import InputError, log
from dataloader import identity
from dataloader.checks import near_copies
from dataloader.reading.folder import grouped
from detection_fields.records import DATA_VERSION, DataSet, Split

_SHARE = 0.1
_AT_MOST = 1 / 3  # the largest share to hold out, so that a long clip stays in training


def without_leaks(train: Split, scored: dict[str, Split]) -> tuple[Split, dict[str, Split]]:
    """Leaves out of training every image that is in a scored split, or shares a source with one.

    A split that would leave nothing to train on is no split of its own, and is not returned. If it
    is `val`, its other images join the training images, so that a tenth of all can be held out.
    """
    kept = {}
    for name, split in sorted(scored.items(), key=lambda item: item[0] != "val"):
        leaks = identity.copies(train.records, of=split.records)
        if len(leaks) < len(train.records):
            if leaks:
                log.info(
                    "%d images are left out of training, since %s has them or their source.",
                    len(leaks),
                    name,
                )
            train, kept[name] = train.without(leaks), split
            continue
        log.warning(
            "Every training image, or its source, is in %s, so that split is not used as one.", name
        )
        if name == "val":
            train = pooled(train, split)
    return train, kept


def pooled(train: Split, val: Split) -> Split:
    """The images of both, each once."""
    others = val.without(identity.repeats(val.records, of=train.records)).records
    taken = {record.id for record in train.records}
    others = [
        replace(record, id=str(record.path)) if record.id in taken else record for record in others
    ]
    return Split([*train.records, *others], val.category_ids | train.category_ids)


def as_trained_on(data: DataSet) -> DataSet:
    """The data set's own splits as a run would use them."""
    if not (train := data.splits.get("train")) or not train.records:
        return data
    scored = {name: split for name, split in data.splits.items() if name != "train"}
    train, scored = without_leaks(train, scored)
    return replace(data, splits={"train": train} | scored)


def hold_out_tenth(
    split: Split,
    seed: int,
    rule: str,
    barred: Collection[int] = (),
    preferred: Collection[int] = (),
    version: int = DATA_VERSION,
) -> tuple[Split, Split]:
    """The training images and the held-out ones. `rule` is `content` or `position`.

    No `barred` row is held out, so there may be none. The `preferred` rows are held out first.
    """
    count = len(split.records)
    if rule == "position":
        order = [row for row in np.random.default_rng(seed).permutation(count) if row not in barred]
        held_out = set(order[: max(1, round(count / 10))])
    else:
        held_out = _by_content(split, seed, barred, preferred, version)
    return split.without(held_out), split.without(set(range(count)) - held_out)


def hold_out_fold(
    split: Split, seed: int, fold: str, barred: Collection[int] = ()
) -> tuple[Split, Split]:
    """The training images, and those of the fold `K/N`. Similar images share a fold."""
    number, count = map(int, fold.split("/"))
    groups, checksums = _groups(split, DATA_VERSION), _checksums(split)
    groups = [kept for rows in groups if (kept := [row for row in rows if row not in barred])]
    if len(groups) < count:
        fault = f"The data has {len(groups)} distinct scenes to validate on"
        raise InputError(f"{fault}, which is too few for --fold {fold}. Give fewer folds.")
    folds: list[set[int]] = [set() for _ in range(count)]
    for rows in sorted(groups, key=lambda rows: (-len(rows), _draw(seed, rows, checksums))):
        min(folds, key=len).update(rows)
    held_out = folds[number - 1]
    return split.without(held_out), split.without(set(range(len(checksums))) - held_out)


def _by_content(
    split: Split, seed: int, barred: Collection[int], preferred: Collection[int], version: int
) -> set[int]:
    """Assigns each group of similar images by its hash, so renaming or adding images moves none."""
    groups = _groups(split, version)
    if len(groups) < 2:
        return set()
    checksums = _checksums(split)

    def hashed(rows: list[int]) -> float:
        return 0 if any(row in preferred for row in rows) else _draw(seed, rows, checksums)

    groups = [kept for rows in groups if (kept := [row for row in rows if row not in barred])]
    chosen = [rows for rows in groups if hashed(rows) < _SHARE]
    held_out, limit = set[int](), _AT_MOST * len(split.records)
    for rows in sorted(chosen, key=lambda rows: (len(rows), hashed(rows))):
        if len(held_out) + len(rows) <= limit:
            held_out.update(rows)
    # If no group was chosen, take the one of the lowest hash that fits, or else the smallest.
    fallback = min(groups, key=lambda rows: (max(len(rows), limit), hashed(rows)), default=[])
    return held_out or set(fallback)


def _groups(split: Split, version: int) -> list[list[int]]:
    """The rows of each scene. A single one is divided; AP_without_near_copies shows the effect."""
    sources = _same_source(split) if version > 1 else [[row] for row in range(len(split.records))]
    scenes = near_copies.scenes(split.records, sources)
    return scenes if len(scenes) > 1 else sources


def _checksums(split: Split) -> list[str]:
    pairs = zip(split.records, identity.checksums(split.records), strict=True)
    return [identity.name_checksum(record) if record.stored else own for record, own in pairs]


def _draw(seed: int, rows: list[int], checksums: list[str]) -> float:
    """A number in [0, 1) that depends only on the seed and the group's content."""
    digest = hashlib.sha256(f"{seed} {min(checksums[row] for row in rows)}".encode()).digest()
    return int.from_bytes(digest[:6]) / 2**48


def _same_source(split: Split) -> list[list[int]]:
    """Groups the rows that are the same image, or copies of one source."""
    pairs = zip(split.records, identity.checksums(split.records), strict=True)
    keys = [
        identity.source(record) or record.pixel_checksum or checksum for record, checksum in pairs
    ]
    return list(grouped(range(len(keys)), keys.__getitem__).values())

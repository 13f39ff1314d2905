"""Parts a split into training images and about a tenth to validate on."""

import hashlib

import numpy as np

from dataloader import contents
from dataloader.checks import near_copies
from dataloader.records import Split

_SHARE = 0.1
_AT_MOST = 1 / 3  # of the images; a long clip that draws validation would starve training


def tenth(split: Split, seed: int, rule: str) -> tuple[Split, Split]:
    """The training images and the held-out ones. `rule` is a value of `data.hold_out`."""
    held_out = (_by_position if rule == "position" else _by_content)(split, seed)
    train = [record for row, record in enumerate(split.records) if row not in held_out]
    val = [record for row, record in enumerate(split.records) if row in held_out]
    return split.with_records(train), split.with_records(val)


def _by_position(split: Split, seed: int) -> set[int]:
    count = len(split.records)
    return set(np.random.default_rng(seed).permutation(count)[: max(1, round(count / 10))])


def _by_content(split: Split, seed: int) -> set[int]:
    """Each scene draws its own lot, so neither its name nor any other image can move it."""
    checksums, scenes = contents.checksums(split.records), near_copies.scenes(split.records)
    if len(scenes) == 1:  # it must be parted anyway, and the run warns of the near copies
        scenes = [[row] for row in range(len(checksums))]

    def lot(rows: list[int]) -> float:
        drawn = hashlib.sha256(f"{seed} {min(checksums[row] for row in rows)}".encode())
        return int.from_bytes(drawn.digest()[:6]) / 2**48

    room = _AT_MOST * len(checksums)
    drawn = sorted((rows for rows in scenes if lot(rows) < _SHARE), key=lambda x: (len(x), lot(x)))
    ends = np.cumsum([len(rows) for rows in drawn])
    held_out = {row for rows, end in zip(drawn, ends, strict=True) if end <= room for row in rows}
    return held_out or set(min(scenes, key=lambda rows: (max(len(rows), room), lot(rows))))

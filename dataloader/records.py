"""The one form that every format is read into."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

Id = int | str
Segmentation = list[list[float]] | dict[str, Any]  # COCO's polygons, RLE or uncompressed RLE


@dataclass(frozen=True, slots=True)
class Object:
    name: str
    box: tuple[float, float, float, float]  # y0 x0 y1 x1, in pixels of the image as displayed
    crowd: bool = False  # also VOC's `difficult`: neither to be found nor an error to find
    mask: Segmentation | None = None
    area: float | None = None  # what COCO's size ranges go by; None is the box's


@dataclass(frozen=True, slots=True)
class Record:
    """One image and its objects."""

    id: Id
    path: Path
    height: int  # 0 where the labels do not say and the image has not been checked yet
    width: int
    objects: tuple[Object, ...]
    label_file: Path

    @property
    def boxes(self) -> np.ndarray:
        return np.array([each.box for each in self.objects], np.float32).reshape(-1, 4)


@dataclass(frozen=True)
class Split:
    records: Sequence[Record]
    category_ids: dict[str, Id]  # every class that the labels declare, by name

    def with_records(self, records: Sequence[Record]) -> Self:
        return replace(self, records=records)

    def sample(self, count: int | None) -> Self:
        """At most `count` records, evenly spread, and the same ones every time."""
        if count is None or count >= len(self.records):
            return self
        return self.with_records(
            [self.records[i * len(self.records) // count] for i in range(count)]
        )


@dataclass(frozen=True)
class Problem:
    kind: str  # a key of `problems.KINDS`
    file: Path
    message: str


@dataclass(frozen=True)
class DataSet:
    format: str
    splits: dict[str, Split]  # by `train`, `val` and `test`
    problems: list[Problem] = field(default_factory=list)

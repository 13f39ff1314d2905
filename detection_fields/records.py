"""The one form that every format is read into."""

import contextlib
import functools
import gc
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from configs.data import RGB, Layout

# Counts the changes in how labels are read and split. A run resumes by the version it began on.
DATA_VERSION = 2

Id = int | str
Stored = Callable[[], np.ndarray]  # reads pixels that lie within some larger file
Segmentation = list[list[float]] | dict[str, Any] | Stored  # COCO's polygons or either RLE


@contextlib.contextmanager
def without_gc() -> Iterator[None]:
    """For making labels by the million, which Python's cycle collector would scan over and over."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def plain_id(value: Any) -> Any:
    """An id saved as "7" is the id 7. Any other text, "007" too, stays as it is."""
    is_number = isinstance(value, str) and value.isdecimal() and str(int(value)) == value
    return int(value) if is_number else value


@dataclass(frozen=True)
class Skeleton:
    """What an object's keypoints are. Points are counted from 0."""

    names: tuple[str, ...]  # distinct; "1", "2" and so on where the labels name none
    edges: tuple[tuple[int, int], ...] = ()  # the pairs of points that a line joins
    flip: tuple[int, ...] | None = None  # each point's mirror image, if the labels say


@dataclass(frozen=True, slots=True)
class Object:
    name: str
    box: tuple[float, float, float, float]  # y0 x0 y1 x1, in pixels of the image as displayed
    crowd: bool = False  # also VOC's `difficult`: neither to be found nor an error to find
    mask: Segmentation | None = None
    area: float | None = None  # None is the box's
    extra: dict[str, Any] | None = None  # the annotation's other keys, which a field may read
    skeleton: Skeleton | None = None  # of the x, y and visibility in `extra["keypoints"]`

    @property
    def size(self) -> float:
        """The area that COCO's size ranges go by."""
        y0, x0, y1, x1 = self.box
        return (x1 - x0) * (y1 - y0) if self.area is None else self.area


@dataclass(frozen=True, slots=True)
class Record:
    """One image and its objects."""

    id: Id
    path: Path
    height: int  # 0 where the labels do not say and the image has not been checked yet
    width: int
    objects: tuple[Object, ...]
    label_file: Path
    stored: Stored | None = None  # where the image is no file of its own, and `path` only a name
    written: str = field(default="", compare=False)  # what the labels call the image
    ignored: tuple[Object, ...] = ()  # regions that are a crowd of every class
    thumbnail: bytes = field(default=b"", compare=False, repr=False)  # if it was decoded
    pixel_checksum: str = field(default="", compare=False)  # likewise
    layout: Layout = field(default=RGB, compare=False)  # once its header has been read
    stored_checksum: str = field(default="", compare=False)  # of the bytes that `stored` reads
    is_model_labelled: bool = False  # whether no person has corrected a model's labels of it
    may_be_untouched: bool = field(default=False, compare=False)  # its tool lists such images too
    labelled_classes: frozenset[str] | None = None  # the only ones that were looked for in it
    has_near_copy: bool = field(default=False, compare=False)  # among the training images

    @classmethod
    def named(
        cls, id_: Id, written: str, size: Sequence[int], objects: Iterable[Object], label_file: Path
    ) -> Self:
        """A record whose image `matching.locate` has yet to find. `size` is height and width."""
        path = label_file.parent / written
        return cls(id_, path, size[0], size[1], tuple(objects), label_file, written=written)

    @property
    def boxes(self) -> np.ndarray:
        return np.array([instance.box for instance in self.objects], np.float32).reshape(-1, 4)


@dataclass(frozen=True)
class Split:
    records: Sequence[Record]
    category_ids: dict[str, Id]  # every class that the labels declare, by name

    @functools.cached_property
    def box_sides(self) -> np.ndarray:
        """[objects, 2], height and width. Choosing a run's settings asks for them many times."""
        boxes = (instance.box for record in self.records for instance in record.objects)
        return np.array([(y1 - y0, x1 - x0) for y0, x0, y1, x1 in boxes], float).reshape(-1, 2)

    def with_records(self, records: Sequence[Record]) -> Self:
        return replace(self, records=records)

    def without(self, rows: Container[int]) -> Self:
        kept = [record for row, record in enumerate(self.records) if row not in rows]
        return self.with_records(kept)

    def model_labelled_rows(self) -> set[int]:
        return {row for row, record in enumerate(self.records) if record.is_model_labelled}

    def class_counts(self) -> Counter[str]:
        return Counter(instance.name for record in self.records for instance in record.objects)

    def sample(self, count: int | None) -> Self:
        """At most `count` records, evenly spread, and the same ones every time."""
        if count is None or count >= len(self.records):
            return self
        rows = (index * len(self.records) // count for index in range(count))
        return self.with_records([self.records[row] for row in rows])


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
    left_out: frozenset[Path] = frozenset()  # images in no split that `problems` account for
    rotated_boxes: str = "auto"  # the convention in which boxes of five numbers were read

"""One file per kind of label: how it is checked, loaded, warped and padded."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from configs.errors import InputError
from configs.schema import Params
from configs.task import FieldSpec, built_in_fields, find_field, reference_to
from dataloader.records import Object, Record


class Warp(NamedTuple):
    """A flip, turn, crop, shift or resize of an image. Boxes are [objects, 4], y0 x0 y1 x1."""

    matrix: np.ndarray  # [3, 3], from x, y, 1 in the old image to those in the new, in pixel edges
    old_boxes: np.ndarray
    new_boxes: np.ndarray
    size: tuple[int, int]  # the new image's height and width


class Field(FieldSpec):
    may_be_missing = False  # whether an object without it teaches nothing about it, as it should

    def label(self, each: Object) -> Any:
        """The object's value as a COCO annotation holds it, or None if it has none."""
        return (each.extra or {}).get(self.coco_key)

    def annotation(self, each: Object) -> dict[str, Any]:
        """All that it adds to the object's COCO annotation."""
        return {} if (label := self.label(each)) is None else {self.coco_key: label}

    def category(self) -> dict[str, Any]:
        """What it adds to each category of a COCO file."""
        return {}

    def is_given(self, each: Object) -> bool:
        """Whether the labels themselves hold it for the object."""
        return (each.extra or {}).get(self.coco_key) is not None

    def options_in(self, records: Sequence[Record]) -> dict[str, Any] | None:
        """The options that suit these labels, or None if they do not hold the field."""
        return {}

    def settings_for(self, records: Sequence[Record], params: Params) -> dict[str, Any]:
        """The settings, by dotted key, that follow from the training labels."""
        return {}

    def digest(self, each: Object) -> Any:
        """What must stay the same, besides its class and box, for a run to resume on the object."""
        return None

    def check(self, records: Sequence[Record], origin: str) -> None:
        """Raises `InputError` unless the labels can train. By default, all but crowds need one."""
        for record in records:
            for label in (self.label(each) for each in record.objects if not each.crowd):
                if self._numbers(label) is None:
                    wanted = f"numbers of shape {list(self.shape)}" if self.shape else "a number"
                    has = "no" if label is None else f"{label!r} as its"
                    fault = f"an object of {record.path.name} has {has} {self.coco_key}"
                    raise InputError(f"In {origin}, {fault}. Give every object {wanted}.")

    def taught(self, records: Sequence[Record]) -> Sequence[Record]:
        """A teacher's labels as they are to be learnt. The teacher may not predict the field."""
        if not self.may_be_missing:
            self.check(records, "the teacher's labels")
        return records

    def load(self, record: Record, params: Params) -> np.ndarray:
        """The values of an image's objects, [objects, *shape]. They are 0 where there is none."""
        values = np.zeros((len(record.objects), *self.shape), np.float32)
        for row, each in enumerate(record.objects):
            values[row] = 0 if (numbers := self._numbers(self.label(each))) is None else numbers
        return values

    def outlines(self, values: np.ndarray, boxes: np.ndarray) -> dict[int, np.ndarray]:
        """By row: points [n, 2], as x y, that a turned box is fitted to in place of its corners."""
        return {}

    def warp(self, values: np.ndarray, warp: Warp) -> np.ndarray:
        """The values once the image has been moved. It must not change `values` in place."""
        return values

    def pad(self, values: np.ndarray, count: int) -> np.ndarray:
        """The values with rows added up to `count`, so that a batch has a static shape."""
        return padded(values, count)

    def _numbers(self, label: Any) -> np.ndarray | None:
        try:
            numbers = np.array(label, np.float32).reshape(self.shape)
        except (TypeError, ValueError):
            return None
        return numbers if np.isfinite(numbers).all() else None


def of(reference: str) -> Field:
    return find_field(__name__, reference)


def held_by(records: Sequence[Record]) -> list[str]:
    """The built-in fields that these labels hold, with their options."""
    found = {kind: of(kind).options_in(records) for kind in built_in_fields(__name__)}
    return [reference_to(kind, options) for kind, options in found.items() if options is not None]


def padded(values: np.ndarray, count: int) -> np.ndarray:
    result = np.zeros((count, *values.shape[1:]), values.dtype)
    result[: len(values)] = values
    return result

"""Boxes as labels: float32 [objects, 4], y0 x0 y1 x1 in pixels."""

from collections.abc import Sequence

import numpy as np

from configs.schema import Params
from dataloader.fields import Field, Warp
from dataloader.records import Object, Record


class Boxes(Field):
    name, coco_key, shape = "boxes", "bbox", (4,)

    def label(self, each: Object) -> list[float]:
        y0, x0, y1, x1 = each.box
        return [x0, y0, round(x1 - x0, 8), round(y1 - y0, 8)]  # rounding restores what was read

    def check(self, records: Sequence[Record], origin: str) -> None:
        """`label_repair` has left every object with a sound box."""

    def load(self, record: Record, params: Params) -> np.ndarray:
        return record.boxes

    def warp(self, values: np.ndarray, warp: Warp) -> np.ndarray:
        return warp.new_boxes


def moved(boxes: np.ndarray, matrix: np.ndarray, outlines: dict[int, np.ndarray]) -> np.ndarray:
    """The upright boxes around the moved outlines, or around the corners where there is none."""

    def around(points: np.ndarray) -> np.ndarray:
        points = (points @ matrix[:2, :2].T + matrix[:2, 2])[..., ::-1]
        return np.concatenate([points.min(axis=-2), points.max(axis=-2)], axis=-1)

    result = around(boxes[:, [[1, 0], [1, 2], [3, 0], [3, 2]]])
    for row, points in outlines.items():
        result[row] = around(points)
    return result

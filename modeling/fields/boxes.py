"""Boxes as predictions. A model's are y0 x0 y1 x1, and this is where they become x0 y0 x1 y1."""

from typing import Any

import numpy as np

from modeling.fields import Field


class Boxes(Field):
    name, coco_key, shape = "boxes", "bbox", (4,)
    iou_type, metric_prefix, is_implied = "bbox", "", True

    def map_back(self, values: Any, scale: Any, size: Any, xp: Any) -> Any:
        edges = [xp.minimum(values[..., k] / scale[k % 2], size[k % 2]) for k in (1, 0, 3, 2)]
        return xp.stack(edges, axis=-1)

    def to_coco(self, value: np.ndarray) -> list[float]:
        x0, y0, x1, y1 = (round(each, 2) for each in value.tolist())
        return [x0, y0, round(x1 - x0, 2), round(y1 - y0, 2)]


def iou(a: np.ndarray, b: np.ndarray, of_first: bool = False) -> np.ndarray:
    """The IoU [n, m] of boxes [n, 4] and [m, 4]. `of_first` divides by the area of `a` alone."""
    sides = np.minimum(a[:, None, 2:], b[:, 2:]) - np.maximum(a[:, None, :2], b[:, :2])
    shared = np.maximum(sides, 0).prod(axis=2)
    area_a, area_b = ((each[:, 2:] - each[:, :2]).prod(axis=1) for each in (a, b))
    return shared / np.maximum(area_a[:, None] + (0 if of_first else area_b - shared), 1e-9)

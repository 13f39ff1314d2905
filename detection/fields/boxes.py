"""Boxes in pictures, tiles and exports: float32 [n, 4], x0 y0 x1 y1."""

from typing import Any

import numpy as np
from PIL import ImageDraw

from dataloader.fields import boxes as labels
from detection.fields import Canvas, Field
from modeling.fields import boxes as predictions


class Boxes(labels.Boxes, predictions.Boxes, Field):
    def draw(self, canvas: Canvas, values: np.ndarray) -> None:
        pen = ImageDraw.Draw(canvas.image)
        for box, colour in zip(canvas.boxes[::-1].tolist(), canvas.colours[::-1], strict=True):
            pen.rectangle(box, outline=colour, width=canvas.line_width)

    def join_tiles(self, pieces: list[Any], windows: np.ndarray, size: tuple[int, int]) -> Any:
        corners = (pieces + np.tile(windows[:, :2], 2)).reshape(-1, 2)
        return [*corners.min(axis=0), *corners.max(axis=0)]

    def agree(self, ours: np.ndarray, theirs: np.ndarray, least_iou: float) -> np.ndarray:
        return predictions.iou(ours, theirs) >= least_iou

    def from_coco(self, value: list[float], size: tuple[int, int]) -> list[float]:
        x, y, width, height = value
        return [x, y, x + width, y + height]

    def as_annotation(self, value: list[float]) -> dict[str, Any]:
        return {"bbox": value, "area": round(value[2] * value[3], 2), "segmentation": []}

"""Masks as predictions: probabilities [n, side, side] over each box, decoded to COCO's RLE."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from pycocotools import mask as rle

from modeling.fields import Field


class Masks(Field):
    name, coco_key = "masks", "segmentation"
    iou_type, metric_prefix, is_implied = "segm", "mask_", True

    def decode(self, values: np.ndarray, boxes: np.ndarray, size: tuple[int, int]) -> list[Any]:
        return [paste(square, box, *size) for square, box in zip(values, boxes, strict=True)]

    def stack(self, values: Sequence[Any] | np.ndarray) -> list[Any]:
        return list(values)

    def to_coco(self, value: dict[str, Any]) -> dict[str, Any]:
        return value

    def for_scoring(self, entry: dict[str, Any]) -> dict[str, Any]:
        if "segmentation" in entry:
            return super().for_scoring(entry)
        x, y, width, height = entry["bbox"]  # an object with no mask is ignored, like a crowd
        outline = [[x, y, x + width, y, x + width, y + height, x, y + height]]
        return {"segmentation": outline, "iscrowd": 1}


def paste(square: np.ndarray, box: np.ndarray, height: int, width: int) -> dict[str, Any]:
    """Pastes probabilities [side, side] into `box` (x0 y0 x1 y1), and encodes those over 0.5."""
    first, end = np.ceil(box.reshape(2, 2) - 0.5).astype(int)  # the pixels centred in the box
    window: np.ndarray = np.zeros((0, 0))
    if (end > first).all():
        step = len(square) / (box[2:] - box[:2])
        start = (first + 0.5 - box[:2]) * step - 0.5
        window = cv2.warpAffine(
            square.astype(np.float32),
            np.column_stack([np.diag(step), start]),
            (end - first).tolist(),
            flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
            borderMode=cv2.BORDER_REPLICATE,
        )
    return encode(window > 0.5, first[1], first[0], height, width)


def encode(patch: np.ndarray, top: int, left: int, height: int, width: int) -> dict[str, Any]:
    """COCO's RLE of a mask that is empty outside `patch`, without making the whole mask."""
    column, row = np.nonzero(np.diff(np.pad(patch.T > 0, [(0, 0), (1, 1)])))
    edges, uses = np.unique((left + column) * height + top + row, return_counts=True)
    edges = edges[(uses == 1) & (edges < height * width)]  # a run may go on in the next column
    runs: Any = {"size": [height, width], "counts": np.diff([0, *edges, height * width]).tolist()}
    counts: Any = rle.frPyObjects(runs, height, width)["counts"]
    return {"size": [height, width], "counts": counts.decode()}

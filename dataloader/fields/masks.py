"""Masks as labels: uint8 [objects, side, side], from 0 to 255, each stretched over its box."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from configs.errors import InputError, blaming
from configs.schema import Params
from dataloader import affine, masks
from dataloader.fields import Field, Warp
from dataloader.records import Object, Record

_SIDE = 112  # for a model whose settings have no `mask_crop_size`
_CELL = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])


class Masks(Field):
    name, coco_key = "masks", "segmentation"
    may_be_missing = True

    def label(self, each: Object) -> Any:
        return masks.portable(each.mask) if each.mask else None

    def is_given(self, each: Object) -> bool:
        return bool(each.mask)

    def check(self, records: Sequence[Record], origin: str) -> None:
        objects = [each for record in records for each in record.objects]
        if objects and not any(each.mask for each in objects):
            advice = "set architecture.include_mask=false, or use faster_rcnn.yaml"
            raise InputError(f"There are no masks in {origin}. To train on its boxes, {advice}.")

    def load(self, record: Record, params: Params) -> np.ndarray:
        side, size = params.mask_crop_size or _SIDE, (record.height, record.width)
        squares = np.zeros((len(record.objects), side, side), np.uint8)
        with blaming(f"{record.path}: a mask", "Export the labels again.", ValueError):
            for square, box, each in zip(squares, record.boxes, record.objects, strict=True):
                if each.mask:
                    square[:] = masks.square(each.mask, box, *size, side)
        return squares

    def outlines(self, values: np.ndarray, boxes: np.ndarray) -> dict[int, np.ndarray]:
        found = {}
        for row, to_image in enumerate(_square_to_image(boxes, values.shape[1])):
            if (cells := cv2.findNonZero((values[row] > 127).view(np.uint8))) is not None:
                corners = (cv2.convexHull(cells).reshape(-1, 1, 2) + _CELL).reshape(-1, 2)
                found[row] = corners @ to_image[:2, :2].T + to_image[:2, 2]
        return found

    def warp(self, values: np.ndarray, warp: Warp) -> np.ndarray:
        side = values.shape[1]
        old, new = (_square_to_image(each, side) for each in (warp.old_boxes, warp.new_boxes))
        moves = np.linalg.inv(new) @ warp.matrix @ old
        # An upright warp samples within the old square, and must not fade the mask's edge.
        fill = None if affine.is_upright(warp.matrix) else (0,)
        squares, farthest = values.copy(), np.abs(moves - np.eye(3)) @ [side, side, 1]
        for row in np.flatnonzero((farthest > 0.01).any(axis=1)):  # most move with their box
            squares[row] = affine.warp(values[row], moves[row], (side, side), fill)
        return squares


def _square_to_image(boxes: np.ndarray, side: int) -> np.ndarray:
    """[objects, 3, 3], from x, y, 1 in each object's square to those in the image."""
    y0, x0, y1, x1 = boxes.astype(float).T
    matrices = np.tile(np.eye(3), (len(boxes), 1, 1))
    matrices[:, [0, 1], [0, 1]] = np.maximum(np.stack([x1 - x0, y1 - y0], axis=1), 1e-6) / side
    matrices[:, :2, 2] = np.stack([x0, y0], axis=1)
    return matrices

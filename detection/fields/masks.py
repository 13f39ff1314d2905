"""Masks in pictures, tiles and exports: a list of COCO's RLE."""

from typing import Any

import numpy as np
from PIL import Image
from pycocotools import mask as rle

from dataloader import masks
from dataloader.fields import masks as labels
from detection.fields import Canvas, Field
from detection.predicting.drawing import colour
from modeling.fields import masks as predictions

_COLOURS = 12  # each takes a pass over the image
_MAX_CORNERS = 40  # of an outline in the report


class Masks(labels.Masks, predictions.Masks, Field):
    def draw(self, canvas: Canvas, values: list[Any]) -> None:
        values = [each for each in values if each]
        for index in range(min(len(values), _COLOURS)):
            opacity = rle.decode(rle.merge(values[index::_COLOURS])) * np.uint8(115)
            canvas.image.paste(
                colour(index), mask=Image.fromarray(opacity).resize(canvas.image.size)
            )

    def svg_path(self, value: Any) -> str:
        corners = np.reshape(max(masks.outlines(value), key=len, default=[]), (-1, 2))
        corners = corners[:: 1 + len(corners) // _MAX_CORNERS]
        return f"M{' '.join(f'{each:.0f}' for each in corners.ravel())}Z" if len(corners) else ""

    def join_tiles(self, pieces: list[Any], windows: np.ndarray, size: tuple[int, int]) -> Any:
        boxes = rle.toBbox(pieces).astype(int)  # x, y, width and height, each in its tile
        corners = boxes[:, :2] + windows[:, :2]
        (left, top), (right, bottom) = corners.min(0), (corners + boxes[:, 2:]).max(0)
        patch = np.zeros((bottom - top, right - left), np.uint8)
        for piece, (x, y, w, h), (u, v) in zip(pieces, boxes, corners - [left, top], strict=True):
            patch[v : v + h, u : u + w] |= masks.within(piece, (y, x, y + h, x + w))
        return predictions.encode(patch, top, left, *size)

    def agree(self, ours: Any, theirs: Any, least_iou: float) -> np.ndarray:
        iou = np.reshape(rle.iou(ours, theirs, [False] * len(theirs)), (len(ours), len(theirs)))
        areas = [np.array([masks.area(each) for each in side]) for side in (ours, theirs)]
        union = np.add.outer(*areas) / (1 + iou)
        return iou * union + 2 >= least_iou * union  # a tiny mask may lose a pixel or two

    def from_coco(self, value: Any, size: tuple[int, int]) -> Any:
        return value and masks.encoded(value, *size)

    def as_output(self, labels: np.ndarray) -> np.ndarray:
        return labels / 255

    def as_annotation(self, value: Any) -> dict[str, Any]:
        # Labelling tools edit polygons, not RLE.
        return {"area": masks.area(value), "segmentation": masks.outlines(value)}

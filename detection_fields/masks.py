"""Instance masks, each a square [side, side] that is stretched over its box.

Labels are uint8 from 0 to 255. Predictions are probabilities, which are decoded to COCO's RLE.
"""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from PIL import Image
from pycocotools import mask as rle

from configs.errors import InputError, as_input_error
from configs.schema import Params
from detection_fields import affine, segmentations
from detection_fields.fields import Canvas, Field, Warp, class_colour
from detection_fields.records import Object, Record

_SIDE = 112  # for a model whose settings have no `mask_crop_size`
_CELL = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
_COLOURS = 12  # each takes a pass over the image
_MAX_CORNERS = 40  # of an outline in the report


class Masks(Field):
    name, coco_key = "masks", "segmentation"
    iou_type, metric_prefix = "segm", "mask_"

    def label(self, instance: Object) -> Any:
        return segmentations.portable(instance.mask) if instance.mask else None

    def check(self, records: Sequence[Record], origin: str) -> None:
        objects = [instance for record in records for instance in record.objects]
        if objects and not any(instance.mask for instance in objects):
            raise InputError(
                f"There are no masks in {origin}. To train on its boxes, give --config "
                "retinanet.yaml or faster_rcnn.yaml. `detection label --masks` outlines them."
            )

    def load(self, record: Record, params: Params) -> np.ndarray:
        side, size = params.mask_crop_size or _SIDE, (record.height, record.width)
        squares = np.zeros((len(record.objects), side, side), np.uint8)
        with as_input_error(f"{record.path}: a mask", "Export the labels again.", ValueError):
            for square, box, instance in zip(squares, record.boxes, record.objects, strict=True):
                if instance.mask:
                    square[:] = segmentations.square(instance.mask, box, *size, side)
        return squares

    def warp(self, values: np.ndarray, warp: Warp) -> np.ndarray:
        side = values.shape[1]
        old, new = (_square_to_image(boxes, side) for boxes in (warp.old_boxes, warp.new_boxes))
        moves = np.linalg.inv(new) @ warp.matrix @ old
        # An upright warp samples within the old square, and must not fade the mask's edge.
        fill = None if affine.is_upright(warp.matrix) else (0,)
        squares, farthest = values.copy(), np.abs(moves - np.eye(3)) @ [side, side, 1]
        for row in np.flatnonzero((farthest > 0.01).any(axis=1)):  # most move with their box
            squares[row] = affine.warp(values[row], moves[row], (side, side), fill)
        return squares

    def outlines(self, values: np.ndarray, boxes: np.ndarray) -> dict[int, np.ndarray]:
        found = {}
        for row, to_image in enumerate(_square_to_image(boxes, values.shape[1])):
            if (cells := cv2.findNonZero((values[row] > 127).view(np.uint8))) is not None:
                corners = (cv2.convexHull(cells).reshape(-1, 1, 2) + _CELL).reshape(-1, 2)
                found[row] = corners @ to_image[:2, :2].T + to_image[:2, 2]
        return found

    def to_coco(self, value: dict[str, Any]) -> dict[str, Any]:
        return value

    def draw(self, canvas: Canvas, values: list[Any]) -> None:
        values = [mask for mask in values if mask]
        for index in range(min(len(values), _COLOURS)):
            opacity = rle.decode(rle.merge(values[index::_COLOURS])) * np.uint8(115)
            canvas.image.paste(
                class_colour(index), mask=Image.fromarray(opacity).resize(canvas.image.size)
            )

    def agree(self, ours: Any, theirs: Any, least_iou: float) -> np.ndarray:
        iou = np.reshape(rle.iou(ours, theirs, [False] * len(theirs)), (len(ours), len(theirs)))
        areas = [np.array([segmentations.area(mask) for mask in side]) for side in (ours, theirs)]
        union = np.add.outer(*areas) / (1 + iou)
        return iou * union + 2 >= least_iou * union  # a tiny mask may lose a pixel or two

    def is_given(self, instance: Object) -> bool:
        return bool(instance.mask)

    def taught(self, records: Sequence[Record]) -> Sequence[Record]:
        return records  # an object without a mask adds nothing to the mask loss

    def decode(self, values: np.ndarray, boxes: np.ndarray, size: tuple[int, int]) -> list[Any]:
        return [paste(square, box, *size) for square, box in zip(values, boxes, strict=True)]

    def stack(self, values: Sequence[Any] | np.ndarray) -> list[Any]:
        return list(values)

    def from_coco(self, value: Any, size: tuple[int, int]) -> Any:
        return value and segmentations.encoded(value, *size)

    def as_annotation(self, value: Any) -> dict[str, Any]:
        # Labelling tools edit polygons, not RLE.
        return {"area": segmentations.area(value), "segmentation": segmentations.outlines(value)}

    def join_tiles(self, pieces: list[Any], windows: np.ndarray, size: tuple[int, int]) -> Any:
        boxes = rle.toBbox(pieces).astype(int)  # x, y, width and height, each in its tile
        corners = boxes[:, :2] + windows[:, :2]
        (left, top), (right, bottom) = corners.min(0), (corners + boxes[:, 2:]).max(0)
        patch = np.zeros((bottom - top, right - left), np.uint8)
        for piece, (x, y, w, h), (u, v) in zip(pieces, boxes, corners - [left, top], strict=True):
            patch[v : v + h, u : u + w] |= segmentations.within(piece, (y, x, y + h, x + w))
        return encode(patch, top, left, *size)

    def for_scoring(self, entry: dict[str, Any]) -> dict[str, Any]:
        if "segmentation" in entry:
            return super().for_scoring(entry)
        x, y, width, height = entry["bbox"]  # an object with no mask is ignored, like a crowd
        outline = [[x, y, x + width, y, x + width, y + height, x, y + height]]
        return {"segmentation": outline, "iscrowd": 1}

    def svg_path(self, value: Any) -> str:
        corners = np.reshape(max(segmentations.outlines(value), key=len, default=[]), (-1, 2))
        corners = corners[:: 1 + len(corners) // _MAX_CORNERS]
        return (
            f"M{' '.join(f'{number:.0f}' for number in corners.ravel())}Z" if len(corners) else ""
        )


def _square_to_image(boxes: np.ndarray, side: int) -> np.ndarray:
    """[objects, 3, 3], from x, y, 1 in each object's square to those in the image."""
    y0, x0, y1, x1 = boxes.astype(float).T
    matrices = np.tile(np.eye(3), (len(boxes), 1, 1))
    matrices[:, [0, 1], [0, 1]] = np.maximum(np.stack([x1 - x0, y1 - y0], axis=1), 1e-6) / side
    matrices[:, :2, 2] = np.stack([x0, y0], axis=1)
    return matrices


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

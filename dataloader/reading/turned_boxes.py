"""Rotated boxes in COCO files, which have no standard form, as the upright boxes around them."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from configs.errors import InputError, blaming
from dataloader import affine, masks
from dataloader.records import Problem

_SLACK = 2  # pixels by which a box may pass the edge and still fit


def make_upright(coco: dict[str, Any], path: Path) -> list[Problem]:
    """Replaces each rotated `bbox`, in place. The annotations' masks must be usable."""
    for each in coco["annotations"]:
        attributes = each.get("attributes")
        if isinstance(attributes, dict) and attributes.get("rotation") and len(each["bbox"]) == 4:
            _by_attribute(each, attributes["rotation"], path)
    with_angle = [each for each in coco["annotations"] if len(each["bbox"]) == 5]
    for each in (each for each in with_angle if "segmentation" in each):
        each["bbox"] = masks.bounding_box(each["segmentation"])
    bare = [each for each in with_angle if "segmentation" not in each]
    if not bare:
        return []
    sizes = {
        x["id"]: [x.get(side) or np.inf for side in ("width", "height")] for x in coco["images"]
    }
    boxes = np.array([each["bbox"] for each in bare])
    in_degrees = np.abs(boxes[:, 4]).max() > 2 * math.pi + 0.01
    if not in_degrees and (boxes[:, 4] > 0).all() and (boxes[:, 4] <= 1).all():
        raise InputError(
            f"{path}: each bbox has a fifth number from 0 to 1, which may be a score or an angle. "
            "Remove it if it is a score. If it is an angle, give the box's corners as a polygon."
        )
    boxes[:, 4] *= math.pi / 180 if in_degrees else 1
    limits = np.array([sizes.get(each["image_id"], [np.inf] * 2) for each in bare])
    start, upright = _reading(boxes, limits, in_degrees, path)
    for each, box in zip(bare, upright, strict=True):
        each["bbox"] = box
    unit = "degrees" if in_degrees else "radians"
    message = f"{path}: {len(bare)} taken as {start}, width, height and an angle in {unit}"
    return [Problem("rotated_boxes", path, message)]


def _by_attribute(annotation: dict[str, Any], degrees: Any, path: Path) -> None:
    """CVAT writes the box before it was turned about its centre, and `rotation` in degrees."""
    with blaming(f"{path}: the rotation {degrees!r}", "Give degrees.", TypeError, ValueError):
        if not math.isfinite(radians := math.radians(float(degrees))):
            raise ValueError("it is not finite")
    if not radians:
        return
    x, y, width, height = annotation["bbox"]
    if mask := annotation.get("segmentation"):
        annotation["bbox"] = masks.bounding_box(mask)
    else:
        annotation["bbox"] = _around(x + width / 2, y + height / 2, width, height, radians)


def _reading(
    boxes: np.ndarray, limits: np.ndarray, in_degrees: bool, path: Path
) -> tuple[str, list[list[float]]]:
    """What the first two numbers are, by which reading keeps the boxes in their images.

    Detectron2 writes the centre and degrees. In radians, both the centre and the corner are usual.
    """
    rows = boxes.tolist()
    readings = {
        "the centre": [_around(*row) for row in rows],
        "the corner": [_around(x + w / 2, y + h / 2, w, h, angle) for x, y, w, h, angle in rows],
    }
    centre, corner = (_astray(np.array(each), limits) for each in readings.values())
    if centre > 3 * corner:
        return "the top left corner before turning", readings["the corner"]
    if in_degrees or corner > 3 * centre:
        return "the centre", readings["the centre"]
    raise InputError(
        f"{path}: each bbox has five numbers, and nothing shows whether the first two are its "
        "centre or its corner. Give the centre and the angle in degrees, or add each box's "
        "corners as a polygon."
    )


def _astray(boxes: np.ndarray, limits: np.ndarray) -> int:
    """The number of boxes that lie well outside their image. A turned box's tip often does."""
    low, size = boxes[:, :2], boxes[:, 2:]
    overshoot = np.maximum(-low, low + size - limits)
    return int((overshoot > _SLACK + 0.2 * size).any(axis=1).sum())


def _around(x: float, y: float, width: float, height: float, radians: float) -> list[float]:
    y0, x0, y1, x1 = affine.around_turned((x, y), (width, height), radians)
    return [x0, y0, x1 - x0, y1 - y0]

"""Rotated boxes in COCO files, which have no standard form, as `corners` and an upright `bbox`."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from configs.errors import InputError, blaming
from dataloader import affine, masks
from dataloader.reading import shapes
from dataloader.records import Problem

_SLACK = 2  # pixels by which a box may pass the edge and still fit


def make_upright(coco: dict[str, Any], path: Path) -> list[Problem]:
    """Replaces each rotated `bbox` and adds its `corners`, in place. Masks must be usable."""
    problems = []
    for each in (each for each in coco["annotations"] if "corners" in each):
        try:
            _by_corners(each)
        except (TypeError, ValueError, OverflowError) as error:
            message = f"{path}, image {each['image_id']}: {error}"
            problems.append(Problem("broken_corners", path, message))
    for each in coco["annotations"]:
        attributes = each.get("attributes")
        if isinstance(attributes, dict) and attributes.get("rotation") and len(each["bbox"]) == 4:
            _by_attribute(each, attributes["rotation"], path)
    return problems + _by_fifth_number(coco, path)


def _by_corners(annotation: dict[str, Any]) -> None:
    """Our own form. Corners that are not sound are taken out."""
    if not (stated := annotation.pop("corners")):
        return
    if len(corners := shapes.numbers(np.array(stated, object).ravel())) != 8:
        raise ValueError(f"`corners` has {len(corners)} numbers, and not 8")
    y0, x0, y1, x1 = shapes.quadrilateral("", corners).box
    if not any(annotation["bbox"]) or len(annotation["bbox"]) == 5:
        annotation["bbox"] = [x0, y0, x1 - x0, y1 - y0]
        annotation["area"] = annotation["area"] or (x1 - x0) * (y1 - y0)
    x, y, width, height = annotation["bbox"]
    if x > x1 or y > y1 or x + width < x0 or y + height < y0:
        raise ValueError("`corners` lies apart from `bbox`, so it may not be in pixels")
    annotation["corners"] = corners


def _by_fifth_number(coco: dict[str, Any], path: Path) -> list[Problem]:
    with_angle = [each for each in coco["annotations"] if len(each["bbox"]) == 5]
    for each in (each for each in with_angle if "segmentation" in each):
        _by_mask(each)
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
    from_corner = _start_at_corner(boxes, limits, in_degrees, path)
    # Nothing in a file shows the direction. Detectron2's degrees are the one form that goes left.
    is_clockwise = from_corner or not in_degrees
    boxes[:, :2] += from_corner * boxes[:, 2:4] / 2
    boxes[:, 4] *= 1 if is_clockwise else -1
    for each, box in zip(bare, boxes.tolist(), strict=True):
        _turn(each, *box)
    start = "the top left corner before turning" if from_corner else "the centre"
    unit = "degrees" if in_degrees else "radians"
    angle = f"an angle in {unit}, {'clockwise' if is_clockwise else 'anticlockwise'}"
    message = f"{path}: {len(bare)} taken as {start}, width, height and {angle}"
    return [Problem("rotated_boxes", path, message)]


def _by_attribute(annotation: dict[str, Any], degrees: Any, path: Path) -> None:
    """CVAT writes the box before it was turned about its centre, and `rotation` in degrees."""
    with blaming(f"{path}: the rotation {degrees!r}", "Give degrees.", TypeError, ValueError):
        if not math.isfinite(radians := math.radians(float(degrees))):
            raise ValueError("it is not finite")
    if not radians:
        return
    x, y, width, height = annotation["bbox"]
    if annotation.get("segmentation"):
        _by_mask(annotation)
    else:
        _turn(annotation, x + width / 2, y + height / 2, width, height, radians)


def _by_mask(annotation: dict[str, Any]) -> None:
    """A mask needs no convention, and the `bbox` beside one may be upright already."""
    annotation["bbox"] = masks.bounding_box(annotation["segmentation"])
    if outlines := masks.outlines(annotation["segmentation"]):
        annotation.setdefault("corners", shapes.corners_around(outlines))


def _turn(
    annotation: dict[str, Any], x: float, y: float, width: float, height: float, radians: float
) -> None:
    annotation["bbox"] = _around(x, y, width, height, radians)
    annotation.setdefault("corners", affine.turned_corners((x, y), (width, height), radians))


def _start_at_corner(boxes: np.ndarray, limits: np.ndarray, in_degrees: bool, path: Path) -> bool:
    """What the first two numbers are, by which reading keeps the boxes in their images.

    Detectron2 writes the centre and degrees. In radians, both the centre and the corner are usual.
    """
    rows = boxes.tolist()
    readings = (
        [_around(*row) for row in rows],
        [_around(x + w / 2, y + h / 2, w, h, angle) for x, y, w, h, angle in rows],
    )
    centre, corner = (_astray(np.array(each), limits) for each in readings)
    if centre > 3 * corner:
        return True
    if in_degrees or corner > 3 * centre:
        return False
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

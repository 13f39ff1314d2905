"""Rotated boxes: float32 [n, 4, 2], x y in pixels of the four corners in turn.

Where a label's four corners coincide, its angle is unknown, and it teaches only its upright box.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import cv2
import numpy as np
from PIL import ImageDraw

from configs.errors import InputError, log
from configs.schema import Params
from detection_fields import matching, segmentations
from detection_fields.affine import rectangle_around
from detection_fields.fields import Canvas, Field, Table, Warp
from detection_fields.records import Object, Record

_TURN = np.linspace(0, 2 * np.pi, 32, endpoint=False)
_CIRCLE = np.stack([np.cos(_TURN), np.sin(_TURN)], axis=1)
_ELONGATED = 2  # the least length over width at which an object's angle is judged
_APART_BELOW = 0.5  # the share of the smaller rectangle that lies within the other


class Corners(Field):
    name, shape = "corners", (4, 2)
    iou_type, metric_prefix = "obb", "rotated_"
    replaces_box = True

    def label(self, instance: Object) -> list[float]:
        """The labels' own corners; or else the smallest rectangle around the mask, or the box."""
        if corners := stated(instance):
            return corners
        if instance.mask and (outlines := segmentations.outlines(instance.mask)):
            rectangle = rectangle_around(np.concatenate(outlines))
            return rectangle.astype(float).round(2).ravel().tolist()
        y0, x0, y1, x1 = instance.box
        return [x0, y0, x1, y0, x1, y1, x0, y1]

    def check(self, records: Sequence[Record], origin: str) -> None:
        objects = [instance for record in records for instance in record.objects]
        if objects and not any(stated(instance) or instance.mask for instance in objects):
            fault = f"There are neither rotated boxes nor polygons in {origin}"
            raise InputError(f"{fault}. To train on its upright boxes, use retinanet.yaml.")

    def load(self, record: Record, params: Params) -> np.ndarray:
        """Corners that were placed one by one, as DOTA's are, give their smallest rectangle."""
        rectangles = [rectangle_around(corners) for corners in super().load(record, params)]
        return np.array(rectangles, np.float32).reshape(-1, *self.shape)

    def warp(self, values: np.ndarray, warp: Warp) -> np.ndarray:
        """They are never clipped: an object at the edge is learnt with its whole rectangle."""
        return (values @ warp.matrix[:2, :2].T + warp.matrix[:2, 2]).astype(np.float32)

    def outlines(self, values: np.ndarray, boxes: np.ndarray) -> dict[int, np.ndarray]:
        """The part of each rectangle that a crop has left in its box.

        An object of unknown angle is taken for the ellipse within its box (Kalra et al., 2021),
        since a box around the turned corners would be too large for nearly any object.
        """
        found = dict[int, np.ndarray]()
        for row, box in enumerate(boxes[:, [[1, 0], [3, 0], [3, 2], [1, 2]]]):
            if np.ptp(values[row], axis=0).max() < 1e-2:
                found[row] = box.mean(axis=0) + _CIRCLE * np.ptp(box, axis=0) / 2
                continue
            # OpenCV's result is wrong where a corner lies exactly on the other polygon's edge.
            wider = box + np.sign(box - box.mean(axis=0)) / 100
            area, visible = cv2.intersectConvexConvex(values[row], wider)
            if area > 0:
                found[row] = visible.reshape(-1, 2)
        return found

    def map_back(self, values: Any, scale: Any, size: Any, xp: Any) -> Any:
        """Unequal scales give a parallelogram. Its centre, longer side and area are kept."""
        x, y = values[..., 0] / scale[1], values[..., 1] / scale[0]
        a, b, c, d = (xp.stack([x[..., k], y[..., k]], axis=-1) for k in range(4))
        centre, along, across = (a + c) / 2, (b - a) / 2, (d - a) / 2

        def dot(first: Any, second: Any) -> Any:
            return (first * second)[..., :1] + (first * second)[..., 1:]

        lengths = dot(along, along), dot(across, across)
        slant = dot(along, across) / (xp.maximum(*lengths) + 1e-12)
        is_along = lengths[0] >= lengths[1]
        along, across = (
            along - xp.where(is_along, 0 * slant, slant) * across,
            across - xp.where(is_along, slant, 0 * slant) * along,
        )
        signs = (-1, -1), (1, -1), (1, 1), (-1, 1)
        return xp.stack([centre + i * along + j * across for i, j in signs], axis=-2)

    def to_coco(self, value: np.ndarray) -> list[float]:
        return [round(number, 2) for number in value.ravel().tolist()]

    def draw(self, canvas: Canvas, values: np.ndarray) -> None:
        pen = ImageDraw.Draw(canvas.image)
        for corners, colour in zip(values[::-1] * canvas.scale, canvas.colours[::-1], strict=True):
            closed = corners[[0, 1, 2, 3, 0, 1]].ravel().tolist()
            pen.line(closed, colour, canvas.line_width, joint="curve")

    def score(self, truth: dict[str, Any], results: list[dict[str, Any]]) -> dict[str, Any]:
        """The median degrees between an elongated object's long side and its detection's."""
        errors = []
        for annotation, result in matching.match_results(truth, results):
            *_, length, width, radians = self._rectangle(annotation)
            if result and length >= _ELONGATED * width:
                errors.append(abs(math.remainder(self._rectangle(result)[4] - radians, math.pi)))
        return {"angle_error": float(np.median(np.degrees(errors))) if errors else None}

    def agree(self, ours: np.ndarray, theirs: np.ndarray, least_iou: float) -> np.ndarray:
        """By overlap, since rounding can change which corner comes first."""
        agreeing = np.zeros((len(ours), len(theirs)), bool)
        reach = np.ptp(ours, axis=1)[:, None]
        for i, j in np.argwhere((np.abs(ours.mean(1)[:, None] - theirs.mean(1)) <= reach).all(2)):
            shared, areas = (
                _intersection(ours[i], theirs[j]),
                map(cv2.contourArea, (ours[i], theirs[j])),
            )
            agreeing[i, j] = shared >= least_iou * (sum(areas) - shared)
        return agreeing

    def options_in(self, records: Sequence[Record]) -> dict[str, Any] | None:
        return (
            {}
            if any(stated(instance) for record in records for instance in record.objects)
            else None
        )

    def settings_for(self, records: Sequence[Record], params: Params) -> dict[str, Any]:
        if not params.input.keep_aspect_ratio:
            log.warning("Images are padded and not stretched, as stretching skews rotated boxes.")
        return {"input.keep_aspect_ratio": True}

    def taught(self, records: Sequence[Record]) -> Sequence[Record]:
        """A person's plain box is an upright rectangle, but a teacher's has an unknown angle."""

        def marked(instance: Object) -> Object:
            has_angle = stated(instance) or instance.mask
            return instance if has_angle else with_corners(instance, [0.0] * 8)

        return [replace(record, objects=tuple(map(marked, record.objects))) for record in records]

    def digest(self, instance: Object) -> Any:
        return stated(instance)

    def as_annotation(self, value: list[float]) -> dict[str, Any]:
        # COCO has no rotated boxes, so a labelling tool shows the polygon.
        return {self.name: value, "segmentation": [value], "area": segmentations.area([value])}

    def join_tiles(self, pieces: list[Any], windows: np.ndarray, size: tuple[int, int]) -> Any:
        placed = (pieces + windows[:, None, :2]).astype(np.float32)
        return rectangle_around(placed) if pieces[1:] else placed[0]

    def are_apart(self, one: Any, other: Any) -> bool:
        """Slanted objects that lie side by side have much the same upright box."""
        a, b = (np.asarray(corners, np.float32) for corners in (one, other))
        return _intersection(a, b) < _APART_BELOW * min(cv2.contourArea(a), cv2.contourArea(b))

    def options_to_score(
        self, truth: dict[str, Any], result: dict[str, Any]
    ) -> dict[str, Any] | None:
        outlines = (
            entry.get(self.name) or entry.get("segmentation") for entry in truth["annotations"]
        )
        return super().options_to_score(truth, result) if any(outlines) else None

    def for_scoring(self, entry: dict[str, Any]) -> dict[str, Any]:
        return {"obb": self._rectangle(entry)}

    def svg_path(self, value: list[float]) -> str:
        return f"M{' '.join(f'{number:.1f}' for number in value)}Z"

    def tables(self, metrics: dict[str, Any]) -> list[Table]:
        if (error := metrics.get("rotated_angle_error")) is None:
            return []
        note = "It is the median over the objects that are found."
        rows = {"at least twice as long as wide": error}
        return [Table("The angle's error", ("objects", "degrees"), rows, note)]

    def _rectangle(self, entry: dict[str, Any]) -> list[float]:
        """x and y of the centre, the length, the width, and the long side's radians from x to y."""
        x, y, width, height = entry["bbox"]
        corners = entry.get(self.name) or [x, y, x + width, y, x + width, y + height, x, y + height]
        centre, sides, degrees = cv2.minAreaRect(np.array(corners, np.float32).reshape(-1, 2))
        return [*centre, max(sides), min(sides), math.radians(degrees + 90 * (sides[0] < sides[1]))]


def stated(instance: Object) -> list[float] | None:
    return instance.extra.get("corners") if instance.extra else None


def with_corners(instance: Object, corners: list[float] | None) -> Object:
    extra = {key: value for key, value in (instance.extra or {}).items() if key != "corners"}
    return replace(instance, extra=extra | {"corners": corners} if corners else extra or None)


def _intersection(a: np.ndarray, b: np.ndarray) -> float:
    """The area of the intersection of two rotated rectangles."""
    _, points = cv2.rotatedRectangleIntersection(cv2.minAreaRect(a), cv2.minAreaRect(b))
    return 0.0 if points is None else cv2.contourArea(cv2.convexHull(points))

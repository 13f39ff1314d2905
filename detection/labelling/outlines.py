"""`label --masks` and `--rotated`: a SAM outlines the object in each box of a COCO file."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from dataloader import tiling
from dataloader.reading import shapes
from detection.inference import foundation
from detection_fields import boxes, masks, segmentations

Entry = dict[str, Any]
_TILE = 1024, 1024  # the size at which a SAM sees an image
_LEAST_IOU = 0.5  # of a mask's own box with the given one


class Outliner:
    def __init__(self, model: foundation.Foundation, keeps_masks: bool, adds_corners: bool) -> None:
        self._network = foundation.Process(model)
        self._keeps_masks, self._adds_corners = keeps_masks, adds_corners

    def outline(self, image: np.ndarray, annotations: list[Entry]) -> list[Entry]:
        """Adds to an image's annotations what they lack, and returns those to review.

        Boxes stay as they are, and so do masks and rotated boxes that are there already.
        """
        objects = [entry for entry in annotations if not entry["iscrowd"]]
        bare = [
            entry
            for entry in objects
            if not entry.get("segmentation") and (self._keeps_masks or "corners" not in entry)
        ]
        doubtful = []
        for entry, mask, overlap in self._masks(image, bare):
            doubtful += [entry] * bool(overlap < _LEAST_IOU)
            if area := segmentations.area(mask):
                entry |= {"segmentation": mask} | ({"area": area} if self._keeps_masks else {})
        for entry in objects if self._adds_corners else ():
            if around := entry.get("segmentation") and segmentations.outlines(
                entry["segmentation"]
            ):
                entry.setdefault("corners", np.round(shapes.corners_around(around), 2).tolist())
        for entry in () if self._keeps_masks else bare:
            entry.pop("segmentation", None)
        return doubtful

    def _masks(self, image: np.ndarray, entries: list[Entry]) -> Iterator[tuple[Entry, Any, float]]:
        """Each one's mask, cut to its box, and how well the uncut mask's own box agrees."""
        size = image.shape[0], image.shape[1]
        for (left, top, right, bottom), group in _by_window(entries, size).items():
            given = boxes.from_entries(group) - [left, top, left, top]
            found = self._network(image[top:bottom, left:right], given)
            own = boxes.from_entries([{"bbox": segmentations.bounding_box(mask)} for mask in found])
            overlaps = boxes.iou(own, given).diagonal()
            cuts = np.hstack([np.floor(given[:, :2]), np.ceil(given[:, 2:])]).astype(int)
            cuts = np.clip(cuts, 0, [right - left, bottom - top] * 2)
            for entry, mask, (x0, y0, x1, y1), overlap in zip(
                group, found, cuts, overlaps, strict=True
            ):
                patch = segmentations.within(mask, (y0, x0, y1, x1))
                yield entry, masks.encode(patch, top + y0, left + x0, *size), overlap


def _by_window(entries: list[Entry], size: tuple[int, int]) -> dict[tuple[int, ...], list[Entry]]:
    """In a large image, a small object goes to a tile that holds it. Any other sees the whole."""
    is_large = max(size) > 1.5 * _TILE[0]
    tiles, groups = tiling.windows(size, _TILE if is_large else size), defaultdict(list)
    for entry, box in zip(entries, boxes.from_entries(entries), strict=True):
        holds = (tiles[:, :2] <= box[:2]).all(axis=1) & (tiles[:, 2:] >= box[2:]).all(axis=1)
        is_small = (box[2:] - box[:2]).max() < max(size) / 16
        window = tiles[holds.argmax()].tolist() if is_small and holds.any() else [0, 0, *size[::-1]]
        groups[tuple(window)].append(entry)
    return groups

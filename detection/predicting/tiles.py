"""Cuts a large image into overlapping tiles, and merges what is detected on them.

Two tiles see the same object where their detections agree within the part that both cover. A tile
that holds all of the object then supplies it; if none does, its pieces are joined.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from detection import fields
from modeling.detections import Detections
from modeling.fields import boxes

LEAST_SIDE = 32
_OVERLAP = 0.25  # of a tile's side, at least
_SAME_FROM = 0.5  # IoU
_NEAR_EDGE = 0.01  # of a tile's side


@dataclass(eq=False)
class _View:
    """A detection of one tile."""

    tile: int
    row: int
    box: np.ndarray  # x0 y0 x1 y1 in the whole image
    score: float
    label: str
    is_cut: bool  # it reaches an edge of its tile that is none of the image


def windows(image_size: tuple[int, int], tile_size: tuple[int, int]) -> np.ndarray:
    """int [tiles, 4], x0 y0 x1 y1, evenly spread."""

    def spans(whole: int, side: int) -> list[tuple[int, int]]:
        side = min(side, whole)
        count = 1 + math.ceil((whole - side) / (side * (1 - _OVERLAP)))
        return [(start, start + side) for start in np.linspace(0, whole - side, count).astype(int)]

    rows, columns = map(spans, image_size, tile_size)
    return np.array([(x0, y0, x1, y1) for y0, y1 in rows for x0, x1 in columns])


def merge(found: list[Detections], places: np.ndarray, min_score: float) -> Detections:
    """found, places: each tile's detections and its window."""
    width, height = places[-1, 2:].tolist()
    views = [list(_views(each, tile, places)) for tile, each in enumerate(found)]
    objects = [_pieces(group, places) for group in _groups(views, places)]
    objects = [each for each in objects if each and each[0].score >= min_score]
    objects.sort(key=lambda each: -each[0].score)
    by_tile, values = [each.field_values for each in found], {}
    for key in by_tile[0]:
        field, joined = fields.of(key), []
        for each in objects:
            pieces = [by_tile[view.tile][key][view.row] for view in each]
            joined.append(field.join_tiles(pieces, places[[v.tile for v in each]], (height, width)))
        values[key] = field.stack(joined)
    best = [each[0] for each in objects]
    classes = [(view.label, found[view.tile].category_ids[view.row]) for view in best]
    return Detections.from_fields(values, [view.score for view in best], classes, (height, width))


def _views(found: Detections, tile: int, places: np.ndarray) -> Iterator[_View]:
    window = places[tile]
    is_inner = window != [0, 0, *places[-1, 2:]]
    margin = np.maximum(1.5, _NEAR_EDGE * np.tile(window[2:] - window[:2], 2))
    for row, box in enumerate(found.boxes + np.tile(window[:2], 2)):
        is_cut = bool((is_inner & (np.abs(box - window) < margin)).any())
        yield _View(tile, row, box, float(found.scores[row]), found.labels[row], is_cut)


def _groups(views: list[list[_View]], places: np.ndarray) -> list[list[_View]]:
    """Joins the best agreeing pairs first, and never two views of one tile."""
    pairs = []
    lows = np.maximum(places[:, None, :2], places[:, :2])
    highs = np.minimum(places[:, None, 2:], places[:, 2:])
    for a, b in np.argwhere(np.triu((lows < highs).all(axis=2), 1)):
        if views[a] and views[b]:
            shared = np.tile(lows[a, b], 2), np.tile(highs[a, b], 2)
            iou = boxes.iou(*(np.clip([v.box for v in views[t]], *shared) for t in (a, b)))
            agreeing = np.argwhere(iou > _SAME_FROM)
            pairs += [(iou[i, j], views[a][i], views[b][j]) for i, j in agreeing]
    group_of = {view: [view] for view in itertools.chain(*views)}
    for _, one, other in sorted(pairs, key=lambda pair: -pair[0]):
        joined = group_of[one] + group_of[other]
        if one.label == other.label and len({view.tile for view in joined}) == len(joined):
            group_of |= dict.fromkeys(joined, joined)
    return list({id(group): group for group in group_of.values()}.values())


def _pieces(group: list[_View], places: np.ndarray) -> list[_View]:
    """The views that make up the object, the best scored first; none if it is only a sliver."""
    group = sorted(group, key=lambda view: -view.score)
    if whole := [view for view in group if not view.is_cut]:
        return whole[:1]
    # A tile that holds these pieces with room to spare has seen what they really are.
    corners = np.array([view.box for view in group]).reshape(-1, 2)
    room = 2 * np.maximum(1.5, _NEAR_EDGE * (places[0, 2:] - places[0, :2]))
    low = np.maximum(corners.min(0) - room, 0)
    high = np.minimum(corners.max(0) + room, places[-1, 2:])
    holding = ((places[:, :2] <= low) & (places[:, 2:] >= high)).all(axis=1)
    holding[[view.tile for view in group]] = False
    return [] if holding.any() else group

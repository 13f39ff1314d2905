"""Where the tiles of a large image lie, and which size of tile suits a split."""

import math
from dataclasses import replace

import numpy as np

from dataloader import statistics
from detection_fields.records import Record, Split

Size = tuple[int, int]
_OVERLAP = 0.25  # the least overlap of two tiles, as a share of their side
_USUAL_INPUT = 320, 320
_SMALL, _MEDIAN = 16, 32  # the wanted 10th and 50th percentile of object sizes, in input pixels
_LOST = 0.75  # objects under this share of the wanted sizes call for tiles
_LEAST_GAIN = 2  # unless tiles enlarge objects by this factor, a larger input is cheaper
_CELLS = 16  # along a tile's side, when objects are counted


def spans(whole: int, side: int) -> np.ndarray:
    """int [tiles, 2], the starts and ends of overlapping tiles along one axis, evenly spread."""
    side = min(side, whole)
    count = 1 + math.ceil((whole - side) / (side * (1 - _OVERLAP)))
    return np.linspace(0, whole - side, count).astype(int)[:, None] + [0, side]


def windows(image_size: Size, tile_size: Size) -> np.ndarray:
    """int [tiles, 4], x0 y0 x1 y1, row by row."""
    rows, columns = map(spans, image_size, tile_size)
    return np.array([(x0, y0, x1, y1) for y0, y1 in rows for x0, x1 in columns])


def suitable_size(split: Split, input_size: Size | None) -> Size | None:
    """The tile for `input.tile: auto`, or None where whole images keep their objects.

    `input_size` is None if it is yet to be chosen.
    """
    if not len(sides := statistics.object_sides(split)):
        return None
    wanted, shape = np.array([_SMALL, _MEDIAN]), np.array(input_size or _USUAL_INPUT)
    # A small input is the user's choice of speed, and no reason to run the network many times.
    sizes = statistics.input_size(split), input_size or (0, 0)
    whole = max((statistics.object_sides(split, size) for size in sizes), key=np.sum)
    if (np.percentile(whole, [10, 50]) >= _LOST * wanted).all():
        return None
    whole = statistics.object_sides(split, input_size) if input_size else whole
    # Nine in ten objects should span no more than half a tile, and nothing is enlarged.
    longest = np.percentile(split.box_sides.max(axis=1), 90)
    scale = min((wanted / np.percentile(sides, [10, 50])).max(), shape.min() / 2 / longest, 1)
    largest = statistics.image_sizes(split).max(axis=0)
    height, width = np.maximum(np.minimum(np.round(shape / scale / 32) * 32, largest), 32)
    tile = int(height), int(width)
    tiled = statistics.object_sides(as_crops(split, tile), shape)
    return tile if np.median(tiled) >= _LEAST_GAIN * np.median(whole) else None


def crops_per_epoch(record: Record, tile: Size) -> int:
    """As many crops as make up the image's area, unless it has too few objects to fill them."""
    area = math.prod(max(1, whole / side) for whole, side in zip(_size(record), tile, strict=True))
    return min(round(area), 1 + len(record.objects))


def as_crops(split: Split, tile: Size | None) -> Split:
    """The split as training sees it, for statistics: its records have the sizes of the crops.

    An image's objects are shared out among its crops, and their places no longer mean anything.
    """
    if tile is None:
        return split
    records = []
    for record in split.records:
        (height, width), count = map(min, _size(record), tile), crops_per_epoch(record, tile)
        shares = (record.objects[index::count] for index in range(count))
        records += [replace(record, height=height, width=width, objects=share) for share in shares]
    return split.with_records(records)


def most_objects(record: Record, tile: Size | None) -> int:
    """The number of objects and ignored regions in the image, or a close bound for any one crop."""
    instances = *record.objects, *record.ignored
    boxes = np.array([instance.box for instance in instances]).reshape(-1, 4)
    if tile is None or not len(boxes):
        return len(boxes)
    # Each box adds one to the cells in which the far corner of a crop that touches it can lie.
    first = (boxes[:, :2] / tile * _CELLS).astype(int)
    end = (boxes[:, 2:] / tile * _CELLS).astype(int) + _CELLS + 1
    changes = np.zeros(end.max(axis=0) + 1, np.int32)
    corners = (first, first, 1), (first, end, -1), (end, first, -1), (end, end, 1)
    for rows, columns, sign in corners:
        np.add.at(changes, (rows[:, 0], columns[:, 1]), sign)
    return int(changes.cumsum(axis=0).cumsum(axis=1).max())


def _size(record: Record) -> Size:
    return record.height, record.width

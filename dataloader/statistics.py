"""The sizes of a split's images and objects, and the input size and oversampling that suit it."""

import math
from collections import Counter

import numpy as np

from dataloader.records import Split

_USUAL_AREA = 288 * 384  # of the input, in pixels


def image_sizes(split: Split) -> np.ndarray:
    """[images, 2], height and width."""
    return np.array([(each.height, each.width) for each in split.records], float).reshape(-1, 2)


def object_sides(split: Split, size: tuple[int, int] | np.ndarray | None = None) -> np.ndarray:
    """The root of each box's area; with `size`, once its image is fitted into that."""
    return np.sqrt(box_sides(split).prod(axis=1)) * _scales(split, size)


def box_sides(split: Split, size: tuple[int, int] | np.ndarray | None = None) -> np.ndarray:
    """[objects, 2], height and width; with `size`, once the image is fitted into that."""
    boxes = (each.box for record in split.records for each in record.objects)
    sides = np.array([(y1 - y0, x1 - x0) for y0, x0, y1, x1 in boxes], float).reshape(-1, 2)
    return sides * _scales(split, size)[:, None]


def _scales(split: Split, size: tuple[int, int] | np.ndarray | None) -> np.ndarray:
    """For each object, the factor that fits its image into `size`."""
    if size is None:
        return np.ones(1)
    scales = (size / image_sizes(split)).min(axis=1)
    return np.repeat(scales, [len(record.objects) for record in split.records])


def input_size(
    split: Split, small_object: float = 8, largest_area: int = 640 * 640
) -> tuple[int, int]:
    """The images' usual shape at a modest size, or larger where the objects would get too small.

    All but a tenth of the objects are to be `small_object` pixels across, within `largest_area`.
    """
    sizes = image_sizes(split)
    longer = sizes.max(axis=1, keepdims=True)
    shape = np.percentile(sizes / longer, 85, axis=0)  # holds most images without shrinking them
    native = shape * np.percentile(longer, 85)
    sides = object_sides(split, native)
    enlargement = small_object / np.percentile(sides, 10) if len(sides) else 0
    usual, largest = (math.sqrt(area / native.prod()) for area in (_USUAL_AREA, largest_area))
    scale = min(max(min(usual, 1), enlargement), largest, 2)
    height, width = np.maximum(np.round(native * scale / 32), 2) * 32
    return int(height), int(width)


def accurate_input_size(split: Split) -> tuple[int, int]:
    """Like `input_size`, but it spends more time on giving small objects enough pixels."""
    larger = input_size(split, small_object=12, largest_area=512 * 512)
    return max(input_size(split), larger, key=math.prod)


def repeat_factors(split: Split, threshold: float) -> np.ndarray | None:
    """Those of LVIS (Gupta et al., 2019): the root of how much too rare the rarest class is."""
    if not threshold:
        return None
    classes = [{o.name for o in record.objects if not o.crowd} for record in split.records]
    images_with, count = Counter(name for names in classes for name in names), len(classes)
    rarest = [min((images_with[name] for name in names), default=count) for names in classes]
    return np.maximum(1, np.sqrt(threshold * count / np.array(rarest)))

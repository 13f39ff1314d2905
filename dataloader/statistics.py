"""Statistics of a split's pixels and objects, and the input size that suits them."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from configs.data import RGB, Input, Layout, PixelFormat, Range
from configs.errors import InputError
from dataloader import images
from dataloader.pixels import (
    PixelConverter,
    covering_range,
    fills_16_bits,
    has_alpha,
    layout_of,
    value_range,
)
from detection_fields.records import Problem, Record, Split

_SAMPLED_IMAGES, _SAMPLED_PIXELS = 200, 400_000_000
_SAMPLED_STORED = 4  # images within other files, whose headers have not been read
_BLANK = 2  # grey levels, from the darkest to the lightest
_USUAL_AREA = 288 * 384  # the default input's area in pixels


class MixedPixels(InputError):
    def __init__(self, kinds: str) -> None:
        self.kinds = kinds
        super().__init__(f"The images differ in depth or bands: {kinds}. Save them all alike.")


class Survey(NamedTuple):
    format: PixelFormat | None  # None for plain 8-bit RGB
    problems: list[Problem]


def survey_pixels(split: Split, asked: Input) -> Survey:
    """Finds the pixel format where the settings leave it open. 8-bit RGB is not decoded."""
    layout = _shared_layout(split, asked)
    if layout == RGB and asked.channels is None and asked.pixel_range is None:
        return Survey(None, [])
    channels = asked.channels or tuple(range(layout.bands))
    if max(channels) >= layout.bands:
        fault = f"input.channels names band {max(channels)}, but the images have {layout}"
        raise InputError(f"{fault}. Bands are counted from 0.")
    intake = PixelConverter(PixelFormat(*layout, channels=(), ranges=()))
    measured = [
        (record, value_range(intake(pixels, record.path))[list(channels)])
        for record, pixels in (_sample(split) if layout.dtype != "uint8" else ())
    ]
    nothing = [np.full((len(channels), 2), np.nan)]
    found = covering_range(nothing + [own for _, own in measured], layout.dtype)
    found = asked.ranges_for(len(channels)) or found
    blank = [
        Problem("blank_image", record.path, f"{record.path}: it fills a sliver of the range")
        for record, own in measured
        if record.objects and _is_sliver(own, found)
    ]
    return Survey(PixelFormat(*layout, channels, found), blank)


def _is_sliver(own: np.ndarray, whole: tuple[Range, ...]) -> bool:
    """Whether an image's range, `own`, is lost within the `whole` range. Both are by channel."""
    lows, highs = np.hsplit(np.array(whole), 2)
    levels = np.nan_to_num(np.ptp(own.clip(lows, highs) * 255 / (highs - lows), axis=1))
    return bool((np.ptp(own, axis=1) > 0).any() and levels.max() <= _BLANK)


def layouts(split: Split) -> dict[Layout, Record]:
    """Each layout that the images have, with the first record that has it."""
    found = {record.layout: record for record in reversed(split.records) if not record.stored}
    stored = split.with_records([record for record in split.records if record.stored])
    decoded = _sample(stored.sample(_SAMPLED_STORED))
    return found | {layout_of(pixels): record for record, pixels in decoded}


def sample_16_bit_images(split: Split) -> Iterator[np.ndarray]:
    """A sample of the split's 16-bit images."""
    deep = [record for record in split.records if record.stored or record.layout.dtype == "uint16"]
    return (pixels for _, pixels in _sample(split.with_records(deep)) if pixels.dtype == np.uint16)


def _shared_layout(split: Split, asked: Input) -> Layout:
    if asked.pixel_type and asked.num_bands:
        return Layout(asked.pixel_type, asked.num_bands)
    found = {
        _without_alpha(layout, split, asked): record for layout, record in layouts(split).items()
    }
    found = {RGB if layout == ("uint8", 1) else layout: record for layout, record in found.items()}
    types, counts = {layout.dtype for layout in found}, {layout.bands for layout in found}
    if (
        types == {"uint8", "uint16"}
        and counts <= {1, 3}
        and fills_16_bits(sample_16_bit_images(split))
    ):
        return RGB  # they are ordinary pictures, some of which are saved with 16 bits
    if len(types) > 1 or (len(counts) > 1 and counts != {1, 3}):
        kinds = " and ".join(f"{record.path} has {layout}" for layout, record in found.items())
        raise MixedPixels(kinds)
    return Layout(types.pop(), max(counts)) if found else RGB


def _without_alpha(layout: Layout, split: Split, asked: Input) -> Layout:
    if layout.bands not in (2, 4) or layout.bands - 1 in (asked.channels or ()):
        return layout
    alike = split.with_records(
        [record for record in split.records if record.stored or record.layout == layout]
    )
    is_alpha = all(has_alpha(pixels) for _, pixels in _sample(alike))
    return Layout(layout.dtype, layout.bands - 1) if is_alpha else layout


def _sample(split: Split) -> Iterator[tuple[Record, np.ndarray]]:
    largest = max((record.height * record.width for record in split.records), default=1)
    for record in split.sample(min(_SAMPLED_IMAGES, 1 + _SAMPLED_PIXELS // largest)).records:
        with contextlib.suppress(InputError):  # training reports it later
            yield record, images.pixels_of(record)


def image_sizes(split: Split) -> np.ndarray:
    """[images, 2], height and width."""
    sizes = [(record.height, record.width) for record in split.records]
    return np.array(sizes, float).reshape(-1, 2)


def object_sides(split: Split, size: tuple[int, int] | np.ndarray | None = None) -> np.ndarray:
    """The root of each box's area; with `size`, once its image is fitted into that."""
    return np.sqrt(split.box_sides.prod(axis=1)) * _scales(split, size)


def box_sides(split: Split, size: tuple[int, int] | np.ndarray | None = None) -> np.ndarray:
    """[objects, 2], height and width; with `size`, once the image is fitted into that."""
    return split.box_sides * _scales(split, size)[:, None]


def _scales(split: Split, size: tuple[int, int] | np.ndarray | None) -> np.ndarray:
    """For each object, the factor that fits its image into `size`."""
    if size is None:
        return np.ones(1)
    scales = (size / image_sizes(split)).min(axis=1)
    return np.repeat(scales, [len(record.objects) for record in split.records])


def input_size(split: Split) -> tuple[int, int]:
    """The images' usual shape at a modest size, or larger where the objects would get too small.

    It aims at 8 pixels across for nine in ten objects.
    """
    native = _native_size(split)
    sides = object_sides(split, native)
    return _scaled(native, 8 / np.percentile(sides, 10) if len(sides) else 0, 640 * 640)


def accurate_input_size(split: Split) -> tuple[int, int]:
    """A size that spends more time on small objects than `input_size` does.

    It aims at 12 pixels across for nine in ten, and at 32 for half if that enlarges no image.
    """
    native = _native_size(split)
    if not len(sides := object_sides(split, native)):
        return input_size(split)
    small, usual = np.percentile(sides, [10, 50])
    larger = _scaled(native, max(12 / small, min(32 / usual, 1)), 512 * 512)
    return max(input_size(split), larger, key=math.prod)


def enlarged(split: Split, size: tuple[int, int], factor: float) -> tuple[int, int]:
    """The size times up to `factor`, as far as the images have the pixels."""
    scale = np.clip(_native_size(split).max() / max(size), 1, factor)
    height, width = np.round(np.multiply(size, scale) / 32) * 32
    return int(height), int(width)


def _native_size(split: Split) -> np.ndarray:
    """The height and width that hold most images without shrinking them."""
    sizes = image_sizes(split)
    longer = sizes.max(axis=1, keepdims=True)
    return np.asarray(np.percentile(sizes / longer, 85, axis=0) * np.percentile(longer, 85))


def _scaled(native: np.ndarray, wanted: float, largest_area: int) -> tuple[int, int]:
    """At the wanted scale or the usual one, whichever is larger, in multiples of 32 pixels."""
    usual, largest = (math.sqrt(area / native.prod()) for area in (_USUAL_AREA, largest_area))
    scale = min(max(min(usual, 1), wanted), largest, 2)
    height, width = np.maximum(np.round(native * scale / 32), 2) * 32
    return int(height), int(width)


def repeat_factors(split: Split, threshold: float) -> np.ndarray | None:
    """Repeat factor sampling (Gupta et al., 2019): sqrt(threshold / the rarest class's share)."""
    if not threshold:
        return None
    classes = [
        {instance.name for instance in record.objects if not instance.crowd}
        for record in split.records
    ]
    images_with, count = Counter(name for names in classes for name in names), len(classes)
    rarest = [min((images_with[name] for name in names), default=count) for names in classes]
    return np.maximum(1, np.sqrt(threshold * count / np.array(rarest)))

"""Finds the range of values that a set of images uses, band by band."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from configs.pixel_format import Range

_NO_DATA = -9999  # maps mark missing data with this or a lower value
_MARGIN = 0.1  # of the range, on each side


def is_measured(values: np.ndarray) -> np.ndarray:
    """False for what stands for missing data: 0, NaN, very low values, and saturation."""
    highest = np.iinfo(values.dtype).max if values.dtype.kind in "iu" else math.inf
    return np.asarray((values != 0) & (values > _NO_DATA) & (values < highest))


def of_image(pixels: np.ndarray) -> np.ndarray:
    """[bands, 2], each band's lowest and highest measurement, or NaN if it has none.

    A median filter takes out hot pixels and dead lines, and leaves even the smallest objects.
    """
    found = np.full((pixels.shape[2], 2), np.nan)
    for band in range(pixels.shape[2]):
        values = np.ascontiguousarray(pixels[..., band])
        values = np.nan_to_num(values, posinf=0, neginf=0) if values.dtype.kind == "f" else values
        values = cv2.medianBlur(values, 3)
        if (measured := is_measured(values)).any():
            found[band] = cv2.minMaxLoc(values, measured.view(np.uint8))[:2]
    return found


def covering(of_images: Sequence[np.ndarray], dtype: str) -> tuple[Range, ...]:
    """For each band, a range that holds what `of_image` found in all the images."""
    lows, highs = np.fmin.reduce(of_images)[:, 0], np.fmax.reduce(of_images)[:, 1]
    return tuple(_rounded(low, high, dtype) for low, high in zip(lows, highs, strict=True))


def _rounded(low: float, high: float, dtype: str) -> Range:
    if dtype == "uint8":
        return 0, 255
    if math.isnan(low):  # the band is empty, or has nothing but 0 and saturation
        return 0, 1 if dtype == "float32" else int(np.iinfo(dtype).max)
    # Values that use most of a usual scale keep it, so that 12 bits give the picture that 8 do.
    white = (
        1 if dtype == "float32" and high <= 1 else 2 ** math.ceil(math.log2(max(high, 1) + 1)) - 1
    )
    if low >= 0 and high - low > white / 2:
        return 0, white
    margin = _MARGIN * (high - low) or abs(high)
    digits = 2 - math.floor(math.log10(margin))
    # 0 is a measurement too, unless it lies so far off that it can only be a fill.
    start = 0 if 0 <= low < high / 2 else low - margin
    return round(float(start), digits), round(float(high + margin), digits)

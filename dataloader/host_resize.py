"""The size that an image is resized to, and resizing with OpenCV.

The graph's resize, in `resize`, takes its sizes from here. This part is a file of its own because
the processes that load examples, and the callers of exported files, do without TensorFlow.
"""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from configs.data import Input


def fitted_size(
    original: Any,
    limits: Sequence[int],
    zoom: Any = 1.0,
    keep_aspect_ratio: bool = True,
    shorter_side: int | None = None,
    xp: Any = np,
) -> Any:
    """The largest size within `limits`, times `zoom`, in whole pixels and the type of `original`.

    Sizes are [2], height and width. `xp` is NumPy or TensorFlow.
    """
    height, width = original[0], original[1]
    factors = limits[0] / height, limits[1] / width
    factor = xp.minimum(*factors) if keep_aspect_ratio else xp.stack(factors)
    if shorter_side and keep_aspect_ratio:
        factor = xp.minimum(factor, shorter_side / xp.minimum(height, width))
    sides = xp.maximum(xp.round(original * factor * zoom), 1)
    return xp.stack([xp.minimum(sides[axis], limits[axis]) for axis in (0, 1)])


def size_in_input(original: Any, settings: Input, zoom: Any = 1.0, xp: Any = np) -> Any:
    """`fitted_size` for a model's input, without its padding. `original` is float32 [2]."""
    is_padded = bool(settings.keep_aspect_ratio)
    return fitted_size(original, settings.size, zoom, is_padded, settings.shorter_side, xp)


def resize(image: np.ndarray, size: Sequence[int], antialias: bool = False) -> np.ndarray:
    """Resizes [height, width, bands] bilinearly. With `antialias`, shrinking averages areas."""
    height, width = size
    if not antialias or height * width >= image.shape[0] * image.shape[1]:
        return cv2.resize(image, (width, height)).reshape(height, width, -1)
    # OpenCV averages at most four bands at once.
    groups = (image[..., first : first + 4] for first in range(0, image.shape[2], 4))
    return np.dstack(
        [cv2.resize(bands, (width, height), interpolation=cv2.INTER_AREA) for bands in groups]
    )


def fit(
    image: np.ndarray,
    size: tuple[int, int],
    padding: Sequence[float] | None,
    antialias: bool = True,
) -> tuple[np.ndarray, np.ndarray]:
    """The image at exactly `size`, and its float32 scale along y and x.

    It keeps its aspect ratio, and each band is padded below and to the right with its value in
    `padding`. Without `padding` it is stretched.
    """
    original = np.array(image.shape[:2])
    if image.shape[:2] == size:
        return image, np.ones(2, np.float32)
    fitted = fitted_size(original, size, keep_aspect_ratio=padding is not None).astype(int)
    canvas = np.full((*size, image.shape[2]), padding or 0, image.dtype)
    canvas[: fitted[0], : fitted[1]] = resize(image, fitted.tolist(), antialias)
    return canvas, (fitted / original).astype(np.float32)

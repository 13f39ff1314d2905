"""Shows transparent images as a viewer does: on white."""

import numpy as np

_SHARP = 0.9  # the share of an alpha channel's values that are wholly clear or wholly opaque


def on_white(colours: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """colours: [height, width, bands], and alpha: [height, width], both unsigned integers.

    An alpha that is the same everywhere outlines nothing, and is ignored.
    """
    opaque, white = np.iinfo(alpha.dtype).max, np.iinfo(colours.dtype).max
    if alpha.min() == alpha.max():
        return colours
    shown = colours.copy()
    for row in np.flatnonzero(alpha.min(axis=1) < opaque):  # all rows at once would take gigabytes
        cover = alpha[row, :, None] / np.float32(opaque)
        shown[row] = np.round(white - cover * (white - colours[row]))
    return shown


def has_alpha(pixels: np.ndarray) -> bool:
    """Whether the last of two or four bands is transparency, and not a measurement.

    A TIFF's tags cannot tell, since most writers call any fourth band alpha. Transparency is the
    same everywhere, or else nearly all clear or opaque.
    """
    if pixels.shape[2] not in (2, 4) or pixels.dtype.kind != "u":
        return False
    last = pixels[..., -1]
    sharp = np.count_nonzero(opaque := last == np.iinfo(last.dtype).max) + np.count_nonzero(
        last == 0
    )
    return bool(last.min() == last.max() or (opaque.any() and sharp >= _SHARP * last.size))


def flattened(pixels: np.ndarray) -> np.ndarray:
    """Without the last band, which is applied first if it is transparency."""
    colours = np.ascontiguousarray(pixels[..., :-1])
    return on_white(colours, pixels[..., -1]) if has_alpha(pixels) else colours

"""Small grey versions of images, and how alike two of them are."""

from typing import NamedTuple

import cv2
import numpy as np

_HEIGHT, _WIDTH, _SQUARE = 48, 64, 8  # of a thumbnail, and of the squares that it is compared in
_FLAT = 1.5  # grey levels; a square with weaker detail shows nothing
_MIN_CORRELATION = 0.75  # of two squares that show the same
_COPY_TOLERANCE = 8  # grey levels, which resizing and recompression stay within
_WINDOW = cv2.createHanningWindow((_WIDTH, _HEIGHT), cv2.CV_32F)


class Likeness(NamedTuple):
    share: float  # of the squares that show anything, those that show the same
    shift: tuple[float, float] = (0, 0)  # y and x, in fractions, from the first to the second
    is_copy: bool = False  # whether nothing differs, not even a small object


def of(pixels: np.ndarray) -> bytes:
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    return cv2.resize(grey, (_WIDTH, _HEIGHT), interpolation=cv2.INTER_AREA).tobytes()


def detail(thumbnail: bytes) -> np.ndarray:
    """float32 [height, width], without the broad shading that unrelated pictures share too."""
    grey = np.frombuffer(thumbnail, np.uint8).reshape(_HEIGHT, _WIDTH).astype(np.float32)
    return grey - cv2.GaussianBlur(grey, (0, 0), 2)


def outline(details: np.ndarray) -> np.ndarray:
    """A short vector of length 1. Those of like pictures have a large dot product."""
    coarse = _shrunk(details, 4).ravel()
    return coarse / (np.linalg.norm(coarse) + 1e-6)


def likeness(first: np.ndarray, second: np.ndarray) -> Likeness:
    """Compares two pictures' detail as they lie, and again with the camera's move undone."""
    share = _share(first, second)
    is_copy = share > 0.5 and np.abs(first - second).max() <= _COPY_TOLERANCE
    (x, y), _ = cv2.phaseCorrelate(first * _WINDOW, second * _WINDOW)
    if not is_copy and abs(x) < _WIDTH / 4 and abs(y) < _HEIGHT / 4:
        moved = cv2.warpAffine(first, np.array([[1, 0, x], [0, 1, y]]), (_WIDTH, _HEIGHT))
        if (aligned := _share(moved, second)) > share:
            return Likeness(aligned, (y / _HEIGHT, x / _WIDTH))
    return Likeness(share, is_copy=bool(is_copy))


def _share(first: np.ndarray, second: np.ndarray) -> float:
    ours, theirs = _shrunk(first * first, _SQUARE), _shrunk(second * second, _SQUARE)
    shows = np.maximum(ours, theirs) > _FLAT**2
    agrees = _shrunk(first * second, _SQUARE) > _MIN_CORRELATION * np.sqrt(ours * theirs)
    return float((shows & agrees).sum() / max(shows.sum(), 4))


def _shrunk(values: np.ndarray, factor: int) -> np.ndarray:
    size = _WIDTH // factor, _HEIGHT // factor
    return cv2.resize(values, size, interpolation=cv2.INTER_AREA)

"""Decodes image files into the pixels that a viewer shows."""

from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image

from configs.errors import InputError, blaming

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff")
_ADVICE = "Replace the file or remove it."

cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)  # we report faults ourselves


def read_image(path: Path) -> np.ndarray:
    """Returns uint8 RGB, [height, width, 3], turned as its EXIF orientation says."""
    with blaming(path, _ADVICE, cv2.error):
        encoded = np.fromfile(path, np.uint8)
        # Unlike `imread`, `imdecode` refuses a truncated file.
        pixels = cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB) if encoded.size else None
    if pixels is None:
        raise InputError(f"{path}: not an image, or cut short. {_ADVICE}")
    return pixels


def read_header(path: Path) -> tuple[int, int, bool]:
    """Height and width as displayed, and whether EXIF turns the image on its side."""
    with blaming(path, _ADVICE, Image.DecompressionBombError), Image.open(path) as image:
        sideways = image.getexif().get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
        width, height = image.size
        # Pillow has already turned a TIFF's size.
        turn = sideways and image.format != "TIFF"
    return (width, height, sideways) if turn else (height, width, sideways)

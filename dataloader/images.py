"""Decodes image files into the pixels that a viewer shows."""

import io
import warnings
from pathlib import Path
from typing import BinaryIO

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps

from configs import limits
from configs.errors import InputError, blaming
from dataloader import image_types
from dataloader.records import Record

SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff"),
    *(".avif", ".gif", ".jp2", ".pgm", ".ppm"),
)
UNSUPPORTED_SUFFIXES = tuple(image_types.NAMES)  # reading one says which type it is
_ADVICE = "Replace the file or remove it."

cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)  # we report faults ourselves
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # we have our limit
warnings.filterwarnings("ignore", category=UserWarning, module="PIL.TiffImagePlugin")


def read_image(path: Path) -> np.ndarray:
    """Returns uint8 RGB, [height, width, 3], turned as its EXIF orientation says."""
    with blaming(path, _ADVICE):
        return decode(path.read_bytes(), path)


def pixels_of(record: Record) -> np.ndarray:
    return record.stored() if record.stored else read_image(record.path)


def decode(content: bytes, name: object, mode: int = cv2.IMREAD_COLOR_RGB) -> np.ndarray:
    with opened(io.BytesIO(content), name) as image, blaming(name, _ADVICE, cv2.error):
        if image.format == "AVIF" or (image.format, image.mode) == ("TIFF", "RGBA"):
            return _decode_with_pillow(image, name, mode)
        # Unlike `imread`, `imdecode` refuses a truncated file.
        pixels = cv2.imdecode(np.frombuffer(content, np.uint8), mode)
    if pixels is None:
        raise InputError(f"{name}: not an image, or cut short. {_ADVICE}")
    return pixels


def read_header(path: Path) -> tuple[int, int, bool]:
    """Height and width as displayed, and whether EXIF turns the image on its side."""
    with blaming(path, _ADVICE, SyntaxError, ValueError), path.open("rb") as stream:
        image = opened(stream, path)
        sideways = image.getexif().get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
        width, height = image.size
        turn = sideways and image.format != "TIFF"  # Pillow has already turned a TIFF's size
    return (width, height, sideways) if turn else (height, width, sideways)


def opened(source: BinaryIO, name: object) -> Image.Image:
    """Reads no more than the header, so an image past the limit costs no memory."""
    image_types.require_supported(source, name)
    try:
        image = Image.open(source)
    except Image.DecompressionBombError as error:  # at a limit of its own, which is above ours
        raise limits.LimitError(f"{name}: {error} Cut it into tiles.") from error
    except (OSError, SyntaxError, ValueError, RuntimeError) as error:
        raise InputError(f"{name}: not an image, or cut short. {_ADVICE}") from error
    limits.check_pixels(image.height, image.width, name)
    return image


def _decode_with_pillow(image: Image.Image, name: object, mode: int) -> np.ndarray:
    """OpenCV overlooks an AVIF's rotation, if it reads AVIF, and darkens a TIFF by its alpha."""
    with blaming(name, _ADVICE, SyntaxError, ValueError, RuntimeError, EOFError):
        upright = image if mode & cv2.IMREAD_IGNORE_ORIENTATION else ImageOps.exif_transpose(image)
        return np.array(upright.convert("L" if mode == cv2.IMREAD_GRAYSCALE else "RGB"))

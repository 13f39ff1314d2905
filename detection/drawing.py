"""Draws detections on their image."""

import colorsys
import importlib.metadata
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps
from pycocotools import mask as rle

from modeling.detections import Detections

# Pillow's own font lacks most accents.
_FONT = importlib.metadata.distribution("matplotlib").locate_file(
    "matplotlib/mpl-data/fonts/ttf/DejaVuSans.ttf"
)


def draw(
    pixels: np.ndarray,
    found: Detections,
    class_names: Sequence[str],
    with_scores: bool = True,
    side: int | None = None,
) -> Image.Image:
    """pixels: uint8 RGB. Each class has its colour, and each mask one of its own.

    With `side`, the picture is scaled to that longer side before boxes and text are drawn.
    """
    canvas = np.array(pixels)
    for index, encoded in enumerate(found.encoded_masks or []):
        inside = rle.decode(encoded) > 0
        canvas[inside] = 0.55 * canvas[inside] + 0.45 * np.array(_colour(index))
    image = Image.fromarray(canvas)
    if side:
        image = ImageOps.contain(image, (side, side))
    boxes = found.boxes * image.width / pixels.shape[1]
    pen = ImageDraw.Draw(image)
    font = ImageFont.truetype(str(_FONT), max(10, max(image.size) // 55))
    thickness = max(1, max(image.size) // 320)
    colours = [_colour(class_names.index(label)) for label in found.labels]
    for box, colour in zip(boxes[::-1].tolist(), colours[::-1], strict=True):
        pen.rectangle(box, outline=colour, width=thickness)

    written = np.zeros(image.size[::-1], bool)
    for index, (x0, y0, x1, _) in enumerate(boxes.tolist()):
        parts = [found.labels[index]] if len(class_names) > 1 else []
        text = " ".join(parts + ([f"{found.scores[index]:.2f}"] if with_scores else []))
        width, height = int(font.getlength(text)) + 2, int(font.size) + 3
        x, y = max(0, min(int(x0), image.width - width)), max(0, int(y0) - height)
        # A caption gives way to a surer detection's, and to a crowd of objects smaller than itself.
        crowded = len(found) > 10 and width > 1.2 * (x1 - x0)
        if text and not crowded and not written[y : y + height, x : x + width].any():
            written[y : y + height, x : x + width] = True
            pen.rectangle((x, y, x + width, y + height), fill=colours[index])
            pen.text((x + 1, y), text, fill="black", font=font)
    return image


def _colour(index: int) -> tuple[int, int, int]:
    """Steps of the golden ratio keep any number of hues apart."""
    red, green, blue = colorsys.hsv_to_rgb((0.15 + index * 0.618) % 1, 0.7, 1.0)
    return int(255 * red), int(255 * green), int(255 * blue)

"""The picture that `predict` writes for an image, and how to tell one from a photograph."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps

from configs.errors import InputError
from dataloader import images
from dataloader.pixels import bands
from detection.predicting import drawing
from modeling.detections import Detections

_MIN_SIDE = 320  # a smaller picture is enlarged, or its captions would hide it


def drawn(pixels: np.ndarray, found: Detections, class_names: Sequence[str]) -> Image.Image:
    return drawing.draw(bands.visible(pixels), found, class_names, side=_enlarged_side(pixels))


def save(picture: Image.Image, target: Path | IO[bytes], source: Path) -> None:
    kind = Image.registered_extensions().get(source.suffix.lower(), "PNG")
    picture.save(target, kind, quality=92)


def is_drawing(path: Path, source: Path, box: Sequence[float] | None) -> bool:
    """Whether `predict` wrote `path` for an image like `source`. `box` is one that it drew."""
    try:
        bare = Image.fromarray(pixels := bands.visible(images.read_image(source)))
        if side := _enlarged_side(pixels):
            bare = ImageOps.contain(bare, (side, side))
        save(bare, content := io.BytesIO(), source)
        if content.getvalue() == path.read_bytes():  # nothing was detected
            return True
        with Image.open(path) as theirs, Image.open(content) as ours:
            if not box or _encoding(theirs) != _encoding(ours):
                return False
            # A JPEG blurs the lines, but its tables of quality are signature enough.
            scale = bare.width / pixels.shape[1]
            return theirs.format == "JPEG" or _has_corner(theirs, np.multiply(box, scale))
    except (InputError, OSError):
        return False


def _enlarged_side(pixels: np.ndarray) -> int | None:
    longer: int = max(pixels.shape[:2])
    return longer * -(-_MIN_SIDE // longer) if longer < _MIN_SIDE / 2 else None


def _encoding(image: Image.Image) -> tuple[object, ...]:
    return image.format, image.size, image.mode, image.info, getattr(image, "quantization", None)


def _has_corner(image: Image.Image, box: np.ndarray) -> bool:
    """Whether a class's colour, which is as bright as can be, lies where the box ends."""
    x, y = (box[:2] + box[2:]).astype(int).tolist()
    near = np.asarray(image.crop((x - 2, y - 2, x + 3, y + 3)))
    return bool(((near.max(axis=-1) == 255) & (near.min(axis=-1) < 200)).any())

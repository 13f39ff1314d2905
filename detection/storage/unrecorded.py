"""Tells a command's output by its content, since the first release kept no record of its outputs.

Each test is narrow. Another program's file of the same format must fail it, or it would be lost.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from detection.storage import files

_RESULT = ["image_id", "category_id", "bbox", "score"]
_PREDICTION = ["category", "category_id", "bbox", "score"]
_IMAGE = ["id", "file_name", "height", "width", "path"]


def is_report(path: Path) -> bool:
    return b": report</title>" in path.read_bytes()


def is_results(path: Path) -> bool:
    """Of `eval --out`. Other detectors write the same keys, but do not round as it does."""
    results = _parsed(path)
    if not _all_have(results, _RESULT) or not _is_written_as(path, files.to_json(results)):
        return False
    scores = [each["score"] for each in results]
    if not all(isinstance(each, float) and round(each, 6) == each for each in scores):
        return False
    return not scores or any(round(each, 5) != each for each in scores)


def predicted_boxes(path: Path) -> dict[str, list[float]] | None:
    """A box of each file in a `predictions.json` of `predict`. None for any other JSON."""
    entries = _parsed(path)
    if not _all_have(entries, ["file_name", *_PREDICTION], besides=("frame", "seconds")):
        return None
    if not _is_written_as(path, "[" + ",\n".join(map(files.to_json, entries)) + "]\n"):
        return None
    return {each["file_name"]: each["bbox"] for each in entries}


def is_conversion(path: Path) -> bool:
    """Of `inspect --to_coco`. A labelling tool that saves it again changes keys and layout."""
    content = _parsed(path)
    return (
        _all_have([content], ["info", "images", "categories", "annotations"])
        and bool(content["images"])
        and _all_have(content["images"], _IMAGE)
        and _is_written_as(path, files.to_json(content))
    )


def is_sheet(path: Path, columns: int, cell: int) -> bool:
    """Of `inspect --show`: square cells with white lines between them."""
    try:
        with Image.open(path) as image:
            if image.width != columns * cell or image.height % cell:
                return False
            pixels = np.asarray(image.convert("L"))
    except OSError:
        return False
    return bool(min(pixels[::cell].mean(), pixels[:, ::cell].mean()) > 250 > pixels.min())


def _parsed(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None


def _all_have(entries: Any, keys: list[str], besides: tuple[str, ...] = ()) -> bool:
    """Whether it is a list of objects with these keys in this order, and at most a mask after."""
    return isinstance(entries, list) and all(
        isinstance(each, dict) and [k for k in each if k not in (*besides, "segmentation")] == keys
        for each in entries
    )


def _is_written_as(path: Path, text: str) -> bool:
    return path.read_text("utf-8", errors="replace") == text

"""Tells which images of a COCO file still have the labels that a model gave them.

Such a file says so in its description, and each image has a digest of its annotations. A person
who corrects an image in place changes that digest. A labelling tool's export has neither.
"""

import hashlib
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

from dataloader.reading.folder import grouped, read_json, read_start
from detection_fields.records import Id

DESCRIPTION = "Model-labelled by `detection`."
SHEET = "contact_sheet.png"  # it lies beside such labels, and is none of their images
_KEY = "model_labelled"
_EDITABLE = "category_id", "bbox", "segmentation", "keypoints", "corners"


def mark(coco: dict[str, Any], image_ids: Container[Id]) -> None:
    """Marks these images of an annotation file as model-labelled, in place."""
    by_image = grouped(coco["annotations"], lambda annotation: annotation["image_id"])
    for image in (image for image in coco["images"] if image["id"] in image_ids):
        image[_KEY] = _digest(by_image[image["id"]])
        coco["info"] = {"description": DESCRIPTION}


def uncorrected(coco: dict[str, Any]) -> set[Id]:
    """The ids of the model-labelled images. In a file without digests, scores mark them."""
    if not (isinstance(info := coco.get("info"), dict) and info.get("description") == DESCRIPTION):
        return set()
    by_image = grouped(coco["annotations"], lambda annotation: annotation["image_id"])
    has_digests = any(_KEY in image for image in coco["images"])

    def is_uncorrected(image: dict[str, Any]) -> bool:
        annotations = by_image[image["id"]]
        if has_digests:
            return image.get(_KEY) == _digest(annotations)
        return all("score" in annotation for annotation in annotations)

    return {image["id"] for image in coco["images"] if is_uncorrected(image)}


def image_names(path: Path) -> set[str]:
    """The file names that a model-labelled file lists. Any other JSON file gives none."""
    if DESCRIPTION.encode() not in read_start(path):
        return set()
    content = read_json(path)
    images = content.get("images") if isinstance(content, dict) else None
    if not isinstance(images, list):
        return set()
    return {Path(str(image.get("file_name"))).name for image in images if isinstance(image, dict)}


def _digest(annotations: list[dict[str, Any]]) -> str:
    """A hash of the labels, which stays the same if a program only saves the file again."""
    texts = (
        " ".join(_words([annotation.get(key) for key in _EDITABLE])) for annotation in annotations
    )
    return hashlib.sha256("\n".join(sorted(texts)).encode()).hexdigest()[:12]


def _words(value: Any) -> Iterator[str]:
    if isinstance(value, dict):  # an RLE mask
        value = value.get("counts")
    if isinstance(value, list | tuple):
        yield from (word for part in value for word in _words(part))
    elif value is not None:
        yield f"{value:.2f}" if isinstance(value, int | float) else str(value)

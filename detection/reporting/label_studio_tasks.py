"""Writes a data set as Label Studio's tasks. A model's labels arrive as predictions to review."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.etree import ElementTree

import numpy as np

from configs.errors import log
from detection.storage import files
from detection.storage.writer import Writer
from detection_fields import corners, segmentations
from detection_fields.records import Object, Record

FILES = TASKS, TEMPLATE = "tasks.json", "template.xml"
_TOOLS = {"rectanglelabels": "RectangleLabels", "polygonlabels": "PolygonLabels"}


def write(records: Sequence[Record], names: list[str], folder: Path, writer: Writer) -> None:
    # Label Studio serves only a folder that lies below its root.
    images = Path(os.path.commonpath([os.path.abspath(record.path.parent) for record in records]))
    with writer.writing(folder / TASKS) as partial, files.json_list(partial) as append:
        for record in records:
            append(_task(record, images.parent))
    view = ElementTree.Element("View")
    ElementTree.SubElement(view, "Image", name="image", value="$image", zoom="true")
    for name, tag in _TOOLS.items():
        tool = ElementTree.SubElement(view, tag, name=name, toName="image")
        tool.extend(ElementTree.Element("Label", value=name) for name in names)
    ElementTree.indent(view)
    with writer.writing(folder / TEMPLATE) as partial:
        ElementTree.ElementTree(view).write(partial, "utf-8")
    if any(instance.crowd or instance.skeleton for r in records for instance in r.objects):
        log.warning("The tasks have neither keypoints nor the marks of crowds.")
    log.info(
        "Wrote %s. Start Label Studio with LABEL_STUDIO_LOCAL_FILES_SERVING_ENABLED=true and "
        "LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT=%s. Make a project with %s, add %s as its local "
        "storage without syncing it, and import the tasks.",
        *(folder / TASKS, images.parent, folder / TEMPLATE, images),
    )


def _task(record: Record, root: Path) -> dict[str, Any]:
    path = Path(os.path.abspath(record.path)).relative_to(root).as_posix()
    answer: dict[str, Any] = {"result": [_region(instance, record) for instance in record.objects]}
    task = {"data": {"image": f"/data/local-files/?d={quote(os.fsencode(path))}"}}
    if record.is_model_labelled:
        return task | {"predictions": [answer | {"model_version": "model-labelled"}]}
    return task | {"annotations": [answer]}


def _region(instance: Object, record: Record) -> dict[str, Any]:
    """Places are in percent of the image. A rectangle turns clockwise about its first corner."""
    percent, kind = 100 / np.array([record.width, record.height]), "rectanglelabels"
    y0, x0, y1, x1 = instance.box
    start, sides, degrees = np.array([x0, y0]), np.array([x1 - x0, y1 - y0]), 0.0
    if stated := corners.stated(instance):
        points = np.reshape(stated, (4, 2))
        (x, y), (u, v) = points[1] - points[0], points[3] - points[0]
        if x * v < y * u:  # they run anticlockwise
            (x, y), (u, v) = (u, v), (x, y)
        start, sides = points[0], np.hypot([x, u], [y, v])
        degrees = math.degrees(math.atan2(y, x)) % 360
    place = [*(start * percent).tolist(), *(sides * percent).tolist(), degrees]
    value: dict[str, Any] = dict(zip(("x", "y", "width", "height", "rotation"), place, strict=True))
    if not stated and instance.mask and (outlines := segmentations.outlines(instance.mask)):
        largest = max(outlines, key=lambda outline: segmentations.area([outline]))
        kind, value = "polygonlabels", {"points": (np.reshape(largest, (-1, 2)) * percent).tolist()}
    region = {"type": kind, "from_name": kind, "to_name": "image"}
    sizes = {"original_width": record.width, "original_height": record.height}
    score = {key: value for key, value in (instance.extra or {}).items() if key == "score"}
    return region | sizes | score | {"value": value | {kind: [instance.name]}}

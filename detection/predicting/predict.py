"""`detection.predict`: from files and cameras to a folder of drawings and detections."""

import os
from collections.abc import Sequence
from pathlib import Path

from configs.data import Place, Places
from configs.errors import InputError
from detection import terminal
from detection.predicting import detector, loading, outputs, thresholds
from detection.storage.writer import Writer, local_path


def predict(
    model: Place,
    images: Place | int | Sequence[Place | int],
    out: Place | None = None,
    *,
    to_coco: Place | None = None,
    min_score: thresholds.MinScore = None,
    classes: detector.Classes = None,
    min_precision: float | None = None,
    data: Places | None = None,
    tile: detector.Tile = None,
    size: loading.Size = None,
    nms_iou: float | None = None,
    trust: bool = False,
    overwrite: bool = False,
) -> None:
    """Writes what `detection predict` does, and takes its flags. A number is a camera's index.

    To get the detections themselves, use `load`.
    """
    terminal.show_messages()
    folder = local_path(out, "--out") if out else None
    labels = local_path(to_coco, "--to_coco") if to_coco else None
    given = [images] if isinstance(images, str | os.PathLike | int) else images
    cameras = list(dict.fromkeys(each for each in given if isinstance(each, int)))
    if not folder and (cameras or not labels):
        raise InputError("Give --out, a folder for the detections and their pictures.")
    if data and min_precision is None:
        raise InputError("--data is for --min_precision. To score a model, use `detection eval`.")
    thresholds.check(min_score, min_precision)
    detector.check_tile(tile)
    loading.checked(size, nms_iou)
    loading.require(model)
    paths = [Path(each).expanduser() for each in given if not isinstance(each, int)]
    names = outputs.name_inputs(paths, folder) if paths or not cameras else {}
    writer = Writer("predict", overwrite, [model, *names])
    outputs.claim(writer, names, folder, labels, cameras)
    opened = loading.load(model, trust, size=size, nms_iou=nms_iou)
    lowest = opened.thresholds(min_score, classes, min_precision, data)
    outputs.write(opened, names, folder, labels, lowest, tile, writer, cameras)

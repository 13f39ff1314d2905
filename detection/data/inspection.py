"""`detection inspect`: what a data set holds and what is wrong with it; and conversions."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from configs.errors import InputError, blaming
from configs.messages import log
from configs.schema import Params
from dataloader import dataset_warnings, datasets, images, problems, statistics
from dataloader.formats import coco, tfrecord
from dataloader.records import DataSet, Split
from detection import fields
from detection.predicting import drawing
from detection.storage import files

_SHEET_COLUMNS, _SHEET_ROWS, _CELL = 4, 3, 400


def open_data(path: str, params: Params) -> DataSet:
    """With the problems that training by `params` would meet."""
    data = datasets.read(path, params.data.images, params.data.format)
    if split := next((each for name, each in _in_order(data) if each.records), None):
        size = params.input.output_size
        size = statistics.input_size(split) if size == "auto" else size
        data.problems.extend(dataset_warnings.too_small(split, size))
    return data


def summary(data: DataSet) -> dict[str, Any]:
    def spread(values: np.ndarray) -> dict[str, float] | None:
        figures = np.percentile(values, [0, 50, 100]).round(1).tolist() if len(values) else None
        return figures and dict(zip(("min", "median", "max"), figures, strict=True))

    def of(split: Split) -> dict[str, Any]:
        counts, sizes = split.class_counts(), statistics.image_sizes(split)
        return {
            "images": len(split.records),
            "objects": counts.total(),
            "classes": {name: counts[name] for name in split.category_ids if counts[name]},
            "masks": sum(bool(each.mask) for record in split.records for each in record.objects),
            "image_height": spread(sizes[:, 0]),
            "image_width": spread(sizes[:, 1]),
            "object_side": spread(statistics.object_sides(split)),
            "objects_per_image": spread(np.array([len(each.objects) for each in split.records])),
        }

    return {
        "format": data.format,
        "splits": {name: of(split) for name, split in _in_order(data)},
        "problems": [vars(each) | {"file": str(each.file)} for each in data.problems],
    }


def text(data: DataSet) -> str:
    splits = summary(data)["splits"]

    def shown(value: Any) -> str:
        is_spread = isinstance(value, dict)
        return " / ".join(f"{each:g}" for each in value.values()) if is_spread else str(value or 0)

    columns = list(splits.values())
    keys = [key for key in columns[0] if key != "classes"]
    classes = dict.fromkeys(name for each in splits.values() for name in each["classes"])
    rows = [(f"format: {data.format}", list(splits))]
    rows += [(key.replace("_", " "), [shown(each[key]) for each in columns]) for key in keys]
    rows += [("(least / median / most)", []), ("", [])]
    rows += [(name, [shown(each["classes"].get(name)) for each in columns]) for name in classes]
    width = max(len(name) for name, _ in rows)
    lines = [
        (name.ljust(width) + "".join(cell.rjust(22) for cell in cells)).rstrip()
        for name, cells in rows
    ]
    return "\n".join([*lines, "", *(problems.summarise(data.problems) or ["No problems found."])])


def show(data: DataSet, path: Path) -> None:
    """Draws a sheet of labelled samples, spread over the splits."""
    everything = Split([record for _, split in _in_order(data) for record in split.records], {})
    samples = everything.sample(_SHEET_COLUMNS * _SHEET_ROWS).records
    names = list({name: None for split in data.splits.values() for name in split.category_ids})
    rows = max(1, -(-len(samples) // _SHEET_COLUMNS))
    sheet = Image.new("RGB", (_SHEET_COLUMNS * _CELL, rows * _CELL), "white")
    for index, record in enumerate(samples):
        pixels, labels = images.pixels_of(record), fields.labelled(record)
        picture = drawing.draw(pixels, labels, names, with_scores=False, side=_CELL - 8)
        row, column = divmod(index, _SHEET_COLUMNS)
        sheet.paste(picture, (column * _CELL + 4, row * _CELL + 4))
    _refuse_to_replace(path, data)
    with blaming(path, "Give --show a file that ends in .png.", ValueError):
        path.parent.mkdir(parents=True, exist_ok=True)
        sheet.save(path)


def to_coco(data: DataSet, folder: Path) -> None:
    """`file_name` is within the images' folder. The key `path` leads there from `folder`."""
    splits = {folder / f"{name}.json": each for name, each in data.splits.items() if each.records}
    for path in splits:
        _refuse_to_replace(path, data)
    for path, split in splits.items():
        content = coco.to_coco(split)
        root = os.path.commonpath([record.path.parent for record in split.records])
        for image, record in zip(content["images"], split.records, strict=True):
            image["file_name"] = record.path.relative_to(root).as_posix()
            image["path"] = Path(os.path.relpath(record.path, folder.resolve())).as_posix()
        with blaming(path, "Give another folder."):
            folder.mkdir(parents=True, exist_ok=True)
            path.write_text(files.to_json(content), "utf-8")
        log.info("Wrote %s", path)
        if any(record.stored for record in split.records):
            log.warning("Its images lie within other files, so it holds only their labels.")


def to_tfrecord(data: DataSet, folder: str) -> None:
    import tensorflow as tf

    with blaming(folder, "Give another folder.", tf.errors.OpError):
        tf.io.gfile.makedirs(folder)
        # Shards of an earlier, larger set would be read along with the new ones.
        old = [each for each in tf.io.gfile.listdir(folder) if each.endswith(".tfrecord")]
    if old:
        raise InputError(f"{folder} holds {old[0]} already. Give --to_tfrecord an empty folder.")
    for name, split in data.splits.items():
        tfrecord.write(split, prefix := f"{folder.rstrip('/')}/{name}")
        log.info("Wrote %s-*.tfrecord", prefix)


def _in_order(data: DataSet) -> list[tuple[str, Split]]:
    return [(name, data.splits[name]) for name in ("train", "val", "test") if name in data.splits]


def _refuse_to_replace(path: Path, data: DataSet) -> None:
    records = (record for split in data.splits.values() for record in split.records)
    sources = {each for record in records for each in (record.path, record.label_file)}
    if path.exists() and any(each.name == path.name and path.samefile(each) for each in sources):
        raise InputError(f"{path} is part of the data set. Write somewhere else.")

"""`detection inspect`: what a data set holds, what is wrong with it, and its conversions."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from configs.data import RGB, Place, Places, is_url
from configs.errors import InputError, as_input_error, log, some_of
from configs.schema import Params
from dataloader import crowds, datasets, images, problems, splitting, statistics, tiling
from dataloader.checks import dataset_warnings
from dataloader.formats import coco, tfrecord
from dataloader.reading.folder import Options
from detection import settings, terminal
from detection.data import splits
from detection.reporting import label_studio_tasks
from detection.storage import files, ownership
from detection.storage.writer import Writer, local_path
from detection_fields import fields
from detection_fields.detections import Detections, draw
from detection_fields.records import DataSet, Problem, Record, Split

_SHEET_COLUMNS, _SHEET_ROWS, _CELL = 4, 3, 400

Pixels = dict[str, dict[str, Any]]  # by split


def inspect(
    data: Places,
    params: settings.Recipe | None = None,
    *,
    show: Place | None = None,
    to_coco: Place | None = None,
    to_tfrecord: Place | None = None,
    to_label_studio: Place | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Returns what `detection inspect --json` prints, and writes what its flags ask for.

    `params` give the recipe that the data is checked against, `data.images` and `data.format`.
    """
    terminal.show_messages()
    params = settings.load_params(params or "auto")
    opened, pixels = _survey_pixels(_open_data(data, params), params)
    sheet, coco, tfrecord = (os.fspath(place or "") for place in (show, to_coco, to_tfrecord))
    _write_conversions(opened, sheet, coco, tfrecord, os.fspath(to_label_studio or ""), overwrite)
    return _summary(opened, pixels)


def _open_data(path: Places, params: Params) -> DataSet:
    """Reads the data, with the problems that training by `params` would meet."""
    options = Options.from_settings(params.data)
    data = datasets.read(path, params.data.images, params.data.format, options)
    data = crowds.as_objects(data) if params.input.crowds_as_objects else data
    data = splitting.as_trained_on(data)
    if params.input.classes != "auto":
        renames = params.input.renames
        renamed = {
            name: datasets.with_classes(split, renames) for name, split in data.splits.items()
        }
        data = replace(data, splits=renamed)
    if split := next((split for _, split in splits.in_order(data) if split.records), None):
        if params.input.tile == "auto":
            given = params.input.output_size
            tile = tiling.suitable_size(split, None if given == "auto" else given)
        else:
            tile = params.input.tile_size
        split, size = tiling.as_crops(split, tile), params.input.output_size
        rule = statistics.input_size if params.asked is None else statistics.accurate_input_size
        size = rule(split) if size == "auto" else size
        data.problems.extend(dataset_warnings.too_small(split, size))
    return data


def _survey_pixels(data: DataSet, params: Params) -> tuple[DataSet, Pixels]:
    """Each split's depth, bands and range, and the data with the problems that those show."""
    described, found = Pixels(), list(data.problems)
    for name, split in data.splits.items():
        try:
            format_, blank = statistics.survey_pixels(split, params.input)
        except statistics.MixedPixels as mixed:
            found.append(Problem("mixed_pixels", split.records[0].label_file, mixed.kinds))
            described[name] = dict.fromkeys(("pixel_type", "bands", "pixel_range"))
            continue
        dtype, count = format_.layout if format_ else RGB
        ranges = format_.ranges if format_ else [(0, 255)] * count
        described[name] = {"pixel_type": dtype, "bands": count, "pixel_range": list(ranges)}
        found += blank
    return replace(data, problems=found), described


def _summary(data: DataSet, pixels: Pixels) -> dict[str, Any]:
    records = [record for split in data.splits.values() for record in split.records]
    further = fields.for_task(fields.held_by(records))[1:]

    def spread(values: np.ndarray) -> dict[str, float] | None:
        figures = np.percentile(values, [0, 50, 100]).round(1).tolist() if len(values) else None
        return figures and dict(zip(("min", "median", "max"), figures, strict=True))

    def describe(split: Split) -> dict[str, Any]:
        counts, sizes = split.class_counts(), statistics.image_sizes(split)
        objects = [instance for record in split.records for instance in record.objects]
        return {
            "images": len(split.records),
            "objects": counts.total(),
            "classes": {name: counts[name] for name in split.category_ids if counts[name]},
            **{field.name: sum(map(field.is_given, objects)) for field in further},
            "image_height": spread(sizes[:, 0]),
            "image_width": spread(sizes[:, 1]),
            "object_side": spread(statistics.object_sides(split)),
            "objects_per_image": spread(
                np.array([len(record.objects) for record in split.records])
            ),
        }

    return {
        "format": data.format,
        "splits": {name: describe(split) | pixels[name] for name, split in splits.in_order(data)},
        "problems": [vars(problem) | {"file": str(problem.file)} for problem in data.problems],
    }


def text(summarised: dict[str, Any]) -> str:
    by_split = summarised["splits"]
    found = (
        Problem(entry["kind"], Path(entry["file"]), entry["message"])
        for entry in summarised["problems"]
    )

    def shown(value: Any) -> str:
        if isinstance(value, list):  # the range of all the bands
            return f"{np.min(value):g} to {np.max(value):g}"
        is_spread = isinstance(value, dict)
        return (
            " / ".join(f"{number:g}" for number in value.values()) if is_spread else str(value or 0)
        )

    columns = list(by_split.values())
    keys = [key for key in columns[0] if key != "classes"]
    classes = dict.fromkeys(name for column in by_split.values() for name in column["classes"])
    rows = [(f"format: {summarised['format']}", list(by_split))]
    rows += [(key.replace("_", " "), [shown(column[key]) for column in columns]) for key in keys]
    rows += [("(least / median / most)", []), ("", [])]
    rows += [(name, [shown(column["classes"].get(name)) for column in columns]) for name in classes]
    width = max(len(name) for name, _ in rows)
    lines = [
        (name.ljust(width) + "".join(cell.rjust(22) for cell in cells)).rstrip()
        for name, cells in rows
    ]
    return "\n".join([*lines, "", *(problems.summarise(found) or ["No problems found."])])


def _write_conversions(
    data: DataSet, show: str, to_coco: str, to_tfrecord: str, to_label_studio: str, overwrite: bool
) -> None:
    """The arguments are the flags of `detection inspect`. If one is refused, none is written."""
    writer = Writer("inspect", overwrite, splits.files_of(data))
    named = {name: split for name, split in data.splits.items() if split.records}
    if sheet := show and local_path(show, "--show"):
        if Image.registered_extensions().get(sheet.suffix.lower()) not in Image.SAVE:
            raise InputError(f"{sheet} is no picture's name. Give --show a file that ends in .png.")
        writer.claim(sheet, "--show")
    if folder := to_coco and local_path(to_coco, "--to_coco"):
        for name in named:
            writer.claim(folder / f"{name}.json", "--to_coco")
    if tasks := to_label_studio and local_path(to_label_studio, "--to_label_studio"):
        for name in label_studio_tasks.FILES:
            writer.claim(tasks / name, "--to_label_studio")
    if to_tfrecord and is_url(to_tfrecord):
        _to_bucket(named, to_tfrecord.rstrip("/"))
    elif to_tfrecord:
        _to_tfrecord(named, local_path(to_tfrecord, "--to_tfrecord"), writer)
    if folder:
        _to_coco(named, folder, writer)
    records = [record for _, split in splits.in_order(data) for record in split.records]
    names = list({name: None for split in data.splits.values() for name in split.category_ids})
    if tasks:
        label_studio_tasks.write(records, names, tasks, writer)
    if sheet:
        picture = contact_sheet(records, names)
        with writer.writing(sheet) as partial:
            picture.save(partial)


def contact_sheet(records: Sequence[Record], names: list[str]) -> Image.Image:
    """An even sample of the images, with their labels drawn."""
    samples = Split(records, {}).sample(_SHEET_COLUMNS * _SHEET_ROWS).records
    rows = max(1, -(-len(samples) // _SHEET_COLUMNS))
    sheet = Image.new("RGB", (_SHEET_COLUMNS * _CELL, rows * _CELL), "white")
    for index, record in enumerate(samples):
        pixels, labels = images.read_for_display(record), Detections.from_labels(record)
        picture = draw(pixels, labels, names, with_scores=False, side=_CELL - 8)
        row, column = divmod(index, _SHEET_COLUMNS)
        sheet.paste(picture, (column * _CELL + 4, row * _CELL + 4))
    return sheet


def place_of(record: Record, root: str, folder: Path) -> dict[str, str]:
    """`file_name` is within the images' `root`. `path` leads there from the labels' `folder`."""
    path = Path(os.path.relpath(record.path, folder.resolve()))
    return {"file_name": record.path.relative_to(root).as_posix(), "path": path.as_posix()}


def _to_coco(named: dict[str, Split], folder: Path, writer: Writer) -> None:
    paths = [folder / f"{name}.json" for name in named]
    with contextlib.ExitStack() as together:  # no split moves into place until all are whole
        for path, split in zip(paths, named.values(), strict=True):
            content = coco.to_coco(split)
            root = os.path.commonpath([record.path.parent for record in split.records])
            for image, record in zip(content["images"], split.records, strict=True):
                image |= place_of(record, root, folder)
            together.enter_context(writer.writing(path)).write_text(files.to_json(content), "utf-8")
    for path, split in zip(paths, named.values(), strict=True):
        log.info("Wrote %s", path)
        if any(record.stored for record in split.records):
            log.warning("Its images lie within other files, so it holds only their labels.")
    others = {folder / f"{name}.json" for name in ("train", "val", "test")} - set(paths)
    _warn_of_others(sorted(filter(Path.exists, others)))


def _to_tfrecord(named: dict[str, Split], folder: Path, writer: Writer) -> None:
    present = set(folder.glob("*.tfrecord"))
    replaced = {path for name in named for path in folder.glob(f"{name}-*-of-*.tfrecord")}
    for path in sorted(replaced):
        writer.claim(path, "--to_tfrecord")
    with as_input_error(folder, "Put that right, or give another --to_tfrecord."):
        folder.mkdir(parents=True, exist_ok=True)
        with ownership.temporary_folder(folder) as scratch:
            for name, split in named.items():
                tfrecord.write(split, f"{scratch}/{name}")
            shards = {folder / shard.name: shard for shard in scratch.iterdir()}
            for path in shards.keys() - present:
                writer.claim(path, "--to_tfrecord")
            for path, shard in shards.items():
                with writer.writing(path) as partial:
                    shard.rename(partial)
        for path in replaced - shards.keys():  # of an earlier set, with another number of shards
            path.unlink()
    for name in named:
        log.info("Wrote %s-*.tfrecord", folder / name)
    _warn_of_others(sorted(present - replaced))


def _to_bucket(named: dict[str, Split], url: str) -> None:
    """No record is kept of what was written to a bucket, so nothing in one is replaced."""
    import tensorflow as tf

    with as_input_error(url, "Give another --to_tfrecord.", tf.errors.OpError):
        tf.io.gfile.makedirs(url)
        if old := [file for file in tf.io.gfile.listdir(url) if file.endswith(".tfrecord")]:
            raise InputError(f"{url} holds {old[0]} already. Give --to_tfrecord an empty folder.")
        tf.io.gfile.makedirs(scratch := f"{url}/{files.PARTIAL}")
        try:
            for name, split in named.items():
                tfrecord.write(split, f"{scratch}/{name}")
            for shard in tf.io.gfile.listdir(scratch):
                tf.io.gfile.rename(f"{scratch}/{shard}", f"{url}/{shard}")
        finally:
            with contextlib.suppress(tf.errors.NotFoundError):  # a bucket has no empty folders
                tf.io.gfile.rmtree(scratch)
    for name in named:
        log.info("Wrote %s/%s-*.tfrecord", url, name)


def _warn_of_others(paths: list[Path]) -> None:
    if paths:
        log.warning("Not from this data, but read with it from that folder: %s", some_of(paths))

"""One table per split, with the columns filename, width, height, class, xmin, ymin, xmax, ymax.

Roboflow and the tutorials of TensorFlow's Object Detection API write it. A row with nothing but a
file name is an image with no object.
"""

import csv
import math
import re
from collections.abc import Iterator
from pathlib import Path

from configs.errors import InputError, blaming
from dataloader.folder import Folder, one_per_split, read_lines
from dataloader.records import DataSet, Object, Record

_CORNERS = ("ymin", "xmin", "ymax", "xmax")


def read(folder: Folder) -> DataSet | None:
    # Without its zero bytes, a table saved as UTF-16 is found too, and can be told to be UTF-8.
    tables = [
        path
        for path in folder.files(".csv", ".tsv")
        if b"xmin" in path.read_bytes()[:8192].replace(b"\0", b"").lower()
    ]
    splits = {name: _records(path, folder) for name, path in one_per_split(tables, folder).items()}
    return DataSet.of("csv", splits, []) if splits else None


def _records(path: Path, folder: Folder) -> list[Record]:
    sizes: dict[str, tuple[int, int]] = {}
    objects: dict[str, list[Object]] = {}
    for line, row in _rows(path):
        place, name = f"{path}, line {line}", row["filename"]
        if not name:
            raise InputError(f"{place} has no filename. Fill it in, or delete the row.")
        height, width = (
            _number(row, key, place) if row.get(key) else 0.0 for key in ("height", "width")
        )
        if height % 1 or width % 1:
            raise InputError(
                f"{place}: the size is not whole. Save numbers without thousands marks."
            )
        sizes.setdefault(name, (int(height), int(width)))
        objects.setdefault(name, [])
        if row["class"] or any(row[key] for key in _CORNERS):
            y0, x0, y1, x1 = (_number(row, key, place) for key in _CORNERS)
            if not row["class"]:
                raise InputError(f"{place} has a box but no class. Fill it in.")
            objects[name].append(Object(row["class"], (y0, x0, y1, x1)))
    records = []
    for name, listed in objects.items():
        image = folder.image(name, path) or path.parent / name
        records.append(Record(image.stem, image, *sizes[name], tuple(listed), path))
    return records


def _rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    lines = read_lines(path, strip=False)
    start = next(
        (index for index, line in enumerate(lines) if "xmin" in line.lower()), 0
    )  # past any title
    reader = csv.reader(
        (line + "\n" for line in lines[start:]),
        delimiter=max(",;\t|", key=lines[start].count),
        skipinitialspace=True,
    )
    with blaming(path, "Correct the table.", csv.Error):
        header = [name.strip().lower() for name in next(reader)]
        if missing := [
            name for name in ("filename", "class", *_CORNERS) if header.count(name) != 1
        ]:
            raise InputError(
                f"{path} needs exactly one column named {missing[0]}. Its header is {header}."
            )
        for cells in reader:
            line, cells = start + reader.line_num, [cell.strip() for cell in cells]
            if any(cells[len(header) :]):
                raise InputError(
                    f"{path}, line {line} has more cells than the header. Quote its commas."
                )
            if any(cells) and [cell.lower() for cell in cells] != header:
                yield line, dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))


def _number(row: dict[str, str], key: str, place: str) -> float:
    with blaming(f"{place}, {key}", "Write a number of pixels, like 12 or 12.5.", ValueError):
        # With the sizes given, a thousands mark shows in them first.
        if re.fullmatch(r"[1-9],\d{3}", row[key]) and not row.get("width"):
            raise ValueError(f"the comma in {row[key]} could be a decimal or a thousands mark")
        if not math.isfinite(value := float(row[key].replace(",", "."))):  # a decimal comma
            raise ValueError(f"{row[key]} is not finite")
    return value

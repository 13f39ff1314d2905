"""KITTI's object labels: one text file per image, with a row per object.

A row is the class, truncation, occlusion and viewing angle, the box as left, top, right and bottom
in pixels, seven numbers of the 3D box, and perhaps a score.
"""

import itertools
from dataclasses import replace
from pathlib import Path

from configs.errors import InputError
from dataloader.crowds import is_dont_care
from dataloader.reading import shapes
from dataloader.reading.folder import read_lines
from dataloader.reading.reader import (
    FileLayout,
    Reader,
    Splits,
    file_entry,
    first_line,
    text_label_files,
)
from detection_fields.records import Object, Record

_NUMBERS = 14  # in a row without a score
_ROW = (
    "A KITTI row is a class and 14 numbers, of which the fourth to the seventh are left, top, "
    "right and bottom in pixels. A class name must not end in a space and a number."
)


class KittiReader(Reader):
    layout = FileLayout.PER_IMAGE

    def sniff(self) -> list[Path]:
        return text_label_files(self.folder, is_label_file, _may_be_label_file)

    def parse(self, path: Path) -> list[Record]:
        objects, ignored = list[Object](), list[Object]()
        for number, line in enumerate(read_lines(path), start=1):
            if instance := _object(line):
                (ignored if is_dont_care(instance.name) else objects).append(instance)
            elif line:
                raise InputError(f"{path}, line {number}: '{line[:60]}' cannot be read. {_ROW}")
        return [replace(file_entry(path, objects), ignored=tuple(ignored))]

    def stated_splits(self, entries: list[Record]) -> Splits | None:
        """`ImageSets` splits `training`. Its `test.txt` numbers other images, without labels."""
        lists = {
            path.stem: path
            for path in self.folder.files("train.txt", "val.txt")
            if path.parent.name.lower() == "imagesets" and path.stem in ("train", "val")
        }
        folders = {record.label_file.parent for record in entries}
        if "val" not in lists or set(map(self.folder.split_of, folders)) != {"train"}:
            return None
        labelled = {record.label_file.stem for record in entries}
        listed = {name: set(filter(None, read_lines(path))) for name, path in lists.items()}
        for name, path in lists.items():
            for stem in sorted(listed[name] - labelled):
                self.report("missing_labels", path, f"no label file for '{stem}'")
        listed = {"train": labelled - listed["val"]} | listed
        return {
            name: [record for record in entries if record.label_file.stem in stems]
            for name, stems in listed.items()
        }


def is_label_file(path: Path) -> bool:
    """Tells by the first row, since YOLO's labels and KITTI's calibrations have the same names."""
    if not (instance := _object(first_line(path))):
        return False
    # A YOLO polygon of seven points has as many numbers, but they are all fractions.
    return not shapes.is_number(instance.name) or max(instance.box) > 2


def _may_be_label_file(path: Path) -> bool:
    return not (row := first_line(path)) or _object(row) is not None


def _object(row: str) -> Object | None:
    """None for anything but a KITTI row. The class name may have spaces, as CVAT writes it."""
    words = row.split()
    values = list(itertools.takewhile(shapes.is_number, reversed(words[1:])))[::-1]
    name = words[: len(words) - len(values)]
    is_tracking = len(name) > 2 and all(
        map(shapes.is_number, name[:2])
    )  # a frame and a track come first
    if len(values) not in (_NUMBERS, _NUMBERS + 1) or is_tracking:
        return None
    truncation, occlusion, _, x0, y0, x1, y1 = shapes.numbers(values[:7])
    # A name like `Type 2` would pass for a row with a score, with every column moved by one.
    is_shifted = abs(truncation) > 1 or ("." in values[1] and "." not in values[0])
    if (len(values) > _NUMBERS and is_shifted) or not -1 <= occlusion <= 4:
        return None
    return Object(" ".join(name), (y0, x0, y1, x1))

"""Pascal VOC: one XML file per image, split by `ImageSets/Main/*.txt` or by folder."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from configs import limits
from configs.errors import InputError, blaming
from dataloader.folder import Folder, grouped, read_lines, split_named
from dataloader.records import DataSet, Object, Problem, Record


def read(folder: Folder) -> DataSet | None:
    records = [each for path in folder.files(".xml") if (each := _record(path, folder))]
    if not records:
        return None
    listed, problems = _by_list(records, folder)
    return DataSet.of("voc", listed or folder.by_split(records), problems)


class _Builder(ElementTree.TreeBuilder):
    """Refuses entities, which can expand without bound, and nesting past the limit."""

    _depth = 0

    def doctype(self, *_: object) -> None:
        raise ValueError("a DOCTYPE is not read, since it can define entities")

    def start(self, tag: Any, attrs: Any, /) -> ElementTree.Element:
        self._depth += 1
        if self._depth > limits.NESTING:
            raise ValueError(f"it is nested deeper than the limit of {limits.NESTING}")
        return super().start(tag, attrs)

    def end(self, tag: str, /) -> ElementTree.Element:
        self._depth -= 1
        return super().end(tag)


def _record(path: Path, folder: Folder) -> Record | None:
    with blaming(path, "Correct the XML.", ElementTree.ParseError, ValueError, LookupError):
        root = ElementTree.parse(path, ElementTree.XMLParser(target=_Builder())).getroot()
    if root.tag != "annotation":
        return None
    # Files get renamed in pairs, which leaves `filename` stale: the XML's own name comes first.
    written = root.findtext("filename", "").strip()
    image = folder.image(path.stem, path, any_suffix=True) or folder.image(written, path)
    image = image or path.with_suffix(Path(written).suffix or ".jpg")
    sides = (root.findtext(f"size/{side}", "").strip() for side in ("height", "width"))
    # Anything but a whole number is taken as unknown, since the image's real size is what counts.
    height, width = (int(side) if side.isdecimal() else 0 for side in sides)
    objects = tuple(_object(element, path) for element in root.findall("object"))
    return Record(path.stem, image, height, width, objects, path)


def _object(element: ElementTree.Element, path: Path) -> Object:
    if not (name := element.findtext("name", "").strip()):
        raise InputError(f"{path}: an <object> has no <name>. Name its class.")
    y0, x0, y1, x1 = (_corner(element, tag, path) for tag in ("ymin", "xmin", "ymax", "xmax"))
    difficult = element.findtext("difficult", "").strip().lower() in ("1", "true")
    return Object(name, (y0, x0, y1, x1), crowd=difficult)


def _corner(element: ElementTree.Element, tag: str, path: Path) -> float:
    text = element.findtext(f"bndbox/{tag}", "")
    with blaming(f"{path}: <{tag}>", "Write a number, like 12 or 12.5.", ValueError):
        if not math.isfinite(value := float(text)):
            raise ValueError(f"{text} is not finite")
    return value


def _by_list(records: list[Record], folder: Folder) -> tuple[dict[str, Any], list[Problem]]:
    """The official lists, of each data set under the folder. `trainval` serves without `train`."""
    lists = {
        path: split
        for path in folder.files(".txt")
        if path.parent.name.lower() in ("main", "imagesets")
        and path.stem.isalpha()  # not `cat_train.txt`, which is about one class
        and (split := split_named(path.stem))
        and not (path.stem == "trainval" and path.with_stem("train").exists())
    }
    by_stem = grouped(records, lambda record: record.label_file.stem)
    splits, problems = defaultdict(list), []
    for path, split in lists.items():
        home = path.parents[2 if path.parent.name.lower() == "main" else 1]
        stems, val = dict.fromkeys(read_lines(path)), path.with_stem("val")
        held_out = set(read_lines(val) if path.stem == "trainval" and val.exists() else [])
        for stem in (each for each in stems if each and each not in held_out):
            named = by_stem[stem] or by_stem[Path(stem).stem]
            if here := [record for record in named if home in record.label_file.parents]:
                splits[split].append(here[0])
            else:
                problems.append(Problem("missing_labels", path, f"{path}: no XML for '{stem}'"))
    return splits, problems

"""YOLO: one text file per image, with a row per object, in fractions of the image's size.

The classes and splits come from Ultralytics' `data.yaml`, from Darknet's `obj.names` and
`obj.data`, or from a `classes.txt` and the folders' names.
"""

import contextlib
import math
import re
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np
import yaml

from configs import yaml_text
from configs.errors import InputError, blaming, some_of
from dataloader import images, masks
from dataloader.folder import Folder, files_under, grouped, read_lines, split_named, split_of_folder
from dataloader.records import DataSet, Object, Problem, Record, Split


class _Config(NamedTuple):
    file: Path
    names: dict[int, str]
    sources: dict[str, list[str]]  # by split: folders of images, and files that list images
    root: Path
    has_keypoints: bool = False


def read(folder: Folder) -> DataSet | None:
    if not (config := _ultralytics(folder) or _darknet(folder)):
        return None
    labels = _Labels(folder, config.root)
    paths = {
        split: [image for source in sources for image in _images(source, config, folder)]
        for split, sources in config.sources.items()
    }
    paths = paths or grouped(folder.images(), labels.split_of)

    splits, problems = {}, list[Problem]()
    ids: dict[str, int | str] = {name: number for number, name in config.names.items()}
    for split, listed in paths.items():
        records = [_record(each, labels.of(each, split), config, problems) for each in listed]
        splits[split] = Split(records, ids)
    if not labels.used:  # a list of classes also lies beside labels of other formats
        return None
    if not any(source.endswith(".txt") for each in config.sources.values() for source in each):
        for path in labels.unused():
            problems.append(Problem("missing_image", path, f"{path}: no image of its name"))
    return DataSet("yolo", splits, problems)


def _ultralytics(folder: Folder) -> _Config | None:
    found: dict[Path, dict[str, Any]] = {}
    for path in folder.files(".yaml", ".yml"):
        with blaming(path, "Correct the YAML.", yaml.YAMLError):
            text = path.read_bytes()
            concerns_us = path.stem == "data" or b"names" in text.replace(b"\0", b"")
            content = yaml_text.loads(text) if concerns_us else None
        if isinstance(content, dict) and "names" in content:
            found[path] = content
    if not found:
        return None
    if len(found) > 1:
        advice = "Choose by giving one to --data."
        raise InputError(f"{some_of(found)} each describe a data set. {advice}")
    [(path, content)] = found.items()
    advice = "`names` must be a list, or a map from numbers."
    with blaming(path, advice, ValueError, AttributeError):
        listed = content["names"]
        pairs = enumerate(listed) if isinstance(listed, list) else listed.items()
        names = {int(number): str(name) for number, name in pairs}
    root = path.parent / str(content.get("path") or "").replace("\\", "/")
    root = root if root.is_dir() else path.parent
    return _Config(path, names, _sources(content), root, "kpt_shape" in content)


def _darknet(folder: Folder) -> _Config | None:
    around = folder.around(".data", ".txt", ".names")
    texts = around.files(".txt")
    candidates = around.files(".names", ".labels") or texts
    files = [path for path in candidates if path.suffix != ".txt" or path.name == "classes.txt"]
    if not files or len(texts) <= (files[0].suffix == ".txt"):
        return None
    if any(read_lines(other) != read_lines(files[0]) for other in files[1:]):
        raise InputError(f"{some_of(files)} list different classes. Make them agree.")
    names = dict(enumerate(filter(None, read_lines(files[0]))))
    sources = _sources({path.stem: str(path) for path in texts if path.parent == files[0].parent})
    for path in around.files(".data")[:1]:
        pairs = (line.partition("#")[0].partition("=") for line in read_lines(path))
        sources = _sources({key.strip(): value.strip() for key, _, value in pairs})
    return _Config(files[0], names, sources, files[0].parent)


def _sources(entries: dict[str, Any]) -> dict[str, list[str]]:
    return {
        split: [str(each) for each in (value if isinstance(value, list) else [value])]
        for key, value in entries.items()
        if value and str(key).isalpha() and (split := split_named(key))
    }


def _locate(written: str, *bases: Path) -> Path | None:
    """A path as written, or else the longest end of it that exists: it may be another machine's."""
    parts = PureWindowsPath(written).parts
    endings = [written.replace("\\", "/"), *("/".join(parts[i:]) for i in range(1, len(parts)))]
    paths = (base / ending for ending in endings for base in bases)
    return next((path for path in paths if path.exists()), None)


def _images(source: str, config: _Config, folder: Folder) -> list[Path]:
    bases = config.root, config.file.parent
    path = _locate(source, *bases)
    if path is None and folder.images_dir:
        path = _locate(source, folder.images_dir)
    if path is None:
        if split_named(source) == "test":  # exports name one that they have not made
            return []
        raise InputError(f"{config.file} names {source}, which is not there. Correct the path.")
    if path.is_dir():
        return [each for each in files_under(path) if each.suffix.lower() in images.SUFFIXES]
    near = [] if folder.images_dir else [path.parent, *bases]
    lines = dict.fromkeys(filter(None, read_lines(path)))
    return [_locate(x, *near) or folder.image(x, path) or path.parent / x for x in lines]


class _Labels:
    """Finds each image's label file."""

    def __init__(self, folder: Folder, root: Path) -> None:
        self._folder, self.used = folder, set[Path]()
        texts = (path for path in files_under(root) if path.suffix.lower() == ".txt")
        self._by_stem = grouped((x for x in texts if x.name != "classes.txt"), lambda x: x.stem)

    def split_of(self, image: Path) -> str:
        label = self.of(image, None) or image
        inside = self._folder.root in label.parents
        return self._folder.split_of(label.parent) if inside else "train"

    def of(self, image: Path, split: str | None) -> Path | None:
        # Ultralytics' rule: the last `images` in the path becomes `labels`.
        swapped = re.sub(r"(?i)(.*[/\\])images(?=[/\\]|$)", r"\1labels", str(image.parent))
        names = image.stem + ".txt", image.stem + ".TXT"
        found = [p for at in (swapped, image.parent) for n in names if (p := Path(at, n)).is_file()]
        if not found:
            split = split or split_of_folder(image)
            namesakes = self._by_stem[image.stem]
            found = [p for p in namesakes if split_of_folder(p) in (split, None)]
            found = found or (namesakes if self._folder.images_dir and len(namesakes) == 1 else [])
        self.used.update(path.resolve() for path in found[:1])
        return found[0] if found else None

    def unused(self) -> list[Path]:
        folders = {path.parent for path in self.used}
        paths = (path.resolve() for each in self._by_stem.values() for path in each)
        unused = (path for path in paths if path.parent in folders and path not in self.used)
        return [path for path in unused if path.stem.lower() != "readme"]


def _record(image: Path, label: Path | None, config: _Config, problems: list[Problem]) -> Record:
    height = width = 0
    with contextlib.suppress(InputError):  # the checks will name the image
        height, width, _ = images.read_header(image)
    objects = []
    for number, line in enumerate(read_lines(label) if label else [], start=1):
        if not line:
            continue
        where = f"{label}, line {number}"
        kind, values = _row(line, where, config.has_keypoints)
        if kind not in config.names:
            message = f"{where}: class {kind} is not in {config.file.name}"
            problems.append(Problem("unknown_id", label or image, message))
            continue
        points, mask = np.reshape(values, (-1, 2)) * (width, height), None
        if len(points) == 2:  # centre and size
            low, high = points[0] - points[1] / 2, points[0] + points[1] / 2
        else:
            low, high, mask = points.min(axis=0), points.max(axis=0), [points.ravel().tolist()]
        (x0, y0), (x1, y1) = low.tolist(), high.tolist()
        area = masks.area(mask) if mask else None
        objects.append(Object(config.names[kind], (y0, x0, y1, x1), mask=mask, area=area))
    return Record(image.stem, image, height, width, tuple(objects), label or config.file)


def _row(line: str, where: str, has_keypoints: bool) -> tuple[int, list[float]]:
    form = "a class number and then centre x, y, width, height, or a polygon's x y pairs"
    quoted = f"'{line[:60]}'"
    with blaming(where, f"A row is {form}.", ValueError):
        kind, *values = map(float, line.split())
        values = values[:4] if has_keypoints else values
        if not kind.is_integer() or len(values) % 2 or len(values) < 4:
            raise ValueError(f"{quoted} is no such row")
    if not all(math.isfinite(value) and abs(value) <= 2 for value in values):
        raise InputError(f"{where}: {quoted} is not in fractions of the image. Divide by its size.")
    return int(kind), values

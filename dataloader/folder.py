"""A data folder, walked once: its files by kind, its images by name, and its split names."""

import functools
import json
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

from configs.errors import InputError, blaming, some_of
from dataloader import images
from dataloader.records import Record

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@functools.lru_cache(maxsize=256)
def split_named(*names: str) -> str | None:
    """The last split that these names speak of: `instances_val2017` is `val`."""
    words = re.findall(r"[a-z]+", " ".join(names).lower())
    return next((_SPLIT_WORDS[word] for word in reversed(words) if word in _SPLIT_WORDS), None)


def split_of_folder(path: Path) -> str | None:
    """By the two folders that a file is in, as in `train/images` and `images/train`."""
    return split_named(*path.parts[-3:-1])


def files_under(root: Path) -> Iterator[Path]:
    """Every file in a fixed order, but for hidden ones, archive litter and our own run folders."""
    visited = set()
    for parent, folders, names in os.walk(root, followlinks=True):
        real = os.path.realpath(parent)
        is_run = parent != str(root) and {"params.yaml", "metrics.jsonl"} <= set(names)
        if real in visited or is_run:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))


def read_lines(path: Path, strip: bool = True) -> list[str]:
    with blaming(path, "Save it as UTF-8.", UnicodeError):
        lines = path.read_text("utf-8-sig").split("\n")
    return [line.strip() for line in lines] if strip else lines


def read_json(path: Path) -> Any:
    with blaming(path, "It must be whole, valid JSON.", ValueError, RecursionError):
        return json.loads(path.read_bytes())


def one_per_split(files: list[Path], folder: "Folder") -> dict[str, Path]:
    """For formats that keep all the labels of a split in one file."""
    by_split = defaultdict(list)
    for path in files:
        by_split[folder.split_of(path) or "train"].append(path)
    for name, paths in by_split.items():
        if len(paths) > 1:
            advice = "Choose by giving the files to --data and --val_data."
            raise InputError(f"{some_of(paths)} could each be the {name} labels. {advice}")
    return {name: paths[0] for name, paths in by_split.items()}


class Folder:
    """What `--data` points at: a folder, or one annotation file in it."""

    def __init__(self, path: Path, images_dir: Path | None = None) -> None:
        if not path.exists():
            raise InputError(f"{path}: no such file or folder. Check the path to the data.")
        if images_dir and not images_dir.is_dir():
            raise InputError(f"{images_dir}: no such folder. Check --images.")
        self.path = Path(os.path.abspath(path))
        self.root = self.path if path.is_dir() else self.path.parent
        self.images_dir = Path(os.path.abspath(images_dir)) if images_dir else None
        self._files = list(files_under(self.root)) if path.is_dir() else [self.path]

    def files(self, *suffixes: str) -> list[Path]:
        """Those with one of these endings; with none given, all."""
        if not suffixes:
            return self._files
        return [path for path in self._files if path.name.lower().endswith(suffixes)]

    def around(self, *suffixes: str) -> "Folder":
        """The whole folder, where only one file was named and it has one of these endings."""
        named_one = self.path.is_file() and self.files(*suffixes)
        return Folder(self.root, self.images_dir) if named_one else self

    def images(self) -> list[Path]:
        return [path for paths in self._images_by_stem.values() for path in paths]

    def by_split(self, records: list[Record]) -> dict[str, list[Record]]:
        """For formats with a label file per image: by the folders that those lie in."""
        splits = defaultdict(list)
        for record in records:
            splits[self.split_of(record.label_file.parent) or "train"].append(record)
        return splits

    def split_of(self, path: Path) -> str | None:
        # Above the root, a name counts only if it is nothing but a split's, as in `valid/a.json`.
        above = _SPLIT_WORDS.get(self.root.name.lower()) if self.path.is_file() else None
        return split_named(*path.relative_to(self.root).parts) or above

    def image(self, name: str, label_file: Path, any_suffix: bool = False) -> Path | None:
        """The image that a label file means by `name`, which may be a path on another machine."""
        written = PureWindowsPath(name).parts  # takes both kinds of slash
        if not written:
            return None
        if not self.images_dir and not any_suffix and os.path.isfile(label_file.parent / name):
            return label_file.parent / name
        stem = _key(written[-1] if any_suffix else os.path.splitext(written[-1])[0])
        split = split_named(*label_file.parts[-3:])
        candidates = self._images_by_stem.get(stem, [])
        if split and split in self._image_splits:  # then a namesake in another split is no match
            candidates = [path for path in candidates if split_of_folder(path) in (split, None)]
        if len(candidates) < 2:
            return candidates[0] if candidates else None

        def fit(path: Path) -> tuple[int, ...]:
            shared_tail = _common_length(path.parts[::-1], written[::-1])
            shared_head = _common_length(path.parts, label_file.parts)
            same_split = split is not None and split_of_folder(path) == split
            # VOC keeps a PNG of class colours under each photograph's name.
            is_photograph = not path.parent.name.startswith("Segmentation")
            return shared_tail, same_split, shared_head, is_photograph

        second, best = sorted(candidates, key=fit)[-2:]
        if fit(second) == fit(best):
            advice = "Name the images' folder with --images, or remove one of the two."
            raise InputError(f"{label_file}: '{name}' could be {best} or {second}. {advice}")
        return best

    @functools.cached_property
    def _image_splits(self) -> set[str | None]:
        return {split_of_folder(path) for path in self.images()}

    @functools.cached_property
    def _images_by_stem(self) -> dict[str, list[Path]]:
        if self.images_dir:
            found = _images(files_under(self.images_dir))
        else:
            found = _images(files_under(self.root) if self.path.is_file() else self._files)
            if not found and self.root.name.lower() in ("annotations", "labels"):
                found = _images(files_under(self.root.parent))
        by_stem = defaultdict(list)
        for path in found:
            by_stem[_key(path.stem)].append(path)
        return by_stem


def _images(paths: Iterable[Path]) -> list[Path]:
    return [path for path in paths if path.suffix.lower() in images.SUFFIXES]


def _common_length(first: tuple[str, ...], second: tuple[str, ...]) -> int:
    """The number of leading parts that two paths share."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def _key(name: str) -> str:
    """Windows ignores case, and macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", name).casefold()

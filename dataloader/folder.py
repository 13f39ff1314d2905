"""A data folder, walked once: its files by kind, its images by name, and its split names."""

import functools
import json
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PureWindowsPath
from typing import Any, TypeVar

from configs.errors import InputError, blaming, some_of
from dataloader import images
from dataloader.records import Record

T = TypeVar("T")
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def grouped(items: Iterable[T], key: Callable[[T], Any]) -> dict[Any, list[T]]:
    """The items by their key, in order. A key that none has gives an empty list."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


@functools.lru_cache(maxsize=256)
def split_named(*names: str) -> str | None:
    """The last split that these names mention: `instances_val2017` is `val`."""
    words = re.findall(r"[a-z]+", " ".join(names).lower())
    return next((_SPLIT_WORDS[word] for word in reversed(words) if word in _SPLIT_WORDS), None)


def split_of_folder(path: Path) -> str | None:
    """By the two folders that a file is in, as in `train/images` and `images/train`."""
    return split_named(*path.parts[-3:-1])


def files_under(root: Path) -> Iterator[Path]:
    """Every file in a fixed order, but for hidden ones, macOS metadata and our run folders."""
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
    by_split = grouped(files, folder.split_of)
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
        return [path for path in self._files if path.name.lower().endswith(suffixes or "")]

    def around(self, *suffixes: str) -> "Folder":
        """The whole folder, where only one file was named and it has one of these endings."""
        named_one = self.path.is_file() and self.files(*suffixes)
        return Folder(self.root, self.images_dir) if named_one else self

    def images(self) -> list[Path]:
        return [path for paths in self._images_by_stem.values() for path in paths]

    def by_split(self, records: list[Record]) -> dict[str, list[Record]]:
        """For formats with a label file per image: by the folders that those lie in."""
        return grouped(records, lambda record: self.split_of(record.label_file.parent))

    def split_of(self, path: Path) -> str:
        # Above the root, a name counts only if it is nothing but a split's, as in `valid/a.json`.
        above = _SPLIT_WORDS.get(self.root.name.lower()) if self.path.is_file() else None
        return split_named(*path.relative_to(self.root).parts) or above or "train"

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
            # Given tuples, `commonprefix` compares whole parts, not characters.
            pairs = [path.parts[::-1], written[::-1]], [path.parts, label_file.parts]
            shared_tail, shared_head = (len(each) for each in map(os.path.commonprefix, pairs))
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
        def by_stem(paths: Iterable[Path]) -> dict[str, list[Path]]:
            found = (path for path in paths if path.suffix.lower() in images.SUFFIXES)
            return grouped(found, lambda path: _key(path.stem))

        if self.images_dir:
            return by_stem(files_under(self.images_dir))
        within = by_stem(files_under(self.root) if self.path.is_file() else self._files)
        may_lie_beside = not within and self.root.name.lower() in ("annotations", "labels")
        return by_stem(files_under(self.root.parent)) if may_lie_beside else within


def _key(name: str) -> str:
    """Windows ignores case, and macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", name).casefold()

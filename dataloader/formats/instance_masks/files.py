"""Tells masks from pictures by their names, and says which masks belong to which picture's name."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from dataloader.reading.folder import Folder, grouped, image_files

LOSSLESS = (".png", ".tif", ".tiff", ".bmp")

_MASK = (
    r"(?i:(instance[ _-]?)?(mask|label|annotation|seg|segmentation(object)?)s?|instances?"
    r"|gt|ground[ _-]?truth)"
)
_PICTURE = r"(?i:(image|img|photo|picture)s?|rgb|raw)"
_MASK_FOLDER = re.compile(rf"((?<![a-zA-Z])|(?<=[a-z])(?=[A-Z])){_MASK}(?![a-zA-Z])")
_PICTURE_FOLDER = re.compile(rf"{_PICTURE}$")
_CLASS_FOLDER = re.compile(r"(?i)segmentationclass|semantic(_rgb)?")
_MASK_AFFIX, _PICTURE_AFFIX = (
    re.compile(rf"^{word}([ _.-]|(?=\d))|[ _.-]{word}$") for word in (_MASK, _PICTURE)
)
# `a_0.png` and `a_cat_0.png`, for the objects of the picture `a`.
_PER_OBJECT = (
    re.compile(rf"(?P<stem>.+?)([_-]{_MASK})?[_-]\d+(?P<name>)"),
    re.compile(r"(?P<stem>.+)_(?P<name>[^\W\d_][^_]*)_\d+"),
)


class Masks(NamedTuple):
    """The masks of one picture."""

    source: Path  # what messages call them: a file, or a folder
    namesake: Path  # where a label file of any other format would lie, without its suffix
    files: dict[Path, str]  # with the class that each one's name states, or ''
    is_per_object: bool


def masks_and_pictures(folder: Folder) -> tuple[list[Path], list[Path], list[Path]]:
    """The instance masks, the pictures, and the class masks that some exports add."""
    by_folder = grouped(image_files(folder.files()), lambda path: path.parent)
    of_classes = {x for at in by_folder if _is_of_classes(at, folder) for x in by_folder[at]}
    candidates = [x for listed in by_folder.values() for x in listed if x not in of_classes]
    masks = {x for x in candidates if _holds_masks(x.parent.relative_to(folder.root))}
    if folder.images_dir and not folder.root.is_relative_to(folder.images_dir):
        apart = {x for x in candidates if not x.is_relative_to(folder.images_dir)}
        masks = masks & apart or {x for x in apart if x.suffix.lower() in LOSSLESS}
    named = {x: key for x in candidates if (key := _MASK_AFFIX.sub("", x.stem)) != x.stem}
    others = [x for x in folder.images() if x not in masks and x not in of_classes]
    keys = {key for x in others if x not in named for key in (x.stem, _key(x.stem))}
    # A lone `face_mask.png` is a picture. Where most have their picture, the rest have lost it.
    if 2 * sum(key in keys for key in named.values()) >= len(named):
        masks |= named.keys()
    pictures = [path for path in others if path not in masks]
    return [path for path in candidates if path in masks], pictures, sorted(of_classes)


def by_picture(files: list[Path], pictures: list[Path], folder: Folder) -> Iterator[Masks]:
    stems = {path.stem for path in pictures}
    by_key = grouped(stems, _key)
    picture_folders = {path.parent.name for path in pictures}
    by_sample = grouped(pictures, _sample_folder)

    def picture_of(stem: str) -> str:
        key = _MASK_AFFIX.sub("", stem)
        if stem in stems or key in stems:
            return stem if stem in stems else key
        return by_key[key][0] if len(by_key[key]) == 1 else key

    for at, listed in grouped(files, lambda path: path.parent).items():
        mirror = _as_labels(at, folder.root)
        named = {path: picture_of(path.stem) for path in listed}
        has_pictures = any(stem in stems for stem in named.values())
        sample = [path.stem for path in by_sample[at.parent]]
        if len(sample) == 1 and sample[0] not in named.values():
            yield Masks(at, mirror / sample[0], dict.fromkeys(listed, ""), True)  # a/masks/*.png
        elif at.name in stems and at.name not in picture_folders:
            yield Masks(at, mirror, dict.fromkeys(listed, ""), True)  # masks/a/*.png
        elif not has_pictures and (numbered := _numbered(listed, stems)):
            for stem, names in numbered.items():
                yield Masks(min(names), mirror / stem, names, True)
        else:
            yield from (Masks(x, mirror / stem, {x: ""}, False) for x, stem in named.items())


def _as_labels(at: Path, root: Path) -> Path:
    """The folder with `labels` for its last word like `masks`, so that it mirrors the pictures'."""
    if at == root:
        return at
    if _MASK_FOLDER.search(at.name):
        return at.with_name(_MASK_FOLDER.sub(" labels", at.name))
    return _as_labels(at.parent, root) / at.name


def _sample_folder(picture: Path) -> Path | None:
    """The folder `a` of `a/images/a.png`, `a/a.png` or `a/image.png`, which is for one picture."""
    if picture.stem == picture.parent.name or re.fullmatch(_PICTURE, picture.stem):
        return picture.parent
    return picture.parent.parent if picture.stem == picture.parent.parent.name else None


def _numbered(listed: list[Path], stems: set[str]) -> dict[str, dict[Path, str]]:
    """A folder's files by their picture's stem, if one pattern fits the names of them all."""
    for pattern in _PER_OBJECT:
        found = {path: each for path in listed if (each := pattern.fullmatch(path.stem))}
        if len(found) == len(listed) and any(each["stem"] in stems for each in found.values()):
            groups = grouped(found, {path: each["stem"] for path, each in found.items()}.get)
            return {stem: {x: found[x]["name"] for x in same} for stem, same in groups.items()}
    return {}


def _key(stem: str) -> str:
    """`000_img` and `image_000` both give `000`, as the names of their masks do."""
    return _PICTURE_AFFIX.sub("", stem)


def _is_of_classes(at: Path, folder: Folder) -> bool:
    return any(map(_CLASS_FOLDER.fullmatch, at.relative_to(folder.root).parts))


def _holds_masks(folder: Path) -> bool:
    """The innermost name that tells decides, so `mask_study/images` holds pictures."""
    for name in reversed(folder.parts):
        if _PICTURE_FOLDER.search(name) or _MASK_FOLDER.search(name):
            return bool(_MASK_FOLDER.search(name))
    return False

"""Where a file lies, in terms that are the same for an image and for its labels."""

import functools
import re
import unicodedata
from collections.abc import Iterable
from pathlib import PureWindowsPath
from typing import NamedTuple
from urllib.parse import unquote

from dataloader.reading.folder import SPLIT_WORDS, split_named

# Words in a folder's name that say what kind of file it holds, and not which ones.
_KINDS_OF_FILE = re.compile(
    r"(jpe?g|png)?(image|img|photo|picture|pic)s?|jpe?gs?|pngs?|(label|annotation|annot|ann)s?"
    r"|(xml|json|txt)s?|data(set)?|default|obj|voc|coco|yolo|files?|labeltxt|annfiles|"
    + "|".join(rf"{word}\d*" for word in SPLIT_WORDS)
)
LABELS_FOLDER = re.compile(r"(?i)(label|annotation|annot|ann|xml|json|txt)s?|gt|b?box(es)?")
_NUMBERED_SPLIT = re.compile(rf"(?<![a-z])(?:{'|'.join(SPLIT_WORDS)})(\d+)")
_URL = re.compile(r"\w{2,}://[^/]*(?P<path>/[^?#]*).*")


class Place(NamedTuple):
    folders: tuple[str, ...]  # without the words that mirrored folders differ in
    stem: str
    split: str | None
    number: str | None  # of a numbered split, as in `train2` or `val2017`

    def may_share_a_split(self, other: "Place") -> bool:
        """`train2` may mirror `train`, but never `train1`."""
        return not (self.number and other.number) or self.number == other.number


def of(folders: tuple[str, ...], stem: str) -> Place:
    return Place(_distinctive(folders), folded(stem), split_named(*folders), number_in(*folders))


@functools.lru_cache(maxsize=4096)
def number_in(*names: str) -> str | None:
    return next(reversed(_NUMBERED_SPLIT.findall(" ".join(names).lower())), None)


@functools.lru_cache(maxsize=4096)
def _distinctive(folders: tuple[str, ...]) -> tuple[str, ...]:
    """`images/train/north_imgs` and `train/labels/north` both give `north`."""
    words = (re.split(r"[\s_.-]+", folded(name)) for name in folders)
    kept = (" ".join(w for w in each if w and not _KINDS_OF_FILE.fullmatch(w)) for each in words)
    return tuple(filter(None, kept))


def end(key: object, places: dict, length: int) -> tuple[str, ...]:
    """The last `length` folders of that key's place, and its stem."""
    return (*places[key].folders, places[key].stem)[-length - 1 :]


def share_a_top(places: Iterable[Place], length: int) -> bool:
    """Whether they differ in nothing above their last `length` folders."""
    return len({place.folders[: -length or None] for place in places}) == 1


def without_host(name: str) -> str:
    """A URL counts as a path on another machine."""
    return unquote(url["path"]) if (url := _URL.fullmatch(name)) else name


def is_foreign(name: str) -> bool:
    """Whether a written path leads out of the data set, as another machine's does."""
    return bool(PureWindowsPath(name).anchor) or name.startswith("..")


def folded_parts(parts: Iterable[str]) -> tuple[str, ...]:
    return tuple(map(folded, parts))


def folded(name: str) -> str:
    """Windows ignores case, and macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", name).casefold()

"""Finds the image that each label refers to, by one rule for every format.

1. The format's own rule: the name as it is written, or the same place in a mirrored folder.
2. Only where that finds nothing at all, or no name repeats in the whole set: the ends of the paths,
   if they pair labels and images one to one. Failing that, the only folder of images beside a
   folder of labels. A problem says that this was used.

A label whose image is missing never gets an image of the same name from another folder.
"""

import functools
import itertools
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import NamedTuple
from urllib.parse import unquote

from configs.errors import some_of
from dataloader.reading.folder import SPLIT_WORDS, Folder, grouped, split_named
from dataloader.reading.model_labels import SHEET
from detection_fields.records import DataSet, Problem, Record

_RENDERED_LABELS = re.compile(r"Segmentation(Class|Object)\w*")  # VOC's folders of label images
_CHANCE_MATCHES = 3  # so many missing images may share a name with another image by chance
# Words in a folder's name that say what kind of file it holds, and not which ones.
_KINDS_OF_FILE = re.compile(
    r"(jpe?g|png)?(image|img|photo|picture|pic)s?|jpe?gs?|pngs?|(label|annotation|annot|ann)s?"
    r"|(xml|json|txt)s?|data(set)?|default|obj|voc|coco|yolo|files?|labeltxt|annfiles|"
    + "|".join(rf"{word}\d*" for word in SPLIT_WORDS)
)
_LABELS_FOLDER = re.compile(r"(?i)(label|annotation|annot|ann|xml|json|txt)s?|gt|b?box(es)?")
_NUMBERED_SPLIT = re.compile(rf"(?<![a-z])(?:{'|'.join(SPLIT_WORDS)})(\d+)")
_URL = re.compile(r"\w{2,}://[^/]*(?P<path>/[^?#]*).*")


class _Place(NamedTuple):
    """Where a file lies, in terms that are the same for an image and for its labels."""

    folders: tuple[str, ...]  # without the words that mirrored folders differ in
    stem: str
    split: str | None
    number: str | None  # of a numbered split, as in `train2` or `val2017`

    def may_share_a_split(self, other: "_Place") -> bool:
        """`train2` may mirror `train`, but never `train1`."""
        return not (self.number and other.number) or self.number == other.number


class ImageRef(NamedTuple):
    """How a label file refers to one image."""

    label_file: Path
    name: str  # as written there, perhaps as a path on another machine; it may be empty
    is_named_after: bool = False  # whether the label file has the name of its image


def locate(
    data: DataSet, folder: Folder, named_after: bool = False, unlisted: Sequence[Record] = ()
) -> DataSet:
    """Sets each record's `path` to the image that its `written` name refers to.

    `named_after` is for formats with a label file per image. A record whose image is not found
    becomes a problem, unless it holds its own pixels. `unlisted` records are in no split, but
    their images must not be given to another.
    """

    def reference(record: Record) -> ImageRef:
        return ImageRef(record.label_file, _without_host(record.written), named_after)

    refs = {name: [*map(reference, split.records)] for name, split in data.splits.items()}
    unlisted_refs = [*map(reference, unlisted)]
    matcher = Matcher(folder, folder.images())
    found = matcher.match(itertools.chain(*refs.values(), unlisted_refs))
    splits, problems = {}, list(data.problems)
    for name, split in data.splits.items():
        kept = []
        for record, ref in zip(split.records, refs[name], strict=True):
            if image := found.get(ref):
                kept.append(replace(record, path=image, stored=None))
            elif record.stored:
                kept.append(record)
            else:
                problems.append(matcher.failure(ref))
        splits[name] = split.with_records(kept)
    ambiguous = (images for ref, images in matcher.ambiguous.items() if ref not in found)
    left_out = data.left_out.union(*ambiguous, filter(None, map(found.get, unlisted_refs)))
    return DataSet(data.format, splits, problems + matcher.problems, left_out)


def with_unlabelled_images(data: DataSet, folder: Folder) -> DataSet:
    """Reports each image that is in no split, unless another problem already explains it."""
    records = [record for split in data.splits.values() for record in split.records]
    if all(record.stored for record in records):
        return data
    known = {path for record in records for path in (record.path, record.label_file)}
    known |= {*data.left_out, *(problem.file for problem in data.problems)}
    unused = [image for image in folder.images() if image not in known]
    unused = [image for image in unused if image.parent not in known and image.name != SHEET]
    if folder.path.is_file():  # the other splits' images lie around it, but not among its own
        folders = {record.path.parent for record in records}
        unused = [image for image in unused if image.parent in folders]
    unused = [image for image in unused if not _RENDERED_LABELS.fullmatch(image.parent.name)]
    found = [Problem("unlabelled_image", image, str(image)) for image in unused]
    return replace(data, problems=data.problems + found)


class Matcher:
    """Pairs labels with these images, in time that is linear in their number."""

    def __init__(self, folder: Folder, images: Iterable[Path]) -> None:
        self._folder, self.problems = folder, list[Problem]()
        self.ambiguous: dict[ImageRef, list[Path]] = {}  # images that fit a label equally well
        self._named_but_taken: dict[ImageRef, Path] = {}
        self._places = {path: _place(folder.parts_of(path), path.stem) for path in images}
        self._splits = {place.split for place in self._places.values()}
        self._mirrored = grouped(self._places, lambda path: self._places[path][:2])
        self._beside = grouped(self._places, lambda path: (path.parent, fold_name(path.stem)))

    @functools.cached_property
    def _by_path(self) -> dict[tuple[str, ...], list[Path]]:
        return grouped(self._places, self._whole_path)

    @functools.cached_property
    def _image_folders(self) -> dict[Path, list[Path]]:
        """The folders that hold images, by their parent."""
        return grouped({image.parent for image in self._places}, lambda folder: folder.parent)

    def _whole_path(self, image: Path) -> tuple[str, ...]:
        return _folded_parts((*self._folder.parts_of(image), image.name))

    def match(self, refs: Iterable[ImageRef], taken: Iterable[Path] = ()) -> dict[ImageRef, Path]:
        """The images that were found. Those that are `taken` are never matched loosely."""
        unique, found = list(dict.fromkeys(refs)), dict[ImageRef, Path]()
        # The labels of one file, or of one folder, all follow the same rule.
        for group in grouped(unique, _label_source).values():
            as_written = self._apply_rule(self._as_written, group)
            mirrored = self._apply_rule(self._in_mirrored_folder, group)
            foreign = self._without_foreign_prefix(group)
            best = max(as_written, mirrored, foreign, key=len)
            used = set(best.values())  # a merged file may hold another machine's paths as well
            found |= {ref: image for ref, image in foreign.items() if image not in used} | best
        return found | self._match_loosely(unique, found, {*taken, *found.values()})

    def _match_loosely(
        self, refs: list[ImageRef], found: dict[ImageRef, Path], taken: set[Path]
    ) -> dict[ImageRef, Path]:
        """Step 2 of the rule, for the references that step 1 has not `found`."""
        loose = self._by_stated_name(refs, found, taken)
        # Where all labels go by the names inside them, that is the format's own rule.
        by_own_rule = set() if taken else set(loose)

        def unmatched(group: Iterable[ImageRef]) -> list[ImageRef]:
            return [ref for ref in group if ref not in found and ref not in loose]

        for group in grouped(refs, lambda ref: self._place_of(ref).split).values():
            # Where the rule holds elsewhere in the set, what it does not find is missing. But a
            # file of bare names does not say where its images lie.
            may_be_anywhere = not taken or all(map(_is_bare, group))
            rest = [ref for ref in unmatched(group) if ref not in self.ambiguous]
            if (may_be_anywhere and rest == group) or (
                len(rest) > _CHANCE_MATCHES and self._are_names_unique(refs)
            ):
                loose |= self._by_ends(rest, taken)
        label_files = (ref for ref in unmatched(refs) if ref.is_named_after)
        for group in grouped(label_files, _label_source).values():
            loose |= self._in_sibling_folder(group, taken)

        claims, matches = Counter(loose.values()), {}
        for ref, image in loose.items():
            if claims[image] > 1:
                self._named_but_taken[ref] = image
                continue
            matches[ref] = image
            if ref not in by_own_rule and not self._ends_in(ref, image):
                message = f"{_describe(ref)} is taken to be {image}"
                self.problems.append(Problem("loose_match", ref.label_file, message))
        return matches

    def failure(self, ref: ImageRef) -> Problem:
        """The problem that says why `match` found no image."""
        if candidates := self.ambiguous.get(ref):
            message = f"{_describe(ref)} could be {some_of(candidates)}"
            return Problem("ambiguous_image", ref.label_file, message)
        if image := self._named_but_taken.get(ref):
            message = f"{ref.label_file}, since {image} has its labels elsewhere"
            return Problem("extra_annotation", ref.label_file, message)
        if not ref.name:
            return Problem("missing_image", ref.label_file, f"{_describe(ref)} is not there")
        name = PureWindowsPath(ref.name).name if ref.is_named_after else ref.name
        path = (self._folder.images_dir or ref.label_file.parent) / name
        return Problem("missing_image", path, f"{path}: not found, but named by {ref.label_file}")

    def _apply_rule(
        self, rule: Callable[[ImageRef], list[Path]], group: list[ImageRef]
    ) -> dict[ImageRef, Path]:
        found = {}
        for ref in group:
            candidates = rule(ref)
            # The written name decides between `a.jpg` and `a.png`, or `A.jpg`.
            for fits in _name_tests(ref) if len(candidates) > 1 else ():
                candidates = list(filter(fits, candidates)) or candidates
            if len(candidates) == 1:
                found[ref] = candidates[0]
            elif candidates:
                self.ambiguous[ref] = candidates
        return found

    def _as_written(self, ref: ImageRef) -> list[Path]:
        base = self._folder.images_dir or ref.label_file.parent
        if ref.is_named_after:
            is_inside = not self._folder.images_dir or base in ref.label_file.parents
            beside = self._beside[ref.label_file.parent, fold_name(ref.label_file.stem)]
            return beside if is_inside else []
        path = Path(os.path.normpath(base / ref.name.replace("\\", "/")))
        is_allowed = not self._folder.images_dir or base in path.parents
        return [path] if is_allowed and (path in self._places or os.path.isfile(path)) else []

    def _in_mirrored_folder(self, ref: ImageRef) -> list[Path]:
        if not ref.is_named_after and _is_foreign(ref.name):
            return []
        place, suffix = self._place_of(ref), fold_name(os.path.splitext(ref.name)[1])
        split = place.split if place.split in self._splits else None
        return [
            path
            for path in self._mirrored[place[:2]]
            if not place.split or self._places[path].split == split
            if place.may_share_a_split(self._places[path])
            if ref.is_named_after or fold_name(path.suffix) == suffix
        ]

    def _without_foreign_prefix(self, group: list[ImageRef]) -> dict[ImageRef, Path]:
        """Matches another machine's paths, dropping as few of their first folders as it can."""
        foreign = (ref for ref in group if not ref.is_named_after and _is_foreign(ref.name))
        written = {ref: _folded_parts(PureWindowsPath(ref.name).parts) for ref in foreign}
        levels = zip(*(parts[:-1] for parts in written.values()), strict=False)
        shared = list(itertools.takewhile(lambda names: len(set(names)) == 1, levels))
        for start in range(len(shared) + 1):
            ends = {ref: self._by_path[parts[start:]] for ref, parts in written.items()}
            if found := {ref: images[0] for ref, images in ends.items() if len(images) == 1}:
                return found
        return {}

    def _by_stated_name(
        self, refs: list[ImageRef], found: dict[ImageRef, Path], taken: set[Path]
    ) -> dict[ImageRef, Path]:
        """Matches label files by the image names inside them, where their own names differ."""
        stating = [ref for ref in refs if ref.is_named_after and ref.name]
        stems = {ref: fold_name(PureWindowsPath(ref.name).stem) for ref in stating}
        if any(ref in found and stems[ref] != fold_name(found[ref].stem) for ref in stating):
            return {}  # files were renamed after labelling, so the names inside are stale
        pairs: dict[ImageRef, Path] = {}
        for ref in (ref for ref in stating if ref not in found and ref not in self.ambiguous):
            path = PureWindowsPath(ref.name)
            forms = [ImageRef(ref.label_file, name) for name in (ref.name, path.name)]
            rules = self._as_written, self._in_mirrored_folder
            # Another folder's path does not stand for a bare name, unless it is another machine's.
            tried = (rule(form) for form in forms[: 1 + bool(path.anchor)] for rule in rules)
            if len(images := next(filter(None, tried), [])) == 1:
                (self._named_but_taken if images[0] in taken else pairs)[ref] = images[0]
        return pairs

    def _by_ends(self, group: list[ImageRef], taken: set[Path]) -> dict[ImageRef, Path]:
        """Pairs by the shortest ends of the paths that tell all labels, and all images, apart."""
        ours = {ref: self._place_of(ref) for ref in group}
        stems, split = {place.stem for place in ours.values()}, ours[group[0]].split
        # An annotation file may pick its split from another's folder. A folder of labels does not.
        any_split = not split or (split not in self._splits and not group[0].is_named_after)
        theirs = {
            path: place
            for path, place in self._places.items()
            if place.stem in stems and (any_split or place.split in (split, None))
        }
        # The written name decides between the picture `a.jpg` and its mask `a.png`.
        names = {fold_name(PureWindowsPath(ref.name).name) for ref in group}
        named = {path for path in theirs if fold_name(path.name) in names}
        named_stems = {theirs[path].stem for path in named}
        unnamed = {path for path in theirs if theirs[path].stem in named_stems} - named
        theirs = {path: place for path, place in theirs.items() if path not in unnamed}
        longest = max(len(place.folders) for place in (*ours.values(), *theirs.values()))
        for length in range(longest + 1):
            labels = grouped(ours, functools.partial(_path_end, places=ours, length=length))
            images = grouped(theirs, functools.partial(_path_end, places=theirs, length=length))
            if len(labels) == len(ours) and len(images) == len(theirs):
                pairs = {ref: images[end][0] for end, (ref,) in labels.items() if end in images}
                sides = ours.values(), self._places.values()
                is_one_tree = all(_have_one_top(side, length) for side in sides)
                pairs = {
                    ref: image
                    for ref, image in pairs.items()
                    if image not in taken
                    if _is_bare(ref) or ours[ref].may_share_a_split(theirs[image])
                    if self._folders_agree(ref, image)
                    or (is_one_tree and self._is_renamed_top(ref, image, length))
                }
                if 2 * len(pairs) >= len(group):  # a few equal names are a coincidence
                    return pairs
                break
        namesakes = grouped(theirs, lambda path: theirs[path].stem)
        for ref, place in ours.items():
            if len(namesakes[place.stem]) > 1 and not place.folders:
                self.ambiguous[ref] = namesakes[place.stem]
        return {}

    def _are_names_unique(self, refs: list[ImageRef]) -> bool:
        """Whether no name repeats anywhere in the set, among its labels or among its images."""
        sides = [*map(self._place_of, refs)], self._places.values()
        return all(len({place.stem for place in side}) == len(side) for side in sides)

    def _in_sibling_folder(self, group: list[ImageRef], taken: set[Path]) -> dict[ImageRef, Path]:
        """`clip/labels` goes with `clip/frames`, if that is the clip's only folder of images."""
        home = group[0].label_file.parent
        beside = self._image_folders[home.parent]
        if len(beside) != 1 or not _LABELS_FOLDER.fullmatch(home.name):
            return {}
        there = {ref: self._beside[beside[0], fold_name(ref.label_file.stem)] for ref in group}
        pairs = {ref: images[0] for ref, images in there.items() if len(images) == 1}
        splits = self._place_of(group[0]).split, split_named(beside[0].name)
        is_free = splits[1] in (splits[0], None) and taken.isdisjoint(pairs.values())
        return pairs if is_free and 2 * len(pairs) >= len(group) else {}

    def _folders_agree(self, ref: ImageRef, image: Path) -> bool:
        """`north/a.jpg` may be `a.jpg` or `2024/north/a.jpg`, but never `south/a.jpg`."""
        ours, theirs = self._place_of(ref).folders, self._places[image].folders
        shared = min(len(ours), len(theirs))
        return ours[len(ours) - shared :] == theirs[len(theirs) - shared :] or _is_bare(ref)

    def _is_renamed_top(self, ref: ImageRef, image: Path, length: int) -> bool:
        """Whether only the set's top folder differs, as in `gt/clip/` and `frames/clip/`."""
        folders = self._folder.parts_of(ref.label_file if ref.is_named_after else image)
        depth = sum(not split_named(name) for name in folders)
        return depth == length + 1 and (ref.is_named_after or _is_foreign(ref.name))

    def _ends_in(self, ref: ImageRef, image: Path) -> bool:
        """Whether the label states the image's whole path here, under another machine's folder."""
        here, written = self._whole_path(image), _folded_parts(PureWindowsPath(ref.name).parts)
        return not ref.is_named_after and _is_foreign(ref.name) and written[-len(here) :] == here

    def _place_of(self, ref: ImageRef) -> _Place:
        home = self._folder.parts_of(ref.label_file)
        if ref.is_named_after:
            return _place(home, ref.label_file.stem)
        name = PureWindowsPath(ref.name)  # it takes both kinds of slash
        parts = name.parent.parts[bool(name.anchor) :]
        own = split_named(*home, ref.label_file.name)
        if _is_foreign(ref.name):  # of its folders, only the nearest says which split it is in
            return _place(parts, name.stem)._replace(split=split_named(*parts[-2:]) or own)
        place = _place((*home, *parts), name.stem)
        number = place.number or _split_number(ref.label_file.name)
        return place._replace(split=split_named(*parts) or own, number=number)


def _label_source(ref: ImageRef) -> Path:
    return ref.label_file.parent if ref.is_named_after else ref.label_file


def _is_bare(ref: ImageRef) -> bool:
    return not ref.is_named_after and len(PureWindowsPath(ref.name).parts) == 1


def _name_tests(ref: ImageRef) -> Sequence[Callable[[Path], bool]]:
    name = PureWindowsPath(ref.name)
    stem = ref.label_file.stem if ref.is_named_after else name.stem
    return lambda path: path.stem == stem, lambda path: fold_name(path.name) == fold_name(name.name)


def _describe(ref: ImageRef) -> str:
    if ref.is_named_after:
        return f"the image of {ref.label_file}"
    return f"'{ref.name}' of {ref.label_file}"


def _place(folders: tuple[str, ...], stem: str) -> _Place:
    split, number = split_named(*folders), _split_number(*folders)
    return _Place(_distinctive_folders(folders), fold_name(stem), split, number)


@functools.lru_cache(maxsize=4096)
def _split_number(*names: str) -> str | None:
    return next(reversed(_NUMBERED_SPLIT.findall(" ".join(names).lower())), None)


@functools.lru_cache(maxsize=4096)
def _distinctive_folders(folders: tuple[str, ...]) -> tuple[str, ...]:
    """`images/train/north_imgs` and `train/labels/north` both give `north`."""
    kept = []
    for name in folders:
        words = filter(None, re.split(r"[\s_.-]+", fold_name(name)))
        kept.append(" ".join(itertools.filterfalse(_KINDS_OF_FILE.fullmatch, words)))
    return tuple(filter(None, kept))


def _path_end(key: object, places: dict, length: int) -> tuple[str, ...]:
    """The last `length` folders of that key's place, and its stem."""
    return (*places[key].folders, places[key].stem)[-length - 1 :]


def _have_one_top(places: Iterable[_Place], length: int) -> bool:
    """Whether they differ in nothing above their last `length` folders."""
    return len({place.folders[: -length or None] for place in places}) == 1


def _without_host(name: str) -> str:
    """A URL counts as a path on another machine."""
    return unquote(url["path"]) if (url := _URL.fullmatch(name)) else name


def _is_foreign(name: str) -> bool:
    """Whether a written path leads out of the data set, as another machine's does."""
    return bool(PureWindowsPath(name).anchor) or name.startswith("..")


def _folded_parts(parts: Iterable[str]) -> tuple[str, ...]:
    return tuple(map(fold_name, parts))


def fold_name(name: str) -> str:
    """Windows ignores case, and macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", name).casefold()

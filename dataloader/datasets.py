"""Opens data sets of any format: reads their labels, checks them, and joins several into one."""

import hashlib
import os
import shutil
import zipfile
import zlib
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import count, product
from pathlib import Path
from typing import NamedTuple

import filelock

from configs import limits
from configs.data import Place, Places, is_url, listed
from configs.errors import InputError, as_input_error, log, some_of
from dataloader import crowds, formats, identity
from dataloader.checks import dataset_warnings, label_repair
from dataloader.reading import keypoints, model_labels
from dataloader.reading.folder import Folder, Options, cache_folder, grouped
from dataloader.reading.reader import all_records, map_records
from detection_fields.records import DataSet, Id, Problem, Record, Split, without_gc


class _Placed(NamedTuple):
    split: str
    record: Record


@without_gc()
def read(
    path: Places,
    images_dir: Place | None = None,
    format_: str | None = None,
    options: Options | None = None,
    *,
    is_further: bool = False,
) -> DataSet:
    """Reads and checks a folder, a label file, a pattern or URL of TFRecord files, or several.

    With several data sets, `images_dir` and `format_` apply only to those that need them. The same
    holds for one that `is_further`, such as validation data given apart from the training data.
    """
    if format_ and format_ not in formats.FORMATS:
        names = ", ".join(formats.FORMATS)
        raise InputError(f"--format cannot be '{format_}': give one of {names}.")
    paths, options = list(dict.fromkeys(listed(path))), options or Options()
    is_one_of_several = len(paths) > 1 or (is_further and options.version > 1)
    read_one = _read_part if is_one_of_several else _read_one
    parts = [read_one(place, images_dir, format_, options) for place in paths]
    parts = [
        replace(part, splits=crowds.with_dont_care_ignored(part.splits, options.version))
        for part in parts
    ]
    data = _made_consistent(_join(parts, options.version)) if len(parts) > 1 else parts[0]
    data.problems.extend(dataset_warnings.find(data))
    return data


def _read_part(
    path: str, images_dir: Place | None, format_: str | None, options: Options
) -> DataSet:
    """Tries with and without `images_dir` and `format_`, and keeps what finds the most images."""
    readings, errors = [], []
    for its_format, its_images in dict.fromkeys(product((format_, None), (None, images_dir))):
        try:
            readings.append(_read_one(path, its_images, its_format, options))
        except InputError as error:
            errors.append(error)
            continue
        if not _count_missing_images(readings[-1]):
            break
    if not readings:
        raise errors[1 if images_dir else 0]  # the error of the attempt with both arguments
    return min(readings, key=_count_missing_images)


def _count_missing_images(data: DataSet) -> int:
    return sum(problem.kind == "missing_image" for problem in data.problems)


def _read_one(
    path: str, images_dir: Place | None, format_: str | None, options: Options
) -> DataSet:
    path = os.path.expanduser(path)
    if is_url(path) or (set("*?[") & set(path) and not os.path.exists(path)):
        from dataloader.formats import tfrecord

        data = tfrecord.read_pattern(path)
    else:
        images_path = Path(images_dir).expanduser() if images_dir else None
        is_archive = path.lower().endswith(".zip") and os.path.isfile(path)
        place = _unpack(Path(path)) if is_archive else Path(path)
        options = replace(options, is_format_named=bool(format_))
        data = _read_corrected_labels(Folder(place, images_path, options), format_)
    if not all_records(data) and not data.problems:
        raise InputError(f"{path}: the labels list no images. Export them again.")
    if options.version > 1:
        data = label_repair.drop_untouched_images(data, options.empty_images)
    return label_repair.repair(_made_consistent(data), options.version)


def _read_corrected_labels(folder: Folder, format_: str | None) -> DataSet:
    """Skips a model's label files where a person's corrections of them lie in the same folder."""
    listed = {path: model_labels.image_names(path) for path in folder.files(".json")}
    by_model = {path: names for path, names in listed.items() if names}
    if not by_model or folder.options.version < 2:
        return formats.read_folder(folder, format_)
    try:
        data = formats.read_folder(folder.without(by_model), format_)
    except formats.NoLabels:
        return formats.read_folder(folder, format_)
    labelled = {record.path.name for record in all_records(data)}
    corrected = [path for path, names in by_model.items() if names & labelled]
    if len(corrected) < len(by_model):
        data = formats.read_folder(folder.without(corrected), format_)
    data.problems.extend(Problem("model_labelled", path, str(path)) for path in corrected)
    return data


def _made_consistent(data: DataSet) -> DataSet:
    return keypoints.with_one_skeleton_per_class(_with_distinct_ids(data))


def with_classes(split: Split, renames: dict[str, str]) -> Split:
    """Keeps the classes in `renames`, under their new names and their ids in this split.

    A merged class has the id of its first part. A class that the split lacks gets an unused id.
    """
    ids: dict[str, Id] = {}
    for name, id_ in split.category_ids.items():
        if name in renames:
            ids.setdefault(renames[name], id_)
    highest = max((id_ for id_ in split.category_ids.values() if isinstance(id_, int)), default=0)
    names = list(dict.fromkeys(renames.values()))
    absent = [name for name in names if name not in ids]
    ids |= {name: highest + 1 + index for index, name in enumerate(absent)}
    records = split.records
    if any(renames.get(name) != name for name in split.category_ids):
        records = [_renamed(record, renames) for record in records]
    return Split(records, {name: ids[name] for name in names})


def _renamed(record: Record, renames: dict[str, str]) -> Record:
    kept = (instance for instance in record.objects if instance.name in renames)
    objects = tuple(replace(instance, name=renames[instance.name]) for instance in kept)
    if (labelled := record.labelled_classes) is not None:
        labelled = frozenset(renames[name] for name in labelled if name in renames)
    return replace(record, objects=objects, labelled_classes=labelled)


def _with_distinct_ids(data: DataSet) -> DataSet:
    """Ids that are file names may repeat across folders. Those images take their path as id."""
    splits = {}
    for name, split in data.splits.items():
        uses = Counter(record.id for record in split.records)
        records = [
            replace(record, id=str(record.path)) if uses[record.id] > 1 else record
            for record in split.records
        ]
        splits[name] = split.with_records(records)
    return replace(data, splits=splits)


def _join(parts: Sequence[DataSet], version: int) -> DataSet:
    """Joins classes by name. An image that is in several data sets takes the labels of the last.

    A model's labels never replace a person's. An image is trained on only if every data set has it
    in `train`, so correcting a validation image cannot leak it into training.
    """
    ids = _joined_category_ids([split for part in parts for split in part.splits.values()])
    if version > 1:
        parts = [_with_own_classes(part, ids) for part in parts]
    joined, repeated = _placed(parts[0]), 0
    for part in parts[1:]:
        later = _without_model_labels(_placed(part), joined) if version > 1 else _placed(part)
        repeats = identity.repeats(
            [image.record for image in later], [image.record for image in joined]
        )
        for row, earlier_rows in repeats.items():
            splits = [later[row].split, *(joined[earlier].split for earlier in earlier_rows)]
            split = next((name for name in splits if name != "train"), "train")
            first_id = joined[earlier_rows[0]].record.id
            later[row] = _Placed(split, replace(later[row].record, id=first_id))
        repeated += len(repeats)
        superseded = {row for rows in repeats.values() for row in rows}
        joined = [image for row, image in enumerate(joined) if row not in superseded] + later
    shared = f" {repeated} images are in several, and take the later labels." if repeated else ""
    log.info("Joined %d data sets.%s", len(parts), shared)

    conventions = {part.rotated_boxes for part in parts} - {"auto"}
    if len(conventions) > 1 and version > 1:
        raise InputError(
            f"The data sets' rotated boxes seem to differ: {' and '.join(sorted(conventions))}. "
            "Set data.rotated_boxes if they agree, or convert each with `inspect --to_coco`."
        )
    by_split = grouped(joined, lambda image: image.split)
    return DataSet(
        " and ".join(dict.fromkeys(part.format for part in parts)),
        {name: Split([image.record for image in by_split[name]], ids) for name in by_split},
        [problem for part in parts for problem in part.problems],
        frozenset().union(*(part.left_out for part in parts)),
        min(conventions, default="auto"),
    )


def _with_own_classes(part: DataSet, classes: Collection[str]) -> DataSet:
    """Marks the images as labelled only for the classes that their data set lists.

    A data set that lists no class at all is background for every class.
    """
    own = frozenset(name for split in part.splits.values() for name in split.category_ids)
    lacking = [name for name in classes if name not in own]
    if not (own and lacking and (records := all_records(part))):
        return part
    fault = f"{records[0].label_file} and its data set do not list {some_of(lacking)}"
    log.info("%s. In their images, those are neither objects nor background.", fault)
    return map_records(
        lambda record: replace(record, labelled_classes=record.labelled_classes or own), part
    )


def _without_model_labels(later: list[_Placed], earlier: list[_Placed]) -> list[_Placed]:
    """Leaves out the model-labelled images that a person has labelled in an earlier data set."""
    rows = [row for row, image in enumerate(later) if image.record.is_model_labelled]
    by_people = [image.record for image in earlier if not image.record.is_model_labelled]
    repeats = identity.repeats([later[row].record for row in rows], by_people)
    known = {rows[index] for index in repeats}
    if known:
        log.info("%d model-labelled images have people's labels, and keep those.", len(known))
    return [image for row, image in enumerate(later) if row not in known]


def _placed(data: DataSet) -> list[_Placed]:
    return [
        _Placed(name, record) for name, split in data.splits.items() for record in split.records
    ]


def _joined_category_ids(splits: list[Split]) -> dict[str, Id]:
    """A class keeps its first id, unless an earlier class has taken that id."""
    ids: dict[str, Id] = {}
    for split in splits:
        for name, id_ in split.category_ids.items():
            if name not in ids:
                taken = set(ids.values())
                free = next(number for number in count(len(ids)) if number not in taken)
                ids[name] = free if id_ in taken else id_
    return ids


def _unpack(path: Path) -> Path:
    """The folder with the archive's files. The same content is unpacked only once."""
    faults = zipfile.BadZipFile, zlib.error, RuntimeError, EOFError
    with (
        as_input_error(path, "Download it again, or unpack it yourself.", *faults),
        zipfile.ZipFile(path) as archive,
    ):
        listing = [(member.filename, member.file_size, member.CRC) for member in archive.infolist()]
        size = sum(size for _, size, _ in listing)
        if size > max(limits.DECODED_BYTES, limits.ARCHIVE_RATIO * path.stat().st_size):
            fault = f"unpacks to {size:,} bytes, over {limits.ARCHIVE_RATIO} times its size"
            raise limits.LimitError(f"{path} {fault}. If that is right, unpack it yourself.")
        folder = cache_folder("zip") / hashlib.sha256(ascii(listing).encode()).hexdigest()[:16]
        folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                log.info("Unpacking %s into %s.", path, folder)
                shutil.rmtree(partial := folder.with_suffix(".partial"), ignore_errors=True)
                partial.mkdir()
                archive.extractall(partial)  # it keeps every path inside, and makes no links
                partial.rename(folder)
    return folder

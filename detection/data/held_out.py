"""Finds the images that a run held out again, by their content, wherever the data lies now."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from configs.errors import blaming
from configs.messages import log
from configs.schema import Input
from dataloader import datasets, fields
from dataloader.reading.folder import grouped
from dataloader.records import Record, Split
from detection.storage.checkpoints import Checkpoints
from modeling.weights.model_folder import MANIFEST, Manifest, ModelFolder

Mark = dict[str, Any]  # JSON. Exports carry it, so it names no path and no file
_TRAINING_SAMPLES = 200


@dataclass(frozen=True)
class MarkedManifest(Manifest):
    """The manifest of a model whose run held images out."""

    mark: Mark = field(default_factory=dict)

    def as_dict(self) -> dict[str, Any]:
        return super().as_dict() | {"trained_on": self.mark}


def mark(train: Split, held_out: Split) -> Mark:
    """Checksums of all the held-out images, and of enough others to recognise the data by."""
    return {
        "held_out": [
            f"{_content(each)} {_hashed(each.path.name)[:6]}" for each in held_out.records
        ],
        "train": [_content(each) for each in train.sample(_TRAINING_SAMPLES).records],
    }


def mark_of(model: ModelFolder) -> Mark:
    """The model's own mark. For a model of an earlier release, what its run's folder tells."""
    settings = model.settings()
    where = settings.get("data", {})
    path = None if where.get("val_path") else where.get("path")
    found = {"data": path and _hashed(path), "seed": settings.get("seed", 0)}
    if not path:
        return found
    if own := json.loads((model.path / MANIFEST).read_bytes()).get("trained_on"):
        return found | own
    found["count"] = settings.get("train", {}).get("samples_per_epoch")
    if run := Checkpoints(model.path.parent / "checkpoints").newest_values():
        found["renames"] = Input(classes=settings["input"]["classes"]).renames
        found["fingerprint"] = run["data"]["train"]
    return found


def find(split: Split, path: str, mark: Mark) -> Split | None:
    """The held-out images in a split that the model trained on. None for any other split."""
    same_path = mark["data"] == _hashed(os.path.abspath(path))
    if "held_out" in mark:
        found, looks_alike = _by_content(split, path, mark), same_path
    else:  # all that can be done is to part the data as the run did
        train, tenth = datasets.hold_out(split, mark["seed"])
        renamed = datasets.with_classes(train, mark.get("renames", {}))
        same_count = mark.get("count") == len(train.records)
        is_same = mark.get("fingerprint") == fingerprint(renamed)
        found = tenth if is_same or (same_path and (same_count or "count" not in mark)) else None
        looks_alike = same_path or same_count
    if not found and looks_alike:
        log.warning(
            "%s may be the data that the model trained on, but the images that were held out "
            "cannot be told in it. If it is that data, these metrics are too high.",
            path,
        )
    return found


def warn_if_trained_on(split: Split, name: str, mark: Mark) -> None:
    """For data that has been parted anew since the run, which held out a tenth of all of it."""
    trained = set(mark.get("train", ()))
    sizes = {int(each.split()[0]) for each in trained}
    if any(_size(each) in sizes and _content(each) in trained for each in split.records):
        log.warning("The model trained on images of %s, so these metrics are too high.", name)


def fingerprint(split: Split, references: Sequence[str] = ()) -> str:
    """Of the images' names and sizes and of their labels. Checkpoints hold it."""
    digest, kinds = hashlib.sha256(), [fields.of(each) for each in references]
    for record in split.records:
        labels = [(o.name, o.box, o.crowd, bool(o.mask)) for o in record.objects]
        size = 0 if record.stored else record.path.stat().st_size
        digest.update(repr((record.path.name, size, labels)).encode())
        further = (kind.digest(each) for kind in kinds for each in record.objects)
        digest.update("".join(repr(each) for each in further if each is not None).encode())
    objects = sum(len(record.objects) for record in split.records)
    return f"{len(split.records)} images, {objects} objects, {digest.hexdigest()[:8]}"


def _by_content(split: Split, path: str, mark: Mark) -> Split | None:
    wanted = [each.rpartition(" ")[::2] for each in mark["held_out"]]  # content and name
    sizes = {int(each.split()[0]) for each in (*mark["held_out"], *mark["train"])}
    # Only a file of the same size can be the same, so no other is read.
    rows = [row for row, record in enumerate(split.records) if _size(record) in sizes]
    by_content = grouped(rows, lambda row: _content(split.records[row]))
    found: list[int] = []
    for content, entries in grouped(wanted, lambda each: each[0]).items():
        names = [name for _, name in entries]
        found += _named(by_content[content], names, split.records)
    rest = Counter({content: len(each) for content, each in by_content.items()})
    rest.subtract(content for content, _ in wanted)
    if len(found) < len(split.records) and not any(rest[each] > 0 for each in mark["train"]):
        return None
    if not found:
        log.warning("The model trained on images of %s, so these metrics are too high.", path)
        return split
    if lost := len(wanted) - len(found):
        log.warning("%s lacks %d of the %d images that were held out.", path, lost, len(wanted))
    return split.with_records([split.records[row] for row in sorted(found)])


def _named(rows: list[int], names: list[str], records: Sequence[Record]) -> list[int]:
    """Of several copies of one image, as many as were held out: first those of the same names."""
    ranked = sorted(rows, key=lambda row: _hashed(records[row].path.name)[:6] not in names)
    return ranked[: len(names)]


def _size(record: Record) -> int:
    return record.height * record.width if record.stored else record.path.stat().st_size


def _content(record: Record) -> str:
    """An image within a larger file is slow to reach, so its name and its size stand for it."""
    if record.stored:
        content = repr((record.path.name, record.height, record.width)).encode()
    else:
        with blaming(record.path, "Replace the file or remove it."):
            content = record.path.read_bytes()
    return f"{_size(record)} {hashlib.sha256(content).hexdigest()[:16]}"


def _hashed(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]

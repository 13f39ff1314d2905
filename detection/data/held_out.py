"""Tells by their content which images a run held out or trained on, wherever they lie now."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from configs.data import Input
from configs.messages import log
from dataloader import contents, datasets, fields, holding_out
from dataloader.reading.folder import grouped
from dataloader.records import Record, Split
from detection.storage.checkpoints import Checkpoints
from modeling.weights.model_folder import MANIFEST, Manifest, ModelFolder

Mark = dict[str, Any]  # JSON. Exports carry it, so it names no path and no file
_TRAINING_SAMPLES = 1000


@dataclass(frozen=True)
class MarkedManifest(Manifest):
    """The manifest of a model that has been trained here."""

    mark: Mark = field(default_factory=dict)

    def as_dict(self) -> dict[str, Any]:
        return super().as_dict() | {"trained_on": self.mark}


def mark(
    train: Sequence[Record], model_labelled: Sequence[Record], held_out: Sequence[Record]
) -> Mark:
    """Checksums of all the held-out images, and of the others or enough to recognise them by."""

    def sampled(records: Sequence[Record]) -> list[str]:
        return contents.checksums(Split(records, {}).sample(_TRAINING_SAMPLES).records)

    names = (_hashed(each.path.name)[:6] for each in held_out)
    return {
        "held_out": [*map(" ".join, zip(contents.checksums(held_out), names, strict=True))],
        "train": sampled(train),
        "model_labelled": sampled(model_labelled),
        "is_whole": max(len(train), len(model_labelled)) <= _TRAINING_SAMPLES,
    }


def mark_of(model: ModelFolder) -> Mark:
    """The model's own mark. For a model of an earlier release, what its run's folder tells."""
    settings = model.settings()
    where = settings.get("data", {})
    path = None if where.get("val_path") else where.get("path")
    found = {"data": path and _hashed(path), "seed": settings.get("seed", 0)}
    manifest = model.path / MANIFEST  # a published detector has none
    if own := manifest.is_file() and json.loads(manifest.read_bytes()).get("trained_on"):
        return found | own
    if not path:
        return found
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
        train, tenth = holding_out.tenth(split, mark["seed"], "position")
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


def trained_on(images: Sequence[contents.Image], mark: Mark) -> set[int]:
    """The rows of the images that the model is known to have trained on."""
    return set(contents.among(images, [*mark.get("train", ()), *mark.get("model_labelled", ())]))


def known_to(images: Sequence[contents.Image], mark: Mark) -> set[int]:
    """The rows of those that its run is known to have had people's labels for."""
    held_out = (each.rpartition(" ")[0] for each in mark.get("held_out", ()))
    return set(contents.among(images, [*mark.get("train", ()), *held_out]))


def warn_if_start_trained_on(val: Split, is_held_out: bool, model: ModelFolder) -> None:
    """For a run that starts from the model."""
    known = mark_of(model)
    warn_if_trained_on(val, "val", known, "The starting model")
    if is_held_out and known["data"] and "train" not in known:
        log.warning(
            "The starting model does not say which images it trained on. If they are among "
            "these, some are now held out, and the metrics are too high. --val_data avoids that."
        )


def warn_if_trained_on(split: Split, name: str, mark: Mark, model: str = "The model") -> None:
    if count := len(trained_on(split.records, mark)):
        share = f"{'' if mark.get('is_whole') else 'at least '}{count} of the {len(split.records)}"
        log.warning(
            "%s trained on %s images of %s, so their metrics are too high.", model, share, name
        )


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
    known = contents.among(split.records, [*(content for content, _ in wanted), *mark["train"]])
    by_content = grouped(known, known.__getitem__)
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


def _hashed(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]

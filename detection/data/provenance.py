"""Which images a model has trained on or been scored on, and the fingerprints of a split."""

import dataclasses
import hashlib
import json
import marshal
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Self

from configs.data import Data, Input
from configs.errors import log
from configs.task import Task
from dataloader import datasets, identity, splitting
from dataloader.reading.folder import grouped
from detection.storage.checkpoints import Checkpoints
from detection_fields import fields
from detection_fields.records import Record, Split
from modeling.weights.model_folder import MANIFEST, Manifest, ModelFolder


def label_fingerprint(split: Split, task: Task | None = None) -> str:
    """The digest of the images' names and sizes, and of their classes, boxes and points."""
    digest, kinds = hashlib.sha256(), fields.for_task(task or Task())
    for record in split.records:
        labels = [
            (instance.name, instance.box, instance.crowd, bool(instance.mask))
            for instance in record.objects
        ]
        size = 0 if record.stored else record.path.stat().st_size
        digest.update(repr((record.path.name, size, labels)).encode())
        further = (kind.digest(instance) for kind in kinds for instance in record.objects)
        digest.update("".join(repr(value) for value in further if value is not None).encode())
    objects = sum(len(record.objects) for record in split.records)
    return f"{len(split.records)} images, {objects} objects, {digest.hexdigest()[:8]}"


def content_fingerprint(split: Split, task: Task | None = None) -> str:
    """The digest of what the labels' fingerprint leaves out: pixels, masks and users' fields."""
    digest = hashlib.sha256(" ".join(identity.set_checksums(split.records)).encode())
    keys = [field.coco_key for field in fields.for_task(task or Task())[1:]]
    for instance in chain.from_iterable(record.objects for record in split.records if keys):
        has_mask = "segmentation" in keys and not callable(instance.mask)
        values = [instance.mask if has_mask else None, *map((instance.extra or {}).get, keys)]
        digest.update(marshal.dumps(values, 2))  # `repr` would take seconds for COCO's polygons
    return f"checksum {digest.hexdigest()[:8]}"


class ProvenanceRecord(NamedTuple):
    """The hidden file that stays beside an export, so that what is shipped tells of no image."""

    name: str
    text: str


@dataclass(frozen=True)
class Provenance:
    """Checksums of the images of a model's run. Models carry it, so it names no file."""

    train: Sequence[str] = ()  # with people's labels
    model_labelled: Sequence[str] = ()  # the other training images
    inherited: Sequence[str] = ()  # those that its starting model or its teacher trained on
    sources: Sequence[str] = ()  # hashes of the names that any of those are copies of
    scored: Sequence[str] = ()  # of every validation and test split
    held_out: Sequence[str] | None = None  # the tenth, each with a hash of its name
    is_whole: bool = False  # earlier releases listed at most 1,000 training images, or none
    is_lost: bool = False  # an export has been moved away from its record
    # Where no images are listed, the held-out tenth is drawn again by these.
    data: str | None = None  # a hash of the data's path
    seed: int = 0
    count: int | None = None
    renames: dict[str, str] = field(default_factory=dict)
    fingerprint: str | None = None

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        known = {key.name for key in dataclasses.fields(cls)}
        return cls(**{key: value for key, value in stored.items() if key in known})

    def as_dict(self) -> dict[str, Any]:
        blank = Provenance()
        return {key: value for key, value in vars(self).items() if value != getattr(blank, key)}

    def as_record(self) -> ProvenanceRecord | None:
        text = json.dumps(stored := self.as_dict())
        return ProvenanceRecord(f".detection-images-{_hashed(text)}", text) if stored else None

    @classmethod
    def from_export(cls, path: Path, metadata: dict[str, Any]) -> Self:
        """The files of earlier releases hold it themselves."""
        if not metadata.get("provenance"):
            return cls.from_dict(metadata.get("trained_on") or {})
        record = path.resolve().with_name(metadata["provenance"])
        return (
            cls.from_dict(json.loads(record.read_bytes()))
            if record.is_file()
            else cls(is_lost=True)
        )

    @classmethod
    def from_model(cls, model: ModelFolder) -> Self:
        """For a model of the first release, it is inferred from the run's folder."""
        settings = model.settings()
        where = settings.get("data", {})
        path = None if where.get("val_path") else where.get("path")
        found = {"data": path and _hashed(path), "seed": settings.get("seed", 0)}
        manifest = model.path / MANIFEST  # a published detector has none
        if own := manifest.is_file() and json.loads(manifest.read_bytes()).get("trained_on"):
            found |= own
        elif path:
            found["count"] = settings.get("train", {}).get("samples_per_epoch")
            if run := Checkpoints(model.path.parent / "checkpoints").newest_values():
                found["renames"] = Input(classes=settings["input"]["classes"]).renames
                found["fingerprint"] = run["data"]["train"]
        return cls.from_dict(found)

    @classmethod
    def from_run(
        cls,
        train: Sequence[Record],
        scored: Sequence[Record],
        held_out: Sequence[Record],
        ancestors: "Sequence[Provenance]" = (),
    ) -> Self:
        pairs = list(zip(train, identity.set_checksums(train), strict=True))
        own = {checksum: None for record, checksum in pairs if not record.is_model_labelled}
        others = {checksum: None for record, checksum in pairs if record.is_model_labelled}
        inherited = {checksum for ancestor in ancestors for checksum in ancestor.trained_on}
        sources = {_hashed(name) for name in map(identity.source, train) if name}
        by_people = [record for record in scored if not record.is_model_labelled]
        names = (_name_hash(record) for record in held_out)
        return cls(
            train=[*own],
            model_labelled=[*others],
            inherited=sorted(inherited - own.keys() - others.keys()),
            sources=sorted(sources.union(*(ancestor.sources for ancestor in ancestors))),
            scored=identity.set_checksums(by_people),
            held_out=[*map(" ".join, zip(identity.checksums(held_out), names, strict=True))],
            is_whole=True,
        )

    @property
    def trained_on(self) -> list[str]:
        return [*self.train, *self.model_labelled, *self.inherited]

    def trained_rows(self, split: Split, path: str | None = None) -> set[int]:
        """The rows of the images that the model has trained on, or on a copy of.

        `path` names the data, if this may be a split that the model's run held a tenth out of.
        """
        rows = set(identity.find_known(split.records, self.trained_on))
        if sources := set(self.sources):
            names = enumerate(map(identity.source, split.records))
            rows |= {row for row, name in names if name and _hashed(name) in sources}
        held_out = self.held_out_rows(split, path) if path and not self.is_whole else None
        if held_out is not None:
            rows |= set(range(len(split.records))) - held_out
        return rows

    def labelled_rows(self, images: Sequence[identity.Image]) -> set[int]:
        """The rows of the images that its run had people's labels for, in any split."""
        held_out = (entry.rpartition(" ")[0] for entry in self.held_out or ())
        return set(identity.find_known(images, [*self.train, *self.scored, *held_out]))

    def held_out_rows(self, split: Split, path: str) -> set[int] | None:
        """The rows of the held-out tenth, if this is the split that its run took the tenth from."""
        if self.held_out is None:
            return self._redrawn_rows(split, path)
        if not self.held_out:
            return None
        wanted = [entry.rpartition(" ")[::2] for entry in self.held_out]  # checksum and name
        known = identity.find_known(split.records, [checksum for checksum, _ in wanted])
        by_checksum, found = grouped(known, known.__getitem__), set[int]()
        for checksum, count in Counter(checksum for checksum, _ in wanted).items():
            # Of several copies of one image, those of the same names come first.
            rows = by_checksum[checksum]
            rows.sort(key=lambda row: (checksum, _name_hash(split.records[row])) not in wanted)
            found.update(rows[:count])
        has_trained_here = identity.find_known(split.without(found).records, self.train)
        return found if has_trained_here or len(found) == len(split.records) else None

    def _redrawn_rows(self, split: Split, path: str) -> set[int] | None:
        """The first release held images out by position, so the same data gives the same tenth."""
        if not self.data:
            return None
        train, tenth = splitting.hold_out_tenth(split, self.seed, "position")
        same_path = self.data == _hashed(os.path.abspath(path))
        same_count = self.count == len(train.records)
        same_labels = self.fingerprint == label_fingerprint(
            datasets.with_classes(train, self.renames)
        )
        if same_labels or (same_path and (same_count or self.count is None)):
            held_out = {record.id for record in tenth.records}
            return {row for row, record in enumerate(split.records) if record.id in held_out}
        if same_count and not same_path:
            log.warning(
                "%s may be the data that the model trained on, but the images that were held out "
                "cannot be told in it. If it is that data, these metrics are too high.",
                path,
            )
        return set() if same_path else None

    def with_training_split(self, train: Split) -> Self:
        """Where the list is not whole, the training split of the data at hand is used instead."""
        if self.is_whole or not (self.data or self.train or self.is_lost):
            return self
        known = Provenance.from_run(train.records, (), ())
        return replace(self, inherited=known.trained_on, sources=known.sources)


@dataclass(frozen=True)
class TrainedManifest(Manifest):
    """The manifest of a model that has been trained here."""

    provenance: Provenance = field(default_factory=Provenance)

    def as_dict(self) -> dict[str, Any]:
        return super().as_dict() | {"trained_on": self.provenance.as_dict()}


def _name_hash(record: Record) -> str:
    return _hashed(record.path.name)[:6]


def _hashed(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


class Training(NamedTuple):
    """What a model or an export records of its run's data."""

    provenance: Provenance
    conventions: Data  # how its labels were read, without their paths
    crowds_as_objects: bool

"""`Labeller`: a detector of `transformers` as a `Detector`, with thresholds from the data."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import pydantic

from configs.errors import InputError, as_input_error, log
from configs.network import Postprocess
from dataloader import identity, images
from detection import terminal
from detection.inference import foundation
from detection.inference.detector import (
    AGNOSTIC_IOU,
    Classes,
    Detector,
    MinScore,
    Picture,
    best_of_each_object,
)
from detection.inference.exported import host_nms
from detection_fields.detections import Detections
from detection_fields.records import Split
from modeling.metrics.evaluator import Arrays, Evaluation
from modeling.weights import model_folder, pytorch_formats

FORMAT_VERSION = 1
SETTINGS, HEADS = "labeller.json", "heads.safetensors"
_NMS = Postprocess(score_threshold=1e-3, pre_nms_num_boxes=3000, max_total_size=300, voting_iou=0.6)
_SAMPLE, _SAMPLE_IF_LARGE = 64, 8  # the images that thresholds and tiles are found on
_INPUT, _SMALL = 768, 48  # pixels: about what such models see of an image, and a small object there


def words_of(classes: Classes) -> dict[str, str]:
    """Each class's words, from `NAME` or `NAME=WORDS`, or from a map of the two."""
    if isinstance(classes, Mapping):
        return dict(classes)
    words: dict[str, str] = {}
    for given in [classes] if isinstance(classes, str) else classes or ():
        name, _, own = (part.strip() for part in given.partition("="))
        if not name or name in words or "," in name:
            advice = 'Give each once, with spaces between, as in: cat "bin=a rubbish bin"'
            raise InputError(f"--classes cannot have '{given}'. {advice}")
        words[name] = own or name.replace("_", " ")
    return words


def words_for(names: Iterable[str], classes: Classes = None) -> dict[str, str]:
    """The words for a data set's classes, which are their names unless `classes` has others."""
    return {name: name.replace("_", " ") for name in names} | words_of(classes)


@dataclass(frozen=True)
class StoredLabeller:
    """The folder `labeller/` that `detection label` writes, or a model that is as published."""

    model: str
    words: dict[str, str] = field(default_factory=dict)
    min_scores: dict[str, Annotated[float, pydantic.Field(ge=0, le=1)]] = field(
        default_factory=dict
    )
    tile_size: tuple[int, int] | None = None
    trained_on: dict[str, Any] = field(default_factory=dict)  # the provenance of its examples
    folder: Path | None = None

    @classmethod
    def find(cls, origin: str) -> Self | None:
        for folder in (place := Path(origin).expanduser(), place / "labeller"):
            if (folder / SETTINGS).is_file():
                with as_input_error(folder, model_folder.DAMAGED, ValueError, KeyError, TypeError):
                    stored = json.loads((folder / SETTINGS).read_bytes())
                    if stored["format_version"] > FORMAT_VERSION:
                        raise InputError(f"{folder} is from a later release. Upgrade detection.")
                    return pydantic.TypeAdapter(cls).validate_python(stored | {"folder": folder})
        return cls(model.origin) if (model := foundation.find(origin)) else None

    @property
    def needs_classes(self) -> bool:
        return not self.words and foundation.require(self.model).is_zero_shot


class Labeller(Detector):
    """Its `heads` correct the network's logits and boxes, once they are fitted to examples."""

    def __init__(self, stored: StoredLabeller, classes: Classes = None) -> None:
        model, self.words = foundation.require(stored.model), stored.words or words_of(classes)
        if model.kind == "Sam":
            raise InputError(
                f"{model.origin} outlines boxes. Give it to `detection label --masks`."
            )
        if model.is_zero_shot:
            if not self.words:
                raise InputError(f"{model.origin} finds what you name. Give --classes.")
            super().__init__(list(self.words))
            self._columns = list(range(len(self.words)))
            self.network = foundation.Process(model, *map(_prompt, self.words.values()))
        else:
            ids = dict(pytorch_formats.read_classes(model.config))
            super().__init__(ids)
            self._columns, self.network = list(ids.values()), foundation.Process(model)
        self._origin, self.tile_size, self.trained_on = (
            model.origin,
            stored.tile_size,
            stored.trained_on,
        )
        self.heads = model_folder.read_weights(stored.folder / HEADS)[0] if stored.folder else {}
        self._seen: dict[str, Detections] = {}  # by `calibrate`, until they are asked for again
        self.use_thresholds(stored.min_scores)

    def use_thresholds(self, min_scores: Mapping[str, float]) -> None:
        self.class_min_scores = dict(min_scores)
        self.min_score = float(np.median([*min_scores.values()] or 0))

    def detect(self, batch: Sequence[np.ndarray], min_score: float) -> Iterable[Detections]:
        for image in batch:
            if (found := self._seen.pop(identity.checksum_of_pixels(image), None)) is None:
                found = self.decode(self.network(image), self.heads, image)
            kept = found.scores >= min_score
            if self.agnostic_iou:  # first, or a second guess with a lower threshold would win
                kept = best_of_each_object(found, kept, self.agnostic_iou)
            yield found[kept]

    def decode(self, outputs: Arrays, heads: Arrays, image: np.ndarray) -> Detections:
        boxes, logits = outputs["boxes"], outputs["logits"][:, self._columns]
        if "class_vectors" in heads:
            logits = (
                logits + outputs["class_features"] @ heads["class_vectors"] + heads["class_bias"]
            )
        if "box_deltas" in heads:
            boxes = moved(boxes, outputs["box_features"] @ heads["box_deltas"])
        boxes = np.clip(boxes, 0, np.tile(image.shape[1::-1], 2))
        found = host_nms(boxes, np.exp(-np.logaddexp(0, -logits)), _NMS)
        labels = [self.class_names[number - 1] for number in found["classes"]]
        return self.make_detections(image, found["boxes"], found["scores"], labels)

    def thresholds(self, min_score: MinScore = None, *args: Any, **kwargs: Any) -> dict[str, float]:
        thresholds = super().thresholds(min_score, *args, **kwargs)
        if not self.class_min_scores and min_score is None and 0 in thresholds.values():
            raise InputError("It has no thresholds yet. Call calibrate(images), or give min_score.")
        return thresholds

    def calibrate(self, images: Sequence[Picture]) -> None:
        if self.class_min_scores:
            return
        sample = [pixels for pixels, _ in self.read(_spread(images, _SAMPLE_IF_LARGE))]
        if not sample:
            raise InputError("None of the images could be read.")
        if not self.tile_size and np.median([max(image.shape) for image in sample]) >= 2 * _INPUT:
            self.tile_size = self._suitable_tile(sample)
        if self.tile_size:
            found = [self.predict(image, min_score=0) for image in sample]
        else:
            chosen = self.read(_spread(images, _SAMPLE))
            counted = terminal.counting(chosen, min(len(images), _SAMPLE), "images for thresholds")
            found = [self._remembered(pixels) for pixels, _ in counted]
        self.use_thresholds(natural_thresholds(found, self.class_names))
        self.announce(f"the scores in {len(found)} images")

    def announce(self, source: str) -> None:
        listed = ", ".join(f"{name} {score:.3g}" for name, score in self.class_min_scores.items())
        log.info("From %s, the thresholds are: %s.", source, listed)

    def evaluate_split(self, split: Split) -> Evaluation:
        self.calibrate(pictures_of(split))  # so that it takes tiles where `predict` would
        return super().evaluate_split(split)

    def save(self, folder: Path) -> None:
        folder.mkdir()
        stored = StoredLabeller(
            self._origin, self.words, dict(self.class_min_scores), self.tile_size, self.trained_on
        )
        content = {"format_version": FORMAT_VERSION} | vars(stored)
        del content["folder"]
        (folder / HEADS).write_bytes(model_folder.dump_weights(self.heads, self.class_names))
        (folder / SETTINGS).write_text(json.dumps(content, indent=2))

    def _remembered(self, image: np.ndarray) -> Detections:
        (found,) = self.detect([image], 0)
        self._seen[identity.checksum_of_pixels(image)] = found
        return found

    def _suitable_tile(self, sample: list[np.ndarray]) -> tuple[int, int] | None:
        """Tiles, if what it finds in the whole images is small to the network."""
        found = [self._remembered(image) for image in sample]
        lowest = _otsu(np.concatenate([each.scores for each in found]))
        boxes = np.vstack([each.boxes[each.scores >= lowest] for each in found])
        side = np.median(np.sqrt(np.prod(boxes[:, 2:] - boxes[:, :2], axis=1))) if len(boxes) else 0
        tile = int(max(_INPUT, side * _INPUT / _SMALL))
        if 1.5 * tile > np.median([max(image.shape) for image in sample]):
            return None
        log.info("The objects are small, so the images are cut into tiles of %d pixels.", tile)
        return tile, tile


def pictures_of(split: Split) -> list[Picture]:
    """A sample of its images, for `calibrate`."""
    records = split.sample(_SAMPLE).records
    return [images.read_for_display(record) if record.stored else record.path for record in records]


def moved(boxes: np.ndarray, deltas: np.ndarray) -> np.ndarray:
    """boxes: [n, 4], x0 y0 x1 y1; deltas: the centre's shift in sides, and log size ratios."""
    sides = boxes[:, 2:] - boxes[:, :2]
    centres, half = boxes[:, :2] + sides * (0.5 + deltas[:, :2]), sides * np.exp(deltas[:, 2:]) / 2
    return np.hstack([centres - half, centres + half])


def natural_thresholds(found: Sequence[Detections], names: Sequence[str]) -> dict[str, float]:
    """Splits each class's scores into the many low ones and the few high ones.

    A class that is absent has only low ones, so none goes far under the split of all the scores.
    """
    best = [each[best_of_each_object(each, each.scores > 0, AGNOSTIC_IOU)] for each in found]
    scores = np.concatenate([each.scores for each in best])
    labels = np.array([label for each in best for label in each.labels], object)
    floor = _otsu(scores) / 2
    return {name: float(f"{max(_otsu(scores[labels == name]), floor):.3g}") for name in names}


def _otsu(scores: np.ndarray) -> float:
    """The threshold with the most variance between the two sides (Otsu, 1979)."""
    if len(ordered := np.sort(scores).astype(float)) < 2:
        return _NMS.score_threshold
    counts, sums = np.arange(1, len(ordered)), np.cumsum(ordered)[:-1]
    between = (sums - counts * ordered.mean()) ** 2 / (counts * counts[::-1])
    return float(ordered[between.argmax() :][:2].mean())


def _prompt(words: str) -> str:
    if not re.match(r"(an?|the|some) ", words, re.IGNORECASE):
        words = f"a {words}"
    return words if words.lower().startswith("a photo") else f"a photo of {words}"


def _spread(items: Sequence[Picture], count: int) -> list[Picture]:
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]

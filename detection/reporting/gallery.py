"""The report's pictures: the images with the most mistakes, and the likely labelling mistakes.

The page draws the detections itself, so that its threshold can move.
"""

import csv
import io
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from configs.task import Task
from detection.reporting import pages
from detection.reporting.validation import RelativePaths
from detection_fields import fields, matching
from detection_fields.boxes import from_entries, iou
from detection_fields.detections import Detections
from detection_fields.matching import MATCH_IOU
from detection_fields.records import Record, Split

_WORST, _WITH_EACH_CLASS = 18, 40  # images
_MAX_SHAPES = 20_000  # in all; an image is shown whole or not at all, so that its counts are true
_MAX_OUTLINED = 200  # labels or detections of an image; the others have only their box
_IMAGE_SIDE, _SCENE_SIDE, _CROP_SIDE = 640, 400, 200  # pixels

_NEAR_IOU = 0.3
_NESTED_SHARE = 0.7  # of a box's area
_ALWAYS_CONFIDENT = 0.5  # a score, however much surer the other detections are
_NEVER_CONFIDENT = 0.25  # under this score, however much less sure they are
_MAX_CROPS = 120
_FORMULA_STARTS = ("=", "+", "-", "@")


class MatchedImage:
    """One image's COCO results by falling score, matched to its objects at an IoU of 0.5."""

    def __init__(self, record: Record, results: list[dict[str, Any]], names: list[str]) -> None:
        self.record, self.results, self.names = record, results, names
        self.boxes = from_entries(results).astype(np.float32)
        self.scores = np.array([result["score"] for result in results])
        labels = Detections.from_labels(record, Task())
        self.true_boxes, self.iou = labels.boxes, iou(self.boxes, labels.boxes)
        same_class = matching.same_class(names, labels.labels)
        crowd = np.array([instance.crowd for instance in record.objects], bool)

        matches = matching.match(self.iou * (same_class & ~crowd))
        is_right = matches != matching.UNMATCHED
        self.found_at = np.zeros(len(crowd))  # the score of the detection that finds each object
        self.found_at[matches[is_right]] = self.scores[is_right]

        ignored = Detections.from_labels(replace(record, objects=record.ignored), Task()).boxes
        in_crowds = iou(self.boxes, labels.boxes[crowd], of_first=True) * same_class[:, crowd]
        covered = np.hstack([in_crowds, iou(self.boxes, ignored, of_first=True)])
        self.wrong = ~is_right & ~(covered >= MATCH_IOU).any(axis=1)

    def mistakes(self, min_score: float) -> Counter[str]:
        """By class: the wrong detections, and the missed objects."""
        wrong = np.flatnonzero(self.wrong & (self.scores >= min_score))
        counts = Counter(self.names[row] for row in wrong)
        for instance, score in zip(self.record.objects, self.found_at, strict=True):
            if score < min_score and not instance.crowd:
                counts[instance.name] += 1
        return counts


def match_images(split: Split, results: list[dict[str, Any]]) -> list[MatchedImage]:
    names = {id_: name for name, id_ in split.category_ids.items()}
    by_image = defaultdict(list)
    for result in sorted(results, key=lambda result: -result["score"]):
        by_image[result["image_id"]].append(result)
    matched = []
    for record in split.records:
        own = by_image[record.id]
        matched.append(MatchedImage(record, own, [names[result["category_id"]] for result in own]))
    return matched


def worst_images(
    matched: list[MatchedImage],
    min_score: float,
    classes: list[str],
    shown: list[fields.Field],
    paths: RelativePaths,
) -> list[dict[str, Any]]:
    """Describes the images for the page's script. `shown` are the fields to draw."""
    entries, shapes = [], 0
    for image in _with_most_mistakes(matched, min_score):
        if shapes < _MAX_SHAPES:
            entries.append(
                {"name": paths.name(image.record.path)} | image_entry(image, classes, shown)
            )
            shapes += len(image.results) + len(image.record.objects)
    return entries


def _with_most_mistakes(matched: list[MatchedImage], min_score: float) -> list[MatchedImage]:
    """Those with the most mistakes; then the worst for each class, so that the filter finds any."""
    ranked = [(image, mistakes) for image in matched if (mistakes := image.mistakes(min_score))]
    ranked.sort(key=lambda pair: -pair[1].total())
    chosen = dict.fromkeys(image for image, _ in ranked[:_WORST])
    for name, _ in sum((mistakes for _, mistakes in ranked), Counter[str]()).most_common(200):
        if len(chosen) < _WITH_EACH_CLASS:
            chosen[max(ranked, key=lambda pair: pair[1][name])[0]] = None
    return list(chosen)


def colours(classes: list[str]) -> list[str]:
    return ["#{:02x}{:02x}{:02x}".format(*fields.class_colour(k)) for k in range(len(classes))]


def image_entry(
    image: MatchedImage, classes: list[str], kinds: list[fields.Field], side: int = _IMAGE_SIDE
) -> dict[str, Any]:
    record = image.record

    def shape(index: int, name: str, box: np.ndarray, values: Iterator[Any]) -> dict[str, Any]:
        pairs = zip(kinds, values, strict=True) if index < _MAX_OUTLINED else ()
        path = "".join(kind.svg_path(value) for kind, value in pairs if value is not None)
        corners = box.astype(float).round(1).tolist()
        return {"class": classes.index(name), "box": corners, "path": path}

    return {
        "size": [record.width, record.height],
        "picture": pages.thumbnails(record, side)[0],
        "truth": [
            shape(
                row, instance.name, image.true_boxes[row], (kind.label(instance) for kind in kinds)
            )
            | {"crowd": bool(instance.crowd), "foundAt": image.found_at[row]}
            for row, instance in enumerate(record.objects)
        ],
        "detections": [
            shape(
                row,
                image.names[row],
                image.boxes[row],
                (result.get(kind.coco_key) for kind in kinds),
            )
            | {"score": result["score"], "wrong": bool(image.wrong[row])}
            for row, result in enumerate(image.results)
        ],
    }


class Suspect(NamedTuple):
    """A confident detection with no label, or with one of another class."""

    record: Record
    image: str  # a path within the data set, as is the next
    label_file: str
    score: float
    detected: str
    labelled: str | None
    box: np.ndarray  # x0 y0 x1 y1


class Suspects(NamedTuple):
    confident: float  # the score from which a detection may outweigh the labels
    listed: list[Suspect]  # all of them, by falling score


def find_suspects(matched: list[MatchedImage], min_score: float, paths: RelativePaths) -> Suspects:
    # The threshold does not depend on the labels, so correcting one takes no other off the list.
    kept = np.concatenate([image.scores[image.scores >= min_score] for image in matched])
    quartile = np.floor(100 * np.percentile(kept, 25)) / 100 if len(kept) else 0
    confident = max(min_score, _NEVER_CONFIDENT, min(float(quartile), _ALWAYS_CONFIDENT))
    listed = [suspect for image in matched for suspect in _suspects_in(image, confident, paths)]
    listed.sort(key=lambda suspect: -suspect.score)
    return Suspects(confident, listed)


def suspects_csv(listed: list[Suspect]) -> str:
    """No cell starts as a formula does, which a spreadsheet would run."""

    def plain(text: str, guard: str) -> str:
        return guard + text if text[:1].isspace() or text.startswith(_FORMULA_STARTS) else text

    writer = csv.writer(content := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(["image", "label_file", "detected", "labelled", "score", "x", "y", "w", "h"])
    for suspect in listed:
        x0, y0, x1, y1 = suspect.box.tolist()
        writer.writerow([
            *(plain(path, "./") for path in (suspect.image, suspect.label_file)),
            *(plain(name, "'") for name in (suspect.detected, suspect.labelled or "")),
            round(suspect.score, 3),
            *(round(value, 1) for value in (x0, y0, x1 - x0, y1 - y0)),
        ])  # fmt: skip
    return content.getvalue()


def _suspects_in(image: MatchedImage, confident: float, paths: RelativePaths) -> Iterator[Suspect]:
    record, listed = image.record, list[int]()
    for row in np.flatnonzero(image.wrong & (image.scores >= confident)).tolist():
        name, score, other = image.names[row], float(image.scores[row]), None
        if (overlap := image.iou[row].max(initial=0)) >= _NEAR_IOU:
            other = record.objects[nearest := image.iou[row].argmax()].name
            is_second_guess = image.found_at[nearest] >= score  # the first agrees with the label
            if overlap < MATCH_IOU or other == name or is_second_guess:
                continue
        else:  # a loose box around a label of its class, or a part of one, is the model's mistake
            same = image.true_boxes[[label.name == name for label in record.objects]]
            if _are_nested(image.boxes[[row]], same).any():
                continue
        stronger = image.boxes[listed]
        is_repeat = iou(image.boxes[[row]], stronger) >= MATCH_IOU
        if (is_repeat | _are_nested(image.boxes[[row]], stronger)).any():
            continue
        listed.append(row)
        files = paths.name(record.path), paths.name(record.label_file)
        yield Suspect(record, *files, score, name, other, image.boxes[row])


def _are_nested(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """bool [n, m]: whether most of either box lies within the other."""
    within = iou(first, second, of_first=True), iou(second, first, of_first=True).T
    return np.asarray(np.maximum(*within) >= _NESTED_SHARE)


def suspect_pictures(listed: list[Suspect], classes: list[str]) -> dict[str, Any]:
    """For the page's script: `crops` of the first suspects, and the `scenes` that they are from."""
    by_image, crops, scenes = defaultdict(list), {}, list[dict[str, Any]]()
    for place, suspect in enumerate(listed[:_MAX_CROPS]):
        by_image[suspect.record.id].append(place)
    for places in by_image.values():
        record, windows = listed[places[0]].record, [_window(listed[k].box) for k in places]
        pictures = pages.thumbnails(record, _CROP_SIDE, windows)
        for place, window, picture in zip(places, windows, pictures, strict=True):
            box, number = (
                listed[place].box.astype(float).round(1),
                classes.index(listed[place].detected),
            )
            crops[place] = {"picture": picture, "window": window, "scene": len(scenes)}
            crops[place] |= {"box": box.tolist(), "class": number}
        scenes.append(image_entry(MatchedImage(record, [], []), classes, [], _SCENE_SIDE))
    return {"crops": [crops[place] for place in sorted(crops)], "scenes": scenes}


def _window(box: np.ndarray) -> pages.Window:
    """A square around the box, with some of its surroundings."""
    side = round(max(32, 1.8 * float((box[2:] - box[:2]).max())))
    x, y = ((box[:2] + box[2:] - side) / 2).round().astype(int).tolist()
    return x, y, x + side, y + side

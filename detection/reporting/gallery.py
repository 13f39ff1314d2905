"""Picks the images worth looking at: the worst ones, and those whose labels look wrong.

The page draws them itself, so that its threshold can move. All is capped, to keep the file small.
"""

import base64
import io
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from configs.errors import InputError
from dataloader import images
from dataloader.records import Record, Split
from detection import fields
from detection.predicting.drawing import colour
from modeling.fields.boxes import iou

_WORST, _WITH_EACH_CLASS, _SUSPECTS = 18, 40, 24  # images, images, detections
_MOST_SHAPES = 300  # on either side of an image
_MOST_OUTLINED = 150
_SIDE, _CROP_SIDE, _JPEG_BYTES = 560, 180, 70_000
_MATCH_FROM, _NEAR_FROM = 0.5, 0.3  # IoU


@dataclass(frozen=True)
class Gallery:
    data: dict[str, Any]  # for `page.js`
    suspects: list[dict[str, Any]]
    suspect_count: int
    confident: float  # the score from which a detection may outweigh the labels


class _Compared:
    """One image's detections by falling score, matched to its objects as COCO does at IoU 0.5."""

    def __init__(self, record: Record, results: list[dict[str, Any]], names: list[str]) -> None:
        self.record, self.results, self.names = record, results, names
        boxes, self.true_boxes = fields.of("boxes"), fields.labelled(record, ["boxes"]).boxes
        size = record.height, record.width
        self.boxes = boxes.stack([boxes.from_coco(each["bbox"], size) for each in results])
        self.scores = np.array([each["score"] for each in results])
        self.iou = iou(self.boxes, self.true_boxes)
        crowd = np.array([each.crowd for each in record.objects], bool)
        same = np.array(names, object)[:, None] == [each.name for each in record.objects]
        within = iou(self.boxes, self.true_boxes[crowd], of_first=True)
        self.on_crowd = (within * same[:, crowd] >= _MATCH_FROM).any(axis=1)
        self.right = np.zeros(len(results), bool)
        self.found_at = np.zeros(len(crowd))  # the score of the detection that finds each object
        open_pairs = self.iou * (same & ~crowd)
        for row in np.flatnonzero((open_pairs >= _MATCH_FROM).any(axis=1)):
            if open_pairs[row, best := open_pairs[row].argmax()] >= _MATCH_FROM:
                self.right[row], self.found_at[best] = True, self.scores[row]
                open_pairs[:, best] = 0
        self.wrong = ~self.right & ~self.on_crowd

    def mistakes(self, min_score: float) -> Counter[str]:
        """By class: the wrong detections, and the missed objects."""
        wrong = (self.names[row] for row in np.flatnonzero(self.wrong & (self.scores >= min_score)))
        pairs = zip(self.record.objects, self.found_at, strict=True)
        return Counter([*wrong, *(o.name for o, at in pairs if at < min_score and not o.crowd)])

    def suspects(self, confident: float) -> Iterator[tuple[float, int, str | None]]:
        """The score and row of each, and the other class that is labelled there, if any."""
        for row in np.flatnonzero(self.wrong & (self.scores >= confident)).tolist():
            overlap = self.iou[row].max(initial=0)
            other = self.record.objects[self.iou[row].argmax()].name if overlap else None
            if overlap < _NEAR_FROM:
                yield self.scores[row], row, None
            elif overlap >= _MATCH_FROM and other != self.names[row]:
                yield self.scores[row], row, other


def pick(val: Split, results: list[dict[str, Any]], min_score: float, shown: list[str]) -> Gallery:
    names = {id_: name for name, id_ in val.category_ids.items()}
    by_image = defaultdict(list)
    for result in results:
        by_image[result["image_id"]].append(result)
    compared = []
    for record in val.records:
        own = sorted(by_image[record.id], key=lambda each: -each["score"])
        compared.append(_Compared(record, own, [names[each["category_id"]] for each in own]))

    right = np.concatenate([each.scores[each.right] for each in compared])
    confident = round(max(min_score, float(np.percentile(right, 25)) if len(right) else 0), 2)
    suspects = [(each, *found) for each in compared for found in each.suspects(confident)]
    suspects.sort(key=lambda found: -found[1])
    classes = list(val.category_ids)
    data = {
        "classes": classes,
        "colours": ["#{:02x}{:02x}{:02x}".format(*colour(index)) for index in range(len(classes))],
        "images": [_entry(each, classes, shown) for each in _worst(compared, min_score)],
    }
    likeliest = [_suspect(*each) for each in suspects[:_SUSPECTS]]
    return Gallery(data, likeliest, len(suspects), confident)


def _worst(compared: list[_Compared], min_score: float) -> list[_Compared]:
    """Those with the most mistakes; then the worst for each class, so that the filter finds any."""
    ranked = [(each, each.mistakes(min_score)) for each in compared]
    ranked.sort(key=lambda pair: -pair[1].total())
    chosen = dict.fromkeys(each for each, _ in ranked[:_WORST])
    for name, _ in sum((mistakes for _, mistakes in ranked), Counter[str]()).most_common(200):
        if len(chosen) < _WITH_EACH_CLASS:
            chosen[max(ranked, key=lambda pair: pair[1][name])[0]] = None
    return list(chosen)


def _entry(image: _Compared, classes: list[str], shown: list[str]) -> dict[str, Any]:
    record, kinds = image.record, [fields.of(each) for each in shown]

    def shape(index: int, name: str, box: np.ndarray, values: Iterator[Any]) -> dict[str, Any]:
        pairs = zip(kinds, values, strict=True) if index < _MOST_OUTLINED else ()
        path = "".join(kind.svg_path(value) for kind, value in pairs if value is not None)
        corners = box.astype(float).round(1).tolist()
        return {"class": classes.index(name), "box": corners, "path": path}

    return {
        "name": record.path.name,
        "size": [record.width, record.height],
        "picture": _picture(record, _SIDE),
        "truth": [
            shape(i, each.name, image.true_boxes[i], (kind.label(each) for kind in kinds))
            | {"crowd": bool(each.crowd), "foundAt": image.found_at[i]}
            for i, each in enumerate(record.objects[:_MOST_SHAPES])
        ],
        "detections": [
            shape(i, image.names[i], image.boxes[i], (each.get(kind.coco_key) for kind in kinds))
            | {"score": each["score"], "wrong": bool(image.wrong[i])}
            for i, each in enumerate(image.results[:_MOST_SHAPES])
        ],
        "isCut": len(record.objects) > _MOST_SHAPES,
    }


def _suspect(image: _Compared, score: float, row: int, other: str | None) -> dict[str, Any]:
    box = image.boxes[row].astype(float)
    centre, side = (box[:2] + box[2:]) / 2, max(32, 1.8 * (box[2:] - box[:2]).max())
    window = np.concatenate([centre - side / 2, centre + side / 2]).round()
    return {
        "file": image.record.path.name,
        "name": image.names[row],
        "score": score,
        "other": other,
        "at": box.round().astype(int).tolist(),
        "box": ((box - np.tile(window[:2], 2)) / side * 100).round(1).tolist(),
        "picture": _picture(image.record, _CROP_SIDE, window),
    }


def _picture(record: Record, side: int, window: np.ndarray | None = None) -> str:
    """A data URL; an empty one where the image can no longer be read."""
    try:
        image = Image.fromarray(images.pixels_of(record))
    except InputError:
        return "data:,"
    image = image if window is None else image.crop(window.tolist())
    image.thumbnail((side, side))
    for quality in (75, 40, 15):
        image.save(content := io.BytesIO(), "JPEG", quality=quality)
        if content.tell() <= _JPEG_BYTES:
            break
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"

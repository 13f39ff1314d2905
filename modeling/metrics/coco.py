"""COCO's metrics for each field, computed by hotcoco."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import hotcoco
import numpy as np

from modeling import fields
from modeling.metrics.evaluator import Metrics

Coco = dict[str, Any]
_STANDARD_LIMITS = [1, 10, 100]


def score(truth: Coco, results: list[dict[str, Any]], scored: Sequence[str]) -> Metrics:
    """The twelve standard metrics and `per_class` for each scored field, after its prefix.

    Where an image has over 100 objects, AP and AR at a limit that fits stand beside them, named
    like `APmax300`. Ids may be anything; every result must name an image of the truth.
    """
    tables = Tables(truth, results, scored)
    names = {each["name"]: tables.categories[each["id"]] - 1 for each in truth["categories"]}
    metrics: Metrics = {}
    for field in map(fields.of, scored):
        found = _metrics(tables.evaluation(field.iou_type), names) if field.iou_type else {}
        found |= field.score(truth, results)
        metrics |= {field.metric_prefix + name: value for name, value in found.items()}
    return metrics


class Tables:
    """Truth and results as hotcoco takes them, with images and categories numbered from 1."""

    def __init__(self, truth: Coco, results: list[dict[str, Any]], scored: Sequence[str]) -> None:
        self.images, self.categories = _numbered(truth["images"]), _numbered(truth["categories"])
        self.category_order = [each["id"] for each in truth["categories"]]
        self._fields = [field for field in map(fields.of, scored) if field.iou_type]
        self._limits = _limits(truth)
        self._true = hotcoco.COCO({
            "images": [
                {"id": self.images[each["id"]]} | {k: each.get(k) or 1 for k in ("height", "width")}
                for each in truth["images"]
            ],
            "categories": [{"id": each, "name": str(each)} for each in self.categories.values()],
            "annotations": self._renumbered(truth["annotations"], "area", "iscrowd"),
        })  # fmt: skip
        if len(self._fields) > 1:
            self._found = self._true.load_res(self._renumbered(results, "score"))
        else:  # as one table, boxes load several times as fast
            images, categories = self.images, self.categories
            rows = [
                (images[e["image_id"]], *e["bbox"], e["score"], categories[e["category_id"]])
                for e in self._known(results)
            ]
            self._found = self._true.load_res(np.array(rows, float).reshape(-1, 7))

    def evaluation(self, kind: str) -> hotcoco.COCOeval:
        evaluation = hotcoco.COCOeval(self._true, self._found, kind)
        evaluation.params.max_dets = self._limits
        return evaluation

    def _known(self, entries: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        images, categories = self.images, self.categories
        return (e for e in entries if e["image_id"] in images and e["category_id"] in categories)

    def _renumbered(self, entries: list[dict[str, Any]], *keys: str) -> list[dict[str, Any]]:
        renamed = []
        for number, entry in enumerate(self._known(entries), start=1):
            new = {key: entry[key] for key in keys if key in entry}
            new["image_id"] = self.images[entry["image_id"]]
            new["category_id"] = self.categories[entry["category_id"]]
            for field in self._fields:
                new |= field.for_scoring(entry)
            renamed.append(new | {"id": number})
        return renamed


def _limits(truth: Coco) -> list[int]:
    busiest = max(Counter(each["image_id"] for each in truth["annotations"]).values(), default=0)
    return _STANDARD_LIMITS + ([fitting_limit(busiest)] if busiest > 100 else [])


def fitting_limit(objects: int) -> int:
    """A number of detections with room for that many objects and half as many mistakes."""
    return 100 if objects <= 66 else -(-objects * 3 // 200) * 100


def _numbered(entries: list[dict[str, Any]]) -> dict[int | str, int]:
    """Numbers the ids from 1. Tied scores go by this order, which for numbers is pycocotools's."""

    def naturally(id_: int | str) -> list[Any]:
        parts = re.split(r"(\d+)", str(id_))
        return [int(part) if index % 2 else part for index, part in enumerate(parts)]

    ids = sorted((entry["id"] for entry in entries), key=naturally)
    return {id_: number for number, id_ in enumerate(ids, start=1)}


def _metrics(evaluation: hotcoco.COCOeval, classes: dict[str, int]) -> Metrics:
    limits = evaluation.params.max_dets
    evaluation.evaluate()
    evaluation.accumulate()
    curves: Any = evaluation.eval
    precision = np.asarray(curves["precision"])  # [IoU threshold, recall, class, area, limit]
    recall = np.asarray(curves["recall"])  # [IoU threshold, class, area, limit]
    standard, areas = precision[..., 2], {"s": 1, "m": 2, "l": 3}
    metrics: Metrics = {
        "AP": _mean(standard[..., 0]),
        "AP50": _mean(standard[0, ..., 0]),
        "AP75": _mean(standard[5, ..., 0]),
        **{f"AP{name}": _mean(standard[..., area]) for name, area in areas.items()},
        **{f"ARmax{limit}": _mean(recall[..., 0, i]) for i, limit in enumerate(limits[:3])},
        **{f"AR{name}": _mean(recall[..., area, 2]) for name, area in areas.items()},
    }
    for limit in limits[3:]:
        metrics[f"APmax{limit}"] = _mean(precision[..., 0, 3])
        metrics[f"ARmax{limit}"] = _mean(recall[..., 0, 3])
    metrics["per_class"] = {name: _mean(standard[:, :, k, 0]) for name, k in classes.items()}
    return metrics


def _mean(values: np.ndarray) -> float | None:
    """COCO writes -1 where there is no ground truth."""
    defined = values[values > -1]
    return float(defined.mean()) if defined.size else None

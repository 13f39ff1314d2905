"""COCO's box and mask metrics, computed by hotcoco."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import hotcoco
import numpy as np

from modeling import detections
from modeling.metrics.evaluator import Arrays, Evaluator, Metrics

Coco = dict[str, Any]
_STANDARD_LIMITS = [1, 10, 100]


class CocoEvaluator(Evaluator):
    """Collects detections as COCO results, with their masks encoded, and scores them."""

    def __init__(self, with_masks: bool = False) -> None:
        self._with_masks = with_masks
        self.reset({"images": [], "categories": [], "annotations": []})

    def reset(self, truth: Coco) -> None:
        """The truth's images are in the order of the rows, and its categories in the model's."""
        self._truth = truth
        self._results: list[dict[str, Any]] = []

    def update(self, labels: Arrays, outputs: Arrays) -> None:
        categories = [(each["name"], each["id"]) for each in self._truth["categories"]]
        found = detections.unbatch(labels, outputs, categories)
        for row, image in zip(labels["row"], found, strict=True):
            image_id = self._truth["images"][row]["id"]
            self._results += [{"image_id": image_id} | entry for entry in image.to_coco()]

    def result(self) -> Metrics:
        has_masks = any("segmentation" in each for each in self._truth["annotations"])
        return score(self._truth, self._results, self._with_masks and has_masks)

    def metric_names(self) -> list[str]:
        return list(self.result())

    def predictions(self) -> list[dict[str, Any]]:
        return self._results


def score(truth: Coco, results: list[dict[str, Any]], with_masks: bool) -> Metrics:
    """The twelve standard metrics and `per_class`; with masks, the same again after `mask_`.

    Where an image has over 100 objects, AP and AR at a limit that fits stand beside them, named
    like `APmax300`. Ids may be anything; every result must name an image of the truth.
    """
    images, categories = _numbered(truth["images"]), _numbered(truth["categories"])
    sizes = {
        each["id"]: {side: each.get(side) or 1 for side in ("height", "width")}
        for each in truth["images"]
    }

    def known(entries: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        return (e for e in entries if e["image_id"] in images and e["category_id"] in categories)

    def renumbered(entries: list[dict[str, Any]], *keys: str) -> list[dict[str, Any]]:
        renamed = []
        for number, entry in enumerate(known(entries), start=1):
            new = {key: entry[key] for key in ("bbox", *keys) if key in entry}
            new["image_id"], new["category_id"] = (
                images[entry["image_id"]],
                categories[entry["category_id"]],
            )
            if with_masks and "segmentation" in entry:
                new["segmentation"] = entry["segmentation"]
            elif with_masks:  # an object that nobody outlined cannot be judged
                x, y, width, height = entry["bbox"]
                outline = [[x, y, x + width, y, x + width, y + height, x, y + height]]
                new |= {"segmentation": outline, "iscrowd": 1}
            renamed.append(new | {"id": number})
        return renamed

    true = hotcoco.COCO({
        "images": [{"id": number} | sizes[id_] for id_, number in images.items()],
        "categories": [{"id": number, "name": str(number)} for number in categories.values()],
        "annotations": renumbered(truth["annotations"], "area", "iscrowd"),
    })  # fmt: skip
    if with_masks:
        found = true.load_res(renumbered(results, "score"))
    else:  # as one table, boxes load several times as fast
        rows = [
            (images[e["image_id"]], *e["bbox"], e["score"], categories[e["category_id"]])
            for e in known(results)
        ]
        found = true.load_res(np.array(rows, float).reshape(-1, 7))

    busiest = max(Counter(each["image_id"] for each in truth["annotations"]).values(), default=0)
    limits = _STANDARD_LIMITS + ([fitting_limit(busiest)] if busiest > 100 else [])
    names = {each["name"]: categories[each["id"]] - 1 for each in truth["categories"]}
    metrics = _metrics(true, found, "bbox", limits, names)
    if with_masks:
        metrics |= {f"mask_{k}": v for k, v in _metrics(true, found, "segm", limits, names).items()}
    return metrics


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


def _metrics(
    true: hotcoco.COCO, found: hotcoco.COCO, kind: str, limits: list[int], classes: dict[str, int]
) -> Metrics:
    evaluation = hotcoco.COCOeval(true, found, kind)
    evaluation.params.max_dets = limits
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
    return metrics | {
        "per_class": {name: _mean(standard[:, :, k, 0]) for name, k in classes.items()}
    }


def _mean(values: np.ndarray) -> float | None:
    """COCO writes -1 where there is no ground truth."""
    defined = values[values > -1]
    return float(defined.mean()) if defined.size else None

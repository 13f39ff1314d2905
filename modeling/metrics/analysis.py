"""Looks behind a detector's AP: how sure the figure is, which threshold to use, what goes wrong."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from modeling import fields
from modeling.metrics.coco import Coco, Tables

_RESAMPLINGS, _AT_ONCE = 200, 25
_TIDE = {"Cls": "wrong class", "Loc": "poor box", "Both": "wrong class and poor box"}
_TIDE |= {"Dupe": "duplicate", "Bkg": "background", "Miss": "missed"}


class Curves(NamedTuple):
    """Over all classes at IoU 0.5, with the detections from each score up."""

    score: np.ndarray
    precision: np.ndarray
    recall: np.ndarray
    f1: np.ndarray


@dataclass(frozen=True)
class _Judged:
    """One class's detections by falling score, as COCO's matching has judged them."""

    images: np.ndarray  # [n], from 0
    scores: np.ndarray  # [n]
    right: np.ndarray  # bool [IoU thresholds, n]
    ignored: np.ndarray  # bool [IoU thresholds, n], on a crowd
    objects: np.ndarray  # [images], how many there are to find


class Analysis:
    """Of COCO results against their truth; `field` is one that has an `iou_type`.

    All but `ap` and `intervals` goes by an IoU of 0.5, and is much quicker `at_half_only`.
    """

    def __init__(
        self, truth: Coco, results: list[Any], field: str = "boxes", at_half_only: bool = False
    ) -> None:
        self._tables = Tables(truth, results, list(dict.fromkeys(["boxes", field])))
        self._evaluation = self._tables.evaluation(str(fields.of(field).iou_type))
        self._evaluation.params.area_rng = [[0, 1e10]]
        self._evaluation.params.area_rng_lbl = ["all"]
        if at_half_only:
            self._evaluation.params.iou_thrs = [0.5]
        self._evaluation.evaluate()

    def curves(self) -> Curves:
        """At every hundredth, so that the best threshold is a number that a person would type."""
        thresholds = np.arange(1, 100) / 100
        right, found, objects = np.zeros(99), np.zeros(99), 0
        for each in self._classes:
            reach = np.searchsorted(-each.scores, -thresholds, side="right")
            right += np.append(0, np.cumsum(each.right[0]))[reach]
            found += np.append(0, np.cumsum(~each.ignored[0]))[reach]
            objects += each.objects.sum()
        precision = np.divide(right, found, out=np.full(99, np.nan), where=found > 0)
        f1 = 2 * right / np.maximum(found + objects, 1)
        return Curves(thresholds, precision, right / max(objects, 1), f1)

    def best_threshold(self) -> float | None:
        """The one of the best F1; of several, the middle one. None if no detection is right."""
        curves = self.curves()
        best = curves.score[curves.f1 == curves.f1.max()]
        return float(best[len(best) // 2]) if curves.f1.any() else None

    def intervals(self) -> dict[str, tuple[float, float]]:
        """Where AP, AP50 and AP75 lie in 95% of resamplings of the images."""
        count, rng = len(self._tables.images), np.random.default_rng(0)
        draws = rng.multinomial(count, np.full(count, 1 / count), _RESAMPLINGS)
        ap = np.vstack([self.ap(each) for each in np.split(draws, _RESAMPLINGS // _AT_ONCE)])
        if not len(ap := ap[~np.isnan(ap[:, 0])]):
            return {}
        named = {"AP": ap.mean(axis=1), "AP50": ap[:, 0], "AP75": ap[:, 5]}
        return {name: tuple(np.percentile(each, [2.5, 97.5])) for name, each in named.items()}

    def ap(self, copies: np.ndarray) -> np.ndarray:
        """[samples, IoU thresholds] of AP, had each image come `copies` [samples, images] times."""
        total, classes = np.zeros((len(copies), 10)), np.zeros((len(copies), 1))
        weights = copies.astype(np.float32)
        for each in self._classes:
            objects = (copies @ each.objects)[:, None]
            total += _average_precision(each, weights, np.maximum(objects, 1))
            classes += objects > 0
        return np.divide(total, classes, out=np.full_like(total, np.nan), where=classes > 0)

    def errors(self) -> dict[str, tuple[float, int]]:
        """By kind: the AP50 that mending it would gain, and how many (Bolya et al., 2020)."""
        tide = self._evaluation.tide_errors()
        return {name: (tide["delta_ap"][key], tide["counts"][key]) for key, name in _TIDE.items()}

    def confusion(self, min_score: float) -> np.ndarray:
        """Counts by true and by detected class, in the truth's order, with the background last."""
        found = self._evaluation.confusion_matrix(min_score=min_score)
        numbers = list(found["cat_ids"])
        categories = self._tables.categories
        order = [numbers.index(categories[id_]) for id_ in self._tables.category_order]
        return np.asarray(found["matrix"], int)[np.ix_([*order, -1], [*order, -1])]

    @cached_property
    def _classes(self) -> list[_Judged]:
        by_class: dict[int, list[Any]] = {}
        for entry in filter(None, self._evaluation.eval_imgs):
            by_class.setdefault(entry["category_id"], []).append(entry)
        return [_judged(entries, len(self._tables.images)) for entries in by_class.values()]


def _judged(entries: list[Any], image_count: int) -> _Judged:
    """entries: hotcoco's matches of one class, image by image."""

    def table(key: str) -> np.ndarray:
        rows = zip(*(each[key] for each in entries), strict=True)
        return np.array([list(itertools.chain(*row)) for row in rows], bool)[:, order]

    images = [each["image_id"] - 1 for each in entries]
    scores = np.array([score for each in entries for score in each["dtScores"]])
    order = np.argsort(-scores, kind="stable")
    objects = np.zeros(image_count, int)
    objects[images] = [each["gtIgnore"].count(False) for each in entries]
    of_detections = np.repeat(images, [len(each["dtScores"]) for each in entries])[order]
    ignored = table("dtIgnore")
    return _Judged(of_detections, scores[order], table("dtMatched") & ~ignored, ignored, objects)


def _average_precision(judged: _Judged, copies: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """COCO's mean of the precision at 101 recalls. Only the right detections can set it."""
    weights = copies[:, judged.images]
    all_so_far = np.cumsum(weights, axis=1)
    result = np.zeros((len(copies), 10))
    for index, (right, ignored) in enumerate(zip(judged.right, judged.ignored, strict=True)):
        if not len(hits := np.flatnonzero(right)):
            continue
        hits_so_far = np.cumsum(weights[:, hits], axis=1)
        ignored_so_far = np.cumsum(np.pad(weights[:, ignored], [(0, 0), (1, 0)]), axis=1)
        counted = all_so_far[:, hits] - ignored_so_far[:, np.cumsum(ignored)[hits]]
        precision = hits_so_far / np.maximum(counted, 1)
        best_from_here = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
        recalls_reached = np.searchsorted(np.linspace(0, 1, 101), hits_so_far / objects, "right")
        newly_reached = np.diff(recalls_reached, axis=1, prepend=0)
        result[:, index] = (best_from_here * newly_reached).sum(axis=1) / 101
    return result

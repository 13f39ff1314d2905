"""What the report says of a detector's mistakes on the validation data."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from configs import user_code
from configs.task import Task, built_in_fields
from dataloader.formats import coco
from dataloader.records import Split
from detection import fields
from detection.reporting import charts
from detection.reporting.gallery import Gallery, pick
from modeling.detections import DEFAULT_MIN_SCORE
from modeling.metrics.analysis import Analysis
from modeling.weights.model_folder import Manifest

_MOST_IN_MATRIX = 30  # classes
_FEW = 10  # objects of a class
_REMEDIES = {
    "wrong class": "See which classes are confused below. Label more of them, or merge them.",
    "poor box": "Raise input.output_size or train longer, and see that the labels fit tightly.",
    "wrong class and poor box": "Train longer, on more images.",
    "duplicate": "Lower postprocess.nms_iou_threshold, or train longer.",
    "background": "Look at the likely labelling mistakes below; then add images with no objects.",
    "missed": "Label more images, and raise input.output_size if the missed objects are small.",
}


@dataclass(frozen=True)
class Study:
    images: int
    objects: int
    intervals: dict[str, tuple[float, float]]
    min_score: float
    at_min_score: dict[str, float]  # precision, recall and F1
    curves: charts.Chart | None
    classes: list[dict[str, Any]]
    few: list[str]  # classes with too few objects to judge
    errors: list[dict[str, Any]]  # the costliest first
    confusion: dict[str, Any]
    gallery: Gallery


def study(
    val: Split, results: list[dict[str, Any]], metrics: dict[str, Any], manifest: Manifest
) -> Study:
    # A report runs no code of a user's that has not run already.
    declared = [each for each in (manifest.task or Task()).fields if not user_code.would_run(each)]
    kinds = {key: fields.of(key) for key in (*built_in_fields(fields.__name__), *declared)}
    shown = [key for key, kind in kinds.items() if any(kind.coco_key in e for e in results[:1])]
    prefixes = {key: kind.metric_prefix for key, kind in kinds.items() if kind.iou_type}
    prefixes = {key: prefix for key, prefix in prefixes.items() if f"{prefix}AP" in metrics}
    truth, min_score = coco.to_coco(val, list(prefixes)), manifest.min_score or DEFAULT_MIN_SCORE
    analyses = {prefix: Analysis(truth, results, key) for key, prefix in prefixes.items()}
    intervals = {p + k: v for p, each in analyses.items() for k, v in each.intervals().items()}
    analysis = analyses[""]  # of the boxes
    curves = analysis.curves()
    lines = {"precision": curves.precision, "recall": curves.recall, "F1": curves.f1}
    nearest = np.abs(curves.score - min_score).argmin()
    counts = Counter(o.name for record in val.records for o in record.objects if not o.crowd)
    by_kind = sorted(analysis.errors().items(), key=lambda item: -item[1][0])
    plotted = {name: (curves.score, line) for name, line in lines.items()}
    return Study(
        images=len(val.records),
        objects=counts.total(),
        intervals=intervals,
        min_score=min_score,
        at_min_score={name: float(np.nan_to_num(line[nearest])) for name, line in lines.items()},
        curves=charts.chart("Against the threshold", "lowest score kept", plotted, min_score),
        classes=[
            {"name": name, "objects": counts[name]}
            | {"AP": {prefix: metrics[f"{prefix}per_class"].get(name) for prefix in analyses}}
            for name in sorted(val.category_ids, key=lambda name: -counts[name])
        ],
        few=[name for name in val.category_ids if 0 < counts[name] < _FEW],
        errors=[
            {"name": name, "gain": max(0, gain), "count": count, "remedy": _REMEDIES[name]}
            for name, (gain, count) in by_kind
        ],
        confusion=_confusion(analysis.confusion(min_score), list(val.category_ids)),
        gallery=pick(val, results, min_score, shown),
    )


def _confusion(matrix: np.ndarray, names: list[str]) -> dict[str, Any]:
    """Of many classes, those with the most mistakes."""
    involved = (matrix.sum(axis=0) + matrix.sum(axis=1))[:-1]
    mistakes = involved - 2 * matrix.diagonal()[:-1]
    present = sorted(np.flatnonzero(involved).tolist(), key=lambda index: -mistakes[index])
    kept = [*sorted(present[:_MOST_IN_MATRIX]), -1]
    shares = matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1)
    return {
        "names": [names[index] for index in kept[:-1]],
        "counts": matrix[np.ix_(kept, kept)].tolist(),
        "shares": shares[np.ix_(kept, kept)].round(2).tolist(),
        "left_out": len(present[_MOST_IN_MATRIX:]),
    }

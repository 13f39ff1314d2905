"""The report's analysis of a detector's errors on the validation data."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from configs import user_code
from configs.task import Task
from dataloader.formats import coco
from detection.reporting import gallery, pages
from detection.reporting.validation import Validation
from detection_fields import fields
from detection_fields.detections import DEFAULT_MIN_SCORE
from modeling.metrics.analysis import Analysis, ErrorKind
from modeling.metrics.coco import score
from modeling.weights.model_folder import Manifest

_MAX_IN_MATRIX = 30  # classes
_SAME_AP = 1e-5
_DESCRIPTIONS = {
    ErrorKind.LOOSE: ("{} tightness", "right at an {similarity} of 0.5, but not up to 0.95"),
    ErrorKind.WRONG_CLASS: (
        "wrong class",
        "on an object of another class, if only as a second guess",
    ),
    ErrorKind.POOR_FIT: ("poor {}", "near an object of its class, at an {similarity} under 0.5"),
    ErrorKind.WRONG_CLASS_AND_POOR_FIT: (
        "wrong class and poor {}",
        "near an object of another class",
    ),
    ErrorKind.DUPLICATE: ("duplicate", "on an object that was found already"),
    ErrorKind.BACKGROUND: ("background", "near no labelled object"),
    ErrorKind.MISSED: ("no detection", "an object with nothing detected near it"),
    ErrorKind.PAST_LIMIT: (
        "detection limit",
        "found, but past the {limit} detections that AP counts",
    ),
}


class ErrorCost(NamedTuple):
    kind: ErrorKind
    name: str
    meaning: str
    cost: float  # in whole thousandths of AP
    cases: int  # at any score, as AP counts them
    kept_cases: int  # from the threshold of `predict`


@dataclass(frozen=True)
class Breakdown:
    """One field's 1 - AP, split by the kind of error."""

    prefix: str  # of the field's metrics
    metric: str  # `AP` or `mask AP`
    total: float  # 1 - AP
    parts: list[ErrorCost]  # the costliest first
    costliest: list[str | None]  # each class's costliest error, if it has one


class ClassRow(NamedTuple):
    name: str
    colour: str
    objects: int
    trained_on: int  # objects
    ap: dict[str, float | None]  # by each field's prefix
    costliest: str | None  # the name of its costliest error, by boxes


class Confusion(NamedTuple):
    names: list[str]  # of many classes, those with the most mistakes
    counts: list[list[int]]  # by true and by detected class, with the background last
    shares: list[list[float]]  # of each row
    left_out: int  # classes
    commonest: tuple[str, str, int] | None  # a true class, what it is taken for, and how often


@dataclass(frozen=True)
class ErrorAnalysis:
    validation: Validation
    metrics: dict[str, Any]  # the run's own, unless they no longer hold
    is_rescored: bool
    objects: int
    intervals: dict[str, tuple[float, float]]
    min_score: float
    precision: float | None  # from `min_score`; None if no detection counts
    recall: float
    missed: int  # the objects that are not found from `min_score`
    faulty_images: int  # those with a mistake from `min_score`
    curves: pages.Chart | None
    classes: list[ClassRow]
    breakdowns: list[Breakdown]  # the boxes first
    tables: list[fields.Table]
    confusion: Confusion
    suspects: gallery.Suspects
    data: dict[str, Any]  # for the page's scripts


def analyse(
    validation: Validation, metrics: dict[str, Any], manifest: Manifest, trained_on: Counter[str]
) -> ErrorAnalysis:
    val, results = validation.split, validation.results
    # A report runs no code of a user's that has not run already.
    task = fields.with_masks(manifest.task or Task())
    kinds = {key: fields.find(key, task) for key in task.fields if not user_code.would_run(key)}
    shown = [kind for kind in kinds.values() if results and kind.coco_key in results[0]]
    prefixes = {key: kind.metric_prefix for key, kind in kinds.items() if kind.iou_type}
    prefixes = {key: prefix for key, prefix in prefixes.items() if f"{prefix}AP" in metrics}
    scored = task.keeping(prefixes)
    truth, min_score = coco.to_coco(val, scored), manifest.min_score or DEFAULT_MIN_SCORE
    analyses = {prefix: Analysis(truth, results, kinds[key]) for key, prefix in prefixes.items()}
    names = list(val.category_ids)
    is_rescored = bool(validation.changes) or not _metrics_are_current(metrics, analyses, names)
    metrics = score(truth, results, scored) if is_rescored else metrics

    breakdowns = [
        _breakdown(analysis, prefix, ap, min_score)
        for prefix, analysis in analyses.items()
        if (ap := metrics[f"{prefix}AP"]) is not None
    ]
    tally, matrix = analyses[""].tally(), analyses[""].confusion(min_score)  # of the boxes
    right, detections = matrix.diagonal()[:-1].sum(), matrix[:, :-1].sum()
    colours = gallery.colours(names)
    classes = [
        ClassRow(
            name=name,
            colour=colours[index],
            objects=int(tally.objects[index]),
            trained_on=trained_on[name],
            ap={prefix: metrics[f"{prefix}per_class"].get(name) for prefix in analyses},
            costliest=breakdowns[0].costliest[index] if breakdowns else None,
        )
        for index, name in enumerate(names)
    ]
    intervals = {
        prefix + name: interval
        for prefix, analysis in analyses.items()
        for name, interval in analysis.intervals().items()
    }
    matched = gallery.match_images(val, results)
    suspects = gallery.find_suspects(matched, min_score, validation.paths)
    return ErrorAnalysis(
        validation=validation,
        metrics=metrics,
        is_rescored=is_rescored,
        objects=int(tally.objects.sum()),
        intervals=intervals,
        min_score=min_score,
        precision=right / detections if detections else None,
        recall=right / max(tally.objects.sum(), 1),
        missed=int(tally.objects.sum() - right),
        faulty_images=sum(bool(image.mistakes(min_score)) for image in matched),
        curves=pages.threshold_chart(analyses[""].curves(), min_score),
        classes=classes,
        breakdowns=breakdowns,
        tables=[table for kind in shown for table in kind.tables(metrics)],
        confusion=_confusion(matrix, names),
        suspects=suspects,
        data={
            "classes": names,
            "colours": colours,
            "tally": {key: counts.tolist() for key, counts in tally._asdict().items()},
            "images": gallery.worst_images(matched, min_score, names, shown, validation.paths),
            "suspects": gallery.suspects_csv(suspects.listed),
            **gallery.suspect_pictures(suspects.listed, names),
        },
    )


def _breakdown(analysis: Analysis, prefix: str, ap: float, min_score: float) -> Breakdown:
    """For a field that has objects to find."""
    costs, counts, kept = analysis.costs, analysis.counts(0), analysis.counts(min_score)
    total = 1 - round(ap, 3)
    shown = _in_thousandths(np.nanmean(costs, axis=0), total)
    names = {
        kind: name.format(prefix.rstrip("_") or "box") for kind, (name, _) in _DESCRIPTIONS.items()
    }
    words = {
        "similarity": "OKS" if analysis.field.iou_type == "keypoints" else "IoU",
        "limit": analysis.limit,
    }
    meanings = {kind: meaning.format(**words) for kind, (_, meaning) in _DESCRIPTIONS.items()}
    parts = [
        ErrorCost(
            kind, names[kind], meaning, float(shown[kind]), int(counts[kind]), int(kept[kind])
        )
        for kind, meaning in meanings.items()
        if kind != ErrorKind.PAST_LIMIT or shown[kind] or counts[kind]
    ]
    costliest = [names[ErrorKind(row.argmax())] if row.max() > 1e-6 else None for row in costs]
    parts.sort(key=lambda part: -part.cost)
    return Breakdown(prefix, f"{prefix.replace('_', ' ')}AP", total, parts, costliest)


def _in_thousandths(costs: np.ndarray, total: float) -> np.ndarray:
    """Rounds by the largest remainders, so that the printed parts add up to the printed whole."""
    whole, remainders = np.divmod(1000 * costs.round(9), 1)
    whole[np.argsort(-remainders)[: max(0, round(1000 * total - whole.sum()))]] += 1
    return np.asarray(whole.astype(int) / 1000)  # an integer has no negative zero


def _metrics_are_current(
    metrics: dict[str, Any], analyses: dict[str, Analysis], names: list[str]
) -> bool:
    """Whether today's labels and the stored detections give each class the AP that is stored."""
    for prefix, analysis in analyses.items():
        stored = np.array([metrics[f"{prefix}per_class"].get(name) for name in names], float)
        if not np.allclose(1 - analysis.costs.sum(axis=1), stored, 0, _SAME_AP, equal_nan=True):
            return False
    return True


def _confusion(matrix: np.ndarray, names: list[str]) -> Confusion:
    involved = (matrix.sum(axis=0) + matrix.sum(axis=1))[:-1]
    mistakes = involved - 2 * matrix.diagonal()[:-1]
    confused = matrix[:-1, :-1] - np.diag(matrix.diagonal()[:-1])
    pair = divmod(int(confused.argmax()), len(names)) if confused.any() else ()
    present = np.flatnonzero(involved).tolist()
    present.sort(key=lambda index: (index not in pair, -mistakes[index]))  # the advice names these
    kept = [*sorted(present[:_MAX_IN_MATRIX]), -1]
    shares = matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1)
    return Confusion(
        names=[names[index] for index in kept[:-1]],
        counts=matrix[np.ix_(kept, kept)].tolist(),
        shares=shares[np.ix_(kept, kept)].round(2).tolist(),
        left_out=len(present[_MAX_IN_MATRIX:]),
        commonest=(names[pair[0]], names[pair[1]], int(confused[pair])) if pair else None,
    )

"""`detection.compare`: models and exports on the same images, each compared with the others.

Both are scored on the same resamplings of the images (a paired bootstrap). What makes an image
hard for both then cancels, so the interval is far narrower than either model's own.
"""

import itertools
import os
import time
from collections.abc import Sequence
from pathlib import Path
from string import ascii_uppercase
from typing import Any, NamedTuple

import numpy as np

from configs.data import Place, Places, listed
from configs.errors import InputError, log, some_of
from dataloader.formats import coco
from dataloader.images import pixels_of
from detection import terminal
from detection.data import splits
from detection.inference import loading
from detection.inference.detector import Detector
from detection.inference.labeller import pictures_of, words_for
from detection.reporting import gallery, pages
from detection.reporting.gallery import MatchedImage
from detection.storage import files
from detection.storage.writer import Writer, local_path
from detection_fields import fields, matching
from detection_fields.boxes import iou
from detection_fields.records import Split
from modeling.metrics.analysis import Analysis, mean_of_known
from modeling.weights import published

_RESAMPLINGS, _AT_ONCE = 500, 25
_MIN_IMAGES = 5  # that hold an object; resampling fewer gives an interval that is too narrow
_SAME_WITHIN = 5e-4  # which the printed figures round to nothing
_TIMED_IMAGES = 10
_SHOWN = 12  # images on the page

Pair = tuple[int, int]  # the places of an earlier and a later model

Table = list[list[str]]  # the first row has the headings


class _Evaluated(NamedTuple):
    detector: Detector
    metrics: dict[str, Any]
    truth: Split  # in the detector's classes
    results: list[dict[str, Any]]


def compare(
    models: Sequence[loading.AnyModel],
    data: Places,
    *,
    split: str | None = None,
    out: Place | None = None,
    images: Place | None = None,
    format: str | None = None,
    trust: bool = False,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Returns what `detection compare --json` prints, and takes that command's flags."""
    terminal.show_messages()
    models = models if isinstance(models, list | tuple) else [models]  # type: ignore[list-item]
    names, page = [*map(loading.name_of, models)], local_path(out, "--out") if out else None
    if len(names) < 2:
        raise InputError("Give two models or more. `detection eval` scores one alone.")
    trainings = [loading.training_of(model) for model in models]
    flags = {"images": images and os.fspath(images), "format": format}
    opened = splits.open_data(data, trainings[0].conventions.replace(flags))
    inputs = itertools.chain[Place](names, listed(data), splits.files_of(opened))
    writer = Writer("compare", overwrite, inputs)
    if page:
        writer.claim(page, "--out")

    words = words_for(name for part in opened.splits.values() for name in part.category_ids)
    detectors = [loading.load_for(model, words, trust) for model in models]
    if len({detector.crowds_as_objects for detector in detectors}) > 1:
        log.warning("The models differ in input.crowds_as_objects. All follow the first's.")
    for detector in detectors:
        detector.crowds_as_objects = detectors[0].crowds_as_objects
    classes = _shared_classes(names, detectors)
    provenances = [training.provenance for training in trainings]
    scored = splits.to_score(opened, splits.named(data), split, provenances)

    for detector in detectors:
        detector.calibrate(pictures_of(scored))
    evaluated, entries = [], []
    for name, detector, seconds in zip(
        names, detectors, _latencies(detectors, scored), strict=True
    ):
        evaluation = detector.evaluate_split(scored)
        if evaluation.predictions is None or "per_class" not in evaluation.metrics:
            raise InputError(f"{name} has no CocoEvaluator, so its AP cannot be compared.")
        truth = detector.in_our_classes(scored, quietly=True)
        evaluated.append(_Evaluated(detector, evaluation.metrics, truth, evaluation.predictions))
        costs = {"seconds_per_image": seconds, "bytes": _size(name)}
        entries.append({"model": name} | evaluation.metrics | costs)
    pairs = [
        {"model": names[later], "against": names[first]} | difference
        for (first, later), difference in _differences(evaluated, classes).items()
    ]
    compared = {
        "images": len(scored.records),
        "models": entries,
        "differences": pairs[: len(names) - 1],
        "other_differences": pairs[len(names) - 1 :],
        "settings": _differing_settings([loading.settings_of(model, trust) for model in models]),
    }
    if page:
        html = pages.render(
            "compared.html",
            pictures=_greatest_disagreements(evaluated, classes, _letters(compared)),
            data=splits.named(data),
            verdict=_verdict(compared),
            tables=_tables(compared),
        )
        with writer.writing(page) as partial:
            partial.write_text(html, "utf-8", errors="replace")
        log.info("Wrote %s.", page)
    return compared


def _shared_classes(names: list[str], detectors: list[Detector]) -> list[str]:
    known = dict.fromkeys(name for detector in detectors for name in detector.class_names)
    shared = [name for name in known if all(name in detector.class_names for detector in detectors)]
    if not shared:
        raise InputError(f"{some_of(names)} have no class in common. Classes are matched by name.")
    if others := [name for name in known if name not in shared]:
        log.warning("The differences leave out what not all models know: %s.", some_of(others, 10))
    return shared


def _latencies(detectors: list[Detector], split: Split) -> list[float]:
    """Each model's median seconds from an image's pixels to its detections.

    They take turns, so that a machine that is busy for a while slows them alike.
    """
    records, seconds = split.sample(_TIMED_IMAGES).records, []
    for record in (records[0], *records):  # the first call builds the graph
        pixels = pixels_of(record)
        for detector in detectors:
            decoded = [(detector.intake(pixels, record.path), None)]
            thresholds = detector.thresholds()
            started = time.perf_counter()
            next(detector.run(decoded, thresholds))
            seconds.append(time.perf_counter() - started)
    return list(np.median(np.reshape(seconds, (-1, len(detectors)))[1:], axis=0).tolist())


def _size(model: str) -> int:
    """The bytes of its files. For a user's detector, which names no files, it is 0."""
    place = stored.path if (stored := published.find(model)) else Path(model).expanduser()
    return sum(file.stat().st_size for file in (place, *place.rglob("*")) if file.is_file())


def _differing_settings(models: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """Each model's value, where two of them differ. One that lacks the setting has None."""
    differing = {}
    for key in dict.fromkeys(itertools.chain(*models)):
        first, *others = (settings[key] for settings in models if key in settings)
        if any(value != first for value in others):
            differing[key] = [settings.get(key) for settings in models]
    return differing


def _differences(models: list[_Evaluated], classes: list[str]) -> dict[Pair, dict[str, Any]]:
    """Those of the boxes, and under names like `mask_AP` those of the fields that all predict."""
    differences: dict[Pair, dict[str, Any]] = {pair: {} for pair in _pairs(models)}
    task = models[0].detector.task
    for key in task.fields:
        metric = f"{fields.find(key, task).metric_prefix}AP"
        if not all(
            metric in model.metrics and key in model.detector.task.fields for model in models
        ):
            continue
        bootstraps = [_Bootstrap(model, key) for model in models]
        for pair, difference in differences.items():
            first, later = (bootstraps[place] for place in pair)
            per_class = {name: _ap_difference(first, later, [name]) for name in classes}
            overall = _ap_difference(first, later, classes) | {"per_class": per_class}
            difference |= overall if key == "boxes" else {metric: overall}
    return differences


def _pairs(models: Sequence[object]) -> list[Pair]:
    return list(itertools.combinations(range(len(models)), 2))


class _Bootstrap:
    """A model's AP of one field by class, on all the images and on each resampling of them."""

    def __init__(self, model: _Evaluated, field: str) -> None:
        task = model.detector.task
        truth = coco.to_coco(model.truth, task)
        analysis = Analysis(truth, model.results, fields.find(field, task))
        count = len(truth["images"])
        draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _RESAMPLINGS)
        parts = [np.ones((1, count), int), *np.split(draws, _RESAMPLINGS // _AT_ONCE)]
        table = np.vstack([analysis.class_ap(part).mean(axis=2) for part in parts])
        self.ap = dict(zip(model.truth.category_ids, table.T, strict=True))
        self.images: dict[str, set[Any]] = {name: set() for name in self.ap}  # that hold the class
        for record in model.truth.records:
            for instance in record.objects:
                if not instance.crowd:
                    self.images[instance.name].add(record.id)


def _ap_difference(first: _Bootstrap, later: _Bootstrap, classes: Sequence[str]) -> dict[str, Any]:
    """The later model's AP on those classes less the first's, its 95% interval and a verdict."""
    by_class = np.array([later.ap[name] - first.ap[name] for name in classes])
    whole, *drawn = mean_of_known(by_class, axis=0).tolist()
    if np.isnan(whole):
        return {"AP": None, "low": None, "high": None, "verdict": "no objects to tell by"}
    low, high = np.nanpercentile(drawn, [2.5, 97.5]).tolist()
    if len(set().union(*(first.images[name] for name in classes))) < _MIN_IMAGES:
        verdict = "too few images to tell"
    elif max(abs(low), abs(high)) < _SAME_WITHIN:
        verdict = "the same"
    else:
        verdict = "better" if low > 0 else "worse" if high < 0 else "no clear difference"
    return {"AP": whole, "low": low, "high": high, "verdict": verdict}


def _greatest_disagreements(
    models: list[_Evaluated], classes: list[str], letters: list[str]
) -> dict[str, Any]:
    """For the page's script: each model's view of the images with the most disputed objects."""
    by_image = list(zip(*(_match_confident(model, classes) for model in models), strict=True))
    disputes = [_count_disputed(views) for views in by_image]
    all_classes = itertools.chain(classes, *(model.detector.class_names for model in models))
    names, rows = list(dict.fromkeys(all_classes)), []
    for index in sorted(np.flatnonzero(disputes), key=lambda row: -disputes[row])[:_SHOWN]:
        views = [
            gallery.image_entry(view, names, fields.for_task(model.detector.task))
            | {"name": f"{letter}, from a score of {model.detector.min_score:g}"}
            for letter, model, view in zip(letters, models, by_image[index], strict=True)
        ]
        name = by_image[index][0].record.path.name
        rows.append({"name": name, "disputed": disputes[index], "views": views})
    return {"classes": names, "colours": gallery.colours(names), "rows": rows}


def _match_confident(model: _Evaluated, classes: list[str]) -> list[MatchedImage]:
    """Each model is taken at its own threshold, as `predict` would use it."""
    ids = {id_ for name, id_ in model.truth.category_ids.items() if name in classes}
    confident = [
        result
        for result in model.results
        if result["score"] >= model.detector.min_score and result["category_id"] in ids
    ]
    return gallery.match_images(model.truth, confident)


def _count_disputed(views: Sequence[MatchedImage]) -> int:
    """The number of objects that not all the models detect. Each counts once, whoever has it."""
    boxes, names, votes = np.zeros((0, 4)), list[str](), np.zeros(0, int)
    for view in views:
        matches = matching.match(iou(view.boxes, boxes) * matching.same_class(view.names, names))
        votes[matches[matches != matching.UNMATCHED]] += 1
        new = np.flatnonzero(matches == matching.UNMATCHED)
        boxes = np.vstack([boxes, view.boxes[new]])
        names += [view.names[row] for row in new]
        votes = np.append(votes, np.ones(len(new), int))
    return int((votes < len(views)).sum())


def text(compared: dict[str, Any]) -> str:
    lines = [_verdict(compared)]
    for title, rows in _tables(compared).items():
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines += ["", title, *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)]
    return "\n".join(lines)


def _by_pair(compared: dict[str, Any]) -> dict[Pair, dict[str, Any]]:
    differences = compared["differences"] + compared["other_differences"]
    return dict(zip(_pairs(compared["models"]), differences, strict=True))


def _verdict(compared: dict[str, Any]) -> str:
    """Which model leads by box AP, and which others it is clearly better than."""
    letters, by_pair = _letters(compared), _by_pair(compared)
    gains = [0, *(difference["AP"] or 0 for difference in compared["differences"])]
    best, beaten, close = int(np.argmax(gains)), list[str](), list[str]()
    for (first, later), difference in by_pair.items():
        if best in (first, later):
            is_clear = difference["verdict"] in ("better", "worse")
            (beaten if is_clear else close).append(letters[first + later - best])
    if all(difference["verdict"] == "the same" for difference in by_pair.values()):
        return "The models have the same AP."
    sentences = [f"{letters[best]} ({compared['models'][best]['model']}) has the highest AP."]
    sentences += [f"It is better than {' and '.join(beaten)}."] * bool(beaten)
    sentences += [f"These images cannot tell it from {' or '.join(close)}."] * bool(close)
    return " ".join(sentences)


def _tables(compared: dict[str, Any]) -> dict[str, Table]:
    """By title. The models go by letters, since their paths are long."""
    models, letters = compared["models"], _letters(compared)
    prefixes = list(dict.fromkeys(itertools.chain(*map(terminal.ap_prefixes, models))))
    names = [prefix + name for prefix in prefixes for name in ("AP", "AP50")]
    tables = {"Models": [["", "model", *names, "ms an image", "MB"]]}
    for letter, model in zip(letters, models, strict=True):
        figures = [_figure(model.get(name)) for name in names]
        costs = f"{1000 * model['seconds_per_image']:.0f}", f"{model['bytes'] / 1e6:.1f}"
        tables["Models"].append([letter, model["model"], *figures, *costs])

    for pair, by_field in _by_pair(compared).items():
        first, later = (letters[place] for place in pair)
        rows = [["AP", f"{later} is", "difference", "95% interval", first, later]]
        for prefix in prefixes:
            if difference := by_field.get(f"{prefix}AP") if prefix else by_field:
                class_aps = [models[place][f"{prefix}per_class"] for place in pair]
                rows += _difference_rows(prefix, class_aps, difference)
        tables[f"{later} against {first}, on {compared['images']} images"] = rows

    if compared["settings"]:
        tables["Settings that differ"] = rows = [["", *letters]]
        for key, values in compared["settings"].items():
            rows.append(
                [key, *("-" if value is None else files.to_json(value) for value in values)]
            )
    return tables


def _difference_rows(
    prefix: str, class_aps: Sequence[dict[str, float]], difference: dict[str, Any]
) -> Table:
    """One field's rows: that of all classes, and then one for each."""
    per_class = difference["per_class"]
    scored = [name for name in per_class if per_class[name]["AP"] is not None]
    means = [
        sum(aps[name] for name in scored) / len(scored) if scored else None for aps in class_aps
    ]
    rows = [_row(f"{prefix.replace('_', 's: ')}all classes", means, difference)]
    for name in scored:
        rows.append(_row(f"  {name}", [aps[name] for aps in class_aps], per_class[name]))
    return rows


def _row(name: str, figures: list[float | None], found: dict[str, Any]) -> list[str]:
    gap, low, high = (_figure(found[key], "+") for key in ("AP", "low", "high"))
    return [name, found["verdict"], gap, f"{low} to {high}", *map(_figure, figures)]


def _figure(value: float | None, sign: str = "") -> str:
    return "-" if value is None else f"{value:{sign}.3f}"


def _letters(compared: dict[str, Any]) -> list[str]:
    return [ascii_uppercase[k % 26] * (1 + k // 26) for k in range(len(compared["models"]))]

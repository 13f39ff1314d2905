"""What to do next. Each piece of advice states the figures on the page that it rests on."""

from collections import Counter
from collections.abc import Iterator
from statistics import median
from typing import Any, NamedTuple

from configs.errors import some_of
from detection.reporting.breakdown import Breakdown
from detection.reporting.errors import Study
from modeling.metrics.mistakes import Kind

_FEW = 10  # validation objects of a class
_WORTH_MENDING = 0.005  # of AP
_ALSO_NAMED_FROM = 0.25  # an error's share of 1 - AP
_MERGE_FROM = 0.25  # the share of a class's objects that is taken for one other class
_UNTRAINED = 0.05  # AP50
_PEAKED_BY = 0.6  # the share of the run within which its best model came
_IF_UNTRAINED = (
    "If the loss below is still falling, train longer. If it is flat, look at the training labels "
    "with detection inspect, and then try another learning rate."
)


class Advice(NamedTuple):
    finding: str
    remedy: str = ""


class _Run(NamedTuple):
    limits: dict[str, Any]  # the settings of `postprocess`
    has_peaked: bool

    def advise(self, *actions: str) -> str:
        """As one sentence. Training longer comes first, unless the run has tried that."""
        *others, last = actions if self.has_peaked else ("train longer", *actions)
        sentence = ", ".join([*others, f"and {last}" if others else last])
        return f"{sentence[0].upper()}{sentence[1:]}."


def of(study: Study, settings: dict[str, Any], best_step: int, last_step: int) -> list[Advice]:
    """last_step: 0 for a run that has not finished."""
    limits = settings["postprocess"]
    if not study.objects:
        remedy = "Label some, or give other validation data with --val_data."
        return [Advice("The validation images have no objects to find.", remedy)]
    if not study.validation.results:
        cause = f"No score reaches postprocess.score_threshold, {limits['score_threshold']}."
        finding = "The model detects nothing, so every object is missed."
        return [Advice(finding, f"{cause} {_IF_UNTRAINED}")]
    run = _Run(limits, has_peaked=0 < best_step <= _PEAKED_BY * last_step)
    errors = [each for field in study.breakdowns for each in _on_errors(field, study, run)]
    is_mislabelled = study.breakdowns[0].parts[0].kind == Kind.WRONG_CLASS and study.suspects.listed
    if (ap50 := study.metrics["AP50"]) < _UNTRAINED and not is_mislabelled:
        finding = f"The model has learnt next to nothing: AP50 is {ap50:.3f}."
        errors.insert(0, Advice(finding, _IF_UNTRAINED))
    elif errors and run.has_peaked:
        finding = f"The best model came at step {best_step} of {last_step}."
        errors.append(Advice(finding, "Training longer did not help; more labelled images may."))
    return [_on_threshold(study), *errors, *_on_classes(study)]


def _on_threshold(study: Study) -> Advice:
    threshold = f"a score of {study.min_score}, which predict uses"
    if study.precision is None:
        best = max(each["score"] for each in study.validation.results)
        remedy = f"The highest score is {best:.2f}. Train longer, or give a lower --min_score."
        return Advice(f"No detection counts from {threshold}.", remedy)
    return Advice(
        f"From {threshold}, the model finds {study.recall:.0%} of the objects, "
        f"and {study.precision:.0%} of its detections are right."
    )


def _on_errors(field: Breakdown, study: Study, run: _Run) -> Iterator[Advice]:
    for rank, part in enumerate(field.parts[:2]):
        if part.cost >= max(_WORTH_MENDING, rank * _ALSO_NAMED_FROM * field.total):
            finding = (
                f"The {'next ' * rank}costliest {field.prefix.replace('_', ' ')}error is "
                f"“{part.name}”: "
                f"{part.cost:.3f} of the {field.total:.3f} that {field.metric} lacks."
            )
            remedy = _remedy(part.kind, field.prefix, study, run)
            if part.kind not in (Kind.LOOSE, Kind.PAST_LIMIT) and not part.kept_cases:
                remedy = f"All its cases score under {study.min_score}, so the model is unsure. "
                remedy += run.advise("label more images")
            yield Advice(finding, remedy)


def _remedy(kind: Kind, prefix: str, study: Study, run: _Run) -> str:
    fit = run.advise("raise input.output_size", "see that the labels themselves fit tightly")
    match kind:
        case Kind.LOOSE:
            ap50 = f"{prefix.replace('_', ' ')}AP50 is {study.metrics[f'{prefix}AP50']:.3f}"
            return f"{fit} Where a rough fit will do, {ap50}."
        case Kind.POOR_FIT:
            return fit
        case Kind.WRONG_CLASS:
            return _for_wrong_classes(study, run)
        case Kind.WRONG_CLASS_AND_POOR_FIT:
            return run.advise("label more images")
        case Kind.DUPLICATE:
            return run.advise("for a model with NMS, lower postprocess.nms_iou_threshold")
        case Kind.BACKGROUND if any(not each.labelled for each in study.suspects.listed):
            return "Look at the likely labelling mistakes first; then add images with no objects."
        case Kind.BACKGROUND:
            return run.advise("add images with no objects")
        case Kind.MISSED:
            return _for_missed_objects(prefix, study, run)
        case Kind.PAST_LIMIT:
            return "That is the metric's limit, and no fault of the model. Go by the recall below."


def _for_wrong_classes(study: Study, run: _Run) -> str:
    if not study.confusion.commonest:
        return (
            f"From a score of {study.min_score} no object is taken for another class, so these "
            f"are second guesses at objects that were found. {run.advise('label more images')}"
        )
    true, detected, count = study.confusion.commonest
    objects = next(each.objects for each in study.classes if each.name == true)
    merge = ", or merge them" if count >= _MERGE_FROM * max(objects, _FEW) else ""
    return (
        f"Most often {true} is taken for {detected}: {count} of its {objects} objects. "
        f"Check the labels of the two; then label more of them{merge}."
    )


def _for_missed_objects(prefix: str, study: Study, run: _Run) -> str:
    records, limit = study.validation.split.records, run.limits["max_total_size"]
    busiest = max(sum(not each.crowd for each in record.objects) for record in records)
    detections = Counter(each["image_id"] for each in study.validation.results)
    if isinstance(limit, int) and busiest > limit == max(detections.values()):
        return (
            f"An image has {busiest} objects, and the model gives at most {limit} detections. "
            "Raise postprocess.max_total_size."
        )
    small, *others = (study.metrics.get(f"{prefix}AR{size}") for size in "sml")
    if small is not None and small + 0.1 < (larger := max(each or 0 for each in others)):
        return (
            f"The average recall is {small:.2f} for small objects and up to {larger:.2f} for "
            "larger ones. Raise input.output_size, or set a smaller input.tile."
        )
    return run.advise("label more images like the worst ones below")


def _on_classes(study: Study) -> Iterator[Advice]:
    scored = [each for each in study.classes if each.ap[""] is not None]
    weakest = min(scored, key=lambda each: (each.ap[""], -each.objects))
    ties = [e.name for e in scored if e is not weakest and e.ap[""] == weakest.ap[""]]
    if len(scored) > 1 and weakest.costliest:
        finding = f"The weakest class is {weakest.name}, with AP {weakest.ap['']:.3f}."
        remedy = f"Its costliest error is “{weakest.costliest}”."
        if weakest.trained_on < (usual := median(each.trained_on for each in scored)) / 2:
            remedy += (
                f" Its training objects number {weakest.trained_on}, against a median of "
                f"{usual:.0f}: label more of it."
            )
        yield Advice(finding, remedy + (f" Just as weak: {some_of(ties)}." if ties else ""))
    if few := [each.name for each in scored if each.objects < _FEW]:
        names = some_of(few, 10)
        yield Advice(f"With under {_FEW} validation objects, these are hard to judge: {names}.")

"""Tries a trained detector on a few training images, whatever their classes are called.

That tells which of its classes a new class starts from, and whether `auto` should start from it.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from configs import candidates, recipes
from configs.data import RGB, with_synonyms
from configs.errors import InputError, log
from configs.legacy import Tree
from configs.retinanet import RetinaNetParams
from configs.schema import Params
from configs.task import Task
from dataloader import images, statistics
from dataloader.formats import coco
from detection import settings
from detection.inference.predictor import Predictor, with_weights
from detection.training import auto_settings
from detection.training.auto_recipe import Choice
from detection_fields.boxes import iou
from detection_fields.detections import Detections
from detection_fields.matching import MATCH_IOU
from detection_fields.records import Record, Split
from modeling.metrics.coco import score
from modeling.weights import model_folder, published

PUBLISHED = {"dfine.yaml": "D-FINE", "detr.yaml": "DETR"}  # `auto` tries the first that it can get
# The detector votes on a few images for the classes that a new class starts from.
_IMAGES_PER_CLASS, _MOST_IMAGES, _MOST_SOURCES = 6, 150, 3
_LEAST_SCORE = 0.02  # the mean over a class's objects, below which the detector has not seen them
_LEAST_SHARE = 0.5  # of the leading class's votes
_ROUNDS = {8: 0.15, 16: 0.25, 48: 0.4}  # the AP that it needs on so many images, in turn
_UNKNOWN_BELOW, _MOST_UNKNOWN = 0.1, 0.2  # the AP of a class, and the share of objects in such
_ABOUT_THE_MODEL = {  # names of settings and sections, with which the user has a RetinaNet in mind
    *("type", "anchor", "fpn", "norm_activation", "postprocess", *candidates.BACKBONES),
    *("backbone", "multilevel_features", "min_level", "max_level", "channels", "pixel_range"),
    *("checkpoint", "frozen_variable_prefix", "unfreeze", "groups", "layer_decay"),
}


class Trial(NamedTuple):
    recipe: str
    ap: float
    num_images: int
    is_good: bool


def fine_tuned(asked: Tree, choice: Params) -> Choice | None:
    """The recipe of the DETR or D-FINE run that `train.checkpoint.path` names, if it names one."""
    path = choice.train.checkpoint.path
    if not (stored := path and model_folder.find(path)):
        return None
    start, without_path = stored.settings(), asked | {"train": dict(asked.get("train", {}))}
    without_path["train"].pop("checkpoint", None)
    recipe = f"{start['type']}.yaml"
    if recipe not in PUBLISHED or not _could_stand_in(recipe, without_path, choice):
        return None
    shapes: Tree = {section: start[section] for section in ("detr", "resnet") if section in start}
    return _choice(recipe, recipes.merge(shapes, asked), "the starting weights set the model")


def try_published(asked: Tree, choice: Params, train: Split) -> Trial | None:
    """Scores a published detector on training images, if one could stand in for the choice."""
    is_plain = choice.input.tile == "off" and set(statistics.layouts(train)) <= {RGB, ("uint8", 1)}
    # A teacher may be this very detector, and its student is meant to be small.
    if not is_plain or choice.teacher.path:
        return None
    for recipe, title in PUBLISHED.items():
        if not _could_stand_in(recipe, asked, choice):
            continue
        params = _choice(recipe, asked, "").params
        try:
            predictor = _predictor(params, auto_settings.start_settings(params), trust=False)
        except InputError as error:
            log.info("auto goes on without %s: %s", title, str(error).split(". ")[0] + ".")
            continue
        log.info("Trying %s on training images, since it may know these objects.", title)
        return Trial(recipe, *_measure(predictor, train))
    return None


def with_trial(choice: Choice, asked: Tree, trial: Trial) -> Choice:
    """The published detector where it did well, and otherwise the choice with one more reason."""
    title = PUBLISHED[trial.recipe]
    measured = f"untrained, {title} has AP {trial.ap:.2f} on {trial.num_images} training images"
    if not trial.is_good:
        reason = f"{measured}, and knows too few of the objects to start from"
        return replace(choice, reasons=[*choice.reasons, reason])
    return _choice(trial.recipe, asked, measured)


def _choice(recipe: str, asked: Tree, reason: str) -> Choice:
    """The recipe's own length is the longest that the default budget buys."""
    tree = recipes.read(recipes.SHIPPED / recipe)
    longest, tree["train"]["total_steps"] = tree["train"]["total_steps"], "auto"
    return Choice(recipes.merge(tree, asked), recipe, [reason], longest)


def _could_stand_in(recipe: str, asked: Tree, choice: Params) -> bool:
    is_for_boxes = isinstance(choice, RetinaNetParams) and not choice.retinanet_head.branches
    schema, _ = settings.BUILT_IN[recipe.removesuffix(".yaml")]
    return is_for_boxes and candidates.has_keys(schema, asked) and _leaves_model_open(asked)


def _leaves_model_open(asked: Tree) -> bool:
    """Whether none of the user's settings is about the network, its weights or its pixels."""
    return not any(
        key in _ABOUT_THE_MODEL or (isinstance(value, dict) and not _leaves_model_open(value))
        for key, value in asked.items()
    )


def _measure(predictor: Predictor, train: Split) -> tuple[float, int, bool]:
    """Its AP, the number of images that this rests on, and whether it is a good start."""
    labelled = [record for record in train.records if record.objects]
    shuffled = [labelled[row] for row in np.random.default_rng(0).permutation(len(labelled))]
    found: list[Detections] = []
    for count, needed in _ROUNDS.items():
        records = shuffled[:count]
        found += _detections(predictor, records[len(found) :])
        per_class = ap_by_class(train.with_records(records), found, predictor.manifest.category_ids)
        if (ap := float(np.mean([*per_class.values()] or 0))) < needed:
            return ap, len(records), False
    # It is slow to learn a class that it has never seen, and its queries limit an image's objects.
    names = [instance.name for record in records for instance in record.objects]
    unknown = np.mean([per_class.get(name, 1) < _UNKNOWN_BELOW for name in names])
    most_objects = max(len(record.objects) for record in labelled)
    has_room = most_objects <= int(predictor.params.postprocess.max_total_size)
    return ap, len(records), bool(unknown <= _MOST_UNKNOWN and has_room)


def ap_by_class(
    split: Split, found: Sequence[Detections], known: Iterable[str]
) -> dict[str, float]:
    """The AP of each class that has objects, from the detections of the classes it starts from."""
    by_name = with_synonyms({name: name for name in known})
    scores = mean_scores(split.records, found)
    taken = [by_name[name] for name in split.category_ids if name in by_name]
    truth, results = coco.to_coco(split), []
    for category in truth["categories"]:
        name = category["name"]
        votes = scores.get(name, Counter())
        sources = [by_name[name]] if name in by_name else _leading_classes(votes, without=taken)
        for image, detections in zip(truth["images"], found, strict=True):
            ids = {"image_id": image["id"], "category_id": category["id"]}
            entries = zip(detections.to_coco(), detections.labels, strict=True)
            results += [entry | ids for entry, label in entries if label in sources]
    per_class = score(truth, results, Task())["per_class"]
    return {name: ap for name, ap in per_class.items() if ap is not None}


def _predictor(params: Params, start: Tree, trust: bool) -> Predictor:
    """The starting model, with the input that the run gives it."""
    stored = published.require(path := params.train.checkpoint.path)
    resizing = "output_size", "keep_aspect_ratio", "shorter_side", "tile", "antialias"
    ours = {f"input.{key}": getattr(params.input, key) for key in resizing}
    ours = {key: value for key, value in ours.items() if value != "auto"}
    if params.architecture.asked_precision in ("auto", "bfloat16"):
        ours["architecture.precision"] = "bfloat16"  # as far as the hardware has it
    theirs = settings.from_stored(start, path, trust).replace(ours)
    theirs = auto_settings.fill(theirs, {"input.tile": "off"})
    return Predictor(with_weights(theirs, stored.weights(), path), stored.manifest.category_ids)


def _detections(predictor: Predictor, records: Sequence[Record]) -> Iterator[Detections]:
    read = images.pixels_of if predictor.pixel_format else images.read_for_display
    for record in records:
        try:
            yield predictor.predict(read(record), min_score=0)
        except InputError:  # training reports the image, and skips it
            size = record.height, record.width
            yield Detections(np.zeros((0, 4), np.float32), np.zeros(0, np.float32), [], [], size)


def start_classes(params: Params, start: Tree, train: Split, trust: bool) -> dict[str, list[str]]:
    """For each new class, the classes of the starting detector that fire on its objects.

    This is the value of `train.checkpoint.start_classes: auto`. `start` has the weights' settings.
    """
    if start.get("type") != params.type:
        return {}
    stored = published.require(params.train.checkpoint.path)
    names, known = params.input.class_names, with_synonyms(stored.manifest.category_ids)
    if not (new := [name for name in names if name not in known]):
        return {}
    records = _sample_by_class(new, train)
    scores = mean_scores(records, _detections(_predictor(params, start, trust), records))
    # A copy of a class that keeps its own weights would tie with it on every object.
    sources = {name: _leading_classes(scores.get(name, Counter()), without=names) for name in new}
    log.info("On %d training images, the starting weights see the new classes so:", len(records))
    for name, leading in sources.items():
        listed = ", ".join(f"{old} (mean score {scores[name][old]:.2f})" for old in leading)
        log.info("  %s starts from %s", name, listed or "random weights")
    log.info("train.checkpoint.start_classes sets other ones.")
    return {name: leading for name, leading in sources.items() if leading}


def mean_scores(records: Sequence[Record], found: Iterable[Detections]) -> dict[str, Counter[str]]:
    """For each labelled class, each detected class's mean score. An object's best match votes."""
    sums: dict[str, Counter[str]] = {}
    instances = (instance for record in records for instance in record.objects)
    counts = Counter(instance.name for instance in instances if not instance.crowd)
    for record, detections in zip(records, found, strict=True):
        overlaps = iou(record.boxes, detections.boxes[:, [1, 0, 3, 2]])
        for labelled, matches in zip(record.objects, overlaps >= MATCH_IOU, strict=True):
            if matches.any() and not labelled.crowd:
                best = int(np.argmax(matches))  # detections come by falling score
                vote = {detections.labels[best]: detections.scores[best] / counts[labelled.name]}
                sums.setdefault(labelled.name, Counter()).update(vote)
    return sums


def _leading_classes(scores: Counter[str], without: list[str]) -> list[str]:
    ranked = [(name, score) for name, score in scores.most_common() if name not in without]
    if not ranked or ranked[0][1] < _LEAST_SCORE:
        return []
    return [name for name, score in ranked[:_MOST_SOURCES] if score >= _LEAST_SHARE * ranked[0][1]]


def _sample_by_class(names: list[str], train: Split) -> list[Record]:
    """A few images of each class, in a fixed shuffle, since neighbouring images are often alike."""
    shown, chosen = Counter[str](), list[Record]()
    for row in np.random.default_rng(0).permutation(len(train.records)):
        record = train.records[row]
        present = {instance.name for instance in record.objects if not instance.crowd} & set(names)
        # Where there are many classes, each still gets its one image.
        wanted = _IMAGES_PER_CLASS if len(chosen) < _MOST_IMAGES else 1
        if any(shown[name] < wanted for name in present):
            chosen.append(record)
            shown.update(present)
    return chosen

"""`--config auto`: picks the recipe, and the rung of its ladder, that suit the data and the budget.

docs/training.md gives the rules.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from configs import candidates, ladder, recipes
from configs.candidates import BACKBONES, FALLBACK_BACKBONE, Candidate
from configs.ladder import Rung
from configs.legacy import Tree
from configs.schema import Params
from dataloader import statistics, tiling
from detection import settings
from detection.data.splits import Splits
from detection.devices.hardware import Power
from detection.training import auto_settings, lengths
from detection.trust import check_classes, classes_in
from detection_fields import corners, keypoints, segmentations
from detection_fields.records import Object, Split
from modeling.base_backbone import backbone_class
from modeling.weights import pretrained, published

Size = tuple[int, int]
_CPU_MINUTES, _ACCELERATOR_MINUTES, _LONGEST = 60, 20, "100 epochs"  # the default budget
# A run that ends early misses the schedule's low rates, and the moving average makes up for them.
_UNTIL_LEVEL = {
    "train": {"ema_decay": 0.999},
    "eval": {"every": "10%", "early_stopping": {"patience": 4, "min_delta": 0.002}},
}
_AMPLE_IMAGES = 3000  # until a run sees so many, it gains more from steps than from pixels
# On held-out nuclei, its mask AP is 0.36 where a ResNet's is 0.42. Nor does it help keypoints.
_LEAST_FOR_DINOV2 = 24  # pixels across the median object
_LARGE_OBJECT = 32  # pixels across; the input shrinks only while nearly all objects keep this
_SAMPLED_IMAGES = 20  # whose masks are looked at
_FILLED = 0.95  # of its box: such a mask is a rectangle, as exporters write for a plain box
_SLANTED = 0.8  # of its upright box: a rectangle that fills less is worth its angle
_FROM_MACHINE = (
    *("strategy_type", "enable_xla", "architecture.precision"),
    *("input.workers", "train.iterations_per_loop"),
)
_IN_WORDS = {"corners": "rotated boxes"}


@dataclass(frozen=True)
class Choice:
    tree: Tree  # the settings, which checkpoints keep for `as_begun`
    recipe: str
    reasons: list[str]
    longest: int | str = _LONGEST  # of a run with the default budget

    @functools.cached_property
    def params(self) -> Params:
        return settings.from_tree(self.tree, recipes.AUTO)

    def describe(self, resolved: Params) -> str:
        """Two lines: what was chosen, as the resolved settings spell it out, and why."""
        given, train = resolved.input, resolved.train
        zooms = given.aug_scale_min < given.aug_scale_max
        used = {"flips": given.aug_rand_hflip, "zooms": zooms, "mosaics": given.aug_mosaic}
        augmentation = ", ".join(name for name, on in used.items() if on) or "no augmentation"
        if (ending := self.params.input.aug_plain_ending) and (zooms or given.aug_mosaic):
            ending = f"{ending} steps" if isinstance(ending, int) else ending
            augmentation += f" (no zooms or mosaics in the last {ending})"
        epochs = int(train.total_steps) / train.steps_per_epoch
        length = f"{train.total_steps} steps ({epochs:.3g} epochs)"
        height, width = given.size
        chosen = f"{self.recipe} at {width} x {height}, with {augmentation}, for {length}"
        return f"auto chose {chosen}.\nReason: {'; '.join(self.reasons)}."


def default_minutes(power: Power) -> int:
    return _ACCELERATOR_MINUTES if power.is_accelerator else _CPU_MINUTES


def _stopping_rule(asked: Tree) -> Tree:
    """The settings that end a run early, unless the user has set its length or its evaluations."""
    has_own_evaluations = asked.get("eval", {}).keys() & {"every", "keep_best"}
    return {} if _has_length(asked) or has_own_evaluations else _UNTIL_LEVEL


def _has_length(asked: Tree) -> bool:
    return bool(asked.get("train", {}).get("total_steps", "auto") != "auto")


def choose(params: Params, data: Splits, power: Power) -> Choice:
    """Puts a recipe and a rung under what the user has set, which is `params.asked`."""
    asked = params.asked or {}
    start = auto_settings.start_settings(params) if _names_weights(asked) else {}
    allowed, reasons = _allowed(asked, start)
    if len({candidate.field for candidate in allowed}) > 1:
        allowed = _for_labels(allowed, data)
        field = allowed[0].field
        reasons.append(f"the labels are {_IN_WORDS.get(field, field)}")

    tile = auto_settings.tile_size(params, data.train)
    train = tiling.as_crops(data.train, tile)
    if len(allowed) > 1 and (objection := _against_dinov2(params, allowed[0].field, train)):
        allowed = [candidate for candidate in allowed if candidate.backbone != "dinov2"]
        reasons.append(objection)
    by_backbone = {candidate.backbone: candidate for candidate in allowed}
    rungs = [rung for rung in ladder.RUNGS if rung.backbone in by_backbone]
    if _has_own_weights(params):
        rungs = [rung for rung in rungs if not rung.has_larger_backbone]

    seconds = lengths.time_limit(params.train.total_steps)
    seconds = 60 * default_minutes(power) if math.isinf(seconds) else seconds
    rung, size = _highest_rung(rungs, params, train, seconds, power)
    small = np.percentile(statistics.object_sides(train, size), 10)
    reasons.append(f"{seconds / 60:g} minutes on these devices are best spent on {rung.title}")
    if _has_length(asked) and math.isinf(lengths.time_limit(params.train.total_steps)):
        reasons.append("that default budget picks the model unless --minutes sets the length")
    reasons.append(f"at this size nine in ten objects are {small:.0f} pixels across or more")

    candidate = by_backbone[rung.backbone]
    kept = ladder.BACKBONE_KEYS + (ladder.HEAD_KEYS if start.get("type") == candidate.type else ())
    own = candidate.applicable(rung.settings | auto_settings.pick(start, kept))
    chosen = {"input": {"output_size": list(size), "tile": list(tile) if tile else "off"}}
    tree = candidate.under(own, _stopping_rule(asked), asked, chosen)
    return Choice(tree, " and ".join(candidate.recipes), reasons)


def as_begun(params: Params, checkpoint: dict[str, Any], trust: bool) -> Choice:
    """The choice of a run that is resumed, on any machine, under what the user sets now."""
    asked, tree = params.asked or {}, checkpoint["choice"]
    changes: dict[str, Any] = dict.fromkeys(_FROM_MACHINE, "auto") | {"use_tpu": False}
    if tree is None:  # its resolved settings have a length in steps, and rates for their batch
        tree, changes["train.total_steps"] = checkpoint["params"], checkpoint["asked_length"]
        if "init_learning_rate" in asked.get("train", {}).get("learning_rate", {}):
            changes["train.batch_size"] = "auto"
    elif _has_length(asked):
        changes["eval.early_stopping.patience"] = 0
    for key, value in changes.items():
        tree = recipes.merge(tree, recipes.nested(key, value))
    tree = recipes.merge(tree | {"strategy_config": {}}, asked)
    stored = [name for name in classes_in(tree) if name not in classes_in(asked)]
    check_classes(stored, params.model_dir, trust)
    return Choice(tree, "the run's own settings", ["the run that is resumed began so"])


def _against_dinov2(params: Params, field: str, train: Split) -> str | None:
    """Why a ResNet will do better however long the run, if it will."""
    if field == "keypoints":
        return "heatmaps need fine features, which a ResNet has pretrained and DINOv2 has not"
    given = params.input.output_size
    size = statistics.accurate_input_size(train) if given == "auto" else given
    if (side := np.median(statistics.object_sides(train, size))) < _LEAST_FOR_DINOV2:
        return f"objects of {side:.0f} pixels are too small for DINOv2"
    return None


def _has_own_weights(params: Params) -> bool:
    """Whether the user's settings name the backbone's weights or its size."""
    asked = params.asked or {}
    is_built_in = params.architecture.backbone in BACKBONES
    return _names_weights(asked) or not is_built_in or bool(asked.keys() & BACKBONES)


def _names_weights(asked: Tree) -> bool:
    return "path" in asked.get("train", {}).get("checkpoint", {})


def _highest_rung(
    rungs: list[Rung], params: Params, train: Split, seconds: float, power: Power
) -> tuple[Rung, Size]:
    """The highest that fits into the memory and gets its epochs, or else the lowest."""
    for rung in reversed(rungs):
        pixels, given = seconds * power.speed * rung.pixels_per_second, params.input.output_size
        fitting = backbone_class(params).fitting_size(_input_size(rung, train, pixels))
        size = fitting if given == "auto" else given
        has_level_2 = auto_settings.finest_level(params, train, size) == 2
        needed = rung.seconds_needed(len(train.records), math.prod(size), has_level_2)
        has_time = needed <= seconds * power.speed
        if has_time and rung.gigabytes * math.prod(size) / 640**2 <= power.gigabytes:
            break
    return rung, size


def _input_size(rung: Rung, train: Split, pixels: float) -> Size:
    """The rung's input size, in a run that has time for so many pixels."""
    if rung.input != "small":
        size = statistics.accurate_input_size(train)
        return statistics.enlarged(train, size, math.sqrt(2)) if rung.input == "large" else size
    usual = statistics.input_size(train)
    for_objects = _LARGE_OBJECT / np.percentile(statistics.object_sides(train, usual), 2)
    scale = min(max(math.sqrt(pixels / _AMPLE_IMAGES / math.prod(usual)), for_objects), 1)
    height, width = (max(round(side * scale / 32), 2) * 32 for side in usual)
    return height, width


def _allowed(asked: Tree, start: Tree) -> tuple[list[Candidate], list[str]]:
    """The recipes that the user's settings and weights leave open, and why not the others."""
    allowed = candidates.allowed_by(asked)
    is_narrowed = len(allowed) < len(candidates.CANDIDATES)
    reasons = ["your settings narrow the choice"] if is_narrowed else []
    path = asked.get("train", {}).get("checkpoint", {}).get("path", "imagenet")
    if path == "imagenet":
        return allowed, reasons
    if start:
        fixed, reason = _model_of(start), "the starting weights set the backbone"
    else:
        stated = published.config_beside(path, pretrained.ADVICE).get("model_type")
        backbone = stated if stated in BACKBONES else FALLBACK_BACKBONE
        fixed = recipes.nested("architecture.backbone", backbone)
        reason = f"train.checkpoint.path calls for {BACKBONES[backbone]}"
    fitting = [candidate for candidate in candidates.allowed_by(fixed) if candidate in allowed]
    return (fitting, [reason]) if fitting else (allowed, reasons)


def _model_of(tree: Tree) -> Tree:
    """The settings that name a model and its backbone. Another kind of model lends its backbone.

    A RetinaNet with no branch may gain one.
    """
    backbone = tree.get("architecture", {}).get("backbone", "resnet")
    named = recipes.nested("architecture.backbone", backbone)
    if any(candidate.type == tree["type"] for candidate in candidates.CANDIDATES):
        named["type"] = tree["type"]
    branches = list(tree.get("retinanet_head", {}).get("branches", []))
    if tree["type"] == "retinanet" and branches:
        named["retinanet_head"] = {"branches": branches}
    return named


def _for_labels(allowed: list[Candidate], data: Splits) -> list[Candidate]:
    """Those for the field that says most about the objects, in training and in validation."""
    tests = {"keypoints": _has_keypoints, "corners": _has_slanted_boxes, "masks": _has_outlines}
    for field, is_labelled in tests.items():
        fitting = [candidate for candidate in allowed if candidate.field == field]
        if field == "masks":  # a RetinaNet learns masks only if it is asked to
            fitting = [candidate for candidate in fitting if candidate.type != "retinanet"]
        if fitting and is_labelled(data.train) and is_labelled(data.evaluated["val"]):
            return fitting
    return [candidate for candidate in allowed if candidate.field == "boxes"]


def _instances(split: Split) -> list[Object]:
    return [instance for record in split.records for instance in record.objects]


def _has_keypoints(split: Split) -> bool:
    """Whether a quarter of the objects have a labelled point. About half of COCO's people have."""
    instances = _instances(split)
    labelled = sum(any(keypoints.stated(instance)[2::3]) for instance in instances)
    return 4 * labelled > len(instances)


def _has_slanted_boxes(split: Split) -> bool:
    """Whether one object in twenty is a rotated box that differs from its upright one."""
    instances, slanted = _instances(split), 0
    for stated in filter(None, map(corners.stated, instances)):
        outline = np.array(stated, np.float32).reshape(4, 2)
        slanted += cv2.contourArea(outline) < _SLANTED * np.ptp(outline, axis=0).prod()
    return bool(20 * slanted > len(instances))


def _has_outlines(split: Split) -> bool:
    """Whether most objects have a mask, and one that says more than their box."""
    labelled = split.with_records([record for record in split.records if record.objects])
    instances, outlined = _instances(labelled.sample(_SAMPLED_IMAGES)), 0
    for mask in filter(None, (instance.mask for instance in instances)):
        box_area = math.prod(segmentations.bounding_box(mask)[2:])
        outlined += segmentations.area(mask) < _FILLED * box_area
    return 2 * outlined > len(instances)

"""`--config auto`: picks the recipe, the input and the length that suit the data and the time.

docs/training.md gives the rules, and docs/benchmarks.md the measurements behind them.
"""

import math
from dataclasses import dataclass

import numpy as np

from configs import candidates, durations, recipes
from configs.candidates import Candidate
from configs.legacy import Tree
from configs.schema import Params
from dataloader import masks, statistics
from dataloader.records import Split
from detection import settings
from detection.data.splits import Splits
from modeling.weights import pretrained, published

_DINOV2_PIXELS_A_SECOND = 285_000  # in training, on two cores with AVX2
_LEAST_IMAGES = 1500  # that DINOv2 must see to overtake a ResNet which has the same time
_SAMPLED_IMAGES = 20  # whose masks are looked at
_FILLED = 0.95  # of its box: such a mask is a rectangle, as exporters write for a plain box


@dataclass(frozen=True)
class Choice:
    params: Params
    recipe: str
    reasons: list[str]

    def describe(self, resolved: Params) -> str:
        """Two lines: what was chosen, as the resolved settings spell it out, and why."""
        given, train = resolved.input, resolved.train
        zooms = given.aug_scale_min < given.aug_scale_max
        used = {"flips": given.aug_rand_hflip, "zooms": zooms, "mosaics": given.aug_mosaic}
        augmentation = ", ".join(name for name, on in used.items() if on) or "no augmentation"
        length = train.total_steps
        if isinstance(length, int):
            length = f"{length} steps ({length / train.steps_per_epoch:.3g} epochs)"
        height, width = given.size
        chosen = f"{self.recipe} at {width} x {height}, with {augmentation}, for {length}"
        return f"auto chose {chosen}.\nReason: {'; '.join(self.reasons)}."


def choose(stand_in: Params, data: Splits, speed: float, earlier: Tree | None = None) -> Choice:
    """Puts a recipe under what the user has set.

    `speed` is the devices', relative to two cores with AVX2. `earlier` holds the settings of the
    run that is being resumed, whose model and input size are kept.
    """
    asked, own = stand_in.asked or {}, Tree()
    allowed, reasons = _allowed(stand_in, earlier)
    if len({each.type for each in allowed}) > 1:
        outlined = all(map(_has_outlines, (data.train, data.evaluated["val"])))
        allowed = [each for each in allowed if (each.type == "mask_rcnn") == outlined]
        reasons.append(f"the labels are {'masks' if outlined else 'boxes'}")
    is_sized = stand_in.input.output_size != "auto"
    size = stand_in.input.size if is_sized else statistics.accurate_input_size(data.train)
    images = _seconds(stand_in) * speed * _DINOV2_PIXELS_A_SECOND / math.prod(size)
    if len(allowed) > 1:
        allowed = [each for each in allowed if each.has_dinov2 == (images >= _LEAST_IMAGES)]
        reasons.append(_on_the_backbone(images))
    (candidate,) = allowed
    if earlier:
        own = recipes.nested("input.output_size", earlier["input"]["output_size"])
    elif images >= _LEAST_IMAGES:
        own = recipes.nested("input.output_size", list(size))
    params = settings.from_tree(candidate.under(own, asked), recipes.AUTO)
    is_sized = params.input.output_size != "auto"
    size = params.input.size if is_sized else statistics.input_size(data.train)
    small = np.percentile(statistics.object_sides(data.train, size), 10)
    reasons.append(f"at that size, nine in ten objects are at least {small:.0f} pixels across")
    return Choice(params, candidate.recipe, reasons)


def _allowed(stand_in: Params, earlier: Tree | None) -> tuple[list[Candidate], list[str]]:
    """The recipes that the user's settings and weights leave open, and why not the others."""
    allowed = candidates.allowed_by(stand_in.asked or {})
    reasons = ["your settings narrow the choice"] if allowed != [*candidates.CANDIDATES] else []
    path = (stand_in.asked or {}).get("train", {}).get("checkpoint", {}).get("path", "imagenet")
    if earlier:
        fixed, reason = _model_of(earlier), "the run that is resumed began so"
    elif path == "imagenet":
        return allowed, reasons
    elif stored := path and published.find(path, pretrained.ADVICE):
        fixed, reason = _model_of(stored.settings()), "the starting weights are of that model"
    else:
        backbone = "dinov2" if "dinov2" in path.lower() else "resnet"
        fixed = recipes.nested("architecture.backbone", backbone)
        reason = f"train.checkpoint.path suggests the {backbone} backbone"
    fitting = [each for each in candidates.allowed_by(fixed) if each in allowed]
    return (fitting, [reason]) if fitting else (allowed, reasons)


def _model_of(tree: Tree) -> Tree:
    return {"type": tree["type"], "architecture": {"backbone": tree["architecture"]["backbone"]}}


def _has_outlines(split: Split) -> bool:
    """Whether most objects have a mask, and one that says more than their box."""
    labelled = split.with_records([record for record in split.records if record.objects])
    objects = [
        each for record in labelled.sample(_SAMPLED_IMAGES).records for each in record.objects
    ]
    outlined = sum(
        masks.area(each.mask) < _FILLED * math.prod(masks.bounding_box(each.mask)[2:])
        for each in objects
        if each.mask
    )
    return 2 * outlined > len(objects)


def _seconds(params: Params) -> float:
    """The time that the run is given. A length in steps or epochs sets no limit."""
    length = params.train.total_steps
    if length == "auto":
        return math.inf
    amount, unit = durations.parse(length)
    return 60 * amount if unit == "minute" else math.inf


def _on_the_backbone(images: float) -> str:
    if images >= _LEAST_IMAGES:
        return "DINOv2 is the more accurate backbone, and there is time for it"
    return f"DINOv2 would see only about {round(images, -1):.0f} images in that time, too few"

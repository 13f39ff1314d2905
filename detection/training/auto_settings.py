"""The rules that find the value of each `auto` setting, from the starting model and the data."""

import math
import re
from dataclasses import replace
from typing import Any

import numpy as np

from configs.data import Input
from configs.errors import InputError, log
from configs.legacy import Tree
from configs.schema import Params
from dataloader import problems, statistics, tiling
from dataloader.checks import dataset_warnings
from detection import settings
from detection.data.splits import Splits
from detection_fields import fields
from detection_fields.records import Split
from modeling.base_backbone import backbone_class, known_backbones
from modeling.metrics.coco import fitting_limit
from modeling.metrics.coco_evaluator import CocoEvaluator
from modeling.weights import pretrained, published

Values = dict[str, Any]  # by dotted key
# What the shapes and the meaning of trained weights depend on, besides the backbone's settings.
_WEIGHT_KEYS = ("architecture.min_level", "architecture.max_level", "anchor.anchor_size")
_NORMALIZATION = "pixel_mean", "pixel_std"
_PIXEL_SETTINGS = "channels", "pixel_range", "pixel_type", "num_bands"
_MOST_PADDING, _MOST_STRETCH = 0.15, 2  # the mean share of the input, and a ratio of scales
# Mosaics that also enlarge their images help with small objects, but they cut large ones apart.
# That costs about 0.02 AP on held-out cards and blood cells.
_ENLARGING, _SHRINKING = (0.7, 1.4), (0.5, 1.0)
_LARGEST_TO_ENLARGE = 1 / 6  # the median object's side, as a share of the input's


def fill(params: Params, found: Values) -> Params:
    """Gives those of the keys that are `auto` the values that were found."""
    now = params.flattened()
    return params.replace({key: value for key, value in found.items() if now[key] == "auto"})


def start_settings(params: Params) -> Tree:
    """The settings of the model that the run starts from. Mere weights have none."""
    path = params.train.checkpoint.path
    stored = path and path != "imagenet" and published.find(path, pretrained.ADVICE)
    return stored.settings() if stored else {}


def with_start(params: Params, start: Tree, is_resumed: bool) -> Params:
    """Takes over what `start` fixes: the settings of the resumed run, or of the starting model."""
    found = _from_earlier_run(params, start) if is_resumed else _from_start_weights(params, start)
    return fill(params, found).replace(_inherited(params, start))


def _from_earlier_run(params: Params, earlier: Tree) -> Values:
    """A resumed run keeps the values that it got when it began."""
    resizing = "input.output_size", "input.tile", "input.antialias", "input.keep_aspect_ratio"
    keys = *_WEIGHT_KEYS, *_backbone_keys(params), *resizing, *params.values_for(1)
    kept = pick(earlier, keys)
    return kept | {
        "train.checkpoint.start_classes": earlier["train"]["checkpoint"]["start_classes"]
    }


def _from_start_weights(params: Params, start: Tree) -> Values:
    """A model that is fine-tuned keeps its pyramid, its anchors and its backbone's variant."""
    needed, path = pick(start, _backbone_keys(params)), params.train.checkpoint.path
    for key, value in needed.items():
        if value != "auto" and params.flattened()[key] not in ("auto", value):
            raise InputError(f"The weights of {path} need {key}: {value}. Set it so, or to auto.")
    return needed | (pick(start, _WEIGHT_KEYS) if params.type == start.get("type") else {})


def _inherited(params: Params, start: Tree) -> Values:
    """What the backbone and the starting model assume, for settings left at their defaults."""
    backbone = backbone_class(params)
    values: Values = {f"architecture.{key}": getattr(backbone, key) for key in _NORMALIZATION}
    if start.get("architecture", {}).get("backbone", "resnet") == params.architecture.backbone:
        values |= pick(start, (*values, "architecture.backbone_options"))
    if start.get("type") == params.type:
        values |= pick(start, (*params.inherited_settings(),))

    def is_default(section_name: str, name: str) -> bool:
        section = getattr(params, section_name)
        return bool(getattr(section, name) == type(section).model_fields[name].default)

    return {key: value for key, value in values.items() if is_default(*key.split("."))}


def with_data(params: Params, data: Splits | None, earlier: Tree | None) -> Params:
    """Fills in what the training data decides. `earlier` has the settings of the resumed run."""
    params = fill(params, {"input.antialias": True})
    if not data:
        params = fill(params, {"input.aug_mosaic_scale": _SHRINKING})
        return fill(params, {"input.tile": "off", "input.keep_aspect_ratio": True})
    found = {"input.classes": data.classes, "data.rotated_boxes": data.rotated_boxes}
    params = with_field_settings(params.replace(found), data.train, earlier)
    params = _with_pixels(params, data, earlier)
    params = fill(params, {"input.tile": tile_size(params, data.train) or "off"})
    params = fill(params, _from_data(params, data.train))
    _announce_tiles(params, data.train)
    _warn_of_lost_objects(params, data.train)
    return params


def with_field_settings(params: Params, train: Split, earlier: Tree | None = None) -> Params:
    """The settings with what each field of the task finds in the labels, such as its points.

    A resumed run keeps the mirror pairs and the resizing that it began with.
    """
    if earlier and params.flattened().get("keypoints.flip", ()) is None:
        params = params.replace(pick(earlier, ("keypoints.flip",)))
    task = settings.task_of(params)
    for field in fields.for_task(task) if task else ():
        found = field.settings_for(train.records, params)
        kept = pick(earlier or {}, tuple(key for key in found if key.startswith("input.")))
        params = params.replace(found | kept)
    return params


def _with_pixels(params: Params, data: Splits, earlier: Tree | None) -> Params:
    """The settings with the pixel format of the training images, or that of the resumed run."""
    if earlier:
        unset = (key for key in _PIXEL_SETTINGS if getattr(params.input, key) is None)
        params = params.replace({f"input.{key}": earlier["input"].get(key) for key in unset})
        pixels = params.input.pixel_format
    else:
        pixels, blank = statistics.survey_pixels(data.train, params.input)
        data.problems.extend(blank)
        for line in problems.summarise(blank):
            log.warning(line)
    if pixels is None or (pixels.is_plain and not params.input.pixel_type):
        return params
    log.info("Pixels: %s. input.channels and input.pixel_range change that.", pixels)
    values = pixels.channels, pixels.ranges, pixels.dtype, pixels.bands
    found = {f"input.{key}": value for key, value in zip(_PIXEL_SETTINGS, values, strict=True)}
    return _with_first_kernel_unfrozen(params.replace(found))


def _with_first_kernel_unfrozen(params: Params) -> Params:
    """The first kernel starts blind to the bands past RGB, and would stay so if it were frozen."""
    pattern, first = params.train.frozen_variable_prefix, backbone_class(params).first_kernel
    if params.input.num_channels == 3 or not pattern:
        return params
    if first is None:
        log.warning(
            "See that train.frozen_variable_prefix lets the first layer learn the new bands."
        )
    elif re.match(pattern, f"{first}:0"):
        log.info("%s is not frozen, since it must learn the further bands.", first)
        return params.replace({"train.frozen_variable_prefix": f"(?!{first})(?:{pattern})"})
    return params


def tile_size(params: Params, train: Split) -> tiling.Size | None:
    """What `input.tile` stands for. None is whole images."""
    if params.input.tile != "auto":
        return params.input.tile_size
    given = params.input.output_size
    size = tiling.suitable_size(train, None if given == "auto" else given)
    if size and not _is_known_to_score_tiles(params):
        advice = "Tiles would suit these images. With a CocoEvaluator, set input.tile=[%d,%d]."
        log.info(advice, *size)
        return None
    return size


def _announce_tiles(params: Params, train: Split) -> None:
    if size := params.input.tile_size:
        crops = tiling.as_crops(train, size)
        sides = (
            np.median(statistics.object_sides(split, params.input.size)) for split in (crops, train)
        )
        log.info(
            "Tiles: an epoch is %d random crops of %d x %d. The median object is %.0f pixels "
            "across in them, and would be %.0f in whole images; input.tile=off takes those.",
            *(len(crops.records), *size[::-1], *sides),
        )


def _is_known_to_score_tiles(params: Params) -> bool:
    try:
        return isinstance(settings.model_class(params.type)(params).eval_metrics(), CocoEvaluator)
    except (NotImplementedError, AttributeError):  # it may need what `build_model` sets
        return False


def _from_data(params: Params, train: Split) -> Values:
    """The input size, the pyramid and the limits on objects. Only the training data decides."""
    backbone, found = backbone_class(params), params.flattened()
    max_objects = max(
        tiling.most_objects(record, params.input.tile_size) for record in train.records
    )
    train = tiling.as_crops(train, params.input.tile_size)

    def choose(key: str, value: Any) -> Any:
        found[key] = value if found[key] == "auto" else found[key]
        return found[key]

    divisor = backbone.size_divisor
    size = choose("input.output_size", backbone.fitting_size(statistics.input_size(train)))
    if any(side % divisor for side in size):
        fault = f"input.output_size is {list(size)}, but the backbone needs multiples of {divisor}"
        raise InputError(f"{fault}. Change it, or set it to auto.")
    choose("input.keep_aspect_ratio", not _suits_stretching(params.input, train, size))
    small, usual, large = np.percentile(statistics.object_sides(train, size), [10, 50, 98])
    has_small_objects = usual < _LARGEST_TO_ENLARGE * math.sqrt(math.prod(size))
    choose("input.aug_mosaic_scale", _ENLARGING if has_small_objects else _SHRINKING)
    finest = choose("architecture.min_level", finest_level(params, train, size))
    anchor = choose("anchor.anchor_size", round(np.clip(1.5 * small / 2**finest, 3, 6)))
    # The coarsest level's anchors come within a factor of 2 of the large objects.
    coarsest = math.ceil(math.log2(large / 2 / anchor))
    choose("architecture.max_level", int(np.clip(coarsest, max(4, finest), 7)))
    choose("architecture.num_classes", params.num_classes)
    # Assignment's time and memory grow with the limit, so crowded images go without mosaics.
    for_mosaics = min(4 * max_objects, 100) if params.input.aug_mosaic else 0
    choose("input.max_num_instances", max(max_objects, for_mosaics))
    for known in known_backbones(params):
        found |= known.auto_settings(params)
    mean_objects = len(train.box_sides) / len(train.records)
    return found | params.values_for(mean_objects) | params.limits_for(fitting_limit(max_objects))


def finest_level(params: Params, train: Split, size: tuple[int, int]) -> int:
    """What `architecture.min_level` stands for, with an input of that size."""
    if params.architecture.min_level != "auto":
        return params.architecture.min_level
    small, usual = np.percentile(statistics.object_sides(train, size), [10, 50])
    levels = backbone_class(params).levels()
    # Level 2 makes a step half as long again, which a few small objects do not repay.
    return int(np.clip(2 if small < (16 if usual < 20 else 7) else 3, levels[0], levels[-1]))


def _suits_stretching(given: Input, train: Split, size: tuple[int, int]) -> bool:
    """Whether padding would waste much of the input, as where portrait and landscape are mixed."""
    scales = size / statistics.image_sizes(train)
    filled = scales.min(axis=1) / scales.max(axis=1)  # also the inverse of the distortion
    is_turned = given.aug_rotate_degrees or given.aug_rand_quarter_turns
    if is_turned or given.tile_size or given.shorter_side:
        return False
    return bool(filled.mean() < 1 - _MOST_PADDING and np.percentile(filled, 5) >= 1 / _MOST_STRETCH)


def _warn_of_lost_objects(params: Params, train: Split) -> None:
    """Warns where the input is too small for the objects, or a limit too low for their number."""
    tile = params.input.tile_size
    counts = [tiling.most_objects(replace(record, ignored=()), tile) for record in train.records]
    small = dataset_warnings.too_small(tiling.as_crops(train, tile), params.input.size)
    for line in problems.summarise(small):
        log.warning(line)
    for key, advice in params.object_limits().items():
        limit = int(params.flattened()[key])
        if over := sum(count > limit for count in counts):
            where = " in a tile" if tile else ""
            crowded = f"{over} images have up to {max(counts)} objects{where}"
            log.warning("%s, and %s drops all past %d. %s", crowded, key, limit, advice)


def _backbone_keys(params: Params) -> tuple[str, ...]:
    return tuple(key for backbone in known_backbones(params) for key in backbone.weight_settings)


def pick(tree: dict[str, Any], keys: tuple[str, ...]) -> Values:
    """Those of the keys, each `section.name`, that a tree of settings has."""
    found = {}
    for key in keys:
        section, name = key.split(".")
        if name in tree.get(section, {}):
            found[key] = tree[section][name]
    return found

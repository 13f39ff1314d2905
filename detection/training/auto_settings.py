"""Replaces the settings' `auto` with what the data calls for. Only training data has a say."""

import math
from typing import Any

import numpy as np

from configs import durations
from configs.errors import InputError
from configs.messages import log
from configs.schema import Params
from dataloader import dataset_warnings, problems, statistics
from dataloader.records import Split
from modeling.metrics.coco import fitting_limit
from modeling.weights import published

# What the shapes and the meaning of trained weights depend on.
WEIGHT_KEYS = ("architecture.min_level", "architecture.max_level", "anchor.anchor_size")


def inherit(params: Params, earlier: dict[str, Any], keys: tuple[str, ...]) -> Params:
    """Takes those of `keys` that are `auto` from the settings tree of an earlier run."""
    values = {}
    for key, value in params.flattened().items():
        if key in keys and value == "auto":
            section, name = key.split(".")
            values[key] = earlier[section][name]
    return params.replace(values)


def from_start_weights(params: Params) -> Params:
    """A model that is fine-tuned keeps its pyramid, its anchors and its kind of ResNet."""
    path = params.train.checkpoint.path
    if not path or path == "imagenet" or not (stored := published.find(path)):
        return params
    earlier = stored.settings()
    if params.type == earlier["type"]:
        params = inherit(params, earlier, WEIGHT_KEYS)
    params = inherit(params, earlier, ("resnet.flavor",))
    if params.resnet.flavor != (flavor := earlier["resnet"]["flavor"]):
        raise InputError(
            f"The weights of {path} need resnet.flavor: {flavor}. Set it so, or to auto."
        )
    return params


def from_data(params: Params, train: Split) -> Params:
    """Everything but the lengths. `input.classes` must be resolved already."""
    classes = len(params.input.class_names)
    if params.architecture.num_classes not in ("auto", classes + 1):
        raise InputError(
            f"architecture.num_classes is {params.architecture.num_classes}, but {classes} classes "
            f"and the background make {classes + 1}. Set it to auto, or list input.classes."
        )
    params = _fill(params, {"input.output_size": statistics.input_size(train)})
    sides = statistics.object_sides(train, params.input.size)
    small, large = np.percentile(sides, [10, 98])
    params = _fill(params, {"architecture.min_level": 2 if small < 16 else 3})
    finest = int(params.architecture.min_level)
    params = _fill(params, {"anchor.anchor_size": round(np.clip(1.5 * small / 2**finest, 3, 6))})
    # The coarsest level's anchors come within a factor of 2 of the large objects.
    coarsest = math.ceil(math.log2(large / 2 / float(params.anchor.anchor_size)))
    busiest = max(len(record.objects) for record in train.records)
    # Assignment's time and memory grow with the limit, so crowded images go without mosaics.
    for_mosaics = min(4 * busiest, 100) if params.input.aug_mosaic else 0
    params = _fill(params, {
        "architecture.max_level": int(np.clip(coarsest, max(4, finest), 7)),
        "architecture.num_classes": classes + 1,
        "resnet.flavor": params.resnet_flavor,
        "input.max_num_instances": max(busiest, for_mosaics),
        **params.limits_for(fitting_limit(busiest)),
        "train.samples_per_epoch": len(train.records),
    })  # fmt: skip
    _check_fit(params, train, busiest)
    return params


def for_examples(params: Params, count: int) -> Params:
    """What any source of examples decides."""
    return _fill(params, {"train.samples_per_epoch": count})


def length_in_steps(params: Params) -> int | str:
    """`train.total_steps` as a number, unless it is in minutes."""
    length = params.train.total_steps
    if length == "auto":
        samples = int(params.train.samples_per_epoch)
        length = f"{np.clip(round(280 / math.sqrt(samples)), 12, 100)} epochs"
    return durations.in_steps(length, params.train.steps_per_epoch, 0)


def with_lengths(params: Params, total_steps: int) -> Params:
    """Every length and frequency in steps, but for those that go by the clock."""

    def steps(duration: int | str) -> int | str:
        return durations.in_steps(duration, params.train.steps_per_epoch, total_steps)

    train, rate = params.train, params.train.learning_rate
    return params.replace({
        "train.total_steps": total_steps,
        "input.aug_plain_ending": steps(params.input.aug_plain_ending),
        "train.log_every": steps(train.log_every),
        "train.checkpoint_every": steps(train.checkpoint_every),
        "train.unfreeze": [each.as_dict() | {"at": steps(each.at)} for each in train.unfreeze],
        "train.learning_rate.warmup_steps": steps(rate.warmup_steps),
        "train.learning_rate.decay_steps": steps(rate.decay_steps),
        "train.learning_rate.learning_rate_steps": [steps(at) for at in rate.learning_rate_steps],
        "eval.every": steps(params.eval.every),
        "summary.histograms_every": steps(params.summary.histograms_every),
    })  # fmt: skip


def _fill(params: Params, found: dict[str, Any]) -> Params:
    now = params.flattened()
    return params.replace({key: value for key, value in found.items() if now[key] == "auto"})


def _check_fit(params: Params, train: Split, busiest: int) -> None:
    for line in problems.summarise(dataset_warnings.too_small(train, params.input.size)):
        log.warning(line)
    for key, advice in params.object_limits().items():
        limit = int(params.flattened()[key])
        if over := sum(len(record.objects) > limit for record in train.records):
            log.warning(
                "%d images have up to %d objects, and %s drops all past %d. %s",
                *(over, busiest, key, limit, advice),
            )

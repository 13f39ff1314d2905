"""Counts a run's lengths and frequencies in steps."""

import math

import numpy as np

from configs import durations
from configs.schema import Params

_DURATIONS = (
    *("train.learning_rate.warmup_steps", "train.learning_rate.decay_steps", "train.log_every"),
    *("train.checkpoint_every", "eval.every", "summary.histograms_every", "input.aug_plain_ending"),
)


def default_epochs(samples: int) -> int:
    """The length that `train.total_steps: auto` stands for."""
    return int(np.clip(round(280 / math.sqrt(samples)), 12, 100))


def total(params: Params) -> int | str:
    """`train.total_steps` as a number, unless it is in minutes."""
    length = params.train.total_steps
    if length == "auto":
        length = f"{default_epochs(int(params.train.samples_per_epoch))} epochs"
    return durations.in_steps(length, params.train.steps_per_epoch, 0)


def in_steps(params: Params, total_steps: int) -> Params:
    """Every length and frequency in steps, except for those in minutes."""

    def steps(duration: int | str) -> int | str:
        return durations.in_steps(duration, params.train.steps_per_epoch, total_steps)

    now, drops = params.flattened(), "train.learning_rate.learning_rate_steps"
    lengths = {key: steps(now[key]) for key in _DURATIONS} | {drops: [*map(steps, now[drops])]}
    stages = [each.as_dict() | {"at": steps(each.at)} for each in params.train.unfreeze]
    return params.replace(lengths | {"train.total_steps": total_steps, "train.unfreeze": stages})


def plain_from(params: Params) -> float:
    """The position in the data at which `input.aug_plain_ending` starts."""
    train = params.train
    if not isinstance(train.total_steps, int):
        return math.inf
    step = train.total_steps - int(params.input.aug_plain_ending)
    return max(step, train.learning_rate.held_steps) * train.samples_per_step

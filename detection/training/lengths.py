"""Counts a run's lengths and frequencies in steps. A length in minutes takes a timed trial."""

import bisect
import contextlib
import logging
import math
import statistics
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from configs import section
from configs.errors import log
from configs.schema import Params
from dataloader.pipeline import Pipeline
from detection.devices.cluster import Cluster
from detection.evaluation.sources import Source
from detection.storage.run_folder import RunFolder
from detection.training.executor import Executor, build_model

_DURATIONS = (
    "train.learning_rate.warmup_steps",
    "train.learning_rate.decay_steps",
    "input.aug_plain_ending",
)
_PERIODS = "train.log_every", "train.checkpoint_every", "eval.every", "summary.histograms_every"
_MILESTONES = "train.learning_rate.learning_rate_steps"
_TRIAL_LENGTH = 10**6  # steps; so many that the trial stays at the start of its schedule
_SLOW_STEPS = 2  # the first steps optimise the graph and fill buffers
_MIN_TIMED_STEPS = 3
_TIMED_EVALUATION_BATCHES = 4
_EVALUATION_SHARE = 0.1  # of the time
_CHEAPEST_EVALUATION = 0.25  # the least that evaluating an image costs, relative to training on it


def default_epochs(samples: int) -> int:
    """The length that `train.total_steps: auto` stands for."""
    return int(np.clip(round(280 / math.sqrt(samples)), 12, 100))


def total(params: Params) -> int | str:
    """`train.total_steps` as a number, unless it is in minutes."""
    length = params.train.total_steps
    if length == "auto":
        length = f"{default_epochs(int(params.train.samples_per_epoch))} epochs"
    return section.duration_in_steps(length, params.train.steps_per_epoch, 0)


def time_limit(length: int | str) -> float:
    """The seconds that a run of this length is given. Steps and epochs set no limit."""
    if length == "auto":
        return math.inf
    amount, unit = section.parse_duration(length)
    return 60 * amount if unit == "minute" else math.inf


def in_steps(params: Params, total_steps: int) -> Params:
    """The settings with every length and frequency in steps, except for those in minutes."""

    lengths = params.train.steps_per_epoch, total_steps

    def steps(duration: int | str) -> int | str:
        return section.duration_in_steps(duration, *lengths)

    given = params.flattened()
    stages = [stage.as_dict() | {"at": steps(stage.at)} for stage in params.train.unfreeze]
    return params.replace({
        **{key: steps(given[key]) for key in _DURATIONS},
        **{key: section.period_in_steps(given[key], *lengths) for key in _PERIODS},
        _MILESTONES: [steps(milestone) for milestone in given[_MILESTONES]],
        "train.unfreeze": stages,
        "train.total_steps": total_steps,
    })  # fmt: skip


class _Costs(NamedTuple):
    """What the parts of a run take, in seconds."""

    step: float
    slow_start: float  # what the first steps take besides
    save: float
    evaluation: float = 0
    first_evaluation: float = 0  # what the first evaluation takes besides


def fit_to_time(params: Params, trial: Executor, longest: int | None = None) -> Params:
    """The settings with the most steps, up to `longest`, that fit into their minutes.

    Evaluations and saves count too.
    """
    limit = time_limit(params.train.total_steps)
    costs = _time_training(trial, limit, longest or math.inf)
    params, costs = _fit_evaluations(params, trial, costs, limit)

    def times_due(every: int | str, steps: int) -> int:
        amount, unit = section.parse_duration(every)
        if unit == "minute":
            return int(limit / 60 / amount)
        return (steps - 1) // int(amount) if amount else 0

    def seconds(steps: int) -> float:
        counted = in_steps(params, steps)
        evaluations = times_due(counted.eval.every, steps)
        # Most evaluations find a new best, and write a checkpoint and two copies of the model.
        saves = times_due(counted.train.checkpoint_every, steps) + 1.5 * evaluations
        evaluating = costs.first_evaluation + evaluations * costs.evaluation if evaluations else 0
        return costs.slow_start + steps * costs.step + saves * costs.save + evaluating

    steps = bisect.bisect(range(1, int(limit / costs.step) + 3), limit, key=seconds)
    steps = trial.cluster.broadcast(max(steps, 1))
    if longest and longest < steps:
        return in_steps(params, longest)
    log.info("At %.2f s a step, %s make %d steps.", costs.step, params.train.total_steps, steps)
    return in_steps(params, steps)


@contextlib.contextmanager
def trial_run(
    params: Params,
    source: Source,
    strategy: tf.distribute.Strategy,
    cluster: Cluster,
    is_resumed: bool,
) -> Iterator[Executor]:
    """An executor without hooks, whose model and folder are thrown away."""
    model = build_model(in_steps(params, _TRIAL_LENGTH), strategy)
    if not is_resumed:  # the starting weights of a resumed run may be gone
        level = log.level
        log.setLevel(logging.WARNING)  # the run itself reports what it restores
        try:
            model.make_restore_checkpoint_fn()(model.network)
        finally:
            log.setLevel(level)
    pipeline = Pipeline(source.train, params.seed, workers=int(params.input.workers))
    evaluated = source.evaluation_pipelines()
    with contextlib.closing(pipeline), RunFolder.scratch() as folder:
        yield Executor(model, strategy, pipeline, [], folder, cluster, evaluated=evaluated)


def _time_training(trial: Executor, limit: float, longest: float) -> _Costs:
    """Times steps for a fortieth of the run, from 2 to 20 seconds, and then one save."""
    wanted = min(max(2, limit / 40), 20, limit / 4)
    trial.trace()
    for _ in range(_SLOW_STEPS):
        trial.step()
    first_steps, times = trial.progress.step_seconds, list[float]()
    while trial.cluster.broadcast(
        len(times) < _MIN_TIMED_STEPS or (sum(times) < wanted and len(times) < longest / 40)
    ):
        before = trial.progress.step_seconds
        trial.step()
        times.append(trial.progress.step_seconds - before)
    usual = sorted(times)[: max(_MIN_TIMED_STEPS, round(0.9 * len(times)))]
    step = statistics.mean(usual)

    started = time.monotonic()
    trial.folder.checkpoints.save(trial.state())
    return _Costs(step, first_steps - _SLOW_STEPS * step, save=time.monotonic() - started)


def _fit_evaluations(
    params: Params, trial: Executor, costs: _Costs, limit: float
) -> tuple[Params, _Costs]:
    """Times evaluations, and spaces out those given in % if they would take too much of the run."""
    allowed, cluster = _EVALUATION_SHARE * limit, trial.cluster
    amount, unit = section.parse_duration(params.eval.every)
    images = sum(len(pipeline.examples) for pipeline in trial.evaluated.values())
    least = _CHEAPEST_EVALUATION * images * costs.step / params.train.samples_per_step
    if not amount or (unit == "%" and cluster.broadcast(least > allowed)):
        return params.replace({"eval.every": 0}), costs
    first, evaluation = _time_evaluation(trial)
    affordable = int(cluster.broadcast(max(0, allowed - first) / (evaluation + costs.save)))
    if unit == "%" and 100 / amount > affordable + 1:
        every = f"{100 / (affordable + 1):g}%" if affordable else 0
        params = params.replace({"eval.every": every})
    return params, costs._replace(evaluation=evaluation, first_evaluation=first)


def _time_evaluation(trial: Executor) -> tuple[float, float]:
    """The seconds that the first evaluation takes besides, and those of every evaluation."""
    pipelines = list(trial.evaluated.values())
    evaluator = trial.eval_step.evaluator(pipelines[0])
    if evaluator is None and not trial.params.eval.loss:
        return 0, 0
    batches = trial.eval_step.batches(pipelines[0], evaluator.needed_labels() if evaluator else ())
    times, clock = [], time.monotonic()
    for labels, outputs, _ in batches:
        if evaluator:
            evaluator.update(labels, outputs)
        times.append(time.monotonic() - clock)
        clock += times[-1]
        if len(times) == _TIMED_EVALUATION_BATCHES:
            break
    batch_size = trial.params.eval.batch_size
    count = sum(math.ceil(len(pipeline.examples) / batch_size) for pipeline in pipelines)
    batch = statistics.median(times[1:] or [0])
    return times[0] - batch, count * batch

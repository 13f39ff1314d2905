"""Turns a length in minutes into steps, by timing a few steps that are then undone."""

import bisect
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from configs import durations
from configs.messages import log
from configs.schema import Params
from dataloader.pipeline import Pipeline
from detection.steps.eval_step import EvalStep
from detection.storage.checkpoints import Checkpoints
from detection.training import auto_settings
from detection.training.executor import Executor


def fit_to_time(params: Params, trial: Executor, evaluated: list[Pipeline]) -> Params:
    """Resolves the lengths to the most steps that fit, with the evaluations and saves among them.

    Evaluations at a share of the run are made rarer where they would take over a tenth of it.
    """
    budget = 60 * durations.parse(params.train.total_steps).amount
    start = trial.state()
    trial.trace()
    first = _timed(trial.step) + _timed(trial.step)  # these optimise the graph and fill buffers
    times: list[float] = []
    while trial.team.broadcast(len(times) < 3 or sum(times) < min(max(3, budget / 15), 30)):
        times.append(_timed(trial.step))
    step = statistics.mean(sorted(times)[: max(3, round(0.9 * len(times)))])
    with tempfile.TemporaryDirectory() as scratch:
        save = _timed(lambda: Checkpoints(Path(scratch)).save(trial.state()))
    first_evaluation, evaluation = (
        _time_evaluation(trial, evaluated) if params.eval.every else (0, 0)
    )
    trial.set_state(start)

    amount, unit = durations.parse(params.eval.every)
    affordable = int(
        trial.team.broadcast(max(0, budget / 10 - first_evaluation) / (evaluation + save))
    )
    if unit == "%" and 100 / amount > affordable + 1:
        params = params.replace({"eval.every": f"{100 / (affordable + 1):g}%" if affordable else 0})

    def seconds(steps: int) -> float:
        def times_due(every: int | str) -> int:
            amount, unit = durations.parse(every)
            if unit == "minute":
                return int(budget / 60 / amount)
            return (steps - 1) // int(amount) if amount else 0

        lengths = auto_settings.with_lengths(params, steps)
        evaluations = times_due(lengths.eval.every)
        # Most evaluations find a new best, and write a checkpoint and two copies of the model.
        extra = evaluations * (evaluation + 1.5 * save) + bool(evaluations) * first_evaluation
        return first + (steps - 2) * step + extra + times_due(lengths.train.checkpoint_every) * save

    steps = max(1, bisect.bisect(range(1, int(budget / step) + 3), budget, key=seconds))
    steps = int(trial.team.broadcast(steps))
    log.info("At %.2f s a step, %s make %d steps.", step, params.train.total_steps, steps)
    return auto_settings.with_lengths(params, steps)


def _time_evaluation(trial: Executor, pipelines: list[Pipeline]) -> tuple[float, float]:
    """The first evaluation's warm-up time, and the time of each evaluation, in seconds."""
    eval_step = EvalStep(trial.model, trial.strategy)
    evaluator, batches = eval_step.evaluator(pipelines[0]), eval_step.batches(pipelines[0])
    if evaluator is None and not trial.params.eval.loss:
        return 0, 0
    times, clock = [], time.monotonic()
    for labels, outputs, _ in batches:
        if evaluator:
            evaluator.update(labels, outputs)
        times.append(time.monotonic() - clock)
        clock += times[-1]
        if len(times) == 5:
            break
    size = trial.params.eval.batch_size
    count = sum(-(-len(pipeline.examples) // size) for pipeline in pipelines)
    batch = statistics.median(times[1:] or [0])
    return times[0] - batch, count * batch


def _timed(action: Callable[[], object]) -> float:
    start = time.monotonic()
    action()
    return time.monotonic() - start

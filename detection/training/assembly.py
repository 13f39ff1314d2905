"""Puts a run together: the model under its strategy, the pipelines, the hooks and the executor."""

import math
from collections.abc import Sequence

import numpy as np
from pydantic_core import to_jsonable_python

from configs.errors import log, some_of
from configs.schema import Params
from dataloader.pipeline import Pipeline
from detection.devices import hardware
from detection.devices.cluster import Cluster
from detection.storage.checkpoints import State
from detection.storage.run_folder import RunFolder
from detection.training import lengths
from detection.training.executor import Executor, build_model
from detection.training.hooks import Every, Hook, faults, logs, selection, weights
from detection.training.resolve import Resolved
from modeling import optimizers
from modeling.variables import local_copy
from modeling.weights.restoration import Report

# What one step of Adam changes a pretrained kernel by, as a share of its size.
_GOOD_CHANGE, _RUINOUS_CHANGE = 0.0014, 0.01


def build_executor(
    run: Resolved,
    folder: RunFolder,
    cluster: Cluster,
    resumed: State | None,
    own_hooks: Sequence[Hook],
) -> Executor:
    """The executor of a new run, or of one that goes on from the checkpoint `resumed`."""
    params, source = run.params, run.source
    model = build_model(params, run.strategy)
    restored = None if resumed else model.make_restore_checkpoint_fn()(model.network)
    pipeline = Pipeline(source.train, params.seed, _plain_from(params), int(params.input.workers))
    hooks = _hooks(run, own_hooks, cluster.is_chief)
    identity = {
        "data": source.fingerprint,
        "asked_length": run.asked_length,
        # A script may have given NumPy's numbers as settings.
        "choice": to_jsonable_python(run.choice, fallback=lambda number: number.tolist()),
        "lineage": source.lineage.as_dict(),
    }
    evaluated = source.evaluation_pipelines()
    executor = Executor(model, run.strategy, pipeline, hooks, folder, cluster, identity, evaluated)
    if resumed:
        executor.set_state(resumed)
    else:
        _warn_of_poor_start(executor, restored)
    log.info("Training %s for %s, in %s", type(model).__name__, _describe(run), folder.name)
    return executor


def _plain_from(params: Params) -> int:
    """The position in the data at which `input.aug_plain_ending` starts."""
    train = params.train
    step = int(train.total_steps) - int(params.input.aug_plain_ending)
    return max(step, train.learning_rate.held_steps) * train.samples_per_step


def _hooks(run: Resolved, own: Sequence[Hook], is_chief: bool) -> list[Hook]:
    """The hooks in the order of their turns. Only the chief has those that write files."""
    params, manifest = run.params, run.source.manifest
    train, summary = params.train, params.summary
    hooks = [faults.SaveOnSignal(), faults.NonFiniteGuard(), logs.ProgressBar()]
    if math.isinf(lengths.time_limit(run.asked_length)):
        hooks.append(logs.Forecast())
    if is_chief:
        hooks.append(logs.Journal())
    if train.ema_decay:
        hooks.append(weights.MovingAverage())
    if train.unfreeze:
        hooks.append(weights.Unfreeze())
    hooks += [logs.LogLosses(train.log_every), selection.Evaluate(params.eval)]
    if is_chief and params.enable_summary:
        hooks += logs.summary_hooks(summary, is_detector=bool(manifest.task))
    if is_chief and summary.profile_steps:
        hooks.append(logs.Profile())
    if params.eval.keep_best:
        hooks.append(selection.EarlyStopping(params.eval))
    hooks += own
    if is_chief:
        hooks.append(selection.KeepBest(params.eval.keep_best, manifest))
        hooks.append(faults.Save(Every(train.checkpoint_every)))
    return hooks


def _describe(run: Resolved) -> str:
    params, train = run.params, run.params.train
    examples = "examples"
    if run.source.manifest.task:
        height, width = params.input.size
        examples = f"images at {width} x {height}"
    epochs = int(train.total_steps) / train.steps_per_epoch
    length = f"{train.total_steps} steps ({epochs:.1f} epochs)"
    devices = hardware.describe(params, run.strategy)
    return f"{length} of {train.samples_per_step} {examples}, on {devices}"


def _warn_of_poor_start(executor: Executor, report: Report | None) -> None:
    """Warns of settings with which a new run would go on without an error, and learn little."""
    train = executor.params.train
    fresh = set(report.missing + report.skipped) if report else set()
    frozen = [variable.name for variable in executor.train_step.freezer.frozen_at_first]
    if names := [name for name in frozen if name in fresh]:
        log.warning(
            "%d variables are frozen at random values, such as %s. To train them, narrow "
            "train.frozen_variable_prefix or set it to ''.",
            *(len(names), some_of(names[:1])),
        )
    rate, samples = train.learning_rate.init_learning_rate, train.samples_per_step
    if train.optimizer.type in ("sgd", "momentum") and rate / samples >= 0.01:
        log.warning(
            "A learning rate of %g is high for %d images a step. If the loss does not fall, set "
            "train.learning_rate.init_learning_rate to about %g.",
            *(rate, samples, 0.08 * samples / 64),
        )
    if report and isinstance(executor.train_step.optimizer, optimizers.Adam):
        _warn_of_small_kernels(executor, set(report.restored))
    warmup = train.learning_rate.warmup_steps
    if isinstance(warmup, int) and warmup > executor.total_steps:
        log.warning("The run ends within its warm-up. Lower train.learning_rate.warmup_steps.")


def _warn_of_small_kernels(executor: Executor, restored: set[str]) -> None:
    """Adam's steps are as long for small weights as for large ones.

    Batch norm hides a kernel's size, so it differs tenfold between weights that are equally good.
    """
    rates, step = executor.params.train.learning_rate, executor.train_step
    changes = [
        rates.init_learning_rate * step.optimizer.factor_of(variable.name) / size
        for variable in step.freezer.trained
        if variable.name in restored
        and variable.name.startswith("backbone/")
        and len(variable.shape) > 1
        if (size := np.std(local_copy(variable).numpy()))
    ]
    if changes and (change := np.median(changes)) > _RUINOUS_CHANGE:
        log.warning(
            "The backbone's weights are small for this learning rate: a step changes them by up to "
            "%.1f%%, so they will soon be lost. Set train.learning_rate.backbone_factor to %.1g.",
            *(100 * change, rates.backbone_factor * _GOOD_CHANGE / change),
        )

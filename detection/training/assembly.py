"""Puts a run together: the model under its strategy, the pipelines, the hooks and the executor."""

import logging
from collections.abc import Sequence

from configs import durations
from configs.errors import some_of
from configs.messages import log
from configs.schema import Params
from dataloader.labelled_images import LabelledImages
from dataloader.pipeline import Pipeline
from detection import settings
from detection.data.sources import Source
from detection.devices import hardware
from detection.devices.team import Team
from detection.hooks.average import MovingAverage
from detection.hooks.base import Hook
from detection.hooks.best import EarlyStopping, KeepBest
from detection.hooks.evaluate import Evaluate
from detection.hooks.faults import NonFiniteGuard, SaveOnSignal
from detection.hooks.journal import Journal, LogLosses
from detection.hooks.pictures import Pictures
from detection.hooks.progress_bar import ProgressBar
from detection.hooks.save import Save
from detection.hooks.tensorboard import Histograms, Profile, TensorBoard
from detection.hooks.unfreeze import Unfreeze
from detection.storage import resuming
from detection.storage.checkpoints import State
from detection.storage.run_folder import RunFolder
from detection.training import auto_settings, timing
from detection.training.executor import Executor
from modeling.base_model import TRAIN, Model
from modeling.weights.restoration import Report


class Assembly:
    """Takes settings that the data has resolved, and resolves the rest into `params`."""

    def __init__(
        self, params: Params, source: Source, folder: RunFolder, state: State | None, team: Team
    ) -> None:
        params = hardware.resolve(params, team.size)
        self._source, self._folder, self._state, self._team = source, folder, state, team
        self._strategy = team.strategy or hardware.build_strategy(params)
        earlier_batch = state.values["params"]["train"]["batch_size"] if state else None
        params = hardware.with_batches(params, self._strategy.num_replicas_in_sync, earlier_batch)
        self.data = source.fingerprint
        if team.size > 1:
            resuming.require_the_chiefs_run(params, self.data, team)
        self._on_images = isinstance(source.train, LabelledImages)
        self._evaluated = {name: Pipeline(each) for name, each in source.evaluated.items()}
        self._asked_length = params.train.total_steps
        steps = auto_settings.length_in_steps(params)
        if isinstance(steps, int):
            self.params = auto_settings.with_lengths(params, steps)
        elif state and state.values["asked_length"] == steps:  # the trial's findings stand
            earlier = state.values["params"]
            if durations.parse(params.eval.every).unit == "%":
                params = params.replace({"eval.every": earlier["eval"]["every"]})
            self.params = auto_settings.with_lengths(params, earlier["train"]["total_steps"])
        else:
            model, _ = self._model(auto_settings.with_lengths(params, 10**6), quiet=True)
            pipeline = Pipeline(source.train, params.seed)
            trial = Executor(model, self._strategy, pipeline, [], folder, team)
            self.params = timing.fit_to_time(params, trial, list(self._evaluated.values()))

    def executor(self, own_hooks: Sequence[Hook]) -> Executor:
        params = self.params
        model, restored = self._model(params)
        identity = {"data": self.data, "asked_length": self._asked_length}
        hooks = self._hooks(own_hooks)
        varied = int(params.train.total_steps) - int(params.input.aug_plain_ending)
        pipeline = Pipeline(self._source.train, params.seed, varied * params.train.samples_per_step)
        executor = Executor(
            model, self._strategy, pipeline, hooks, self._folder, self._team, identity
        )
        if self._state:
            executor.set_state(self._state)
        else:
            _warn_of_a_poor_start(executor, restored)
        examples = "examples"
        if self._on_images:
            examples = "images at {1} x {0}".format(*params.input.size)
        log.info(
            "Training %s for %d steps (%.1f epochs) of %d %s, on %s, in %s",
            *(type(model).__name__, params.train.total_steps),
            int(params.train.total_steps) / params.train.steps_per_epoch,
            *(params.train.samples_per_step, examples),
            *(hardware.describe(params, self._strategy), self._folder.name),
        )
        return executor

    def _model(self, params: Params, quiet: bool = False) -> tuple[Model, Report]:
        model = settings.model_class(params.type)(params)
        with self._strategy.scope():
            network = model.build_model(params, TRAIN)
        if self._state:
            return model, Report()
        level = log.level
        log.setLevel(logging.WARNING if quiet else level)
        try:
            return model, model.make_restore_checkpoint_fn()(network)
        finally:
            log.setLevel(level)

    def _hooks(self, own_hooks: Sequence[Hook]) -> list[Hook]:
        """In the order of their turns."""
        params, writes = self.params, self._team.is_chief
        evaluate = Evaluate(params.eval.every, self._evaluated, params.eval.at_start)
        hooks = [SaveOnSignal(), NonFiniteGuard(), ProgressBar(), *([Journal()] if writes else [])]
        if params.train.ema_decay:
            hooks.append(MovingAverage(params.train.ema_decay))
        if params.train.unfreeze:
            hooks.append(Unfreeze(params.train.unfreeze))
        hooks += [LogLosses(params.train.log_every), evaluate]
        if params.enable_summary and writes:
            board = TensorBoard()
            hooks += [
                board,
                *([Pictures(board, evaluate)] if self._on_images else []),
                Histograms(params.summary.histograms_every, board),
            ]
        if params.summary.profile_steps and writes:
            hooks.append(Profile(*params.summary.profile_steps))
        if params.eval.keep_best:
            hooks.append(EarlyStopping(params.eval.keep_best[0], params.eval.early_stopping))
        keep = KeepBest(params.eval.keep_best, evaluate, self._source.manifest)
        return [
            *hooks,
            *own_hooks,
            *([keep, Save(params.train.checkpoint_every)] if writes else []),
        ]


def _warn_of_a_poor_start(executor: Executor, report: Report | None) -> None:
    train = executor.params.train
    fresh = set(report.missing + report.skipped) if report else set()
    frozen = [each.name for each in executor.train_step.freezer.frozen_at_first]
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
    if int(train.learning_rate.warmup_steps) > int(train.total_steps):
        log.warning("The run ends within its warm-up. Lower train.learning_rate.warmup_steps.")

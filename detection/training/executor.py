"""The training loop. It knows `Model` and hooks, and nothing of boxes."""

import contextlib
import json
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from configs.errors import InputError, some_of
from dataloader.pipeline import Pipeline
from detection.devices import hardware
from detection.devices.team import Team
from detection.errors import Interrupted, TrainingError
from detection.hooks.base import Hook
from detection.steps.train_step import Outcome, TrainStep
from detection.storage.checkpoints import State
from detection.storage.run_folder import RunFolder
from detection.training.progress import Progress
from modeling.base_model import Model
from modeling.metrics.evaluator import Metrics
from modeling.variables import local, mismatches, variables_by_name, with_current_names


class Executor:
    """Trains a model:

        every hook begins
        until the last step, or until a hook stops the run:
            update the weights, until a hook is due or `iterations_per_loop` steps are made
            every hook that is due runs, in order
            if a step changed nothing, since a number was not finite: tell the hooks
        every hook ends

    Logging, evaluating, keeping the best model, saving and stopping early are all hooks.
    """

    def __init__(
        self,
        model: Model,
        strategy: tf.distribute.Strategy,
        pipeline: Pipeline,
        hooks: Sequence[Hook],
        folder: RunFolder,
        team: Team,
        identity: dict[str, Any] | None = None,  # saved, so that a resumed run can be checked
    ) -> None:
        self.model, self.params, self.strategy = model, model.params, strategy
        self.pipeline, self.folder, self._identity = pipeline, folder, identity or {}
        self.team, self.hooks = team, _by_name(hooks)
        self.progress = Progress()
        self.outcome: Outcome | None = None
        self.signal: int | None = None  # once set, the run saves and stops as soon as it can
        self.pinned_step: int | None = None  # whose checkpoint stays, however old
        # Inside this context the network has the weights to evaluate and to keep.
        self.final_weights: Callable[[], contextlib.AbstractContextManager[None]]
        self.final_weights = contextlib.nullcontext
        self._batches: Iterator[Any] | None = None
        self._saved = ""
        train = self.params.train
        with strategy.scope():
            self.train_step = TrainStep(model, strategy, [partial(h.in_step, self) for h in hooks])
            for hook in hooks:
                if hook.when:
                    hook.when.bind(train.steps_per_epoch, int(train.total_steps))
                hook.build(self)

    def run(self) -> None:
        try:
            self._each("begin")
            if not (self.progress.step or self.progress.metrics):
                self.progress.waiting_hooks = [n for n, hook in self.hooks.items() if hook.at_start]
            self._serve_hooks()  # a checkpoint may date from halfway through them
            self.trace()
            started = time.monotonic() - self.progress.seconds
            while steps := self._loop_length():
                self.check_signal()
                outcome = self.step(steps)
                seconds = (time.monotonic() - started) * self.team.is_chief
                self.progress.seconds = float(self.team.total([seconds])[0])
                if outcome.steps:
                    self.progress.waiting_hooks = list(self.hooks)
                    self._serve_hooks()
                if outcome.skipped:
                    self._each("skipped")
            self._each("end")
        except Interrupted as stop:
            self.save()
            stop.args = (
                f"{stop} Step {self.progress.step} is saved. "
                f"To resume, run the same command with --model_dir {self.folder.name}",
            )
            raise
        finally:
            self._each("close")
            self._batches = None

    @property
    def done(self) -> bool:
        progress = self.progress
        return progress.step >= int(self.params.train.total_steps) or bool(progress.stop_reason)

    def stop(self, reason: str) -> None:
        """Ends the run after this step. The closing summary gives the reason."""
        self.progress.stop_reason = reason

    def record(self, split: str, values: Metrics) -> None:
        """Sends values of this step to `metrics.jsonl`, TensorBoard and the terminal."""
        for hook in self.hooks.values():
            hook.record(self, split, values)

    def check_signal(self) -> None:
        """A hook that takes long calls this. When the run resumes, the hook has its turn again."""
        numbers = (signal.SIGINT, signal.SIGTERM)
        counts = self.team.total([int(self.signal == number) for number in numbers])
        if counts.any():
            raise Interrupted(numbers[counts.argmax()])

    def trace(self) -> None:
        """Builds the step's graph, which the first step would otherwise do."""
        if not self.done:
            self.train_step.function.get_concrete_function(self._next_batches(), tf.constant(1))

    def step(self, steps: int = 1) -> Outcome:
        """Makes that many updates, or fewer if one has to be skipped."""
        progress, started = self.progress, time.monotonic()
        samples = self.params.train.samples_per_step
        try:
            with self.pipeline.reporting_faults():
                outcome = self.outcome = self.train_step(self._next_batches(), steps)
        except (tf.errors.ResourceExhaustedError, MemoryError) as error:
            raise TrainingError(
                "Out of memory. Lower train.batch_size, and raise train.accumulate_steps to "
                "match; or lower input.output_size."
            ) from error
        except tf.errors.OpError as error:
            made = (
                int(self.train_step.optimizer.iterations.numpy()) - progress.step
                if steps > 1
                else 0
            )
            examples = self.examples_at(progress.position + made * samples)
            raise TrainingError(
                f"Step {progress.step + made + 1} failed on {examples}: {error.message}"
            ) from error
        progress.position += (outcome.steps + outcome.skipped) * samples
        progress.step_seconds += time.monotonic() - started
        if outcome.steps:
            progress.step += outcome.steps
            progress.values, progress.metrics = outcome.values, {}
        return outcome

    def examples_at(self, position: int) -> str:
        """Names the examples of the step that starts there."""
        positions = range(position, position + self.params.train.samples_per_step)
        return ", ".join(self.pipeline.examples.name(self.pipeline.row_at(p)) for p in positions)

    def save(self) -> None:
        """Writes a checkpoint, unless the last one is of this very state."""
        if not self.team.is_chief:
            return
        if (summary := self._summary()) != self._saved:
            self.folder.checkpoints.save(self.state())
            self._saved = summary
        self.folder.checkpoints.prune(self.params.train.keep_checkpoints, self.pinned_step)
        self.folder.flush()

    def state(self) -> State:
        arrays = {name: np.array(local(each).numpy()) for name, each in self._variables().items()}
        hooks = {name: hook.get_state() for name, hook in self.hooks.items()}
        values = {
            "progress": asdict(self.progress),
            "hooks": hooks,
            "params": self.params.as_dict(),
        }
        return State(arrays, json.loads(json.dumps(values | self._identity)))

    def set_state(self, state: State) -> None:
        """A hook that the state does not know starts afresh."""
        variables = self._variables()
        arrays = state.arrays
        for group in ("network/", "hooks/MovingAverage/"):
            arrays = with_current_names(arrays, self.model.network, group)
        if odd := [name for name in mismatches(variables, arrays) if not name.startswith("hooks/")]:
            raise InputError(
                f"The checkpoint does not fit this model and optimizer, in {some_of(odd, 3)}. "
                "Resume with the settings and code of the run, or give another --model_dir."
            )
        for name in variables.keys() & arrays.keys():
            variables[name].assign(arrays[name], read_value=False)
        values = json.loads(json.dumps(state.values))  # the state may be set again
        self.progress, self._batches = Progress(**values["progress"]), None
        for name in self.hooks.keys() & values["hooks"].keys():
            self.hooks[name].set_state(values["hooks"][name])
        self._saved = self._summary()

    def rewind(self, state: State) -> None:
        """Goes back to an earlier state of the run, but on in the data and in time."""
        now = self.progress
        self.set_state(state)
        self.progress.position, self.progress.seconds = now.position, now.seconds
        self.progress.step_seconds = now.step_seconds
        self._each("begin")
        self._serve_hooks()

    def _loop_length(self) -> int:
        """Steps until a hook is next due; 0 once the run is over. All workers agree on it."""
        train, step = self.params.train, self.progress.step
        ends = [hook.next_step(self) for hook in self.hooks.values()]
        end = min(
            int(train.total_steps), step + int(train.iterations_per_loop), *filter(None, ends)
        )
        steps, stops = self.team.total([(end - step) * self.team.is_chief, int(self.done)])
        if stops and not self.done:
            self.stop("another worker stopped it")
        return 0 if stops else int(steps)

    def _each(self, method: str) -> None:
        for hook in self.hooks.values():
            getattr(hook, method)(self)

    def _serve_hooks(self) -> None:
        waiting = self.progress.waiting_hooks
        while waiting:
            name = waiting.pop(0)
            try:
                if name in self.hooks and self.hooks[name].is_due(self):
                    self.hooks[name].run(self)
            except Interrupted:
                waiting.insert(0, name)
                raise

    def _next_batches(self) -> Iterator[Any]:
        if self._batches is None:
            dataset = partial(
                self.pipeline.training, int(self.params.train.batch_size), self.progress.position
            )
            self._batches = iter(hardware.distributed(dataset, self.strategy))
        return self._batches

    def _variables(self) -> dict[str, tf.Variable]:
        groups: dict[str, dict[Any, tf.Variable]] = {
            "network": variables_by_name(self.model.network),
            "optimizer": dict(enumerate(self.train_step.optimizer.variables)),
            "step": {"loss_scale": self.train_step.loss_scale},
            **{f"hooks/{name}": hook.variables() for name, hook in self.hooks.items()},
        }
        return {f"{group}/{k}": v for group, named in groups.items() for k, v in named.items()}

    def _summary(self) -> str:
        """All of the state that can change within one step."""
        progress = asdict(self.progress) | {"waiting_hooks": None}
        return json.dumps([progress, [hook.get_state() for hook in self.hooks.values()]])


def _by_name(hooks: Sequence[Hook]) -> dict[str, Hook]:
    """Names hooks by their class, so that each finds its state again if others come or go."""
    named, seen = {}, Counter[str]()
    for hook in hooks:
        name = type(hook).__name__
        seen[name] += 1
        named[name if seen[name] == 1 else f"{name}{seen[name]}"] = hook
    return named

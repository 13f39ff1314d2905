"""The base class of hooks, and the collection that gives them their turns."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, TypeAlias

from configs.errors import InputError
from detection.errors import Interrupted
from detection.hooks.triggers import Trigger
from detection.storage.checkpoints import numbered

Executor: TypeAlias = Any  # its module imports this one


class Hook:
    """Code that runs around the training step. Override what you need; usually that is `run`.

    `when` is a trigger such as `Every(100)`. Without one, `run` follows every loop of steps, which
    on a CPU is every step. After each loop, every hook has a turn: `observe`, `is_due`, and `run`
    if it is due. Checkpoints hold `self.state`, as JSON, and `variables()` under `state_key`, or
    else under the class's name. With several workers, a hook runs on each.
    """

    state_key: str | None = None
    when: Trigger | None = None
    at_start = False  # whether it also has a turn before the first step
    pinned_step: int | None = None  # a step whose checkpoint is never pruned
    _fired: bool | None = None  # the trigger's answer at the latest turn

    def __init__(self, when: Trigger | None = None) -> None:
        self.when = when

    @cached_property
    def state(self) -> dict[str, Any]:
        """JSON values that are saved with the run."""
        return {}

    def build(self, executor: Executor) -> None:
        """Creates variables. It is called once, in the strategy's scope, before any restoring."""

    def set_lengths(self, executor: Executor) -> None:
        """Tells the trigger the run's lengths: before `build`, and after `--minutes` finds them."""
        if self.when:
            self.when.bind(executor.params.train.steps_per_epoch, executor.total_steps)

    def begin(self, executor: Executor) -> None:
        """Called when training starts or resumes, and after a rollback."""

    def in_step(self, executor: Executor) -> None:
        """Traced into the step's graph, right after the weights are updated."""

    def observe(self, executor: Executor) -> None:
        """Called once a turn, before `is_due`, to update state. Overrides must call this one."""
        self._fired = self.when is not None and self.when.fires(executor.progress)

    def is_due(self, executor: Executor) -> bool:
        """Whether `run` should be called at this turn. Asking changes nothing."""
        if self.when and self._fired is None:  # no executor has it: a user's hook may wrap it
            return self.when.fires(executor.progress)
        return self.when is None or bool(self._fired)

    def run(self, executor: Executor) -> None:
        """Called after a step at which the hook is due."""

    def skipped(self, executor: Executor) -> None:
        """Called after a step that was skipped because a loss or gradient was not finite."""

    def record(self, executor: Executor, split: str, values: dict[str, Any]) -> None:
        """Receives the values that any hook gives to `executor.record`."""

    def end(self, executor: Executor) -> None:
        """Called after the last step of a run that finished."""

    def close(self, executor: Executor) -> None:
        """Releases resources, however the run ended."""

    def next_step(self, executor: Executor) -> int | None:
        """The step after which the hook is next due, if that is known. A loop ends there."""
        return self.when.next_step(executor.progress) if self.when else None

    def final_weights(self, executor: Executor) -> AbstractContextManager[None]:
        """A context that swaps in the weights to evaluate and to keep, such as an average."""
        return nullcontext()

    def variables(self) -> dict[str, Any]:
        """The `tf.Variable`s to save with the run, by name."""
        return {}

    def get_state(self) -> dict[str, Any]:
        """The JSON state of the hook and its trigger."""
        return {"own": self.state, "when": self.when.state if self.when else {}}

    def set_state(self, state: dict[str, Any]) -> None:
        """Restores what `get_state` returned."""
        self.state = state["own"]
        if self.when:
            self.when.state = state["when"]


class Hooks(dict[str, Hook]):
    """A run's hooks by their state keys, in the order of their turns."""

    def __init__(self, hooks: Sequence[Hook]) -> None:
        keys = [hook.state_key for hook in hooks if hook.state_key]
        classes = [type(hook).__name__ for hook in hooks if not hook.state_key]
        fallbacks = iter(numbered(keys + classes)[len(keys) :])
        for hook in hooks:
            if hook.state_key in self:
                raise InputError(f"Two hooks have the state_key '{hook.state_key}'. Change one.")
            self[hook.state_key or next(fallbacks)], hook._fired = hook, False

    def call(self, method: str, *arguments: Any) -> list[Any]:
        return [getattr(hook, method)(*arguments) for hook in self.values()]

    def serve(self, executor: Executor, keys: Iterable[str] = ()) -> None:
        """Gives a turn to the hooks that a checkpoint left waiting, and then to those of `keys`."""
        progress = executor.progress
        progress.waiting_hooks += keys
        while progress.waiting_hooks:
            key = progress.waiting_hooks.pop(0)
            due, progress.interrupted = progress.interrupted, False
            try:
                if key in self and not due:
                    self[key].observe(executor)
                    due = self[key].is_due(executor)
                if key in self and due:
                    self[key].run(executor)
            except Interrupted:
                progress.waiting_hooks.insert(0, key)
                progress.interrupted = bool(due)
                raise

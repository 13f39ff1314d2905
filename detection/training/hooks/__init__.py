"""All that happens around the training step: the base class of hooks, and their triggers."""

import abc
import statistics
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, TypeAlias

from configs import section
from configs.errors import InputError, Interrupted, some_of
from detection.storage.checkpoints import numbered
from modeling.metrics.evaluator import Metrics


@dataclass
class Progress:
    """Every checkpoint holds it, and hooks find it as `executor.progress`."""

    step: int = 0  # updates made
    position: int = 0  # examples drawn, including those of skipped steps
    seconds: float = 0.0  # wall-clock time from the first step to the latest
    step_seconds: float = 0.0  # the part of it spent in steps
    values: dict[str, float] = field(default_factory=dict)  # the latest step's losses
    metrics: dict[str, Metrics] = field(default_factory=dict)  # by set, if evaluated at this step
    stop_reason: str | None = None
    waiting_hooks: list[str] = field(default_factory=list)  # yet to have their turn at this step
    interrupted: bool = False  # whether a signal cut short the `run` of the first waiting hook


Mode = Literal["max", "min"]


class Trigger(abc.ABC):
    def __init__(self) -> None:
        self.state: dict[str, Any] = {}  # saved with its hook

    def bind(self, steps_per_epoch: float, total_steps: int) -> None:  # noqa: B027
        """Tells the trigger how long an epoch and the run are."""

    def next_step(self, progress: Progress) -> int | None:
        """The step at which it will fire next, where that can be known."""
        return None

    @abc.abstractmethod
    def fires(self, progress: Progress) -> bool:
        """Called once at each turn of its hook, so it may update `state`."""


class Every(Trigger):
    """Fires once a period: `100` steps, `"0.5 epochs"`, `"10 minutes"` or `"25%"` of the run."""

    def __init__(self, period: int | str) -> None:
        super().__init__()
        self._period, self._span = period, section.parse_duration(period)

    def bind(self, steps_per_epoch: float, total_steps: int) -> None:
        self._span = section.parse_duration(
            section.period_in_steps(self._period, steps_per_epoch, total_steps)
        )

    def next_step(self, progress: Progress) -> int | None:
        amount, unit = self._span
        return int(amount * (progress.step // amount + 1)) if amount and unit == "step" else None

    def fires(self, progress: Progress) -> bool:
        amount, unit = self._span
        if unit != "minute":
            return amount > 0 and progress.step % amount == 0
        # Whole periods are counted from the start, so that delays do not add up.
        periods = progress.seconds // (60 * amount)
        if periods > self.state.get("periods", 0):
            self.state = {"periods": periods, "step": progress.step}
        return self.state.get("step") == progress.step


class _OnMetric(Trigger):
    """Tracks the mean of a metric's `smoothing` latest values."""

    def __init__(
        self, metric: str = "AP", mode: Mode = "max", *, smoothing: int = 1, min_delta: float = 0.0
    ) -> None:
        super().__init__()
        self.metric, self._smoothing, self._min_delta = metric, smoothing, min_delta
        self.sign = {"max": 1, "min": -1}[mode]

    @property
    def value(self) -> float:
        """The metric, averaged over its `smoothing` latest values."""
        return float(statistics.mean(self.state["recent"]))

    def observe(self, progress: Progress) -> bool:
        """Records this step's value, once, and returns whether there is one."""
        value = metric_of(progress.metrics, self.metric) if progress.metrics else None
        if value is None:
            return False
        state = self.state
        if state.get("step") != progress.step:
            state["step"] = progress.step
            state["recent"] = [*state.get("recent", []), value][-self._smoothing :]
            if "best" not in state or self.sign * (self.value - state["best"]) > self._min_delta:
                state["best"], state["since_best"] = self.value, 0
            else:
                state["since_best"] += 1
        return True


class NewBest(_OnMetric):
    """Fires at an evaluation whose metric is the best so far."""

    def fires(self, progress: Progress) -> bool:
        return self.observe(progress) and self.state["since_best"] == 0


class NoGain(_OnMetric):
    """Fires after every `evaluations` evaluations in a row without a new best."""

    def __init__(
        self,
        evaluations: int,
        metric: str = "AP",
        mode: Mode = "max",
        *,
        smoothing: int = 1,
        min_delta: float = 0.0,
    ) -> None:
        super().__init__(metric, mode, smoothing=smoothing, min_delta=min_delta)
        self._evaluations = evaluations

    def fires(self, progress: Progress) -> bool:
        since = self.state["since_best"] if self.observe(progress) else 0
        return since > 0 and self._evaluations > 0 and since % self._evaluations == 0


def metric_of(metrics: dict[str, dict[str, Any]], name: str) -> float | None:
    """`AP` is that of the set `val`, and `other/AP` that of the set `other`."""
    split, _, key = name.rpartition("/")
    values = metrics.get(split or "val", {})
    if key not in values or isinstance(values[key], dict):
        known = [
            metric if set_name == "val" else f"{set_name}/{metric}"
            for set_name, set_metrics in metrics.items()
            for metric in set_metrics
        ]
        raise InputError(
            f"There is no metric '{name}', which eval.keep_best or a hook's trigger names. "
            f"Choose from: {some_of(known, 30)}. Losses need eval.loss: true."
        )
    return None if values[key] is None else float(values[key])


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
    _fired = False  # the trigger's answer at the latest turn

    def __init__(self, when: Trigger | None = None) -> None:
        self.when = when

    @cached_property
    def state(self) -> dict[str, Any]:
        """JSON values that are saved with the run."""
        return {}

    def build(self, executor: Executor) -> None:
        """Creates variables. It is called once, in the strategy's scope, before any restoring."""

    def begin(self, executor: Executor) -> None:
        """Called when training starts or resumes, and after a rollback."""

    def in_step(self, executor: Executor) -> None:
        """Traced into the step's graph, right after the weights are updated."""

    def observe(self, executor: Executor) -> None:
        """Called once a turn, before `is_due`, to update state. Overrides must call this one."""
        self._fired = self.when is not None and self.when.fires(executor.progress)

    def is_due(self, executor: Executor) -> bool:
        """Whether `run` should be called at this turn. Asking changes nothing."""
        return self.when is None or self._fired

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


class Hooks(dict[str, Hook]):
    """A run's hooks by their state keys, in the order of their turns."""

    def __init__(self, hooks: Sequence[Hook]) -> None:
        keys = [hook.state_key for hook in hooks if hook.state_key]
        classes = [type(hook).__name__ for hook in hooks if not hook.state_key]
        fallbacks = iter(numbered(keys + classes)[len(keys) :])
        for hook in hooks:
            if hook.state_key in self:
                raise InputError(f"Two hooks have the state_key '{hook.state_key}'. Change one.")
            self[hook.state_key or next(fallbacks)] = hook

    def call(self, method: str, *arguments: Any) -> list[Any]:
        return [getattr(hook, method)(*arguments) for hook in self.values()]

    def states(self) -> dict[str, Any]:
        """The JSON state of each hook and of its trigger."""
        return {
            key: {"own": hook.state, "when": hook.when.state if hook.when else {}}
            for key, hook in self.items()
        }

    def restore(self, states: dict[str, Any]) -> None:
        for key in self.keys() & states.keys():
            hook = self[key]
            hook.state = states[key]["own"]
            if hook.when:
                hook.when.state = states[key]["when"]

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

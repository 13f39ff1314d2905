"""When a hook is due: periodically, at a new best, or on a plateau."""

import abc
import statistics
from typing import Any, Literal

from configs import durations
from configs.errors import InputError, some_of
from detection.training.progress import Progress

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
        self._period, self._span = period, durations.parse(period)

    def bind(self, steps_per_epoch: float, total_steps: int) -> None:
        self._span = durations.parse(durations.in_steps(self._period, steps_per_epoch, total_steps))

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
        known = [k if s == "val" else f"{s}/{k}" for s, each in metrics.items() for k in each]
        raise InputError(
            f"There is no metric '{name}', which eval.keep_best or a hook's trigger names. "
            f"Choose from: {some_of(known, 30)}. Losses need eval.loss: true."
        )
    return None if values[key] is None else float(values[key])

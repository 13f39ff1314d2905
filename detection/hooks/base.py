"""What a hook is."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

from detection.hooks.triggers import Trigger

if TYPE_CHECKING:
    import tensorflow as tf

    from detection.training.executor import Executor


class Hook:
    """Override what you need; usually that is `run`.

    `when` is a trigger such as `Every(100)`. Without one, `run` follows every loop of steps, which
    on a CPU is every step. What must survive a restart goes into `self.state`, as JSON values, or
    into `variables()`. With several workers, a hook runs on each.
    """

    when: Trigger | None = None
    at_start = False  # whether it also has a turn before the first step

    def __init__(self, when: Trigger | None = None) -> None:
        self.when = when

    @cached_property
    def state(self) -> dict[str, Any]:
        return {}

    def build(self, executor: "Executor") -> None:
        """Once, in the strategy's scope and before any state is restored: creates variables."""

    def begin(self, executor: "Executor") -> None:
        """Training starts, resumes, or has gone back to a checkpoint."""

    def in_step(self, executor: "Executor") -> None:
        """Traced into the step's graph, right after the weights are updated."""

    def run(self, executor: "Executor") -> None:
        """After a step at which the hook is due."""

    def skipped(self, executor: "Executor") -> None:
        """After a step that changed nothing, since a number in it was not finite."""

    def record(self, executor: "Executor", split: str, values: dict[str, Any]) -> None:
        """Some hook has called `executor.record`."""

    def end(self, executor: "Executor") -> None:
        """After the last step of a run that finished."""

    def close(self, executor: "Executor") -> None:
        """However the run ended."""

    def is_due(self, executor: "Executor") -> bool:
        return self.when is None or self.when.fires(executor.progress)

    def next_step(self, executor: "Executor") -> int | None:
        """The step after which the hook is next due, if that is known: a loop ends there."""
        return self.when.next_step(executor.progress) if self.when else None

    def variables(self) -> "dict[str, tf.Variable]":
        return {}

    def get_state(self) -> dict[str, Any]:
        return {"own": self.state, "when": self.when.state if self.when else {}}

    def set_state(self, state: dict[str, Any]) -> None:
        self.state = state["own"]
        if self.when:
            self.when.state = state["when"]

"""Keeps a run alive through bad batches, and whole through signals."""

import signal
import threading
from typing import Any

from configs.messages import log
from detection.errors import TrainingError
from detection.hooks.base import Hook
from detection.storage.checkpoints import State
from detection.training.executor import Executor

_SKIPS_BEFORE_REWIND = 5
_MOST_REWINDS = 3  # without getting further than before


class NonFiniteGuard(Hook):
    """Names the examples of a skipped step. After several in a row, the weights are to blame."""

    def __init__(self) -> None:
        super().__init__()
        self.state = {"in_a_row": 0, "rewinds": 0, "trouble_at": -1}
        self._start: State | None = None

    def begin(self, executor: Executor) -> None:
        if executor.team.is_chief and not executor.folder.checkpoints.steps():
            self._start = self._start or executor.state()

    def run(self, executor: Executor) -> None:
        self.state["in_a_row"] = 0
        # It takes a good stretch past the trouble to show that a rewind has helped.
        if executor.progress.step > self.state["trouble_at"] + 100:
            self.state["rewinds"] = 0

    def skipped(self, executor: Executor) -> None:
        if executor.outcome and executor.outcome.overflowed:
            return  # how float16 finds its loss scale
        progress = executor.progress
        examples = executor.examples_at(progress.position - executor.params.train.samples_per_step)
        log.warning(
            "Skipped step %d: a loss or gradient is not finite on %s", progress.step + 1, examples
        )
        self.state["in_a_row"] += 1
        if self.state["in_a_row"] < _SKIPS_BEFORE_REWIND:
            return
        newest = executor.folder.checkpoints.newest() if executor.team.is_chief else None
        earlier = executor.team.chiefs_state(newest or self._start)
        if earlier is None or self.state["rewinds"] >= _MOST_REWINDS:
            raise TrainingError(
                f"The loss is still not finite after going back {self.state['rewinds']} times. "
                "Lower train.learning_rate.init_learning_rate, lengthen its warmup_steps, set "
                "train.gradient_clip_norm or architecture.precision=float32, and look at the "
                "examples named above."
            )
        log.warning("Going back to step %d, and on past those batches.", earlier.step)
        trouble_at = max(progress.step, self.state["trouble_at"])
        state = {"in_a_row": 0, "rewinds": self.state["rewinds"] + 1, "trouble_at": trouble_at}
        executor.rewind(earlier)
        self.state = state


class SaveOnSignal(Hook):
    """SIGINT and SIGTERM let the step finish and the run save. A second signal does not wait."""

    def __init__(self) -> None:
        super().__init__()
        self._before: dict[int, Any] = {}

    def begin(self, executor: Executor) -> None:
        def on_signal(number: int, _frame: object) -> None:
            executor.signal = number
            self.close(executor)

        if (
            not self._before
            and executor.signal is None
            and threading.current_thread() is threading.main_thread()
        ):
            numbers = (signal.SIGINT, signal.SIGTERM)
            self._before = {number: signal.signal(number, on_signal) for number in numbers}

    def close(self, executor: Executor) -> None:
        while self._before:
            signal.signal(*self._before.popitem())

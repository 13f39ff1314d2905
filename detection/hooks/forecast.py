"""Says, near the start of a run, how long it will take."""

import statistics

from configs.messages import log
from detection.hooks.base import Hook
from detection.training.executor import Executor

_SLOW_LOOPS, _TIMED_LOOPS = 2, 8
_WORTH_SAYING = 120  # seconds


class Forecast(Hook):
    """Times the first steps of a run whose length is in steps. Evaluations are not counted."""

    state_key = "Forecast"

    def __init__(self) -> None:
        self._marks = list[tuple[int, float]]()  # steps made, and the seconds that they took

    def is_due(self, executor: Executor) -> bool:
        return len(self._marks) < _SLOW_LOOPS + _TIMED_LOOPS

    def run(self, executor: Executor) -> None:
        self._marks.append((executor.progress.step, executor.progress.step_seconds))
        if self.is_due(executor):
            return
        steps, seconds = zip(*self._marks[_SLOW_LOOPS - 1 :], strict=True)
        if steps[-1] <= steps[0]:  # the run has rolled back
            return
        step = statistics.linear_regression(steps, seconds).slope
        if (left := step * (executor.total_steps - steps[-1])) >= _WORTH_SAYING:
            time = f"{left / 60:.0f} minutes" if left < 7200 else f"{left / 3600:.1f} hours"
            advice = "--minutes sets another length."
            log.info("At %.2f s a step, training will take about %s. %s", step, time, advice)

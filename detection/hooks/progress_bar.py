"""Shows how the run is going: a bar on a terminal, and plain lines elsewhere."""

import datetime
import math
import re
from typing import Any

import rich.progress

from configs.messages import log
from detection import terminal
from detection.hooks.base import Hook
from detection.training.executor import Executor


class ProgressBar(Hook):
    state_key = "ProgressBar"

    def __init__(self) -> None:
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=20),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=terminal.console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
            disable=not terminal.is_interactive(),
        )
        self._task = self._bar.add_task("starting")
        self._loss = self._step_time = math.nan  # running means
        self._printed_at = -math.inf

    def begin(self, executor: Executor) -> None:
        self._step_seconds = executor.progress.step_seconds
        self._first: tuple[int, float] | None = None
        if not self._bar.disable:
            self._bar.start()

    def run(self, executor: Executor) -> None:
        progress, train = executor.progress, executor.params.train
        total, steps = executor.total_steps, executor.outcome.steps if executor.outcome else 1
        took, self._step_seconds = progress.step_seconds - self._step_seconds, progress.step_seconds
        self._loss = _running(self._loss, progress.values["total_loss"])
        is_known = isinstance(train.total_steps, int)  # `--minutes` finds it after a few steps
        text = f"step {progress.step}/{total if is_known else '?'}  loss {self._loss:.3f}"
        if self._first is None:  # the first step is slow, and says nothing of the rest
            self._first = progress.step, progress.seconds
        else:
            self._step_time = _running(self._step_time, took / steps)
            overall = (progress.seconds - self._first[1]) / (progress.step - self._first[0])
            left = datetime.timedelta(seconds=round((total - progress.step) * overall))
            text += f"  {train.samples_per_step / self._step_time:.1f} images/s"
            text += f"  {left} left" if is_known else ""
        self._bar.update(self._task, description=text, completed=progress.step, total=total)
        is_time = progress.seconds >= self._printed_at + terminal.SECONDS_BETWEEN_LINES
        if self._bar.disable and (is_time or executor.done):
            self._printed_at = progress.seconds
            log.info(text)

    def record(self, executor: Executor, split: str, values: dict[str, Any]) -> None:
        numbers = {name: value for name, value in values.items() if isinstance(value, float)}
        if split != "train" and numbers:
            main = [name for name in numbers if re.fullmatch(r"(.*_)?AP(50)?|total_loss", name)]
            figures = "  ".join(f"{name} {numbers[name]:.3f}" for name in main or list(numbers)[:4])
            log.info("step %d  %s: %s", executor.progress.step, split, figures)

    def close(self, executor: Executor) -> None:
        if not self._bar.disable:
            self._bar.stop()


def _running(mean: float, value: float) -> float:
    return value if math.isnan(mean) else 0.9 * mean + 0.1 * value

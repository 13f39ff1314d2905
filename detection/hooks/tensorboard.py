"""Summaries for TensorBoard. One that fails gives a warning, and never ends the run."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

from configs.messages import log
from detection.hooks.base import Hook
from detection.hooks.triggers import Trigger
from detection.training.executor import Executor

_EVENT_FILES = "events.out.tfevents.*"


@contextlib.contextmanager
def _warning_on_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("A TensorBoard summary failed, and the run goes on: %s", error)


class EventWriter:
    """The run's event files, which the hooks that write summaries share."""

    _writer: tf.summary.SummaryWriter | None = None

    def open(self, folder: Path, sizes: dict[str, int]) -> None:
        """Truncates the files to `sizes`, so that no step is logged twice, and keeps it current."""
        self.close()
        self._folder, self._sizes = folder, sizes
        with _warning_on_failure():
            for path in list(folder.glob(_EVENT_FILES)):
                if path.name in sizes:
                    os.truncate(path, min(sizes[path.name], path.stat().st_size))
                else:
                    path.unlink()
            self._writer = tf.summary.create_file_writer(str(folder), max_queue=1000)

    @contextlib.contextmanager
    def at(self, step: int) -> Iterator[None]:
        """Inside this context, `tf.summary` writes to the files at that step."""
        writer = self._writer or tf.summary.create_noop_writer()
        with _warning_on_failure(), writer.as_default(step):
            yield
        with _warning_on_failure():
            self._sizes |= {f.name: f.stat().st_size for f in self._folder.glob(_EVENT_FILES)}

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            with _warning_on_failure():
                writer.close()


class SummaryHook(Hook):
    def __init__(self, writer: EventWriter, when: Trigger | None = None) -> None:
        self.writer, self.when = writer, when


class TensorBoard(SummaryHook):
    """Opens the writer, and writes every recorded number."""

    state_key = "TensorBoard"

    def begin(self, executor: Executor) -> None:
        self.writer.open(executor.folder.tensorboard, self.state.setdefault("sizes", {}))

    def record(self, executor: Executor, split: str, values: dict[str, Any]) -> None:
        with self.writer.at(executor.progress.step):
            for name, value in values.items():
                group = value if isinstance(value, dict) else {name: value}
                prefix = f"{split}_{name}" if isinstance(value, dict) else split
                for key, number in group.items():
                    if isinstance(number, int | float):
                        tf.summary.scalar(f"{prefix}/{key}", number)

    def close(self, executor: Executor) -> None:
        self.writer.close()


class Histograms(SummaryHook):
    state_key = "Histograms"

    def run(self, executor: Executor) -> None:
        gradients = executor.outcome.gradients if executor.outcome else {}
        with self.writer.at(executor.progress.step):
            for variable in executor.train_step.freezer.trained:
                name = variable.name.removesuffix(":0")
                tf.summary.histogram(f"weights/{name}", variable.numpy())
                if variable.name in gradients:
                    tf.summary.histogram(f"gradients/{name}", gradients[variable.name])


class Profile(Hook):
    """Profiles the steps from the first to the last of `summary.profile_steps`."""

    state_key, _running = "Profile", False

    def begin(self, executor: Executor) -> None:
        first, last = executor.params.summary.profile_steps or (0, 0)
        self._edges = first - 1, last
        self.run(executor)

    def next_step(self, executor: Executor) -> int | None:
        return next((step for step in self._edges if step > executor.progress.step), None)

    def run(self, executor: Executor) -> None:
        if executor.progress.step not in range(*self._edges):
            self.close(executor)
        elif not self._running:
            with _warning_on_failure():
                tf.profiler.experimental.start(str(executor.folder.tensorboard))
                self._running = True

    def close(self, executor: Executor) -> None:
        if self._running:
            self._running = False
            with _warning_on_failure():
                tf.profiler.experimental.stop()

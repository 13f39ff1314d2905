"""Summaries for TensorBoard. One that fails gives a warning, and never ends the run."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

from configs.messages import log
from detection.hooks.base import Hook
from detection.hooks.triggers import Every
from detection.training.executor import Executor


@contextlib.contextmanager
def _harmlessly() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("A TensorBoard summary failed, and the run goes on: %s", error)


class TensorBoard(Hook):
    """Writes every recorded number. Like `Journal`, it cuts its files back when the run resumes."""

    def __init__(self) -> None:
        super().__init__()
        self._writer: tf.summary.SummaryWriter | None = None

    def begin(self, executor: Executor) -> None:
        self.close(executor)
        self._folder = executor.folder.tensorboard
        with _harmlessly():
            sizes = self.state.setdefault("sizes", {})
            for path in self._files():
                if path.name in sizes:
                    os.truncate(path, min(sizes[path.name], path.stat().st_size))
                else:
                    path.unlink()
            self._writer = tf.summary.create_file_writer(str(self._folder), max_queue=1000)

    @contextlib.contextmanager
    def writing(self, executor: Executor) -> Iterator[None]:
        """Inside, `tf.summary` writes to the run at its present step."""
        writer = self._writer or tf.summary.create_noop_writer()
        with _harmlessly(), writer.as_default(executor.progress.step):
            yield
        with _harmlessly():
            self.state["sizes"] = {path.name: path.stat().st_size for path in self._files()}

    def record(self, executor: Executor, split: str, values: dict[str, Any]) -> None:
        with self.writing(executor):
            for name, value in values.items():
                group = value if isinstance(value, dict) else {name: value}
                prefix = f"{split}_{name}" if isinstance(value, dict) else split
                for key, number in group.items():
                    if isinstance(number, int | float):
                        tf.summary.scalar(f"{prefix}/{key}", number)

    def close(self, executor: Executor) -> None:
        writer, self._writer = self._writer, None
        if writer:
            with _harmlessly():
                writer.close()

    def _files(self) -> list[Path]:
        return sorted(self._folder.glob("events.out.tfevents.*"))


class Histograms(Hook):
    def __init__(self, every: int | str, board: TensorBoard) -> None:
        super().__init__(Every(every))
        self._board = board

    def run(self, executor: Executor) -> None:
        gradients = executor.outcome.gradients if executor.outcome else {}
        with self._board.writing(executor):
            for variable in executor.train_step.freezer.trained:
                name = variable.name.removesuffix(":0")
                tf.summary.histogram(f"weights/{name}", variable.numpy())
                if variable.name in gradients:
                    tf.summary.histogram(f"gradients/{name}", gradients[variable.name])


class Profile(Hook):
    """Profiles the steps from `first` to `last`."""

    def __init__(self, first: int, last: int) -> None:
        super().__init__()
        self._steps, self._running = range(first, last + 1), False

    def begin(self, executor: Executor) -> None:
        self.run(executor)

    def next_step(self, executor: Executor) -> int | None:
        edges = self._steps.start - 1, self._steps.stop - 1
        return next((step for step in edges if step > executor.progress.step), None)

    def run(self, executor: Executor) -> None:
        if executor.progress.step + 1 not in self._steps:
            self.close(executor)
        elif not self._running:
            with _harmlessly():
                tf.profiler.experimental.start(str(executor.folder.tensorboard))
                self._running = True

    def close(self, executor: Executor) -> None:
        if self._running:
            self._running = False
            with _harmlessly():
                tf.profiler.experimental.stop()

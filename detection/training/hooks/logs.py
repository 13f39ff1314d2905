"""Shows how a run is going: in `metrics.jsonl`, on the terminal and in TensorBoard.

A summary for TensorBoard that fails gives a warning, and the run goes on.
"""

import contextlib
import datetime
import math
import os
import re
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import rich.progress
import tensorflow as tf

from configs.errors import log
from configs.training import Summary
from detection import terminal
from detection.storage import files
from detection.training.executor import Executor
from detection.training.hooks import Every, Hook, Trigger
from detection_fields import detections, fields
from modeling.base_model import Model, task_of
from modeling.metrics.evaluator import Arrays

_SLOW_LOOPS, _TIMED_LOOPS = 2, 8  # the forecast skips the first and times the others
_SHORTEST_FORECAST = 120  # seconds
_EVENT_FILES = "events.out.tfevents.*"
_MIN_SCORE = 0.3  # of the detections that are drawn


class LogLosses(Hook):
    """Records the mean losses, and the speed, of the steps since it last did."""

    state_key = "LogLosses"

    def __init__(self, every: int | str) -> None:
        super().__init__(Every(every))
        self.state = {"sums": {}, "steps": 0, "step_seconds": 0.0}

    def next_step(self, executor: Executor) -> int | None:
        return super().next_step(executor) if executor.progress.step else 1

    def observe(self, executor: Executor) -> None:
        super().observe(executor)
        if outcome := executor.outcome:
            sums = self.state["sums"]
            totals = {name: value * outcome.steps for name, value in outcome.values.items()}
            for name, total in (totals | {"input_seconds": outcome.input_seconds}).items():
                sums[name] = sums.get(name, 0.0) + total
            self.state["steps"] += outcome.steps

    def is_due(self, executor: Executor) -> bool:
        return super().is_due(executor) or executor.progress.step == 1 or executor.done

    def run(self, executor: Executor) -> None:
        progress, sums, steps = executor.progress, self.state["sums"], self.state["steps"]
        seconds = progress.step_seconds - self.state["step_seconds"]
        self.state = {"sums": {}, "steps": 0, "step_seconds": progress.step_seconds}
        speed = {
            "learning_rate": progress.values["learning_rate"],
            "step_time": seconds / steps,
            "images_per_second": steps * executor.params.train.samples_per_step / seconds,
            "input_wait": sums.pop("input_seconds") / seconds,
        }
        executor.record("train", {name: total / steps for name, total in sums.items()} | speed)

    def end(self, executor: Executor) -> None:
        if self.state["steps"]:
            self.run(executor)


class Journal(Hook):
    """Writes `metrics.jsonl`. Resuming truncates it, so that no step is logged twice."""

    state_key = "Journal"

    def begin(self, executor: Executor) -> None:
        path = executor.folder.journal
        with files.writing(path):
            path.touch()
            self.state["bytes"] = min(self.state.get("bytes", 0), path.stat().st_size)
            os.truncate(path, self.state["bytes"])

    def record(self, executor: Executor, split: str, values: dict[str, Any]) -> None:
        progress, path = executor.progress, executor.folder.journal
        head = {"step": progress.step, "seconds": round(progress.seconds, 3), "split": split}
        with files.writing(path), path.open("ab") as file:
            self.state["bytes"] += file.write(f"{files.to_json(head | values)}\n".encode())


class ProgressBar(Hook):
    """Shows a bar on a terminal, and a line now and then elsewhere. Prints each evaluation."""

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
        self._loss = _running_mean(self._loss, progress.values["total_loss"])
        text = f"step {progress.step}/{total}  loss {self._loss:.3f}"
        if self._first is None:  # the first step is slow, and says nothing of the rest
            self._first = progress.step, progress.step_seconds
        else:
            self._step_time = _running_mean(self._step_time, took / steps)
            in_steps = (progress.step_seconds - self._first[1]) / (progress.step - self._first[0])
            in_hooks = (progress.seconds - progress.step_seconds) / progress.step
            seconds = (total - progress.step) * (in_steps + in_hooks)
            left = datetime.timedelta(seconds=round(seconds))
            text += f"  {train.samples_per_step / self._step_time:.1f} images/s  {left} left"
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


def _running_mean(mean: float, value: float) -> float:
    return value if math.isnan(mean) else 0.9 * mean + 0.1 * value


class Forecast(Hook):
    """Says how long the run will take, by its first steps. Evaluations are not counted."""

    state_key = "Forecast"

    def __init__(self) -> None:
        self._samples = list[tuple[int, float]]()  # steps made, and the seconds that they took

    def is_due(self, executor: Executor) -> bool:
        return len(self._samples) < _SLOW_LOOPS + _TIMED_LOOPS

    def run(self, executor: Executor) -> None:
        self._samples.append((executor.progress.step, executor.progress.step_seconds))
        if self.is_due(executor):
            return
        steps, seconds = zip(*self._samples[_SLOW_LOOPS - 1 :], strict=True)
        if steps[-1] <= steps[0]:  # the run has rolled back
            return
        step = statistics.linear_regression(steps, seconds).slope
        if (left := step * (executor.total_steps - steps[-1])) >= _SHORTEST_FORECAST:
            time = f"{left / 60:.0f} minutes" if left < 7200 else f"{left / 3600:.1f} hours"
            advice = "--minutes sets another length."
            log.info("At %.2f s a step, training will take about %s. %s", step, time, advice)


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
            for path in self._folder.glob(_EVENT_FILES):
                self._sizes[path.name] = path.stat().st_size

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            with _warning_on_failure():
                writer.close()


class SummaryHook(Hook):
    def __init__(self, writer: EventWriter, when: Trigger | None = None) -> None:
        self.writer, self.when = writer, when


def summary_hooks(settings: Summary, is_detector: bool) -> list[Hook]:
    """The hooks that write summaries, which share one writer."""
    writer = EventWriter()
    pictures = [Pictures(writer)] if is_detector else []
    return [TensorBoard(writer), *pictures, Histograms(writer, Every(settings.histograms_every))]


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
    """Writes histograms of the trained variables and their gradients."""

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

    state_key = "Profile"
    _running = False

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


class Pictures(SummaryHook):
    """Draws training inputs, and validation images with their truth beside the predictions."""

    state_key = "Pictures"

    def is_due(self, executor: Executor) -> bool:
        return bool(executor.progress.metrics and executor.params.eval.num_images_to_visualize)

    def run(self, executor: Executor) -> None:
        count, model = executor.params.eval.num_images_to_visualize, executor.model
        samples = executor.evaluation().samples
        with self.writer.at(executor.progress.step):
            batches = executor.pipeline.training(count, executor.progress.position)
            inputs = next(batches.as_numpy_iterator())
            _write_images("inputs", _drawn(model, inputs))
            pairs = [
                np.hstack(pair)
                for labels, outputs in samples
                if "num_detections" in outputs
                for pair in zip(_drawn(model, labels), _drawn(model, labels, outputs), strict=True)
            ]
            if pairs:
                _write_images("truth_and_predictions", pairs[:count])


def _write_images(name: str, pictures: list[np.ndarray]) -> None:
    # As one array: TensorFlow takes a list for int32, and scales that down to black.
    tf.summary.image(name, np.stack(pictures), max_outputs=len(pictures))


def _drawn(model: Model, labels: Arrays, outputs: Arrays | None = None) -> list[np.ndarray]:
    """A batch's images with the model's outputs, or else with their labels."""
    names, task = model.params.input.class_names, task_of(model)
    (count, limit), size = labels["valid"].shape, labels["images"].shape[1:3]
    truth = {field.name: labels[field.name] for field in fields.for_task(task)}
    truth |= {name: values / 255 for name, values in truth.items() if values.dtype == np.uint8}
    truth |= {"scores": labels["valid"], "classes": labels["classes"]}
    shown = outputs or truth | {"num_detections": np.full(count, limit)}
    unscaled = {"scale": np.ones((count, 2)), "image_size": np.tile(size, (count, 1))}
    found = detections.unbatch(unscaled, shown, [(n, n) for n in names], _MIN_SCORE, task)
    pairs = zip(labels["images"][..., :3], found, strict=True)
    return [np.asarray(detections.draw(*pair, names, with_scores=bool(outputs))) for pair in pairs]

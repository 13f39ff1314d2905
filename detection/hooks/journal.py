"""Averages the losses, and writes all that is recorded to `metrics.jsonl`."""

import os
from typing import Any

from detection.hooks.base import Hook
from detection.hooks.triggers import Every
from detection.storage import files
from detection.training.executor import Executor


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
    """Resuming truncates the file to its length at the checkpoint, so no step is logged twice."""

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

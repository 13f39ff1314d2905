"""Lets frozen variables start to train partway through the run."""

from configs import durations
from configs.messages import log
from detection.hooks.base import Hook
from detection.training.executor import Executor


class Unfreeze(Hook):
    state_key = "Unfreeze"

    def __init__(self) -> None:
        self.state = {"reached": [], "rate_factor": 1.0}

    def begin(self, executor: Executor) -> None:
        self._apply(executor)
        self.run(executor)

    def next_step(self, executor: Executor) -> int | None:
        steps = (stage.at for stage in executor.params.train.unfreeze if isinstance(stage.at, int))
        return min((step for step in steps if step > executor.progress.step), default=None)

    def run(self, executor: Executor) -> None:
        progress, schedule = executor.progress, executor.model.learning_rate
        for index, stage in enumerate(executor.params.train.unfreeze):
            amount, unit = durations.parse(stage.at)
            now = progress.seconds / 60 if unit == "minute" else progress.step
            if now < amount or index in self.state["reached"] or executor.done:
                continue
            self.state["reached"].append(index)
            if stage.learning_rate:
                # During the warm-up, the stage's rate applies to the end of the warm-up.
                warmup = int(executor.params.train.learning_rate.warmup_steps)
                planned = float(schedule(max(progress.step, warmup)))
                self.state["rate_factor"] *= stage.learning_rate / planned if planned else 1
            self._apply(executor)
            step, count = progress.step, len(executor.train_step.freezer.trained)
            log.info("step %d  unfroze '%s': %d variables train", step, stage.variables, count)

    def _apply(self, executor: Executor) -> None:
        executor.train_step.freezer.set_stages(self.state["reached"])
        executor.model.learning_rate.factor = self.state["rate_factor"]
        executor.train_step.retrace()

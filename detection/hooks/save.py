"""Saves the run every so often."""

from detection.hooks.base import Hook
from detection.hooks.triggers import Every
from detection.training.executor import Executor


class Save(Hook):
    def __init__(self, every: int | str) -> None:
        super().__init__(Every(every))

    def run(self, executor: Executor) -> None:
        executor.save()

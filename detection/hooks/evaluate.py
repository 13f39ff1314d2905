"""Evaluates the model on each named set."""

import json

from configs.messages import log
from dataloader.pipeline import Pipeline
from detection.hooks.base import Hook
from detection.hooks.triggers import Every, metric_of
from detection.steps.eval_step import EvalStep
from detection.storage import files
from detection.training.executor import Executor
from modeling.metrics.evaluator import Evaluation


class Evaluate(Hook):
    """Puts the metrics into `progress.metrics`, where later hooks and their triggers find them."""

    def __init__(self, every: int | str, sets: dict[str, Pipeline], at_start: bool) -> None:
        super().__init__(Every(every))
        self._sets, self.at_start = sets, at_start
        self._latest: Evaluation | None = None

    def build(self, executor: Executor) -> None:
        self._eval_step = EvalStep(executor.model, executor.strategy)
        names = {}
        for name, pipeline in self._sets.items():
            evaluator = self._eval_step.evaluator(pipeline)
            if evaluator is None or (known := evaluator.metric_names()) is None:
                return
            names[name] = dict.fromkeys(known)
        settings = executor.params.eval
        for best in settings.keep_best:  # a typo should not wait for the first evaluation
            if not (settings.loss and best.metric.endswith("loss")):
                metric_of(names, best.metric)

    def begin(self, executor: Executor) -> None:
        self._latest = None
        if executor.progress.metrics and executor.team.size > 1:
            self.of_this_step(executor)  # the chief alone could not redo it later

    def is_due(self, executor: Executor) -> bool:
        self._latest = None
        return super().is_due(executor) or executor.done or not executor.progress.step

    def run(self, executor: Executor) -> None:
        results = {name: self._evaluate(executor, name) for name in self._sets}
        self._latest = results["val"]
        metrics = {name: each.metrics for name, each in results.items() if each.metrics}
        executor.progress.metrics = json.loads(files.to_json(metrics))
        for name, values in executor.progress.metrics.items():
            executor.record(name, values)
        for row in self._latest.shown:
            width = max(map(len, row))
            log.info("\n".join(f"  {key.ljust(width)}  {text}" for key, text in row.items()))

    def end(self, executor: Executor) -> None:
        if not executor.progress.metrics:  # a later hook has stopped the run
            self.run(executor)

    def of_this_step(self, executor: Executor) -> Evaluation:
        """The whole result on `val`. A checkpoint holds only its metrics, so it may be redone."""
        self._latest = self._latest or self._evaluate(executor, "val")
        return self._latest

    def _evaluate(self, executor: Executor, name: str) -> Evaluation:
        with executor.final_weights():
            return self._eval_step.evaluate(self._sets[name], executor.check_signal)

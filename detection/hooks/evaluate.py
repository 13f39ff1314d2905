"""Evaluates the model on each named set."""

import json

from configs import training
from configs.messages import log
from detection.hooks.base import Hook
from detection.hooks.triggers import Every, metric_of
from detection.storage import files
from detection.training.executor import Executor


class Evaluate(Hook):
    """Puts the metrics into `progress.metrics`, where later hooks and their triggers find them."""

    state_key = "Evaluate"

    def __init__(self, settings: training.Eval) -> None:
        super().__init__(Every(settings.every))
        self._settings, self.at_start = settings, settings.at_start

    def set_lengths(self, executor: Executor) -> None:
        if executor.params.eval.every != self._settings.every:  # timing may space evaluations out
            self.when, self._settings = Every(executor.params.eval.every), executor.params.eval
        super().set_lengths(executor)

    def build(self, executor: Executor) -> None:
        names = {}
        for name, pipeline in executor.evaluated.items():
            evaluator = executor.eval_step.evaluator(pipeline)
            if evaluator is None or (known := evaluator.metric_names()) is None:
                return
            names[name] = dict.fromkeys(known)
        for best in self._settings.keep_best:  # a typo should not wait for the first evaluation
            if not (self._settings.loss and best.metric.endswith("loss")):
                metric_of(names, best.metric)

    def begin(self, executor: Executor) -> None:
        if executor.progress.metrics and executor.team.size > 1:
            executor.evaluation()  # the chief may need it later, and cannot compute it alone

    def is_due(self, executor: Executor) -> bool:
        return super().is_due(executor) or executor.done or not executor.progress.step

    def run(self, executor: Executor) -> None:
        results = {name: executor.evaluation(name) for name in executor.evaluated}
        metrics = {name: each.metrics for name, each in results.items() if each.metrics}
        executor.progress.metrics = json.loads(files.to_json(metrics))
        for name, values in executor.progress.metrics.items():
            executor.record(name, values)
        for row in results["val"].shown:
            width = max(map(len, row))
            log.info("\n".join(f"  {key.ljust(width)}  {text}" for key, text in row.items()))

    def end(self, executor: Executor) -> None:
        if not executor.progress.metrics:  # a later hook has stopped the run
            self.run(executor)

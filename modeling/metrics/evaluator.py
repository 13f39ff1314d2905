"""What the executor asks of an evaluator."""

import abc
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]
Metrics = dict[str, Any]
# Thresholds, each with its precision, which is higher than that of any lower threshold.
Precisions = list[tuple[float, float]]


class Evaluator(abc.ABC):
    """Computes metrics on the host: `reset` once, `update` for each batch, and then `result`."""

    @abc.abstractmethod
    def reset(self, truth: Any) -> None:
        """Starts an evaluation. For a detector, `truth` is the split as a COCO dictionary."""

    @abc.abstractmethod
    def update(self, labels: Arrays, outputs: Arrays) -> None:
        """Takes a batch from `post_processing`. Each `labels["row"]` comes once."""

    @abc.abstractmethod
    def result(self) -> Metrics:
        """Numbers by name. None stands for a metric that the data does not define."""

    def needed_labels(self) -> Collection[str] | None:
        """The keys of `labels` that `update` reads, or None for all. Only these are gathered."""
        return None

    def metric_names(self) -> list[str] | None:
        """The keys that `result` will have, if known after `reset`: a typo then fails early."""
        return None

    def predictions(self) -> list[Any] | None:
        """What goes into `predictions.json`, if anything."""
        return None

    def shown(self) -> list[dict[str, str]]:
        """A few predictions beside their truth, as rows of text, for the terminal and report."""
        return []

    def best_threshold(self) -> float | None:
        """For a detector, what becomes its default `min_score`."""
        return None

    def precisions(self) -> list[Precisions] | None:
        """For a detector, what `min_precision` takes each class's threshold from."""
        return None


@dataclass(frozen=True)
class Evaluation:
    """The result of evaluating a model on one data set."""

    metrics: Metrics
    evaluator: Evaluator | None  # which has seen the whole set
    samples: list[tuple[Arrays, Arrays]]  # labels and outputs of the first batches, to look at

    @property
    def predictions(self) -> list[Any] | None:
        return self.evaluator.predictions() if self.evaluator else None

    @cached_property
    def best_threshold(self) -> float | None:
        return self.evaluator.best_threshold() if self.evaluator else None

    @property
    def precisions(self) -> list[Precisions] | None:
        return self.evaluator.precisions() if self.evaluator else None

    @property
    def shown(self) -> list[dict[str, str]]:
        return self.evaluator.shown() if self.evaluator else []

"""What the executor asks of an evaluator."""

import abc
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]
Metrics = dict[str, Any]


class Evaluator(abc.ABC):
    @abc.abstractmethod
    def reset(self, truth: Any) -> None:
        """Starts an evaluation. For a detector, `truth` is the split as a COCO dictionary."""

    @abc.abstractmethod
    def update(self, labels: Arrays, outputs: Arrays) -> None:
        """Takes a batch from `post_processing`. Each `labels["row"]` comes once."""

    @abc.abstractmethod
    def result(self) -> Metrics:
        """Numbers by name. None stands for a metric that the data does not define."""

    def metric_names(self) -> list[str] | None:
        """The keys that `result` will have, if known after `reset`: a typo then fails early."""
        return None

    def predictions(self) -> list[Any] | None:
        """What goes into `predictions.json`, if anything."""
        return None

"""An exponential moving average of the weights."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from detection.hooks.base import Hook
from detection.training.executor import Executor
from modeling.variables import local


class MovingAverage(Hook):
    """Evaluation and the stored models get the average, while training goes on from the weights."""

    state_key = "MovingAverage"

    def build(self, executor: Executor) -> None:
        changing = executor.train_step.freezer.ever_changing
        floats = [each for each in changing if each.dtype.is_floating]
        self._pairs = [(each, tf.Variable(local(each).numpy(), trainable=False)) for each in floats]

    def variables(self) -> dict[str, tf.Variable]:
        return {weight.name: average for weight, average in self._pairs}

    def begin(self, executor: Executor) -> None:
        if not self.state:  # new to the run, which may have been resumed since `build`
            for weight, average in self._pairs:
                average.assign(local(weight).numpy())
            self.state = {"started": True}

    def in_step(self, executor: Executor) -> None:
        # The warm-up of `tf.train.ExponentialMovingAverage`, which soon forgets the first weights.
        updates = tf.cast(executor.train_step.optimizer.iterations, tf.float32)
        share = 1 - tf.minimum(executor.params.train.ema_decay, (1 + updates) / (10 + updates))
        for weight, average in self._pairs:
            average.assign_add(share * (local(weight).read_value() - average))

    @contextlib.contextmanager
    def final_weights(self, executor: Executor) -> Iterator[None]:
        raw = [local(weight).numpy() for weight, _ in self._pairs]
        for weight, average in self._pairs:
            weight.assign(average.numpy(), read_value=False)  # a read would need all workers
        try:
            yield
        finally:
            for (weight, _), value in zip(self._pairs, raw, strict=True):
                weight.assign(value, read_value=False)

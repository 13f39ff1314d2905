"""Learning-rate schedules, each after a linear warm-up."""

import math
from typing import Any

import tensorflow as tf
import tf_keras

from configs import durations
from configs.errors import InputError
from configs.training import LearningRate


class Schedule(tf_keras.optimizers.schedules.LearningRateSchedule):
    def __init__(self, total_steps: int | str, settings: LearningRate) -> None:
        self._total_steps, self._settings = total_steps, settings
        self.factor = 1.0  # read when a step is traced; unfreezing at a new rate changes it

    def __call__(self, step: tf.Tensor | int) -> tf.Tensor:
        step = tf.cast(step, tf.float32)
        settings = self._settings
        first, peak = settings.warmup_learning_rate, settings.init_learning_rate
        floor = settings.min_learning_rate
        warmup = self._steps(settings.warmup_steps)

        rate = peak
        if settings.type == "cosine":
            progress = (step - warmup) / max(1, self._steps(self._total_steps) - warmup)
            rate = floor + (peak - floor) * (1 + tf.cos(math.pi * tf.minimum(progress, 1))) / 2
        elif settings.type == "exponential":
            periods = (step - warmup) / self._steps(settings.decay_steps)
            periods = tf.floor(periods) if settings.staircase else periods
            rate = tf.maximum(peak * settings.decay_rate**periods, floor)
        rate = tf.where(step < warmup, first + (peak - first) * step / max(1, warmup), rate)
        if settings.type == "step":
            drops = zip(settings.learning_rate_steps, settings.learning_rate_levels, strict=True)
            for start, level in drops:
                rate = tf.where(step >= self._steps(start), level, rate)
        return rate * self.factor

    def get_config(self) -> dict[str, Any]:
        return {"total_steps": self._total_steps, "settings": self._settings.as_dict()}

    def _steps(self, length: int | str) -> int:
        if isinstance(length, int):
            return length
        if length != "auto" and durations.parse(length).unit == "%":
            return int(durations.in_steps(length, 0, self._steps(self._total_steps)))
        raise InputError(
            f"The schedule cannot count '{length}' without the data. Give train.total_steps and "
            "train.learning_rate in steps, or let detection.train count them."
        )


learning_rate_generator = Schedule  # the Model Garden's name for it

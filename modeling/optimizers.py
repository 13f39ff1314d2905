"""The optimizer factory, and the learning-rate schedules, each after a linear warm-up."""

import contextlib
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
import tf_keras

from configs import section
from configs.errors import InputError
from configs.training import OPTIMIZER_OPTIONS, LearningRate, Train
from modeling import private_api

_MUON_MOMENTUM = 0.9
_MUON_STEP = 0.4  # the root mean square of an update, relative to the learning rate


class Schedule(tf_keras.optimizers.schedules.LearningRateSchedule):
    def __init__(self, total_steps: int | str, settings: LearningRate) -> None:
        self._total_steps, self._settings = total_steps, settings
        self.factor = 1.0  # read when a step is traced; unfreezing at a new rate changes it

    def __call__(self, step: tf.Tensor | int) -> tf.Tensor:
        settings = self._settings
        held, total, warmup, period, *drops = tf.unstack(self._lengths())
        first, peak = settings.warmup_learning_rate, settings.init_learning_rate
        floor = settings.min_learning_rate
        step = tf.nn.relu(tf.cast(step, tf.float32) - held)
        divide = tf.math.divide_no_nan  # a plain division by a constant would round differently

        rate = peak
        if settings.type == "cosine":
            progress = divide(step - warmup, tf.maximum(1.0, total - held - warmup))
            rate = floor + (peak - floor) * (1 + tf.cos(math.pi * tf.minimum(progress, 1))) / 2
        elif settings.type == "exponential":
            periods = divide(step - warmup, period)
            periods = tf.floor(periods) if settings.staircase else periods
            rate = tf.maximum(peak * settings.decay_rate**periods, floor)
        rate = tf.where(step < warmup, first + divide((peak - first) * step, warmup), rate)
        if settings.type == "step":
            for start, level in zip(drops, settings.learning_rate_levels, strict=True):
                rate = tf.where(step >= tf.maximum(start - held, tf.sign(start)), level, rate)
        return rate * self.factor

    def get_config(self) -> dict[str, Any]:
        return {"total_steps": self._total_steps, "settings": self._settings.as_dict()}

    def _lengths(self) -> tf.Tensor:
        """The held steps, the total, the warm-up, the decay's period and the drops, in steps."""
        settings = self._settings
        total = self._total_steps if settings.type == "cosine" else 0
        period = settings.decay_steps if settings.type == "exponential" else 0
        drops = [step if settings.type == "step" else 0 for step in settings.learning_rate_steps]
        lengths = settings.held_steps, total, settings.warmup_steps, period, *drops
        return tf.constant([self._steps(length) for length in lengths], tf.float32)

    def _steps(self, length: int | str) -> int:
        if isinstance(length, int):
            return length
        if length != "auto" and section.parse_duration(length).unit == "%":
            return int(section.duration_in_steps(length, 0, self._steps(self._total_steps)))
        raise InputError(
            f"The schedule cannot count '{length}' without the data. Give train.total_steps and "
            "train.learning_rate in steps, or let detection.train count them."
        )


learning_rate_generator = Schedule  # the Model Garden's name for it


class Adam(tf_keras.optimizers.Adam):
    """Keras's Adam in one fused kernel. Its own dozen passes over a weight are slow on a CPU."""

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable) -> None:
        if self.amsgrad or isinstance(gradient, tf.IndexedSlices):
            super().update_step(gradient, variable)
            return
        momentum, velocity = private_api.adam_moments(self, variable)
        step = tf.cast(self.iterations + 1, variable.dtype)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=momentum.handle,
            v=velocity.handle,
            beta1_power=self.beta_1**step,
            beta2_power=self.beta_2**step,
            lr=tf.cast(self.learning_rate, variable.dtype),
            beta1=self.beta_1,
            beta2=self.beta_2,
            epsilon=self.epsilon,
            grad=gradient,
        )


class Muon(Adam):
    """Adam, but with Muon's update (Jordan et al., 2024) for the kernels that `takes` by name.

    That is Nesterov momentum whose singular values are all made about 1, so that a layer learns in
    every direction at once. It is scaled to the size of Adam's steps, and shares their rate.
    """

    takes: Callable[[str], bool]

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable) -> None:
        if len(variable.shape) < 2 or not self.takes(_own_name(variable)):
            super().update_step(gradient, variable)
            return
        average, _ = private_api.adam_moments(self, variable)
        momentum = _MUON_MOMENTUM * average + (1 - _MUON_MOMENTUM) * gradient
        average.assign(momentum, read_value=False)
        ahead = _MUON_MOMENTUM * momentum + (1 - _MUON_MOMENTUM) * gradient
        update = orthogonalized(tf.reshape(ahead, [-1, variable.shape[-1]]))
        rate = _MUON_STEP * math.sqrt(max(update.shape)) * self.learning_rate
        variable.assign_sub(rate * tf.reshape(update, variable.shape), read_value=False)


def orthogonalized(matrix: tf.Tensor) -> tf.Tensor:
    """The matrix with its singular values near 1, by five quintic Newton-Schulz iterations."""
    if matrix.shape[0] < matrix.shape[1]:
        return tf.transpose(orthogonalized(tf.transpose(matrix)))
    matrix, identity = tf.math.l2_normalize(matrix, epsilon=1e-24), tf.eye(matrix.shape[1])
    for _ in range(5):
        gram = tf.matmul(matrix, matrix, transpose_a=True)
        matrix @= 3.4445 * identity - 4.7750 * gram + 2.0315 * gram @ gram
    return matrix


class _ByVariable(private_api.PerVariableDecay):
    """Mixed into any optimizer, it chooses each variable's learning rate and decay by its name."""

    factor_of: Callable[[str], float]
    decays: Callable[[str], bool]
    _factor = 1.0

    @property
    def learning_rate(self) -> tf.Tensor:
        rate = super().learning_rate
        return rate if self._factor == 1 else rate * self._factor

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable) -> None:
        with self._rate_of(variable):
            super().update_step(gradient, variable)

    def decay_variable(self, variable: tf.Variable) -> None:
        # Keras's own exclusion sees each replica's name, which a pattern for ours does not match.
        if self.decays(variable.name):
            with self._rate_of(variable):
                super().decay_variable(variable)

    @contextlib.contextmanager
    def _rate_of(self, variable: tf.Variable) -> Iterator[None]:
        self._factor = self.factor_of(_own_name(variable))
        yield
        self._factor = 1.0


def _own_name(variable: tf.Variable) -> str:
    return re.sub(r"/replica_\d+:", ":", variable.name)


_OPTIMIZERS = {
    "sgd": tf_keras.optimizers.SGD,
    "momentum": tf_keras.optimizers.SGD,
    "adam": Adam,
    "adamw": Adam,  # every Keras optimizer decouples its `weight_decay`
    "adamax": tf_keras.optimizers.Adamax,
    "adadelta": tf_keras.optimizers.Adadelta,
    "adagrad": tf_keras.optimizers.Adagrad,
    "rmsprop": tf_keras.optimizers.RMSprop,
}


def build_optimizer(
    train: Train,
    schedule: Schedule,
    factor_of: Callable[[str], float],
    matcher: Callable[[str], Callable[[str], bool]],
) -> tf_keras.optimizers.Optimizer:
    """`factor_of(name)` scales a variable's learning rate. `matcher` compiles a regex of names."""
    kind, base = train.optimizer.type, _OPTIMIZERS[train.optimizer.type]
    options = {name: getattr(train.optimizer, name) for name in OPTIMIZER_OPTIONS[kind]}
    by_name = {"factor_of": factor_of, "decays": matcher(train.regularization_variable_regex or "")}
    if base is Adam and (pattern := train.optimizer.muon_variables):
        base, by_name = Muon, by_name | {"takes": matcher(pattern)}
    members = {name: staticmethod(function) for name, function in by_name.items()}
    rule = type(base.__name__, (_ByVariable, base), members)
    return rule(
        learning_rate=schedule,
        # Keras would compile each variable's update separately wherever it sees a GPU.
        jit_compile=False,
        global_clipnorm=train.gradient_clip_norm or None,
        clipvalue=train.gradient_clip_value or None,
        **{name: value for name, value in options.items() if value is not None},
    )

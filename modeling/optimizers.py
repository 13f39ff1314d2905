"""The optimizer factory."""

import contextlib
import re
from collections.abc import Callable, Iterator

import tensorflow as tf
import tf_keras

from configs.training import OPTIMIZER_OPTIONS, Train
from modeling.learning_rates import Schedule


class Adam(tf_keras.optimizers.Adam):
    """Keras's Adam in one fused kernel. Its own dozen passes over a weight are slow on a CPU."""

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable) -> None:
        if self.amsgrad or isinstance(gradient, tf.IndexedSlices):
            super().update_step(gradient, variable)
            return
        index = self._index_dict[self._var_key(variable)]
        step = tf.cast(self.iterations + 1, variable.dtype)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=self._momentums[index].handle,
            v=self._velocities[index].handle,
            beta1_power=self.beta_1**step,
            beta2_power=self.beta_2**step,
            lr=tf.cast(self.learning_rate, variable.dtype),
            beta1=self.beta_1,
            beta2=self.beta_2,
            epsilon=self.epsilon,
            grad=gradient,
        )


class _ByVariable(tf_keras.optimizers.Optimizer):
    """Mixed into any optimizer, to choose each variable's learning rate and decay by its name."""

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

    def _apply_weight_decay(self, variables: list[tf.Variable]) -> None:
        # Keras's own exclusion sees each replica's name, which a pattern for ours does not match.
        for variable in (each for each in variables if self.decays(each.name)):
            with self._rate_of(variable):
                super()._apply_weight_decay([variable])

    @contextlib.contextmanager
    def _rate_of(self, variable: tf.Variable) -> Iterator[None]:
        self._factor = self.factor_of(re.sub(r"/replica_\d+:", ":", variable.name))
        yield
        self._factor = 1.0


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
    decays: Callable[[str], bool],
) -> tf_keras.optimizers.Optimizer:
    """By a variable's name, `factor_of` scales its learning rate and `decays` allows its decay."""
    kind = train.optimizer.type
    options = {name: getattr(train.optimizer, name) for name in OPTIMIZER_OPTIONS[kind]}
    by_variable = {"factor_of": staticmethod(factor_of), "decays": staticmethod(decays)}
    rule = type(_OPTIMIZERS[kind].__name__, (_ByVariable, _OPTIMIZERS[kind]), by_variable)
    return rule(
        learning_rate=schedule,
        # Keras would compile each variable's update apart wherever it sees a GPU.
        jit_compile=False,
        global_clipnorm=train.gradient_clip_norm or None,
        clipvalue=train.gradient_clip_value or None,
        **{name: value for name, value in options.items() if value is not None},
    )

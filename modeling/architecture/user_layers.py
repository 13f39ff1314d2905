"""Fits layers from elsewhere into our networks, with variable names that our patterns match."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf
import tf_keras

from configs import user_code
from configs.errors import InputError
from configs.schema import Params
from modeling.architecture.layers import Features


class UserLayer(tf_keras.layers.Layer):
    """The Keras layer that the setting `architecture.KEY` names. It must return `levels`."""

    def __init__(self, name: str, key: str, params: Params, levels: Sequence[int]) -> None:
        super().__init__(name=name)
        reference = getattr(params.architecture, key)
        self._setting, self._levels = f"architecture.{key}: {reference}", tuple(levels)
        kind = user_code.find(reference, f"architecture.{key}")
        if not (isinstance(kind, type) and issubclass(kind, tf_keras.layers.Layer)):
            raise InputError(
                f"{self._setting} is no subclass of tf_keras.layers.Layer. "
                "`keras` and `tf.keras` are Keras 3; import `tf_keras`."
            )
        with variables_under(name):
            self.body = kind(params)

    def call(self, x: tf.Tensor | Features, training: bool = False) -> Features:
        with variables_under(self.name):
            features = self.body(x, training=training)
        if not isinstance(features, dict) or not features.keys() >= set(self._levels):
            raise InputError(
                f"{self._setting} must return a dictionary from level to features, with the "
                f"levels {[*self._levels]}. Those of level k have a stride of 2^k pixels."
            )
        return {k: features[k] for k in self._levels} if self.name == "neck" else features


def variables_under(scope: str) -> AbstractContextManager[None]:
    """Prefixes new variables' names. Inside a functional model, Keras would drop the scope."""

    def create(creator: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
        inner = tf.get_current_name_scope().removeprefix(scope).strip("/")
        with tf.name_scope(f"{scope}/{inner}/" if inner else f"{scope}/"):
            return creator(**options)

    return tf.variable_creator_scope(create)

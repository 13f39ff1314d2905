"""Chooses the neck: the FPN, none at all, or a class of the user's."""

import tf_keras

from configs.errors import InputError
from configs.schema import Params
from modeling.architecture.fpn import FPN
from modeling.architecture.layers import Features
from modeling.architecture.user_layers import UserLayer


def build_neck(params: Params) -> tf_keras.layers.Layer:
    """The layer that `architecture.multilevel_features` names.

    It takes a backbone's `Features`, and returns those of `min_level` through `max_level`.
    """
    name = params.architecture.multilevel_features
    if ":" in name:
        return UserLayer("neck", "multilevel_features", params, params.architecture.levels)
    return FPN(params) if name == "fpn" else Identity(params)


class Identity(tf_keras.layers.Layer):
    """For a backbone that is a pyramid already, as SpineNet is."""

    def __init__(self, params: Params) -> None:
        super().__init__(name="neck")
        self._levels = params.architecture.levels

    def call(self, features: Features, training: bool = False) -> Features:
        channels = {features[k].shape[-1] if k in features else None for k in self._levels}
        if None in channels or len(channels) > 1:
            raise InputError(
                "architecture.multilevel_features: identity needs a backbone that gives every "
                "level with the same channels, as spinenet does. Use fpn."
            )
        return {level: features[level] for level in self._levels}

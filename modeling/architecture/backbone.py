"""What the rest of the project knows of a backbone, and how it finds the one in the settings."""

import importlib
from typing import Any, ClassVar

import tf_keras

from configs import user_code
from configs.errors import InputError
from configs.schema import Params
from configs.section import Section
from configs.task import IMAGENET_MEAN, IMAGENET_STD
from configs.validation import validate
from modeling import backbones
from modeling.architecture.user_layers import UserLayer, variables_under
from modeling.metrics.evaluator import Arrays


class Backbone(tf_keras.layers.Layer):
    """A layer that is made from `params`, and turns normalised images into `Features`.

    A subclass writes `call(images, training)`, and overrides what differs from these defaults:

    - `strides`: the strides of its features, which are consecutive powers of 2.
    - `size_divisor`: the number that the input's height and width must be multiples of.
    - `pixel_mean`, `pixel_std`: the normalisation of its pretrained weights.
    - `options_class`: a `Section` that makes `self.options` of `architecture.backbone_options`.
    - `weight_settings`: the keys of the settings that must stay as they were for trained weights.
    """

    strides: ClassVar[tuple[int, ...]] = (4, 8, 16, 32)
    size_divisor: ClassVar[int] = 1
    pixel_mean: ClassVar[tuple[float, ...]] = IMAGENET_MEAN
    pixel_std: ClassVar[tuple[float, ...]] = IMAGENET_STD
    options_class: ClassVar[type[Section] | None] = None
    weight_settings: ClassVar[tuple[str, ...]] = ()

    def __init__(self, params: Params) -> None:
        super().__init__(name="backbone")
        if self.options_class:
            given = params.architecture.backbone_options
            self.options: Any = validate(self.options_class, given, "architecture.backbone_options")

    @classmethod
    def levels(cls) -> list[int]:
        """The pyramid levels of its features. Level k has a stride of 2^k pixels."""
        return [stride.bit_length() - 1 for stride in cls.strides]

    @classmethod
    def depth(cls, name: str) -> int:
        """The number of layers below the variable of this name, for `layer_decay`."""
        raise InputError("train.learning_rate.layer_decay needs a backbone that defines depth().")

    @classmethod
    def auto_settings(cls, params: Params) -> dict[str, Any]:
        """The values, by dotted key, that its own settings take where they are `auto`."""
        return {}

    @classmethod
    def published_weights(cls, params: Params) -> str | None:
        """What `train.checkpoint.path: imagenet` means: `hf://OWNER/NAME@REVISION`, or a file."""
        return None

    @classmethod
    def published_settings(cls, name: str) -> dict[str, Any] | None:
        """The recipe for the backbone that a published detector calls `name`, if it is this one."""
        return None

    @classmethod
    def rename_weights(cls, arrays: Arrays) -> Arrays:
        """Published tensors under our variable names and in our layout. Empty for other tensors."""
        return {}

    @classmethod
    def legacy_names(cls, name: str, params: Params) -> list[str]:
        """What `official.legacy.detection` calls the variable. Neither name ends in `:0`."""
        return []

    @classmethod
    def surplus_legacy_names(cls, names: list[str], params: Params) -> list[str]:
        """Those of a checkpoint's names that only a larger legacy backbone has."""
        return []

    @classmethod
    def check_weights(cls, params: Params, origin: str, is_legacy: bool) -> None:
        """Raises `InputError` if the settings do not suit published or legacy weights."""


def build_backbone(params: Params) -> tf_keras.layers.Layer:
    """The layer that `architecture.backbone` names.

    It takes normalised images [batch, height, width, channels], and returns `Features`.
    """
    if (kind := backbone_class(params)) is Backbone:
        return UserLayer("backbone", "backbone", params, shared_levels(params))
    with variables_under("backbone"):
        return kind(params)


def backbone_class(params: Params) -> type[Backbone]:
    """The class that the settings name. A user's plain Keras layer has the defaults."""
    name = params.architecture.backbone
    if ":" not in name:
        return _defined_in(backbones.file_of(name))
    kind = user_code.find(name, "architecture.backbone")
    return kind if isinstance(kind, type) and issubclass(kind, Backbone) else Backbone


def known_backbones(params: Params | None = None) -> list[type[Backbone]]:
    """The chosen class, and then the built-in ones, any of which a user's layer may wrap."""
    chosen = [backbone_class(params)] if params else []
    return list(dict.fromkeys([*chosen, *map(_defined_in, backbones.FILES)]))


def shared_levels(params: Params) -> list[int]:
    """The pyramid levels that the backbone provides. The neck adds the coarser ones."""
    own, levels = backbone_class(params).levels(), params.architecture.levels
    if levels[0] not in own:
        fault = f"architecture.min_level is {levels[0]}, but the backbone has the levels {own}"
        raise InputError(f"{fault}. Set it to one of them, or to auto.")
    return [level for level in levels if level <= own[-1]]


def _defined_in(file: str) -> type[Backbone]:
    module = importlib.import_module(f"{backbones.__name__}.{file}")
    return next(each for each in Backbone.__subclasses__() if each.__module__ == module.__name__)

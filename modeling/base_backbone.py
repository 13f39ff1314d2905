"""The base class of backbones, and how the one that the settings name is found and built."""

import importlib
from collections.abc import Sequence
from typing import Any, ClassVar

import tensorflow as tf
import tf_keras

from configs import user_code
from configs.errors import InputError
from configs.schema import Params, validate
from configs.section import Section
from configs.task import IMAGENET_MEAN, IMAGENET_STD
from modeling import backbones
from modeling.layers import Features, UserLayer, variables_under
from modeling.metrics.evaluator import Arrays


class Backbone(tf_keras.layers.Layer):
    """A layer that is made from `params`, and turns normalised images into `Features`.

    A subclass writes `call(images, training)`, and overrides these where it needs to:

    - `strides`: the strides of its features, which are consecutive powers of 2; by default 4 to 32.
    - `size_divisor`: the number that the input's height and width must be multiples of.
    - `needs_static_size`: whether the input's height and width must be known when it is traced.
    - `pixel_mean`, `pixel_std`: the normalisation of its pretrained weights; by default ImageNet's.
    - `options_class`: a `Section` that validates `architecture.backbone_options` as `self.options`.
    - `new_layers`: the prefixes of the names of variables that its published weights lack. These
      start at random, and learn at the neck's rate.
    - `first_kernel`: the name of the kernel that sees the image. With more than three bands it is
      never frozen.
    """

    strides: ClassVar[tuple[int, ...]] = (4, 8, 16, 32)
    size_divisor: ClassVar[int] = 1
    needs_static_size: ClassVar[bool] = False
    pixel_mean: ClassVar[tuple[float, ...]] = IMAGENET_MEAN
    pixel_std: ClassVar[tuple[float, ...]] = IMAGENET_STD
    options_class: ClassVar[type[Section] | None] = None
    new_layers: ClassVar[tuple[str, ...]] = ()
    first_kernel: ClassVar[str | None] = None

    def __init__(self, params: Params) -> None:
        super().__init__(name="backbone")
        self._architecture = params.architecture
        if self.options_class:
            given = params.architecture.backbone_options
            self.options: Any = validate(self.options_class, given, "architecture.backbone_options")

    def __call__(self, images: tf.Tensor, *args: Any, **kwargs: Any) -> Features:
        features = super().__call__(images, *args, **kwargs)
        if ":" in self._architecture.backbone:
            self._check_strides(features if isinstance(features, dict) else {}, images.shape[1])
        return features

    @classmethod
    def levels(cls) -> list[int]:
        """The pyramid levels of its features. Level k has a stride of 2^k pixels."""
        return [stride.bit_length() - 1 for stride in cls.strides]

    @classmethod
    def fitting_size(cls, size: Sequence[int]) -> tuple[int, int]:
        """Rounds a height and width up to multiples of `size_divisor`."""
        height, width = (side + -side % cls.size_divisor for side in size)
        return height, width

    @classmethod
    def is_pretrained(cls, name: str) -> bool:
        """Whether a variable of that name belongs to the backbone, and not to its `new_layers`."""
        return name.startswith("backbone/") and not name.startswith(cls.new_layers)

    @classmethod
    def depth(cls, name: str) -> int:
        """The index of a variable's layer, from 0 at the input, for `layer_decay`.

        `name` is the whole name, such as `backbone/layer0/kernel:0`.
        """
        raise InputError(
            "train.learning_rate.layer_decay needs a subclass of detection.Backbone with the class "
            f"method depth(name), which gives the layer's index for a variable like {name}."
        )

    @classmethod
    def published_weights(cls, params: Params) -> str | None:
        """What `train.checkpoint.path: imagenet` means: `hf://OWNER/NAME@REVISION`, or a file."""
        return None

    @classmethod
    def rename_weights(cls, arrays: Arrays) -> Arrays:
        """Renames and transposes published tensors. Returns {} for another network's weights."""
        return {}

    def _check_strides(self, features: Features, image_height: int | None) -> None:
        """Checks a user's features against `strides`: anchors on a wrong level fail silently."""
        for level in self.levels():
            if level not in self._architecture.levels:
                continue
            if level in features and (
                not image_height or abs(features[level].shape[1] - image_height / 2**level) < 1
            ):
                continue
            heights = {key: value.shape[1] for key, value in features.items()} or "no dictionary"
            raise InputError(
                f"{type(self).__name__} has the strides {self.strides}, so it must return a "
                f"dictionary whose level {level} has a stride of {2**level}. For images "
                f"{image_height} pixels high, the heights of its features by level are: {heights}."
            )


class BuiltInBackbone(Backbone):
    """One of ours. Unlike a user's, it may have a section of its own in the settings."""

    weight_settings: ClassVar[tuple[str, ...]] = ()  # the keys that trained weights depend on

    @classmethod
    def auto_settings(cls, params: Params) -> dict[str, Any]:
        """The values, by dotted key, that its own settings take where they are `auto`."""
        return {}

    @classmethod
    def settings_at_other_sizes(cls, params: Params) -> dict[str, Any]:
        """The changes, by dotted key, with which a trained model takes another input size."""
        return {}

    @classmethod
    def check_settings(cls, params: Params, origin: str) -> None:
        """Raises `InputError` if its settings do not suit the published weights at `origin`."""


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


def known_backbones(params: Params) -> list[type[BuiltInBackbone]]:
    """All built-in classes, since a user's layer may wrap any. The chosen one comes first."""
    classes = dict.fromkeys([backbone_class(params), *map(_defined_in, backbones.FILES)])
    return [kind for kind in classes if issubclass(kind, BuiltInBackbone)]


def shared_levels(params: Params) -> list[int]:
    """The pyramid levels that the backbone provides. The neck adds the coarser ones."""
    own, levels = backbone_class(params).levels(), params.architecture.levels
    if levels[0] not in own:
        fault = f"architecture.min_level is {levels[0]}, but the backbone has the levels {own}"
        raise InputError(f"{fault}. Set it to one of them, or to auto.")
    return [level for level in levels if level <= own[-1]]


def _defined_in(file: str) -> type[Backbone]:
    module = importlib.import_module(f"{backbones.__name__}.{file}")
    classes = BuiltInBackbone.__subclasses__()
    return next(kind for kind in classes if kind.__module__ == module.__name__)

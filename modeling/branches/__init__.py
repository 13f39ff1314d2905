"""One file per branch of the one-stage detector. Each learns and predicts the field of its name."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf
import tf_keras

from configs.retinanet import RetinaNetParams
from modeling.architecture.dense_head import by_anchor
from modeling.architecture.layers import Conv, Features, normal
from modeling.base_model import Tensors
from modeling.ops import chunks, sampling
from modeling.ops.assignment import Matches
from modeling.weights.restoration import ClassAxis

_AT_ONCE = 512  # detections


class Inputs(NamedTuple):
    backbone: Features
    tower: Features  # what the head predicts its boxes from


class Branch(tf_keras.layers.Layer):
    """Its `call(inputs, training)` gives outputs that are added to the detector's.

    Throughout, `boxes` are the detector's own: [batch, anchors, 4], y0 x0 y1 x1 in pixels.
    """

    loss_weights: dict[str, float]

    def branch_losses(
        self, labels: Tensors, outputs: Tensors, matches: Matches, boxes: tf.Tensor
    ) -> Tensors:
        """Scalars by name, before their weights."""
        raise NotImplementedError

    def named_layers(self) -> dict[str, ClassAxis]:
        """Its part of `Model.class_layers`."""
        return {}

    def nms_options(self, outputs: Tensors, boxes: tf.Tensor) -> dict[str, Any]:
        """Further arguments for `nms.detect`."""
        return {}

    def predict(
        self, outputs: Tensors, found: Tensors, boxes: tf.Tensor, image_size: tf.Tensor
    ) -> Tensors:
        """Its field for the detections that `nms.detect` has found."""
        raise NotImplementedError


class PerAnchor(tf_keras.layers.Layer):
    """Predicts float32 [batch, anchors, width] from the head's tower, alike on all levels."""

    def __init__(self, params: RetinaNetParams, width: int, size: int) -> None:
        super().__init__(name="per_anchor")
        filters, self._width = width * params.anchor.per_location, width
        self.conv = Conv("conv", filters, size, initializer=normal(1e-3))

    def call(self, tower: Features) -> tf.Tensor:
        maps = (self.conv(tower[level]) for level in sorted(tower))
        return tf.concat([by_anchor(each, self._width) for each in maps], axis=1)


def build(name: str, params: RetinaNetParams) -> Branch:
    return getattr(importlib.import_module(f"{__name__}.{name}"), f"{name.title()}Branch")(params)


def draw_positives(
    matches: Matches, wanted: tf.Tensor, count: int, seeds: tf.Tensor, stream: int
) -> tuple[tf.Tensor, Matches]:
    """Up to `count` anchors of the objects that are `wanted`, bool [batch, objects], at random.

    Returns their indices [batch, count] and their matches. Where there are too few, the last are
    not positive.
    """
    positive = matches.positive & matches.take(wanted)
    only = Matches(matches.index, positive, tf.zeros_like(positive))
    return sampling.balanced(only, count, 1.0, seeds, stream)


def each_detection(function: Callable[[Tensors], tf.Tensor], found: Tensors) -> tf.Tensor:
    """`function` of the `indices` and `boxes` of `nms.detect`, which is 0 for the padding.

    A crowd's detections are taken in chunks, since each may need a map of the whole image.
    """
    given, real = {key: found[key] for key in ("indices", "boxes")}, found["classes"] > 0
    values = chunks.map_rows(function, given, real, _AT_ONCE)
    return values * tf.cast(real, tf.float32)[..., None, None]


def rows(values: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """Gathers [batch, n, ...] from [batch, anchors, ...]."""
    return tf.gather(values, indices, batch_dims=1)

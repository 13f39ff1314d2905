"""What RetinaNet's branches share. Each has a file, named after the field that it predicts."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf
import tf_keras

from configs.retinanet import RetinaNetParams
from configs.schema import Params
from modeling import layers
from modeling.base_model import Tensors
from modeling.layers import Conv, Features, normal
from modeling.layers.dense_head import by_anchor
from modeling.layers.necks import upsampled
from modeling.losses import Weights
from modeling.ops import loops, sampling
from modeling.ops.assignment import Matches
from modeling.weights.restoration import ClassAxis

_MAX_UNCHUNKED = 512  # detections
_GAIN = 4.0  # logits must grow large, and Adam moves a weight only by its rate


class BranchInputs(NamedTuple):
    backbone: Features
    tower: Features  # the output of the head's box tower


class Branch(tf_keras.layers.Layer):
    """Predicts one more field. The outputs of `call(inputs, training)` join the detector's.

    Throughout, `boxes` are the detector's own: [batch, anchors, 4], y0 x0 y1 x1 in pixels.
    """

    loss_weights: dict[str, float]

    def branch_losses(
        self,
        labels: Tensors,
        outputs: Tensors,
        matches: Matches,
        boxes: tf.Tensor,
        weights: Weights,
    ) -> Tensors:
        """The losses by name, before `loss_weights`. `weights` are those of the images."""
        raise NotImplementedError

    def class_layers(self) -> dict[str, ClassAxis]:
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
    """Predicts float32 [batch, anchors, width] from the head's tower, with shared weights."""

    def __init__(self, params: RetinaNetParams, width: int, size: int) -> None:
        super().__init__(name="per_anchor")
        filters, self._width = width * params.anchor.per_location, width
        self.conv = Conv("conv", filters, size, initializer=normal(1e-3))

    def call(self, tower: Features) -> tf.Tensor:
        maps = (self.conv(tower[level]) for level in sorted(tower))
        return tf.concat([by_anchor(level_map, self._width) for level_map in maps], axis=1)


class FineMaps(tf_keras.layers.Layer):
    """Takes the head's finest level to a stride of 4, as float32 [batch, rows, columns, maps].

    On the way it adds the backbone's finer features, where it has them. A branch crops each
    object's own maps from the result.
    """

    level = 2

    def __init__(self, params: Params, num_filters: int, num_maps: int) -> None:
        super().__init__(name="maps")
        norm, self._first = params.norm_activation, params.architecture.levels[0]
        self._finer = range(self._first - 1, self.level - 1, -1)
        self.coarse = Conv("coarse", num_filters, 1) if self._finer else None
        after: Any = {"norms": [layers.batch_norm(norm)], "activation": layers.activation(norm)}
        self.fine = Conv("fine", num_filters, 3, bias=None, **after)
        self.laterals = [Conv(f"lateral{level}", num_filters, 1) for level in self._finer]
        self.maps = Conv("output", num_maps, 1, initializer=normal(0.01))

    def call(self, backbone: Features, tower: Features, training: bool = False) -> tf.Tensor:
        x = self.coarse(tower[self._first]) if self.coarse else tower[self._first]
        for level, lateral in zip(self._finer, self.laterals, strict=True):
            if level in backbone:
                x = upsampled(x, like=backbone[level]) + lateral(backbone[level])
            else:
                x = upsampled(x)
        return _GAIN * tf.cast(self.maps(self.fine(x, training=training)), tf.float32)


def build_branch(name: str, params: RetinaNetParams) -> Branch:
    module = importlib.import_module(f"modeling.retinanet.{name}")
    return getattr(module, f"{name.title()}Branch")(params)


def sample_positives(
    matches: Matches, wanted: tf.Tensor, count: int, seeds: tf.Tensor, stream: int
) -> tuple[tf.Tensor, Matches]:
    """Up to `count` anchors of the objects that are `wanted`, bool [batch, objects], at random.

    Returns their indices [batch, count] and their matches. Where there are too few, the last are
    not positive.
    """
    positive = matches.positive & matches.take(wanted)
    only = Matches(matches.index, positive, tf.zeros_like(positive))
    return sampling.balanced(only, count, 1.0, seeds, stream)


def map_detections(function: Callable[[Tensors], tf.Tensor], found: Tensors) -> tf.Tensor:
    """`function` of the `indices` and `boxes` of `nms.detect`, which is 0 for the padding.

    Many detections are taken in chunks, since each may need a map of the whole image.
    """
    given, real = {key: found[key] for key in ("indices", "boxes")}, found["classes"] > 0
    values = loops.map_rows(function, given, real, _MAX_UNCHUNKED)
    return values * tf.cast(real, tf.float32)[..., None, None]


def gather_anchors(values: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """Gathers [batch, n, ...] from [batch, anchors, ...]."""
    return tf.gather(values, indices, batch_dims=1)

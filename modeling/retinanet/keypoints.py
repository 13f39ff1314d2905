"""Keypoints from heatmaps of the whole image, with a prior from each detection.

The heatmaps say where any object has a point, and the detection's anchor says roughly where its own
is, as in CenterNet (Zhou et al., 2019). Both are logits on a grid over the box, and their sum is
trained as one softmax, as in Mask R-CNN. No layer runs once per object.
"""

from functools import partial

import numpy as np
import tensorflow as tf

from configs.errors import InputError
from configs.retinanet import RetinaNetParams
from modeling import losses
from modeling.base_model import Tensors
from modeling.losses import Weights
from modeling.ops import boxes as box_ops
from modeling.ops.assignment import Matches
from modeling.ops.roi_align import roi_align
from modeling.retinanet.branch import (
    Branch,
    BranchInputs,
    FineMaps,
    PerAnchor,
    gather_anchors,
    map_detections,
    sample_positives,
)
from modeling.weights.restoration import ClassAxis

_STREAM = 11
_PEAK_RADIUS = 0.3  # on a grid from -1 to 1: a point is the mean of what lies this near its peak


class KeypointsBranch(Branch):
    def __init__(self, params: RetinaNetParams) -> None:
        super().__init__(name="keypoint_head")
        head, names = params.keypoint_head, params.keypoints.names
        if names is None or head.margin is None:
            keys = "keypoints.names and keypoint_head.margin"
            raise InputError(f"Set {keys}, or let detection.train find them.")
        self.heatmaps = FineMaps(params, head.num_filters, len(names))
        self.per_anchor = PerAnchor(params, 4 * len(names), size=3)
        self.loss_weights = {"keypoint_loss": head.loss_weight, "presence_loss": head.loss_weight}
        self._size, self._reach = head.heatmap_size, 0.5 + head.margin
        self._names, self._samples = names, head.num_samples_per_image
        axis = (np.arange(self._size, dtype=np.float32) + 0.5) / self._size * 2 - 1
        self._x, self._y = (grid.ravel() for grid in np.meshgrid(axis, axis))

    def call(self, inputs: BranchInputs, training: bool = False) -> Tensors:
        """heatmaps: [batch, rows, columns, points]; point_terms: [batch, anchors, 4 x points]."""
        heatmaps = self.heatmaps(inputs.backbone, inputs.tower, training=training)
        return {"heatmaps": heatmaps, "point_terms": self.per_anchor(inputs.tower)}

    def branch_losses(
        self,
        labels: Tensors,
        outputs: Tensors,
        matches: Matches,
        boxes: tf.Tensor,
        weights: Weights,
    ) -> Tensors:
        # As in COCO, an object with no labelled point says nothing of its points.
        has_points = tf.reduce_any(labels["keypoints"][..., 2] > 0, axis=-1)
        anchors, sampled = sample_positives(
            matches, has_points, self._samples, labels["seed"], _STREAM
        )
        centre, reach = self._grid(
            box_ops.clip(gather_anchors(boxes, anchors), labels["image_size"])
        )
        logits, presence = self._logits(outputs, anchors, centre, reach)

        true = sampled.take(labels["keypoints"])
        y, x = tf.unstack((true[..., 1::-1] - centre[:, :, None]) / reach[:, :, None], axis=-1)
        labelled = sampled.positive[..., None] & (true[..., 2] > 0)
        on_grid = labelled & (tf.maximum(tf.abs(x), tf.abs(y)) <= 1)
        target = self._spread(x, self._x) * self._spread(y, self._y)
        cross_entropy = -tf.reduce_sum(target * tf.nn.log_softmax(logits), axis=-1)
        per_presence = losses.binary_cross_entropy(presence, tf.cast(labelled, tf.float32))
        by_image = [tf.shape(x)[0], -1]
        flat, counted = tf.reshape(cross_entropy, by_image), tf.reshape(on_grid, by_image)
        per_object, positive = tf.reduce_mean(per_presence, axis=-1), sampled.positive
        return {
            "keypoint_loss": losses.mean_per(flat, counted, counted, weights=weights),
            "presence_loss": losses.mean_per(per_object, positive, positive, weights=weights),
        }

    def predict(
        self, outputs: Tensors, found: Tensors, boxes: tf.Tensor, image_size: tf.Tensor
    ) -> Tensors:
        return {"keypoints": map_detections(partial(self._points, outputs), found)}

    def class_layers(self) -> dict[str, ClassAxis]:
        layers = (f"{self.name}/{layer}" for layer in ("maps/output", "per_anchor/conv"))
        return dict.fromkeys(layers, ClassAxis(background=False, points=tuple(self._names)))

    def _points(self, outputs: Tensors, found: Tensors) -> tf.Tensor:
        """A point's score is the chance that it would be labelled, and lies near this peak."""
        centre, reach = self._grid(found["boxes"])
        logits, presence = self._logits(outputs, found["indices"], centre, reach)
        peak = tf.argmax(logits, axis=-1, output_type=tf.int32)
        dx, dy = (cells - tf.gather(cells, peak)[..., None] for cells in (self._x, self._y))
        near = tf.nn.softmax(logits) * tf.cast(dx * dx + dy * dy < _PEAK_RADIUS**2, tf.float32)
        mass = tf.reduce_sum(near, axis=-1)
        x, y = (
            centre[..., k : k + 1] + reach[..., k : k + 1] * tf.reduce_sum(near * cells, -1) / mass
            for k, cells in ((1, self._x), (0, self._y))
        )
        return tf.stack([x, y, mass * tf.sigmoid(presence)], axis=-1)

    def _grid(self, boxes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The centres of the boxes' grids, and how far they reach. Both are y x, in pixels."""
        centre, size = box_ops.centre_and_size(boxes)
        return centre, tf.maximum(size, 1.0) * self._reach

    def _logits(
        self, outputs: Tensors, anchors: tf.Tensor, centre: tf.Tensor, reach: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The logits of each point's cell, [batch, n, points, cells], and of its presence."""
        maps, windows = outputs["heatmaps"], tf.concat([centre - reach, centre + reach], axis=-1)
        crops = roi_align({FineMaps.level: maps}, windows, self._size)
        crops = tf.reshape(crops, [-1, anchors.shape[1], self._size**2, maps.shape[-1]])
        terms = tf.split(gather_anchors(outputs["point_terms"], anchors), 4, axis=-1)
        across, down, narrowness = (term[..., None] for term in terms[:3])
        # This is the logarithm of a Gaussian, up to a constant.
        prior = across * self._x + down * self._y - narrowness * (self._x**2 + self._y**2)
        return tf.transpose(crops, [0, 1, 3, 2]) + prior, terms[3]

    def _spread(self, places: tf.Tensor, cells: np.ndarray) -> tf.Tensor:
        """Along one axis, splits each place linearly between its two nearest cells."""
        places = tf.clip_by_value(places, cells[0], cells[-1])[..., None]
        return tf.nn.relu(1 - tf.abs(places - cells) * self._size / 2)

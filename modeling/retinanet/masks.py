"""Masks from prototypes of the whole image, which each detection combines in its own way.

The combination is YOLACT's (Bolya et al., 2019). Two more maps are weighted by a pixel's place in
the box, so that they can say on which side of a pixel its object lies, and split touching objects.
The anchor adds an ellipse. All this is linear, so no layer runs once per object, and a large object
keeps the prototypes' detail up to `mask_size`.
"""

import numpy as np
import tensorflow as tf

from configs.retinanet import RetinaNetParams
from modeling import losses
from modeling.base_model import Tensors
from modeling.losses import Weights
from modeling.ops import boxes as box_ops
from modeling.ops.assignment import Matches
from modeling.ops.roi_align import crop_maps, crop_masks
from modeling.retinanet.branch import (
    Branch,
    BranchInputs,
    FineMaps,
    PerAnchor,
    gather_anchors,
    map_detections,
    sample_positives,
)

_STREAM = 12
_SHARED = 3  # the maps that every object takes: as it is, and by a pixel's place along y and x


class MasksBranch(Branch):
    def __init__(self, params: RetinaNetParams) -> None:
        super().__init__(name="mask_head")
        head = params.mask_head
        self._size, self._samples = head.mask_size, head.num_samples_per_image
        axis = (np.arange(self._size, dtype=np.float32) + 0.5) / self._size * 2 - 1
        x, y = (grid.ravel() for grid in np.meshgrid(axis, axis))
        self._quadratics = 4 * np.stack([np.ones_like(x), x, y, x * x, y * y, x * y])
        self.prototypes = FineMaps(params, head.num_filters, head.num_prototypes + _SHARED)
        self.per_anchor = PerAnchor(params, head.num_prototypes + len(self._quadratics), size=1)
        self.loss_weights = {"mask_loss": head.loss_weight}

    def call(self, inputs: BranchInputs, training: bool = False) -> Tensors:
        """prototypes: [batch, rows, columns, maps]; coefficients: [batch, anchors, n]."""
        prototypes = self.prototypes(inputs.backbone, inputs.tower, training=training)
        return {"prototypes": prototypes, "coefficients": self.per_anchor(inputs.tower)}

    def branch_losses(
        self,
        labels: Tensors,
        outputs: Tensors,
        matches: Matches,
        boxes: tf.Tensor,
        weights: Weights,
    ) -> Tensors:
        has_mask = tf.reduce_max(labels["masks"], axis=[2, 3]) > 0
        anchors, sampled = sample_positives(
            matches, has_mask, self._samples, labels["seed"], _STREAM
        )
        boxes = box_ops.clip(gather_anchors(boxes, anchors), labels["image_size"])
        true = tf.cast(sampled.take(labels["masks"]), tf.float32) / 255
        targets = crop_masks(true, sampled.take(labels["boxes"]), boxes, self._size)
        per_pixel = losses.binary_cross_entropy(self._logits(outputs, anchors, boxes), targets)
        per_mask = tf.reduce_mean(per_pixel, axis=[2, 3])
        positive = sampled.positive
        return {"mask_loss": losses.mean_per(per_mask, positive, positive, weights=weights)}

    def predict(
        self, outputs: Tensors, found: Tensors, boxes: tf.Tensor, image_size: tf.Tensor
    ) -> Tensors:
        def masks(chunk: Tensors) -> tf.Tensor:
            return tf.sigmoid(self._logits(outputs, chunk["indices"], chunk["boxes"]))

        return {"masks": map_detections(masks, found)}

    def _logits(self, outputs: Tensors, anchors: tf.Tensor, boxes: tf.Tensor) -> tf.Tensor:
        """[batch, n, size, size], over the boxes [batch, n, 4] of these anchors [batch, n]."""
        (_, height, width, maps), count = outputs["prototypes"].shape, anchors.shape[1]
        shared, prototypes = tf.split(outputs["prototypes"], [_SHARED, maps - _SHARED], axis=-1)
        sizes = [maps - _SHARED, len(self._quadratics)]
        weights, ellipse = tf.split(
            gather_anchors(outputs["coefficients"], anchors), sizes, axis=-1
        )
        flat = tf.reshape(prototypes, [-1, height * width, maps - _SHARED])
        combined = tf.reshape(
            tf.matmul(weights, flat, transpose_b=True), [-1, count, height, width]
        )

        # tf2onnx would merge two splits of the divided boxes, though their parts differ.
        stride = 2**FineMaps.level
        centre, size = (values / stride for values in box_ops.centre_and_size(boxes))
        y, x = (  # from -1 to 1 within the box
            2 * (np.arange(side, dtype="f4") + 0.5 - centre[..., k : k + 1])
            / tf.maximum(size[..., k : k + 1], 1.0)
            for k, side in enumerate((height, width))
        )  # fmt: skip
        plain, down, across = (plane[:, None] for plane in tf.unstack(shared, axis=-1))
        combined += plain + down * y[..., None] + across * x[:, :, None]
        prior = tf.reshape(ellipse @ self._quadratics, [-1, count, self._size, self._size])
        return crop_maps(combined, boxes / stride, self._size) + prior

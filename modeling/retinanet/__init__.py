"""RetinaNet (Lin et al., "Focal Loss for Dense Object Detection", 2017).

A backbone and a feature pyramid feed two subnets, which score every anchor for every class and
regress it to its object. The settings choose between the paper's training (IoU matching, focal and
Huber losses) and the stronger one of Li et al., 2020 (ATSS; quality focal, GIoU and distribution
focal losses). Its branches add keypoints, rotated boxes or masks to each detection.
"""

from functools import partial
from typing import Any

import tensorflow as tf

from configs.retinanet import RetinaNetParams
from configs.schema import Params
from modeling import losses
from modeling.base_backbone import build_backbone
from modeling.base_model import TRAIN, LossFn, Model, Tensors, task_of
from modeling.layers import Network
from modeling.layers.dense_head import ClassShortcut, DenseHead, by_anchor
from modeling.layers.necks import build_neck
from modeling.metrics.coco_evaluator import CocoEvaluator
from modeling.ops import anchors as anchor_ops, assignment, boxes as box_ops, nms
from modeling.retinanet.branch import Branch, BranchInputs, build_branch
from modeling.weights.restoration import ClassAxis


class RetinaNet(Model):
    """The one-stage detector of `type: retinanet`."""

    params_class = RetinaNetParams
    params: RetinaNetParams

    def build_model(self, params: Params, mode: str) -> Network:
        head, num_logits = self.params.retinanet_head, params.num_classes - self._first_class
        per_location = params.anchor.per_location * num_logits
        return Network(
            backbone=build_backbone(params),
            neck=build_neck(params),
            head=DenseHead(
                "head",
                params,
                num_logits=num_logits,
                num_convs=head.num_convs,
                num_filters=head.num_filters,
                share_tower=head.share_tower,
                separable=head.use_separable_conv,
                box_bins=head.box_bins,
            ),
            shortcut=ClassShortcut(params, per_location) if head.class_shortcut else None,
            **{name: build_branch(name, self.params) for name in head.branches},
        )

    def build_outputs(self, inputs: Tensors, mode: str) -> Tensors:
        """logits: [batch, anchors, classes]; deltas: [..., 4]; with box_bins, bins: [..., 4, n]."""
        network, head, training = self.network, self.params.retinanet_head, mode == TRAIN
        features = network.backbone(self.normalized(inputs), training=training)
        pyramid, outputs = network.neck(features, training=training), Tensors()
        if self._branches:
            logits, deltas, tower = network.head(pyramid, training=training, with_tower=True)
            for branch in self._branches:
                outputs |= branch(BranchInputs(features, tower), training=training)
        else:  # a subclass may have a head of its own
            logits, deltas = network.head(pyramid, training=training)
        if head.class_shortcut:
            maps = network.shortcut(features).values()
            logits += tf.concat([by_anchor(level, logits.shape[-1]) for level in maps], axis=1)
        if head.box_bins:
            outputs["bins"] = tf.reshape(deltas, [-1, deltas.shape[1], 4, head.box_bins])
            deltas = box_ops.expected_deltas(outputs["bins"])
        return {"logits": logits, "deltas": deltas} | outputs

    def build_loss_fn(self) -> LossFn:
        settings = self.params.retinanet_loss
        weights = {"box_loss": settings.box_loss_weight, "bin_loss": settings.bin_loss_weight}
        for branch in self._branches:
            weights |= branch.loss_weights

        def loss_fn(labels: Tensors, outputs: Tensors) -> Tensors:
            parts = self._losses(labels, outputs)
            total = tf.add_n([weights.get(name, 1.0) * loss for name, loss in parts.items()])
            return {"total_loss": total} | parts

        return loss_fn

    def _losses(self, labels: Tensors, outputs: Tensors) -> Tensors:
        settings, anchors = self.params.retinanet_loss, self._anchors(labels)
        logits, deltas = outputs["logits"], outputs["deltas"]
        matches = self._match(anchors, labels)
        positive, true_boxes = matches.positive, matches.take(labels["boxes"])
        boxes = box_ops.decode(deltas, anchors.boxes)
        true_deltas = box_ops.encode(true_boxes, anchors.boxes)

        channel = tf.where(positive, matches.take(labels["classes"]) - self._first_class, -1)
        targets = tf.one_hot(channel, logits.shape[-1])
        gamma = settings.focal_loss_gamma
        if settings.class_loss == "focal":
            per_class = losses.focal(logits, targets, settings.focal_loss_alpha, gamma)
        else:  # a positive's target is the IoU of its box
            quality = box_ops.iou(tf.stop_gradient(boxes), true_boxes)
            per_class = losses.quality_focal(logits, targets * quality[..., None], gamma)
        per_class = losses.without_unlabelled(per_class, positive, labels)

        if settings.box_loss == "huber":
            per_box = {"box_loss": losses.huber(deltas, true_deltas, settings.huber_loss_delta)}
        else:
            per_box = {"box_loss": losses.giou(boxes, true_boxes)}
        if "bins" in outputs:
            per_box["bin_loss"] = losses.distribution_focal(outputs["bins"], true_deltas)

        if settings.balance_classes:
            balance = losses.balancing_weights(targets)
            per_class *= 1 + targets * (balance[..., None] - 1)
            per_box = {name: loss * balance for name, loss in per_box.items()}

        by = "replica" if settings.normalizer == "replica" else "image"
        weights = losses.image_weights(positive, settings.normalizer)
        mean = partial(losses.mean_per, count=positive, by=by, weights=weights)
        cls_loss = mean(tf.reduce_sum(per_class, axis=-1), positive | matches.negative)
        parts = {"cls_loss": cls_loss}
        parts |= {name: mean(loss, positive) for name, loss in per_box.items()}
        for branch in self._branches:
            parts |= branch.branch_losses(
                labels, outputs, matches, tf.stop_gradient(boxes), weights
            )
        return parts

    def scored_boxes(self, inputs: Tensors, outputs: Tensors) -> tuple[tf.Tensor, tf.Tensor]:
        boxes = box_ops.decode(outputs["deltas"], self._anchors(inputs).boxes)
        return boxes, tf.sigmoid(outputs["logits"][..., 1 - self._first_class :])

    def post_processing(self, labels: Tensors, outputs: Tensors) -> tuple[Tensors, Tensors]:
        boxes, scores = self.scored_boxes(labels, outputs)
        size, settings = labels["image_size"], self.params.postprocess
        options: dict[str, Any] = {}
        for branch in self._branches:
            options |= branch.nms_options(outputs, boxes)
        found = nms.detect(boxes, scores, size, settings, **options)
        for branch in self._branches:
            found |= branch.predict(outputs, found, boxes, size)
        return labels, found

    def eval_metrics(self) -> CocoEvaluator:
        return CocoEvaluator(task=task_of(self))

    def class_layers(self) -> dict[str, ClassAxis]:
        head = self.params.retinanet_head
        shortcuts = self.network.shortcut.class_layers if head.class_shortcut else []
        layers = dict.fromkeys(["head/classes", *shortcuts], ClassAxis(head.background_channel))
        for branch in self._branches:
            layers |= branch.class_layers()
        return layers

    @property
    def _branches(self) -> list[Branch]:
        return [getattr(self.network, name) for name in self.params.retinanet_head.branches]

    @property
    def _first_class(self) -> int:
        """The class that the first logit stands for."""
        return 0 if self.params.retinanet_head.background_channel else 1

    def _anchors(self, batch: Tensors) -> anchor_ops.Anchors:
        return anchor_ops.generate(self.params, batch["images"].shape[1:3])

    def _match(self, anchors: anchor_ops.Anchors, labels: Tensors) -> assignment.Matches:
        if self.params.retinanet_loss.assignment == "atss":
            return assignment.match_by_atss(anchors, labels, self.params.retinanet_loss.atss_top_k)
        thresholds = self.params.input.match_threshold, self.params.input.unmatched_threshold
        return assignment.match_by_iou(anchors.boxes, labels, *thresholds)

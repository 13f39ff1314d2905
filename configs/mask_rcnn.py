"""The settings of Mask R-CNN and Faster R-CNN. Some shared ones have other defaults here."""

from typing import Any, Literal, Self

from pydantic import model_validator

from configs.schema import Anchor, Architecture, Input, Level, Params, Postprocess
from configs.section import (
    Auto,
    Count,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    Section,
    setting,
)


def _with_default(section: type[Section], name: str, default: object) -> Any:
    return setting(default, section.model_fields[name].description or "")


class MaskInput(Input):
    output_size: tuple[Count, Count] | Auto = _with_default(Input, "output_size", (1024, 1024))
    rpn_match_threshold: Fraction = setting(0.7, "IoU matching: an anchor is positive from here.")
    rpn_unmatched_threshold: Fraction = setting(0.3, "IoU matching: negative below this.")
    rpn_batch_size_per_im: Count = setting(256, "Anchors per image in the proposal losses.")
    rpn_fg_fraction: Fraction = setting(0.5, "The most of them that are positive.")
    mask_crop_size: Count = setting(112, "Side of the squares that true masks travel in.")


class MaskArchitecture(Architecture):
    min_level: Level | Auto = _with_default(Architecture, "min_level", 2)
    max_level: Level | Auto = _with_default(Architecture, "max_level", 6)
    include_mask: bool = setting(True, "False gives Faster R-CNN, which needs only boxes.")
    mask_target_size: Count = setting(28, "Side of a predicted mask; an even number.")

    @model_validator(mode="after")
    def _even(self) -> Self:
        if self.mask_target_size % 2:
            raise ValueError("mask_target_size must be even")
        return self


class MaskAnchor(Anchor):
    anchor_size: Positive | Auto = _with_default(Anchor, "anchor_size", 8.0)
    num_scales: Count = _with_default(Anchor, "num_scales", 1)


class MaskPostprocess(Postprocess):
    pre_nms_num_boxes: Count | Auto = _with_default(Postprocess, "pre_nms_num_boxes", 1000)


class ConvHead(Section):
    num_convs: Natural = setting(4, "Convolutions of 3 x 3.")
    num_filters: Count = setting(256, "Their channels.")
    use_separable_conv: bool = setting(False, "Use depthwise separable convolutions.")
    use_batch_norm: bool = setting(False, "Normalise after each layer.")


class RpnHead(ConvHead):
    num_convs: Natural = _with_default(ConvHead, "num_convs", 2)


class BoxHead(ConvHead):
    num_convs: Natural = _with_default(ConvHead, "num_convs", 0)
    num_fcs: Natural = setting(2, "Fully connected layers.")
    fc_dims: Count = setting(1024, "Their width.")
    class_shortcut: bool = setting(False, "Add class logits straight from the backbone.")


class RoiAlign(Section):
    box_size: Count = setting(7, "Side of the features that the box head gets.")
    sampling_ratio: Count = setting(1, "Samples along each side of a bin.")


class RoiProposal(Section):
    rpn_pre_nms_top_k: Count = setting(2000, "Proposals per level that enter NMS in training.")
    rpn_post_nms_top_k: Count = setting(1000, "Proposals per image that leave it.")
    rpn_nms_threshold: Fraction = setting(0.7, "Overlap at which the weaker of a level goes.")
    rpn_score_threshold: Fraction = setting(0.0, "Lowest objectness that is kept.")
    rpn_min_size_threshold: NonNegative = setting(0.0, "Shortest side that is kept, in pixels.")
    test_rpn_pre_nms_top_k: Count | Auto = setting(1000, "The same in prediction.")
    test_rpn_post_nms_top_k: Count | Auto = setting(1000, "The same in prediction.")
    test_rpn_nms_threshold: Fraction = setting(0.7, "The same in prediction.")
    test_rpn_score_threshold: Fraction = setting(0.0, "The same in prediction.")
    test_rpn_min_size_threshold: NonNegative = setting(0.0, "The same in prediction.")


class RoiSampling(Section):
    num_samples_per_image: Count = setting(512, "Regions per image that train the box head.")
    fg_fraction: Fraction = setting(0.25, "The most of them that are objects.")
    fg_iou_thresh: Fraction = setting(0.5, "A region is an object from this IoU.")
    bg_iou_thresh_hi: Fraction = setting(0.5, "It is background below this IoU...")
    bg_iou_thresh_lo: Fraction = setting(0.0, "...and from this one.")
    mix_gt_boxes: bool = setting(True, "Sample from the true boxes too.")


class MaskSampling(Section):
    num_mask_samples_per_image: Count = setting(128, "Regions per image that train the mask head.")


class RpnScoreLoss(Section):
    assignment: Literal["iou", "atss"] = setting("iou", "How anchors are matched to objects.")
    weight: NonNegative = setting(1.0, "In the total loss.")


class RpnBoxLoss(Section):
    huber_loss_delta: Positive = setting(1 / 9, "Where the loss turns linear.")
    weight: NonNegative = setting(1.0, "In the total loss.")


class ClassLoss(Section):
    weight: NonNegative = setting(2.0, "In the total loss; the legacy code counts it twice.")


class BoxLoss(RpnBoxLoss):
    huber_loss_delta: Positive = _with_default(RpnBoxLoss, "huber_loss_delta", 1.0)


class MaskLoss(Section):
    weight: NonNegative = setting(1.0, "In the total loss.")


class MaskRCNNParams(Params):
    type: str = _with_default(Params, "type", "mask_rcnn")
    input: MaskInput = MaskInput()
    architecture: MaskArchitecture = MaskArchitecture()
    anchor: MaskAnchor = MaskAnchor()
    rpn_head: RpnHead = RpnHead()
    roi_proposal: RoiProposal = RoiProposal()
    roi_sampling: RoiSampling = RoiSampling()
    mask_sampling: MaskSampling = MaskSampling()
    roi_align: RoiAlign = RoiAlign()
    frcnn_head: BoxHead = BoxHead()
    mrcnn_head: ConvHead = ConvHead()
    rpn_score_loss: RpnScoreLoss = RpnScoreLoss()
    rpn_box_loss: RpnBoxLoss = RpnBoxLoss()
    frcnn_class_loss: ClassLoss = ClassLoss()
    frcnn_box_loss: BoxLoss = BoxLoss()
    mask_loss: MaskLoss = MaskLoss()
    postprocess: MaskPostprocess = MaskPostprocess()

    @property
    def mask_crop_size(self) -> int | None:
        return self.input.mask_crop_size if self.architecture.include_mask else None

    def limits_for(self, detections: int) -> dict[str, int]:
        return super().limits_for(detections) | {
            "roi_proposal.test_rpn_pre_nms_top_k": max(1000, 8 * detections),
            "roi_proposal.test_rpn_post_nms_top_k": max(300, 2 * detections),
        }

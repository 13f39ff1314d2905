"""The settings of RetinaNet."""

from typing import Annotated, Literal

from pydantic import Field

from configs.schema import Params
from configs.section import Count, Fraction, Natural, NonNegative, Positive, Section, setting


class RetinaNetHead(Section):
    num_convs: Natural = setting(4, "Convolutions per tower.")
    num_filters: Count = setting(256, "Their channels.")
    use_separable_conv: bool = setting(False, "Use depthwise separable convolutions.")
    share_tower: bool = setting(False, "One tower for both classes and boxes.")
    background_channel: bool = setting(True, "Give class 0 a logit, which is never a detection.")
    class_shortcut: bool = setting(False, "Add class logits straight from the backbone.")
    box_bins: Annotated[Count, Field(ge=2)] | None = setting(
        None, "Predict each box delta as a distribution over so many values."
    )


class RetinaNetLoss(Section):
    assignment: Literal["iou", "atss"] = setting("iou", "How anchors are matched to objects.")
    atss_top_k: Count = setting(9, "For atss: places per level that an object considers.")
    class_loss: Literal["focal", "quality_focal"] = setting("focal", "The classification loss.")
    focal_loss_alpha: Fraction = setting(0.25, "For focal: the weight of positives.")
    focal_loss_gamma: NonNegative = setting(1.5, "How much easy anchors are played down.")
    box_loss: Literal["huber", "giou"] = setting("huber", "The box loss.")
    huber_loss_delta: Positive = setting(0.1, "For huber: where it turns linear.")
    box_loss_weight: NonNegative = setting(50.0, "Weight of the box loss.")
    bin_loss_weight: NonNegative = setting(1.0, "For box_bins: weight of their own loss.")
    balance_classes: bool = setting(False, "Weight up the positives of an image's rarer classes.")
    normalizer: Literal["replica", "image"] = setting(
        "replica", "Whose positives divide the losses; only `image` is the same on any devices."
    )


class RetinaNetParams(Params):
    enable_summary: bool = setting(True, "Write TensorBoard summaries.")
    retinanet_head: RetinaNetHead = RetinaNetHead()
    retinanet_loss: RetinaNetLoss = RetinaNetLoss()

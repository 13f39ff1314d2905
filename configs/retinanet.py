"""The settings of RetinaNet."""

from typing import Annotated, Literal

from pydantic import Field

from configs.schema import Params
from configs.section import Count, Fraction, Natural, NonNegative, Positive, Section, setting


class RetinaNetHead(Section):
    num_convs: Natural = setting(4, "The number of convolutions in each tower of the head.")
    num_filters: Count = setting(256, "The number of channels in the head's convolutions.")
    use_separable_conv: bool = setting(False, "Use depthwise separable convolutions.")
    share_tower: bool = setting(False, "Use one tower for both classes and boxes.")
    background_channel: bool = setting(True, "Give the background class an unused logit.")
    class_shortcut: bool = setting(False, "Add class logits from a linear layer on the backbone.")
    box_bins: Annotated[Count, Field(ge=2)] | None = setting(
        None, "The number of bins per box delta, for the distribution focal loss; null is off."
    )


class RetinaNetLoss(Section):
    assignment: Literal["iou", "atss"] = setting("iou", "The rule that assigns anchors to objects.")
    atss_top_k: Count = setting(9, "The number of ATSS candidate locations per object and level.")
    class_loss: Literal["focal", "quality_focal"] = setting("focal", "The classification loss.")
    focal_loss_alpha: Fraction = setting(0.25, "The weight of positives in the `focal` loss.")
    focal_loss_gamma: NonNegative = setting(1.5, "The focal losses' focusing exponent.")
    box_loss: Literal["huber", "giou"] = setting("huber", "The box regression loss.")
    huber_loss_delta: Positive = setting(0.1, "The error at which the Huber loss turns linear.")
    box_loss_weight: NonNegative = setting(50.0, "The weight of the box regression loss.")
    bin_loss_weight: NonNegative = setting(1.0, "The weight of the distribution focal loss.")
    balance_classes: bool = setting(False, "Upweight the positives of an image's rarer classes.")
    normalizer: Literal["replica", "image"] = setting(
        "replica", "Divide losses by the positives per replica, or per image (device-independent)."
    )


class RetinaNetParams(Params):
    enable_summary: bool = setting(True, "Write TensorBoard summaries.")
    retinanet_head: RetinaNetHead = RetinaNetHead()
    retinanet_loss: RetinaNetLoss = RetinaNetLoss()

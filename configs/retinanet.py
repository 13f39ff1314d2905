"""The settings of RetinaNet."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from configs.branches import CornerHead, KeypointHead, Keypoints, MaskHead
from configs.schema import Params
from configs.section import Count, Fraction, Natural, NonNegative, Positive, Section, setting
from configs.task import Task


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
    branches: tuple[Literal["keypoints", "corners", "masks"], ...] = setting(
        (), "What it predicts besides boxes. `corners` are those of rotated boxes."
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(set(self.branches)) < len(self.branches):
            raise ValueError("branches must not repeat")
        if "corners" in self.branches and len(self.branches) > 1:
            raise ValueError("branches cannot join corners with others, which need upright boxes")
        return self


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
    keypoints: Keypoints = Keypoints()
    keypoint_head: KeypointHead = KeypointHead()
    corner_head: CornerHead = CornerHead()
    mask_head: MaskHead = MaskHead()

    @property
    def mask_crop_size(self) -> int | None:
        return self.mask_head.mask_size if "masks" in self.retinanet_head.branches else None

    def default_task(self) -> Task:
        task, options = super().default_task(), {"keypoints": self.keypoints.as_options()}
        for name in self.retinanet_head.branches:
            task = task.with_field(name, **options.get(name, {}))
        return task

    def limits_for(self, detections: int) -> dict[str, int]:
        """The overlap of rotated boxes costs far more, so fewer of them enter NMS."""
        fewer = {"postprocess.pre_nms_num_boxes": max(1000, 8 * detections)}
        is_rotated = "corners" in self.retinanet_head.branches
        return super().limits_for(detections) | (fewer if is_rotated else {})

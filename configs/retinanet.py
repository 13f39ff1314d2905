"""The settings of RetinaNet, and of its branches for keypoints, rotated boxes and masks."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from configs.schema import Params
from configs.section import Auto, Count, Fraction, Natural, NonNegative, Positive, Section, setting
from configs.task import Task

Side = Annotated[Count, Field(ge=4)]


class Keypoints(Section):
    names: Annotated[tuple[str, ...], Field(min_length=1)] | None = setting(
        None, "The points to learn, by their names in the labels; null takes them all."
    )
    flip: tuple[Natural, ...] | None = setting(
        None, "Each point's mirror image, counted from 0; null finds it, and [] turns flips off."
    )
    edges: tuple[tuple[Natural, Natural], ...] | None = setting(
        None, "The pairs of points that drawings join, counted from 0; null takes the labels' own."
    )
    sigmas: Positive | tuple[Positive, ...] | None = setting(
        None, "OKS's sigma for all points or for each; null is COCO's for its 17, and else 0.05."
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        flip = self.flip or ()
        if any(twin >= len(flip) or flip[twin] != point for point, twin in enumerate(flip)):
            raise ValueError("flip must swap points in pairs, or leave them, as [0, 2, 1] does")
        if self.names and len(set(self.names)) < len(self.names):
            raise ValueError("names must not repeat")
        if self.names and (fault := self.misfit(len(self.names))):
            raise ValueError(fault)
        return self

    def misfit(self, count: int) -> str | None:
        """Why the settings do not suit so many points, if they do not."""
        for key, value in (("flip", self.flip), ("sigmas", self.sigmas)):
            if value and isinstance(value, tuple) and len(value) != count:
                return f"{key} has {len(value)} values for {count} points"
        if any(max(pair) >= count for pair in self.edges or ()):
            return f"edges must count the {count} points from 0"
        return None

    def as_options(self) -> dict[str, Any]:
        """The options of the field. It is empty until the names are known."""
        if not self.names:
            return {}
        each = {"sigmas": [self.sigmas] * len(self.names)} if isinstance(self.sigmas, float) else {}
        return {key: value for key, value in (self.as_dict() | each).items() if value}


class KeypointHead(Section):
    num_filters: Count = setting(48, "The number of channels of the layers that make the heatmaps.")
    heatmap_size: Side = setting(32, "The side of the grid on which an object's points are found.")
    margin: NonNegative | None = setting(
        None, "How far past a box that grid reaches, in its sides; null suits the labels."
    )
    num_samples_per_image: Count = setting(24, "The number of positive anchors that it trains on.")
    loss_weight: NonNegative = setting(0.25, "The weight of the keypoint loss.")


class CornerHead(Section):
    loss_weight: NonNegative = setting(1.0, "The weight of the rotated box loss.")


class MaskHead(Section):
    num_filters: Count = setting(32, "The number of channels of the layers that make prototypes.")
    num_prototypes: Count = setting(16, "The number of prototypes that each mask is combined from.")
    mask_size: Side = setting(56, "The side of the square that holds an object's mask.")
    num_samples_per_image: Count = setting(48, "The number of positive anchors that it trains on.")
    loss_weight: NonNegative = setting(4.0, "The weight of the mask loss.")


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
    normalizer: Literal["replica", "image"] | Positive | Auto = setting(
        "replica",
        "What divides the losses: the positives of each `replica` or `image`, or a number. `auto` "
        "is the training images' mean number of positives, and `image` without data.",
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

    def values_for(self, mean_objects: float) -> dict[str, float]:
        """ATSS gives an object about as many positives as it has candidates on a level."""
        positives = self.retinanet_loss.atss_top_k * self.anchor.per_location * mean_objects
        return {"retinanet_loss.normalizer": round(max(positives, 1), 1)}

    def limits_for(self, detections: int) -> dict[str, int]:
        """The overlap of rotated boxes costs far more, so fewer of them enter NMS."""
        fewer = {"postprocess.pre_nms_num_boxes": max(1000, 8 * detections)}
        is_rotated = "corners" in self.retinanet_head.branches
        return super().limits_for(detections) | (fewer if is_rotated else {})

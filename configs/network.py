"""The settings of the parts that networks share: backbone, neck, anchors and post-processing."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, model_validator

from configs import user_code
from configs.section import Auto, Count, Decay, Fraction, Positive, Section, resolved, setting
from configs.task import IMAGENET_MEAN, IMAGENET_STD

Precision = Literal["float32", "bfloat16", "float16"]
Level = Annotated[int, Field(ge=2, le=8)]
MODEL_GARDEN_BACKBONES = "spinenet", "spinenet_mobile", "mobilenet", "mobiledet", "efficientnet"


def _name_or_class(*names: str) -> AfterValidator:
    def check(value: str) -> str:
        if value not in names and ":" not in value:
            raise ValueError(f"one of {', '.join(names)}, module:Class or file.py:Class")
        return user_code.anchored(value)

    return AfterValidator(check)


class Architecture(Section):
    backbone: Annotated[str, AfterValidator(user_code.anchored)] = setting(
        "resnet",
        "The backbone: a file's name in `modeling/backbones`, `module:Class`, `file.py:Class`, or "
        f"the Model Garden's {', '.join(MODEL_GARDEN_BACKBONES)}.",
    )
    backbone_options: dict[str, JsonValue] = setting(
        {}, "The backbone's own settings; for the Model Garden's, the fields of its config class."
    )
    multilevel_features: Annotated[str, _name_or_class("fpn", "identity")] = setting(
        "fpn", "The neck: `fpn`, `identity` or `module:Class`."
    )
    min_level: Level | Auto = setting(3, "The finest pyramid level; its stride is 2^level.")
    max_level: Level | Auto = setting(7, "The coarsest pyramid level.")
    num_classes: Annotated[int, Field(ge=2)] | Auto = setting(
        "auto", "The number of classes, plus one for the background."
    )
    precision: Precision | Auto = setting(
        "auto", "The compute precision; `auto` is bfloat16 where the hardware supports it."
    )
    use_bfloat16: bool | None = setting(None, "Whether an `auto` precision becomes bfloat16.")
    pixel_mean: tuple[float, float, float] = setting(
        IMAGENET_MEAN, "The RGB mean to subtract, from 0 to 1; by default the backbone's own."
    )
    pixel_std: tuple[Positive, Positive, Positive] = setting(
        IMAGENET_STD, "The RGB standard deviation to divide by; by default the backbone's own."
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        low, high = self.min_level, self.max_level
        if low != "auto" and low > (5 if high == "auto" else min(5, high)):
            raise ValueError("min_level must not exceed max_level, or 5")
        return self

    @property
    def levels(self) -> range:
        low: int = resolved(self.min_level, "architecture.min_level")
        high: int = resolved(self.max_level, "architecture.max_level")
        return range(low, high + 1)

    @property
    def asked_precision(self) -> Precision | Auto:
        if self.precision == "auto" and self.use_bfloat16 is not None:
            return "bfloat16" if self.use_bfloat16 else "float32"
        return self.precision


class Anchor(Section):
    anchor_size: Positive | Auto = setting(4.0, "The side of the smallest anchor, in strides.")
    num_scales: Count = setting(3, "The number of anchor sizes per pyramid level.")
    aspect_ratios: Annotated[tuple[Positive, ...], Field(min_length=1)] = setting(
        (1.0, 2.0, 0.5), "The anchors' aspect ratios, as width over height."
    )

    @property
    def per_location(self) -> int:
        return self.num_scales * len(self.aspect_ratios)


class NormActivation(Section):
    activation: Literal["relu", "swish"] = setting("relu", "The layers' activation function.")
    batch_norm_momentum: Decay = setting(0.997, "The decay of batch norm's running statistics.")
    batch_norm_epsilon: Positive = setting(1e-4, "The epsilon in batch norm's denominator.")
    batch_norm_trainable: bool = setting(True, "Train batch norm; false freezes all of it.")
    use_sync_bn: bool = setting(False, "Synchronise batch norm's statistics across devices.")


class ResNet(Section):
    resnet_depth: Literal[10, 18, 34, 50, 101, 152, 200] = setting(50, "The ResNet's depth.")
    flavor: Literal["legacy", "timm"] | Auto = setting(
        "auto", "The ResNet variant (pooling, first shortcut, epsilon); `auto` suits the weights."
    )


class DINOv2(Section):
    hidden_size: Count | Auto = setting(
        384, "The number of channels; `auto` reads it from the weights' config.json."
    )
    num_heads: Count | Auto = setting(6, "The number of attention heads; `auto` reads it likewise.")
    num_blocks: Count | Auto = setting(
        12, "The number of blocks, which may be fewer than the weights have; `auto` takes them all."
    )
    window_size: Count | None = setting(
        None, "The longest side of an attention window, in patches; null attends globally."
    )
    global_every: Count = setting(3, "With windows, one block in this many attends globally.")


class SpineNet(Section):
    model_id: str = setting("49", "The SpineNet variant, such as 49 or 96.")


class FPN(Section):
    fpn_feat_dims: Count = setting(256, "The number of channels in each FPN level.")
    use_batch_norm: bool = setting(True, "Apply batch norm to each FPN level's output.")
    use_separable_conv: bool = setting(False, "Use depthwise separable convolutions in the FPN.")


class Postprocess(Section):
    score_threshold: Fraction = setting(0.05, "The lowest score of a detection that is kept.")
    pre_nms_num_boxes: Count | Auto = setting(5000, "The number of boxes per image that enter NMS.")
    nms_iou_threshold: Fraction = setting(0.5, "The IoU threshold of NMS.")
    class_agnostic: bool = setting(False, "Let NMS drop a box for one of another class too.")
    voting_iou: Fraction | None = setting(
        None, "The IoU threshold of box voting, which averages nearby candidates; null is off."
    )
    max_total_size: Count | Auto = setting(100, "The maximum number of detections per image.")

    @property
    def num_voters(self) -> int:
        """How many of the best candidates take part in box voting."""
        return 8 * int(resolved(self.max_total_size, "postprocess.max_total_size"))

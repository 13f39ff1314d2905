"""The settings that every model has. Names and defaults follow `official.legacy.detection`."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, field_validator, model_validator

from configs import durations, user_code
from configs.durations import Duration
from configs.section import (
    Auto,
    Count,
    Decay,
    Fraction,
    Natural,
    Positive,
    Section,
    resolved,
    setting,
)
from configs.task import IMAGENET_MEAN, IMAGENET_STD, ImageSpec, Task
from configs.training import Eval, Summary, Train

Precision = Literal["float32", "bfloat16", "float16"]
Degrees = Annotated[float, Field(ge=0, le=45)]
Level = Annotated[int, Field(ge=2, le=8)]
MODEL_GARDEN_BACKBONES = "spinenet", "spinenet_mobile", "mobilenet", "mobiledet", "efficientnet"


def _name_or_class(*names: str) -> AfterValidator:
    def check(value: str) -> str:
        if value not in names and ":" not in value:
            raise ValueError(f"one of {', '.join(names)}, module:Class or file.py:Class")
        return user_code.anchored(value)

    return AfterValidator(check)


def is_url(path: object) -> bool:
    """Whether only `tf.io.gfile` can reach it, as with `gs://…`."""
    return isinstance(path, str) and "://" in path


class StrategyConfig(Section):
    num_gpus: Natural | None = setting(None, "GPUs to use on each machine; null is all.")
    cpu_replicas: Count | None = setting(None, "Split the CPU into this many devices, to test.")
    all_reduce_alg: Literal["nccl", "hierarchical_copy", "ring"] | None = setting(
        None, "How gradients are summed among devices; null leaves it to TensorFlow."
    )
    num_packs: Natural = setting(1, "Messages that the GPUs of one machine sum gradients in.")
    worker_hosts: str | None = setting(None, "Every worker's HOST:PORT, with commas between.")
    task_index: int = setting(-1, "This worker's place among them; 0 is the chief.")
    tpu: str | None = setting(None, "The TPU's name; null is `local`, that of a TPU VM.")


class Data(Section):
    path: str | None = setting(None, "`--data`; null is the demo set.")
    val_path: str | None = setting(None, "`--val_data`.")
    images: str | None = setting(None, "`--images`.")
    format: str | None = setting(None, "`--format`, where a folder holds labels in several.")
    more_val: dict[str, str] = setting({}, "Further validation sets, as name: path.")


class Input(Section):
    classes: tuple[str, ...] | dict[str, str] | Auto = setting(
        "auto", "The classes to train on: a list, or a map from the data's names to the model's."
    )
    output_size: tuple[Count, Count] | Auto = setting(
        (640, 640), "Height and width that images are fitted into, keeping their shape."
    )
    shorter_side: Count | None = setting(None, "Also keep their shorter side within this.")
    max_num_instances: Count | Auto = setting(100, "Most objects of one image that train.")
    aug_rand_hflip: bool = setting(True, "Flip half of the images left to right.")
    aug_rand_vflip: bool = setting(False, "Flip half of them top to bottom.")
    aug_rand_quarter_turns: bool = setting(False, "Turn them by a random multiple of 90 degrees.")
    aug_rotate_degrees: Degrees = setting(0.0, "Turn them by up to this much either way.")
    aug_shear_degrees: Degrees = setting(0.0, "Shear them by up to this much either way.")
    aug_color_jitter: Fraction = setting(0.0, "Vary brightness, contrast, saturation and hue.")
    aug_mosaic: Fraction = setting(0.0, "Share of examples made of four images.")
    aug_scale_min: Positive = setting(1.0, "Least random zoom. 0.1 to 2 is large-scale jitter.")
    aug_scale_max: Positive = setting(1.0, "Greatest random zoom; what overflows is cropped.")
    aug_plain_ending: Duration = setting(0, "So much of a run's end has no zooms or mosaics.")
    repeat_factor_threshold: Fraction = setting(
        0.0, "Repeat the images of classes that are in less than this share of them; 0 is off."
    )
    skip_crowd_during_training: bool = setting(
        True, "Crowds are neither objects nor background; false makes them objects."
    )
    match_threshold: Fraction = setting(0.5, "IoU matching: an anchor is positive from here.")
    unmatched_threshold: Fraction = setting(0.5, "IoU matching: an anchor is negative below this.")
    strict: bool = setting(False, "Refuse faulty images and labels instead of skipping them.")
    cache_megabytes: Natural = setting(1024, "Memory for decoded images.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.aug_scale_min > self.aug_scale_max:
            raise ValueError("aug_scale_min must not exceed aug_scale_max")
        if durations.parse(self.aug_plain_ending).unit == "minute":
            raise ValueError("aug_plain_ending cannot follow the clock: give steps, epochs or %")
        if self.unmatched_threshold > self.match_threshold:
            raise ValueError("unmatched_threshold must not exceed match_threshold")
        if not self.classes:
            raise ValueError("classes is empty: name at least one, or use auto")
        return self

    @property
    def renames(self) -> dict[str, str]:
        """The model's class for each name in the data. A model's own names stand for themselves."""
        classes = resolved(self.classes, "input.classes")
        if isinstance(classes, dict):
            return {name: name for name in classes.values()} | classes
        return {name: name for name in classes}

    @property
    def class_names(self) -> list[str]:
        """The model's classes. Class 1 is the first; 0 is the background."""
        return list(dict.fromkeys(self.renames.values()))

    @property
    def size(self) -> tuple[int, int]:
        return resolved(self.output_size, "input.output_size")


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
    min_level: Level | Auto = setting(3, "Finest pyramid level; its stride is 2^level.")
    max_level: Level | Auto = setting(7, "Coarsest pyramid level.")
    num_classes: Annotated[int, Field(ge=2)] | Auto = setting(
        "auto", "The number of classes, plus one for the background."
    )
    precision: Precision | Auto = setting(
        "auto", "Of the arithmetic; `auto` is bfloat16 where the hardware has it."
    )
    use_bfloat16: bool | None = setting(None, "Where `precision` is `auto`: bfloat16 or float32.")
    pixel_mean: tuple[float, float, float] = setting(
        IMAGENET_MEAN, "The RGB mean, from 0 to 1; left at the default, it is the backbone's own."
    )
    pixel_std: tuple[Positive, Positive, Positive] = setting(
        IMAGENET_STD, "The RGB standard deviation; left at the default, it is the backbone's own."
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
    anchor_size: Positive | Auto = setting(4.0, "Side of the smallest anchor, in strides.")
    num_scales: Count = setting(3, "Anchor sizes per octave.")
    aspect_ratios: Annotated[tuple[Positive, ...], Field(min_length=1)] = setting(
        (1.0, 2.0, 0.5), "Widths over heights."
    )

    @property
    def per_location(self) -> int:
        return self.num_scales * len(self.aspect_ratios)


class NormActivation(Section):
    activation: Literal["relu", "swish"] = setting("relu", "The non-linearity.")
    batch_norm_momentum: Decay = setting(0.997, "Of the moving statistics.")
    batch_norm_epsilon: Positive = setting(1e-4, "Added to the variance.")
    batch_norm_trainable: bool = setting(True, "False fixes every batch norm for good.")
    use_sync_bn: bool = setting(False, "Take batch statistics over all devices.")


class ResNet(Section):
    resnet_depth: Literal[10, 18, 34, 50, 101, 152, 200] = setting(50, "Number of layers.")
    flavor: Literal["legacy", "timm"] | Auto = setting(
        "auto",
        "Whose pooling, first shortcut and batch norm epsilon to use; `auto` follows the weights.",
    )


class SpineNet(Section):
    model_id: str = setting("49", "Which SpineNet.")


class FPN(Section):
    fpn_feat_dims: Count = setting(256, "Channels of every level.")
    use_batch_norm: bool = setting(True, "Normalise each level's output.")
    use_separable_conv: bool = setting(False, "Use depthwise separable convolutions.")


class Postprocess(Section):
    score_threshold: Fraction = setting(0.05, "Lowest score that is kept.")
    pre_nms_num_boxes: Count | Auto = setting(5000, "Candidates per image that enter NMS.")
    nms_iou_threshold: Fraction = setting(0.5, "Overlap at which the weaker of a class goes.")
    voting_iou: Fraction | None = setting(
        None, "A kept box becomes the mean of its class's candidates that overlap it this much."
    )
    max_total_size: Count | Auto = setting(100, "Most detections per image.")


class Params(Section):
    type: str = setting(
        "retinanet", "`retinanet`, `mask_rcnn`, `detr`, `module:Class` or `file.py:Class`."
    )
    seed: Annotated[Natural, Field(lt=2**32)] = setting(
        0, "Fixes weights, data order and augmentation."
    )
    model_dir: str = setting("", "`--model_dir`; empty is a new folder under `runs/`.")
    strategy_type: Literal[
        "auto", "off", "one_device", "mirrored", "multi_worker_mirrored", "tpu"
    ] = setting("auto", "The `tf.distribute` strategy; `auto` uses every GPU and worker.")
    use_tpu: bool = setting(False, "Makes the strategy `auto` mean `tpu`.")
    strategy_config: StrategyConfig = StrategyConfig()
    enable_xla: bool | Auto = setting("auto", "Compile the steps; `auto` does on accelerators.")
    enable_summary: bool = setting(False, "Write TensorBoard summaries.")
    data: Data = Data()
    input: Input = Input()
    architecture: Architecture = Architecture()
    anchor: Anchor = Anchor()
    norm_activation: NormActivation = NormActivation()
    resnet: ResNet = ResNet()
    spinenet: SpineNet = SpineNet()
    fpn: FPN = FPN()
    postprocess: Postprocess = Postprocess()
    train: Train = Train()
    eval: Eval = Eval()
    summary: Summary = Summary()

    @field_validator("strategy_type", mode="before")
    @classmethod
    def _synchronous(cls, value: object) -> object:
        if value == "parameter_server":
            raise ValueError("multi_worker_mirrored, since parameter servers update asynchronously")
        return value

    @property
    def num_classes(self) -> int:
        """With the background."""
        if self.architecture.num_classes == "auto" and self.input.classes != "auto":
            return len(self.input.class_names) + 1
        return resolved(self.architecture.num_classes, "architecture.num_classes")

    @property
    def resnet_flavor(self) -> str:
        if self.resnet.flavor != "auto":
            return self.resnet.flavor
        path = self.train.checkpoint.path
        from_timm = path == "imagenet" or path.startswith("hf://") or path.endswith(".safetensors")
        return "timm" if from_timm else "legacy"

    @property
    def mask_crop_size(self) -> int | None:
        """Side of the squares that true masks travel in; None for a model that takes no masks."""
        return None

    def default_task(self) -> Task:
        """The task that these settings imply, unless the model's class declares another."""
        architecture = self.architecture
        task = Task(ImageSpec(pixel_mean=architecture.pixel_mean, pixel_std=architecture.pixel_std))
        return task.with_field("masks") if self.mask_crop_size else task

    @property
    def is_compiled(self) -> bool:
        """Whether steps go through XLA, which needs every shape to be known."""
        return self.enable_xla is True or self.strategy_type == "tpu"

    def object_limits(self) -> dict[str, str]:
        """The settings that cap the objects of one image, and what to do if they are too low."""
        keys = "input.max_num_instances", "postprocess.max_total_size"
        return {key: f"Set {key} to auto." for key in keys}

    def limits_for(self, detections: int) -> dict[str, int]:
        """What the `auto` limits must be to let that many detections of one image through."""
        return {
            "postprocess.max_total_size": detections,
            "postprocess.pre_nms_num_boxes": max(3000, 15 * detections),
        }

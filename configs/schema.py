"""The settings that every model has. Names and defaults follow `official.legacy.detection`."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, field_validator, model_validator

from configs import durations, recipes, user_code
from configs.durations import Duration
from configs.errors import InputError
from configs.legacy import Tree
from configs.limits import LEAST_TILE_SIDE
from configs.pixel_format import PixelFormat, PixelType, Range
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
TileSide = Annotated[Count, Field(ge=LEAST_TILE_SIDE)]
Level = Annotated[int, Field(ge=2, le=8)]
_FIRST_DATA_SETTINGS = {"path", "val_path", "images", "format", "more_val"}
MODEL_GARDEN_BACKBONES = "spinenet", "spinenet_mobile", "mobilenet", "mobiledet", "efficientnet"


def _name_or_class(*names: str) -> AfterValidator:
    def check(value: str) -> str:
        if value not in names and ":" not in value:
            raise ValueError(f"one of {', '.join(names)}, module:Class or file.py:Class")
        return user_code.anchored(value)

    return AfterValidator(check)


def is_url(path: object) -> bool:
    """Whether only `tf.io.gfile` can reach the path, as with `gs://…`."""
    return isinstance(path, str) and "://" in path


class StrategyConfig(Section):
    num_gpus: Natural | None = setting(None, "The number of GPUs per machine; null uses all.")
    cpu_replicas: Count | None = setting(None, "Split the CPU into this many logical devices.")
    all_reduce_alg: Literal["nccl", "hierarchical_copy", "ring"] | None = setting(
        None, "The all-reduce algorithm that sums gradients; null lets TensorFlow choose."
    )
    num_packs: Natural = setting(1, "The number of gradient buckets in a multi-GPU all-reduce.")
    worker_hosts: str | None = setting(None, "Every worker's HOST:PORT, separated by commas.")
    task_index: int = setting(-1, "This worker's index in `worker_hosts`; 0 is the chief.")
    tpu: str | None = setting(None, "The TPU's name; null means `local`, as on a TPU VM.")


class Data(Section):
    path: str | None = setting(None, "The training data (`--data`); null uses the demo set.")
    more_paths: tuple[str, ...] = setting((), "Further data sets that join it (`--data` again).")
    val_path: str | None = setting(None, "A separate validation data set (`--val_data`).")
    images: str | None = setting(None, "The images' folder, if it is separate (`--images`).")
    format: str | None = setting(None, "The label format to read, if the data holds several.")
    more_val: dict[str, str] = setting({}, "Further validation sets, as a map from name to path.")
    hold_out: Literal["auto", "content", "position"] = setting(
        "auto",
        "What picks the tenth to validate on; `auto` is content, unless a run began otherwise.",
    )

    @model_validator(mode="before")
    @classmethod
    def _as_it_was_run(cls, given: Any) -> Any:
        """A run's params.yaml lists every setting. One without `hold_out` went by position."""
        is_whole = isinstance(given, dict) and given.keys() == _FIRST_DATA_SETTINGS
        return given | {"hold_out": "position"} if is_whole else given

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.more_paths and not self.path:
            raise ValueError("more_paths needs a path to join")
        return self

    @property
    def paths(self) -> list[str]:
        return [self.path, *self.more_paths] if self.path else []


class Teacher(Section):
    path: str | None = setting(None, "A MODEL or an export to learn from too (`--teacher`).")
    unlabelled: str | None = setting(None, "The folder of images for it to label (`--unlabelled`).")
    sure_from: Fraction | None = setting(
        None, "The lowest score of a detection that becomes a label; null is the teacher's own."
    )
    unsure_from: Fraction | None = setting(
        None, "The lowest score of one that is not background either; null is half of that."
    )


class Input(Section):
    classes: tuple[str, ...] | dict[str, str] | Auto = setting(
        "auto", "The classes to train on: a list, or a map from the data's names to the model's."
    )
    output_size: tuple[Count, Count] | Auto = setting(
        (640, 640), "The height and width that images are resized into."
    )
    keep_aspect_ratio: bool = setting(True, "Pad images to `output_size`; false stretches them.")
    shorter_side: Count | None = setting(None, "An upper limit on a resized image's shorter side.")
    antialias: bool | Auto = setting(
        False, "Shrink images by averaging over areas; `auto` does, unless the run began without."
    )
    tile: tuple[TileSide, TileSide] | Literal["auto", "off"] = setting(
        "off", "The height and width of the crops to train and predict on, in the images' pixels."
    )
    channels: Annotated[tuple[Natural, ...], Field(min_length=1)] | None = setting(
        None, "The bands to use, counted from 0, with red, green and blue first; null uses all."
    )
    pixel_range: Range | tuple[Range, ...] | None = setting(
        None, "The values that are black and white, or a pair for each channel; null finds them."
    )
    pixel_type: PixelType | None = setting(
        None, "The type of the images' values. It is found, and stays null for 8-bit RGB."
    )
    num_bands: Count | None = setting(None, "The images' number of bands, which is found likewise.")
    max_num_instances: Count | Auto = setting(100, "The most objects per image used in training.")
    aug_rand_hflip: bool = setting(True, "Flip images horizontally with probability 0.5.")
    aug_rand_vflip: bool = setting(False, "Flip images vertically with probability 0.5.")
    aug_rand_quarter_turns: bool = setting(False, "Rotate images by random multiples of 90°.")
    aug_rotate_degrees: Annotated[float, Field(ge=0, le=180)] = setting(
        0.0, "The maximum random rotation, in degrees; 180 is free rotation."
    )
    aug_rotate_probability: Fraction = setting(1.0, "The probability of a rotation and a shear.")
    aug_shear_degrees: Degrees = setting(0.0, "The maximum random shear, in degrees.")
    aug_color_jitter: Fraction = setting(0.0, "The strength of colour jitter, from 0 to 1.")
    aug_mosaic: Fraction = setting(0.0, "The probability that an example is a four-image mosaic.")
    aug_scale_min: Positive = setting(1.0, "The minimum factor of random scale jitter.")
    aug_scale_max: Positive = setting(1.0, "The maximum factor of random scale jitter.")
    aug_plain_ending: Duration = setting(0, "The final period without scale jitter or mosaics.")
    repeat_factor_threshold: Fraction = setting(
        0.0, "Oversample the classes that occur in less than this share of the images; 0 is off."
    )
    skip_crowd_during_training: bool = setting(
        True, "Ignore crowd regions in training; false treats them as ordinary objects."
    )
    crowds_as_objects: bool = setting(
        False, "Read crowds and `difficult` objects as ordinary ones, in training and evaluation."
    )
    match_threshold: Fraction = setting(0.5, "The lowest IoU of a positive anchor.")
    unmatched_threshold: Fraction = setting(0.5, "Anchors below this IoU are negative.")
    strict: bool = setting(False, "Refuse faulty images and labels instead of skipping them.")
    cache_megabytes: Natural = setting(1024, "The size of each process's cache of decoded images.")
    workers: Natural | Auto = setting(
        "auto",
        "The processes that load training examples; 0 uses threads, as `auto` does on a CPU.",
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.aug_scale_min > self.aug_scale_max:
            raise ValueError("aug_scale_min must not exceed aug_scale_max")
        if durations.parse(self.aug_plain_ending).unit == "minute":
            raise ValueError("aug_plain_ending cannot be in minutes: give steps, epochs or %")
        if self.unmatched_threshold > self.match_threshold:
            raise ValueError("unmatched_threshold must not exceed match_threshold")
        if not self.classes:
            raise ValueError("classes is empty: name at least one, or use auto")
        if any(low >= high for low, high in self.ranges_for(len(self.channels or ())) or ()):
            raise ValueError("pixel_range must go from a lower value to a higher one")
        return self

    def ranges_for(self, count: int) -> tuple[Range, ...] | None:
        """`pixel_range` with a pair for each of so many channels. A count of 0 takes any number."""
        given: Any = self.pixel_range
        if given and not isinstance(given[0], tuple):
            return (given,) * (count or 1)
        if given is not None and count not in (0, len(given)):
            raise InputError(f"input.pixel_range has {len(given)} pairs for {count} channels")
        return tuple(given) if given else None

    @property
    def pixel_format(self) -> PixelFormat | None:
        """None for plain 8-bit RGB."""
        if not (self.pixel_type and self.num_bands):
            return None
        channels = self.channels or tuple(range(self.num_bands))
        ranges = self.ranges_for(len(channels))
        return PixelFormat(self.pixel_type, self.num_bands, channels, ranges) if ranges else None

    @property
    def num_channels(self) -> int:
        """The number of channels of the network's input."""
        return len(self.pixel_format.inputs()) if self.pixel_format else 3

    @property
    def tile_size(self) -> tuple[int, int] | None:
        return None if isinstance(self.tile, str) else self.tile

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
    nms_iou_threshold: Fraction = setting(0.5, "The IoU threshold of per-class NMS.")
    voting_iou: Fraction | None = setting(
        None, "The IoU threshold of box voting, which averages nearby candidates; null is off."
    )
    max_total_size: Count | Auto = setting(100, "The maximum number of detections per image.")

    @property
    def num_voters(self) -> int:
        """How many of the best candidates take part in box voting."""
        return 8 * int(resolved(self.max_total_size, "postprocess.max_total_size"))


class Params(Section):
    """Every setting of a run, validated and frozen. A model's own settings extend it."""

    type: str = setting(
        "retinanet",
        "The model: retinanet, mask_rcnn, detr, dfine, `module:Class` or `file.py:Class`.",
    )
    seed: Annotated[Natural, Field(lt=2**32)] = setting(
        0, "The seed of the initial weights, the data order and the augmentation."
    )
    model_dir: str = setting("", "The run's folder; empty makes a new one under `runs/`.")
    strategy_type: Literal[
        "auto", "off", "one_device", "mirrored", "multi_worker_mirrored", "tpu"
    ] = setting("auto", "The `tf.distribute` strategy; `auto` uses every GPU and worker.")
    use_tpu: bool = setting(False, "Train on a TPU, if `strategy_type` is `auto`.")
    strategy_config: StrategyConfig = StrategyConfig()
    enable_xla: bool | Auto = setting("auto", "Compile with XLA; `auto` does so on GPUs.")
    enable_summary: bool = setting(False, "Write TensorBoard summaries.")
    data: Data = Data()
    teacher: Teacher = Teacher()
    input: Input = Input()
    architecture: Architecture = Architecture()
    anchor: Anchor = Anchor()
    norm_activation: NormActivation = NormActivation()
    resnet: ResNet = ResNet()
    dinov2: DINOv2 = DINOv2()
    spinenet: SpineNet = SpineNet()
    fpn: FPN = FPN()
    postprocess: Postprocess = Postprocess()
    train: Train = Train()
    eval: Eval = Eval()
    summary: Summary = Summary()
    _asked: Tree | None = None

    @field_validator("strategy_type", mode="before")
    @classmethod
    def _synchronous(cls, value: object) -> object:
        if value == "parameter_server":
            raise ValueError("multi_worker_mirrored, since parameter servers update asynchronously")
        return value

    @property
    def asked(self) -> Tree | None:
        """What the user has set, while `auto` has yet to pick a recipe. Otherwise it is None."""
        return self._asked

    def standing_in(self, asked: Tree) -> Self:
        """A copy that stands in for the recipe which `auto` will put under these settings."""
        copy = self.model_copy()
        copy._asked = asked
        return copy

    def replace(self, changes: dict[str, Any]) -> Self:
        changed = super().replace(changes)
        if (asked := self._asked) is None:
            return changed
        for key, value in changes.items():
            asked = recipes.merge(asked, recipes.nested(key, value))
        return changed.standing_in(asked)

    @property
    def num_classes(self) -> int:
        """The number of classes, including the background."""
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
        """The side of a batch's ground-truth mask crops; None for a model without masks."""
        return None

    def default_task(self) -> Task:
        """The task that these settings imply, unless the model's class declares another."""
        count, rgb = (
            self.input.num_channels,
            (self.architecture.pixel_mean, self.architecture.pixel_std),
        )
        mean, std = (each + (sum(each) / 3,) * (count - 3) for each in rgb)
        task = Task(ImageSpec(count, pixel_mean=mean, pixel_std=std))
        return task.with_field("masks") if self.mask_crop_size else task

    @property
    def is_compiled(self) -> bool:
        """Whether steps go through XLA, which needs every shape to be known."""
        return self.enable_xla is True or self.strategy_type == "tpu"

    @property
    def has_nms(self) -> bool:
        return True

    def inherited_settings(self) -> list[str]:
        """The keys that, if left at their defaults, follow a starting model of the same type."""
        return []

    def object_limits(self) -> dict[str, str]:
        """The settings that cap the objects of one image, and what to do if they are too low."""
        keys = "input.max_num_instances", "postprocess.max_total_size"
        return {key: f"Set {key} to auto." for key in keys}

    def limits_for(self, detections: int) -> dict[str, int]:
        """The values of the `auto` limits that allow that many detections per image."""
        return {
            "postprocess.max_total_size": detections,
            "postprocess.pre_nms_num_boxes": max(3000, 15 * detections),
        }

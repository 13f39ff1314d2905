"""The settings that every model has, and their validation.

Names and defaults follow `official.legacy.detection`."""

import difflib
import shlex
import typing
from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import Field, ValidationError, field_validator
from pydantic.fields import FieldInfo

from configs import recipes
from configs.data import Data, Input, Teacher
from configs.errors import InputError
from configs.legacy import Tree
from configs.network import (
    FPN,
    Anchor,
    Architecture,
    DINOv2,
    NormActivation,
    Postprocess,
    ResNet,
    SpineNet,
)
from configs.section import Auto, Count, Natural, Section, resolved, setting
from configs.task import ImageSpec, Task
from configs.training import Eval, Summary, Train

S = TypeVar("S", bound=Section)
_ELSEWHERE = {  # what other frameworks call a setting, and the same as one of our overrides
    ("epochs", "num_epochs", "max_epochs"): "train.total_steps={} epochs",
    ("steps", "num_steps", "max_iter"): "train.total_steps={}",
    ("lr", "lr0", "base_lr", "learning_rate"): "train.learning_rate.init_learning_rate={}",
    ("batch", "batch_size"): "train.batch_size={}",
    ("imgsz", "img_size", "image_size", "input_size", "size"): "input.output_size=[{0},{0}]",
}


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

    def with_asked(self, asked: Tree | None) -> Self:
        """A copy for which `auto` has yet to pick a recipe; with None, one that is final."""
        copy = self.model_copy()
        copy._asked = asked
        return copy

    def replace(self, changes: dict[str, Any]) -> Self:
        changed = super().replace(changes)
        if (asked := self._asked) is None:
            return changed
        for key, value in changes.items():
            asked = recipes.merge(asked, recipes.nested(key, value))
        return changed.with_asked(asked)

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
        count = self.input.num_channels
        mean, std = self.architecture.pixel_mean, self.architecture.pixel_std
        further = count - 3  # channels, which take the average of the colours' values
        image = ImageSpec(
            count,
            pixel_mean=mean + (sum(mean) / 3,) * further,
            pixel_std=std + (sum(std) / 3,) * further,
        )
        task = Task(image)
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

    def values_for(self, mean_objects: float) -> dict[str, float]:
        """The values of the `auto` settings that follow the mean number of objects per image."""
        return {}

    def limits_for(self, detections: int) -> dict[str, int]:
        """The values of the `auto` limits that allow that many detections per image."""
        return {
            "postprocess.max_total_size": detections,
            "postprocess.pre_nms_num_boxes": max(3000, 15 * detections),
        }


def validate(schema: type[S], tree: dict[str, Any], source: object) -> S:
    try:
        return schema.model_validate(tree)
    except ValidationError as error:
        raise InputError(f"{source}: {' '.join(_messages(schema, error))}") from None


def declared(schema: type[Section]) -> Iterator[tuple[str, FieldInfo]]:
    """The sections and settings that are offered to users, by their dotted keys."""
    return ((key, field) for key, field in accepted(schema) if field.exclude_if is None)


def accepted(schema: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every dotted key that validates, with the retired ones and those of a list's entries."""
    for name, field in schema.model_fields.items():
        yield prefix + name, field
        for kind in (field.annotation, *typing.get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Section):
                yield from accepted(kind, f"{prefix}{name}.")


def _messages(schema: type[Section], error: ValidationError) -> Iterator[str]:
    fields, offered = dict(accepted(schema)), list(dict(declared(schema)))
    expected: dict[str, list[str]] = defaultdict(list)  # a union fails once for each of its types
    given: dict[str, object] = {}
    for fault in error.errors():
        names = [str(part) for part in fault["loc"] if not isinstance(part, int)]
        reason = fault["msg"].removeprefix("Value error, ").removeprefix("Input should be ")
        if fault["type"] in ("extra_forbidden", "invalid_key"):
            yield _unknown(".".join(names) or str(fault["loc"][0]), fault["input"], offered)
            continue
        while names and ".".join(names) not in fields:
            names.pop()
        key = ".".join(names)
        is_section = not key or any(other.startswith(f"{key}.") for other in fields)
        if fault["type"] == "missing" and isinstance(fault["input"], dict):
            yield f"{key} must be given."
        elif fault["type"] == "model_type":
            advice = _as_ours(key.rpartition(".")[2], fault["input"])
            refusal = f"{key} is a group of settings, so it cannot be {fault['input']!r}."
            yield f"{refusal} {advice}".strip()
        elif fault["type"] == "value_error" and is_section:
            yield f"In {key or 'the settings'}, {reason}."
        else:
            listed = {"tuple_type": "a list", "missing": "a longer list", "dict_type": "a map"}
            expected[key].append(listed.get(fault["type"], reason.split(", unable to")[0]))
            given.setdefault(key, fault["input"])
    for key, reasons in expected.items():
        yield f"{key} cannot be {given[key]!r}: expected {', or '.join(dict.fromkeys(reasons))}."


def _unknown(key: str, value: object, known: list[str]) -> str:
    name = key.rpartition(".")[2]
    if not isinstance(value, dict):  # a value cannot go to a section
        known = [one for one in known if not any(other.startswith(f"{one}.") for other in known)]
    misplaced = [other for other in known if other.rpartition(".")[2] == name]
    nearest = difflib.get_close_matches(
        key, misplaced or known, n=1, cutoff=0 if misplaced else 0.8
    )
    advice = f"Did you mean {nearest[0]}?" if nearest else "`detection settings auto` lists them."
    return f"{key} is not a setting. {_as_ours(name, value) or advice}"


def _as_ours(name: str, value: object) -> str:
    """Advice for a number under a name that other frameworks have."""
    for names, override in _ELSEWHERE.items():
        if name in names and isinstance(value, int | float):
            return f"Give --set {shlex.quote(override.format(value))}."
    return ""

"""What a detector takes and gives: the form of its images, and the fields of each object."""

import functools
import importlib
import inspect
import json
import pkgutil
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

from configs import user_code
from configs.errors import InputError, blaming

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class ImageSpec:
    """A model's input images. The mean and deviation are per channel, on a scale from 0 to 1."""

    channels: int = 3
    dtype: str = "uint8"
    pixel_mean: tuple[float, ...] = IMAGENET_MEAN
    pixel_std: tuple[float, ...] = IMAGENET_STD


@dataclass(frozen=True)
class Task:
    """A detector's images and per-object fields, as `Model.task` declares them.

    The first field is `boxes`. Another is `masks`, `keypoints`, `corners`, or a subclass of `Field`
    as `module:Class`. A field's options, such as the names of keypoints, follow it as JSON.
    """

    image: ImageSpec = ImageSpec()
    fields: tuple[str, ...] = ("boxes",)

    def __post_init__(self) -> None:
        if self.fields[:1] != ("boxes",):
            raise InputError(f"A task's fields must start with boxes, and {self.fields} do not.")

    def with_field(self, field: str | type, **options: Any) -> Self:
        """Returns the task with one more field, which is given by its name or as its class.

        `options` are JSON values for the class's constructor. Models and exports store them.
        """
        kind = field if isinstance(field, str) else f"{field.__module__}:{field.__name__}"
        return replace(self, fields=tuple(distinct([*self.fields, reference_to(kind, options)])))

    @property
    def kinds(self) -> list[str]:
        """The fields without their options."""
        return [kind_of(each) for each in self.fields]


def reference_to(kind: str, options: dict[str, Any]) -> str:
    return f"{kind} {json.dumps(options, ensure_ascii=False)}" if options else kind


def kind_of(reference: str) -> str:
    return reference.partition(' {"')[0]


def distinct(references: Iterable[str]) -> list[str]:
    """Each kind of field once, in its first place and with its last options."""
    return list({kind_of(each): each for each in references}.values())


class FieldSpec:
    """What the parts of a field in `dataloader`, `modeling` and `detection` all know of it."""

    name: str  # its key in batches, outputs and exports
    shape: tuple[int, ...] = ()  # of one object's value

    @property
    def coco_key(self) -> str:
        """Its key in COCO annotations and results."""
        return self.name


@functools.cache
def built_in_fields(package: str) -> tuple[str, ...]:
    """The names of the package's files, with `boxes` first."""
    names = [each.name for each in pkgutil.iter_modules(importlib.import_module(package).__path__)]
    return tuple(sorted(names, key=lambda name: name != "boxes"))


@functools.cache
def find_field(package: str, reference: str) -> Any:
    """A built-in field is the class named like its file in `package`. A user's serves them all."""
    kind: Any = None
    reference, options = kind_of(reference), reference.removeprefix(kind_of(reference))
    if reference in built_in_fields(package):
        kind = getattr(importlib.import_module(f"{package}.{reference}"), reference.title())
    elif ":" in reference:
        kind = user_code.find(reference, "The task's field")
    if not (isinstance(kind, type) and issubclass(kind, importlib.import_module(package).Field)):
        names = ", ".join(built_in_fields(package))
        raise InputError(f"The field {reference} is not {names} or a subclass of detection.Field.")
    if not hasattr(kind, "name"):
        raise InputError(f"The field {reference} must have a `name`.")
    with blaming(f"The options of the field {reference}", "Correct them.", TypeError, ValueError):
        given = json.loads(options or "{}")
        inspect.signature(kind).bind(**given)
    return kind(**given)

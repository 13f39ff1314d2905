"""What a detector takes and gives: the form of its images, and the fields of each object."""

import functools
import importlib
import pkgutil
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

from configs import user_code
from configs.errors import InputError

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

    A field is `boxes`, `masks`, or a subclass of `Field` as `module:Class` or `file.py:Class`.
    """

    image: ImageSpec = ImageSpec()
    fields: tuple[str, ...] = ("boxes",)

    def with_field(self, field: str | type) -> Self:
        """Returns the task with one more field, which is given by its name or as its class."""
        reference = field if isinstance(field, str) else f"{field.__module__}:{field.__name__}"
        return replace(self, fields=(*self.fields, reference))


def find_fields(package: str, references: Iterable[str]) -> dict[str, Any]:
    """The fields by reference, as `package` has them: a built-in one is its file of that name."""
    return {reference: _field(package, reference) for reference in references}


@functools.cache
def built_in_fields(package: str) -> tuple[str, ...]:
    """The names of the package's files, with `boxes` first, since other fields refer to them."""
    names = [each.name for each in pkgutil.iter_modules(importlib.import_module(package).__path__)]
    return tuple(sorted(names, key=lambda name: name != "boxes"))


@functools.cache
def _field(package: str, reference: str) -> Any:
    kind: Any = None
    if reference in built_in_fields(package):
        kind = getattr(importlib.import_module(f"{package}.{reference}"), reference.title())
    elif ":" in reference:
        kind = user_code.find(reference, "The task's field")
    if not (isinstance(kind, type) and issubclass(kind, importlib.import_module(package).Field)):
        names = ", ".join(built_in_fields(package))
        raise InputError(f"The field {reference} is not {names} or a subclass of detection.Field.")
    return kind()

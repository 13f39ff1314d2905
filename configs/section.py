"""The base class of every group of settings, and the types of their values.

A `Duration` is `500` steps, `0.5 epochs`, `10 minutes` or `25%` of the run."""

import math
import re
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from configs.errors import InputError

T = TypeVar("T")

_DURATION = re.compile(r"(\d+\.?\d*|\.\d+)(e[-+]?\d+)?\s*(?:(step|epoch|minute)s?|(%))?")


def setting(default: object, meaning: str) -> Any:
    """Declares a setting's default and its one line of meaning."""
    return Field(default, description=meaning)


def retired(default: object) -> Any:
    """Declares a key that only the stored settings of earlier releases give a value.

    It is not offered as a setting, and is written only where it differs from its default.
    """
    return Field(default, exclude_if=lambda value: value == default)


def _not_a_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("a number")
    return value


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"a regular expression ({error})") from error
    return pattern


Auto = Literal["auto"]
Count = Annotated[int, Field(gt=0), BeforeValidator(_not_a_flag)]
Natural = Annotated[int, Field(ge=0), BeforeValidator(_not_a_flag)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_not_a_flag)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_not_a_flag)]
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(_not_a_flag)]
Decay = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_not_a_flag)]
Regex = Annotated[str, AfterValidator(_compiles)]


def resolved(value: T | Auto, key: str) -> T:
    """The value of a setting that must no longer be `auto`."""
    if isinstance(value, str) and value == "auto":
        raise InputError(f"{key} is still 'auto'. Set it, or let detection.train find it.")
    return value


class Section(BaseModel):
    """A frozen group of settings that refuses unknown keys."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        protected_namespaces=(),
    )

    def as_dict(self) -> dict[str, Any]:
        """The settings as nested dictionaries of JSON values."""
        return self.model_dump(mode="json")

    def flattened(self) -> dict[str, Any]:
        """Every setting, by its dotted key."""
        flat: dict[str, Any] = {}
        for name, value in self:
            if isinstance(value, Section):
                flat |= {f"{name}.{key}": inner for key, inner in value.flattened().items()}
            else:
                flat[name] = value
        return flat

    def replace(self, changes: dict[str, Any]) -> Self:
        """A validated copy with the given dotted keys changed."""
        tree = self.as_dict()
        for key, value in changes.items():
            *parents, name = key.split(".")
            section = tree
            for parent in parents:
                section = section[parent]
            section[name] = value
        return self.model_validate(tree)


class Span(NamedTuple):
    amount: float
    unit: str  # step, epoch, minute or %


def parse_duration(duration: object) -> Span:
    found = _DURATION.fullmatch(str(duration).strip())
    if found:
        span = Span(float(found[1] + (found[2] or "")), found[3] or found[4] or "step")
        if span.unit != "step" or span.amount.is_integer():
            return span
    raise ValueError("a whole number of steps, or a length like '2 epochs', '10 minutes' or '25%'")


def duration_in_steps(duration: int | str, steps_per_epoch: float, total_steps: int) -> int | str:
    """The duration as a number of steps. Minutes stay minutes: only a clock can count them."""
    amount, unit = parse_duration(duration)
    if unit == "minute":
        return duration
    steps = amount * {"step": 1, "epoch": steps_per_epoch, "%": total_steps / 100}[unit]
    return max(1, round(steps)) if steps else 0


def period_in_steps(period: int | str, steps_per_epoch: float, total_steps: int) -> int | str:
    """A share of the run is rounded up, so that its last turn is not just before the end."""
    amount, unit = parse_duration(period)
    if unit == "%":
        return math.ceil(round(amount * total_steps / 100, 6))
    return duration_in_steps(period, steps_per_epoch, total_steps)


def _tidy_duration(duration: object) -> object:
    amount, unit = parse_duration(duration)
    return int(amount) if unit == "step" or not amount else duration


Duration = Annotated[int | str, BeforeValidator(_tidy_duration)]

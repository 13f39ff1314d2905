"""Lengths and frequencies: `500` steps, `0.5 epochs`, `10 minutes` or `25%` of the run."""

import re
from typing import Annotated, NamedTuple

from pydantic import BeforeValidator

_FORM = re.compile(r"(\d+\.?\d*|\.\d+)(e[-+]?\d+)?\s*(?:(step|epoch|minute)s?|(%))?")


class Span(NamedTuple):
    amount: float
    unit: str  # step, epoch, minute or %


def parse(duration: object) -> Span:
    found = _FORM.fullmatch(str(duration).strip())
    if found:
        span = Span(float(found[1] + (found[2] or "")), found[3] or found[4] or "step")
        if span.unit != "step" or span.amount.is_integer():
            return span
    raise ValueError("a whole number of steps, or a length like '2 epochs', '10 minutes' or '25%'")


def in_steps(duration: int | str, steps_per_epoch: float, total_steps: int) -> int | str:
    """The duration as a number of steps. Minutes stay minutes: only a clock can count them."""
    amount, unit = parse(duration)
    if unit == "minute":
        return duration
    steps = amount * {"step": 1, "epoch": steps_per_epoch, "%": total_steps / 100}[unit]
    return max(1, round(steps)) if steps else 0


def _tidy(duration: object) -> object:
    amount, unit = parse(duration)
    return int(amount) if unit == "step" or not amount else duration


Duration = Annotated[int | str, BeforeValidator(_tidy)]

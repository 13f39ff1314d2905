"""Turns a tree of settings into `Params`, or into one message that says what is wrong with it."""

import difflib
import typing
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from configs.errors import InputError
from configs.section import Section

S = TypeVar("S", bound=Section)


def validate(schema: type[S], tree: dict[str, Any], source: object) -> S:
    try:
        return schema.model_validate(tree)
    except ValidationError as error:
        raise InputError(f"{source}: {' '.join(_messages(schema, error))}") from None


def declared(schema: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every section and setting by its dotted key, those of a list's entries too."""
    for name, field in schema.model_fields.items():
        yield prefix + name, field
        for kind in (field.annotation, *typing.get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Section):
                yield from declared(kind, f"{prefix}{name}.")


def _messages(schema: type[Section], error: ValidationError) -> Iterator[str]:
    fields = dict(declared(schema))
    expected: dict[str, list[str]] = defaultdict(list)  # a union fails once for each of its types
    given: dict[str, object] = {}
    for fault in error.errors():
        names = [str(part) for part in fault["loc"] if not isinstance(part, int)]
        reason = fault["msg"].removeprefix("Value error, ").removeprefix("Input should be ")
        if fault["type"] in ("extra_forbidden", "invalid_key"):
            yield _unknown(".".join(names) or str(fault["loc"][0]), list(fields))
            continue
        while names and ".".join(names) not in fields:
            names.pop()
        key = ".".join(names)
        is_section = not key or any(other.startswith(f"{key}.") for other in fields)
        if fault["type"] == "missing" and isinstance(fault["input"], dict):
            yield f"{key} must be given."
        elif fault["type"] == "model_type":
            yield f"{key} is a group of settings, so it cannot be {fault['input']!r}."
        elif fault["type"] == "value_error" and is_section:
            yield f"In {key or 'the settings'}, {reason}."
        else:
            listed = {"tuple_type": "a list", "missing": "a longer list", "dict_type": "a map"}
            expected[key].append(listed.get(fault["type"], reason.split(", unable to")[0]))
            given.setdefault(key, fault["input"])
    for key, reasons in expected.items():
        yield f"{key} cannot be {given[key]!r}: expected {', or '.join(dict.fromkeys(reasons))}."


def _unknown(key: str, known: list[str]) -> str:
    misplaced = [each for each in known if each.rpartition(".")[2] == key.rpartition(".")[2]]
    nearest = difflib.get_close_matches(key, misplaced or known, n=1, cutoff=0)
    return f"{key} is not a setting. Did you mean {nearest[0]}?"

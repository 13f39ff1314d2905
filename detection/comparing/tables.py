"""A comparison as tables of text, for the terminal and the page."""

from string import ascii_uppercase
from typing import Any

from detection import terminal
from detection.storage import files

Table = list[list[str]]  # the first row has the headings


def of(compared: dict[str, Any]) -> dict[str, Table]:
    """By title. The models go by letters, since their paths are long."""
    models, letters = compared["models"], letters_of(compared)
    prefixes = dict.fromkeys(x for each in models for x in terminal.ap_prefixes(each))
    names = [prefix + name for prefix in prefixes for name in ("AP", "AP50")]
    tables = {"Models": [["", "model", *names, "ms an image", "MB"]]}
    for letter, each in zip(letters, models, strict=True):
        costs = f"{1000 * each['seconds_per_image']:.0f}", f"{each['bytes'] / 1e6:.1f}"
        tables["Models"].append(
            [letter, each["model"], *(_figure(each.get(x)) for x in names), *costs]
        )
    for letter, model, found in zip(letters[1:], models[1:], compared["differences"], strict=True):
        rows = [["AP", "A", letter, "difference", "95% interval", f"{letter} is"]]
        for prefix in prefixes:
            if not (whole := found.get(f"{prefix}AP") if prefix else found):
                continue
            both = [each[f"{prefix}per_class"] for each in (models[0], model)]
            scored = [name for name, each in whole["per_class"].items() if each["AP"] is not None]
            means = [
                sum(x[name] for name in scored) / len(scored) if scored else None for x in both
            ]
            rows.append(_row(f"{prefix.replace('_', 's: ')}all classes", means, whole))
            rows += [
                _row(f"  {x}", [each[x] for each in both], whole["per_class"][x]) for x in scored
            ]
        tables[f"{letter} against A, on {compared['images']} images"] = rows
    if settings := compared["settings"].items():
        rows = [
            [key, *("-" if each is None else files.to_json(each) for each in values)]
            for key, values in settings
        ]
        tables["Settings that differ"] = [["", *letters], *rows]
    return tables


def letters_of(compared: dict[str, Any]) -> list[str]:
    return [ascii_uppercase[k % 26] * (1 + k // 26) for k in range(len(compared["models"]))]


def text(compared: dict[str, Any]) -> str:
    lines = []
    for title, rows in of(compared).items():
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines += ["", title, *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)]
    return "\n".join(lines[1:])


def _row(name: str, figures: list[float | None], found: dict[str, Any]) -> list[str]:
    gap, low, high = (_figure(found[key], "+") for key in ("AP", "low", "high"))
    return [name, *map(_figure, figures), gap, f"{low} to {high}", found["verdict"]]


def _figure(value: float | None, sign: str = "") -> str:
    return "-" if value is None else f"{value:{sign}.3f}"

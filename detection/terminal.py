"""What the user reads: messages on standard error, and tables of metrics."""

import functools
import logging
import re
import threading
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

import rich.console
import rich.progress

from configs.errors import log

T = TypeVar("T")
SECONDS_BETWEEN_LINES = 15

# Users' text is never markup.
console = rich.console.Console(
    stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True
)


def printable(text: object) -> str:
    """With control characters spelt out, so that a name in the data cannot steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], str(text))


def say(text: object) -> None:
    """Prints a result."""
    print(printable(text), flush=True)


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            console.print(f"Warning: {printable(record.getMessage())}", style="yellow")
        else:
            console.print(printable(record.getMessage()))


def show_messages() -> None:
    """Prints what goes to the logger `detection`, unless the user has given it a handler."""
    if not log.handlers:
        log.addHandler(_Messages())
        log.setLevel(log.level or logging.INFO)
        log.propagate = False


def is_interactive() -> bool:
    return console.is_terminal and not console.is_dumb_terminal


def counting(items: Iterable[T], total: int, noun: str) -> Iterator[T]:
    """Shows progress through them: a bar on a terminal, and a line now and then elsewhere."""
    if is_interactive() and threading.current_thread() is threading.main_thread():
        yield from rich.progress.track(items, noun, total or None, console=console, transient=True)
        return
    started = printed_at = time.monotonic()
    for done, item in enumerate(items, start=1):
        yield item
        if time.monotonic() > printed_at + SECONDS_BETWEEN_LINES:
            printed_at = time.monotonic()
            left = timedelta(seconds=round((printed_at - started) * max(total - done, 0) / done))
            log.info("%d/%s %s%s", done, total or "?", noun, f", {left} left" if total else "")


def ap_prefixes(metrics: dict[str, Any]) -> list[str]:
    """The prefixes of the fields that have COCO's metrics here. That of the boxes is empty."""
    prefixes = [name.removesuffix("per_class") for name in metrics if name.endswith("per_class")]
    return [prefix for prefix in prefixes if f"{prefix}AP" in metrics] if "" in prefixes else []


def metrics_table(metrics: dict[str, Any]) -> str:
    """The metrics, in a column for each field that has COCO's; then AP per class."""
    prefixes = {prefix.rstrip("_") or "box": prefix for prefix in ap_prefixes(metrics) or [""]}
    widths = [max(8, len(kind) + 1) for kind in prefixes]

    def row(name: str, values: list[float | None], width: int) -> str:
        cells = ("-" if value is None else f"{value:.3f}" for value in values)
        return name.ljust(width) + "".join(map(str.rjust, cells, widths))

    unlisted = ("step", "train_seconds", "images_per_second", "per_class")
    others = [prefix for prefix in prefixes.values() if prefix]
    numbers = (name for name, value in metrics.items() if isinstance(value, int | float | None))
    bare = (functools.reduce(str.removeprefix, others, name) for name in numbers)
    names = [name for name in dict.fromkeys(bare) if name not in unlisted]
    classes = metrics.get("per_class", {})
    width = max(map(len, [*names, *classes, "AP per class"]))
    lines = [" " * width + "".join(map(str.rjust, prefixes, widths))] if others else []
    for name in names:
        lines.append(row(name, [metrics.get(prefix + name) for prefix in prefixes.values()], width))
    if classes:
        lines += ["", "AP per class"]
    for name in classes:
        values = [metrics[f"{prefix}per_class"][name] for prefix in prefixes.values()]
        lines.append(row(name, values, width))
    return "\n".join(lines)

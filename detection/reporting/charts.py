"""Lays out line charts, which the page draws as SVG."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from modeling.metrics.analysis import Curves

_WIDTH, _HEIGHT = 320, 170  # of the plot, as `page/macros.html` has it
_MAX_POINTS, _MAX_LINES = 150, 6
Series = Mapping[str, tuple[Sequence[float] | np.ndarray, Sequence[float | None] | np.ndarray]]


class Chart(NamedTuple):
    title: str
    x_label: str
    x_ticks: dict[str, float]  # each label's place
    y_ticks: dict[str, float]
    lines: dict[str, list[list[float]]]
    marker: float | None  # the place of an upright line
    values: dict[str, list[list[float]]]  # of each line's points, for the page to read out
    extent: list[float]  # the values at the left, right, bottom and top


def of_history(history: list[dict[str, Any]], metrics: list[str]) -> list[Chart]:
    """The losses, the learning rate, and these metrics on each set."""

    def series(split: str, name: str) -> tuple[list[float], list[float | None]]:
        records = [each for each in history if each["split"] == split and name in each]
        return [each["step"] for each in records], [each[name] for each in records]

    keys = dict.fromkeys((each["split"], key) for each in history for key in each)
    sets = {split for split, _ in keys} - {"train"}
    losses = {
        key if split == "train" else f"{split} {key}": series(split, key)
        for split, key in sorted(keys, key=lambda pair: pair[1] != "total_loss")
        if key == "total_loss" or (split == "train" and key.endswith("loss"))
    }
    scores = {
        key if len(sets) == 1 else f"{split} {key}": series(split, key)
        for split, key in keys
        if split != "train" and key in metrics
    }
    rate = {"learning rate": series("train", "learning_rate")}
    by_title: dict[str, Series] = {"Loss": losses, "Learning rate": rate, "Validation": scores}
    return [each for title, lines in by_title.items() if (each := chart(title, "step", lines))]


def of_thresholds(curves: Curves, min_score: float) -> Chart | None:
    """Its axes reach 1, so that the page can draw any one class in their place."""
    lines = {"precision": curves.precision, "recall": curves.recall, "F1": curves.f1}
    series = {name: (curves.score, line) for name, line in lines.items()}
    return chart("Against the threshold", "lowest score", series, min_score, reach=1)


def chart(
    title: str, x_label: str, series: Series, marker: float | None = None, reach: float = 0
) -> Chart | None:
    """Both axes include 0 and `reach`. None if there is nothing to draw."""
    lines = {name: _points(x, y) for name, (x, y) in list(series.items())[:_MAX_LINES]}
    if not (lines := {name: points for name, points in lines.items() if len(points)}):
        return None
    x_ticks, y_ticks = (_ticks(each) for each in np.vstack([*lines.values(), [reach] * 2]).T)

    def across(x: Any) -> Any:
        return np.round(np.interp(x, x_ticks[[0, -1]], [0, _WIDTH]), 1)

    def up(y: Any) -> Any:
        return np.round(np.interp(y, y_ticks[[0, -1]], [_HEIGHT, 0]), 1)

    x_labels = {f"{each:g}": across(each) for each in x_ticks}
    y_labels = {f"{each:g}": up(each) for each in y_ticks}
    drawn = {k: np.column_stack([across(v[:, 0]), up(v[:, 1])]).tolist() for k, v in lines.items()}
    marker = None if marker is None else across(marker)
    values = {
        k: [[round(x, 2), float(f"{y:.6g}")] for x, y in v.tolist()] for k, v in lines.items()
    }
    extent = [*x_ticks[[0, -1]].tolist(), *y_ticks[[0, -1]].tolist()]
    return Chart(title, x_label, x_labels, y_labels, drawn, marker, values, extent)


def _points(x: Any, y: Any) -> np.ndarray:
    """[n, 2], without the gaps. A long series is averaged in even parts."""
    points = np.array([x, y], float).T
    points = points[np.isfinite(points).all(axis=1)]
    if len(points) <= _MAX_POINTS:
        return points
    return np.array([part.mean(axis=0) for part in np.array_split(points, _MAX_POINTS)])


def _ticks(values: np.ndarray) -> np.ndarray:
    low, high = min(0, values.min()), max(0, values.max())
    span = (high - low) or 1
    power = 10.0 ** math.floor(math.log10(span / 5))
    step = next(power * each for each in (1, 2, 5, 10) if power * each >= span / 5.001)
    return step * np.arange(math.floor(low / step), math.ceil((low + span) / step - 1e-6) + 1)

"""Measures rotated boxes and one-stage masks, each beside the recipe that it is held against.

Every run is scored with the weights of its last step. `time_to_ap` measures keypoints.
"""

import argparse
import json
from pathlib import Path

from benchmarks import tuning_sets
from benchmarks.real_sets import HERE, Entry, Result
from dataloader import datasets

_ROTATED = "rotated_AP", "rotated_AP50", "rotated_angle_error"


def rotated(data: Path, out: Path) -> None:
    """rotated.yaml and retinanet.yaml, for the same number of steps."""
    for recipe in ("rotated.yaml", "retinanet.yaml"):
        _row(recipe, "default", data, out)


def masks(data: Path, out: Path) -> None:
    """mask_rcnn.yaml at its default length, and then masks.yaml for half of that time."""
    seconds = _row("mask_rcnn.yaml", "default", data, out).seconds
    _row("masks.yaml", f"{seconds / 120:.1f}", data, out)


def _row(recipe: str, length: str, data: Path, out: Path) -> Result:
    entry = Entry(recipe, HERE)
    result = entry.result(data, length, out)
    metrics = json.loads((entry.folder(length, out) / "last/metrics.json").read_text())
    further = ", ".join(f"{name} {metrics[name]:.3f}" for name in _ROTATED if metrics.get(name))
    print(f"| {' | '.join([recipe, length, *result.cells()])} | {further}", flush=True)
    return result


def main() -> None:
    measures = {each.__name__: each for each in (rotated, masks)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("data", type=Path, help="a data set with train and val splits")
    parser.add_argument("out", type=lambda path: Path(path).resolve(), help="for the runs")
    args = parser.parse_args()
    data = tuning_sets.write(dict(datasets.read(args.data).splits), args.out / "labels")
    measures[args.measure](data, args.out)


if __name__ == "__main__":
    main()

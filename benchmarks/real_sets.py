"""Judges recipes on five real data sets: AP after 3 minutes and at the default length.

Runs and results are kept in OUT, so the same command goes on where it stopped. Every run is scored
with the weights of its last step, so the validation images choose nothing. To tune a recipe, pass
--held_out: a quarter of the training images then stands in for the validation images.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from urllib.parse import quote

from benchmarks import peers, tuning_sets

HERE = Path(__file__).parents[1]
_TIMED_IMAGES = 20


@dataclass(frozen=True)
class Result:
    ap: float
    ap50: float
    mask_ap: float | None
    steps: int
    seconds: float  # from the first step to the last
    gigabytes: float  # the peak of the process that finished the run
    prediction_seconds: float  # from a file to its detections

    def cells(self) -> list[str]:
        masks = "" if self.mask_ap is None else f" (masks {self.mask_ap:.3f})"
        scores = [f"{self.ap:.3f}{masks}", f"{self.ap50:.3f}"]
        costs = [f"{self.seconds:.0f}", f"{self.gigabytes:.1f}"]
        return [*scores, str(self.steps), *costs, f"{1000 * self.prediction_seconds:.0f}"]


@dataclass(frozen=True)
class Entry:
    """A recipe with its overrides, and the checkout of this project that runs it."""

    name: str  # as in `retinanet.yaml seed=1`
    checkout: Path

    @property
    def label(self) -> str:
        return self.name if self.checkout == HERE else f"{self.name} of {self.checkout.name}"

    def folder(self, length: str, out: Path) -> Path:
        return out / quote(f"{self.label}, {length}", safe=" ,=[]")

    def result(self, data: Path, length: str, out: Path) -> Result:
        """Trains and measures, unless `out` holds the result already."""
        run = self.folder(length, out)
        stored = run.with_name(f"{run.name}.json")
        if not stored.exists():
            stored.write_text(json.dumps(asdict(self._measure(data, length, run))))
        return Result(**json.loads(stored.read_text()))

    def _measure(self, data: Path, length: str, run: Path) -> Result:
        recipe, *overrides = self.name.split()
        line = [sys.executable, self.checkout / "train.py", "--config", recipe, "--data", data]
        line += ["--model_dir", run, *(["--minutes", length] if length != "default" else [])]
        line += [part for each in overrides for part in ("--set", each)]
        process = subprocess.Popen([str(part) for part in line], stdout=sys.stderr)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{self.label} failed on {data}.")
        got = json.loads((run / "last/metrics.json").read_text())
        images = json.loads((data / "val.json").read_text())["images"][:_TIMED_IMAGES]
        timer = [sys.executable, HERE / "benchmarks/prediction_time.py", self.checkout, run]
        timed = peers.measured([*timer, *(each["file_name"] for each in images)])
        scores = got["AP"], got["AP50"], got.get("mask_AP")
        costs = got["train_seconds"], usage.ru_maxrss / 2**20, timed["seconds"]
        return Result(*scores, got["step"], *costs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("real", type=Path, help="the folder that holds the data sets")
    parser.add_argument("out", type=Path, help="the folder for the runs and their results")
    parser.add_argument(
        "--recipes", nargs="*", default=["auto"], help="each may have overrides: 'auto seed=1'"
    )
    parser.add_argument("--baseline", type=Path, help="a checkout that runs the recipes too")
    parser.add_argument("--sets", nargs="+", choices=tuning_sets.REAL, default=tuning_sets.REAL)
    parser.add_argument("--lengths", nargs="+", default=["3", "default"], help="in minutes")
    parser.add_argument("--held_out", action="store_true", help="validate on training images")
    args = parser.parse_args()
    checkouts = [HERE, args.baseline.resolve()] if args.baseline else [HERE]
    entries = [Entry(name, checkout) for name, checkout in product(args.recipes, checkouts)]

    columns = "data", "recipe", "minutes", "AP", "AP50", "steps", "seconds", "GB", "ms to predict"
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|", flush=True)
    scores: dict[tuple[str, str], list[float]] = {}
    for length, name in product(args.lengths, args.sets):
        out = args.out.resolve() / (f"{name} held out" if args.held_out else name)
        splits = tuning_sets.real(args.real.resolve(), name)
        splits = tuning_sets.hold_out(splits["train"], 4) if args.held_out else splits
        data = tuning_sets.write(splits, out / "labels")
        for entry in entries:
            result = entry.result(data, length, out)
            scores.setdefault((entry.label, length), []).append(result.ap)
            print(f"| {' | '.join([name, entry.label, length, *result.cells()])} |", flush=True)
    for (label, length), values in scores.items() if len(args.sets) > 1 else ():
        print(f"| mean | {label} | {length} | {statistics.mean(values):.3f} |{' |' * 5}")


if __name__ == "__main__":
    main()

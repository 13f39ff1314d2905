"""What a change to a recipe is worth: short runs with and without it, on every tuning set."""

import argparse
import logging
import statistics
import tempfile
from pathlib import Path

import detection
from benchmarks import tuning_sets

# Small enough for a search on two cores.
SHORT = {
    "blood_cells": [
        "train.total_steps=150",
        "input.output_size=[192,256],architecture.min_level=3",
    ],
    "nuclei": ["train.total_steps=150"],
    "photographs": ["train.total_steps=240", "input.output_size=[256,256]"],
    "demo": ["train.total_steps=300"],
    "80_classes": ["train.total_steps=500"],
}


def score(recipe: str, overrides: list[str], data: Path) -> float:
    """The recipe's own metric, at the end of a run."""
    params = detection.load_params(recipe, ["eval.every=0", *overrides])
    with tempfile.TemporaryDirectory() as run:
        metrics = detection.train(params, data, run).metrics
    return float(metrics.get("mask_AP", metrics["AP"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("real", type=Path, help="holds blood_cells, nuclei and formats")
    parser.add_argument("recipe")
    parser.add_argument("changes", nargs="*", metavar="KEY=VALUE", help="one row each")
    parser.add_argument("--sets", nargs="+", choices=SHORT, default=list(SHORT))
    parser.add_argument("--seeds", type=int, default=1, help="to average over")
    args = parser.parse_args()
    logging.getLogger("detection").setLevel(logging.ERROR)

    print(f"| change | {' | '.join(args.sets)} |\n{'|---' * (len(args.sets) + 1)}|", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        folders = {name: Path(scratch, name) for name in args.sets}
        for name, folder in folders.items():
            tuning_sets.write(
                tuning_sets.SETS[name](args.real, folder / "drawn"), folder / "labels"
            )
        for change in [[], *([each] for each in args.changes)]:
            cells = [change[0] if change else "none"]
            for name, folder in folders.items():
                runs = ([*SHORT[name], *change, f"seed={seed}"] for seed in range(args.seeds))
                mean = statistics.mean(score(args.recipe, run, folder / "labels") for run in runs)
                cells.append(f"{mean:.3f}")
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

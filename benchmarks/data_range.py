"""Trains a recipe, untouched, at the ends of its range: 1 to 80 classes, 50 to 50,000 images."""

import argparse
import logging
import tempfile
from pathlib import Path

import detection
from benchmarks import painted_shapes, tuning_sets

# Classes, training images, and whether the default length is too long to wait for on a CPU.
CASES = [(1, 50, False), (80, 500, False), (80, 50_000, True)]
_TO_SCORE_ON = 300


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("--minutes", type=float, default=3, help="for the largest set")
    args = parser.parse_args()
    logging.getLogger("detection").setLevel(logging.ERROR)

    print("| classes | images | seconds | epochs | AP | AP50 |\n" + "|---" * 6 + "|", flush=True)
    for classes, images, cut_short in CASES:
        with tempfile.TemporaryDirectory() as scratch:
            counts = {"train": images, "test": _TO_SCORE_ON}
            drawn = painted_shapes.draw(Path(scratch, "drawn"), classes, counts)
            data = tuning_sets.write(
                {"train": drawn["train"], "val": drawn["test"]}, Path(scratch, "labels")
            )
            run = detection.train(
                detection.load_params(args.recipe, ["eval.every=0"]),
                data,
                Path(scratch, "run"),
                minutes=args.minutes if cut_short else None,
            )
        got, epochs = run.metrics, run.last_step / run.params.train.steps_per_epoch
        figures = f"{got['train_seconds']:.0f} | {epochs:.2g} | {got['AP']:.3f} | {got['AP50']:.3f}"
        print(f"| {classes} | {images:,} | {figures} |", flush=True)


if __name__ == "__main__":
    main()

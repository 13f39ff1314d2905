"""Exports a run in every format, and prints each file's size, AP and time per image."""

import argparse
import logging
import tempfile
import time
from pathlib import Path

import detection
from dataloader import datasets
from detection.exporting.formats import FORMATS
from detection.inference.detector import Detector
from detection.inference.exported import Exported


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("data", type=Path, help="with a val split")
    args = parser.parse_args()
    logging.getLogger("detection").setLevel(logging.ERROR)
    val = datasets.read(args.data).splits["val"]

    def row(name: str, path: Path, detector: Detector) -> None:
        metrics, images = (
            detector.evaluate_split(val).metrics,
            [each.path for each in val.records[:20]],
        )
        detector.predict(images[:4])
        started = time.monotonic()
        detector.predict(images)
        pace = 1000 * (time.monotonic() - started) / len(images)
        size = sum(each.stat().st_size for each in (path, *path.rglob("*"))) / 1e6
        scores = " / ".join(f"{metrics[key]:.4f}" for key in ("AP", "mask_AP") if key in metrics)
        print(f"| {name} | {scores} | {size:.1f} | {pace:.0f} |", flush=True)

    print("| file | AP | MB | ms an image |\n|---|---|---|---|")
    row("the model", args.run / "model", detection.load(args.run))
    for name, format_ in FORMATS.items():
        for precision in format_.precisions:
            with tempfile.TemporaryDirectory() as scratch:
                path = detection.export(args.run, name, Path(scratch, name), precision=precision)
                row(f"{name}, {precision}", path, Exported(path, name))


if __name__ == "__main__":
    main()

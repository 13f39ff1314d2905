"""Trains our recipe and torchvision's detectors in turn on the same cores.

Every run is scored once, at its end. The peers get the image size and precision that our run chose.
Their learning rate and batch size are searched by short runs, and the best gets the full time.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import detection
from benchmarks import peers, search, tuning_sets
from dataloader import datasets

PEERS = {"retinanet.yaml": ["retinanet", "faster_rcnn"], "keypoints.yaml": ["keypoint_rcnn"]}
PEERS |= {"mask_rcnn.yaml": ["mask_rcnn"], "masks.yaml": ["mask_rcnn"]}
_TO_SEARCH_ON = 30  # validation images; the peers are slow to predict


@dataclass(frozen=True)
class Result:
    side: str
    settings: str
    seconds: float
    images_per_second: float
    ap: float
    ap50: float
    notes: str

    def __str__(self) -> str:
        figures = (
            f"{self.seconds:.0f} | {self.images_per_second:.2f} | {self.ap:.3f} | {self.ap50:.3f}"
        )
        return f"| {self.side}, {self.settings} | {figures} | {self.notes} |"


class Race:
    def __init__(self, args: argparse.Namespace, work: Path) -> None:
        self._args, self._work = args, work
        self._metric = detection.load_params(args.recipe).eval.keep_best[0].metric
        splits = datasets.read(args.data).splits
        self._val = splits["val"]
        tuning_sets.write(splits | {"few": self._val.sample(_TO_SEARCH_ON)}, work)

    def ours(self, length: str, seed: int) -> Result:
        self.run = self._work / f"{length}-{seed}".replace(" ", "_")
        line = [sys.executable, "-m", "detection", "train", "--config", self._args.recipe]
        line += ["--data", self._args.data, "--model_dir", self.run]
        line += ["--set", f"train.total_steps={length},eval.every=0,seed={seed}"]
        started, steps = time.monotonic(), []
        process = subprocess.Popen(
            line, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        )
        for message in process.stderr or []:
            if message.startswith("step ") and " loss " in message:
                steps.append(time.monotonic())
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"Our run failed: {message}")
        got = json.loads((self.run / "metrics.json").read_text())
        notes = f"{usage.ru_maxrss / 2**20:.1f} GB; {steps[0] - started:.0f} s to the first step, "
        notes += f"{time.monotonic() - steps[-1]:.0f} s from the last"
        notes += f"; PCK {got['keypoint_PCK']:.3f}" if "keypoint_PCK" in got else ""
        speed = got["train_seconds"], got["images_per_second"]
        return Result("ours", f"{length}, seed {seed}", *speed, *self._scores(got), notes)

    def our_prediction(self) -> float:
        """Seconds from a file to its detections, with the peers' own threshold."""
        predictor, paths = detection.load(self.run), [each.path for each in self._val.records]
        predictor.predict(paths[: predictor.batch_size])
        started = time.monotonic()
        predictor.predict(paths, min_score=0.05)
        return (time.monotonic() - started) / len(paths)

    def peer(self, model: str, rate: float, batch: int, seconds: float, val: str) -> Result:
        ours, work = detection.load_params(self.run / "params.yaml"), self._work
        got = peers.run(
            "torchvision_training.py",
            model,
            train=work / "train.json",
            val=work / f"{val}.json",
            out=work / "results.json",
            size=ours.input.size,
            precision=ours.architecture.precision,
            learning_rate=rate,
            batch_size=batch,
            smallest_anchor=self._args.peer_anchor,
            seconds=seconds,
        )
        scores = self._scores(detection.score(work / f"{val}.json", work / "results.json"))
        notes = f"{got['gigabytes']:.1f} GB; predicts in {1000 * got['seconds_per_image']:.0f} ms"
        notes = notes if val == "val" else f"a search run, scored on {_TO_SEARCH_ON} images"
        settings, speed = f"rate {rate:g}, batch {batch}", got["images_per_second"]
        return Result(f"torchvision {model}", settings, seconds, speed, *scores, notes)

    def _scores(self, metrics: dict[str, float]) -> tuple[float, float]:
        return metrics.get(self._metric, 0), metrics.get(f"{self._metric}50", 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", choices=PEERS)
    parser.add_argument("data", type=Path, help="a data set with train and val splits")
    parser.add_argument("--seconds", type=float, default=24, help="of our short runs")
    parser.add_argument("--seeds", type=int, default=3, help="of our short runs")
    parser.add_argument("--lengths", nargs="*", default=["auto"], help="of our further runs")
    parser.add_argument("--peer_seconds", type=float, default=240)
    parser.add_argument("--search_seconds", type=float, default=45)
    parser.add_argument("--peer_anchor", type=int, default=16, help="the smallest, in pixels")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="for our runs")
    args = parser.parse_args()

    def trial(race: Race, model: str, rate: float, batch: int) -> float:
        result = race.peer(model, rate, batch, args.search_seconds, "few")
        print(result, flush=True)
        return result.ap

    with tempfile.TemporaryDirectory() as scratch:
        (work := args.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        race = Race(args, work)
        for seed in range(args.seeds):
            print(race.ours(f"{args.seconds / 60:.3g} minutes", seed), flush=True)
        for length in args.lengths:
            print(race.ours(length, 0), flush=True)
        print(f"Our last model predicts in {1000 * race.our_prediction():.0f} ms.", flush=True)
        for model in PEERS[args.recipe]:
            best = search.climb(partial(trial, race, model))
            print(race.peer(model, *best, args.peer_seconds, "val"), flush=True)


if __name__ == "__main__":
    main()

"""Images a second from the input pipeline, on threads and in worker processes, by core.

It takes `retinanet.yaml`'s augmentation at 640 x 640. py-spy samples how long the training process
holds the GIL, in a stretch of its own.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks import peers

_BATCH, _SAMPLES_A_SECOND = 8, 200


def _batches(args: argparse.Namespace, workers: int) -> Iterator[Any]:
    import detection
    from dataloader import datasets
    from dataloader.labelled_images import LabelledImages
    from dataloader.pipeline import Pipeline

    split = next(iter(datasets.read(args.data).splits.values()))
    given = "input={output_size: [640, 640], max_num_instances: 100, antialias: true}"
    params = detection.load_params("retinanet.yaml", [given])
    params = params.replace({"input.classes": list(split.category_ids)})
    examples = LabelledImages(split, params, params.default_task(), args.cache_megabytes * 2**20)
    return iter(Pipeline(examples, workers=workers).training(_BATCH))


def _rate(batches: Iterator[Any], goes_on: Callable[[float], bool]) -> float:
    started, count = time.monotonic(), 0
    while goes_on(time.monotonic() - started):
        next(batches)
        count += _BATCH
    return count / (time.monotonic() - started)


def _measure(args: argparse.Namespace, cores: int, workers: int, spy: str) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    batches = _batches(args, workers)
    _rate(batches, lambda seconds: seconds < 2)
    rate = _rate(batches, lambda seconds: seconds < args.seconds)
    with tempfile.NamedTemporaryFile("r") as samples:
        line = [
            spy,
            "record",
            "--gil",
            "--idle",
            "--nonblocking",
            "--format",
            "raw",
            "-o",
            samples.name,
        ]
        line += map(str, ("-p", os.getpid(), "-d", args.seconds, "-r", _SAMPLES_A_SECOND))
        spying = subprocess.Popen(line, stdout=subprocess.DEVNULL)
        sampled_rate = _rate(batches, lambda _: spying.poll() is None)
        held = sum(int(each.split()[-1]) for each in Path(samples.name).read_text().splitlines())
    share = held / _SAMPLES_A_SECOND / args.seconds
    print(json.dumps({"rate": rate, "gil": share / sampled_rate}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--seconds", type=int, default=8)
    parser.add_argument("--cache_megabytes", type=int, default=0, help="0 decodes every image anew")
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        return _measure(args, int(args.measure[0]), int(args.measure[1]), args.measure[2])
    spy, most = peers.python().with_name("py-spy"), len(os.sched_getaffinity(0))
    print("| cores | workers | images/s | ms an image under the GIL |\n|---|---|---|---|")
    for cores, workers in dict.fromkeys(
        [(1, 0), (most, 0), (1, 1), (most, max(most - 1, 1)), (most, most)]
    ):
        line = [sys.executable, "-m", "benchmarks.workers", *sys.argv[1:]]
        got = peers.measured(line, measure=(cores, workers, spy))
        print(f"| {cores} | {workers} | {got['rate']:.0f} | {1000 * got['gil']:.2f} |", flush=True)


if __name__ == "__main__":
    main()

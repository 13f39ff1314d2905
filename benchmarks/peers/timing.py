"""The clock and the flags that the sides of the speed benchmark share."""

import argparse
import statistics
import time
from collections.abc import Callable

_WARM_UP = 2


def median_seconds(work: Callable[[], object], count: int) -> float:
    times = []
    for _ in range(_WARM_UP + count):
        started = time.monotonic()
        work()
        times.append(time.monotonic() - started)
    return statistics.median(times[_WARM_UP:])


def arguments(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("batch", help="an .npz file of images, boxes, classes and valid")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--precision", required=True)
    return parser.parse_args()

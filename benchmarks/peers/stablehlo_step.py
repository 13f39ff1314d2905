"""Runs a training step that TensorFlow has compiled to StableHLO, on JAX's default device.

The program takes the batch and then the variables, and returns its losses and then those
variables that it changed. They are fed back in, so the steps are real ones.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import jax
import jax.extend
from seeded import load, unpacked  # type: ignore[import-not-found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="as `benchmarks.accelerator` writes it")
    parser.add_argument("--steps", type=int, required=True)
    args = parser.parse_args()
    saved = load(args.program)
    backend, device = jax.extend.backend.get_backend(), jax.devices()[0]
    arguments = [*saved["batch"].values(), *saved["state"]]
    with jax.enable_x64():  # the optimizer counts in 64 bits
        started = time.monotonic()
        program = backend.compile_and_load(saved["stablehlo"], [device])
        compiling = time.monotonic() - started
        arrays = [jax.device_put(unpacked(each), device) for each in arguments]
    count, times = len(saved["values"]), []
    first: dict[str, float] = {}
    for _ in range(args.steps + 1):
        started = time.monotonic()
        results = jax.block_until_ready(program.execute(arrays))
        times.append(time.monotonic() - started)
        last = dict(zip(saved["values"], map(float, results[:count]), strict=True))
        first = first or last
        for index, value in zip(saved["changed"], results[count:], strict=True):
            arrays[index] = value
    figures = {"first": first, "last": last, "compiling": compiling}
    cost = program.cost_analysis()
    figures |= {"flops": cost["flops"], "bytes": cost["bytes accessed"]}
    pace = statistics.median(times[1:] or times)
    print(json.dumps(figures | {"seconds": pace, "device": device.device_kind}))


if __name__ == "__main__":
    main()

"""Runs the programs that `benchmarks.accelerator` wrote, without TensorFlow, and prints a table.

Each program, and torchvision's step beside a COCO recipe's, has a process of its own.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peers import measured
from benchmarks.peers.seeded import load, unpacked

_COLUMNS = [
    *("recipe", "precision", "batch", "device", "seconds to compile", "images/s", "torchvision"),
    *("GFLOP a step", "GB of memory traffic"),
    *("losses off by", "gradient norm off by", "first loss", "last loss"),
]


def _measured(script: str, *arguments: object) -> dict[str, Any]:
    return measured([sys.executable, Path(__file__).with_name(script), *arguments])


def _torchvision_seconds(saved: dict[str, Any], steps: int) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "batch.npz")
        batch = {name: unpacked(each) for name, each in saved["batch"].items()}
        np.savez(path, allow_pickle=False, **batch)
        options = f"--steps={max(1, steps)}", f"--precision={saved['precision']}"
        return float(_measured("torchvision_step.py", saved["peer"], path, *options)["seconds"])


def _row(path: Path, steps: int) -> list[str]:
    saved, ours = load(path), _measured("stablehlo_step.py", path, f"--steps={steps}")
    count = len(saved["batch"]["valid"])
    cells = [saved["recipe"], saved["precision"], str(count), ours["device"]]
    cells += [f"{ours['compiling']:.0f}", f"{count / ours['seconds']:.4g}"]
    cells += [f"{count / _torchvision_seconds(saved, steps):.4g}" if saved["peer"] else ""]
    cells += [f"{ours['flops'] / 1e9:.0f}", f"{ours['bytes'] / 1e9:.1f}"]
    if expected := saved["on_cpu"]:
        gaps = {k: abs(ours["first"][k] - x) / max(abs(x), 1e-3) for k, x in expected.items()}
        of_gradient = gaps.pop("gradient_norm")
        cells += [f"{np.max(list(gaps.values())):.1e}", f"{of_gradient:.1e}"]
    else:
        cells += ["", ""]
    return [*cells, *(f"{ours[step]['total_loss']:.3f}" for step in ("first", "last"))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, nargs="+", help="files, or folders of them")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    print(f"| {' | '.join(_COLUMNS)} |\n{'|---' * len(_COLUMNS)}|", flush=True)
    for given in args.programs:
        for path in sorted(given.glob("*.xz")) if given.is_dir() else [given]:
            print(f"| {' | '.join(_row(path, args.steps))} |", flush=True)


if __name__ == "__main__":
    main()

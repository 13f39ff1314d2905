"""Trains our recipe and torchvision's detectors in turn on the same cores, and prints a table.

Every run is scored once, at its end, by `detection.score`. The peers get the image size and
precision that our run chose, and each is tried at several learning rates.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import detection
from dataloader import datasets
from dataloader.formats import coco

ROOT = Path(__file__).parents[1]
PEER_PACKAGES = [
    "torch==2.14.1",
    "torchvision==0.29.1",
    "pycocotools",
    "safetensors",
    "huggingface_hub",
]
PEERS = {"retinanet.yaml": ["retinanet", "faster_rcnn"], "mask_rcnn.yaml": ["mask_rcnn"]}


def peers_python(venv: Path) -> Path:
    python = venv / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", *PEER_PACKAGES], check=True)
    return python


def run_ours(args: argparse.Namespace, length: str, folder: Path, metric: str) -> None:
    line = [sys.executable, str(ROOT / "train.py"), "--config", args.recipe, "--data", args.data]
    line += ["--model_dir", folder, "--set", f"train.total_steps={length}", "--set", "eval.every=0"]
    started, first_step = time.monotonic(), 0.0
    process = subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    for message in process.stderr or []:
        print(message, end="", file=sys.stderr)
        if message.startswith("step 1/"):
            first_step = time.monotonic() - started
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("Our run failed.")
    metrics = json.loads((folder / "metrics.json").read_text())
    notes = f"{usage.ru_maxrss / 2**20:.2f} GB; first step after {first_step:.0f} s"
    speed = metrics["images_per_second"]
    row(f"{args.recipe}, {length}", metrics["train_seconds"], speed, metrics, metric, notes)


def run_peer(
    args: argparse.Namespace, python: Path, model: str, rate: float, work: Path, metric: str
) -> None:
    ours = detection.load_params(work / "short" / "params.yaml")
    options = {
        "train": [work / "train.json"],
        "val": [work / "val.json"],
        "out": [work / "results.json"],
        "size": ours.input.size,
        "precision": [ours.architecture.precision],
        "learning_rate": [rate],
        "batch_size": [args.peer_batch_size],
        "smallest_anchor": [args.peer_anchor],
        "seconds": [args.peer_seconds],
    }
    line = [str(part) for name, values in options.items() for part in (f"--{name}", *values)]
    script = ROOT / "benchmarks" / "torchvision_peer.py"
    speed = json.loads(subprocess.check_output([python, script, model, *line]))["images_per_second"]
    metrics = detection.score(work / "val.json", work / "results.json")
    row(f"torchvision {model}, rate {rate:g}", args.peer_seconds, speed, metrics, metric)


def row(
    name: str, seconds: float, speed: float, metrics: dict[str, float], metric: str, notes: str = ""
) -> None:
    figures = " | ".join(f"{metrics.get(key, 0):.3f}" for key in (metric, f"{metric}50"))
    print(f"| {name} | {seconds:.0f} | {speed:.2f} | {figures} | {notes} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", choices=PEERS)
    parser.add_argument("data", type=Path, help="a data set with train and val splits")
    parser.add_argument("--seconds", type=float, default=55, help="of our short run")
    parser.add_argument("--epochs", type=float, default=20, help="of our long run; 0 skips it")
    parser.add_argument("--peer_seconds", type=float, default=240)
    parser.add_argument("--peer_rates", type=float, nargs="+", default=[1e-4, 3e-4, 1e-3])
    parser.add_argument("--peer_batch_size", type=int, default=2)
    parser.add_argument("--peer_anchor", type=int, default=16, help="the smallest, in pixels")
    parser.add_argument("--peer_venv", type=Path, default=ROOT / ".venv-peers")
    args = parser.parse_args()

    python = peers_python(args.peer_venv)
    metric = "mask_AP" if args.recipe == "mask_rcnn.yaml" else "AP"
    print(
        f"| run | seconds | images/s | {metric} | {metric}50 | notes |\n{'|---' * 6}|", flush=True
    )
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        for name, split in datasets.read(args.data).splits.items():
            (work / f"{name}.json").write_text(json.dumps(coco.to_coco(split)))
        if args.epochs:
            run_ours(args, f"{args.epochs:g} epochs", work / "long", metric)
        run_ours(args, f"{args.seconds / 60:.3g} minutes", work / "short", metric)
        for model in PEERS[args.recipe]:
            for rate in args.peer_rates:
                run_peer(args, python, model, rate, work, metric)


if __name__ == "__main__":
    main()

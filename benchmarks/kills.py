"""Kills a run at random moments, starts it again each time, and compares it with an unbroken one.

Writes are too brief to be hit by chance, so every second kill also waits for one to begin.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SETTINGS = [
    "input.output_size=[64, 96]",
    "train.batch_size=1",
    "train.accumulate_steps=2",
    "train.ema_decay=0.99",
    "train.unfreeze=[{at: 60%, batch_norm: true, learning_rate: 1e-4}]",
    "train.checkpoint_every=3",
    "train.log_every=1",
    "eval.every=20",
    "eval.eval_samples=8",
]


def start(folder: Path, steps: int) -> "subprocess.Popen[str]":
    """Returns once the run has made a step."""
    line = [sys.executable, "-m", "detection", "train", "--config", "retinanet.yaml"]
    for setting in (*SETTINGS, f"train.total_steps={steps}", f"model_dir={folder}"):
        line += ["--set", setting]
    process = subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if not any(message.startswith("step ") for message in process.stdout or []):
        sys.exit("The run made no step: it failed, or it finished before the last kill.")
    return process


def outcome(folder: Path) -> list[object]:
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    history = [(each["step"], each.get("total_loss"), each.get("AP")) for each in records]
    return [
        history,
        *((folder / m / "weights.safetensors").read_bytes() for m in ("model", "last")),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng, steps = random.Random(args.seed), 8 * args.kills
    with tempfile.TemporaryDirectory() as scratch:
        unbroken, killed = Path(scratch, "unbroken"), Path(scratch, "killed")
        start(unbroken, steps).communicate()
        pace = json.loads((unbroken / "metrics.json").read_text())["train_seconds"] / steps
        mid_write = 0
        for number in range(args.kills):
            process = start(killed, steps)
            time.sleep(rng.uniform(0, 8 * pace))
            while number % 2 and process.poll() is None and not any(killed.glob("*/*.partial")):
                time.sleep(0.001)
            process.kill()
            process.communicate()
            mid_write += any(killed.rglob("*.partial"))
        start(killed, steps).communicate()
        same = outcome(killed) == outcome(unbroken)
    verdict = "equal" if same else "DIFFER FROM"
    print(f"{args.kills} kills, {mid_write} in a write: weights and history {verdict} unbroken.")
    sys.exit(not same)


if __name__ == "__main__":
    main()

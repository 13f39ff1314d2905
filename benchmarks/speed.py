"""Times a training step and a prediction of the recipes for fine-tuning, beside two peers.

One is Ultralytics' nano model. The other is the DINOv2 of `transformers`, with the same layers
frozen as ours and no head. Every side has random weights, the same batch and a process of its own.
The sides take turns, and each keeps its best round, since a machine's speed drifts.
"""

import argparse
import json
import math
import sys
import tempfile
from pathlib import Path

import numpy as np

import detection
from benchmarks import peers, step
from benchmarks.peers.timing import median_seconds

RECIPES = "retinanet.yaml", "retinanet_dinov2.yaml"
_CLASSES: dict[str, int | str] = {name: id_ for id_, name in enumerate("abcdefg", start=1)}
_PEERS = {"YOLOv8n": "ultralytics_step.py", "transformers' DINOv2": "transformers_dinov2_step.py"}


def settings(recipe: str, side: int, precision: str) -> detection.Params:
    overrides = [
        f"architecture={{num_classes: 8, min_level: 3, max_level: 5, precision: {precision}}}",
        f"input={{output_size: [{side}, {side}], max_num_instances: 100, tile: 'off'}}",
        f"input.classes={list(_CLASSES)}",
        "dinov2={hidden_size: 384, num_heads: 6, num_blocks: 12}",
        "postprocess={max_total_size: 100, pre_nms_num_boxes: 3000}",
        "train={total_steps: 1000, batch_size: 2}",
    ]
    return detection.load_params(recipe, overrides)


def ours(params: detection.Params, batch: dict[str, np.ndarray], steps: int) -> dict[str, float]:
    model = detection.RetinaNet(params)
    predictor = detection.Predictor(model, _CLASSES)
    prediction = median_seconds(lambda: predictor.predict(batch["images"][0]), steps)
    return {"seconds": step.seconds_per_step(model, batch, steps), "prediction": prediction}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=448, help="of the square input")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="bfloat16")
    parser.add_argument("--only_ours", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.only_ours:
        params = settings(args.only_ours[0], args.side, args.precision)
        print(json.dumps(ours(params, dict(np.load(args.only_ours[1])), args.steps)))
        return

    own = [sys.executable, "-m", "benchmarks.speed", "--side", args.side, "--only_ours"]
    lines = {recipe: [*own, recipe] for recipe in RECIPES}
    for name, script in _PEERS.items():
        lines[name] = [peers.python(), Path(peers.__file__).with_name(script)]
    best = {name: {"seconds": math.inf, "prediction": math.inf} for name in lines}
    with tempfile.TemporaryDirectory() as scratch:
        path, params = Path(scratch, "batch.npz"), settings(RECIPES[0], args.side, args.precision)
        np.savez(path, allow_pickle=False, **step.made_up_batch(params, 2))
        for name, line in [*lines.items()] * args.rounds:
            got = peers.measured([*line, path], steps=args.steps, precision=args.precision)
            best[name] = {key: min(seconds, got[key]) for key, seconds in best[name].items()}
    print("| side | ms a step of two images | ms to predict one |\n|---|---|---|")
    for name, got in best.items():
        print(f"| {name} | {1000 * got['seconds']:.0f} | {1000 * got['prediction']:.0f} |")


if __name__ == "__main__":
    main()

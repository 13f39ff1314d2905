"""Measures tiles, deep pixels and crowds."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import tifffile

from benchmarks import tuning_sets
from benchmarks.real_sets import HERE, Entry
from dataloader import datasets, images
from detection_fields.records import Object, Record, Split

_SPOT = 12  # pixels across


def tiles(args: argparse.Namespace, scratch: Path) -> None:
    """Trains retinanet.yaml as it is, and then the baseline's for as long as that took."""
    data = tuning_sets.write(dict(datasets.read(args.data).splits), scratch / "labels")
    ours, baseline = Entry("retinanet.yaml", HERE), Entry("retinanet.yaml", args.baseline.resolve())
    length = "default"
    for entry in (ours, baseline):
        result = entry.result(data, length, args.out)
        print(f"| {' | '.join([entry.label, length, *result.cells()])} |", flush=True)
        length = f"{result.seconds / 60:.1f}"


def twelve_bits(args: argparse.Namespace, scratch: Path) -> None:
    """Trains on the images as they are, and as a 12-bit camera with a dark level saves them."""
    splits, rng = datasets.read(args.data).splits, np.random.default_rng(0)

    def deepened(record: Record) -> Record:
        pixels = images.pixels_of(record)
        pixels = pixels[..., 0] if (pixels == pixels[..., :1]).all() else pixels
        values = np.uint16(100 + 15.5 * (pixels + rng.random(pixels.shape)))
        tifffile.imwrite(path := scratch / f"{record.path.stem}.tif", values, compression="lzw")
        return replace(record, path=path)

    deep = {name: x.with_records([*map(deepened, x.records)]) for name, x in splits.items()}
    for name, each in (("8 bits", splits), ("12 bits", deep)):
        data = tuning_sets.write(each, scratch / name)
        result = Entry(args.recipe, HERE).result(data, "default", args.out / name)
        print(f"| {' | '.join([name, *result.cells()])} |", flush=True)


def crowd(args: argparse.Namespace, scratch: Path) -> None:
    """Trains for an epoch on whole images of 20 spots, one of which has far more."""
    ordinary = [_spots(scratch / f"{index}.png", 1600, 20) for index in range(15)]
    for count in args.counts:
        train = [_spots(scratch / "crowd.png", 1600, count), *ordinary[4:]]
        splits = {"train": Split(train, {"spot": 1}), "val": Split(ordinary[:4], {"spot": 1})}
        line = ["train", "--config", args.recipe, "--model_dir", scratch / f"run {count}"]
        line += ["--data", tuning_sets.write(splits, scratch / "labels"), "--set"]
        line += [f"input.tile={args.tile},train.total_steps=1 epochs,eval.every=0"]
        print(f"| {args.recipe}, tile {args.tile} | {count} | {_cost(line)} |", flush=True)


def area(args: argparse.Namespace, scratch: Path) -> None:
    """Predicts on squares that are filled with copies of one photograph."""
    import detection

    photograph, model = images.read_image(args.photograph)[..., ::-1], detection.load(args.model)
    model.predict(args.photograph)
    for side in args.sides:
        copies = np.ceil(np.divide(side, photograph.shape[:2])).astype(int)
        cv2.imwrite(
            path := scratch / f"{side}.jpg", np.tile(photograph, (*copies, 1))[:side, :side]
        )
        started = time.monotonic()
        found, seconds = len(model.predict(path)), time.monotonic() - started
        command = _cost(["predict", args.model, path, "--out", scratch / str(side)])
        print(f"| {side} | {found} | {seconds / side**2 * 1e6:.3f} s a megapixel | {command} |")


def _spots(path: Path, side: int, count: int) -> Record:
    places = np.random.default_rng(list(path.name.encode())).permutation((side // 16) ** 2)[:count]
    image, objects = np.full((side, side), 40, np.uint8), []
    for y, x in (16 * np.stack(np.divmod(places, side // 16), axis=1)).tolist():
        image[y : y + _SPOT, x : x + _SPOT] = 220
        outline = [x, y, x + _SPOT, y, x + _SPOT, y + _SPOT, x, y + _SPOT]
        objects.append(Object("spot", (y, x, y + _SPOT, x + _SPOT), mask=[outline]))
    cv2.imwrite(path, image)
    return Record(path.stem, path, side, side, tuple(objects), path)


def _cost(arguments: list[object]) -> str:
    """The seconds and the peak memory of a `detection` command."""
    started, line = time.monotonic(), [sys.executable, "-m", "detection", *map(str, arguments)]
    _, status, usage = os.wait4(subprocess.Popen(line, stdout=sys.stderr).pid, 0)
    if status:
        sys.exit(f"Failed: {json.dumps(line)}")
    return f"{time.monotonic() - started:.0f} s, {usage.ru_maxrss / 2**20:.1f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands, parsers = parser.add_subparsers(required=True), {}
    for run in (tiles, twelve_bits, crowd, area):
        parsers[run] = commands.add_parser(run.__name__, help=run.__doc__)
        parsers[run].set_defaults(run=run)
    for run in (tiles, twelve_bits):
        parsers[run].add_argument("data", type=Path)
        parsers[run].add_argument("out", type=lambda path: Path(path).resolve())
    parsers[tiles].add_argument("baseline", type=Path, help="a checkout of another release")
    parsers[twelve_bits].add_argument("--recipe", default="mask_rcnn.yaml")
    parsers[crowd].add_argument("--recipe", default="retinanet.yaml")
    parsers[crowd].add_argument("--tile", default="off")
    parsers[crowd].add_argument("--counts", nargs="+", type=int, default=[20, 10_000])
    parsers[area].add_argument("model")
    parsers[area].add_argument("photograph", type=Path)
    parsers[area].add_argument("--sides", nargs="+", type=int, default=[3795, 12_000])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        args.run(args, Path(scratch))


if __name__ == "__main__":
    main()

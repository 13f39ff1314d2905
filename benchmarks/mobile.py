"""Measures runs as int8 files for MediaPipe: their size, their AP in each runtime, and their speed.

The files take turns on one thread of LiteRT, beside the Model Garden's MobileNetV2 RetinaNet.
With --timm, it also compares the MobileNetV4's features with timm's.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

import detection
from benchmarks import peers
from dataloader import datasets, host_resize, images
from dataloader.formats import coco
from detection_fields.records import Split

_ROUNDS = 50


def ap_in_mediapipe(file: Path, split: Split) -> float:
    """The AP of what the library's own `ObjectDetector` finds."""
    truth, paths = coco.to_coco(split), [record.path for record in split.records]
    found, ids = peers.in_mediapipe(file, paths), {c["name"]: c["id"] for c in truth["categories"]}
    results = [
        entry | {"image_id": image["id"], "category_id": ids[entry["category"]]}
        for image, path in zip(truth["images"], paths, strict=True)
        for entry in found[str(path)]
    ]
    with tempfile.TemporaryDirectory() as scratch:
        files = Path(scratch, "truth.json"), Path(scratch, "results.json")
        for path, content in zip(files, (truth, results), strict=True):
            path.write_text(json.dumps(content))
        return float(detection.score(*files)["AP"])


def milliseconds(files: list[Path], image: np.ndarray) -> list[float]:
    interpreters = [Interpreter(str(file), num_threads=1) for file in files]
    times: list[list[float]] = [[] for _ in files]
    for interpreter in interpreters:
        interpreter.allocate_tensors()
    for interpreter, own in [*zip(interpreters, times, strict=True)] * _ROUNDS:
        (pixels,) = interpreter.get_input_details()
        resized = host_resize.resize(image, pixels["shape"][1:3].tolist())
        interpreter.set_tensor(pixels["index"], resized[None])
        started = time.thread_time()
        interpreter.invoke()
        own.append(1000 * (time.thread_time() - started))
    return [statistics.median(own) for own in times]


def difference_from_timm(image: np.ndarray, folder: Path) -> float:
    fixed = "architecture={num_classes: 2, min_level: 3, max_level: 5}"
    model = detection.RetinaNet(detection.load_params("mobile.yaml", [fixed]))
    model.make_restore_checkpoint_fn()(model.network)
    pixels = host_resize.resize(image, (250, 320))[None].astype(np.float32) / 64 - 2
    np.save(given := folder / "pixels.npy", pixels)
    peers.run("timm_mobilenetv4.py", given, theirs := folder / "features.npz")
    pairs = zip(model.network.backbone(pixels).values(), np.load(theirs).values(), strict=True)
    return max(float(np.abs(a - b).max()) for a, b in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="with a val split")
    parser.add_argument("out", type=Path, help="the folder that keeps the files")
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--timm", action="store_true")
    args = parser.parse_args()
    val = datasets.read(args.data).splits["val"]
    image, files = images.read_image(val.records[0].path), []
    for run in args.runs:
        if not (file := args.out / f"{run.name}.tflite").exists():
            detection.export(run / "last", "mediapipe", file, precision="int8")
        files.append(file)
    if not (peer := args.out / "model_garden.tflite").exists():
        script = Path(peers.__file__).with_name("model_garden_mobile.py")
        peers.measured([sys.executable, script, peer], classes=len(val.category_ids))

    *times, peer_time = milliseconds([*files, peer], image)
    print(f"| run | AP | in int8 | in MediaPipe | MB | ms |\n{'|---' * 6}|")
    for run, file, pace in zip(args.runs, files, times, strict=True):
        scores = [detection.evaluate(model, args.data)["AP"] for model in (run / "last", file)]
        cells = " | ".join(f"{ap:.3f}" for ap in (*scores, ap_in_mediapipe(file, val)))
        print(f"| {run.name} | {cells} | {file.stat().st_size / 1e6:.2f} | {pace:.1f} |")
    print(f"| the Model Garden's | | | | {peer.stat().st_size / 1e6:.2f} | {peer_time:.1f} |")
    if args.timm:
        print(f"The features differ by at most {difference_from_timm(image, args.out):.1e}.")


if __name__ == "__main__":
    main()

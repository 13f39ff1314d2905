"""Fine-tunes DETR and RetinaNet for the same time on a few photographs of Pascal VOC's classes.

Every fifth image, by name, is held out. Each run is scored once, at its end, so that the held-out
images choose nothing.
"""

import argparse
import json
import logging
import tempfile
from pathlib import Path

import detection
from benchmarks import tuning_sets
from dataloader import datasets

IN_COCO = {
    "aeroplane": "airplane",
    "diningtable": "dining table",
    "motorbike": "motorcycle",
    "pottedplant": "potted plant",
    "sofa": "couch",
    "tvmonitor": "tv",
}
RESNET_50 = "resnet.resnet_depth=50"
UNTRAINED = "detr.yaml", "train.learning_rate.init_learning_rate=0", "train.total_steps=1"
RUNS = {
    "detr_start": UNTRAINED,
    "detr_start_renamed": UNTRAINED,  # its classes get meaningless names
    "detr": ("detr.yaml",),
    "detr_full": ("detr.yaml", "train.total_steps=6 epochs"),
    "retinanet": ("retinanet.yaml",),
    "resnet50_imagenet": ("retinanet.yaml", RESNET_50),
    "resnet50_coco": (
        "retinanet.yaml",
        RESNET_50,
        "train.checkpoint.path=hf://facebook/detr-resnet-50",
        "train.learning_rate.backbone_factor=0.03",
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--minutes", type=float, default=3)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    args = parser.parse_args()
    logging.getLogger("detection").setLevel(logging.ERROR)

    (whole,) = datasets.read(args.labels, args.images).splits.values()
    known = {name: IN_COCO.get(name, name) for name in whole.category_ids}
    unknown = {name: f"class {id_}" for name, id_ in whole.category_ids.items()}
    print("| run | seconds | steps | AP | AP50 |\n|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        data = tuning_sets.write(tuning_sets.hold_out(whole, 5), Path(scratch, "data"))
        for name in args.runs:
            recipe, *own = RUNS[name]
            length = f"train.total_steps={args.minutes:g} minutes"
            classes = json.dumps({"input": {"classes": unknown if "renamed" in name else known}})
            shared = [classes, "eval={every: 0, at_start: false}", length]
            params = detection.load_params(recipe, shared + own)
            got = detection.train(params, data, Path(scratch, name), images=args.images).metrics
            figures = (
                f"{got['train_seconds']:.0f} | {got['step']} | {got['AP']:.3f} | {got['AP50']:.3f}"
            )
            print(f"| {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()

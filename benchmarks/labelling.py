"""Measures `detection label`: boxes from words and from examples, and masks from true boxes."""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from pycocotools import mask as rle

import detection
from benchmarks import tuning_sets
from dataloader import datasets
from detection_fields import segmentations
from detection_fields.records import Split


def boxes(data: Path, out: Path, model: str, count: int) -> None:
    """Prints the AP on the validation images, and labels the training images for a student."""
    train = datasets.read(data).splits["train"]
    rows = np.random.default_rng(0).permutation(len(train.records))[:count]
    few = train.with_records([train.records[row] for row in rows])
    examples = tuning_sets.write({"train": few}, out / "examples")
    print(f"From the names: AP {detection.evaluate(model, data)['AP']:.3f}", flush=True)
    paths = [record.path for record in train.records]
    detection.label(paths, out / "labelled", examples=examples, model=model)
    print(f"From {count} examples: AP {detection.evaluate(out / 'labelled', data)['AP']:.3f}")


def without_masks(split: Split) -> Split:
    records = [
        replace(record, objects=tuple(replace(each, mask=None) for each in record.objects))
        for record in split.records
    ]
    return split.with_records(records)


def masks(data: Path, out: Path, model: str | None, count: int) -> None:
    """Prints the mean IoU with the true masks. The outlined images can train a student."""
    splits = datasets.read(data).splits
    truth = (splits.get("train") or splits["val"]).sample(count)
    tuning_sets.write({"train": truth}, out / "true")
    bare = tuning_sets.write({"train": without_masks(truth)}, out / "boxes")
    detection.label(bare, out / "outlined", masks=True, model=[model] if model else [])
    overlaps = []
    for true, found in zip(
        truth.records, datasets.read(out / "outlined").splits["train"].records, strict=True
    ):
        for pair in zip(true.objects, found.objects, strict=True):
            both = [segmentations.encoded(o.mask, true.height, true.width) for o in pair if o.mask]
            if not pair[0].crowd:
                overlaps.append(rle.iou(both[:1], both[1:], [False])[0][0] if both[1:] else 0)
    print(f"Mean IoU {np.mean(overlaps):.3f} of {len(overlaps)} objects")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["boxes", "masks"])
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--count", type=int, default=40, help="the examples, or images to outline")
    args = parser.parse_args()
    if args.what == "boxes":
        boxes(args.data, args.out, args.model or "hf://google/owlvit-base-patch32", args.count)
    else:
        masks(args.data, args.out, args.model, args.count)


if __name__ == "__main__":
    main()

"""Counts objects with `predict --track`, in clips that pan over rows of validation images."""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

import detection
from dataloader import datasets, images, video
from detection_fields.records import Record

_RATE = 25


def write_pan(records: Sequence[Record], path: Path, frames_per_image: int) -> None:
    """The window has the first image's size. It starts and ends on grey, so all objects pass."""
    size = records[0].width, records[0].height
    grey = np.full((size[1], size[0], 3), 114, np.uint8)
    pictures = [cv2.resize(images.read_for_display(record), size) for record in records]
    strip = np.hstack([grey, *pictures, grey])
    with video.open_writer(path, _RATE) as add:
        for left in range(0, strip.shape[1] - size[0], size[0] // frames_per_image):
            add(strip[:, left : left + size[0]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", help="with a val split")
    parser.add_argument("--images", type=int, default=12)
    parser.add_argument("--frames_per_image", type=int, default=40)
    parser.add_argument("--out", help="the folder for the drawn clip")
    args = parser.parse_args()
    val = datasets.read(args.data).splits["val"]
    usual = [record for record in val.records if record.width == val.records[0].width]
    split, model = val.with_records(usual).sample(args.images), detection.load(args.model)
    middle, bottom = split.records[0].width / 2, split.records[0].height
    with tempfile.TemporaryDirectory() as scratch:
        write_pan(split.records, clip := Path(scratch, "pan.mp4"), args.frames_per_image)
        counts = {
            "tracks": detection.predict(model, clip, args.out, track=True),
            "crossings": detection.predict(model, clip, line=(middle, 0, middle, bottom)),
            "detections in the stills": detection.predict(
                model, [record.path for record in split.records], agnostic_nms=True
            ),
        }
    figures = (f"{sum(found['counts'].values())} {name}" for name, found in counts.items())
    print(f"{split.class_counts().total()} labelled objects: {', '.join(figures)}.")


if __name__ == "__main__":
    main()

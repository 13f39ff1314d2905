"""Prints what MediaPipe's `ObjectDetector` finds with a file in some images, as one JSON object.

The library reports its use to Google, so `peers.in_mediapipe` starts this script with no network.
"""

import json
import sys

import mediapipe as mp
import numpy as np
from mediapipe.tasks.python import vision
from PIL import Image, ImageOps


def main() -> None:
    model, *paths = sys.argv[1:]
    found: dict[str, list[object]] = {path: [] for path in paths}
    with vision.ObjectDetector.create_from_model_path(model) as detector:
        for path in paths:
            pixels = np.asarray(ImageOps.exif_transpose(Image.open(path)).convert("RGB"))
            for detection in detector.detect(mp.Image(mp.ImageFormat.SRGB, pixels)).detections:
                box = detection.bounding_box
                bbox = [box.origin_x, box.origin_y, box.width, box.height]
                found[path] += [  # it joins detections that have the same box
                    {"category": category.category_name, "score": category.score, "bbox": bbox}
                    for category in detection.categories
                ]
    print(json.dumps({"found": found}))


if __name__ == "__main__":
    main()

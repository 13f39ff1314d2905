"""Times a training step and a prediction of YOLOv8n, built from its YAML with random weights."""

import json
import os
import tempfile
from functools import partial

import numpy as np
import torch
from timing import arguments, median_seconds


def main() -> None:
    # On import it would look for the network, and write its settings into the user's home.
    os.environ.update(YOLO_OFFLINE="true", YOLO_CONFIG_DIR=tempfile.mkdtemp())
    from ultralytics.cfg import get_cfg
    from ultralytics.nn.tasks import DetectionModel
    from ultralytics.utils.nms import non_max_suppression

    args = arguments(__doc__)
    batch = np.load(args.batch)
    autocast = partial(torch.autocast, "cpu", torch.bfloat16, args.precision == "bfloat16")
    images = torch.from_numpy(batch["images"]).permute(0, 3, 1, 2)
    boxes = batch["boxes"][batch["valid"]][:, [1, 0, 3, 2]] / images.shape[-1]
    labels = {
        "batch_idx": np.nonzero(batch["valid"])[0],
        "cls": batch["classes"][batch["valid"]] - 1,
        "bboxes": np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]]),
    }
    targets = {key: torch.tensor(values).float() for key, values in labels.items()}
    model = DetectionModel("yolov8n.yaml", nc=7, verbose=False)
    model.to(memory_format=torch.channels_last)
    model.args = get_cfg()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step() -> None:
        with autocast():
            loss = model(targets | {"img": images / 255})[0].sum()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 10.0)
        optimizer.step()

    @torch.inference_mode()
    def predict() -> None:
        with autocast():
            outputs = model(images[:1] / 255)[0]
        non_max_suppression(outputs.float())

    seconds = median_seconds(step, args.steps)
    model.eval().fuse(verbose=False).to(memory_format=torch.channels_last)
    print(json.dumps({"seconds": seconds, "prediction": median_seconds(predict, args.steps)}))


if __name__ == "__main__":
    main()

"""Images per second from our input pipeline and from the Model Garden's RetinaNet input.

Both read the same TFRecords, decode every image anew, flip, jitter the scale and make batches of
640 x 640. The Model Garden's also labels anchors, which we do on the device.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator

import detection
from dataloader import datasets
from dataloader.formats import tfrecord
from dataloader.labelled_images import LabelledImages
from dataloader.pipeline import Pipeline

BATCH = 8


def rate(batches: Iterator[object], seconds: float) -> float:
    """Of a pipeline that starts idle: what it has prefetched is drawn off first."""
    start, count = time.monotonic(), 0
    while time.monotonic() - start < 1:
        next(batches)
    start = time.monotonic()
    while time.monotonic() - start < seconds:
        next(batches)
        count += BATCH
    return count / (time.monotonic() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--seconds", type=float, default=5)
    args = parser.parse_args()

    from official.vision.configs import retinanet
    from official.vision.tasks.retinanet import RetinaNetTask

    split = next(iter(datasets.read(args.data).splits.values()))
    with tempfile.TemporaryDirectory() as folder:
        tfrecord.write(split, f"{folder}/train")
        (split,) = datasets.read(folder).splits.values()
        jitter = "input={aug_scale_min: 0.8, aug_scale_max: 1.2}"
        params = detection.load_params("retinanet_r50_coco.yaml", [jitter])
        ours = Pipeline(
            LabelledImages(
                split,
                params.replace({"input.classes": list(split.category_ids)}),
                params.default_task(),
            )
        )
        task = retinanet.retinanet_resnetfpn_coco().task  # jitters by the same 0.8 to 1.2
        task.train_data.override({
            "input_path": f"{folder}/train-*",
            "global_batch_size": BATCH,
            "dtype": "float32",
            "shuffle_buffer_size": 100,
        })  # fmt: skip
        sides = {
            "ours": ours.training(BATCH),
            "Model Garden": RetinaNetTask(task).build_inputs(task.train_data),
        }
        rates: dict[str, list[float]] = {name: [] for name in sides}
        for _ in range(3):
            for name, dataset in sides.items():
                rates[name].append(rate(iter(dataset), args.seconds))
    medians = {name: statistics.median(each) for name, each in rates.items()}
    print(", ".join(f"{name}: {value:.0f} images/s" for name, value in medians.items()), end="; ")
    print(f"ratio {medians['ours'] / medians['Model Garden']:.1f}")


if __name__ == "__main__":
    main()

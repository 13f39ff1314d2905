"""Builds the settings, batches, label files and toy model that tests share."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
import tf_keras
from PIL import Image

import detection
from dataloader import datasets

ROOT = Path(__file__).parents[1]

QUIET_CHROMIUM = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]

NAMES = ["AP", "AP50", "AP75", "APs", "APm", "APl"]
NAMES += ["ARmax1", "ARmax10", "ARmax100", "ARs", "ARm", "ARl"]

SMALL = [
    "resnet.resnet_depth=10",
    "train.checkpoint.path=",
    "train.frozen_variable_prefix=",
    "train.batch_size=2",
    "architecture.precision=float32",
    "architecture.min_level=3",
    "architecture.max_level=4",
    "anchor.anchor_size=3",
    "fpn.fpn_feat_dims=16",
    "input.output_size=[64, 80]",
    "enable_summary=false",
    "eval.every=0",
    "eval.batch_size=2",
]
SMALL_HEADS = {
    "retinanet": ["retinanet_head.num_filters=32", "retinanet_head.num_convs=1"],
    "detr": [
        "architecture.min_level=4",
        "detr={num_queries: 10, hidden_size: 32, num_heads: 2, feedforward_size: 32}",
        "detr={num_encoder_layers: 1, num_decoder_layers: 2}",
    ],
    "dfine": [
        "architecture.backbone_options={stem_channels: [8, 8], inner_channels: [8, 8, 8, 8], "
        "channels: [16, 16, 16, 16], num_blocks: [1, 1, 1, 1], num_layers: [1, 1, 1, 1]}",
        "dfine_encoder={hidden_size: 16, num_heads: 2, feedforward_size: 16, fusion_size: 8}",
        "dfine_encoder.fusion_depth=1",
        "dfine_decoder={num_queries: 10, hidden_size: 32, num_heads: 2, feedforward_size: 32}",
        "dfine_decoder={num_layers: 2, num_points: [2, 2], num_bins: 8, num_denoising: 4}",
    ],
    "rcnn": [
        "rpn_head.num_filters=16",
        "frcnn_head.fc_dims=32",
        "mrcnn_head.num_filters=16",
        "mrcnn_head.num_convs=1",
        "roi_proposal.rpn_post_nms_top_k=32",
        "roi_proposal.test_rpn_post_nms_top_k=32",
        "roi_sampling.num_samples_per_image=24",
        "mask_sampling.num_mask_samples_per_image=6",
        "postprocess.max_total_size=20",
    ],
}
# Without ImageNet's weights, the backbone needs the full rate, and small shapes a finer level.
FROM_SCRATCH = [
    "train.learning_rate={init_learning_rate: 4e-3, backbone_factor: 1}",
    "architecture={min_level: 2, max_level: 3}",
    "anchor.anchor_size=5",
]
ACCURATE = [
    *FROM_SCRATCH,
    "fpn.fpn_feat_dims=32",
    "retinanet_head.num_convs=2",
    "input.aug_mosaic=0",
    "train={batch_size: 4, total_steps: 800}",
]


SMALL_DINOV2 = ["dinov2={hidden_size: 16, num_heads: 2, num_blocks: 2, window_size: 3}"]
SMALL_DINOV2 += ["dinov2.global_every=2"]


def small_overrides(recipe):
    kind = next((each for each in SMALL_HEADS if each in Path(recipe).name), "retinanet")
    return SMALL + (SMALL_DINOV2 if "dinov2" in recipe else []) + SMALL_HEADS[kind]


def small(recipe, *overrides):
    return detection.load_params(recipe, [*small_overrides(recipe), *overrides])


def resolved(recipe, *overrides):
    """Small settings with nothing left for data to decide."""
    params = small(recipe, "input.classes=[a, b]", "train.total_steps=100", *overrides)
    now = params.flattened()
    found = params.limits_for(100) | {"input.max_num_instances": 4}
    found |= {"input.tile": "off", "input.antialias": True, "input.keep_aspect_ratio": True}
    found |= {"input.aug_mosaic_scale": (0.5, 1.0)}
    return params.replace({key: value for key, value in found.items() if now[key] == "auto"})


def batch(objects, size=(64, 80), limit=4, mask_side=56):
    """A batch in which each image shows its `(y0, x0, y1, x1, class)`; class 0 is a crowd."""
    count = len(objects)
    images = np.random.default_rng(0).integers(90, 110, (count, *size, 3), dtype=np.uint8)
    rows = np.zeros((count, limit, 5), np.float32)
    used = np.zeros((count, limit), bool)
    for image, listed in enumerate(objects):
        for index, (y0, x0, y1, x1, kind) in enumerate(listed):
            rows[image, index], used[image, index] = (y0, x0, y1, x1, kind), True
            images[image, int(y0) : int(y1), int(x0) : int(x1), kind] = 250
    classes = rows[..., 4].astype(np.int32)
    arrays = {
        "images": images,
        "image_size": np.tile(np.float32(size), (count, 1)),
        "scale": np.ones((count, 2), np.float32),
        "boxes": rows[..., :4],
        "classes": np.maximum(classes, used),
        "valid": used & (classes > 0),
        "crowd": used & (classes == 0),
        "masks": np.full((count, limit, mask_side, mask_side), 255, np.uint8),
        "seed": np.arange(2 * count, dtype=np.int32).reshape(count, 2),
        "row": np.arange(count, dtype=np.int32),
    }
    return {key: tf.constant(value) for key, value in arrays.items()}


def write_image(path, size=(40, 60), **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    # The pixels decide which images are held out, so the temporary folder's name must not.
    name = re.sub(r".*/pytest-\d+/(popen-gw\d+/)?[^/]+/", "", str(path))
    pixels = np.random.default_rng(list(name.encode())).integers(0, 255, (*size, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path, **options)
    return path


def write_coco(path, boxes, images_dir=None, **changes):
    """One 60 x 40 image per list of x, y, width, height, all of the class `cat`."""
    content = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "cat"}]}
    for number, listed in enumerate(boxes, start=1):
        write_image((images_dir or path.parent) / f"{number}.png")
        content["images"].append(
            {"id": number, "file_name": f"{number}.png", "height": 40, "width": 60}
        )
        content["annotations"] += [
            {"image_id": number, "category_id": 1, "bbox": box} for box in listed
        ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content | changes))
    return path


def look_alikes(labels, folder):
    """A split with one value changed in each image, to validate an overfitted model on."""
    folder.mkdir(parents=True)
    for record in next(iter(datasets.read(labels).splits.values())).records:
        pixels = np.array(Image.open(record.path))
        pixels[0, 0, 0] ^= 1
        Image.fromarray(pixels).save(folder / record.path.name)
    return Path(shutil.copy(labels, folder))


def write_voc(path, objects, filename="", size=(40, 60), extra=""):
    """objects: `(name, xmin, ymin, xmax, ymax)`."""
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    listed = "".join(
        f"<object><name>{name}</name>{extra}<bndbox>{corners.format(*box)}</bndbox></object>"
        for name, *box in objects
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    head = f"<filename>{filename}</filename>"
    head += f"<size><width>{size[1]}</width><height>{size[0]}</height></size>"
    path.write_text(f"<annotation>{head}{listed}</annotation>", "utf-8")
    return path


def journal(run_dir, split):
    records = map(json.loads, Path(run_dir, "metrics.jsonl").read_text().splitlines())
    return [record for record in records if record["split"] == split]


def command(*args, **options):
    """Runs the command line in a process of its own."""
    options = {"capture_output": True, "text": True, "cwd": ROOT} | options
    return subprocess.run([sys.executable, "-m", "detection", *map(str, args)], **options)


def flags(overrides):
    return [part for override in overrides for part in ("--set", override)]


class ToySettings(detection.Section):
    width: int = detection.setting(4, "Channels of the hidden layer.")
    poisoned_rows: tuple[int, ...] = detection.setting((), "Examples whose loss is NaN.")
    scripted: tuple[float, ...] = detection.setting((), "What the evaluations score, in turn.")


class ToyParams(detection.Params):
    toy: ToySettings = ToySettings()


class Toy(detection.Model):
    """Counts an image's objects. It traces in an instant, which suits tests of the executor."""

    params_class = ToyParams

    def build_model(self, params, mode):
        layers = tf_keras.layers
        norm = layers.BatchNormalization(
            momentum=0.5, name="net/norm", synchronized=params.norm_activation.use_sync_bn
        )
        self.scores = list(params.toy.scripted)
        return tf_keras.Sequential(
            [
                layers.Conv2D(params.toy.width, 3, 2, use_bias=False, name="net/first"),
                norm,
                layers.ReLU(),
                layers.GlobalAveragePooling2D(),
                layers.Dense(1, name="net/second"),
            ],
        )

    def build_outputs(self, inputs, mode):
        images = tf.cast(inputs["images"], tf.float32) / 255
        return {"count": tf.cast(self.network(images, training=mode == "train")[:, 0], tf.float32)}

    def build_loss_fn(self):
        def loss_fn(labels, outputs):
            errors = outputs["count"] - tf.reduce_sum(tf.cast(labels["valid"], tf.float32), 1)
            for row in self.params.toy.poisoned_rows:
                errors *= tf.where(labels["row"] == row, float("nan"), 1.0)
            return {"total_loss": tf.reduce_mean(errors**2)}

        return loss_fn

    def eval_metrics(self):
        return ToyEvaluator(self.scores)


class ToyEvaluator(detection.Evaluator):
    def __init__(self, scripted):
        self.scripted = scripted

    def reset(self, truth):
        self.rows, self.counts = [], []

    def update(self, labels, outputs):
        self.rows += labels["row"].tolist()
        self.counts += outputs["count"].tolist()

    def result(self):
        score = self.scripted.pop(0) if self.scripted else float(np.mean(self.counts))
        return {"AP": score, "opposite": -score, "examples": len(self.rows)}

    def predictions(self):
        return self.rows


TOY = [
    "type=tests.builders:Toy",
    "input.output_size=[16, 16]",
    "input={aug_scale_min: 1, aug_scale_max: 1.5, aug_mosaic: 0, aug_plain_ending: 0}",
    "train.checkpoint.path=",
    "train.frozen_variable_prefix=",
    "train.batch_size=2",
    "train.total_steps=12",
    "train.log_every=1",
    "train.learning_rate.init_learning_rate=0.05",
    "architecture.precision=float32",
    "enable_summary=false",
    "eval.every=0",
    "eval.batch_size=2",
]


def toy(*overrides):
    return detection.load_params("retinanet.yaml", [*TOY, *overrides])


def stored_weights(folder):
    from safetensors.numpy import load_file

    return load_file(Path(folder, "weights.safetensors"))


def assert_same_weights(first, second, atol=0.0):
    first, second = stored_weights(first), stored_weights(second)
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_allclose(first[name], second[name], rtol=0, atol=atol, err_msg=name)

"""Trains one of torchvision's detectors for a fixed time and writes its detections.

The peer gets what our recipes get: the same ImageNet ResNet-18 with its stem, first stage and
batch norm frozen, images decoded ahead, flips, AdamW, a warm-up and a cosine that ends on time.
"""

import argparse
import json
import math
import random
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
from huggingface_hub import hf_hub_download
from pycocotools import mask as rle
from safetensors.torch import load_file
from torch.utils._pytree import tree_map
from torchvision.models import detection as detectors
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import _resnet_fpn_extractor
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor
from torchvision.models.detection.keypoint_rcnn import KeypointRCNNPredictor
from torchvision.models.detection.retinanet import RetinaNetHead
from torchvision.models.detection.rpn import RPNHead
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

Example = tuple[torch.Tensor, dict[str, torch.Tensor]]


def build(args: argparse.Namespace, num_classes: int, num_keypoints: int) -> torch.nn.Module:
    resnet = torchvision.models.resnet18(norm_layer=torchvision.ops.FrozenBatchNorm2d)
    resnet.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    sizes = [args.smallest_anchor * 2**level for level in range(5)]
    ratios = [(0.5, 1.0, 2.0)] * 5
    shared = {"num_classes": num_classes, "min_size": min(args.size), "max_size": max(args.size)}
    if args.model == "retinanet":  # in its stronger, "v2" form: group norm and GIoU
        head = RetinaNetHead(256, 9, num_classes, norm_layer=partial(torch.nn.GroupNorm, 32))
        head.regression_head._loss_type = "giou"
        octaves = [tuple(size * 2 ** (third / 3) for third in range(3)) for size in sizes]
        return detectors.RetinaNet(
            _resnet_fpn_extractor(resnet, 3, [2, 3, 4], LastLevelP6P7(256, 256)),
            anchor_generator=AnchorGenerator(octaves, ratios),
            head=head,
            **shared,
        )
    two_stage = {
        "faster_rcnn": detectors.FasterRCNN,
        "mask_rcnn": detectors.MaskRCNN,
        "keypoint_rcnn": partial(detectors.KeypointRCNN, num_keypoints=num_keypoints),
    }
    return two_stage[args.model](
        _resnet_fpn_extractor(resnet, 3),
        rpn_anchor_generator=AnchorGenerator([(size,) for size in sizes], ratios),
        **shared,
    )


def keep_boxes_exact(model: torch.nn.Module) -> None:
    """torchvision gives anchors and boxes the features' type, and bfloat16 is off by pixels."""
    for module in model.modules():
        if isinstance(module, AnchorGenerator):
            module.register_forward_pre_hook(
                lambda _, given: (given[0], [level[:, :1].float() for level in given[1]])
            )
        elif isinstance(module, RetinaNetHead | RPNHead | FastRCNNPredictor):
            module.register_forward_hook(lambda *call: tree_map(torch.Tensor.float, call[-1]))
        elif isinstance(module, KeypointRCNNPredictor):  # its loss cannot take channels last
            module.register_forward_hook(lambda *call: call[-1].float().contiguous())


def read(truth: dict[str, Any], model: str = "") -> Iterator[Example]:
    labels = {category["id"]: index + 1 for index, category in enumerate(truth["categories"])}
    by_image = defaultdict(list)
    for annotation in truth["annotations"]:
        if not annotation["iscrowd"]:
            by_image[annotation["image_id"]].append(annotation)
    for image in truth["images"]:
        objects = by_image[image["id"]]
        boxes = torch.tensor([each["bbox"] for each in objects], dtype=torch.float32).reshape(-1, 4)
        target = {
            "boxes": torchvision.ops.box_convert(boxes, "xywh", "xyxy"),
            "labels": torch.tensor([labels[each["category_id"]] for each in objects]).long(),
        }
        if model == "keypoint_rcnn":
            points = torch.tensor([each["keypoints"] for each in objects], dtype=torch.float32)
            target["keypoints"] = points.reshape(-1, len(truth["categories"][0]["keypoints"]), 3)
        if model == "mask_rcnn":
            masks = rle.decode([each["segmentation"] for each in objects])
            target["masks"] = torch.from_numpy(masks).permute(2, 0, 1).contiguous()
        yield torchvision.io.decode_image(image["file_name"], mode="RGB"), target


def flip_at_random(example: Example, twins: list[int]) -> Example:
    if random.random() < 0.5:
        return example
    image, target = example
    x0, y0, x1, y1 = target["boxes"].unbind(1)
    width = image.shape[-1]
    flipped = {**target, "boxes": torch.stack([width - x1, y0, width - x0, y1], 1)}
    if "masks" in target:
        flipped["masks"] = target["masks"].flip(-1)
    if "keypoints" in target:
        flipped["keypoints"] = target["keypoints"][:, twins]
        flipped["keypoints"][..., 0] = width - flipped["keypoints"][..., 0]
    return image.flip(-1), flipped


def train(
    model: torch.nn.Module, examples: list[Example], twins: list[int], args: argparse.Namespace
) -> int:
    """Returns the number of images trained on."""
    weights = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(weights, weight_decay=1e-4, fused=True)
    model.train()
    queue: list[Example] = []
    seen, start = 0, time.monotonic()
    while (done := (time.monotonic() - start) / args.seconds) < 1:
        if len(queue) < args.batch_size:
            queue += random.sample(examples, len(examples))
        batch = [flip_at_random(queue.pop(0), twins) for _ in range(args.batch_size)]
        warm_up, cosine = min(1, 0.1 + done / 0.05), (1 + math.cos(math.pi * done)) / 2
        optimizer.param_groups[0]["lr"] = args.learning_rate * warm_up * cosine
        with torch.autocast("cpu", torch.bfloat16, enabled=args.precision == "bfloat16"):
            losses = model([image / 255 for image, _ in batch], [target for _, target in batch])
        optimizer.zero_grad()
        torch.stack(list(losses.values())).sum().backward()
        torch.nn.utils.clip_grad_norm_(weights, 10.0)
        optimizer.step()
        seen += len(batch)
    return seen


@torch.inference_mode()
def predict(model: torch.nn.Module, truth: dict[str, Any]) -> Iterator[dict[str, Any]]:
    model.eval()
    for image, (pixels, _) in zip(truth["images"], read(truth), strict=True):
        found = model([pixels / 255])[0]
        boxes = torchvision.ops.box_convert(found["boxes"], "xyxy", "xywh").tolist()
        for index, label in enumerate(found["labels"].tolist()):
            if label == 0:  # RetinaNet's unused background channel
                continue
            result = {
                "image_id": image["id"],
                "category_id": truth["categories"][label - 1]["id"],
                "bbox": boxes[index],
                "score": float(found["scores"][index]),
            }
            if "masks" in found:
                mask = rle.encode(np.asfortranarray(found["masks"][index, 0].numpy() > 0.5))
                result["segmentation"] = {**mask, "counts": mask["counts"].decode()}
            if "keypoints" in found:
                result["keypoints"] = found["keypoints"][index].flatten().tolist()
            yield result


@torch.inference_mode()
def seconds_per_image(model: torch.nn.Module, truth: dict[str, Any], precision: str) -> float:
    """From a file to its detections, at the better of two batch sizes."""
    paths, times = [image["file_name"] for image in truth["images"][:12]], []
    for size in (1, 4):
        started = time.monotonic()
        for first in range(0, len(paths), size):
            batch = [
                torchvision.io.decode_image(p, mode="RGB") for p in paths[first : first + size]
            ]
            with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
                model([image / 255 for image in batch])
        times.append((time.monotonic() - started) / len(paths))
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["retinanet", "faster_rcnn", "mask_rcnn", "keypoint_rcnn"])
    for name in ("train", "val", "out"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--size", type=int, nargs=2, required=True)
    parser.add_argument("--smallest_anchor", type=int, required=True)
    parser.add_argument("--learning_rate", type=float, required=True)
    parser.add_argument("--batch_size", type=int, default=2)
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--seconds", type=float, default=240)
    args = parser.parse_args()

    random.seed(0)
    torch.manual_seed(0)
    train_truth, val_truth = (json.loads(path.read_bytes()) for path in (args.train, args.val))
    first = train_truth["categories"][0]
    twins = first.get("flip_idx") or list(range(len(first.get("keypoints", []))))
    model = build(args, len(train_truth["categories"]) + 1, len(twins))
    model.to(memory_format=torch.channels_last)
    keep_boxes_exact(model)
    seen = train(model, list(read(train_truth, args.model)), twins, args)
    args.out.write_text(json.dumps(list(predict(model, val_truth))))
    pace = seconds_per_image(model, val_truth, args.precision) if args.val.stem == "val" else 0
    print(json.dumps({"images_per_second": seen / args.seconds, "seconds_per_image": pace}))


if __name__ == "__main__":
    main()

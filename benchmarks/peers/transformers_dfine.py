"""The D-FINE of `transformers`: saves one with random weights, and gives its outputs and times."""

import argparse
import json
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import DFineConfig, DFineForObjectDetection, HGNetV2Config

Json = dict[str, Any]
# The sizes of the published models, from the script that converted them for the hub.
B0: Json = {"stem_channels": [3, 16, 16], "use_learnable_affine_block": True}
B0 |= {"stage_in_channels": [16, 64, 256, 512], "stage_mid_channels": [16, 32, 64, 128]}
B0 |= {"stage_out_channels": [64, 256, 512, 1024], "hidden_sizes": [128, 256, 512, 1024]}
B0 |= {"stage_num_blocks": [1, 1, 2, 1], "stage_numb_of_layers": [3, 3, 3, 3]}
NANO: Json = {
    "d_model": 128,
    "encoder_hidden_dim": 128,
    "encoder_ffn_dim": 512,
    "decoder_ffn_dim": 512,
}
NANO |= {"encoder_in_channels": [512, 1024], "decoder_in_channels": [128, 128]}
NANO |= {"feat_strides": [16, 32], "num_feature_levels": 2, "encode_proj_layers": [1]}
NANO |= {"decoder_n_points": [6, 6], "decoder_layers": 3}
NANO |= {"depth_mult": 0.5, "hidden_expansion": 0.34}
LARGE: Json = {"decoder_n_points": [3, 6, 3]}
SMALL = LARGE | {"encoder_in_channels": [256, 512, 1024], "decoder_layers": 3}
SMALL |= {"depth_mult": 0.34, "hidden_expansion": 0.5}
B5: Json = {"stem_channels": [3, 32, 64], "stage_in_channels": [64, 128, 512, 1024]}
B5 |= {"stage_mid_channels": [64, 128, 256, 512], "stage_num_blocks": [1, 2, 5, 2]}
XLARGE = LARGE | {"encoder_hidden_dim": 384, "encoder_ffn_dim": 2048}
XLARGE |= {"decoder_in_channels": [384] * 3, "reg_scale": 8.0}
SHAPES = {"nano": (B0, NANO), "small": (B0, SMALL), "large": (Json(), LARGE)}
SHAPES["xlarge"] = B5, XLARGE
# The shape of the model in tests/modeling/tiny_dfine.
THIN = B0 | {"stem_channels": [3, 4, 4], "stage_numb_of_layers": [1, 1, 1, 1]}
THIN |= {"stage_in_channels": [4, 8, 8, 8], "stage_mid_channels": [4] * 4}
THIN |= {"stage_out_channels": [8] * 4, "hidden_sizes": [8] * 4}
TINY: Json = {"d_model": 8, "encoder_hidden_dim": 12, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
TINY |= {"encoder_in_channels": [8] * 3, "decoder_in_channels": [12] * 3, "num_queries": 12}
TINY |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "num_denoising": 16}
TINY |= {"decoder_n_points": [2, 3, 1], "decoder_layers": 3, "max_num_bins": 8, "reg_scale": 8.0}
TINY |= {"depth_mult": 0.34, "hidden_expansion": 0.7, "lqe_hidden_dim": 4}
SHAPES["tiny"] = THIN, TINY
PROCESSOR = {"image_processor_type": "RTDetrImageProcessor", "do_normalize": False}
PROCESSOR |= {"do_pad": False, "size": {"height": 640, "width": 640}}


def save_random(shape: str, folder: Path, pixels: torch.Tensor) -> None:
    """Every tensor is random. Batch norm's statistics are scattered around those of `pixels`."""
    torch.manual_seed(0)
    backbone, own = SHAPES[shape]
    stages = [2, 3, 4][-own.get("num_feature_levels", 3) :]
    config = DFineConfig(
        backbone_config=HGNetV2Config(**backbone, out_indices=stages),
        id2label={index: f"class {index}" for index in range(3 if shape == "tiny" else 80)},
        tie_word_embeddings=False,
        freeze_backbone_batch_norms=False,
        **own,
    )
    model = DFineForObjectDetection(config).train()
    # As on the hub, each layer has heads of its own, which are known by two names.
    decoder = model.model.decoder
    model.class_embed, model.bbox_embed = decoder.class_embed, decoder.bbox_embed
    norms = [each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)]
    with torch.no_grad():
        for each in filter(lambda each: each.requires_grad, model.parameters()):
            if each.dim() > 1:
                each.normal_(0, each[0].numel() ** -0.5)
            else:
                each.add_(0.1 * torch.randn_like(each))
        for norm in norms:
            norm.momentum = 1
            norm.bias.add_(1)  # with half of its units off, a deep random network is chaotic
        model(pixel_values=pixels)
        for norm in norms:
            norm.running_var.mul_(1 + 0.2 * torch.rand_like(norm.running_var))
            norm.running_mean.add_(0.05 * norm.running_var.sqrt() * torch.randn_like(norm.bias))
    for norm in set(norms).intersection(model.model.backbone.modules()):
        norm.num_batches_tracked = None  # a frozen batch norm has none
    config.freeze_backbone_batch_norms = config.tie_word_embeddings = True
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))


def labels_of(batch: Any) -> list[dict[str, torch.Tensor]]:
    labels, (height, width) = [], batch["images"].shape[1:3]
    for boxes, classes, valid in zip(batch["boxes"], batch["classes"], batch["valid"], strict=True):
        y0, x0, y1, x1 = (boxes[valid] / [height, width, height, width]).T
        centred = torch.tensor(np.stack([(x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0], -1))
        labels.append({"boxes": centred.float(), "class_labels": torch.tensor(classes[valid] - 1)})
    return [each | {"class_labels": each["class_labels"].long()} for each in labels]


def outputs(model: Any, pixels: torch.Tensor, labels: Any) -> dict[str, Any]:
    """Random numbers differ between the frameworks, so the denoising queries get no noise."""
    model.config.label_noise_ratio, model.config.box_noise_scale = 0.0, 1e-9
    with torch.no_grad():
        predicted = model.eval()(pixel_values=pixels)
    trained = model.train()(pixel_values=pixels, labels=labels)
    trained.loss.backward()
    result = {"logits": predicted.logits, "boxes": predicted.pred_boxes}
    result |= {name: each.detach() for name, each in trained.loss_dict.items()}
    named = model.model.named_parameters("model")
    return result | {name: each.grad for name, each in named if each.grad is not None}


def median_seconds(function: Any, count: int) -> float:
    times = []
    for _ in range(count + 2):
        started = time.monotonic()
        function()
        times.append(time.monotonic() - started)
    return statistics.median(times[2:])


def times(model: Any, pixels: torch.Tensor, labels: Any, args: Any) -> dict[str, float]:
    from transformers import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(args.folder)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)

    @torch.inference_mode()
    def detect() -> None:
        image = Image.open(args.image).convert("RGB")
        found = model(**processor(images=image, return_tensors="pt"))
        processor.post_process_object_detection(found, 0.5, [image.size[::-1]])

    def step() -> None:
        optimizer.zero_grad()
        model(pixel_values=pixels, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()

    model.eval()
    prediction = median_seconds(detect, 30)
    model.train()
    return {"prediction": prediction, "step": median_seconds(step, 8)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of the model")
    parser.add_argument("batch", type=Path, help="an .npz file of images and their labels")
    parser.add_argument("--random", choices=SHAPES, help="first save such a model in the folder")
    parser.add_argument("--outputs", type=Path, help="gets the outputs, losses and gradients")
    parser.add_argument("--image", type=Path, help="time its detection, and a training step")
    args = parser.parse_args()
    batch = np.load(args.batch)
    pixels, labels = torch.tensor(batch["images"]).permute(0, 3, 1, 2) / 255, labels_of(batch)
    if args.random:
        save_random(args.random, args.folder, pixels)
    model = DFineForObjectDetection.from_pretrained(args.folder)
    if args.outputs:
        np.savez(args.outputs, **outputs(model, pixels, labels))
    print(json.dumps(times(model, pixels, labels, args) if args.image else {}))


if __name__ == "__main__":
    main()

"""Times the DINOv2-small of `transformers`, with no head, on as many patches as ours has."""

import json
import re
from functools import partial

import numpy as np
import torch
from timing import arguments, median_seconds
from transformers import Dinov2Backbone, Dinov2Config

_FROZEN = r"embeddings|layernorm|encoder\.layer\.([0-5]\.|\d+\.mlp)"  # as retinanet_dinov2.yaml


def main() -> None:
    args = arguments(__doc__)
    autocast = partial(torch.autocast, "cpu", torch.bfloat16, args.precision == "bfloat16")
    side = np.load(args.batch)["images"].shape[1] * 14 // 16
    images = torch.randn(2, 3, side, side)
    sizes = {"hidden_size": 384, "num_attention_heads": 6, "image_size": 518}
    model = Dinov2Backbone(Dinov2Config(**sizes, out_indices=[3, 6, 9, 12]))
    for name, weight in model.named_parameters():
        weight.requires_grad = not re.match(_FROZEN, name)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.Adam(weights, 1e-5, fused=True)

    def step() -> None:
        with autocast():
            loss = torch.cat(model(images).feature_maps).float().square().mean()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 10.0)
        optimizer.step()

    @torch.inference_mode()
    def predict() -> None:
        with autocast():
            model(images[:1])

    seconds = median_seconds(step, args.steps)
    model.eval()
    print(json.dumps({"seconds": seconds, "prediction": median_seconds(predict, args.steps)}))


if __name__ == "__main__":
    main()

"""The DINOv2 of `transformers`: its normalised feature maps on given pixels."""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
from transformers import Dinov2Backbone


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="the model on the hub")
    parser.add_argument("--blocks", type=int, nargs="+", required=True, help="counted from 1")
    parser.add_argument("--batches", type=Path, nargs="+", help="each is replaced by its features")
    args = parser.parse_args()
    model = Dinov2Backbone.from_pretrained(args.name, out_indices=args.blocks).eval()
    for path in args.batches:
        maps = model(torch.from_numpy(np.load(path)).permute(0, 3, 1, 2)).feature_maps
        np.save(path, torch.stack(maps).permute(0, 1, 3, 4, 2).numpy())
    print(json.dumps({}))


if __name__ == "__main__":
    main()

"""timm's MobileNetV4: its features of levels 2 to 5, on given pixels."""

import json
import sys

import numpy as np
import timm
import torch


@torch.inference_mode()
def main() -> None:
    model = timm.create_model("mobilenetv4_conv_small.e2400_r224_in1k", True, features_only=True)
    maps = model.eval()(torch.from_numpy(np.load(sys.argv[1])).permute(0, 3, 1, 2))[1:]
    np.savez(sys.argv[2], *(each.permute(0, 2, 3, 1).numpy() for each in maps))
    print(json.dumps({}))


if __name__ == "__main__":
    main()

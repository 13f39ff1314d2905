"""The ladder of `auto`: each rung spends more on an image than the last, and learns more from it.

The rungs come in the order of their gain per second. docs/training.md says which are measured.
"""

from typing import Any, Literal, NamedTuple

_LEAST_EPOCH, _MOST_EPOCH = 100, 400  # images; beyond these, a rung needs steps and not epochs
_LEVEL_2_PIXELS_PER_SECOND = 1_300_000  # the time of that level comes on top of a rung's own


class Rung(NamedTuple):
    backbone: str
    title: str
    input: Literal["small", "accurate", "large"]
    pixels_per_second: int  # of training, on two cores with AVX2
    epochs: int  # with time for fewer, the rung below learns more
    gigabytes: float  # of a GPU's memory, estimated for 8 images of 640 x 640 in 16 bits
    settings: dict[str, Any]  # by dotted key; a model takes those that it has
    has_larger_backbone: bool = False

    def seconds_needed(self, training_images: int, pixels: int, has_level_2: bool) -> float:
        """The time that its epochs take on two cores with AVX2, with an input of so many pixels."""
        images = self.epochs * min(max(training_images, _LEAST_EPOCH), _MOST_EPOCH)
        per_pixel = 1 / self.pixels_per_second + has_level_2 / _LEVEL_2_PIXELS_PER_SECOND
        return images * pixels * per_pixel


_ALL_BLOCKS = {
    "train.frozen_variable_prefix": "backbone/(embedding|norm)/",
    "train.learning_rate.backbone_factor": 0.05,
}
_ALL_STAGES = {"train.frozen_variable_prefix": "backbone/(stem/|.*/norm/)"}
# A run that sees each image this often would learn it by heart under the recipes' augmentation.
_AUGMENTED = {"input.aug_scale_min": 0.7, "input.aug_scale_max": 1.4, "input.aug_mosaic": 0.8}
_WIDE = {
    "fpn.fpn_feat_dims": 128,
    "retinanet_head.num_filters": 128,
    "retinanet_head.num_convs": 3,
    "rpn_head.num_filters": 128,
    "mrcnn_head.num_filters": 96,
}
_RESNET_50 = {"resnet.resnet_depth": 50}
_BASE_WEIGHTS = "hf://facebook/dinov2-base@f9e44c814b77203eaa57a6bdbbd535f21ede1415"
_DINOV2_BASE = {"train.checkpoint.path": _BASE_WEIGHTS}
_LARGE_RESNET = _ALL_STAGES | _AUGMENTED | _WIDE
_LARGE_DINOV2 = _ALL_BLOCKS | _AUGMENTED | _WIDE | {"dinov2.window_size": 64}  # so still global
# A model that is fine-tuned keeps these.
BACKBONE_KEYS, HEAD_KEYS = (*_RESNET_50,), (*_WIDE, "retinanet_head.share_tower")

# A ResNet makes about three steps for each of DINOv2's, and so leads until DINOv2 has its epochs.
# On held-out cards it has AP 0.714 where DINOv2 has 0.676 after 9 epochs, and on a held-out
# aquarium it has 0.268 where DINOv2 has 0.286 after 30 minutes.
RUNGS = (
    Rung("resnet", "ResNet-18 on a small input", "small", 840_000, 0, 0, {}),
    Rung("resnet", "ResNet-18", "accurate", 840_000, 12, 0, {}),
    Rung("resnet", "ResNet-18 with a wider head", "large", 450_000, 40, 3, _LARGE_RESNET),
    Rung("resnet", "ResNet-50", "large", 200_000, 120, 6, _LARGE_RESNET | _RESNET_50, True),
    Rung("dinov2", "DINOv2 on a small input", "small", 210_000, 12, 0, {}),
    Rung("dinov2", "DINOv2", "accurate", 240_000, 10, 0, {}),
    Rung("dinov2", "all of DINOv2", "accurate", 140_000, 22, 4, _ALL_BLOCKS),
    Rung("dinov2", "all of DINOv2 on a large input", "large", 120_000, 28, 7, _LARGE_DINOV2),
    Rung("dinov2", "DINOv2-base", "large", 45_000, 36, 15, _LARGE_DINOV2 | _DINOV2_BASE, True),
)

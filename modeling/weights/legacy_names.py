"""What `official.legacy.detection` calls our variables, for its checkpoints and its patterns."""

import re

from configs.schema import Params
from modeling.architecture.resnet import BLOCKS

_LAYERS = {  # the first that matches counts
    r"fpn/lateral(\d)": r"l\1",
    r"fpn/output([2-5])": r"post_hoc_d\1",
    r"fpn/output(\d)": r"p\1",
    r"fpn/norm(\d)": r"p\1-bn",
    r"head/(class|box)_conv(\d+)": r"\1-\2",
    r"head/(class|box)_conv(\d+)/norm(\d)": r"\1-\2-\3",
    r"head/classes": "class-predict",
    r"head/boxes": "box-predict",
    r"rpn/conv0": "rpn",
    r"rpn/conv0/norm(\d)": r"rpn-l\1-bn",
    r"rpn/classes": "rpn-class",
    r"rpn/boxes": "rpn-box",
}
_BACKBONE = re.compile(r"backbone/(?:stem|stage(\d)/block(\d+)/(?:conv(\d)|shortcut))(/norm)?")


def names_of(name: str, params: Params) -> list[str]:
    """A variable's legacy names, without `:0`: with its TensorFlow 1 scope first, then as Keras
    has it. The RoI heads have none, as their weights assume another RoIAlign."""
    layer, _, leaf = name.removesuffix(":0").rpartition("/")
    if found := _BACKBONE.fullmatch(layer):
        number = _number(found, params.resnet.resnet_depth)
        bare = ("batch_normalization" if found[4] else "conv2d") + (f"_{number}" if number else "")
        return [f"resnet{params.resnet.resnet_depth}/{bare}/{leaf}", f"{bare}/{leaf}"]
    for ours, theirs in _LAYERS.items():
        if found := re.fullmatch(ours, layer):
            leaves = [leaf, "pointwise_kernel"] if leaf == "kernel" else [leaf]
            return [f"{found.expand(theirs)}/{each}" for each in leaves]
    return []


def is_checkpoint(names: list[str]) -> bool:
    return any(re.search(r"(^|/)(conv2d_1/kernel|post_hoc_d\d/bias)$", name) for name in names)


def has_roi_heads(names: list[str]) -> bool:
    return any("fast_rcnn_head/" in name for name in names)


def _number(found: re.Match[str], depth: int) -> int:
    """Layers are numbered as they were made: the stem, then each stage's shortcut and blocks."""
    if not found[1]:
        return 0
    per_block, stage, block = 3 if depth >= 50 else 2, int(found[1]) - 1, int(found[2])
    shortcut = 1 + stage + per_block * sum(BLOCKS[depth][:stage])
    return shortcut + per_block * block + int(found[3]) if found[3] else shortcut

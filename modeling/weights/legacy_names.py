"""What `official.legacy.detection` calls our variables, for its checkpoints and its patterns."""

import re

from configs.schema import Params
from modeling.architecture.backbone import backbone_class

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


def names_of(name: str, params: Params) -> list[str]:
    """A variable's legacy names, without `:0`.

    The RoI heads have none, because their legacy weights assume another RoIAlign.
    """
    layer, _, leaf = name.removesuffix(":0").rpartition("/")
    for ours, theirs in _LAYERS.items():
        if found := re.fullmatch(ours, layer):
            leaves = [leaf, "pointwise_kernel"] if leaf == "kernel" else [leaf]
            return [f"{found.expand(theirs)}/{each}" for each in leaves]
    return backbone_class(params).legacy_names(f"{layer}/{leaf}", params)


def is_checkpoint(names: list[str]) -> bool:
    return any(re.search(r"(^|/)(conv2d_1/kernel|post_hoc_d\d/bias)$", name) for name in names)


def has_roi_heads(names: list[str]) -> bool:
    return any("fast_rcnn_head/" in name for name in names)

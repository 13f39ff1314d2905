"""Weights saved by PyTorch's `timm` and `transformers`, under our names and in our layout."""

import re

import numpy as np

from modeling.metrics.evaluator import Arrays

NORM_NAMES = {"weight": "gamma", "bias": "beta"}
NORM_NAMES |= {"running_mean": "moving_mean", "running_var": "moving_variance"}
_DETR_BACKBONE = re.compile(r"model\.backbone\.(conv_encoder\.)?model\.")
_DETR_LAYERS = {  # each is applied in turn
    r"^model\.": "",
    r"layers\.(\d+)": r"layer\1",
    r"self_attn_layer_norm": "self_attention_norm",
    r"encoder_attn_layer_norm": "cross_attention_norm",
    r"final_layer_norm": "feedforward_norm",
    r"layernorm": "norm",
    r"self_attn": "self_attention",
    r"encoder_attn": "cross_attention",
    r"q_proj": "query",
    r"k_proj": "key",
    r"v_proj": "value",
    r"o(ut)?_proj": "output",
    r"mlp\.": "",
    r"class_labels_classifier": "class_head",
    r"bbox_predictor": "box_head",
    r"\.": "/",
}


def backbone_of_detr(arrays: Arrays) -> Arrays:
    """The backbone's tensors, without the detector's prefix."""
    return {_DETR_BACKBONE.sub("", k): v for k, v in arrays.items() if _DETR_BACKBONE.match(k)}


def of_detr(arrays: Arrays) -> Arrays:
    """All but the backbone: `encoder.layers.0.fc1.weight` is `encoder/layer0/fc1/kernel:0`."""
    rest = {name: each for name, each in arrays.items() if not _DETR_BACKBONE.match(name)}
    ours = {"decoder/queries:0": rest.pop("model.query_position_embeddings.weight")}
    for name, array in rest.items():
        layer, _, leaf = name.rpartition(".")
        for theirs, replacement in _DETR_LAYERS.items():
            layer = re.sub(theirs, replacement, layer)
        leaf = NORM_NAMES[leaf] if layer.endswith("norm") else leaf.replace("weight", "kernel")
        ours[f"{layer}/{leaf}:0"] = channels_last(array)
    return ours


def channels_last(array: np.ndarray) -> np.ndarray:
    """PyTorch's kernels are [out, in] and [out, in, height, width]."""
    return array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T

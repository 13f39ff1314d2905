"""Weights saved by PyTorch's `timm` and `transformers`, under our names and in our layout."""

import re

import numpy as np

from modeling.metrics.evaluator import Arrays

NORM_NAMES = {"weight": "gamma", "bias": "beta"}
NORM_NAMES |= {"running_mean": "moving_mean", "running_var": "moving_variance"}
_DETR_BACKBONE = re.compile(r"model\.backbone\.(conv_encoder\.)?model\.")
_AS_IN_TIMM = {  # the ResNet of `transformers`; each is applied in turn
    r"^embedder\.embedder\.convolution": "conv1",
    r"^embedder\.embedder\.normalization": "bn1",
    r"^encoder\.stages\.(\d)\.layers": "layer{}",
    r"layer\.(\d)\.convolution": "conv{}",
    r"layer\.(\d)\.normalization": "bn{}",
    r"shortcut\.convolution": "downsample.0",
    r"shortcut\.normalization": "downsample.1",
}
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
    """The backbone's tensors, named as in timm's file of that backbone alone."""
    own = {_DETR_BACKBONE.sub("", k): v for k, v in arrays.items() if _DETR_BACKBONE.match(k)}
    return {_as_in_timm(name): array for name, array in own.items()}


def _as_in_timm(name: str) -> str:
    for theirs, timms in _AS_IN_TIMM.items():
        if found := re.search(theirs, name):
            numbers = (int(each) + 1 for each in found.groups())  # timm counts these from 1
            name = name.replace(found[0], timms.format(*numbers), 1)
    return name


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

"""Weights saved by PyTorch's `timm` and `transformers`, under our names and in our layout."""

import re

import numpy as np

Arrays = dict[str, np.ndarray]

_BATCH_NORM = {
    "weight": "gamma",
    "bias": "beta",
    "running_mean": "moving_mean",
    "running_var": "moving_variance",
}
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
    r"out_proj": "output",
    r"class_labels_classifier": "class_head",
    r"bbox_predictor": "box_head",
    r"\.": "/",
}


def is_resnet(arrays: Arrays) -> bool:
    return "layer1.0.conv1.weight" in arrays


def of_resnet(arrays: Arrays) -> Arrays:
    """`layer2.0.bn1.weight` is our `backbone/stage2/block0/conv1/norm/gamma:0`."""
    ours = {}
    for name, array in arrays.items():
        found = re.fullmatch(r"(?:layer(\d)\.(\d+)\.)?(conv|bn|downsample\.)(\d)\.(\w+)", name)
        if not found or found[5] not in _BATCH_NORM:
            continue
        stage, block, kind, number, leaf = found.groups()
        layer = "shortcut" if kind == "downsample." else f"conv{number}"
        place = f"stage{stage}/block{block}/{layer}" if stage else "stem"
        is_norm = kind == "bn" or (kind, number) == ("downsample.", "1")
        leaf = f"norm/{_BATCH_NORM[leaf]}" if is_norm else "kernel"
        ours[f"backbone/{place}/{leaf}:0"] = _inputs_first(array)
    return ours


def of_detr(arrays: Arrays) -> Arrays:
    """`model.encoder.layers.0.fc1.weight` is our `encoder/layer0/fc1/kernel:0`."""
    rest = {name: each for name, each in arrays.items() if not _DETR_BACKBONE.match(name)}
    ours = of_resnet({_DETR_BACKBONE.sub("", k): v for k, v in arrays.items() if k not in rest})
    ours["decoder/queries:0"] = rest.pop("model.query_position_embeddings.weight")
    for name, array in rest.items():
        layer, _, leaf = name.rpartition(".")
        for theirs, replacement in _DETR_LAYERS.items():
            layer = re.sub(theirs, replacement, layer)
        leaf = _BATCH_NORM[leaf] if layer.endswith("norm") else leaf.replace("weight", "kernel")
        ours[f"{layer}/{leaf}:0"] = _inputs_first(array)
    return ours


def _inputs_first(array: np.ndarray) -> np.ndarray:
    """PyTorch's kernels are [out, in] and [out, in, height, width]."""
    return array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T

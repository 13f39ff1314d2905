"""Reads pretrained weights, of any origin, as arrays by name."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy
import tensorflow as tf
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

from configs.errors import InputError, blaming
from configs.schema import Params
from modeling import model_folder

_WAYS_OUT = (
    "Give a file with --set train.checkpoint.path=FILE, or train from scratch with "
    "--set train.checkpoint.path= --set train.frozen_variable_prefix="
)
_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
# Optimizers name their state after the variable it belongs to, which would match a second time.
_OPTIMIZER_STATE = re.compile(r"\.OPTIMIZER_SLOT|(^|/)_variables/\d+/")
_TIMM_NORM = {
    "weight": "gamma",
    "bias": "beta",
    "running_mean": "moving_mean",
    "running_var": "moving_variance",
}


@dataclass(frozen=True)
class Weights:
    origin: str
    arrays: list[tuple[str, np.ndarray]]  # a TensorFlow 2 checkpoint can hold one name twice
    class_names: list[str] | None = None  # of a MODEL


def read(params: Params) -> Weights:
    origin = params.train.checkpoint.path
    if origin == "imagenet":
        if params.architecture.backbone != "resnet":
            raise InputError(f"Only the ResNets have `imagenet` weights. {_WAYS_OUT}")
        origin = f"hf://timm/resnet{params.resnet.resnet_depth}.a1_in1k"
    if origin.startswith("hf://"):
        return _safetensors(_download(origin), origin, params)
    if stored := model_folder.find(origin):
        return Weights(origin, list(stored.weights().items()), list(stored.category_ids))
    for path in (Path(origin), Path(origin, "model.safetensors")):
        if path.suffix == ".safetensors" and path.is_file():
            return _safetensors(path, origin, params)
    return _tensorflow(origin)


def _download(origin: str) -> Path:
    import huggingface_hub  # slow to import, and most sources do without

    repository, name = origin.removeprefix("hf://"), "model.safetensors"
    try:
        cached = huggingface_hub.try_to_load_from_cache(repository, name)
        return Path(
            cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(repository, name)
        )
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        raise InputError(
            f"{origin} is not in the cache and could not be downloaded ({type(error).__name__}). "
            f"Check the name and the network. {_WAYS_OUT}"
        ) from error


def _safetensors(path: Path, origin: str, params: Params) -> Weights:
    with blaming(origin, _WAYS_OUT, safetensors.SafetensorError, TypeError):
        arrays = safetensors.numpy.load_file(path)
    if "layer1.0.conv1.weight" not in arrays:
        return Weights(origin, list(arrays.items()))
    if params.resnet_flavor != "timm":
        raise InputError(f"{origin} holds a PyTorch ResNet, which needs resnet.flavor: timm.")
    renamed = ((_from_timm(name), array) for name, array in arrays.items())
    return Weights(
        origin,  # PyTorch's kernels are [out, in, height, width]
        [(name, a.transpose(2, 3, 1, 0) if a.ndim == 4 else a) for name, a in renamed if name],
    )


def _from_timm(name: str) -> str | None:
    """`layer2.0.bn1.weight` is our `backbone/stage2/block0/conv1/norm/gamma`."""
    found = re.fullmatch(r"(?:layer(\d)\.(\d+)\.)?(conv|bn|downsample\.)(\d)\.(\w+)", name)
    if not found or found[5] not in _TIMM_NORM:
        return None
    stage, block, kind, number, leaf = found.groups()
    layer = "shortcut" if kind == "downsample." else f"conv{number}"
    place = f"stage{stage}/block{block}/{layer}" if stage else "stem"
    is_norm = kind == "bn" or (kind, number) == ("downsample.", "1")
    return f"backbone/{place}/" + (f"norm/{_TIMM_NORM[leaf]}" if is_norm else "kernel")


def _tensorflow(origin: str) -> Weights:
    try:
        reader = tf.train.load_checkpoint(re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", origin))
        keys = [(key, key) for key in sorted(reader.get_variable_to_shape_map())]
        if reader.has_tensor(_OBJECT_GRAPH):  # TensorFlow 2 keeps the variables' names in here
            nodes = TrackableObjectGraph.FromString(reader.get_tensor(_OBJECT_GRAPH)).nodes
            keys = [
                (each.full_name, each.checkpoint_key)
                for node in nodes
                for each in node.attributes
                if each.full_name and not _OPTIMIZER_STATE.search(each.checkpoint_key)
            ]
        return Weights(origin, [(name, reader.get_tensor(key)) for name, key in keys])
    except (ValueError, RuntimeError, IndexError, tf.errors.OpError) as error:
        raise InputError(
            f"train.checkpoint.path: {origin} is no readable MODEL, TensorFlow checkpoint or "
            f"safetensors file. {_WAYS_OUT}"
        ) from error

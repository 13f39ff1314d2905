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
from modeling.weights import hub, published, pytorch_names

_WAYS_OUT = (
    "Give a file with --set train.checkpoint.path=FILE, or train from scratch with "
    "--set train.checkpoint.path= --set train.frozen_variable_prefix="
)
_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
# Optimizers name their state after the variable it belongs to, which would match a second time.
_OPTIMIZER_STATE = re.compile(r"\.OPTIMIZER_SLOT|(^|/)_variables/\d+/")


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
    elif stored := published.find(origin):
        weights = stored.weights()
        if isinstance(stored, published.PublishedDetr):
            _require_timm(origin, params)
        return Weights(origin, list(weights.items()), list(stored.manifest.category_ids))
    if origin.startswith(hub.PREFIX):
        return _safetensors(hub.download(origin, "model.safetensors", _WAYS_OUT), origin, params)
    for path in (Path(origin), Path(origin, "model.safetensors")):
        if path.suffix == ".safetensors" and path.is_file():
            return _safetensors(path, origin, params)
    return _tensorflow(origin)


def _safetensors(path: Path, origin: str, params: Params) -> Weights:
    with blaming(origin, _WAYS_OUT, safetensors.SafetensorError, TypeError):
        arrays = safetensors.numpy.load_file(path)
    if pytorch_names.is_resnet(arrays):
        _require_timm(origin, params)
        arrays = pytorch_names.of_resnet(arrays)
    return Weights(origin, list(arrays.items()))


def _require_timm(origin: str, params: Params) -> None:
    if params.resnet_flavor != "timm":
        raise InputError(f"{origin} holds a PyTorch ResNet, which needs resnet.flavor: timm.")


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

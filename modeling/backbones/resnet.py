"""ResNet (He et al., 2016), with the stride on the 3 x 3 convolution of a bottleneck.

Pretrained weights come in two flavours. Unlike the Model Garden's legacy ones, timm's pad their
pooling evenly, project the first shortcut only if its channels change, and have their own epsilon.
"""

import re
from functools import partial
from typing import Any

import tensorflow as tf
import tf_keras

from configs.errors import InputError
from configs.network import NormActivation
from configs.schema import Params
from modeling.architecture import layers
from modeling.architecture.backbone import Backbone
from modeling.metrics.evaluator import Arrays
from modeling.weights.detr_config import require
from modeling.weights.pytorch_names import NORM_NAMES, channels_last

BLOCKS = {10: (1, 1, 1, 1), 18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3)}
BLOCKS |= {101: (3, 4, 23, 3), 152: (3, 8, 36, 3), 200: (3, 24, 36, 3)}
_COMMITS = {  # of the ImageNet weights that have been tested, by depth
    18: "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    34: "0e8757122c4c09b15fb9300c0fd09b3fe89e28bf",
    50: "767268603ca0cb0bfe326fa87277f19c419566ef",
}
_OUR_NAME = re.compile(r"backbone/(?:stem|stage(\d)/block(\d+)/(?:conv(\d)|shortcut))(/norm)?/(.+)")
_TIMM_NAME = re.compile(r"(?:layer(\d)\.(\d+)\.)?(conv\d|bn\d|downsample\.\d)\.(\w+)")
_AS_IN_TIMM = {  # the ResNet of `transformers`; each is applied in turn
    r"^embedder\.embedder\.convolution": "conv1",
    r"^embedder\.embedder\.normalization": "bn1",
    r"^encoder\.stages\.(\d)\.layers": "layer{}",
    r"layer\.(\d)\.convolution": "conv{}",
    r"layer\.(\d)\.normalization": "bn{}",
    r"shortcut\.convolution": "downsample.0",
    r"shortcut\.normalization": "downsample.1",
}


class ResNet(Backbone):
    """Returns the features of levels 2 to 5. Stages above `max_level` are left out."""

    weight_settings = ("resnet.flavor",)
    size_setting = "resnet.resnet_depth"
    first_kernel = "backbone/stem/kernel"

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        depth, norm = params.resnet.resnet_depth, params.norm_activation
        self._timm = params.resnet_flavor == "timm"
        norm = norm.replace({"batch_norm_epsilon": 1e-5}) if self._timm else norm
        self.stem, self.stages = _conv("stem", 64, 7, 2, norm), []
        for index, count in enumerate(BLOCKS[depth][: params.architecture.levels[-1] - 1]):
            block = partial(_Block, width=64 * 2**index, depth=depth, norm=norm)
            project = index > 0 or depth >= 50 or not self._timm
            blocks = [block("block0", 2 if index else 1, project)]
            blocks += [block(f"block{i}", 1, False) for i in range(1, count)]
            self.stages.append(layers.Chain(f"stage{index + 1}", blocks))

    def call(self, images: tf.Tensor, training: bool = False) -> layers.Features:
        x = self.stem(images, training=training)
        # After a ReLU, zeros pad a maximum as well as minus infinity does.
        x, padding = (layers.pad(x, 1), "VALID") if self._timm else (x, "SAME")
        x, features = tf.nn.max_pool2d(x, 3, 2, padding), {}
        for level, stage in enumerate(self.stages, start=2):
            x = features[level] = stage(x, training=training)
        return features

    @classmethod
    def depth(cls, name: str) -> int:
        return int(found[1]) if (found := re.match(r"backbone/stage(\d)", name)) else 0

    @classmethod
    def auto_settings(cls, params: Params) -> dict[str, Any]:
        return {"resnet.flavor": params.resnet_flavor}

    @classmethod
    def published_weights(cls, params: Params) -> str:
        depth = params.resnet.resnet_depth
        return f"hf://timm/resnet{depth}.a1_in1k@{_COMMITS.get(depth, 'main')}"

    @classmethod
    def published_name(cls, config: dict[str, Any], origin: str) -> str | None:
        """`transformers` describes its own ResNet by the blocks and the channels of each stage."""
        if config.get("model_type") != "resnet":
            return None
        blocks = tuple(config.get("depths", BLOCKS[50]))
        kind = config.get("layer_type", "bottleneck")
        convs, width = (3, 256) if kind == "bottleneck" else (2, 64)
        depth = 2 + convs * sum(blocks)
        if BLOCKS.get(depth) != blocks or (depth >= 50) != (kind == "bottleneck"):
            fault = f"{origin} has a ResNet of {list(blocks)} {kind} blocks"
            raise InputError(f"{fault}, which we lack.")
        widths = [width * 2**stage for stage in range(4)]
        require(config, {"hidden_sizes": widths}, origin, "backbone_config.")
        return f"resnet{depth}"

    @classmethod
    def published_settings(cls, name: str) -> dict[str, Any] | None:
        name = name.replace("microsoft/resnet-", "resnet")
        depth = {f"resnet{each}": each for each in BLOCKS}.get(name)
        return {"resnet": {"resnet_depth": depth, "flavor": "timm"}} if depth else None

    @classmethod
    def standalone_name(cls, name: str) -> str:
        for theirs, timms in _AS_IN_TIMM.items():
            if found := re.search(theirs, name):
                numbers = (int(each) + 1 for each in found.groups())  # timm counts these from 1
                name = name.replace(found[0], timms.format(*numbers), 1)
        return name

    @classmethod
    def rename_weights(cls, arrays: Arrays) -> Arrays:
        """timm's `layer2.0.bn1.weight` is our `backbone/stage2/block0/conv1/norm/gamma:0`.

        What we have no variable for, such as a classifier or squeeze-and-excitation, is kept too.
        """
        ours = {}
        for name, array in arrays.items() if "layer1.0.conv1.weight" in arrays else ():
            if name.endswith(".num_batches_tracked"):
                continue
            if (found := _TIMM_NAME.fullmatch(name)) and found[4] in NORM_NAMES:
                stage, block, theirs, leaf = found.groups()
                layer = "shortcut" if theirs.startswith("downsample") else f"conv{theirs[-1]}"
                scope = f"stage{stage}/block{block}/{layer}" if stage else "stem"
                leaf = "kernel" if array.ndim == 4 else f"norm/{NORM_NAMES[leaf]}"
                ours[f"backbone/{scope}/{leaf}:0"] = channels_last(array)
            else:
                ours[re.sub(r"^layer(\d)\.(\d+)\.", r"backbone/stage\1/block\2/", name)] = array
        return ours

    @classmethod
    def legacy_names(cls, name: str, params: Params) -> list[str]:
        """Layers are numbered as they were made: the stem, and each stage's shortcut and blocks."""
        if not (found := _OUR_NAME.fullmatch(name)):
            return []
        (stage, block, conv, is_norm, leaf), depth = found.groups(), params.resnet.resnet_depth
        layer = "batch_normalization" if is_norm else "conv2d"
        if stage:
            blocks = sum(BLOCKS[depth][: int(stage) - 1]) + int(block)
            layer += f"_{int(stage) + blocks * (3 if depth >= 50 else 2) + int(conv or 0)}"
        return [f"resnet{depth}/{layer}/{leaf}", f"{layer}/{leaf}"]

    @classmethod
    def surplus_legacy_names(cls, names: list[str], params: Params) -> list[str]:
        depth = params.resnet.resnet_depth
        last = 4 + sum(BLOCKS[depth]) * (3 if depth >= 50 else 2)  # four shortcuts, and the blocks
        found = (re.fullmatch(r"(?:.*resnet\d+/)?conv2d_(\d+)/kernel", name) for name in names)
        return [each[0] for each in found if each and int(each[1]) > last]

    @classmethod
    def check_weights(cls, params: Params, origin: str, is_legacy: bool) -> None:
        kind, flavor = ("legacy", "legacy") if is_legacy else ("PyTorch", "timm")
        if params.resnet_flavor != flavor:
            needed = f"resnet.flavor: {flavor}"
            raise InputError(f"{origin} holds a {kind} ResNet, which needs {needed}.")


class _Block(tf_keras.layers.Layer):
    def __init__(
        self, name: str, stride: int, project: bool, width: int, depth: int, norm: NormActivation
    ) -> None:
        super().__init__(name=name)
        plan = [(1, 1), (3, stride)] if depth >= 50 else [(3, stride)]  # sizes and strides
        out, size = (4 * width, 1) if depth >= 50 else (width, 3)
        self.convs = [_conv(f"conv{i + 1}", width, *each, norm) for i, each in enumerate(plan)]
        self.convs.append(_conv(f"conv{len(plan) + 1}", out, size, 1, norm, linear=True))
        self.shortcut = _conv("shortcut", out, 1, stride, norm, linear=True) if project else None
        self._activation = layers.activation(norm)

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        shortcut = x if self.shortcut is None else self.shortcut(x, training=training)
        for conv in self.convs:
            x = conv(x, training=training)
        return self._activation(x + shortcut)


def _conv(
    name: str, filters: int, size: int, stride: int, norm: NormActivation, linear: bool = False
) -> layers.Conv:
    conv = partial(layers.Conv, bias=None, initializer="variance_scaling", symmetric=True)
    # A last scale of zero starts a block as the identity (Goyal et al., 2017).
    norms = [layers.batch_norm(norm, gamma="zeros" if linear and name != "shortcut" else "ones")]
    activation = None if linear else layers.activation(norm)
    return conv(name, filters, size, stride=stride, norms=norms, activation=activation)

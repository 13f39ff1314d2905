"""Opens a DETR from the Hugging Face hub, or from a folder like it, as a MODEL."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors
import safetensors.numpy

from configs import recipes
from configs.errors import InputError, blaming
from modeling.weights import hub, model_folder, pytorch_names
from modeling.weights.model_folder import Manifest, ModelFolder

if TYPE_CHECKING:
    from modeling.architecture.backbone import Backbone

_CONFIG, _WEIGHTS, _PREPROCESSOR = "config.json", "model.safetensors", "preprocessor_config.json"
_DAMAGED = "Give a DETR as `transformers` saves it."
_ONLY = {"dilation": False, "position_embedding_type": "sine", "activation_function": "relu"}
_NO_CLASS = "N/A"  # stands for the numbers that COCO leaves out
_MIN_SCORE = 0.7  # DETR's scores are high, and there is no validation data to choose a threshold


@dataclass(frozen=True)
class PublishedDetr(ModelFolder):
    origin: str
    config: dict[str, Any]

    def settings(self) -> dict[str, Any]:
        config, path = self.config, _file(self.origin, _PREPROCESSOR)
        with blaming(self.origin, _DAMAGED, ValueError, KeyError, TypeError):
            pixels = json.loads(path.read_bytes())
            size = pixels["size"]
            if isinstance(size, int):  # as older releases wrote it
                size = {"shortest_edge": size, "longest_edge": pixels["max_size"]}
            own = {
                "input": {
                    "classes": list(self.manifest.category_ids),
                    "output_size": [size["longest_edge"]] * 2,
                    "shorter_side": size["shortest_edge"],
                    "max_num_instances": config["num_queries"],
                },
                "architecture": {
                    "precision": "float32",
                    "pixel_mean": pixels["image_mean"],
                    "pixel_std": pixels["image_std"],
                },
                "detr": {
                    "num_queries": config["num_queries"],
                    "hidden_size": config["d_model"],
                    "num_heads": config["encoder_attention_heads"],
                    "feedforward_size": config["encoder_ffn_dim"],
                    "num_encoder_layers": config["encoder_layers"],
                    "num_decoder_layers": config["decoder_layers"],
                },
                "postprocess": {"max_total_size": config["num_queries"]},
            }
        recipe = recipes.merge(recipes.read(recipes.SHIPPED / "detr.yaml"), self._backbone()[1])
        return recipes.merge(recipe, own)

    def _backbone(self) -> tuple["type[Backbone]", dict[str, Any]]:
        from modeling.architecture.backbone import known_backbones  # it loads TensorFlow

        name = str(self.config.get("backbone") or "resnet50")  # the default of `transformers`
        for kind in known_backbones():
            if settings := kind.published_settings(name):
                return kind, settings
        raise InputError(f"{self.origin} has the backbone {name}, which we lack.")

    def weights(self) -> dict[str, np.ndarray]:
        path = _file(self.origin, _WEIGHTS)
        with blaming(self.origin, _DAMAGED, safetensors.SafetensorError, KeyError, IndexError):
            arrays = safetensors.numpy.load_file(path)
            weights = self._backbone()[0].rename_weights(pytorch_names.backbone_of_detr(arrays))
            weights |= pytorch_names.of_detr(arrays)
            # "No object" is their last class, and our first.
            order = [-1, *map(int, self.manifest.category_ids.values())]
            for name in ("class_head/kernel:0", "class_head/bias:0"):
                weights[name] = weights[name][..., order]
        return weights


def find(origin: str | os.PathLike[str], advice: str = "") -> ModelFolder | None:
    """A MODEL of ours, or a DETR on the hub or in a folder. `advice` ends a download's error."""
    if stored := model_folder.find(origin):
        return stored
    origin = os.path.expanduser(origin)
    is_on_hub = origin.startswith(hub.PREFIX)
    path = hub.find(origin, _CONFIG, advice) if is_on_hub else Path(origin, _CONFIG)
    if not path or not path.is_file():
        return None
    with blaming(path, _DAMAGED, ValueError, KeyError, TypeError, AttributeError):
        config = json.loads(path.read_bytes())
        if config.get("model_type") != "detr":
            return None
        labels = sorted((int(id_), name) for id_, name in config["id2label"].items())
        classes = [(name, id_) for id_, name in labels if name != _NO_CLASS]
        manifest = Manifest.checked(classes, min_score=_MIN_SCORE)
    for key, value in _ONLY.items():
        if config.get(key, value) != value:
            raise InputError(f"{origin} has {key}: {config[key]}. Only {value} is supported.")
    return PublishedDetr(path.parent, manifest, origin, config)


def require(origin: str | os.PathLike[str]) -> ModelFolder:
    if found := find(origin):
        return found
    if str(origin).startswith(hub.PREFIX):
        hub.download(str(origin), _CONFIG)  # if it is the file that is missing, this says so
        raise InputError(f"{origin} is no DETR, the only detector that we read from the hub.")
    fault = "holds no model" if Path(origin).exists() else "does not exist"
    raise InputError(f"{origin} {fault}. Give a run's folder, or the model/ folder in one.")


def _file(origin: str, name: str) -> Path:
    return hub.download(origin, name) if origin.startswith(hub.PREFIX) else Path(origin, name)

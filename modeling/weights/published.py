"""Opens a DETR from the Hugging Face hub, or from a folder like it, as a MODEL."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from configs import recipes
from configs.errors import InputError, blaming, some_of
from configs.messages import log
from modeling.weights import detr_config, hub, model_folder, pytorch_names, weights_file
from modeling.weights.model_folder import Manifest, ModelFolder

if TYPE_CHECKING:
    from modeling.architecture.backbone import Backbone

_CONFIG, _WEIGHTS, _PREPROCESSOR = "config.json", "model.safetensors", "preprocessor_config.json"
_DAMAGED = "Give a DETR as `transformers` saves it."
_MALFORMED = ValueError, KeyError, IndexError, TypeError, AttributeError
_REMEDIES = {
    _PREPROCESSOR: "Save the image processor into the same folder, with its `save_pretrained`.",
    _WEIGHTS: "We read neither pytorch_model.bin nor shards: save it as one safetensors file.",
}
_MIN_SCORE = 0.7  # DETR's scores are high, and there is no validation data to choose a threshold


@dataclass(frozen=True)
class PublishedDetr(ModelFolder):
    origin: str
    config: dict[str, Any]

    def settings(self) -> dict[str, Any]:
        path = _file(self.origin, _PREPROCESSOR)
        with blaming(path, _DAMAGED, *_MALFORMED):
            processor = json.loads(path.read_bytes())
            resize = detr_config.resize_settings(processor, self.origin)
            normalization = detr_config.normalization(processor)
        transformer = detr_config.transformer_settings(self.config)
        classes, queries = list(self.manifest.category_ids), transformer["num_queries"]
        own = {
            "input": {"classes": classes, "max_num_instances": queries} | resize,
            "architecture": {"precision": "float32"} | normalization,
            "detr": transformer,
            "postprocess": {"max_total_size": queries},
        }
        recipe = recipes.merge(recipes.read(recipes.SHIPPED / "detr.yaml"), self._backbone()[1])
        return recipes.merge(recipe, own)

    def _backbone(self) -> tuple["type[Backbone]", dict[str, Any]]:
        from modeling.architecture.backbone import known_backbones  # it loads TensorFlow

        with blaming(self.path / _CONFIG, _DAMAGED, *_MALFORMED):
            name = detr_config.backbone_name(self.config, self.origin)
            own = self.config.get("backbone_config") or {}
            for kind in known_backbones():
                described = kind.published_name(own, self.origin)
                if settings := kind.published_settings(described or name):
                    return kind, settings
        raise InputError(f"{self.origin} has the backbone {name}, which we lack.")

    def weights(self) -> dict[str, np.ndarray]:
        backbone = self._backbone()[0]  # with TensorFlow, NumPy also knows bfloat16
        arrays, _ = weights_file.read(_file(self.origin, _WEIGHTS), _DAMAGED)
        with blaming(self.origin, _DAMAGED, KeyError, IndexError):
            own = pytorch_names.backbone_of_detr(arrays).items()
            weights = backbone.rename_weights({backbone.standalone_name(k): v for k, v in own})
            weights |= pytorch_names.of_detr(arrays)
            self._check_labels(len(weights["class_head/bias:0"]) - 1)
            # "No object" is their last class, and our first.
            order = [-1, *map(int, self.manifest.category_ids.values())]
            for name in ("class_head/kernel:0", "class_head/bias:0"):
                weights[name] = weights[name][..., order]
        return weights

    def _check_labels(self, count: int) -> None:
        if (stated := max(detr_config.labels(self.config)) + 1) != count:
            raise InputError(
                f"{self.origin}: the weights have {count} classes, and {_CONFIG} has {stated}. "
                "Name each class in its id2label."
            )
        if not self.config.get("id2label"):
            names = some_of(self.manifest.category_ids)
            log.warning("%s has no id2label, so its classes are called %s.", self.origin, names)


def find(origin: str | os.PathLike[str], advice: str = "") -> ModelFolder | None:
    """A MODEL of ours, or a DETR on the hub or in a folder. `advice` ends a download's error."""
    if stored := model_folder.find(origin):
        return stored
    origin = os.path.expanduser(origin)
    is_on_hub = origin.startswith(hub.PREFIX)
    path = hub.find(origin, _CONFIG, advice) if is_on_hub else Path(origin, _CONFIG)
    if not path or not path.is_file():
        return None
    with blaming(path, _DAMAGED, *_MALFORMED):
        config = json.loads(path.read_bytes())
        if config.get("model_type") != "detr":
            return None
        detr_config.check(config, origin)
        manifest = Manifest.checked(detr_config.classes(config), min_score=_MIN_SCORE)
    return PublishedDetr(path.parent, manifest, origin, config)


def config_beside(origin: str, advice: str = "") -> dict[str, Any]:
    """The config.json of the weights on the hub, in a folder or in a file; empty without one."""
    if origin.startswith(hub.PREFIX):
        path = hub.find(origin, _CONFIG, advice)
    else:
        path = (Path(origin).parent if Path(origin).is_file() else Path(origin)) / _CONFIG
    if not (origin and path and path.is_file()):
        return {}
    with blaming(path, "Give a model as `transformers` saves it.", ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))


def require(origin: str | os.PathLike[str]) -> ModelFolder:
    if found := find(origin):
        return found
    if str(origin).startswith(hub.PREFIX):
        hub.download(str(origin), _CONFIG)  # if it is the file that is missing, this says so
        raise InputError(f"{origin} is no DETR, the only detector that we read from the hub.")
    if Path(origin, _CONFIG).expanduser().is_file():
        raise InputError(f"{origin} is no DETR, the only detector that we read from transformers.")
    fault = "holds no model" if Path(origin).exists() else "does not exist"
    raise InputError(f"{origin} {fault}. Give a run's folder, or the model/ folder in one.")


def _file(origin: str, name: str) -> Path:
    is_on_hub = origin.startswith(hub.PREFIX)
    path = hub.find(origin, name) if is_on_hub else Path(origin, name)
    if not path or not path.is_file():
        raise InputError(f"{origin} has no file {name}. {_REMEDIES[name]}")
    return path

"""Opens a DETR or a D-FINE from the Hugging Face hub, or from a folder like it, as a MODEL."""

import abc
import functools
import json
import os
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from configs import recipes
from configs.errors import InputError, as_input_error, log, some_of
from modeling.metrics.evaluator import Arrays
from modeling.weights import hub, model_folder, pytorch_formats
from modeling.weights.model_folder import Manifest, ModelFolder
from modeling.weights.pytorch_formats import Json

_CONFIG, _WEIGHTS, _PREPROCESSOR = "config.json", "model.safetensors", "preprocessor_config.json"
_DAMAGED = "Give a model as `transformers` saves it."
_MALFORMED = ValueError, KeyError, IndexError, TypeError, AttributeError
_REMEDIES = {
    _PREPROCESSOR: "Save the image processor into the same folder, with its `save_pretrained`.",
    _WEIGHTS: "We read neither pytorch_model.bin nor shards: save it as one safetensors file.",
}


@dataclass(frozen=True)
class PublishedModel(ModelFolder, abc.ABC):
    """A detector as `transformers` saves it."""

    origin: str
    config: Json

    min_score: ClassVar[float]  # there is no validation data to choose a threshold
    processor_defaults: ClassVar[Json] = {}

    @staticmethod
    @abc.abstractmethod
    def check(config: Json, origin: str) -> None:
        """Refuses a config.json that we cannot follow."""

    @abc.abstractmethod
    def _recipe(self) -> Json:
        """The settings of the network."""

    @abc.abstractmethod
    def _convert(self, backbone: Arrays, others: Arrays) -> Arrays:
        """The tensors under our names, with the classes in the manifest's order."""

    def settings(self) -> Json:
        path = _file(self.origin, _PREPROCESSOR)
        with as_input_error(path, _DAMAGED, *_MALFORMED):
            processor = self.processor_defaults | json.loads(path.read_bytes())
            resize = pytorch_formats.resize_settings(processor, self.origin)
            normalization = pytorch_formats.normalization(processor)
        own = {
            "input": {"classes": list(self.manifest.category_ids)} | resize,
            "architecture": {"precision": "float32"} | normalization,
        }
        with as_input_error(self.origin, _DAMAGED, *_MALFORMED):
            recipe = self._recipe()
        return recipes.merge(recipe, own)

    def weights(self) -> Arrays:
        backbone, others = pytorch_formats.split_detector(self._arrays)
        with as_input_error(self.origin, _DAMAGED, KeyError, IndexError):
            return self._convert(backbone, others)

    @functools.cached_property
    def _arrays(self) -> Arrays:
        # NumPy knows bfloat16 by now, because each subclass has loaded TensorFlow.
        return model_folder.read_weights(_file(self.origin, _WEIGHTS), _DAMAGED)[0]

    def _reading_config(self) -> AbstractContextManager[None]:
        """Reports the errors that a malformed config.json causes as bad input."""
        return as_input_error(self.path / _CONFIG, _DAMAGED, *_MALFORMED)

    @staticmethod
    def _limits(queries: int) -> Json:
        """An image has at most one object, and one detection, for each query."""
        return {"input": {"max_num_instances": queries}, "postprocess": {"max_total_size": queries}}

    def _class_ids(self, count: int) -> list[int]:
        """Where each of the manifest's classes is, among the `count` that the weights have."""
        if (stated := max(pytorch_formats.read_labels(self.config)) + 1) != count:
            raise InputError(
                f"{self.origin}: the weights have {count} classes, and {_CONFIG} has {stated}. "
                "Name each class in its id2label."
            )
        if not self.config.get("id2label"):
            names = some_of(self.manifest.category_ids)
            log.warning("%s has no id2label, so its classes are called %s.", self.origin, names)
        return [*map(int, self.manifest.category_ids.values())]


def find(origin: str | os.PathLike[str], advice: str = "") -> ModelFolder | None:
    """A MODEL of ours, or a published detector. `advice` ends a download's error."""
    if stored := model_folder.find(origin):
        return stored
    origin = os.path.expanduser(origin)
    is_on_hub = origin.startswith(hub.PREFIX)
    path = hub.find(origin, _CONFIG, advice) if is_on_hub else Path(origin, _CONFIG)
    if not path or not path.is_file():
        return None
    with as_input_error(path, _DAMAGED, *_MALFORMED):
        config = json.loads(path.read_bytes())
        if not (reader := _reader(config.get("model_type"))):
            return None
        reader.check(config, origin)
        manifest = Manifest.checked(
            pytorch_formats.read_classes(config), min_score=reader.min_score
        )
    return reader(path.parent, manifest, origin, config)


def is_model_folder(folder: Path) -> bool:
    """Whether it has the files that `find` looks for. It reads none of them."""
    names = model_folder.MANIFEST, f"model/{model_folder.MANIFEST}", _WEIGHTS
    return any((folder / name).is_file() for name in names)


def config_beside(origin: str, advice: str = "") -> Json:
    """The config.json of the weights on the hub, in a folder or in a file; empty without one."""
    if origin.startswith(hub.PREFIX):
        path = hub.find(origin, _CONFIG, advice)
    else:
        path = (Path(origin).parent if Path(origin).is_file() else Path(origin)) / _CONFIG
    if not (origin and path and path.is_file()):
        return {}
    with as_input_error(path, _DAMAGED, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))


def require(origin: str | os.PathLike[str]) -> ModelFolder:
    if found := find(origin):
        return found
    if str(origin).startswith(hub.PREFIX):
        hub.download(str(origin), _CONFIG)  # if it is the file that is missing, this says so
        raise InputError(f"{origin} is no DETR or D-FINE, the detectors that we read from the hub.")
    folder = Path(origin).expanduser()
    if (folder / _CONFIG).is_file():
        raise InputError(f"{origin} is no DETR or D-FINE, the two that we read from transformers.")
    if (folder / model_folder.SETTINGS).is_file() and (folder / "checkpoints").is_dir():
        raise InputError(
            f"{origin} is a run that has no model yet. "
            f"If it was stopped, run its command again with --model_dir {origin} to resume it."
        )
    fault = "holds no model" if folder.exists() else "does not exist"
    raise InputError(f"{origin} {fault}. Give a run's folder, or the model/ folder in one.")


def _file(origin: str, name: str) -> Path:
    is_on_hub = origin.startswith(hub.PREFIX)
    path = hub.find(origin, name) if is_on_hub else Path(origin, name)
    if not path or not path.is_file():
        raise InputError(f"{origin} has no file {name}. {_REMEDIES[name]}")
    return path


def _reader(model_type: object) -> type[PublishedModel] | None:
    """Each is imported only when it is needed, since it loads TensorFlow."""
    if model_type == "detr":
        from modeling.detr.published import PublishedDetr

        return PublishedDetr
    if model_type == "d_fine":
        from modeling.dfine.published import PublishedDFine

        return PublishedDFine
    return None

"""A MODEL on disk: weights, settings, classes and the version of this layout."""

import atexit
import json
import os
import shutil
import tempfile
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import pydantic

from configs import recipes, yaml_text
from configs.errors import InputError, blaming, some_of
from configs.schema import Params, is_url
from configs.task import Task, built_in_fields
from modeling import fields
from modeling.weights import hub, weights_file
from modeling.weights.weights_file import DAMAGED

FORMAT_VERSION = 1
WEIGHTS, SETTINGS, MANIFEST = "weights.safetensors", "params.yaml", "model.json"


@dataclass(frozen=True)
class Manifest:
    """What a model's user must know besides its weights. Exported files carry it too."""

    category_ids: dict[str, int | str]  # by class name, in the order of the model's outputs
    min_score: float | None = None  # the threshold of the best F1 on the validation data
    image_size: tuple[int, int] | None = None  # the training images' usual height and width
    task: Task | None = field(default_factory=Task)  # None for a model with examples of its own

    def as_dict(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "classes": [{"name": name, "id": id_} for name, id_ in self.category_ids.items()],
            "min_score": self.min_score,
            "image_size": self.image_size,
            "task": self.task and asdict(self.task),
        }

    @classmethod
    def from_dict(cls, stored: Any, origin: object) -> Self:
        if stored["format_version"] > FORMAT_VERSION:
            raise InputError(f"{origin} is from a later release. Upgrade detection.")
        classes = [(each["name"], each["id"]) for each in stored["classes"]]
        # Of the files that store no task, detectors have classes, and exports flag their fields.
        flagged = [name for name in built_in_fields(fields.__name__)[1:] if stored.get(name)]
        task = stored.get("task", {"fields": ["boxes", *flagged]} if classes else None)
        others = {key: stored.get(key) for key in ("min_score", "image_size")}
        return cls.checked(classes, task=task, **others)

    @classmethod
    def checked(cls, classes: list[tuple[Any, Any]], **others: Any) -> Self:
        """From a file's names and ids. Raises ValueError where they cannot be right."""
        if twice := [name for name, n in Counter(name for name, _ in classes).items() if n > 1]:
            raise ValueError(f"several classes are named {some_of(twice)}")
        given = {"category_ids": dict(classes)} | others
        try:
            return pydantic.TypeAdapter(cls).validate_python(given)
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            raise ValueError(f"{fault['loc'][0]} has {fault['input']!r}: {fault['msg']}") from error


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    manifest: Manifest

    def settings(self) -> dict[str, Any]:
        return recipes.read(self.path / SETTINGS)

    def weights(self) -> dict[str, np.ndarray]:
        return weights_file.read(self.path / WEIGHTS)[0]


def find(path: str | os.PathLike[str]) -> ModelFolder | None:
    """The model in `path`, which is its own folder or a run's."""
    if str(path).startswith(hub.PREFIX):
        return None
    if is_url(path):
        return _fetched(str(path).rstrip("/"))
    path = Path(path).expanduser()
    for folder in (path, path / "model"):
        if (folder / MANIFEST).is_file():
            with blaming(folder / MANIFEST, DAMAGED, ValueError, KeyError, TypeError):
                stored = json.loads((folder / MANIFEST).read_bytes())
                return ModelFolder(folder, Manifest.from_dict(stored, folder))
    return None


def _fetched(url: str) -> ModelFolder | None:
    import tensorflow as tf

    with blaming(url, "Check the address and your access to it.", tf.errors.OpError):
        for folder in (url, f"{url}/model"):
            if tf.io.gfile.exists(f"{folder}/{MANIFEST}"):
                copy = tempfile.mkdtemp()
                atexit.register(shutil.rmtree, copy, ignore_errors=True)
                for name in (WEIGHTS, SETTINGS, MANIFEST):
                    tf.io.gfile.copy(f"{folder}/{name}", os.path.join(copy, name))
                return find(copy)
    return None


def files(weights: dict[str, np.ndarray], params: Params, manifest: Manifest) -> dict[str, bytes]:
    """The folder's content by file name. The manifest marks it as whole, so it comes last."""
    return {
        WEIGHTS: weights_file.dumps(weights, list(manifest.category_ids)),
        SETTINGS: yaml_text.dumps(params.as_dict() | {"model_dir": ""}).encode(),
        MANIFEST: json.dumps(manifest.as_dict(), indent=2, ensure_ascii=False).encode(),
    }

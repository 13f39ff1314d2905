"""A MODEL on disk: weights, settings, classes and the version of this layout."""

import atexit
import json
import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from configs import recipes, yaml_text
from configs.errors import InputError, blaming
from configs.schema import Params, is_url

FORMAT_VERSION = 1
WEIGHTS, SETTINGS, MANIFEST = "weights.safetensors", "params.yaml", "model.json"
_DAMAGED = "The model is damaged; copy it again."


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    category_ids: dict[str, int | str]  # by class name, in the order of the model's outputs

    def settings(self) -> dict[str, Any]:
        return recipes.read(self.path / SETTINGS)

    def weights(self) -> dict[str, np.ndarray]:
        with blaming(self.path / WEIGHTS, _DAMAGED, safetensors.SafetensorError):
            return safetensors.numpy.load_file(self.path / WEIGHTS)


def find(path: str | os.PathLike[str]) -> ModelFolder | None:
    """The model in `path`, which is its own folder or a run's."""
    if str(path).startswith("hf://"):
        return None
    if is_url(path):
        return _fetched(str(path).rstrip("/"))
    path = Path(path).expanduser()
    for folder in (path, path / "model"):
        if (folder / MANIFEST).is_file():
            with blaming(folder / MANIFEST, _DAMAGED, ValueError, KeyError, TypeError):
                manifest = json.loads((folder / MANIFEST).read_bytes())
                if manifest["format_version"] > FORMAT_VERSION:
                    raise InputError(f"{folder} is from a later release. Upgrade detection.")
                return ModelFolder(
                    folder, {each["name"]: each["id"] for each in manifest["classes"]}
                )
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


def require(path: str | os.PathLike[str]) -> ModelFolder:
    if found := find(path):
        return found
    fault = "holds no model" if Path(path).exists() else "does not exist"
    raise InputError(f"{path} {fault}. Give a run's folder, or the model/ folder in one.")


def files(
    weights: dict[str, np.ndarray], params: Params, category_ids: dict[str, int | str]
) -> dict[str, bytes]:
    """The folder's content by file name. The manifest marks it as whole, so it comes last."""
    manifest = {
        "format_version": FORMAT_VERSION,
        "classes": [{"name": name, "id": id_} for name, id_ in category_ids.items()],
    }
    return {
        WEIGHTS: safetensors.numpy.save(weights),
        SETTINGS: yaml_text.dumps(params.as_dict() | {"model_dir": ""}).encode(),
        MANIFEST: json.dumps(manifest, indent=2, ensure_ascii=False).encode(),
    }

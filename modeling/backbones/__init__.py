"""One file per backbone, with one subclass of `Backbone`. The file's name is its setting."""

import pkgutil

from configs.errors import InputError
from configs.network import MODEL_GARDEN_BACKBONES

FILES = [each.name for each in pkgutil.iter_modules(__path__)]


def file_of(name: str) -> str:
    """The file of a built-in backbone. A typo fails here, without loading TensorFlow."""
    files = {each: each for each in FILES if each != "model_garden"}
    files |= dict.fromkeys(MODEL_GARDEN_BACKBONES, "model_garden")
    if name not in files:
        choices = f"{', '.join(files)}, module:Class or file.py:Class"
        raise InputError(f"architecture.backbone cannot be '{name}': expected one of {choices}.")
    return files[name]

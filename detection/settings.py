"""From a recipe to validated settings, and from their `type` to the model's class."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from configs import legacy, recipes, validation
from configs.errors import InputError
from configs.mask_rcnn import MaskRCNNParams
from configs.retinanet import RetinaNetParams
from configs.schema import Params

if TYPE_CHECKING:
    from modeling.base_model import Model

# The settings are named apart from the class, so that checking them does not load TensorFlow.
BUILT_IN: dict[str, tuple[type[Params], str]] = {
    "retinanet": (RetinaNetParams, "modeling.retinanet:RetinaNet"),
    "mask_rcnn": (MaskRCNNParams, "modeling.mask_rcnn:MaskRCNN"),
}


def load_params(recipe: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Params:
    """The settings of a recipe, which is a path or a shipped name, with `KEY=VALUE` overrides."""
    return from_tree(recipes.read(recipe, overrides), recipe)


def as_params(params: Any) -> Params:
    """Ours as they are; a `ParamsDict` of the Model Garden, translated."""
    if isinstance(params, Params):
        return params
    return from_tree(legacy.translate(params.as_dict()), "params")


def from_tree(tree: dict[str, Any], source: object) -> Params:
    kind = str(tree.get("type", "retinanet"))
    if kind in BUILT_IN:
        return validation.validate(BUILT_IN[kind][0], tree, source)
    # A user's model may run on a built-in model's recipe, whose sections then stay valid.
    bases = [model_class(kind).params_class]
    for schema, _ in BUILT_IN.values():
        if tree.keys() & (schema.model_fields.keys() - bases[0].model_fields.keys()):
            bases = [base for base in bases if not issubclass(schema, base)] + [schema]
    place, _, name = kind.rpartition(":")
    if place.endswith(".py"):
        tree = tree | {"type": f"{Path(place).resolve()}:{name}"}
    combined = bases[0] if len(bases) == 1 else type("Params", tuple(bases), {})
    return validation.validate(combined, tree, source)


def model_class(kind: str) -> "type[Model]":
    place, _, name = (BUILT_IN[kind][1] if kind in BUILT_IN else kind).rpartition(":")
    if not place:
        choices = ", ".join(BUILT_IN)
        raise InputError(f"type cannot be '{kind}': give {choices}, module:Class or file.py:Class.")
    found = getattr(_module(place), name, None)

    from modeling.base_model import Model

    if not (isinstance(found, type) and issubclass(found, Model)):
        raise InputError(f"type: {place} has no subclass of detection.Model named {name}.")
    if missing := sorted(found.__abstractmethods__):
        raise InputError(f"type: {name} must define {', '.join(missing)}.")
    return found


def is_imported(kind: str) -> bool:
    """Whether `model_class` would run none of a user's code that has not run already."""
    return kind in BUILT_IN or kind.rpartition(":")[0] in sys.modules


def _module(place: str) -> ModuleType:
    is_file = place.endswith(".py")
    name = str(Path(place).resolve()) if is_file else place
    if name in sys.modules:
        return sys.modules[name]
    # Last on the path, the user's folder can hide nothing of ours.
    folder = os.path.dirname(name) if is_file else os.getcwd()
    if folder not in sys.path and not place.startswith("modeling."):
        sys.path.append(folder)
    if not is_file:
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            raise InputError(f"type: {error}. Install it, or give file.py:Class.") from error
    spec = importlib.util.spec_from_file_location(name, name)
    if spec is None or spec.loader is None or not os.path.isfile(name):
        raise InputError(f"type: there is no file {place}.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module

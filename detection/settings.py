"""From a recipe to validated settings, and from their `type` to the model's class."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from configs import legacy, recipes, user_code, validation
from configs.detr import DetrParams
from configs.errors import InputError
from configs.mask_rcnn import MaskRCNNParams
from configs.retinanet import RetinaNetParams
from configs.schema import Params
from modeling import backbones

if TYPE_CHECKING:
    from modeling.base_model import Model

# The settings are named apart from the class, so that checking them does not load TensorFlow.
BUILT_IN: dict[str, tuple[type[Params], str]] = {
    "retinanet": (RetinaNetParams, "modeling.retinanet:RetinaNet"),
    "mask_rcnn": (MaskRCNNParams, "modeling.mask_rcnn:MaskRCNN"),
    "detr": (DetrParams, "modeling.detr:DETR"),
}


def load_params(
    recipe: str | os.PathLike[str] | dict[str, Any], overrides: Iterable[str] = ()
) -> Params:
    """The settings of a recipe with `KEY=VALUE` overrides.

    The recipe is a path, a shipped name, or a dictionary of what its YAML would hold.
    """
    source = "The recipe" if isinstance(recipe, dict) else recipe
    return from_tree(recipes.read(recipe, overrides), source)


def as_params(params: Any) -> Params:
    """Ours as they are; a `ParamsDict` of the Model Garden, translated."""
    if isinstance(params, Params):
        return params
    return from_tree(legacy.translate(params.as_dict()), "params")


def from_tree(tree: dict[str, Any], source: object) -> Params:
    kind = str(tree.get("type", "retinanet"))
    params = validation.validate(
        _schema(kind, tree), tree | {"type": user_code.anchored(kind)}, source
    )
    if ":" not in params.architecture.backbone:
        backbones.file_of(params.architecture.backbone)
    return params


def _schema(kind: str, tree: dict[str, Any]) -> type[Params]:
    if kind in BUILT_IN:
        return BUILT_IN[kind][0]
    # A user's model may run on a built-in model's recipe, whose sections then stay valid.
    bases = [model_class(kind).params_class]
    for schema, _ in BUILT_IN.values():
        if tree.keys() & (schema.model_fields.keys() - bases[0].model_fields.keys()):
            bases = [base for base in bases if not issubclass(schema, base)] + [schema]
    return bases[0] if len(bases) == 1 else type("Params", tuple(bases), {})


def model_class(kind: str) -> "type[Model]":
    reference = BUILT_IN[kind][1] if kind in BUILT_IN else kind
    place, _, name = reference.rpartition(":")
    if not place:
        choices = ", ".join(BUILT_IN)
        raise InputError(f"type cannot be '{kind}': give {choices}, module:Class or file.py:Class.")
    found = user_code.find(reference, "type")

    from modeling.base_model import Model

    if not (isinstance(found, type) and issubclass(found, Model)):
        raise InputError(f"type: {place} has no subclass of detection.Model named {name}.")
    if missing := sorted(found.__abstractmethods__):
        raise InputError(f"type: {name} must define {', '.join(missing)}.")
    return found


def has_own_examples(kind: str) -> bool:
    """Whether the class takes the place of the labelled images with a source of its own."""
    if kind in BUILT_IN:
        return False

    from modeling.base_model import Model

    return any("examples" in vars(each) for each in model_class(kind).__mro__ if each is not Model)


def unimported_code(tree: dict[str, Any]) -> list[str]:
    """The classes in these settings that would run a user's code that has not run already."""
    named = (section[key] for section, key in recipes.class_settings(tree))
    return [each for each in named if user_code.would_run(each)]

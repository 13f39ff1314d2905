"""From a recipe to validated settings, and from their `type` to the model's class."""

import math
import os
from collections.abc import Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any

from configs import candidates, recipes, schema, user_code
from configs.data import Place, Places, is_url, listed
from configs.detr import DetrParams, DFineParams
from configs.errors import InputError
from configs.mask_rcnn import MaskRCNNParams
from configs.recipes import Overrides
from configs.retinanet import RetinaNetParams
from configs.schema import Params
from configs.task import Task
from detection.trust import check_classes, classes_in
from modeling import backbones

if TYPE_CHECKING:
    from modeling.base_model import Model

# The settings are named apart from the class, so that checking them does not load TensorFlow.
BUILT_IN: dict[str, tuple[type[Params], str]] = {
    "retinanet": (RetinaNetParams, "modeling.retinanet:RetinaNet"),
    "mask_rcnn": (MaskRCNNParams, "modeling.mask_rcnn:MaskRCNN"),
    "detr": (DetrParams, "modeling.detr:DETR"),
    "dfine": (DFineParams, "modeling.dfine:DFINE"),
}


Recipe = Place | dict[str, Any] | Params


def load_params(recipe: Recipe, overrides: Overrides = ()) -> Params:
    """The settings of a recipe with overrides: `{"seed": 1}` or `["seed=1"]`.

    A recipe is a path, a shipped name, a dictionary of what its YAML would hold, `Params`, or a
    `ParamsDict` of the Model Garden. Every function that takes one takes them all. With `auto`,
    the settings are those of the first candidate until `train` has seen the data.
    """
    if isinstance(recipe, Params) and not overrides:
        return recipe
    if isinstance(recipe, Params) and recipe.asked is not None:
        recipe = recipe.asked | {"extends": recipes.AUTO}
    elif hasattr(recipe, "as_dict"):
        recipe = recipe.as_dict()
    elif not isinstance(recipe, str | os.PathLike | dict):
        fits = "a name such as 'auto', a YAML file, a dictionary, or what load_params returns"
        raise InputError(f"A recipe cannot be a {type(recipe).__name__}. Give {fits}.")
    source = "The recipe" if isinstance(recipe, dict) else recipe
    tree = recipes.read(recipe, overrides)
    if tree.pop("extends", None) == recipes.AUTO:
        return from_tree(candidates.allowed_by(tree)[0].under(tree), source).with_asked(tree)
    return from_tree(tree, source)


def shortcuts(
    minutes: float | None = None,
    epochs: float | None = None,
    batch_size: int | None = None,
    size: int | Sequence[int] | None = None,
    fold: str | None = None,
) -> dict[str, Any]:
    """The overrides that these flags of `detection train` stand for."""
    if minutes is not None and epochs is not None:
        raise InputError("--minutes and --epochs each set the run's length. Give one of them.")
    given: dict[str, Any] = {"train.batch_size": batch_size, "data.fold": fold}
    for unit, amount in {"minutes": minutes, "epochs": epochs}.items():
        if amount is not None:
            if not (isinstance(amount, Real) and 0 < amount < math.inf):
                raise InputError(f"--{unit} cannot be {amount}: give a number above 0.")
            given["train.total_steps"] = f"{amount:g} {unit}"
    if size is not None:
        sides = list(size) if isinstance(size, Sequence) else [size]
        given["input.output_size"] = sides * 2 if len(sides) == 1 else sides
    return {key: value for key, value in given.items() if value is not None}


def from_tree(tree: dict[str, Any], source: object) -> Params:
    kind = str(tree.get("type", "retinanet"))
    params = schema.validate(_schema(kind, tree), tree | {"type": user_code.anchored(kind)}, source)
    if ":" not in params.architecture.backbone:
        backbones.file_of(params.architecture.backbone)
    return params


def _schema(kind: str, tree: dict[str, Any]) -> type[Params]:
    if kind in BUILT_IN:
        return BUILT_IN[kind][0]
    # A user's model may run on a built-in model's recipe, whose sections then stay valid.
    bases = [model_class(kind).params_class]
    for built_in, _ in BUILT_IN.values():
        if tree.keys() & (built_in.model_fields.keys() - bases[0].model_fields.keys()):
            bases = [base for base in bases if not issubclass(built_in, base)] + [built_in]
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


def task_of(params: Params) -> Task | None:
    """The model's task. That of a built-in one is found without loading TensorFlow."""
    if params.type in BUILT_IN:
        return params.default_task()
    return model_class(params.type).task(params)


def from_stored(tree: dict[str, Any], origin: object, trust: bool) -> Params:
    """The settings of a stored model. Using them imports the classes that they name."""
    check_classes(classes_in(tree), origin, trust)
    return from_tree(tree, origin)


def with_arguments(
    params: Params,
    data: Places | None = None,
    val_data: Place | None = None,
    images: Place | None = None,
    model_dir: Place | None = None,
    teacher: Place | None = None,
    unlabelled: Place | None = None,
) -> Params:
    """The settings with the paths of `detection train` written into them."""

    def absolute(path: Place | None) -> str | None:
        if path is None:
            return None
        (text,) = listed(path)
        return text if is_url(text) else os.path.abspath(os.path.expanduser(text))

    given = [] if data is None else list(dict.fromkeys(listed(data)))
    if "" in given:
        raise InputError("--data is empty. Give a data set, or leave it out for the demo set.")
    # Validation data and images that a recipe names belong to the recipe's own data.
    where = params.data
    paths = [absolute(path) for path in given or where.paths]
    same = not where.path or absolute(where.path) in paths
    changes = {
        "data.path": next(iter(paths), None),
        "data.more_paths": paths[1:],
        "teacher.path": absolute(teacher or params.teacher.path),
        "teacher.unlabelled": absolute(unlabelled or params.teacher.unlabelled),
        "data.val_path": absolute(val_data or (where.val_path if same else None)),
        "data.images": absolute(images or (where.images if same else None)),
        "data.more_val": {name: absolute(path) for name, path in where.more_val.items()},
        "eval.val_json_file": absolute(params.eval.val_json_file or None) or "",
        "model_dir": os.fspath(model_dir or params.model_dir),
    }
    if where.fold and changes["data.val_path"]:
        raise InputError("--fold and --val_data each give the validation images. Give one of them.")
    return params.replace(changes)

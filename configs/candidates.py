"""The recipes that `auto` picks from, and which of them a user's own settings leave open."""

from typing import NamedTuple

from configs import recipes, validation
from configs.errors import InputError
from configs.legacy import Tree
from configs.mask_rcnn import MaskRCNNParams
from configs.retinanet import RetinaNetParams
from configs.schema import Params


class Candidate(NamedTuple):
    recipe: str
    type: str
    has_dinov2: bool

    def under(self, *trees: Tree) -> Tree:
        """The recipe's settings, with each of these on top in turn."""
        tree = recipes.read(recipes.SHIPPED / self.recipe)
        for each in trees:
            tree = recipes.merge(tree, each)
        return tree


CANDIDATES = (
    Candidate("retinanet_dinov2.yaml", "retinanet", True),
    Candidate("retinanet.yaml", "retinanet", False),
    Candidate("mask_rcnn_dinov2.yaml", "mask_rcnn", True),
    Candidate("mask_rcnn.yaml", "mask_rcnn", False),
)
_SCHEMAS: dict[str, type[Params]] = {"retinanet": RetinaNetParams, "mask_rcnn": MaskRCNNParams}


def allowed_by(tree: Tree) -> list[Candidate]:
    """Those that fit the model and the backbone that these settings name, or have settings for."""
    kinds = [kind for kind, schema in _SCHEMAS.items() if _has_keys(schema, tree)]
    kind = tree.get("type", kinds[0] if len(kinds) == 1 else None)
    if kind is not None and str(kind) not in _SCHEMAS:
        fault = f"`auto` picks a RetinaNet or a Mask R-CNN, and cannot set up a {kind}"
        raise InputError(f"{fault}. Give that model's own recipe as --config.")
    sections = [name for name in ("resnet", "dinov2") if name in tree]
    backbone = sections[0] if len(sections) == 1 else None
    if isinstance(architecture := tree.get("architecture"), dict):
        backbone = architecture.get("backbone", backbone)
    fitting = [each for each in CANDIDATES if kind in (None, each.type)]
    return [each for each in fitting if not backbone or each.has_dinov2 == (backbone == "dinov2")]


def _has_keys(schema: type[Params], tree: Tree) -> bool:
    """Whether the schema has every key in the sections of the tree."""
    known = {key for key, _ in validation.declared(schema)}
    sections = {name: value for name, value in tree.items() if isinstance(value, dict)}
    return all(f"{name}.{key}" in known for name, value in sections.items() for key in value)

"""The recipes that `auto` picks from, and which of them a user's own settings leave open."""

from typing import Any, NamedTuple

from configs import recipes
from configs.errors import InputError
from configs.legacy import Tree
from configs.mask_rcnn import MaskRCNNParams
from configs.retinanet import RetinaNetParams
from configs.schema import Params, accepted

# The last suits any data, and its recipes also serve all other backbones.
BACKBONES = {"dinov2": "DINOv2", "resnet": "a ResNet"}
FALLBACK_BACKBONE = list(BACKBONES)[-1]


class Candidate(NamedTuple):
    type: str
    field: str  # what it predicts: boxes alone, or this besides
    backbone: str
    recipes: tuple[str, ...]  # which apply in turn

    def under(self, *trees: Tree) -> Tree:
        """The recipe's settings, with each of these on top in turn."""
        merged = recipes.read({"extends": [str(recipes.SHIPPED / name) for name in self.recipes]})
        for tree in trees:
            merged = recipes.merge(merged, tree)
        return merged

    def applicable(self, values: dict[str, Any]) -> Tree:
        """A tree of those values, by dotted key, that this kind of model has a setting for."""
        known, tree = dict(accepted(_SCHEMAS[self.type])), Tree()
        for key in filter(known.__contains__, values):
            tree = recipes.merge(tree, recipes.nested(key, values[key]))
        return tree


CANDIDATES = (
    Candidate("retinanet", "boxes", "dinov2", ("retinanet_dinov2.yaml",)),
    Candidate("retinanet", "boxes", "resnet", ("retinanet.yaml",)),
    Candidate("mask_rcnn", "masks", "dinov2", ("mask_rcnn_dinov2.yaml",)),
    Candidate("mask_rcnn", "masks", "resnet", ("mask_rcnn.yaml",)),
    Candidate("retinanet", "keypoints", "dinov2", ("retinanet_dinov2.yaml", "keypoints.yaml")),
    Candidate("retinanet", "keypoints", "resnet", ("keypoints.yaml",)),
    Candidate("retinanet", "corners", "dinov2", ("retinanet_dinov2.yaml", "rotated.yaml")),
    Candidate("retinanet", "corners", "resnet", ("rotated.yaml",)),
    Candidate("retinanet", "masks", "dinov2", ("retinanet_dinov2.yaml", "masks.yaml")),
    Candidate("retinanet", "masks", "resnet", ("masks.yaml",)),
)
_SCHEMAS: dict[str, type[Params]] = {"retinanet": RetinaNetParams, "mask_rcnn": MaskRCNNParams}


def allowed_by(tree: Tree) -> list[Candidate]:
    """Those that fit the model, branch and backbone that the settings name, or have keys for."""
    allowed = list(CANDIDATES)
    if kind := _named_type(tree):
        allowed = [candidate for candidate in allowed if candidate.type == kind]
    if field := _named_field(tree):
        allowed = [candidate for candidate in allowed if candidate.field == field] or allowed
    if backbone := _named_backbone(tree):
        allowed = [candidate for candidate in allowed if candidate.backbone == backbone]
    return allowed


def _named_type(tree: Tree) -> str | None:
    kinds = [kind for kind, schema in _SCHEMAS.items() if has_keys(schema, tree)]
    kind = tree.get("type", kinds[0] if len(kinds) == 1 else None)
    if kind is not None and str(kind) not in _SCHEMAS:
        fault = f"`auto` picks a RetinaNet or a Mask R-CNN, and cannot set up a {kind}"
        raise InputError(f"{fault}. Give that model's own recipe as --config.")
    return kind and str(kind)


def _named_field(tree: Tree) -> str | None:
    head = tree.get("retinanet_head")
    if isinstance(head, dict) and isinstance(branches := head.get("branches"), list):
        return str(branches[0]) if branches else "boxes"
    return None


def _named_backbone(tree: Tree) -> str | None:
    sections = [name for name in BACKBONES if name in tree]
    backbone = sections[0] if len(sections) == 1 else None
    if isinstance(architecture := tree.get("architecture"), dict):
        backbone = architecture.get("backbone", backbone)
    if not backbone:
        return None
    return backbone if str(backbone) in BACKBONES else FALLBACK_BACKBONE


def has_keys(schema: type[Params], tree: Tree) -> bool:
    """Whether the schema has every key in the sections of the tree."""
    known = dict(accepted(schema))
    sections = {name: value for name, value in tree.items() if isinstance(value, dict)}
    return all(f"{name}.{key}" in known for name, value in sections.items() for key in value)

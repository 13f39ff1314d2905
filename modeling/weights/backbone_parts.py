"""Refuses weights that are of another backbone, though each tensor that matches has its shape.

A deeper network may hold all of a shallower one's tensors, but they mean nothing without the blocks
between them. A part is a scope directly below the backbone's own, such as a stage. Whole parts may
go unused, as a classifier does, and the stages above `max_level`.
"""

from collections.abc import Iterable, Mapping

from configs.errors import InputError, some_of
from configs.schema import Params
from modeling.architecture.backbone import backbone_class
from modeling.weights.pretrained import Weights


def require_whole(
    sources: Mapping[str, str],
    missing: list[str],
    unused: list[str],
    weights: Weights,
    params: Params,
) -> None:
    """`sources` maps the name of each restored variable to that of its tensor."""
    backbone = backbone_class(params)
    ours = [name for name in sources if backbone.is_pretrained(name)]
    if not ours or params.train.checkpoint.allow_partial_backbone:
        return
    theirs = [sources[name] for name in ours]
    surplus = _within_parts(unused, theirs)
    surplus += backbone.surplus_legacy_names(unused, params)
    lacking = [name for name in missing if backbone.is_pretrained(name)]
    # A user's backbone may add layers to a published one, and a MODEL may have had fewer levels.
    if ":" in params.architecture.backbone or weights.class_names is not None:
        lacking = _within_parts(lacking, ours)
    faults = []
    if surplus:
        listed = some_of(outermost(surplus, theirs), 3)
        faults.append(f"{len(surplus)} of its tensors have no place here ({listed})")
    if lacking:
        listed = some_of(outermost(lacking, ours), 3)
        faults.append(f"it lacks {len(lacking)} of our variables ({listed})")
    if faults:
        raise InputError(
            f"{weights.origin} holds another backbone: {', and '.join(faults)}. Set "
            f"architecture.backbone and {backbone.size_setting} to those of the "
            "weights, or set train.checkpoint.allow_partial_backbone=true to restore what matches."
        )


def outermost(names: Iterable[str], others: Iterable[str]) -> list[str]:
    """Shortens each name to the widest scope that holds none of `others`."""
    taken = {scope for name in others for scope in _scopes(name)}
    widest = (next((each for each in _scopes(name) if each not in taken), name) for name in names)
    return list(dict.fromkeys(widest))


def _within_parts(names: list[str], used: list[str]) -> list[str]:
    """Those of the names that share a part with one of `used`."""
    shared = set.intersection(*({*_scopes(name)[:-1]} for name in used))
    parts = {_scopes(name)[len(shared)] for name in used}
    return [name for name in names if parts.intersection(_scopes(name))]


def _scopes(name: str) -> list[str]:
    """`a/b/c` has `a/`, `a/b/` and itself."""
    return [name[: end + 1] for end, letter in enumerate(name) if letter == "/"] + [name]

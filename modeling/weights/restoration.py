"""Restores a network's variables from pretrained weights, by name."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import tensorflow as tf
import tf_keras

from configs import data
from configs.errors import InputError, log, some_of
from configs.schema import Params
from configs.task import Task
from detection_fields import skeletons
from modeling.base_backbone import backbone_class
from modeling.variables import automatic_names
from modeling.weights import legacy_names, pretrained
from modeling.weights.pretrained import Weights

_SIZE_SETTINGS = {"resnet": "resnet.resnet_depth", "dinov2": "the dinov2 settings"}


class ClassAxis(NamedTuple):
    """How a layer's outputs are laid out by class, for `Model.class_layers`.

    The last axis of its `kernel` and `bias` is [anything, classes, `width`], flattened.
    `background` says whether class 0 has an entry. With `points`, the axis has those keypoints
    in place of the classes.
    """

    background: bool
    width: int = 1
    points: tuple[str, ...] = ()


@dataclass
class Report:
    """The names of the network's variables, by the outcome of restoring them.

    `unused` has the names of the checkpoint's tensors that match no variable.
    """

    restored: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # by `skip_checkpoint_variables`
    missing: list[str] = field(default_factory=list)  # not in the checkpoint
    unused: list[str] = field(default_factory=list)


def restore(network: tf_keras.Model, params: Params, class_layers: dict[str, ClassAxis]) -> Report:
    """Restores from `train.checkpoint`. Nothing is assigned unless the weights fit."""
    settings = params.train.checkpoint
    if not settings.path:
        return Report(missing=[variable.name for variable in network.variables])
    weights = pretrained.read(params)
    class_sources = _class_sources(weights, params)
    skip = settings.skip_checkpoint_variables
    report, assignments, sources, matched = Report(), [], {}, set[str]()
    for variable, names, matches in _match_variables(network, weights, params):
        matched.update(name for name, _ in matches)
        if skip and any(re.match(skip, f"{name}:0") for name in names):
            report.skipped.append(variable.name)
        elif not matches:
            report.missing.append(variable.name)
        elif len(matches) > 1:
            raise InputError(
                f"{weights.origin}: {names[0]} matches both {matches[0][0]} and {matches[1][0]}. "
                "Shorten train.checkpoint.prefix, or skip it with skip_checkpoint_variables."
            )
        else:
            sources[variable.name], array = matches[0]
            axes = (class_layers.get(name.rpartition("/")[0]) for name in names)
            axis = next(filter(None, axes), None)
            if weights.class_names and axis and names[0].endswith(("/kernel", "/bias")):
                stored = len(weights.class_names), class_sources
                stored = _point_sources(weights, axis.points) if axis.points else stored
                array = _realign_classes(array, variable.numpy(), *stored, axis)
            array = _pad_bands(array, variable, params.input.num_channels)
            assignments.append((variable, _cast_to_variable(array, variable, weights.origin)))
            report.restored.append(variable.name)

    report.unused = [name for name in weights.learnt_names() if name not in matched]
    _require_matches(report, weights, skip)
    _require_whole_backbone(sources, report.missing, report.unused, weights, params)
    for variable, array in assignments:
        variable.assign(array)
    _log_report(report, weights, params, class_layers)
    return report


def _match_variables(
    network: tf_keras.Model, weights: Weights, params: Params
) -> Iterator[tuple[tf.Variable, list[str], list[tuple[str, np.ndarray]]]]:
    """Each variable, the names that it may be stored under, and the tensors that match it.

    A tensor matches if its name ends in one of those names, less `train.checkpoint.prefix`. The
    first name that has any match counts.
    """
    by_ending = defaultdict(list)
    for name, array in weights.arrays:
        parts = name.removesuffix(":0").split("/")
        for start in range(len(parts)):
            by_ending["/".join(parts[start:])].append((name, array))

    stored_names = [name for name, _ in weights.arrays]
    our_names = [variable.name for variable in network.variables]
    if is_legacy := legacy_names.is_checkpoint(stored_names, our_names, params):
        legacy_names.check_checkpoint(stored_names, weights.origin, params)
    prefix, automatic = params.train.checkpoint.prefix.rstrip("/") + "/", automatic_names(network)
    for variable in network.variables:
        names = [variable.name.removesuffix(":0")]
        if is_legacy:
            names += legacy_names.names_of(variable.name, params)
        if variable.name in automatic:
            names.append(automatic[variable.name].removesuffix(":0"))
        candidates = (by_ending.get(name.removeprefix(prefix)) for name in names)
        yield variable, names, next(filter(None, candidates), [])


def _pad_bands(array: np.ndarray, variable: tf.Variable, channels: int) -> np.ndarray:
    """A first kernel gets zeros for the bands past RGB, so the network starts as it was trained."""
    if array.ndim == 4 and array.shape[2] == 3 and variable.shape[2:3] == [channels]:
        return np.pad(array, [(0, 0), (0, 0), (0, channels - 3), (0, 0)])
    return array


def _cast_to_variable(array: np.ndarray, variable: tf.Variable, origin: str) -> np.ndarray:
    if variable.shape != array.shape:
        raise InputError(
            f"{origin}: {variable.name} has the shape {array.shape} there and {variable.shape} "
            "here. Use the architecture that the weights were made for, or leave it out with "
            "train.checkpoint.skip_checkpoint_variables."
        )
    return array.astype(variable.dtype.as_numpy_dtype)


def _class_sources(weights: Weights, params: Params) -> list[list[int]]:
    """For each of our classes, the stored ones that it starts from: by default, by name."""
    given, old = params.train.checkpoint.start_classes, weights.class_names or []
    given = {} if given == "auto" else given
    new = params.input.class_names if old or given else []
    wanted = [name for names in given.values() for name in names]
    for names, known, owner in ((given, new, "the model"), (wanted, old, weights.origin)):
        if unknown := [name for name in names if name not in known]:
            fault = f"train.checkpoint.start_classes names {some_of(unknown)}, which {owner} lacks"
            raise InputError(f"{fault}. Its classes are: {some_of(known, 100) or 'none'}.")
    places = data.with_synonyms({name: index for index, name in enumerate(old)})
    return [
        [places[source] for source in given.get(name, [name]) if source in places] for name in new
    ]


def _point_sources(weights: Weights, points: tuple[str, ...]) -> tuple[int, list[list[int]]]:
    """The number of stored keypoints, and for each of ours the one of its name, if any."""
    old = tuple((weights.task or Task()).options.get("keypoints", {}).get("names", ()))
    return len(old), [[] if place is None else [place] for place in skeletons.places(old, points)]


def _realign_classes(
    stored: np.ndarray,
    fresh: np.ndarray,
    count: int,
    class_sources: list[list[int]],
    axis: ClassAxis,
) -> np.ndarray:
    """`fresh`, with the background's stored weights, and for each class the mean of its sources.

    `count` is the number of stored classes.
    """
    first = int(axis.background)
    groups = fresh.shape[-1] // ((first + len(class_sources)) * axis.width)
    if stored.shape != (*fresh.shape[:-1], groups * (first + count) * axis.width):
        return stored  # more than the classes differs, which the check of shapes reports
    source = stored.reshape(-1, first + count, axis.width)
    result = fresh.reshape(-1, first + len(class_sources), axis.width).copy()
    result[:, :first] = source[:, :first]
    for index, own in enumerate(class_sources):
        if own:
            result[:, first + index] = source[:, np.add(first, own)].mean(axis=1)
    return result.reshape(fresh.shape)


def _require_matches(report: Report, weights: Weights, skip: str | None) -> None:
    if skip and not report.skipped:
        raise InputError(
            f"train.checkpoint.skip_checkpoint_variables: '{skip}' matches no variable. It is "
            f"matched from the start of names like {some_of(report.restored + report.missing)}."
        )
    if not report.restored:
        raise InputError(
            f"{weights.origin} restores no variable. Its names are like "
            f"{some_of((name for name, _ in weights.arrays), 3)}, and ours like "
            f"{some_of(report.missing + report.skipped, 3)}. Check train.checkpoint.prefix."
        )


def _log_report(
    report: Report, weights: Weights, params: Params, class_layers: Container[str]
) -> None:
    line = f"Restored {len(report.restored)} variables from {weights.origin}"
    # A backbone's weights lack the neck and the head, and hold a classifier that we do without.
    is_pretrained = backbone_class(params).is_pretrained
    is_usual = (
        all(map(is_pretrained, report.restored))
        and not any(map(is_pretrained, report.missing + report.skipped))
        and not params.train.checkpoint.allow_partial_backbone
    )
    if is_usual:
        log.info(
            "Restored the whole backbone, %d variables, from %s",
            len(report.restored),
            weights.origin,
        )
        return
    for names, outcome in ((report.skipped, "skipped"), (report.missing, "missing there")):
        if names:
            line += f"; {len(names)} {outcome} ({some_of(_outermost(names, report.restored))})"
    if unused := report.unused:
        used = set(weights.learnt_names()).difference(unused)
        line += f"; {len(unused)} of its tensors unused ({some_of(_outermost(unused, used))})"
    log.info(line)
    realigned = any(name.rpartition("/")[0] in class_layers for name in report.restored)
    if realigned and (old := weights.class_names) and old != (new := params.input.class_names):
        known = data.with_synonyms({name: name for name in old})
        kept, added = (
            [name for name in new if name in known],
            [name for name in new if name not in known],
        )
        dropped = [name for name in old if name not in map(known.get, kept)]
        lists = (some_of(names, 20) or "none" for names in (kept, dropped, added))
        log.info("Classes kept: %s; dropped: %s; new: %s", *lists)


def _require_whole_backbone(
    sources: Mapping[str, str],
    missing: list[str],
    unused: list[str],
    weights: Weights,
    params: Params,
) -> None:
    """Refuses the weights of another backbone, even if each tensor that matches has its shape.

    A deeper network may hold all of a shallower one's tensors, but they mean nothing without the
    blocks between them. A part is a scope directly below the backbone's own, such as a stage. Whole
    parts may go unused, as a classifier does, and the stages above `max_level`.

    `sources` maps the name of each restored variable to that of its tensor.
    """
    backbone = backbone_class(params)
    ours = [name for name in sources if backbone.is_pretrained(name)]
    if not ours or params.train.checkpoint.allow_partial_backbone:
        return
    theirs = [sources[name] for name in ours]
    surplus = _within_parts(unused, theirs)
    surplus += legacy_names.surplus_kernels(unused, params)
    lacking = [name for name in missing if backbone.is_pretrained(name)]
    # A user's backbone may add layers to a published one, and a MODEL may have had fewer levels.
    if ":" in params.architecture.backbone or weights.class_names is not None:
        lacking = _within_parts(lacking, ours)
    faults = []
    if surplus:
        listed = some_of(_outermost(surplus, theirs), 3)
        faults.append(f"{len(surplus)} of its tensors have no place here ({listed})")
    if lacking:
        listed = some_of(_outermost(lacking, ours), 3)
        faults.append(f"it lacks {len(lacking)} of our variables ({listed})")
    if faults:
        name = params.architecture.backbone
        size_setting = _SIZE_SETTINGS.get(name, "architecture.backbone_options")
        raise InputError(
            f"{weights.origin} holds another backbone: {', and '.join(faults)}. Set "
            f"architecture.backbone and {size_setting} to those of the "
            "weights, or set train.checkpoint.allow_partial_backbone=true to restore what matches."
        )


def _outermost(names: Iterable[str], others: Iterable[str]) -> list[str]:
    """Shortens each name to the widest scope that holds none of `others`."""
    taken = {scope for name in others for scope in _scopes(name)}
    free = ([scope for scope in _scopes(name) if scope not in taken] or [name] for name in names)
    return list(dict.fromkeys(scopes[0] for scopes in free))


def _within_parts(names: list[str], used: list[str]) -> list[str]:
    """Those of the names that share a part with one of `used`."""
    shared = set.intersection(*({*_scopes(name)[:-1]} for name in used))
    parts = {_scopes(name)[len(shared)] for name in used}
    return [name for name in names if parts.intersection(_scopes(name))]


def _scopes(name: str) -> list[str]:
    """`a/b/c` has `a/`, `a/b/` and itself."""
    return [name[: end + 1] for end, letter in enumerate(name) if letter == "/"] + [name]

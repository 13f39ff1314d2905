"""Reads recipes and overrides into one tree of settings, not yet validated."""

import difflib
import functools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from configs import legacy, user_code, yaml_text
from configs.errors import InputError, as_input_error
from configs.legacy import Tree

_KEY = r"[A-Za-z_][\w.]*\s*"
SHIPPED = Path(__file__).parent
AUTO = "auto"  # stands for the shipped recipe that will be picked once the data has been read
# Maps whose keys are the user's own words. An override replaces them, where it merges sections.
_WHOLE_VALUES = {"classes", "more_val", "backbone_options", "start_classes"}
Overrides = Iterable[str] | Mapping[str, Any]
_Layers = dict[Path | str, Tree]  # each recipe's own settings, in the order in which they apply


def shipped_recipes() -> list[str]:
    return sorted(path.name for path in SHIPPED.glob("*.yaml"))


def read(recipe: str | os.PathLike[str] | Tree, overrides: Overrides = ()) -> Tree:
    """The recipe on top of those it extends, and the overrides on top of that.

    An override is `KEY=VALUE`, several such with commas between, a YAML or JSON map, or a file.
    A dictionary of values by dotted key serves as well.
    A tree that builds on `auto` keeps its `extends: auto`. Where a recipe extends a list of others,
    they apply in turn, and one that several of them extend applies once, before them all.
    """
    if isinstance(recipe, dict):
        tree = _joined(_extended(recipe, Path(), ()))
    else:
        tree = _joined(_read_named(str(recipe), Path(), ()))
    return functools.reduce(merge, _as_trees(overrides), tree)


def _as_trees(overrides: Overrides) -> Iterator[Tree]:
    if isinstance(overrides, Mapping):
        for key, value in overrides.items():
            value = os.fspath(value) if isinstance(value, os.PathLike) else value
            yield legacy.translate(nested(str(key), value))
        return
    is_list = isinstance(overrides, Iterable) and not isinstance(overrides, str)
    for override in overrides if is_list else [overrides]:
        if not isinstance(override, str | os.PathLike):
            fits = 'a dictionary like {"seed": 1}, or a list like ["seed=1"]'
            raise InputError(f"An override cannot be a {type(override).__name__}. Give {fits}.")
        yield _parse_override(os.fspath(override))


def merge(base: Tree, top: Tree) -> Tree:
    merged = base | top
    for key in (base.keys() & top.keys()) - _WHOLE_VALUES:
        if isinstance(base[key], dict) and isinstance(top[key], dict):
            merged[key] = merge(base[key], top[key])
    return merged


def class_settings(tree: Tree) -> list[tuple[Tree, str]]:
    """The section and key of each setting that names a class of the user's."""
    keys = [(tree, "type")]
    if isinstance(parts := tree.get("architecture"), dict):
        keys += [(parts, "backbone"), (parts, "multilevel_features")]
    return [(at, key) for at, key in keys if isinstance(at.get(key), str) and ":" in at[key]]


def nested(key: str, value: object) -> Tree:
    """`nested("a.b", 1)` is `{"a": {"b": 1}}`."""
    first, _, rest = key.partition(".")
    return {first: nested(rest, value) if rest else value}


def _joined(layers: _Layers) -> Tree:
    return functools.reduce(merge, layers.values())


def _read_named(name: str, beside: Path, extended_by: tuple[Path, ...]) -> _Layers:
    asker = extended_by[-1] if extended_by else None
    # A user's `retinanet.yaml` may extend the shipped one of the same name.
    for path in (beside / Path(name).expanduser(), SHIPPED / name, SHIPPED.parent / name):
        if path.is_file() and path.resolve() != asker:
            return _read_file(path.resolve(), extended_by)
    if name == AUTO:
        return {AUTO: {"extends": AUTO}}
    nearest = difflib.get_close_matches(name, choices := [AUTO, *shipped_recipes()], n=1)
    subject = f"{asker} extends '{name}', but there" if asker else f"{name}: there"
    hint = f"Did you mean {nearest[0]}? " if nearest else ""
    advice = f"Give a YAML file, or one of: {', '.join(choices)}."
    raise InputError(f"{subject} is no such recipe. {hint}{advice}")


def _read_file(path: Path, extended_by: tuple[Path, ...]) -> _Layers:
    if path in extended_by:
        raise InputError(f"{path} extends itself by way of {extended_by[-1]}. Break the circle.")
    with as_input_error(path, "Correct the YAML.", yaml.YAMLError):
        tree = yaml_text.loads(path.read_bytes())
    if not isinstance(tree, dict):
        raise InputError(f"{path} holds no settings. A recipe is made of `key: value` lines.")
    return _extended(tree, path.parent, (*extended_by, path))


def _extended(tree: Tree, folder: Path, files: tuple[Path, ...]) -> _Layers:
    """`files` are the recipes that led here, this one last. A class's file may lie beside it."""
    tree = legacy.translate(tree)
    for section, key in class_settings(tree):
        if not os.path.isfile(section[key].rpartition(":")[0]):
            section[key] = user_code.anchored(section[key], folder)
    parents, layers = tree.pop("extends", None), _Layers()
    if not isinstance(parents, list):
        parents = [] if parents is None else [parents]
    for parent in parents:
        layers |= _read_named(str(parent), folder, files)
    return layers | {files[-1] if files else "": tree}


def _parse_override(override: str) -> Tree:
    if os.path.isfile(override):
        return _joined(_read_file(Path(override).resolve(), ()))
    advice = "It is read as YAML; put a value in 'quotes' to pass it as text."
    flag = f"--set {override}"
    with as_input_error(flag, advice, yaml.YAMLError):
        if re.match(rf"\s*{_KEY}=", override):
            tree: Tree = {}
            for assignment in re.split(rf",(?=\s*{_KEY}=)", override):
                key, _, text = assignment.partition("=")
                value = yaml_text.loads(text) if text.strip() else ""
                tree = merge(tree, nested(key.strip(), value))
        elif not isinstance(tree := yaml_text.loads(override), dict):
            raise InputError(f"{flag}: write KEY=VALUE, a YAML map, or the path of a file.")
    return legacy.translate(tree)

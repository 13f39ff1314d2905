"""YAML as users expect it: `1e-4` is a number, `off` is a word, and no key may repeat."""

import math
import re
from itertools import chain
from typing import Any, ClassVar

import yaml

from configs import limits

_SCALARS = {  # the core schema of YAML 1.2; PyYAML's own follows 1.1
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9]\d*)",
    "float": r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def __init__(self, stream: str | bytes) -> None:
        super().__init__(stream)
        self._depth = 0
        self._sizes: dict[int, float] = {}  # of each node, with its aliases written out

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        self._depth += 1
        if self._depth > limits.NESTING:
            raise yaml.YAMLError(f"it is nested deeper than the limit of {limits.NESTING}")
        is_alias = self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(node, yaml.CollectionNode) and not is_alias:
            parts = node.value if isinstance(node, yaml.SequenceNode) else [*chain(*node.value)]
            inner = [part for part in parts if not isinstance(part, yaml.ScalarNode)]
            # A collection that has no size yet is one that contains itself.
            inner_size = sum(self._sizes.get(id(part), math.inf) for part in inner)
            self._sizes[id(node)] = 1 + len(parts) - len(inner) + inner_size
            if self._sizes[id(node)] > limits.YAML_VALUES:
                raise yaml.YAMLError(f"it expands past the limit of {limits.YAML_VALUES:,} values")
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                problem = f"the key '{key.value}' stands twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


class _TextLoader(_Loader):
    """Keeps `1.10` and `true` as they are written."""


class _Dumper(yaml.SafeDumper):
    """Quotes every string that either version of YAML would read as something else."""


for _tag, _pattern in _SCALARS.items():
    for _side in (_Loader, _Dumper):
        _side.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"({_pattern})$"), None)
for _tag in ("bool", "int", "float"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def loads(text: str | bytes, as_text: bool = False) -> Any:
    """With `as_text`, every scalar but null is a string."""
    return yaml.load(text, _TextLoader if as_text else _Loader)


def dumps(tree: dict[str, Any]) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True)

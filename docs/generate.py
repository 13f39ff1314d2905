"""Writes the manual's pages of settings, problems and the API from the code: `make docs`.

A comment at the end of a field's or an argument's line counts as its description, and a string
below an assignment as its docstring.
"""

import ast
import functools
import inspect
import itertools
import re
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, is_dataclass, replace
from pathlib import Path
from types import ModuleType

from pydantic_core import to_json

import detection
from configs.detr import DetrParams, DFineParams
from configs.mask_rcnn import MaskRCNNParams
from configs.retinanet import RetinaNetParams
from configs.schema import Params, declared
from dataloader import problems

_FIRST_INTERNAL_MEMBER = "Field", "iou_type"
_PACKAGES = ("configs", "dataloader", "detection", "detection_fields", "modeling")
_SETTINGS_OPENING = """# Settings

`make docs` writes this page from the schema. The defaults are the schema's, which follow the Model
Garden; a recipe sets others. `detection settings RECIPE` lists a recipe's own values."""
_SCHEMAS: dict[str, type[Params]] = {
    "Every model": Params,
    "RetinaNet": RetinaNetParams,
    "Mask R-CNN and Faster R-CNN": MaskRCNNParams,
    "DETR": DetrParams,
    "D-FINE": DFineParams,
}
_PROBLEMS_OPENING = f"""# Problems in data

`detection inspect` lists these, and `train` and `eval` print one line for each kind that they find.
A run stops if more than {problems.A_FEW}, and more than {problems.LARGE_SHARE:.0%}, of the images
or objects are dropped. `input.strict: true` makes every fault an error, and lets advice pass.
`make docs` writes this page from the code.

| kind | level | what it counts | what to do |
|---|---|---|---|"""
_API_OPENING = """# The Python API

`detection` is the only public import name. It is typed, works in a notebook, and can train any
number of times in one process. Import it before TensorFlow, which it then keeps quiet and sets to
use oneDNN. Messages go to the logger `detection`, and are printed unless you give it a handler.
`make docs` writes this page from the docstrings.

```python
import detection

params = detection.load_params("retinanet.yaml", ["train.total_steps=20"])
run = detection.train(params, data="my_data", model_dir="runs/api")
print(run.metrics["AP"], detection.load(run.model_dir).predict("photo.jpg").labels)
```"""
# Each heading's opening and names. A public name that none lists comes under `_OTHER_NAMES`.
_OTHER_NAMES = "To write models"
_HEADINGS = {
    "To use models": (
        "See also [Training](training.md) and [prediction in Python](using.md#in-python).",
        "load_params inspect train Run load Detector Predictor Detections predict evaluate score "
        "compare label suggest export report doctor",
    ),
    "Errors": ("", "InputError TrainingError ExportError Interrupted"),
    "Hooks": (
        "[Training](training.md#hooks) has an example.",
        "Hook Every NewBest NoGain Executor",
    ),
    _OTHER_NAMES: (
        "See also [Writing a model](models.md).",
        "Model Tensors LossFn ClassAxis RetinaNet MaskRCNN DETR DFINE check Finding",
    ),
    "Tasks and fields": (
        "[Writing a model](models.md#fields) has an example.",
        "Task ImageSpec Field Warp Canvas",
    ),
    "Settings": ("[Settings](settings.md) lists every key.", "Params Section setting"),
    "Layers": (
        "",
        "Network normalize Features build_backbone Backbone build_neck DenseHead Conv",
    ),
    "Operations": ("", "anchors assignment boxes losses nms"),
    "Examples and evaluators": ("", "Examples Arrays Evaluator CocoEvaluator"),
}


def settings_page() -> str:
    shared, parts = set(_settings_rows(Params)), [_SETTINGS_OPENING]
    for title, schema in _SCHEMAS.items():
        rows = [row for row in _settings_rows(schema) if schema is Params or row not in shared]
        parts += [f"## {title}", "\n".join(["| key | default | meaning |", "|---|---|---|", *rows])]
    return "\n\n".join(parts) + "\n"


def _settings_rows(schema: type[Params]) -> Iterator[str]:
    for key, field in declared(schema):
        if field.description:
            default = "" if field.is_required() else f"`{to_json(field.default).decode()}`"
            yield _row(f"`{key}`", default, field.description)


def problems_page() -> str:
    rows = [_PROBLEMS_OPENING]
    for name, kind in problems.KINDS.items():
        level = "error" if kind.stops else "fault" if kind.is_fault else "advice"
        rows.append(_row(f"`{name}`", level, kind.outcome, kind.remedy))
    return "\n".join(rows) + "\n"


def api_page() -> str:
    names = {heading: listed.split() for heading, (_, listed) in _HEADINGS.items()}
    names[_OTHER_NAMES] += sorted(set(_public()).difference(*names.values()))
    contents, parts = ["| section | names |", "|---|---|"], []
    for heading, (opening, _) in _HEADINGS.items():
        public = [name for name in names[heading] if name in _public()]
        link = f"[{heading}](#{heading.lower().replace(' ', '-')})"
        contents.append(_row(link, ", ".join(f"`{name}`" for name in public)))
        parts += [f"## {heading}", opening]
        for name in public:
            parts += [f"### `{name}`", *_entry(name, getattr(detection, name), _public()[name])]
    return "\n\n".join(filter(None, [_API_OPENING, "\n".join(contents), *parts])) + "\n"


@dataclass(frozen=True)
class _Definition:
    """A function, class or assignment as its source has it, where types are not yet expanded."""

    node: ast.stmt
    lines: list[str]  # of its file
    docstring: str

    def comment(self, node: ast.stmt | ast.arg) -> str:
        """The comment that ends the node's line, unless it speaks to a linter."""
        comment = self.lines[node.lineno - 1].partition("  # ")[2]
        return "" if comment.startswith(("noqa", "type:", "fmt:")) else comment

    @functools.cached_property
    def members(self) -> dict[str, "_Definition"]:
        return _definitions(getattr(self.node, "body", []), self.lines)


def _definitions(body: list[ast.stmt], lines: list[str]) -> dict[str, _Definition]:
    """By name. Of a function's overloads, the implementation comes last and stays."""
    found = {}
    for node, below in itertools.pairwise([*body, ast.Pass()]):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            if not any(ast.unparse(each).endswith(".setter") for each in node.decorator_list):
                found[node.name] = _Definition(node, lines, ast.get_docstring(node) or "")
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            docstring = ast.get_docstring(ast.Module([below], [])) or ""
            found[ast.unparse(target)] = _Definition(node, lines, docstring)
    return found


@functools.cache
def _defined_in(module: str) -> dict[str, _Definition]:
    source = inspect.getsource(sys.modules[module])
    return _definitions(ast.parse(source).body, source.splitlines())


@functools.cache
def _public() -> dict[str, str]:
    """Each public name, and the module that the stub imports it from."""
    stub = ast.parse(Path(detection.__file__).with_suffix(".pyi").read_bytes())
    imports = (node for node in stub.body if isinstance(node, ast.ImportFrom))
    return {alias.name: str(node.module) for node in imports for alias in node.names}


def _entry(title: str, value: object, module: str) -> Iterator[str]:
    if isinstance(value, ModuleType):
        yield _markdown(value.__doc__ or "")
        for name in _defined_in(value.__name__):
            if not name.startswith("_") and callable(member := getattr(value, name)):
                yield f"#### `{title}.{name}`"
                yield from _entry(f"{title}.{name}", member, value.__name__)
    elif inspect.isclass(value) and _is_ours(value):
        yield from _class_entry(title, value)
    elif inspect.isfunction(value):
        function = _defined_in(value.__module__)[value.__name__]
        yield _code(_signature(title, function))
        yield _markdown(function.docstring)
        yield _argument_comments(function)
    else:  # a type alias
        alias = _defined_in(module)[title.rpartition(".")[2]]
        yield _code(f"{title} = {_source(getattr(alias.node, 'value', None))}")
        yield _markdown(alias.docstring)


def _class_entry(title: str, kind: type) -> Iterator[str]:
    """What a public base class has is described there. What a private one has is described here."""
    public = [getattr(detection, name) for name in _public()]
    ours = [each for each in kind.__mro__ if _is_ours(each)]
    own = [kind, *itertools.takewhile(lambda each: each not in public, ours[1:])]
    base = kind.__mro__[len(own)]
    definitions = [_defined_in(each.__module__)[each.__name__] for each in own]
    members: dict[str, _Definition] = {}
    for definition in reversed(definitions):
        for name, member in definition.members.items():
            inherited = members[name].docstring if name in members else ""
            members[name] = replace(member, docstring=member.docstring or inherited)
    is_record = is_dataclass(kind) or issubclass(kind, tuple)
    constructor = members.get("__init__")

    yield _code(_signature(title, constructor, returns=False)) if constructor else ""
    yield _markdown(definitions[0].docstring)
    if base in public or issubclass(kind, BaseException):
        yield f"It is a subclass of `{base.__name__}`."
    yield _argument_comments(constructor) if constructor else ""
    fields, methods = [], []
    for name, member in members.items():
        if (title, name) == _FIRST_INTERNAL_MEMBER:
            break
        is_override = base is not tuple and hasattr(base, name)
        if name in ("call", "__len__"):
            methods.append(_method(name, member))
        elif name.startswith("_") or (is_override and not member.docstring):
            continue
        elif isinstance(node := member.node, ast.FunctionDef):
            methods += [_method(name, member)] if member.docstring else []  # the rest is internal
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            meaning = " ".join(member.docstring.split()) or member.comment(node)
            if is_record or meaning:
                annotation = _source(getattr(node, "annotation", None))
                cells = (f"`{x}`" if x else "" for x in (name, annotation, _source(node.value)))
                fields.append(_row(*cells, meaning))
    if fields:
        yield "\n".join(["| field | type | default | meaning |", "|---|---|---|---|", *fields])
    yield "\n".join(methods)


def _is_ours(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in _PACKAGES


def _method(name: str, method: _Definition) -> str:
    assert isinstance(method.node, ast.FunctionDef)
    decorators = " ".join(map(ast.unparse, method.node.decorator_list))
    head = f"`{_signature(name, method, width=sys.maxsize)}`"
    if "property" in decorators:
        head = f"`{name}: {_source(method.node.returns)}`"
    for decorator, note in {"abstractmethod": "abstract", "classmethod": "a class method"}.items():
        head += f", {note}" if decorator in decorators else ""
    text = textwrap.indent(_markdown(method.docstring), "  ")
    return f"- {head}<br>\n{text}" if text else f"- {head}"


def _signature(name: str, function: _Definition, returns: bool = True, width: int = 100) -> str:
    assert isinstance(function.node, ast.FunctionDef)
    args = function.node.args

    def declaration(arg: ast.arg, default: ast.expr | None = None) -> str:
        typed = f"{arg.arg}: {_source(arg.annotation)}" if arg.annotation else arg.arg
        return f"{typed} = {_source(default)}" if default else typed

    positional = [*args.posonlyargs, *args.args]
    defaults = [None] * (len(positional) - len(args.defaults)) + args.defaults
    parts = [each for each in map(declaration, positional, defaults) if each not in ("self", "cls")]
    if args.vararg or args.kwonlyargs:
        parts.append(f"*{declaration(args.vararg) if args.vararg else ''}")
    parts += map(declaration, args.kwonlyargs, args.kw_defaults)
    parts += [f"**{declaration(args.kwarg)}"] if args.kwarg else []
    result = f" -> {_source(function.node.returns)}" if returns else ""
    if len(line := f"{name}({', '.join(parts)}){result}") <= width:
        return line
    return "\n".join([f"{name}(", *(f"    {each}," for each in parts), f"){result}"])


def _argument_comments(function: _Definition) -> str:
    """Those of the arguments that have a line to themselves."""
    assert isinstance(function.node, ast.FunctionDef)
    args = [each for each in ast.walk(function.node.args) if isinstance(each, ast.arg)]
    alone = [each for each in args if [x.lineno for x in args].count(each.lineno) == 1]
    return "\n".join(f"- `{x.arg}`: {function.comment(x)}" for x in alone if function.comment(x))


def _source(node: ast.expr | None) -> str:
    """A type or a default, without module paths and without the quotes of a forward reference."""
    text = ast.unparse(node).replace("field(default_factory=dict)", "{}") if node else ""
    if re.fullmatch(r"'[\w.\[\], |]*[A-Z][a-z][\w.\[\], |]*'", text):
        text = text.strip("'")
    # A `Model` with no path is ours.
    paths = r"\b(?!tf_keras\.Model)(?:[a-z_]\w*\.)+(?=[A-Z]|ndarray)"
    return re.sub(paths, "", text).replace("'", '"')


def _markdown(docstring: str) -> str:
    """Turns each line like `boxes: [batch, n, 4]` into an item of a list."""
    lines: list[str] = []
    for above, line in itertools.pairwise(["", *docstring.splitlines()]):
        in_list = bool(lines) and lines[-1].startswith("- `") and not above.startswith("- ")
        named = re.match(r"([a-z_]+(?:, [a-z_]+)*): (.*)", line)
        if named and (in_list or not above) and not re.search(r"; [\w, ]+: ", line):
            line = f"- `{named[1].replace(', ', '`, `')}`: {named[2]}"
        elif in_list and line.startswith("Returns"):
            lines.append("")
        lines.append(line)
    return "\n".join(lines)


def _code(text: str) -> str:
    return f"```py\n{text}\n```"  # the manual's test runs the blocks marked `python`


def _row(*cells: str) -> str:
    return "| " + " | ".join(each.replace("|", r"\|") for each in cells) + " |"


PAGES = {"settings.md": settings_page, "problems.md": problems_page, "api.md": api_page}

if __name__ == "__main__":
    for file, page in PAGES.items():
        Path(__file__).with_name(file).write_text(page(), "utf-8")

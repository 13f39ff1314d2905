"""Object detection on TensorFlow. This is the only public import name.

Names are imported when first used, so importing the package does not load TensorFlow.
Nor does it load anything else that is slow, because Ctrl-C is caught only after it has run.
"""

from detection.environment import configure_libraries, refuse_shadowed_packages

__version__ = "0.1.0"

refuse_shadowed_packages()
configure_libraries()

_MODULES: dict[str, str] = {}


def _modules() -> dict[str, str]:
    """The module of each public name, from `__init__.pyi`."""
    import ast
    from pathlib import Path

    if not _MODULES:
        stub = ast.parse(Path(__file__).with_suffix(".pyi").read_bytes())
        imports = [node for node in stub.body if isinstance(node, ast.ImportFrom)]
        _MODULES.update({alias.name: str(node.module) for node in imports for alias in node.names})
    return _MODULES


def __getattr__(name: str) -> object:
    if name == "__all__":
        return sorted(_modules())
    if name not in _modules():
        raise AttributeError(f"module 'detection' has no attribute '{name}'")
    return getattr(__import__(_modules()[name], fromlist=[name]), name)


def __dir__() -> list[str]:
    return [*sorted(_modules()), "__version__"]

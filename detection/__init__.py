"""Object detection on TensorFlow. This is the only public import name.

Names are imported when first used, so importing the package does not load TensorFlow.
"""

import ast
from pathlib import Path

from detection import environment

__version__ = "0.1.0"

environment.refuse_shadowed_packages()
environment.configure_libraries()

_STUB = ast.parse(Path(__file__).with_suffix(".pyi").read_bytes())
_IMPORTS = [node for node in _STUB.body if isinstance(node, ast.ImportFrom)]
_MODULES = {alias.name: str(node.module) for node in _IMPORTS for alias in node.names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'detection' has no attribute '{name}'")
    return getattr(__import__(_MODULES[name], fromlist=[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

"""The versions of what is installed, for a report or a diagnosis."""

import contextlib
import importlib.metadata
import platform
from collections.abc import Iterable

import detection


def of(packages: Iterable[str]) -> dict[str, str]:
    """Ours and Python's, and then those of the packages that are installed."""
    versions = {"detection": detection.__version__, "Python": platform.python_version()}
    for name in packages:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions

"""Stands a few numbers in for a large array, so that a program with its arguments stays small."""

import lzma
import pickle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

_LARGE = 4096  # values


class Seeded(NamedTuple):
    seed: int
    shape: tuple[int, ...]
    dtype: str
    mean: float
    deviation: float


def packed(array: np.ndarray, seed: int) -> Any:
    """A large array becomes a plain tuple, and comes back with its mean and spread alone."""
    if array.size <= _LARGE or array.dtype not in (np.float32, np.uint8):
        return array
    return tuple(
        Seeded(seed, array.shape, array.dtype.name, float(array.mean()), float(array.std()))
    )


def unpacked(value: Any) -> np.ndarray:
    if not isinstance(value, tuple):
        return np.asarray(value)
    seed, shape, dtype, mean, deviation = Seeded(*value)
    # NumPy promises the same numbers in every release for this generator alone.
    drawn = np.random.RandomState(seed).normal(mean, deviation, shape)
    return (drawn.clip(0, 255) if dtype == "uint8" else drawn).astype(dtype)


def save(contents: dict[str, Any], path: Path) -> None:
    path.write_bytes(lzma.compress(pickle.dumps(contents), preset=1))


def load(path: Path) -> dict[str, Any]:
    """The file is a pickle, so load only one that you wrote."""
    return dict(pickle.loads(lzma.decompress(path.read_bytes())))

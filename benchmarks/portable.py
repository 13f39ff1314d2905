"""Pickles that move to another machine with their folder, which holds their images and weights."""

import hashlib
import lzma
import pickle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dataloader.images import SUFFIXES


class Weights(NamedTuple):
    """An array of float32 that comes back rounded to bfloat16, which takes a third of the space."""

    array: np.ndarray


def save(contents: dict[str, Any], path: Path) -> None:
    def stored(folder: str, content: bytes, suffix: str = "") -> str:
        name = f"{folder}/{hashlib.sha1(content).hexdigest()}{suffix}"
        if not (target := path.parent / name).exists():
            target.parent.mkdir(exist_ok=True)
            target.write_bytes(content if suffix else lzma.compress(content, preset=0))
        return name

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> Any:
            if isinstance(value, Path) and value.suffix.lower() in SUFFIXES:
                return stored("images", value.read_bytes(), value.suffix), None
            if isinstance(value, Weights):
                halves = ((value.array.ravel().view("<u4") + 0x8000) >> 16).astype("<u2")
                planes = halves.view(np.uint8).reshape(-1, 2).T  # the exponents compress well
                return stored("weights", planes.tobytes()), value.array.shape
            return None

    path.parent.mkdir(parents=True, exist_ok=True)
    with lzma.open(path, "wb", preset=1) as file:
        Pickler(file).dump(contents)


def load(path: Path) -> dict[str, Any]:
    """The file is a pickle, so load only one that you wrote. Weights stay on disk."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: Any) -> Any:
            name, shape = key
            return path.parent / name if shape is None else StoredWeights(path.parent / name, shape)

    with lzma.open(path) as file:
        return dict(Unpickler(file).load())


class StoredWeights(NamedTuple):
    path: Path
    shape: tuple[int, ...]

    def read(self) -> np.ndarray:
        low, high = np.frombuffer(lzma.decompress(self.path.read_bytes()), np.uint8).reshape(2, -1)
        bits = high.astype(np.uint32) << 24 | low.astype(np.uint32) << 16
        return bits.view(np.float32).reshape(self.shape)

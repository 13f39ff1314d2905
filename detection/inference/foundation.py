"""Finds the detectors and SAMs that `transformers` runs for us, and gives each a process.

One process that loads both TensorFlow and a model of `transformers` can crash.
"""

import functools
import importlib.util
import os
import signal
import warnings
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from configs.errors import InputError, as_input_error, log
from modeling.weights import hub, model_folder, published

Kind = Literal["Owl", "Grounded", "Ordinary", "Sam"]  # the classes of `torch_networks`
_OURS = "detr", "d_fine"  # these run in TensorFlow


@dataclass(frozen=True)
class Foundation:
    origin: str  # hf://OWNER/NAME@COMMIT, or a folder
    kind: Kind
    config: dict[str, Any]

    @property
    def is_zero_shot(self) -> bool:
        return self.kind in ("Owl", "Grounded")


def find(origin: str) -> Foundation | None:
    """The model of `transformers` that is on the hub or in a folder, if we have no port of it."""
    origin, is_on_hub = os.path.expanduser(origin), origin.startswith(hub.PREFIX)
    if not (is_on_hub or os.path.isdir(origin)) or model_folder.find(origin):
        return None
    config = published.config_beside(origin)
    if not (kind := _kind(config)):
        return None
    if is_on_hub:  # the cache names a snapshot's folder after its commit
        commit = hub.download(origin, "config.json").parent.name
        return Foundation(f"{origin.partition('@')[0]}@{commit}", kind, config)
    return Foundation(os.path.abspath(origin), kind, config)


def require(origin: str) -> Foundation:
    if not (model := find(origin)):
        raise InputError(f"{origin} is gone, or is no model of transformers. Put it back.")
    return model


def first_available(origins: Sequence[str]) -> str:
    for origin in origins[:-1]:
        try:
            find(origin)
        except InputError as error:
            log.info("%s. Going on with the next best model.", str(error).split(". ")[0])
        else:
            return origin
    return origins[-1]


def _kind(config: dict[str, Any]) -> Kind | None:
    model_type = str(config.get("model_type"))
    if model_type.startswith(("sam", "edgetam")):
        return "Sam"
    if model_type in _OURS or "ForObjectDetection" not in str(config.get("architectures")):
        return None
    if model_type in ("owlvit", "owlv2"):
        return "Owl"
    return "Grounded" if "text_config" in config else "Ordinary"


def require_extra() -> None:
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        advice = "In the project's folder, run: pip install '.[label]'"
        raise InputError(f"This model runs in PyTorch and transformers. {advice}")


class Process:
    """Calls a network of `torch_networks`, which is on a GPU if there is one."""

    def __init__(self, model: Foundation, *arguments: object) -> None:
        from joblib.externals import loky  # unlike `multiprocessing`, it reruns no script

        require_extra()
        name, revision = model.origin, None
        if name.startswith(hub.PREFIX):
            name, _, revision = name.removeprefix(hub.PREFIX).partition("@")
        self._pool = loky.ProcessPoolExecutor(1)
        self._spec = model.kind, name, revision, *arguments  # each call brings it, for a new worker
        # loky replaces a worker whose memory has grown, as it does at the first image.
        warnings.filterwarnings("ignore", "A worker stopped while some jobs")
        weakref.finalize(self, self._pool.shutdown, kill_workers=True)
        with as_input_error(model.origin, "Put that right, or give another model.", ValueError):
            device = self._pool.submit(_device, self._spec).result()
        log.info("Running %s on the %s.", model.origin, "CPU" if device == "cpu" else "GPU")

    def __call__(self, *arguments: object) -> Any:
        return self._pool.submit(_call, self._spec, *arguments).result()


@functools.cache
def _network(kind: Kind, *arguments: object) -> Any:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent
    from detection.inference import torch_networks

    return getattr(torch_networks, kind)(*arguments)


def _device(spec: tuple[Any, ...]) -> str:
    return str(_network(*spec).device)


def _call(spec: tuple[Any, ...], *arguments: object) -> Any:
    return _network(*spec)(*arguments)

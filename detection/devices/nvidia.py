"""What NVIDIA's driver says of this machine's GPUs, and why TensorFlow may not use them."""

import functools
import os
import re
import shutil
import subprocess
import sys
from typing import NamedTuple

_QUERY = "--query-gpu=name,compute_cap,memory.total,driver_version", "--format=csv,noheader"
_PROBE = "import tensorflow as tf; tf.config.list_physical_devices('GPU')"
_TELLING = re.compile(
    r"Could not load dynamic library '[^']*'|failed call to cuInit.*|Ignoring visible gpu.*"
)


class Card(NamedTuple):
    name: str
    capability: str  # as in 8.6
    memory: str
    driver: str


class DriverError(RuntimeError):
    """The driver is installed, but does not answer."""


def cards() -> list[Card]:
    if not (program := shutil.which("nvidia-smi")):
        return []
    try:
        said = subprocess.run([program, *_QUERY], capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise DriverError(str(error)) from error
    if said.returncode:
        raise DriverError(" ".join((said.stdout + said.stderr).split()))
    return [
        Card(*line.rsplit(", ", 3)) for line in said.stdout.splitlines() if line.count(", ") > 2
    ]


@functools.cache
def why_unused() -> str | None:
    """For a TensorFlow that sees no GPU: the cause and the remedy. None if the machine has none."""
    import tensorflow as tf

    try:
        if not (found := cards()):
            return None
    except DriverError as error:
        return f"NVIDIA's driver does not answer: {error} Restart the machine, or install it again."
    unused = f"TensorFlow cannot use the {found[0].name}"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        return f"{unused}, because CUDA_VISIBLE_DEVICES is '{visible}'. Unset it."
    if not tf.test.is_built_with_cuda():
        remedy = "Use WSL 2." if sys.platform == "win32" else "Run `make install-gpu`."
        return f"{unused}, because this build of it has no CUDA. {remedy}"
    # We silence TensorFlow's log, and it gives these reasons only once and only when asked to.
    asking = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_VMODULE": "dso_loader=1"}
    said = subprocess.run(
        [sys.executable, "-c", _PROBE], capture_output=True, text=True, env=asking
    )
    reasons = "; ".join(dict.fromkeys(_TELLING.findall(said.stderr))) or "it gives no reason"
    remedy = f"Run `make install-gpu`, and see that the driver ({found[0].driver}) is 525 or later."
    return f"{unused}: {reasons}. {remedy}"


def lacking_kernels(name: str, capability: tuple[int, int], built_for: list[str]) -> str | None:
    """What to expect of a GPU that TensorFlow has no code for. `built_for` is as in `sm_80`."""
    numbers = [divmod(int(re.sub(r"\D", "", each)), 10) for each in built_for]
    if not numbers or any(
        major == capability[0] and minor <= capability[1] for major, minor in numbers
    ):
        return None
    fault = "TensorFlow has no kernels for the {} (compute capability {}.{})".format(
        name, *capability
    )
    if capability < min(numbers):
        return f"{fault}, which is too old for it."
    return f"{fault}. The driver will compile them from PTX, which may take half an hour, or fail."

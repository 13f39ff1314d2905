"""The other side of each benchmark. These scripts import nothing of the project."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

PACKAGES = [
    *("torch==2.14.1", "torchvision==0.29.1", "transformers==5.27.1", "timm", "jax"),
    *("pycocotools", "safetensors", "huggingface_hub", "openvino", "py-spy", "ultralytics"),
]


@functools.cache
def python() -> Path:
    """That of the peers' own environment, `$PEERS_VENV` or `.venv-peers`, which it installs."""
    venv = Path(os.environ.get("PEERS_VENV") or Path(__file__).parents[2] / ".venv-peers")
    if not (venv / "bin/python").exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    subprocess.run([venv / "bin/python", "-m", "pip", "install", "--quiet", *PACKAGES], check=True)
    return venv / "bin/python"


def run(script: str, *arguments: object, **options: object) -> dict[str, Any]:
    """Runs a script of this folder in that environment."""
    return measured([python(), Path(__file__).with_name(script), *arguments], **options)


def in_mediapipe(model: Path, images: list[Path]) -> dict[str, Any]:
    """The detections of MediaPipe's `ObjectDetector`, by image, from a process with no network."""
    script = Path(__file__).with_name("mediapipe_detections.py")
    isolated = ["unshare", "--map-root-user", "--net", sys.executable, script]
    return dict(measured([*isolated, model, *images])["found"])


def measured(line: list[Any], **options: object) -> dict[str, Any]:
    """The JSON object that a program prints last, with its peak memory as `gigabytes`."""
    for name, value in options.items():
        line = [*line, f"--{name}", *(value if isinstance(value, tuple | list) else [value])]
    process = subprocess.Popen([str(part) for part in line], stdout=subprocess.PIPE, text=True)
    printed = process.stdout.read() if process.stdout else ""
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: {' '.join(map(str, line))}")
    return dict(json.loads(printed.splitlines()[-1]), gigabytes=usage.ru_maxrss / 2**20)

"""The folder of one run: what lies where, and who may write to it."""

import contextlib
import itertools
import json
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock

from configs import yaml_text
from configs.data import is_url
from configs.errors import InputError, blaming
from configs.schema import Params
from detection.storage import files
from detection.storage.checkpoints import Checkpoints
from modeling.weights.model_folder import MANIFEST, SETTINGS, WEIGHTS

if TYPE_CHECKING:
    from detection.storage.buckets import Mirror

METRICS, PREDICTIONS, SHOWN = "metrics.json", "predictions.json", "shown.json"
JOURNAL, REPORT, SCORED_IMAGES = "metrics.jsonl", "report.html", "validation_images.json"
TAUGHT = "teacher_labels.json"
_FILES = (
    *(METRICS, PREDICTIONS, SHOWN, JOURNAL, REPORT, SCORED_IMAGES, TAUGHT),
    *(SETTINGS, MANIFEST, WEIGHTS),
)
_FOLDERS = "model", "last", "best", "checkpoints", "tensorboard", "demo_data", "set_aside"


def keeps(path: Path) -> bool:
    """Whether a run or a model has a file of its own at `path`, or may write one there later."""

    def holds(folder: Path, name: str) -> bool:
        return (folder / name).is_file() and (folder / SETTINGS).is_file()

    if path.parent.name == "checkpoints":
        return holds(path.parent.parent, JOURNAL)
    if path.name in (*_FILES, *_FOLDERS) and holds(path.parent, JOURNAL):
        return True
    return path.name in _FILES and holds(path.parent, MANIFEST)


class RunFolder:
    def __init__(self, path: Path, mirror: "Mirror | None" = None) -> None:
        self.path, self._mirror = path, mirror
        self.name = mirror.url if mirror else str(path)  # as the user knows it
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.model, self.last, self.best = path / "model", path / "last", path / "best"
        self.journal, self.tensorboard = path / JOURNAL, path / "tensorboard"
        self.params, self.report = path / SETTINGS, path / REPORT
        self.demo_data = path / "demo_data"

    @classmethod
    def of(cls, params: Params, is_chief: bool) -> contextlib.AbstractContextManager["RunFolder"]:
        """The folder that a worker writes to. Only the chief's is the run's own."""
        if not is_chief or is_url(params.model_dir):
            return cls.scratch(params.model_dir if is_chief else None)
        if not params.model_dir and any(map(Path.cwd().is_relative_to, params.data.paths)):
            fault = "runs/ would lie in the data's folder, which is left alone."
            raise InputError(f"{fault} Give --model_dir.")
        return cls.claim(params)

    @classmethod
    @contextlib.contextmanager
    def claim(cls, params: Params) -> Iterator["RunFolder"]:
        """Makes the folder and holds it against other processes. The lock dies with its process."""
        with blaming(params.model_dir or "runs", "Give another --model_dir."):
            path = Path(params.model_dir).expanduser() if params.model_dir else _new_folder()
            path.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(path / ".lock")
            try:
                lock.acquire(blocking=False)
            except filelock.Timeout:
                advice = "Stop it, or give another --model_dir."
                raise InputError(f"Another process is training in {path}. {advice}") from None
        try:
            for pattern in (*_FILES, "model/*", "last/*", "checkpoints/step-*"):
                for leftover in filter(Path.is_file, path.glob(pattern + files.PARTIAL)):
                    leftover.unlink()
            yield cls(path)
        finally:
            lock.release()
            if {each.name for each in path.iterdir()} <= {".lock"} and not params.model_dir:
                shutil.rmtree(path)  # bad input leaves nothing behind

    @classmethod
    @contextlib.contextmanager
    def scratch(cls, url: str | None = None) -> Iterator["RunFolder"]:
        """A temporary folder: the working copy of `url`, or a stand-in for the chief's."""
        with tempfile.TemporaryDirectory() as path:
            mirror = None
            if url:
                from detection.storage.buckets import Mirror

                (mirror := Mirror(url, Path(path))).pull()
            yield cls(Path(path), mirror)

    def flush(self) -> None:
        if self._mirror:
            self._mirror.push()

    def refuse_foreign_content(self) -> None:
        """For a folder with no checkpoint, where a new run would write over what it finds."""
        legacy = self.path / "checkpoint"  # the index of TensorFlow's own checkpoints
        protected = [self.model, self.last, self.path / METRICS, legacy]
        if not self.journal.exists():  # with one, it is a run killed before its first checkpoint
            protected += [self.params, self.best, self.tensorboard, self.report]
            protected += [self.path / name for name in (PREDICTIONS, SHOWN, SCORED_IMAGES)]
        elif self.journal.stat().st_size and not self.params.exists():
            protected.append(self.journal)
        if path := next(filter(Path.exists, protected), None):
            raise InputError(
                f"{path} exists, but there is no checkpoint to resume from. Give another "
                "--model_dir; to start from a model's weights, set train.checkpoint.path."
            )

    def write_params(self, params: Params) -> None:
        with files.writing(self.journal):
            self.journal.touch()
        # Without its own folder in it, the file starts a new run when it is given as --config.
        settings = params.as_dict() | {"model_dir": ""}
        files.write(self.params, yaml_text.dumps(settings).encode())

    def metrics(self, of: Path | None = None) -> dict[str, Any]:
        """Those of `model/`, or of another kept model. Empty if there are none."""
        path = (of or self.path) / METRICS
        return json.loads(path.read_bytes()) if path.exists() else {}

    def history(self) -> list[dict[str, Any]]:
        """The records of `metrics.jsonl`, without a last line that is still being written."""
        lines = self.journal.read_bytes().split(b"\n")[:-1] if self.journal.exists() else []
        return [json.loads(line) for line in lines]

    def set_aside_after(self, step: int, keep_copy: bool) -> Path | None:
        """Moves later checkpoints out of the way. Returns where to, if there were any.

        `keep_copy` also copies the models and records there, before the run writes over them.
        """
        later = [self.checkpoints.path(each) for each in self.checkpoints.steps() if each > step]
        if not later:
            return None
        aside = _new_folder(self.path / "set_aside")
        with files.writing(aside):
            if keep_copy:
                skipped = shutil.ignore_patterns("set_aside", "checkpoints", "demo_data", ".lock")
                shutil.copytree(self.path, aside, ignore=skipped, dirs_exist_ok=True)
            (aside / "checkpoints").mkdir()
            for path in later:
                path.rename(aside / "checkpoints" / path.name)
        return aside


def _new_folder(parent: Path = Path("runs")) -> Path:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    for attempt in itertools.count(1):
        path = parent / (stamp if attempt == 1 else f"{stamp}-{attempt}")
        with contextlib.suppress(FileExistsError):
            path.mkdir(parents=True)
            break
    return path

"""Gathers what a run's folder and its data say, and fills the page with it."""

import contextlib
import importlib.metadata
import json
import os
import platform
from pathlib import Path
from typing import Any

import jinja2

import detection
from configs import recipes, validation, yaml_text
from configs.errors import InputError, blaming
from configs.messages import log
from configs.schema import Data, Input, Params, is_url
from configs.section import Section
from configs.task import Task
from configs.training import Eval
from dataloader import problems
from dataloader.records import in_bulk
from detection import terminal
from detection.data import splits
from detection.data.splits import Splits
from detection.reporting import charts, errors
from detection.storage import files
from detection.storage.run_folder import METRICS, PREDICTIONS, SHOWN, RunFolder
from modeling.weights import model_folder

_PACKAGES = "tensorflow", "tf_keras", "tf-models-official", "numpy", "hotcoco"
_PAGES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_PAGES.policies["json.dumps_kwargs"] = {"separators": (",", ":")}


def report(run: str | os.PathLike[str]) -> Path:
    """Rewrites the `report.html` of a run, finished or not, and returns its path."""
    terminal.show_messages()
    folder = RunFolder(Path(run).expanduser())
    if is_url(run) or not (folder.journal.is_file() and folder.params.is_file()):
        advice = "Give one with a metrics.jsonl."
        raise InputError(f"{run} is no run's folder on this machine. {advice}")
    settings, labelled = recipes.read(folder.params), None
    # Until a model is stored with its task, only the resolved classes tell of labelled images.
    stored = model_folder.find(folder.model)
    if stored.manifest.task if stored else settings["input"]["classes"] != "auto":
        try:
            labelled = _data_of(settings, folder)
        except InputError as error:
            log.warning("The report does without the data: %s", error)
    return write(folder, labelled)


@in_bulk()
def write(folder: RunFolder, labelled: Splits | None) -> Path:
    with blaming(folder.path, "Its files are damaged; copy it again.", ValueError):
        settings, metrics = recipes.read(folder.params), folder.metrics()
        # A run that is going or was killed may have stopped within a line.
        history = [json.loads(line) for line in folder.journal.read_bytes().split(b"\n")[:-1]]
        predictions, shown = (_read(folder.path / name) for name in (PREDICTIONS, SHOWN))
    stored = model_folder.find(folder.model)
    prefixes, found = terminal.ap_prefixes(metrics), None
    if prefixes and labelled and stored:
        found = errors.study(labelled.evaluated["val"], predictions or [], metrics, stored.manifest)
    followed = [each["metric"] for each in settings["eval"]["keep_best"]]
    page = _PAGES.get_template("page.html").render(
        name=Path(folder.name).name or folder.name,
        settings=settings,
        step=max((each["step"] for each in history), default=0),
        is_finished=(folder.last / METRICS).exists(),
        metrics=metrics,
        headline=_headline(metrics, followed),
        prefixes=prefixes,
        found=found,
        shown=shown,
        history=charts.of_history(history, _headline(metrics, followed)),
        problems=labelled and problems.summarise(labelled.problems),
        settings_text=yaml_text.dumps(settings),
        versions=_versions(),
    )
    with files.output(folder.report, "RUN") as partial:
        partial.write_text(page, "utf-8", errors="replace")  # a file's name may be no text
    return folder.report


def _data_of(settings: dict[str, Any], folder: RunFolder) -> Splits:
    """Read by the settings that concern the data alone, so no class of the user's has to run."""
    sections: dict[str, type[Section]] = {"data": Data, "input": Input, "eval": Eval}
    tree = {
        name: {key: value for key, value in settings[name].items() if key in kind.model_fields}
        for name, kind in sections.items()
    }
    params = validation.validate(Params, tree | {"seed": settings["seed"]}, folder.params)
    labelled = splits.read(params, params.data.path or folder.demo_data, Task())
    then = folder.checkpoints.newest_values()
    if then and then["data"]["val"] != labelled.fingerprint()["val"]:
        raise InputError("the validation data has changed since the run.")
    return labelled


def _headline(metrics: dict[str, Any], followed: list[str]) -> list[str]:
    prefixes = terminal.ap_prefixes(metrics)
    others = [prefix + name for prefix in prefixes[1:] for name in ("AP", "AP50")]
    usual = ["AP", "AP50", "AP75", *others] if prefixes else followed
    return [name for name in usual if metrics.get(name) is not None]


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else None


def _versions() -> dict[str, str]:
    versions = {"detection": detection.__version__, "Python": platform.python_version()}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions

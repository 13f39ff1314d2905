"""Gathers what a run's folder and its data say, and fills the page with it."""

import contextlib
import json
import os
import time
from pathlib import Path
from typing import Any

from configs import recipes, schema, yaml_text
from configs.data import Data, Input, is_url, listed
from configs.errors import InputError, as_input_error, log
from configs.schema import Params
from configs.section import Section
from configs.task import Task
from configs.training import Eval
from dataloader import problems
from detection import environment, terminal
from detection.data import splits
from detection.data.splits import Splits
from detection.reporting import advice, errors, pages, validation
from detection.storage import ownership, writer
from detection.storage.run_folder import METRICS, SHOWN, RunFolder
from detection_fields.records import without_gc
from modeling.weights import model_folder

_PACKAGES = "tensorflow", "tf_keras", "tf-models-official", "numpy", "hotcoco"
_WITHOUT_ERRORS = "The report cannot show the errors."
_OUTDATED, _UNFINISHED = '<p class="notice" id="outdated"', '<p class="notice" id="unfinished"'
_NOTICE = (
    f'{_OUTDATED} role="alert"><b>This report is out of date.</b> The run has gone on since, or a '
    "newer report was begun and not finished. <code>detection report RUN</code> rewrites it.</p>\n"
)


def report(run: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
    """Rewrites the `report.html` of a run, finished or not, and returns its path.

    Without `overwrite`, it refuses to replace a file of that name that is not its own.
    """
    terminal.show_messages()
    (run,) = listed(run)
    folder = RunFolder(Path(run).expanduser())
    if is_url(run) or not (
        folder.journal.is_file() and ownership.has_resolved_settings(folder.path)
    ):
        remedy = "Give the --model_dir of a run, which has its params.yaml and metrics.jsonl."
        raise InputError(f"{run} is no run's folder on this machine. {remedy}")
    writer.for_report(folder, overwrite)  # refuses before the data is read
    _mark_outdated(folder)
    settings, labelled, fault = recipes.read(folder.params), None, ""
    # Until a model is stored with its task, only the resolved classes tell of labelled images.
    stored = model_folder.find(folder.model)
    if stored.manifest.task if stored else settings["input"]["classes"] != "auto":
        try:
            labelled = _data_of(settings, folder)
        except InputError as error:
            fault = f"The validation data has moved or changed. {error}"
    return write(folder, labelled, fault, overwrite)


def begin(folder: RunFolder, params: Params, labelled: Splits | None) -> None:
    """For a run that is about to train. Notes what it validates on, and outdates its report."""
    _mark_outdated(folder)
    if labelled:
        validation.record_images(folder, labelled.evaluated["val"], params.as_dict()["data"])


@without_gc()
def write(
    folder: RunFolder, labelled: Splits | None, fault: str = "", overwrite: bool = False
) -> Path:
    """Writes the report. `fault` says why a detector's data is not at hand, if it is not."""
    output = writer.for_report(folder, overwrite)
    try:
        page = _page(folder, labelled, fault)
        with output.writing(folder.report) as partial:
            partial.write_text(page, "utf-8", errors="replace")  # a file's name may be no text
    except KeyboardInterrupt:
        log.warning("The report was not written. To write it: detection report %s", folder.name)
        raise
    return folder.report


def _mark_outdated(folder: RunFolder) -> None:
    """Puts a notice above the heading of the run's report, if it has one.

    It is called before any work that should end in a newer report, so the notice is there however
    that work ends: by Ctrl-C, an error, or a kill.
    """
    # A file of the user's is left alone. Writing the newer report says what stands in the way.
    with contextlib.suppress(InputError):
        before, heading, after = (page := _read_page(folder)).partition("<h1>")
        if heading and _OUTDATED not in page:
            with writer.for_report(folder).writing(folder.report) as partial:
                partial.write_text(before + _NOTICE + heading + after, "utf-8")


def is_final(folder: RunFolder) -> bool:
    """Whether there is a page, of a finished run, that nothing has outdated."""
    page = _read_page(folder)
    return bool(page) and _OUTDATED not in page and _UNFINISHED not in page


def _read_page(folder: RunFolder) -> str:
    with as_input_error(folder.report, "Move it away."):
        return folder.report.read_text("utf-8", errors="replace") if folder.report.is_file() else ""


def _page(folder: RunFolder, labelled: Splits | None, fault: str) -> str:
    with as_input_error(folder.path, "Its files are damaged; copy it again.", ValueError):
        settings, metrics = recipes.read(folder.params), folder.metrics()
        history = folder.history()
        shown = _read_json(folder.path / SHOWN)
    stored, found = model_folder.find(folder.model), None
    if terminal.ap_prefixes(metrics) and labelled and stored:
        try:
            val = validation.load(folder, labelled, settings["data"], stored.manifest)
        except InputError as error:
            fault = str(error)
        else:
            found = errors.analyse(val, metrics, stored.manifest, labelled.train.class_counts())
    elif terminal.ap_prefixes(metrics) and not stored:
        fault = f"{folder.model} is gone."
    notice = _rescoring_notice(found, metrics) if found else fault and f"{_WITHOUT_ERRORS} {fault}"
    if notice:
        log.warning("%s", notice)
    if is_agreement := bool(labelled and labelled.is_agreement):
        notice = f"{splits.AGREEMENT} {notice}"
    followed = [best["metric"] for best in settings["eval"]["keep_best"]]
    step = max((record["step"] for record in history), default=0)
    is_finished = (folder.last / METRICS).exists()
    figures = found.metrics if found else metrics
    return pages.render(
        "index.html",
        name=Path(folder.name).name or folder.name,
        settings=settings,
        step=step,
        is_finished=is_finished,
        metrics=metrics,
        headline={name: figures[name] for name in _headline(figures, followed)},
        notice=notice,
        is_agreement=is_agreement,
        advice=found
        and advice.advise(found, settings, metrics["step"], step if is_finished else 0),
        found=found,
        shown=shown,
        history=pages.history_charts(history, _headline(metrics, followed)),
        problems=labelled and problems.summarise(labelled.problems),
        settings_text=yaml_text.dumps(settings),
        versions=environment.installed_versions(_PACKAGES),
        written=time.strftime("%Y-%m-%d %H:%M %Z"),
    )


def _rescoring_notice(found: errors.ErrorAnalysis, then: dict[str, Any]) -> str:
    if not found.is_rescored:
        return ""
    unknown = ["The labels, or predictions.json, have changed since the run."]
    sentences = [*(found.validation.changes or unknown)]
    sentences.append("The report scores the run's detections against the labels as they are now.")
    if then["AP"] is not None:
        sentences.append(f"The run itself measured AP {then['AP']:.3f}.")
    if not found.validation.is_listed:
        sentences.append("Each image is taken to have the id that it had then.")
    return " ".join(sentences)


def _data_of(settings: dict[str, Any], folder: RunFolder) -> Splits:
    """Read by the settings that concern the data alone, so no class of the user's has to run."""
    sections: dict[str, type[Section]] = {"data": Data, "input": Input, "eval": Eval}
    tree = {
        name: {key: value for key, value in settings[name].items() if key in kind.model_fields}
        for name, kind in sections.items()
    }
    params = schema.validate(Params, tree | {"seed": settings["seed"]}, folder.params)
    values = folder.checkpoints.newest_values()
    lineage = splits.Lineage.from_checkpoint(values) if values else None
    return splits.read(params, params.data.paths or folder.demo_data, Task(), lineage)


def _headline(metrics: dict[str, Any], followed: list[str]) -> list[str]:
    prefixes = terminal.ap_prefixes(metrics)
    others = [prefix + name for prefix in prefixes[1:] for name in ("AP", "AP50")]
    usual = ["AP", "AP50", "AP75", "AP_without_near_copies", *others] if prefixes else followed
    return [name for name in usual if metrics.get(name) is not None]


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else None

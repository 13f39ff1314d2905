"""`detection.train`: from settings and a folder of labelled images to a trained model."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from configs.errors import InputError
from configs.messages import log
from configs.schema import Params, is_url
from dataloader import demo, tfrecord_index
from detection import settings, terminal
from detection.data import splits
from detection.devices.team import Team
from detection.reporting import report
from detection.storage import resuming
from detection.storage.checkpoints import State
from detection.storage.run_folder import RunFolder
from detection.training import auto_settings

if TYPE_CHECKING:
    from detection.hooks.base import Hook

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Run:
    model_dir: Path | str  # text only where it is a URL
    params: Params  # resolved
    metrics: dict[str, Any]  # of `model/`, as in `metrics.json`
    last_step: int
    stop_reason: str


def train(
    params: Params,
    data: PathLike | None = None,
    model_dir: PathLike | None = None,
    *,
    val_data: PathLike | None = None,
    images: PathLike | None = None,
    minutes: float | None = None,
    resume_from: str | None = None,
    hooks: "Sequence[Hook]" = (),
) -> Run:
    """Trains, evaluates and saves a model; or goes on with the run that `model_dir` holds.

    The arguments are the flags of `detection train`, and override what `params` says.
    `hooks` have their turn after each step's evaluation, and before the run is saved.
    """
    terminal.show_messages()
    params = with_arguments(settings.as_params(params), data, val_data, images, model_dir, minutes)
    team = Team.of(params)
    # All that can be checked without TensorFlow comes first, so that bad input fails at once.
    on_images, labelled = not settings.has_own_examples(params.type), None
    if on_images and params.data.path:
        with team.watching(), tfrecord_index.made_by(partial(team.map, params)):
            labelled, params = splits.read(params, params.data.path)
    with _folder(params, team) as folder, team.watching():
        state = resuming.pick(folder, resume_from) if team.is_chief else None
        if on_images and not labelled:
            labelled, params = splits.read(params, demo.draw(folder.demo_data))
        team.join(params)
        state = team.chiefs_state(state)
        params = (
            resuming.inherit(params, state) if state else auto_settings.from_start_weights(params)
        )
        params = auto_settings.from_data(params, labelled.train) if labelled else params
        folder.name = team.chiefs(folder.name)
        params = params.replace({"model_dir": folder.name})

        from detection.data import sources
        from detection.training.assembly import Assembly

        params, source = sources.of(params, labelled)
        assembly = Assembly(params, source, folder, state, team)
        if state and not _goes_on(assembly.params, assembly.data, state, folder, team):
            if team.is_chief and not folder.report.exists():
                _report(folder, labelled)
            return _run(folder, assembly.params, state.values["progress"], team)
        executor = assembly.executor(hooks)
        if state:
            if aside := folder.set_aside_after(state.step, keep_copy=bool(resume_from)):
                log.info("What came after step %d is now in %s.", state.step, aside)
            log.info("Resuming from step %d.", state.step)
        del state, assembly  # they hold a copy of every weight
        if team.is_chief:
            folder.write_params(executor.params)
        executor.run()
        if team.is_chief:
            _report(folder, labelled)
        folder.flush()
        return _run(folder, executor.params, vars(executor.progress), team)


def _folder(params: Params, team: Team) -> AbstractContextManager[RunFolder]:
    if not team.is_chief:
        return RunFolder.scratch()
    if not params.model_dir and params.data.path and Path.cwd().is_relative_to(params.data.path):
        raise InputError(
            "runs/ would lie in the data's folder, which is left alone. Give --model_dir."
        )
    return (
        RunFolder.scratch(params.model_dir) if is_url(params.model_dir) else RunFolder.claim(params)
    )


def with_arguments(
    params: Params,
    data: PathLike | None,
    val_data: PathLike | None,
    images: PathLike | None,
    model_dir: PathLike | None,
    minutes: float | None,
) -> Params:
    def absolute(path: PathLike | None) -> str | None:
        if path is None or is_url(path):
            return None if path is None else str(path)
        return os.path.abspath(os.path.expanduser(path))

    if data == "":
        raise InputError("--data is empty. Give a data set, or leave it out for the demo set.")
    if minutes is not None and not 0 < minutes < float("inf"):
        raise InputError(f"--minutes cannot be {minutes}: give a number above 0.")
    # Validation data and images that a recipe names belong to the recipe's own data.
    same = data is None or absolute(data) == absolute(params.data.path or data)
    where = params.data
    return params.replace({
        "data.path": absolute(data or where.path),
        "data.val_path": absolute(val_data or (where.val_path if same else None)),
        "data.images": absolute(images or (where.images if same else None)),
        "data.more_val": {name: absolute(path) for name, path in where.more_val.items()},
        "eval.val_json_file": absolute(params.eval.val_json_file or None) or "",
        "model_dir": os.fspath(model_dir or params.model_dir),
        "train.total_steps": f"{minutes:g} minutes" if minutes else params.train.total_steps,
    })  # fmt: skip


def _goes_on(
    params: Params, data: dict[str, str], state: State, folder: RunFolder, team: Team
) -> bool:
    changed = resuming.changes(params, data, state, folder)
    if not team.chiefs(resuming.is_finished(params, state, folder)):
        if changed:
            log.info("Changed since the checkpoint: %s.", "; ".join(changed))
        if int(params.train.total_steps) > state.values["params"]["train"]["total_steps"]:
            state.values["progress"]["stop_reason"] = None
        return True
    if changed:
        raise InputError(
            f"{folder.name} holds a finished run, in which {'; '.join(changed)}. "
            "Give another --model_dir, or a longer train.total_steps to go on."
        )
    log.info("%s holds a finished run. A longer train.total_steps would go on.", folder.name)
    return False


def _report(folder: RunFolder, labelled: splits.Splits | None) -> None:
    try:
        report.write(folder, labelled)
    except Exception as error:  # the model is saved, and that matters more
        log.warning("The report could not be written: %r", error)


def _run(folder: RunFolder, params: Params, progress: dict[str, Any], team: Team) -> Run:
    reason = progress["stop_reason"] or "the schedule ended"
    model_dir = folder.name if is_url(folder.name) else Path(folder.name)
    return Run(model_dir, params, team.chiefs(folder.metrics()), progress["step"], reason)

"""The legacy modes `eval_once` and `eval`: scores checkpoints in a process of its own."""

import math
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from configs import recipes
from configs.data import is_url
from configs.errors import InputError, log, some_of
from configs.schema import Params
from configs.task import Task
from detection import settings, trust
from detection.data import splits
from detection.devices.cluster import Cluster
from detection.inference.predictor import Predictor, with_weights
from detection.storage import buckets, checkpoints, files, ownership
from detection.storage.run_folder import RunFolder
from detection.training import lengths
from detection.training.resolve import resolve
from modeling.metrics.evaluator import Metrics
from modeling.variables import weights_of
from modeling.weights import model_folder


def evaluate_once(params: Params, path: str | None) -> Metrics:
    """`path` is a checkpoint of ours or of the legacy code, or a folder with some."""
    path = path or params.model_dir
    if not path:
        raise InputError("--mode eval_once needs --checkpoint_path, or --model_dir.")
    with tempfile.TemporaryDirectory() as scratch:
        local = Path(path)
        if is_url(path) and path.endswith(".safetensors"):
            local = buckets.fetch(path, Path(scratch))
        elif is_url(path):
            buckets.Mirror(path, local := Path(scratch)).pull("checkpoints")
        if local.suffix == ".safetensors":
            return _score_state(params, checkpoints.load(local))
        if state := RunFolder(local).checkpoints.newest():
            return _score_state(params, state)
    return _score_legacy(params, path)


def follow(params: Params) -> Iterator[Metrics]:
    """Scores the newest checkpoint of `model_dir` whenever there is one, until the run's last."""
    if not params.model_dir:
        raise InputError("--mode eval needs the --model_dir of a run.")
    waiting_since, scored, timeout = time.monotonic(), None, params.eval.eval_timeout
    with tempfile.TemporaryDirectory() as scratch:
        url = params.model_dir
        mirror = buckets.Mirror(url, Path(scratch)) if is_url(url) else None
        folder = RunFolder(Path(scratch if mirror else params.model_dir))
        while timeout is None or time.monotonic() - waiting_since <= timeout:
            if mirror:
                mirror.pull("checkpoints")
            steps = folder.checkpoints.steps()
            if not steps or steps[-1] == scored or not (state := folder.checkpoints.newest()):
                time.sleep(1)
                continue
            started, scored = time.monotonic(), steps[-1]
            yield _score_state(params, state)
            total_steps = state.values["params"]["train"]["total_steps"]
            is_last = isinstance(total_steps, int) and state.step >= total_steps
            if is_last or state.values["progress"]["stop_reason"]:
                return
            time.sleep(max(0, started + params.eval.min_eval_interval - time.monotonic()))
            waiting_since = time.monotonic()
    log.info("No new checkpoint in %g seconds.", timeout)


def _score_state(params: Params, state: checkpoints.State) -> Metrics:
    """The model is the checkpoint's own; only what concerns evaluating comes from `params`."""
    tree = state.values["params"]
    if trust.unimported(trust.classes_in(tree)):  # a checkpoint must not choose what code runs
        keys = "backbone", "multilevel_features"
        parts = {key: getattr(params.architecture, key) for key in keys}
        tree = recipes.merge(tree, {"type": params.type, "architecture": parts})
    trained = settings.from_tree(tree, "the checkpoint")
    chosen = "eval.batch_size", "eval.eval_samples", "eval.val_json_file"
    asked = {key: params.flattened()[key] for key in chosen}
    given = params.data.val_path or params.data.path
    trained = trained.replace(asked | ({"data": params.data.as_dict()} if given else {}))
    weights: dict[str, np.ndarray] = {}
    for group in ("network/", "hooks/MovingAverage/"):
        for name, array in state.arrays.items():
            if name.startswith(group):
                weights[name.removeprefix(group)] = array
    model = with_weights(trained, weights, "The checkpoint")
    names: dict[str, int | str] = dict.fromkeys(trained.input.class_names, 0)
    if not (trained.data.val_path or trained.data.path):
        raise InputError("Give the data to evaluate on: --eval_file_pattern, or --val_data.")
    split = splits.validation(trained, splits.Lineage.from_checkpoint(state.values))
    return _recorded(
        params, {"step": state.step} | Predictor(model, names).evaluate_split(split).metrics
    )


def _score_legacy(params: Params, path: str) -> Metrics:
    """Also writes the detector as a MODEL, which is how its users keep it."""
    data = params.data.val_path or params.data.path
    if not data:
        raise InputError("Give the data to evaluate on: --eval_file_pattern, or --val_data.")
    if params.data.more_paths and not params.data.val_path:
        raise InputError("A legacy checkpoint is scored on one data set. Name it with --val_data.")
    whole = {"path": path, "prefix": "", "skip_checkpoint_variables": ""}
    changes = {"data.val_path": data, "train.checkpoint": whole, "strategy_type": "off"}
    if math.isfinite(lengths.time_limit(params.train.total_steps)):
        changes["train.total_steps"] = "auto"  # minutes would take a timed trial
    params = params.replace(changes)
    task = settings.task_of(params) or Task()
    found = splits.read(params, data, task, is_trained_on=False)
    params = resolve(params, found, Cluster()).params
    model = settings.model_class(params.type)(params)
    if missing := model.make_restore_checkpoint_fn()(model.network).missing:
        raise InputError(
            f"{path} has no usable weights for {some_of(missing, 3)}. To train them, give it to "
            "--mode train as train.checkpoint.path."
        )
    ids, manifest = found.train.category_ids, found.manifest(task)
    if params.model_dir and not is_url(params.model_dir):
        stored = model_folder.files(weights_of(model.network), params, manifest)
        _write_converted(Path(params.model_dir, "converted"), stored)
    return _recorded(params, Predictor(model, ids).evaluate_split(found.evaluated["val"]).metrics)


def _write_converted(folder: Path, content: dict[str, bytes]) -> None:
    taken = [folder / name for name in content if (folder / name).exists()]
    if taken and not ownership.has_resolved_settings(folder):
        raise InputError(f"{taken[0]} exists, and is not ours. Give another --model_dir.")
    for name, data in content.items():
        files.write(folder / name, data)
    log.info("%s is this detector as a MODEL.", folder)


def _recorded(params: Params, metrics: Metrics) -> Metrics:
    if params.model_dir and not is_url(params.model_dir):
        with files.writing(path := Path(params.model_dir, "eval.jsonl")):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a", encoding="utf-8") as file:
                file.write(files.to_json(metrics) + "\n")
    return metrics

"""Picks the checkpoint that a run goes on from, and refuses to go on with a different run."""

from typing import TYPE_CHECKING, Any

from configs import recipes
from configs.errors import InputError, log
from configs.schema import Params
from detection.devices.cluster import Cluster
from detection.storage import checkpoints
from detection.storage.checkpoints import State
from detection.storage.run_folder import RunFolder
from modeling.weights import hub

if TYPE_CHECKING:
    from detection.training.resolve import Resolved

# Prefixes of keys. Where the data lies and where a run is computed make no difference to it.
_IGNORED = (
    *("model_dir", "data.path", "data.more_paths", "data.val_path", "data.images", "data.format"),
    *("data.hold_out", "data.rotated_boxes", "teacher.unlabelled", "input.workers"),
    *("input.cache_megabytes", "strategy_config.", "use_tpu", "train.iterations_per_loop"),
    *("strategy_type", "enable_xla", "architecture.precision", "architecture.use_bfloat16"),
)
_MAY_CHANGE = ("train.", "eval.", "input.", "data.", "postprocess.", "summary.", "enable_summary")
_MUST_STAY = (
    *("input.classes", "input.output_size", "eval.keep_best"),
    *("input.tile", "input.channels", "input.pixel_", "input.num_bands"),
    *("train.optimizer.type", "train.optimizer.muon_variables", "train.frozen_variable_prefix"),
)


def pick(folder: RunFolder, resume_from: str | None) -> State | None:
    """The checkpoint that `--resume_from` names, or else the newest. A new run has none."""
    if resume_from == "best":
        if "step" not in folder.metrics():
            raise InputError(f"--resume_from best: {folder.name} has no best model yet.")
        resume_from = str(folder.metrics()["step"])
    if not folder.checkpoints.steps():
        folder.refuse_foreign_content()
    if not resume_from:
        return folder.checkpoints.newest()
    path = folder.checkpoints.named(resume_from)
    if folder.checkpoints.steps() and path.resolve().parent != folder.checkpoints.folder.resolve():
        raise InputError(f"{folder.name} holds another run than {path}. Give a new --model_dir.")
    return checkpoints.load(path)


def broadcast(state: State | None, cluster: Cluster) -> State | None:
    """Gives every worker the chief's state, so the others need no access to the run's folder."""
    if (values := cluster.broadcast(state and state.values)) is None:
        return None
    return State(cluster.broadcast_arrays(state.arrays if state else {}), values)


def has_work_left(run: "Resolved", state: State, folder: RunFolder, cluster: Cluster) -> bool:
    """Whether the run of the checkpoint has more to do. Raises if this is another run."""
    changed = _changes(run.params, run.source.fingerprint, state, folder)
    earlier = state.values["params"]["train"]["total_steps"]  # an earlier release may have minutes
    is_longer = isinstance(earlier, int) and int(run.params.train.total_steps) > earlier
    if cluster.broadcast(is_longer or folder.metrics(folder.last).get("step") != state.step):
        if changed:
            log.info("Changed since the checkpoint: %s.", "; ".join(changed))
        if is_longer:
            state.values["progress"]["stop_reason"] = None
        return True
    if changed:
        raise InputError(
            f"{folder.name} holds a finished run, in which {'; '.join(changed)}. "
            "Give another --model_dir, or a longer train.total_steps to go on."
        )
    log.info("%s holds a finished run. A longer train.total_steps would go on.", folder.name)
    return False


def set_aside_later_work(folder: RunFolder, step: int, keep_copy: bool) -> None:
    if aside := folder.set_aside_after(step, keep_copy):
        log.info("What came after step %d is now in %s.", step, aside)
    log.info("Resuming from step %d.", step)


def _changes(params: Params, data: dict[str, str], state: State, folder: RunFolder) -> list[str]:
    """The settings that differ from the checkpoint's. Raises if any makes it another run."""
    # A setting that has come with a later release stood, in effect, at its default.
    earlier = recipes.merge(type(params).model_construct().as_dict(), state.values["params"])
    changed, refused = list[str](), list[str]()
    for key, old, new in _differences(earlier, params.as_dict()):
        # A recipe that has pinned its weights since then still describes the same run.
        is_pinned = key == "train.checkpoint.path" and hub.is_pinned_form(new, of=old)
        if not key.startswith(_IGNORED) and not is_pinned:
            may_change = key.startswith(_MAY_CHANGE) and not key.startswith(_MUST_STAY)
            (changed if may_change else refused).append(f"{key} was {old!r} and is {new!r}")
    for split, old, new in _differences(state.values["data"], data):
        refused.append(f"the {split} data was ({old}) and is ({new})")
    if refused:
        raise InputError(
            f"{folder.name} holds another run: {'; '.join(refused)}. Give another --model_dir; "
            "to start from that run's weights, set train.checkpoint.path to its folder. "
            f"To go on with it as it was, give --config {folder.name}/params.yaml."
        )
    return changed


def check_workers_agree(params: Params, data: dict[str, str], cluster: Cluster) -> None:
    """Workers that differ would not fail, but train a model that none of them describes."""
    own = params.as_dict() | {"data": data}
    differing = [
        f"{key} is {theirs!r} there and {ours!r} here"
        for key, theirs, ours in _differences(cluster.broadcast(own), own)
        if not key.startswith(_IGNORED) or key == "architecture.precision"
    ]
    if cluster.all_reduce([len(differing)])[0]:
        what = "; ".join(differing) or "see that worker's output"
        advice = "Give all the same command and data."
        raise InputError(f"A worker differs from the chief: {what}. {advice}")


def _differences(old: Any, new: Any, key: str = "") -> list[tuple[str, Any, Any]]:
    if not (isinstance(old, dict) and isinstance(new, dict)) or key == "input.classes.":
        # Compared as text, the order of a map's classes counts too.
        return [] if str(old) == str(new) else [(key.rstrip("."), old, new)]
    found = []
    for name in new:
        if name in old:
            found += _differences(old[name], new[name], f"{key}{name}.")
    return found

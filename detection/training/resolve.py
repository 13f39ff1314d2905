"""Turns a recipe into the settings of one run, with no `auto` left and every length in steps.

Settings change here and nowhere else. The model is built afterwards.
"""

from dataclasses import dataclass

import tensorflow as tf

from configs import section
from configs.errors import log
from configs.legacy import Tree
from configs.schema import Params
from detection.data.splits import Splits
from detection.devices import hardware
from detection.devices.cluster import Cluster
from detection.devices.hardware import Power
from detection.evaluation import sources
from detection.storage import migrations
from detection.storage.checkpoints import State
from detection.training import auto_recipe, auto_settings, lengths, resuming, starting_detector
from detection.training.auto_recipe import Choice


@dataclass(frozen=True)
class Resolved:
    params: Params
    source: sources.Source  # the examples that the settings were resolved for
    strategy: tf.distribute.Strategy
    asked_length: int | str  # `train.total_steps` as the recipe gave it
    choice: Tree | None  # the settings that `auto` chose, before they were resolved


def resolve(
    params: Params,
    labelled: Splits | None,
    cluster: Cluster,
    resumed: State | None = None,
    *,
    model_dir: str | None = None,
    trust: bool = False,
) -> Resolved:
    """Each stage fills in only what those before it have left at `auto`.

    `labelled` is None for a model with no task. `model_dir` is the folder that the run has taken.
    """
    earlier = resumed.values["params"] if resumed else None
    # 1. The recipe, if that is `auto`.
    choice, power = None, Power(1)
    if params.asked is not None and labelled:
        power = Power(*cluster.broadcast(hardware.power(params, cluster.size)))
        if resumed:
            choice = auto_recipe.as_begun(params, resumed.values, trust)
        else:
            choice = _choose(params, labelled, power, cluster)
        params = choice.params
    params = params.replace({"model_dir": model_dir or params.model_dir})
    asked_length = params.train.total_steps

    # 2. The resumed run or the starting weights, and then the backbone.
    start = earlier or auto_settings.start_settings(params)
    params = auto_settings.with_start(params, start, is_resumed=bool(resumed))
    if resumed:
        params = params.replace(migrations.retired_settings(resumed.values))

    # 3. The data.
    params = auto_settings.with_data(params, labelled, earlier)
    source = sources.for_run(params, labelled)
    params = auto_settings.fill(params, {"train.samples_per_epoch": len(source.train)})

    # 4. The devices.
    params = hardware.resolve(params, cluster.size)
    strategy = cluster.strategy or hardware.build_strategy(params)
    earlier_batch = earlier["train"]["batch_size"] if earlier else None
    params = hardware.with_batches(params, strategy.num_replicas_in_sync, earlier_batch)

    # 5. The weights that new classes start from. Finding them runs a model on those devices.
    if params.train.checkpoint.start_classes == "auto":
        found = {}
        if labelled and cluster.is_chief:
            found = starting_detector.start_classes(params, start, labelled.train, trust)
        params = params.replace({"train.checkpoint.start_classes": cluster.broadcast(found)})
    if cluster.size > 1:
        resuming.check_workers_agree(params, source.fingerprint, cluster)

    # 6. The lengths, which count in epochs of that data and in batches for those devices.
    longest = None
    if choice and asked_length == "auto":
        longest = int(lengths.total(params.replace({"train.total_steps": choice.longest})))
        params = _with_default_budget(
            params, auto_recipe.default_minutes(power), longest, bool(resumed)
        )
    if resumed and asked_length == resumed.values["asked_length"]:
        params = _with_earlier_timing(params, resumed)
    if isinstance(steps := lengths.total(params), int):
        params = lengths.in_steps(params, steps)
    else:
        with lengths.trial_run(params, source, strategy, cluster, bool(resumed)) as trial:
            params = lengths.fit_to_time(params, trial, longest)

    if choice:
        log.info(choice.describe(params))
    return Resolved(params, source, strategy, asked_length, choice.tree if choice else None)


def _choose(params: Params, labelled: Splits, power: Power, cluster: Cluster) -> Choice:
    """A rung of the ladder, or a published detector that already knows the objects."""
    choice, asked, trial = auto_recipe.choose(params, labelled, power), params.asked or {}, None
    if own := starting_detector.fine_tuned(asked, choice.params):
        return own
    hardware.claim_devices(params)
    if cluster.is_chief:
        trial = starting_detector.try_published(asked, choice.params, labelled.train)
    if trial := cluster.broadcast(trial):
        return starting_detector.with_trial(choice, asked, starting_detector.Trial(*trial))
    return choice


def _with_default_budget(params: Params, minutes: int, longest: int, is_resumed: bool) -> Params:
    if not is_resumed:
        ending = f"{longest / params.train.steps_per_epoch:.0f} epochs"
        if params.eval.early_stopping.patience:
            ending += f", or once {params.eval.keep_best[0].metric} stops improving"
        budget = f"The budget is {minutes} minutes, and --minutes sets another."
        log.info("%s The run ends sooner after %s.", budget, ending)
    return params.replace({"train.total_steps": f"{minutes} minutes"})


def _with_earlier_timing(params: Params, resumed: State) -> Params:
    """A run that resumes with the same minutes keeps the lengths that its trial found."""
    if isinstance(lengths.total(params), int):
        return params
    earlier = resumed.values["params"]
    kept = {"train.total_steps": earlier["train"]["total_steps"]}
    if section.parse_duration(params.eval.every).unit == "%":
        kept["eval.every"] = earlier["eval"]["every"]
    return params.replace(kept)

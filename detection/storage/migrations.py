"""Brings what earlier releases stored up to date, so that other code reads only today's form.

Three migrations lie in lower packages, beside what they read: the retired keys of `configs`, the
task of an old manifest in `Manifest.from_dict`, and automatic layer names in `modeling.variables`.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from configs.data import Data

if TYPE_CHECKING:
    import tf_keras

Arrays = dict[str, np.ndarray]


def upgrade_values(values: dict[str, Any]) -> dict[str, Any]:
    """Fills in, in place, what the JSON values of an earlier release's checkpoint lack."""
    settings = values["params"]
    # A release that lacked these settings trained as these values do.
    settings["input"].setdefault("tile", "off")
    settings["input"].setdefault("antialias", False)
    settings["train"]["checkpoint"].setdefault("start_classes", {})

    values.setdefault("choice", None)  # `auto` then resumes with the resolved settings

    lineage = values.setdefault("lineage", {"ancestors": [], "version": 1})
    if "hold_out" not in lineage:  # it was a setting
        lineage["hold_out"] = hold_out_rule(Data(**settings["data"]))

    # `--minutes` timed a run's own first steps, at a constant rate. This run stopped among them.
    if not isinstance(settings["train"]["total_steps"], int):
        settings["train"]["learning_rate"]["held_steps"] = values["progress"]["step"]

    for key, state in values["hooks"].items():
        if "own" not in state:  # a hook could store its state in a form of its own
            values["hooks"][key] = {"own": state, "when": {}}
    guard = values["hooks"].get("NonFiniteGuard", {}).get("own", {})
    if "rewinds" in guard:
        guard["rollbacks"] = guard.pop("rewinds")
    return values


def hold_out_rule(data: Data) -> str:
    """Images are held out by content, unless these are the settings of a run that did otherwise."""
    return "position" if data.hold_out == "position" else "content"


def retired_settings(values: dict[str, Any]) -> dict[str, Any]:
    """The retired keys that a resumed run keeps, so that its params.yaml still repeats it."""
    kept = {}
    if held_steps := values["params"]["train"]["learning_rate"].get("held_steps"):
        kept["train.learning_rate.held_steps"] = held_steps
    if values["lineage"]["hold_out"] == "position":
        kept["data.hold_out"] = "position"
    return kept


def is_format_1(arrays: Arrays) -> bool:
    return "optimizer/0" in arrays


def upgrade_format_1(
    arrays: Arrays,
    values: dict[str, Any],
    network: "tf_keras.Model",
    slot_names: list[str],
    hook_keys: dict[str, str],
) -> Arrays:
    """Returns the arrays under today's names, and renames the hooks in `values` in place.

    Format 1 named optimizer slots by position, hooks by class, and some layers as Keras numbered
    them. `hook_keys` has each hook's state key by its numbered class name.
    """
    from modeling.variables import with_current_names

    progress = values["progress"]
    progress["waiting_hooks"] = [hook_keys.get(old, old) for old in progress["waiting_hooks"]]
    values["hooks"] = {hook_keys.get(old, old): state for old, state in values["hooks"].items()}
    slots = {f"optimizer/{index}": f"optimizer/{name}" for index, name in enumerate(slot_names)}

    def renamed(name: str) -> str:
        if not name.startswith("hooks/"):
            return slots.get(name, name)
        _, old, variable = name.split("/", 2)
        return f"hooks/{hook_keys.get(old, old)}/{variable}"

    for group in ("network/", "hooks/MovingAverage/"):
        arrays = with_current_names(arrays, network, group)
    return {renamed(name): array for name, array in arrays.items()}


def is_first_report(page: Path) -> bool:
    """The first release kept no record of its outputs, so its report is known by its title."""
    return b": report</title>" in page.read_bytes()

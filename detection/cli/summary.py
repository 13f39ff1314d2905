"""What `detection train` says at its end: which model it kept, and what to type next."""

import shlex
from typing import TYPE_CHECKING

from configs import recipes
from detection import settings, terminal

if TYPE_CHECKING:
    from detection.training.train import Run

_NOISE = 0.01  # a change by less than this share of a metric's value is no trend


def closing_summary(run: "Run") -> str:
    folder = str(run.model_dir)
    metric = next((each.metric for each in run.params.eval.keep_best), "")
    judged = "/" in metric or run.metrics.get(metric) is not None
    lines = [
        f"Stopped at step {run.last_step}: {run.stop_reason}.",
        f"{folder}/model is that of step {run.metrics['step']}, "
        f"{f'the best by {metric}' if judged else 'the last'}.",
        *(_on_training_longer(run) if judged else []),
        f"Look at {folder}/report.html. Next:",
        _command(*_next_command(run)),
    ]
    return "\n".join(lines)


def _on_training_longer(run: "Run") -> list[str]:
    """Compares the last evaluation with the best of those in the first four fifths of the run."""
    best, folder = run.params.eval.keep_best[0], str(run.model_dir)
    split, _, metric = best.metric.rpartition("/")
    sign, name = (1 if best.mode == "max" else -1), best.metric if split else f"Validation {metric}"
    records = (each for each in run.history if each["split"] == (split or "val"))
    scores = {each["step"]: each[metric] for each in records if each.get(metric) is not None}
    earlier = [step for step in scores if 0 < step <= 0.8 * run.last_step]
    steps = 2 * max(run.last_step, int(run.params.train.total_steps))
    longer = _command(
        *("train", "--config", f"{folder}/params.yaml", "--model_dir", folder),
        *("--set", f"train.total_steps={steps}"),
    )
    if not earlier:
        return [f"{name} was measured too rarely to show a trend. To train longer:", longer]
    before, last = max(earlier, key=lambda step: sign * scores[step]), max(scores)
    figures = f"{scores[before]:.3f} at step {before}, {scores[last]:.3f} at step {last}"
    if sign * (scores[last] - scores[before]) <= _NOISE * abs(scores[before]):
        return [f"{name} had levelled off: {figures}. More labelled images may help."]
    trend = "rising" if sign > 0 else "falling"
    return [f"{name} was still {trend}: {figures}. To train longer:", longer]


def _next_command(run: "Run") -> list[str]:
    folder, data = str(run.model_dir), run.params.data.paths
    command = ["eval", folder, *(word for each in data for word in ("--data", each))]
    if terminal.ap_prefixes(run.metrics):
        images = "IMAGE_OR_FOLDER" if data else f"{folder}/demo_data/val"
        command = ["predict", folder, images, "--out", "detected"]
    elif not data and settings.task_of(run.params):
        command += ["--data", f"{folder}/demo_data"]
    return command + (["--trust"] if recipes.class_settings(run.params.as_dict()) else [])


def _command(*words: str) -> str:
    return f"  {shlex.join(['detection', *words])}"

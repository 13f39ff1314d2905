"""Chooses the model: keeps the best ones, and stops the run when it has nothing more to gain."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from configs import training
from dataloader.records import in_bulk
from detection.hooks.base import Hook
from detection.hooks.evaluate import Evaluate
from detection.hooks.triggers import NewBest, NoGain
from detection.storage import files
from detection.storage.run_folder import METRICS, PREDICTIONS, SHOWN
from detection.training.executor import Executor
from modeling.variables import weights_of
from modeling.weights import model_folder


class KeepBest(Hook):
    """Writes `best/`, `model/`, `last/`, and the metrics and predictions of `model/`.

    A new best is written to `best/`, then a checkpoint that names it, and only then does it
    replace anything. Wherever a crash comes, the checkpoint finds the models that it names.
    """

    at_start = True

    def __init__(
        self,
        criteria: Sequence[training.Best],
        evaluate: Evaluate,
        manifest: model_folder.Manifest,
    ) -> None:
        super().__init__()
        self._criteria, self._evaluate, self._manifest = criteria, evaluate, manifest
        # For each criterion: the state of its smoothing, and its best as [merit, step], best first.
        self.state = {
            "step": None,
            "followed": [{} for _ in criteria],
            "ranks": [[] for _ in criteria],
        }

    def begin(self, executor: Executor) -> None:
        for ranks in self.state["ranks"]:  # `--resume_from` may go back before a model was dropped
            ranks[:] = [each for each in ranks if self._kept(executor, each[1]).exists()]
        executor.pinned_step = self._best_step
        (executor.folder.last / METRICS).unlink(missing_ok=True)  # it marks a finished run
        self._publish(executor)

    def is_due(self, executor: Executor) -> bool:
        return bool(executor.progress.metrics) and self.state["step"] != executor.progress.step

    def run(self, executor: Executor) -> None:
        step, followed, ranked = executor.progress.step, [], []
        lists = zip(self._criteria, self.state["followed"], self.state["ranks"], strict=True)
        for criterion, state, ranks in lists:
            metric = NewBest(criterion.metric, criterion.mode, smoothing=criterion.smoothing)
            metric.state = dict(state)
            entry = (
                [[metric.sign * metric.value, step]] if metric.observe(executor.progress) else []
            )
            followed.append(metric.state)
            ranked.append(sorted(ranks + entry, reverse=True)[: criterion.keep])
        is_kept = any(each == step for ranks in ranked for _, each in ranks)
        if is_kept:
            self._write(executor, self._kept(executor, step))
        self.state = {"step": step, "followed": followed, "ranks": ranked}
        if is_kept:
            executor.save()
            executor.pinned_step = self._best_step
            self._publish(executor)

    def end(self, executor: Executor) -> None:
        if self.is_due(executor):
            self.run(executor)
        executor.save()
        content = self._content(executor)
        if self._best_step is None:
            self._publish_files(executor, content)
        else:
            self._publish(executor)
        for name, data in content.items():
            files.write(executor.folder.last / name, data)

    @property
    def _best_step(self) -> int | None:
        first = self.state["ranks"][0] if self.state["ranks"] else []
        return first[0][1] if first else None

    def _kept(self, executor: Executor, step: int) -> Path:
        return executor.folder.best / f"step-{step:08}"

    def _write(self, executor: Executor, folder: Path) -> None:
        for name, data in self._content(executor).items():
            files.write(folder / name, data)

    def _content(self, executor: Executor) -> dict[str, bytes]:
        """The model as it is now, with its predictions and, last, its metrics."""
        with executor.final_weights():
            weights = weights_of(executor.model.network)
        evaluation = self._evaluate.of_this_step(executor)
        with in_bulk():
            manifest = replace(self._manifest, min_score=evaluation.best_threshold)
        content = model_folder.files(weights, executor.params, manifest)
        if evaluation.shown:
            content[SHOWN] = files.to_json(evaluation.shown).encode()
        if evaluation.predictions is not None:
            content[PREDICTIONS] = files.to_json(evaluation.predictions).encode()
        metrics = executor.progress.metrics.get("val", {}) | {"step": executor.progress.step}
        return content | {METRICS: files.to_json(metrics | _speed(executor), indent=2).encode()}

    def _publish(self, executor: Executor) -> None:
        """Makes the run's folder agree with the state."""
        if self._best_step is not None:
            best = self._kept(executor, self._best_step)
            names = (
                model_folder.WEIGHTS,
                model_folder.SETTINGS,
                model_folder.MANIFEST,
                PREDICTIONS,
                SHOWN,
            )
            content = {name: (best / name).read_bytes() for name in names if (best / name).exists()}
            metrics = executor.folder.metrics(best) | _speed(executor)
            self._publish_files(executor, content | {METRICS: files.to_json(metrics, 2).encode()})
        wanted = {self._kept(executor, step) for ranks in self.state["ranks"] for _, step in ranks}
        for folder in set(executor.folder.best.glob("step-*")) - wanted:
            shutil.rmtree(folder)

    def _publish_files(self, executor: Executor, content: dict[str, bytes]) -> None:
        for name, data in content.items():
            folder = (
                executor.folder.path
                if name in (METRICS, PREDICTIONS, SHOWN)
                else executor.folder.model
            )
            if not (folder / name).exists() or (folder / name).read_bytes() != data:
                files.write(folder / name, data)


class EarlyStopping(Hook):
    at_start = True

    def __init__(self, criterion: training.Best, settings: training.EarlyStopping) -> None:
        self._settings = settings
        self._metric = NoGain(
            settings.patience,
            criterion.metric,
            criterion.mode,
            smoothing=criterion.smoothing,
            min_delta=settings.min_delta,
        )
        super().__init__(self._metric)

    def is_due(self, executor: Executor) -> bool:
        return self._metric.observe(executor.progress) and not executor.done

    def run(self, executor: Executor) -> None:
        metric, target = self._metric, self._settings.target
        if target is not None and metric.sign * (metric.value - target) >= 0:
            executor.stop(f"{metric.metric} reached its target of {target:g}")
        elif metric.fires(executor.progress):
            executor.stop(
                f"{metric.metric} did not improve in {self._settings.patience} evaluations"
            )


def _speed(executor: Executor) -> dict[str, Any]:
    progress = executor.progress
    return {
        "train_seconds": round(progress.seconds, 3),
        "images_per_second": round(progress.position / (progress.step_seconds or 1), 3),
    }

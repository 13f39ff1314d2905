"""`detection.train`: from settings and a folder of labelled images to a trained model."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from configs.data import Place, Places, is_url
from configs.errors import InputError, log
from configs.recipes import Overrides
from configs.schema import Params
from dataloader import demo
from dataloader.reading import tfrecord_index
from detection import settings, terminal
from detection.data import splits
from detection.data.provenance import Provenance
from detection.data.splits import Lineage, Splits
from detection.devices.cluster import Cluster
from detection.inference import loading
from detection.labelling import teacher as teaching
from detection.reporting import report
from detection.storage import files
from detection.storage.checkpoints import State
from detection.storage.run_folder import PSEUDO_LABELS, RunFolder
from detection.training import resuming
from modeling.weights import model_folder

if TYPE_CHECKING:
    from detection.training.hooks import Hook


@dataclass(frozen=True)
class Run:
    """A finished run, as `train` returns it. It serves wherever a model or its folder does."""

    model_dir: Path | str  # a string only if it is a URL
    params: Params  # the settings, with every `auto` resolved
    metrics: dict[str, Any]  # the metrics of `model/`, as in `metrics.json`
    last_step: int
    stop_reason: str
    history: Sequence[dict[str, Any]] = field(default=(), repr=False)  # as in `metrics.jsonl`
    is_agreement: bool = False  # whether the validation labels are a model's, and AP no accuracy

    def __fspath__(self) -> str:
        return str(self.model_dir)

    def __repr__(self) -> str:
        shown = [key for key in ("AP", "AP50") if self.metrics.get(key) is not None]
        figures = "".join(f", {key}={self.metrics[key]:.3f}" for key in shown)
        return f"Run({str(self.model_dir)!r}, last_step={self.last_step}{figures})"


def train(
    params: settings.Recipe,
    data: Places | None = None,
    model_dir: Place | None = None,
    *,
    val_data: Place | None = None,
    images: Place | None = None,
    minutes: float | None = None,
    resume_from: str | None = None,
    hooks: "Sequence[Hook]" = (),
    teacher: loading.AnyModel | None = None,
    unlabelled: Place | None = None,
    trust: bool = False,
    epochs: float | None = None,
    batch_size: int | None = None,
    size: loading.Size = None,
    fold: str | None = None,
    overrides: Overrides = (),
) -> Run:
    """Trains, evaluates and saves a model; or resumes the run that `model_dir` holds.

    `params` is any recipe that `load_params` takes, and `overrides` are its `--set`. The other
    arguments are the flags of `detection train`, and override both.
    `hooks` run after each step's evaluation, and before the run is saved.
    """
    terminal.show_messages()
    flags = settings.shortcuts(minutes, epochs, batch_size, size, fold)
    params = settings.load_params(settings.load_params(params, overrides), flags)
    place = loading.place_of(teacher) if teacher else None
    params = settings.with_arguments(params, data, val_data, images, model_dir, place, unlabelled)
    cluster = Cluster.from_params(params)
    teaching.check(params, settings.task_of(params))
    with RunFolder.for_worker(params, cluster.is_chief) as folder, cluster.reporting_lost_workers():
        checkpoint = _join(params, folder, cluster, resume_from)

        # The data is read before TensorFlow loads, so that bad input fails at once.
        labelled = _read_data(params, folder, cluster, checkpoint)

        from detection.devices import hardware
        from detection.training.assembly import build_executor
        from detection.training.resolve import resolve

        for problem in hardware.gpu_problems(params):
            log.warning("%s", problem)
        dataset = _with_teacher(labelled, params, folder, cluster, bool(checkpoint), trust)

        # The data and the machine decide the remaining settings, which then do not change.
        run = resolve(params, dataset.all, cluster, checkpoint, model_dir=folder.name, trust=trust)
        if checkpoint and not resuming.has_work_left(run, checkpoint, folder, cluster):
            return _finish(run.params, checkpoint.values["progress"], dataset, folder, cluster)

        # The executor trains the model on batches of that data.
        executor = build_executor(run, folder, cluster, checkpoint, hooks)
        if checkpoint:
            resuming.set_aside_later_work(folder, checkpoint.step, keep_copy=bool(resume_from))
        del checkpoint  # it holds a copy of every weight
        if cluster.is_chief:
            _begin(run.params, dataset, folder)
        executor.run()

        # Its hooks have left the models and their metrics in the folder.
        return _finish(
            run.params, vars(executor.progress), dataset, folder, cluster, has_trained=True
        )


class _Dataset(NamedTuple):
    """A run's images. A model with examples of its own has None."""

    labelled: Splits | None  # as they were read, which is what the report shows
    all: Splits | None  # with those that a teacher has labelled
    pseudo_labels: teaching.PseudoLabels | None = None


def _join(
    params: Params, folder: RunFolder, cluster: Cluster, resume_from: str | None
) -> State | None:
    """Waits for the other workers, and returns the checkpoint that all of them resume from."""
    checkpoint = resuming.pick(folder, resume_from) if cluster.is_chief else None
    cluster.join(params)
    folder.name = cluster.broadcast(folder.name)
    return resuming.broadcast(checkpoint, cluster)


def _read_data(
    params: Params, folder: RunFolder, cluster: Cluster, checkpoint: State | None
) -> Splits | None:
    if not (task := settings.task_of(params)):
        return None
    if checkpoint:
        lineage = Lineage.from_checkpoint(checkpoint.values)
    else:
        lineage = Lineage.for_new_run(params, _ancestors(params) if cluster.is_chief else ())
        lineage = Lineage.from_dict(cluster.broadcast(lineage.as_dict()))
    paths = params.data.paths or demo.draw(folder.demo_data, fields=task.fields)
    with tfrecord_index.made_by(partial(cluster.map, params)):
        return splits.read(params, paths, task, lineage)


def _ancestors(params: Params) -> list[Provenance]:
    """What the starting model and the teacher of a new run have trained on."""
    ancestors = []
    if (path := params.train.checkpoint.path) and (start := model_folder.find(path)):
        ancestors.append(Provenance.from_model(start))
    if params.teacher.path:
        ancestors.append(loading.training_of(params.teacher.path).provenance)
    return ancestors


def _with_teacher(
    labelled: Splits | None,
    params: Params,
    folder: RunFolder,
    cluster: Cluster,
    is_resumed: bool,
    trust: bool,
) -> _Dataset:
    if not (labelled and params.teacher.path and (task := settings.task_of(params))):
        return _Dataset(labelled, labelled)
    from detection.devices import hardware

    hardware.claim_devices(params)
    labels = teaching.pseudo_labels(labelled, params, folder, cluster, is_resumed, trust)
    joined = teaching.with_pseudo_labels(labelled, labels, params, task, folder)
    return _Dataset(replace(labelled, evaluated=joined.evaluated), joined, labels)


def _begin(params: Params, dataset: _Dataset, folder: RunFolder) -> None:
    """Writes what is needed to resume, repeat or report on a run that never finishes."""
    folder.write_params(params)
    if dataset.pseudo_labels:
        files.write(folder.path / PSEUDO_LABELS, files.to_json(dataset.pseudo_labels).encode())
    report.begin(folder, params, dataset.labelled)


def _finish(
    params: Params,
    progress: dict[str, Any],
    dataset: _Dataset,
    folder: RunFolder,
    cluster: Cluster,
    has_trained: bool = False,
) -> Run:
    """Writes the report, unless the run had finished before and has its final one."""
    if cluster.is_chief and (has_trained or not report.is_final(folder)):
        try:
            report.write(folder, dataset.labelled)
        except InputError as error:
            log.warning("The report was not written. `detection report` says: %s", error)
        except Exception as error:  # the model is saved, and that matters more
            log.warning("The report could not be written: %r", error)
        folder.flush()
    model_dir = folder.name if is_url(folder.name) else Path(folder.name)
    metrics = cluster.broadcast(folder.metrics())
    reason = progress["stop_reason"] or "the schedule ended"
    is_agreement = bool(dataset.labelled and dataset.labelled.is_agreement)
    return Run(model_dir, params, metrics, progress["step"], reason, folder.history(), is_agreement)

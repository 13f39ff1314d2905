"""`detection check`: tries a model on one batch, and says in its author's terms what is wrong."""

import os
import tempfile
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import tensorflow as tf
import tf_keras

from configs.data import Places
from configs.errors import InputError, some_of
from configs.schema import Params
from dataloader import demo
from dataloader.pipeline import Pipeline
from detection import settings, terminal
from detection.data import splits
from detection.devices.cluster import Cluster
from detection.evaluation import sources
from detection.inference import eval_step
from detection.inference.predictor import open_model
from detection.storage import files
from detection.training.resolve import resolve
from detection.training.train_step import TrainStep
from detection_fields import fields
from modeling.base_model import PREDICT, TRAIN, Model, Tensors, task_of
from modeling.metrics.coco_evaluator import CocoEvaluator
from modeling.metrics.evaluator import Metrics
from modeling.variables import weights_of
from modeling.weights import model_folder

_STEPS, _CHECK_EVERY = 300, 10
_PREDICTION_KEYS = ("images", "image_size", "scale")
_NOT_LOSSES = ("gradient_norm", "learning_rate", "l2_regularization_loss")
_ENOUGH_AP50 = 0.5
_PYRAMID = ("backbone/", "fpn/", "neck/")


@dataclass(frozen=True)
class Finding:
    """The outcome of one check of a model."""

    check: str
    fault: str | None  # None if it passed

    def __str__(self) -> str:
        if self.fault is None:
            return f"ok      {self.check}"
        return f"FAILED  {self.check}: {self.fault}"


def check(params: settings.Recipe, data: Places | None = None) -> list[Finding]:
    """The checks of `detection check` that the model fails; none if all is well."""
    return [finding for finding in findings(params, data) if finding.fault is not None]


def findings(params: settings.Recipe, data: Places | None = None) -> Iterator[Finding]:
    """The later checks are left out if one of the first two fails."""
    terminal.show_messages()
    with tempfile.TemporaryDirectory() as scratch:
        model_checks = _Checks(*_prepared(settings.load_params(params), data, Path(scratch)))
        for index, (name, action) in enumerate(model_checks.checks().items()):
            try:
                fault = action()
            except Exception as error:  # the author's code may raise anything
                fault = _explained(error)
            yield Finding(name, fault)
            if fault and index < 2:
                return


class _Checks:
    """The checks of one model, in order. Each returns what is wrong, or None."""

    def __init__(self, params: Params, source: sources.Source) -> None:
        self._params, self._source = params, source
        self._on_images = bool(task := source.manifest.task)
        declared = task.fields if task else ()
        self._own_fields = [fields.find(name, task) for name in declared if ":" in name]
        pipeline = Pipeline(source.train)
        with pipeline.reporting_faults():
            self._batch: Tensors = next(iter(pipeline.evaluation(2)))
        self._batch["row"] = tf.maximum(self._batch["row"], 0)  # a single example is repeated
        self._differentiate = tf.function(self._losses_and_gradients, autograph=False)

    def checks(self) -> dict[str, Callable[[], str | None]]:
        empty = {"images with no object give a finite loss": self.empty_images}
        own = {"it predicts and scores its own fields": self.own_fields}
        return {
            "it builds": self.builds,
            "it gives a finite total_loss": self.loss,
            "every variable gets a gradient": self.gradients,
            **(empty if self._on_images else {}),
            **(own if self._own_fields else {}),
            "XLA can compile it": self.xla,
            "it can overfit one batch": self.overfitting,
            "saving and loading keeps its outputs": self.saving,
        }

    def builds(self) -> None:
        self._model = model = settings.model_class(self._params.type)(self._params)
        model.make_restore_checkpoint_fn()(model.network)
        weights_of(model.network)  # refuses two variables of one name
        for layer in model.network.submodules:  # or the statistics would lag behind so short a run
            if isinstance(layer, tf_keras.layers.BatchNormalization):
                layer.momentum = min(layer.momentum, 0.8)
        self._step = TrainStep(model, tf.distribute.get_strategy())
        self._predict = tf.function(self._prediction_of(model), autograph=False)

    def loss(self) -> str | None:
        return _not_finite(self._differentiate(self._batch)[0], "on ordinary examples")

    def gradients(self) -> str | None:
        gradients, faults = self._differentiate(self._batch)[1], []
        # A model may use one pyramid level, and leave the layers that make the others unused.
        in_use = tuple(part for part in _PYRAMID if any(n.startswith(part) for n in gradients))
        trained = (variable.name for variable in self._step.freezer.trained)
        unused = (name for name in trained if name not in gradients)
        if faulty := [name for name in unused if not name.startswith(in_use)]:
            faults.append(
                f"total_loss does not depend on {some_of(faulty, 4)}. Use them or remove them, and "
                "look for a stop_gradient, an argmax or NumPy on the way."
            )
        if self._untracked:
            faults.append(
                f"{some_of(self._untracked, 4)} are no part of the network that build_model "
                "returns, so they would be neither trained nor saved."
            )
        return " ".join(faults) or _not_finite(gradients, "as a gradient")

    def empty_images(self) -> str | None:
        label_keys = self._batch.keys() - _PREDICTION_KEYS
        labels = {key: tf.zeros_like(self._batch[key]) for key in label_keys}
        losses, gradients = self._differentiate(self._batch | labels)
        advice = "Divide by at least 1, and keep padding boxes away from logarithms and divisions"
        fault = _not_finite(losses, f"there. {advice}")
        return fault or _not_finite(gradients, f"as a gradient. {advice}")

    def own_fields(self) -> str | None:
        """A field that the outputs or the evaluator lack would be left out without an error."""
        outputs = self._predict(self._batch)
        for field in self._own_fields:
            shape = [*outputs["scores"].shape, *field.shape]
            if field.name not in outputs or outputs[field.name].shape != shape:
                return (
                    f"post_processing must return `{field.name}`, here of shape {shape}. Gather it "
                    "by the `indices` that nms.detect returns."
                )
        evaluator, task = self._model.eval_metrics(), task_of(self._model)
        scored = evaluator.task if isinstance(evaluator, CocoEvaluator) else task
        if set(task.fields) - set(scored.fields) or scored.options != task.options:
            return "eval_metrics must return CocoEvaluator(task=self.task(self.params))."
        return None

    def xla(self) -> str | None:
        for name, step in (
            ("training", self._losses_and_gradients),
            ("prediction", self._prediction_of(self._model)),
        ):
            compiled = tf.function(step, autograph=False, jit_compile=True)
            try:
                compiled.experimental_get_compiler_ir(self._batch)(stage="hlo")
            except (ValueError, tf.errors.OpError) as error:
                reason = " ".join(str(error).split())[:400]
                return (
                    f"{name} would not run on a GPU or TPU with enable_xla. Keep every shape "
                    f"independent of the values, and call no Python. XLA says: {reason}"
                )
        return None

    def overfitting(self) -> str | None:
        """The loss must halve; and a detector must then find the batch's objects."""
        seeds = self._batch["seed"] + 2 * tf.range(_STEPS)[:, None, None]  # or dropout is learnt
        data = tf.data.Dataset.from_tensors(self._batch).repeat()
        data = tf.data.Dataset.zip(data, tf.data.Dataset.from_tensor_slices({"seed": seeds}))
        batches, metrics = iter(data.map(_merged)), {}
        first = last = self._step(batches).values
        for step in range(2, _STEPS + 1):
            last = self._step(batches).values
            if step % _CHECK_EVERY == 0 and _has_halved("total_loss", first, last):
                metrics = self._metrics()
                if (metrics.get("AP50") or 0) >= _ENOUGH_AP50 or "AP50" not in metrics:
                    return None
        names = [name for name in first if name not in _NOT_LOSSES]
        losses = ", ".join(f"{name} from {first[name]:.3g} to {last[name]:.3g}" for name in names)
        fault = f"in {_STEPS} steps the losses went: {losses}."
        if metrics:
            fault += f" AP50 on the same images is {metrics['AP50'] or 0:.2f}."
        if stuck := [name for name in names if not _has_halved(name, first, last)]:
            fault += f" {some_of(stuck)} did not halve: check the targets and the loss's weight,"
            fault += " and train.learning_rate.init_learning_rate."
        if metrics:
            fault += " post_processing must give boxes as y0 x0 y1 x1 in pixels of the input, and"
            fault += " classes from 1."
        return fault

    def saving(self) -> str | None:
        model = self._model
        content = model_folder.files(weights_of(model.network), model.params, self._source.manifest)
        with tempfile.TemporaryDirectory() as folder:
            for name, data in content.items():
                files.write(Path(folder, name), data)
            loaded = open_model(folder, trust=True)[0]
        ours, again = self._predict(self._batch), self._predict(self._batch)
        theirs = tf.function(self._prediction_of(loaded), autograph=False)(self._batch)
        changed = [
            key
            for key, value in ours.items()
            if not (_same(value, again[key]) and _same(value, theirs[key]))
        ]
        if changed:
            return (
                f"{some_of(changed)} differ. Keep all state in variables of the network, and use "
                "no randomness outside the mode `train`."
            )
        return None

    def _losses_and_gradients(self, batch: Tensors) -> tuple[Tensors, Tensors]:
        model, trained = self._model, self._step.freezer.trained
        with tf.GradientTape() as tape:
            losses = model.build_loss_fn()(batch, model.model_outputs(batch, TRAIN))
        if not isinstance(losses, dict) or "total_loss" not in losses:
            gave = list(losses) if isinstance(losses, dict) else "no dictionary"
            raise InputError(f"the loss function gave {gave}. It must give one with total_loss.")
        owned = {id(variable) for variable in model.network.variables}
        watched = tape.watched_variables()
        self._untracked = [variable.name for variable in watched if id(variable) not in owned]
        pairs = zip(trained, tape.gradient(losses["total_loss"], trained), strict=True)
        return losses, {
            variable.name: tf.convert_to_tensor(gradient)
            for variable, gradient in pairs
            if gradient is not None
        }

    def _prediction_of(self, model: Model) -> Callable[[Tensors], Tensors]:
        def predict(batch: Tensors) -> Tensors:
            if self._on_images:  # `predict` and exports have no labels
                batch = {key: batch[key] for key in _PREDICTION_KEYS}
            return model.post_processing(batch, model.model_outputs(batch, PREDICT))[1]

        return predict

    def _metrics(self) -> Metrics:
        """A detector's, on the batch; empty for any other model."""
        try:
            evaluator = self._model.eval_metrics()
        except NotImplementedError:
            return {}
        if not isinstance(evaluator, CocoEvaluator) or not self._on_images:
            return {}
        evaluator.reset(self._source.train.truth())  # type: ignore[arg-type]
        outputs = self._predict(self._batch)
        evaluator.update(*tf.nest.map_structure(np.asarray, (self._batch, outputs)))
        return evaluator.result()


def _prepared(params: Params, data: Places | None, scratch: Path) -> tuple[Params, sources.Source]:
    """The recipe's own model, weights and optimizer, on one device and at its full rate."""
    params = params.with_asked(None)  # `auto` makes no choice here
    params = settings.with_arguments(params, data).replace({
        "strategy_type": "off",
        "enable_xla": False,
        "architecture.precision": "float32",
        "train.batch_size": 2,
        "train.accumulate_steps": 1,
        "train.iterations_per_loop": 1,
        "train.total_steps": _STEPS,
        "train.unfreeze": [],
        "train.learning_rate.type": "constant",
        "train.learning_rate.warmup_steps": _CHECK_EVERY,
    })  # fmt: skip
    labelled = None
    if task := settings.task_of(params):
        if not params.data.path:
            drawn = {"input.classes": "auto", "architecture.num_classes": "auto", "data": {}}
            drawn |= {"input.output_size": "auto", "eval.val_json_file": ""}
            params = params.replace(drawn)
        path = params.data.paths or demo.draw(
            scratch, images={"train": 12, "val": 6}, fields=task.fields
        )
        try:
            labelled = splits.read(params, path, task)
        except InputError as error:
            if params.data.path:
                raise
            raise InputError(
                f"The demo set does not suit this model: give --data. {error}"
            ) from None
    run = resolve(params, labelled, Cluster())
    if not (labelled and (task := settings.task_of(run.params))):
        return run.params, run.source
    # The batch is all the data there is, so that it is scored alone.
    with_objects = [record for record in labelled.train.records if record.objects]
    two = labelled.train.with_records(with_objects[:2])
    return run.params, replace(
        run.source, train=eval_step.evaluation_examples(two, run.params, task)
    )


def _has_halved(name: str, first: dict[str, float], last: dict[str, float]) -> bool:
    return last[name] <= first[name] - abs(first[name]) / 2


@tf.autograph.experimental.do_not_convert
def _merged(batch: Tensors, changes: Tensors) -> Tensors:
    return batch | changes


def _not_finite(named: Tensors, where: str) -> str | None:
    bad = [name for name, value in named.items() if not np.isfinite(value).all()]
    return f"{some_of(bad, 4)}: NaN or infinite {where}." if bad else None


def _same(a: tf.Tensor, b: tf.Tensor) -> bool:
    return bool(np.allclose(a, b, atol=1e-4) if a.dtype.is_floating else np.array_equal(a, b))


def _explained(error: Exception) -> str:
    """An exception in one line, with the last line of the user's files in its traceback."""
    if isinstance(error, InputError):
        return str(error)
    ours = [
        str(Path(__file__).parents[2] / package)
        for package in ("detection", "modeling", "dataloader")
    ]
    libraries = (*ours, str(Path(tf.__file__).parents[1]), os.path.dirname(os.__file__), "<")
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(libraries)]
    place = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
    advice = ""
    if isinstance(error, tf.errors.OperatorNotAllowedInGraphError):
        advice = "Steps are traced without AutoGraph: use tf.where or tf.cond on tensors. "
    return f"{advice}{type(error).__name__}{place}: {' '.join(str(error).split())[:600]}"

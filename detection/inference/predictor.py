"""A trained model, ready to detect and to be evaluated."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from configs.errors import InputError
from configs.schema import Params
from dataloader import pixels, resize
from dataloader.pipeline import Pipeline
from detection import settings
from detection.devices import hardware
from detection.inference import eval_step
from detection.inference.detector import Detector
from detection.inference.eval_step import EvalStep
from detection_fields import detections
from detection_fields.detections import Detections
from detection_fields.records import Split
from modeling.base_backbone import backbone_class, known_backbones
from modeling.base_model import PREDICT, Model, Tensors, task_of
from modeling.metrics.evaluator import Evaluation
from modeling.variables import (
    describe_mismatches,
    variables_by_name,
    weights_of,
    with_current_names,
)
from modeling.weights import model_folder, published
from modeling.weights.model_folder import Manifest, ModelFolder


class Predictor(Detector):
    """A `Detector` that runs a `Model`, which is its `model`, in TensorFlow."""

    def __init__(self, model: Model, category_ids: dict[str, int | str]) -> None:
        settings = model.params.input
        super().__init__(category_ids, task=task_of(model), pixel_format=settings.pixel_format)
        self.model, self.params, self.renames = model, model.params, settings.renames
        self.input_size, self.tile_size = settings.size, settings.tile_size
        self.crowds_as_objects = settings.crowds_as_objects
        self.batch_size = model.params.eval.batch_size
        any_image = tf.TensorSpec([None, None, self.task.image.channels], self.task.image.dtype)
        self._fit = tf.function(
            lambda image: resize.fit(image, settings), [any_image], autograph=False
        )
        self._on_device = tf.function(self.on_device, autograph=False)

    def detect(self, batch: Sequence[np.ndarray], min_score: float) -> Iterable[Detections]:
        fitted = [self._fit(pixels.for_network(image, self.pixel_format)) for image in batch]
        if len(batch) > 1:  # so that there are two graphs at most
            fitted += fitted[-1:] * (self.batch_size - len(batch))
        with hardware.full_float32():
            tensors = self._on_device(fitted)
        inputs, outputs = tf.nest.map_structure(
            lambda tensor: tensor.numpy()[: len(batch)], tensors
        )
        categories = list(self.manifest.category_ids.items())
        return detections.unbatch(inputs, outputs, categories, min_score, self.task)

    def as_model(self) -> ModelFolder:
        stored = model_folder.find(self.origin) if self.origin else None
        return _InMemory(stored.path if stored else Path("model"), self.manifest, self)

    def evaluate_split(self, split: Split) -> Evaluation:
        # As validation does during training, with the model's own evaluator.
        if self.agnostic_iou is not None:
            return super().evaluate_split(split)
        split = self.in_our_classes(split)
        pipeline = Pipeline(eval_step.evaluation_examples(split, self.params, self.task))
        with hardware.full_float32():
            return EvalStep(self.model, tf.distribute.get_strategy()).evaluate(pipeline)

    def on_device(self, fitted: list[Tensors]) -> tuple[Tensors, Tensors]:
        """The images' sizes and scales, and their detections in the pixels of the model's input."""
        inputs = tf.nest.map_structure(lambda *tensors: tf.stack(tensors), *fitted)
        return {key: inputs[key] for key in ("image_size", "scale")}, self.detections_of(inputs)

    def detections_of(self, inputs: Tensors) -> Tensors:
        _, outputs = self.model.post_processing(inputs, self.model.model_outputs(inputs, PREDICT))
        if "num_detections" not in outputs:
            raise InputError(f"{type(self.model).__name__}.post_processing gives no detections.")
        return outputs


@dataclass(frozen=True)
class _InMemory(ModelFolder):
    predictor: Predictor

    def settings(self) -> dict[str, Any]:
        return self.predictor.params.as_dict()

    def weights(self) -> dict[str, np.ndarray]:
        return weights_of(self.predictor.model.network)


def load(path: str | os.PathLike[str], trust: bool = False, **changes: Any) -> Predictor:
    """Loads a stored model. `changes` are the further arguments of `open_model`."""
    model, manifest = open_model(path, trust, **changes)
    predictor = Predictor(model, manifest.category_ids)
    predictor.use_manifest(manifest)
    return predictor


def open_model(
    path: str | os.PathLike[str],
    trust: bool,
    precision: str | None = None,
    size: Sequence[int] = (),  # the longer side, or the height and the width
    nms_iou: float | None = None,
    agnostic_nms: bool = False,
    stored: ModelFolder | None = None,  # what `path` holds, if it has been looked up
) -> tuple[Model, Manifest]:
    stored = stored or published.require(path)
    params = settings.from_stored(stored.settings(), path, trust)
    if precision:
        params = params.replace({"architecture.precision": precision})
    if (nms_iou is not None or agnostic_nms) and not params.has_nms:
        flag = "--agnostic_nms" if agnostic_nms else "--nms_iou"
        raise InputError(f"{path} has no NMS, so {flag} would change nothing.")
    if nms_iou is not None:
        params = params.replace({"postprocess.nms_iou_threshold": nms_iou})
    if agnostic_nms:
        params = params.replace({"postprocess.class_agnostic": True})
    params = _at_size(params, size) if size else params
    stored.check_task(settings.task_of(params))
    return with_weights(params, stored.weights(), path), stored.manifest


def _at_size(params: Params, size: Sequence[int]) -> Params:
    backbone, shape = backbone_class(params), np.array(params.input.size)
    height, width = size if size[1:] else (shape * size[0] / shape.max()).round().astype(int)
    fitting = backbone.fitting_size((int(height), int(width)))
    if size[1:] and tuple(fitting) != tuple(size):
        fault = f"The backbone needs sides that are multiples of {backbone.size_divisor}"
        raise InputError(f"{fault}. Give --size {fitting[0]} {fitting[1]}.")
    changes = {"input.output_size": fitting, "input.shorter_side": None}
    for known in known_backbones(params):
        changes |= known.settings_at_other_sizes(params)
    return params.replace(changes)


def with_weights(params: Params, weights: dict[str, np.ndarray], origin: object) -> Model:
    """A trained model, on one of this machine's devices, whatever it was trained on."""
    precision = str(params.architecture.precision)
    params = params.replace({
        "architecture.precision": precision if hardware.is_fast(precision) else "float32",
        "strategy_type": "off",
        "strategy_config": {},
        "enable_xla": False,  # a model may pad for XLA, and would then differ beside a GPU
        "input.strict": False,
    })  # fmt: skip
    model = settings.model_class(params.type)(hardware.resolve(params))
    variables = variables_by_name(model.network)
    weights = with_current_names(weights, model.network)
    if faults := describe_mismatches(variables, weights):
        raise InputError(
            f"{origin}: the weights do not fit the settings: {'; '.join(faults)}. "
            "Use the files, and the model's code, as they were when it was trained."
        )
    for name, variable in variables.items():
        variable.assign(weights[name])
    return model

"""A trained model, ready to detect and to be evaluated."""

import logging
import os
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image, ImageOps

from configs.errors import InputError, some_of
from configs.schema import Params
from dataloader import datasets, resize
from dataloader.images import read_image
from dataloader.labelled_images import LabelledImages
from dataloader.pipeline import Pipeline
from dataloader.records import Split
from detection import hardware, settings
from detection.eval_step import EvalStep, Evaluation
from modeling import detections, model_folder
from modeling.base_model import PREDICT, Model, Tensors, variables_by_name
from modeling.detections import DEFAULT_MIN_SCORE, Detections

log = logging.getLogger("detection")


class Predictor:
    """What `detection.load` returns."""

    def __init__(self, model: Model, category_ids: dict[str, int | str]) -> None:
        self.model, self.params = model, model.params
        self.class_names = list(category_ids)
        self._categories = list(category_ids.items())
        any_image = tf.TensorSpec([None, None, 3], tf.uint8)
        self._detect = tf.function(self._on_device, input_signature=[any_image], autograph=False)

    def predict(
        self,
        image: str | os.PathLike[str] | np.ndarray | Image.Image,
        min_score: float = DEFAULT_MIN_SCORE,
    ) -> Detections:
        """Detects the objects in a file, a PIL image, or uint8 RGB pixels [height, width, 3]."""
        inputs, outputs = tf.nest.map_structure(np.asarray, self._detect(_pixels(image)))
        if "num_detections" not in outputs:
            raise InputError(f"{type(self.model).__name__} .post_processing gives no detections.")
        return next(detections.unbatch(inputs, outputs, self._categories, min_score))

    def evaluate(self, split: Split) -> Evaluation:
        """Classes are matched by name, and results carry the split's own ids."""
        renames, present = self.params.input.renames, split.class_counts()
        unknown = [name for name in present if name not in renames]
        if unknown and len(unknown) == len(present):
            raise InputError(
                f"The data's classes ({some_of(unknown)}) include none of the model's "
                f"({some_of(self.class_names)}). Classes are matched by name."
            )
        if unknown:
            log.warning("The model does not know, and is not scored on: %s", some_of(unknown, 10))
        pipeline = Pipeline(LabelledImages(datasets.with_classes(split, renames), self.params))
        return EvalStep(self.model, tf.distribute.get_strategy()).evaluate(pipeline)

    def _on_device(self, image: tf.Tensor) -> tuple[Tensors, Tensors]:
        inputs = {
            key: each[None] for key, each in resize.fit(image, self.params.input.size).items()
        }
        return self.model.post_processing(inputs, self.model.model_outputs(inputs, PREDICT))


def load(path: str | os.PathLike[str], trust: bool = False) -> Predictor:
    """Opens a run's folder, or the `model/` folder of one.

    A model of a user's own class runs that user's code, which takes `trust=True`.
    """
    stored = model_folder.require(path)
    tree = stored.settings()
    if not trust and not settings.is_imported(str(tree.get("type"))):
        raise InputError(
            f"{path} is a model of the class {tree.get('type')}, and opening it runs that code. "
            "If you trust it, give --trust, or trust=True."
        )
    model = with_weights(settings.from_tree(tree, stored.path), stored.weights(), stored.path)
    return Predictor(model, stored.category_ids)


def with_weights(params: Params, weights: dict[str, np.ndarray], origin: object) -> Model:
    """A trained model, on one of this machine's devices, whatever it was trained on."""
    precision = str(params.architecture.precision)
    params = params.replace({
        "architecture.precision": precision if hardware.is_fast(precision) else "float32",
        "strategy_type": "off",
        "strategy_config": {},
        "enable_xla": "auto",
        "input.strict": False,
    })  # fmt: skip
    model = settings.model_class(params.type)(hardware.resolve(params))
    variables = variables_by_name(model.network)
    ours, theirs = ({(k, tuple(v.shape)) for k, v in each.items()} for each in (variables, weights))
    if odd := sorted({name for name, _ in ours ^ theirs}):
        raise InputError(
            f"{origin}: the weights do not fit the settings, in {some_of(odd, 3)}. "
            "Use the files, and the model's code, as they were when it was trained."
        )
    for name, variable in variables.items():
        variable.assign(weights[name])
    return model


def _pixels(image: str | os.PathLike[str] | np.ndarray | Image.Image) -> np.ndarray:
    if isinstance(image, str | os.PathLike):
        return read_image(Path(image))
    if isinstance(image, Image.Image):
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I;16"):  # Pillow's conversion would clip, not scale
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return np.asarray(image.convert("RGB"))
    pixels = np.asarray(image)
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3 or not pixels.size:
        raise InputError(
            f"An image must be uint8 RGB [height, width, 3], not {pixels.dtype} {pixels.shape}."
        )
    return pixels

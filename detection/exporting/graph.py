"""The function that an exported file holds: one image of any size in, its detections out."""

from typing import Any

import tensorflow as tf

from configs.pixel_format import PixelFormat
from dataloader import resize
from dataloader.pixels import bands
from detection.predicting.predictor import Predictor
from modeling import fields
from modeling.base_model import Tensors


class Graph(tf.Module):
    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        # The variables alone: given the network, SavedModel would trace each layer by itself.
        self.weights = list(predictor.model.network.variables)
        ids = [0, *exported_ids(predictor).values()]

        def detect(images: tf.Tensor) -> Tensors:
            image = _for_network(images, predictor.pixel_format)[0]
            fitted = resize.fit(image, predictor.params.input, portable=True)
            inputs, found = predictor.on_device([fitted])
            scale, size = inputs["scale"][0], tf.cast(tf.shape(images)[1:3], tf.float32)
            outputs = {key: found[key] for key in ("scores", "num_detections")}
            for field in map(fields.of, fields.predicted(predictor.task.fields, found)):
                outputs[field.name] = field.map_back(found[field.name], scale, size, tf)
            return outputs | {"classes": tf.gather(tf.constant(ids), found["classes"])}

        dtype, count = predictor.intake.layout
        any_image = tf.TensorSpec([1, None, None, count], dtype, name="images")
        self.detect = tf.function(detect, input_signature=[any_image], autograph=False)


def _for_network(images: tf.Tensor, format_: PixelFormat | None) -> tf.Tensor:
    """What `bands.for_network` gives, as float32."""
    if format_ is None:
        return images
    stored = tf.unstack(tf.cast(images, tf.float32), axis=-1)
    inputs = format_.inputs()
    return tf.stack([bands.stretched(stored[k], (low, high), tf) for k, low, high in inputs], -1)


def exported_ids(predictor: Predictor) -> dict[str, Any]:
    """The data's own category ids; but where those are text, the classes' numbers from 1."""
    ids = predictor.manifest.category_ids
    if all(isinstance(each, int) for each in ids.values()) and len({*ids.values()}) == len(ids):
        return ids
    return {name: index + 1 for index, name in enumerate(ids)}

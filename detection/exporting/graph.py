"""The function that an exported file holds: images in, their detections out."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from configs.data import PixelFormat
from configs.errors import InputError, log
from dataloader import host_resize, pixels, resize
from detection.inference.exported import Signature
from detection.inference.predictor import Predictor
from detection_fields import fields
from modeling.base_model import PREDICT, Tensors

_RGB = [(band, 0.0, 255.0) for band in range(3)]


def signature_for(
    model: Predictor, size: Sequence[int] | None, batch: int, no_nms: bool
) -> Signature:
    params, pixels = model.params, model.pixel_format
    if no_nms and not params.has_nms:
        log.info("The model has no NMS to leave out, so the file gives its final detections.")
    elif no_nms and (further := model.task.fields[1:]):
        fault = f"The model predicts its {further[0]} for the boxes that NMS keeps"
        raise InputError(f"{fault}, so it cannot be exported with --no_nms.")
    # To the network, padding looks like the mean pixel.
    mean, padding = model.task.image.pixel_mean, [0.0] * model.intake.layout.bands
    digits = 6 if pixels and "float" in pixels.dtype else 0
    for share, (band, low, high) in zip(mean, pixels.inputs() if pixels else _RGB, strict=True):
        padding[band] = round(low + share * (high - low), digits)
    return Signature(
        batch,
        (size[0], size[1]) if size else None,
        tuple(padding) if size and params.input.keep_aspect_ratio else None,
        params.postprocess if no_nms and params.has_nms else None,
    )


def mediapipe_signature(model: Predictor, size: Sequence[int] | None) -> Signature:
    """By default the file takes the model's usual image, at the scale that the network sees."""
    usual = np.array(model.manifest.image_size or model.params.input.size, np.float32)
    height, width = size or host_resize.size_in_input(usual, model.params.input)
    return Signature(size=(int(height), int(width)), mediapipe=True)


class Graph(tf.Module):
    def __init__(self, predictor: Predictor, signature: Signature) -> None:
        super().__init__()
        # The variables alone: given the network, SavedModel would trace each layer by itself.
        self.weights = list(predictor.model.network.variables)
        outputs = _scored_boxes if signature.nms else _detections
        outputs = _for_mediapipe if signature.mediapipe else outputs

        def detect(images: tf.Tensor) -> Tensors:
            settings, scaled = predictor.params.input, _for_network(images, predictor.pixel_format)
            if signature.size:
                inputs, size = resize.fit_static(scaled, settings), tf.constant(signature.size)
            else:
                rows = range(signature.batch)
                fitted = [resize.fit(scaled[row], settings, portable=True) for row in rows]
                inputs = tf.nest.map_structure(lambda *tensors: tf.stack(tensors), *fitted)
                size = tf.shape(images)[1:3]
            return outputs(predictor, inputs, tf.cast(size, tf.float32))

        dtype, count = predictor.intake.layout
        shape = [signature.batch, *(signature.size or (None, None)), count]
        self.detect = tf.function(detect, [tf.TensorSpec(shape, dtype, "images")], autograph=False)


def _detections(predictor: Predictor, inputs: Tensors, size: tf.Tensor) -> Tensors:
    found, ids = predictor.detections_of(inputs), [0, *exported_ids(predictor).values()]
    outputs = {key: found[key] for key in ("scores", "num_detections")}
    for field in fields.for_task(fields.predicted(predictor.task, found)):
        outputs[field.name] = field.map_back(found[field.name], inputs["scale"][0], size, tf)
    return outputs | {"classes": tf.gather(tf.constant(ids), found["classes"])}


def _for_mediapipe(predictor: Predictor, inputs: Tensors, size: tf.Tensor) -> Tensors:
    found = predictor.detections_of(inputs)
    fractions = found["boxes"] / tf.tile(inputs["image_size"][0], [2])
    return {
        "location": tf.clip_by_value(fractions, 0, 1),
        "category": tf.nn.relu(tf.cast(found["classes"], tf.float32) - 1),
        "score": found["scores"],
        "count": tf.cast(found["num_detections"], tf.float32),
    }


def _scored_boxes(predictor: Predictor, inputs: Tensors, size: tf.Tensor) -> Tensors:
    """The outputs before NMS. It avoids `stack` and `gather`, which accelerators lack."""
    model = predictor.model
    boxes, scores = model.scored_boxes(inputs, model.model_outputs(inputs, PREDICT))
    y0, x0, y1, x1 = tf.split(boxes, 4, axis=-1)
    scale, limits = (tf.tile(pair[::-1], [2]) for pair in (inputs["scale"][0], size))
    boxes = tf.minimum(tf.nn.relu(tf.concat([x0, y0, x1, y1], axis=-1) / scale), limits)
    return {"boxes": boxes, "scores": scores}


def _for_network(images: tf.Tensor, format_: PixelFormat | None) -> tf.Tensor:
    """What `pixels.for_network` gives, as float32."""
    if format_ is None:
        return images
    stored = tf.unstack(tf.cast(images, tf.float32), axis=-1)
    inputs = format_.inputs()
    return tf.stack([pixels.stretched(stored[k], (low, high), tf) for k, low, high in inputs], -1)


def exported_ids(predictor: Predictor) -> dict[str, Any]:
    """The data's own category ids; but where those are text, the classes' numbers from 1."""
    ids = predictor.manifest.category_ids
    if all(isinstance(id_, int) for id_ in ids.values()) and len({*ids.values()}) == len(ids):
        return ids
    return {name: index + 1 for index, name in enumerate(ids)}

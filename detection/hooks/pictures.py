"""Draws a detector's augmented inputs, and its predictions beside the truth, in TensorBoard."""

from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from detection.hooks.base import Hook
from detection.hooks.evaluate import Evaluate
from detection.hooks.tensorboard import TensorBoard
from detection.predicting import drawing
from detection.training.executor import Executor
from modeling import detections
from modeling.metrics.evaluator import Arrays

_MIN_SCORE = 0.3


class Pictures(Hook):
    def __init__(self, board: TensorBoard, evaluate: Evaluate) -> None:
        super().__init__()
        self._board, self._evaluate = board, evaluate

    def is_due(self, executor: Executor) -> bool:
        return bool(executor.progress.metrics and executor.params.eval.num_images_to_visualize)

    def run(self, executor: Executor) -> None:
        count, names = (
            executor.params.eval.num_images_to_visualize,
            executor.params.input.class_names,
        )
        samples = self._evaluate.of_this_step(executor).samples
        with self._board.writing(executor):
            batches = executor.pipeline.training(count, executor.progress.position)
            inputs = next(batches.as_numpy_iterator())
            _write("inputs", list(_drawn(inputs, _truth(inputs), names)))
            pairs = [
                np.hstack(pair)
                for labels, outputs in samples
                if "num_detections" in outputs
                for pair in zip(
                    _drawn(labels, _truth(labels), names),
                    _drawn(labels, outputs, names, scores=True),
                    strict=True,
                )
            ]
            if pairs:
                _write("truth_and_predictions", pairs[:count])


def _write(name: str, pictures: list[np.ndarray]) -> None:
    # As one array: TensorFlow takes a list for int32, and scales that down to black.
    tf.summary.image(name, np.stack(pictures), max_outputs=len(pictures))


def _truth(labels: Arrays) -> Arrays:
    """The labels in the form of a detector's outputs."""
    count = np.full(len(labels["valid"]), labels["valid"].shape[1])
    outputs = {"scores": labels["valid"].astype(np.float32), "num_detections": count}
    masks = {"masks": labels["masks"] / 255} if "masks" in labels else {}
    return outputs | {"boxes": labels["boxes"], "classes": labels["classes"]} | masks


def _drawn(
    labels: Arrays, outputs: Arrays, names: list[str], scores: bool = False
) -> Iterator[np.ndarray]:
    count, height, width, _ = labels["images"].shape
    unscaled = {"scale": np.ones((count, 2)), "image_size": np.tile([height, width], (count, 1))}
    found = detections.unbatch(unscaled, outputs, [(name, name) for name in names], _MIN_SCORE)
    for image, each in zip(labels["images"], found, strict=True):
        yield np.asarray(drawing.draw(image, each, names, with_scores=scores))

"""An exported file, run in its own runtime."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from configs.errors import blaming
from dataloader import images
from dataloader.formats import coco
from dataloader.records import Split
from detection import terminal
from detection.exporting.formats import FORMATS
from detection.predicting.detector import Detector
from modeling import detections
from modeling.detections import Detections
from modeling.metrics.coco_evaluator import CocoEvaluator
from modeling.metrics.evaluator import Evaluation
from modeling.weights.model_folder import Manifest


class Exported(Detector):
    def __init__(self, path: Path, format_: str) -> None:
        advice = "Give a whole file from `detection export`."
        with blaming(path, advice, Exception):  # each runtime has errors of its own
            self._run, classes = FORMATS[format_].open(path)
            stored = json.loads(classes)
            manifest = Manifest.from_dict(stored, path)
            self.trained_on: dict[str, Any] = stored["trained_on"]
            super().__init__(manifest, stored["renames"], tuple(stored["input_size"]))
            self._with_masks = stored["masks"]

    def detect(self, batch: Sequence[np.ndarray], min_score: float) -> Iterable[Detections]:
        categories = list(self.manifest.category_ids.items())
        return detections.unbatch(*self._outputs(batch[0]), categories, min_score)

    def evaluate(self, split: Split) -> Evaluation:
        split = self._in_our_classes(split)
        evaluator = CocoEvaluator(self._with_masks)
        evaluator.reset(coco.to_coco(split, self._with_masks))
        for row, record in enumerate(
            terminal.counting(split.records, len(split.records), "images")
        ):
            labels, outputs = self._outputs(images.pixels_of(record))
            evaluator.update(labels | {"row": np.array([row])}, outputs)
        return Evaluation(evaluator.result(), evaluator, [])

    def _outputs(self, image: np.ndarray) -> tuple[dict[str, Any], dict[str, Any]]:
        """In the form of a model's `post_processing`."""
        outputs = self._run(np.ascontiguousarray(image[None]))
        numbers = {id_: index + 1 for index, id_ in enumerate(self.manifest.category_ids.values())}
        outputs["classes"] = np.array([[numbers.get(each, 0) for each in outputs["classes"][0]]])
        outputs["boxes"] = outputs["boxes"][..., [1, 0, 3, 2]]
        return {"image_size": np.array([image.shape[:2]]), "scale": np.ones((1, 2))}, outputs

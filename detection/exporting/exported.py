"""An exported file, run in its own runtime."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from configs import user_code
from configs.errors import blaming
from configs.pixel_format import PixelFormat
from configs.task import Task
from dataloader import images
from dataloader.formats import coco
from dataloader.records import Split
from detection import settings, terminal
from detection.exporting.formats import FORMATS
from detection.predicting.detector import Detector
from modeling import detections
from modeling.detections import Detections
from modeling.metrics.coco_evaluator import CocoEvaluator
from modeling.metrics.evaluator import Evaluation
from modeling.weights.model_folder import Manifest


class Exported(Detector):
    def __init__(self, path: Path, format_: str, trust: bool = False) -> None:
        advice = "Give a whole file from `detection export`."
        with blaming(path, advice, Exception):  # each runtime has errors of its own
            self._run, classes = FORMATS[format_].open(path)
            stored = json.loads(classes)
            manifest = Manifest.from_dict(stored, path)
            self.trained_on: dict[str, Any] = stored["trained_on"]
            self.crowds_as_objects = stored.get("crowds_as_objects", False)
            tile, pixels = stored.get("tile"), stored.get("pixels")
            sizes = tuple(stored["input_size"]), tile and tuple(tile)
            pixels = pixels and TypeAdapter(PixelFormat).validate_python(pixels)
            super().__init__(manifest, stored["renames"], *sizes, pixels)
        self._task = manifest.task or Task()
        settings.require_trust([*filter(user_code.would_run, self._task.kinds)], path, trust)

    def detect(self, batch: Sequence[np.ndarray], min_score: float) -> Iterable[Detections]:
        image, ids = batch[0], self.manifest.category_ids
        outputs = {k: v[0] for k, v in self._run(np.ascontiguousarray(image[None])).items()}
        numbers = {id_: index + 1 for index, id_ in enumerate(ids.values())}
        outputs["classes"] = np.array([numbers.get(each, 0) for each in outputs["classes"]])
        size = image.shape[0], image.shape[1]
        return [detections.decode(outputs, size, list(ids.items()), min_score, self._task.fields)]

    def evaluate(self, split: Split) -> Evaluation:
        split, evaluator = self._in_our_classes(split), CocoEvaluator(task=self._task)
        evaluator.reset(coco.to_coco(split, self._task.fields))
        records = terminal.counting(split.records, len(split.records), "images")
        for row, record in enumerate(records):
            pixels = self.intake(images.pixels_of(record), record.path)
            ((_, found),) = self.with_pixels([(pixels, None)], min_score=0, tile=None)
            ids = [split.category_ids[name] for name in found.labels]
            evaluator.add(row, replace(found, category_ids=ids))
        return Evaluation(evaluator.result(), evaluator, [])

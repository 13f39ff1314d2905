"""A detector whose detections a test chooses, so that every fault is the code's around it."""

import numpy as np

import detection
from dataloader.formats import coco
from modeling.metrics.evaluator import Evaluation
from modeling.weights.model_folder import Manifest


class Scripted(detection.Detector):
    """`found` lists x0, y0, x1, y1, class and score, for all images or as a function of one."""

    batch_size = 3

    def __init__(self, found, names=("cat", "car"), precisions=None):
        ids = {name: index + 1 for index, name in enumerate(names)}
        manifest = Manifest(ids, 0.5, precisions=precisions)
        super().__init__(manifest, {name: name for name in names}, (64, 64))
        self._found = found if callable(found) else lambda _: found

    def detect(self, batch, min_score):
        for image in batch:
            rows = sorted((x for x in self._found(image) if x[5] >= min_score), key=lambda x: -x[5])
            boxes = np.array([each[:4] for each in rows], np.float32).reshape(-1, 4)
            classes = [(each[4], self.manifest.category_ids[each[4]]) for each in rows]
            scores = [each[5] for each in rows]
            yield detection.Detections.from_fields(
                {"boxes": boxes}, scores, classes, image.shape[:2]
            )

    def evaluate(self, split):
        split, evaluator = self.in_our_classes(split), detection.CocoEvaluator()
        evaluator.reset(coco.to_coco(split))
        for row, found in enumerate(self.stream([each.path for each in split.records], 0)):
            found.category_ids[:] = [split.category_ids[name] for name in found.labels]
            evaluator.add(row, found)
        return Evaluation(evaluator.result(), evaluator, [])

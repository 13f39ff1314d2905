"""`label --examples`: fits a labeller's classes, boxes and thresholds to a few labelled images.

The network is frozen, and sees each example once and whole. Every choice is judged on examples
that were held out of its fit.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from configs.errors import log
from configs.task import Task
from dataloader import images, tiling
from dataloader.formats import coco
from detection import terminal
from detection.data.provenance import Provenance
from detection.inference.detector import AGNOSTIC_IOU, best_of_each_object
from detection.inference.labeller import Labeller, natural_thresholds
from detection.reporting.gallery import MatchedImage
from detection_fields.boxes import iou
from detection_fields.detections import Detections
from detection_fields.matching import MATCH_IOU
from detection_fields.records import Record, Split
from modeling.metrics.coco_evaluator import CocoEvaluator
from modeling.metrics.evaluator import Arrays

_MOST_EXAMPLES, _MOST_PATCHES, _FOLDS = 120, 600, 4  # images or tiles, and patches of each
_INPUT = 768, 768  # about the size at which these networks see an image
# These kept the most AP on held-out training images of an aquarium, blood cells and playing cards.
_CLASS_DECAY, _BOX_DECAY, _ITERATIONS = 0.1, 5.0, 40
_OVERLAPS = 0.4, 0.9  # between these, a patch's target rises from 0 to 1 with its box's IoU
# The shares of the fitted corrections, to the classes and to the boxes, that compete. Where the
# words are good already, going halfway beats both ends (Wortsman et al., 2022).
_FITS = {
    "the words alone": (0.0, 0.0),
    "half the classes' fit": (0.5, 0.0),
    "half the fit of classes and boxes": (0.5, 0.5),
    "fitted classes": (1.0, 0.0),
    "fitted classes and boxes": (1.0, 1.0),
}


class _Example(NamedTuple):
    record: Record
    outputs: Arrays

    @property
    def overlaps(self) -> np.ndarray:
        """[patches, objects]"""
        return iou(self.outputs["boxes"], self.record.boxes[:, [1, 0, 3, 2]])


def fit(labeller: Labeller, split: Split) -> None:
    """`split` has people's labels, under the labeller's class names."""
    split = split.sample(_MOST_EXAMPLES)
    labeller.trained_on = Provenance.from_run(split.records, (), ()).as_dict()
    if (
        not labeller.tile_size
        and max(split.records[0].height, split.records[0].width) > 1.5 * _INPUT[0]
    ):
        labeller.tile_size = tiling.suitable_size(split, _INPUT)
    views = Split(list(_views(split.records, labeller.tile_size)), split.category_ids)
    views, names = views.sample(_MOST_EXAMPLES), labeller.class_names
    examples = [
        _trimmed(_Example(record, labeller.network(images.read_for_display(record))))
        for record in terminal.counting(views.records, len(views.records), "examples")
    ]
    fits = _FITS if "class_features" in examples[0].outputs else dict([*_FITS.items()][:1])
    found: dict[str, list[Detections]] = {title: [] for title in fits}
    for rows in np.array_split(np.arange(len(examples)), min(_FOLDS, len(examples))):
        others = examples[: rows[0]] + examples[rows[-1] + 1 :]
        heads = _heads(others, names) if len(fits) > 1 else {}
        for title, shares in fits.items():
            for record, outputs in (examples[row] for row in rows):
                blank = np.empty((record.height, record.width, 0))
                found[title].append(labeller.decode(outputs, _scaled(heads, *shares), blank))

    scores = {title: _ap(views, found[title]) for title in fits}
    best = max(scores, key=scores.__getitem__)
    figures = "".join(f"\n  {ap:.3f} with {title}" for title, ap in scores.items())
    log.info("Going on with %s. On held-out examples, AP is:%s", best, figures)
    labeller.heads = _scaled(_heads(examples, names), *fits[best]) if any(fits[best]) else {}
    by_f1 = _best_thresholds(views.records, found[best])
    labeller.use_thresholds(natural_thresholds(found[best], names) | by_f1)
    labeller.announce(f"the best F1 on {len(split.records)} examples")


def _views(records: Sequence[Record], tile: tuple[int, int] | None) -> Iterator[Record]:
    """What the network sees: each image, or its tiles with the objects that lie mostly in them."""
    for record in records:
        if not tile:
            yield record
            continue
        for x0, y0, x1, y1 in tiling.windows((record.height, record.width), tile).tolist():
            window, size = np.array([y0, x0, y1, x1]), (y1 - y0, x1 - x0)
            shares = iou(record.boxes, window[None], of_first=True)[:, 0]
            boxes = np.clip(record.boxes - window[[0, 1, 0, 1]], 0, size * 2).tolist()
            objects = [
                replace(instance, box=tuple(box), area=None)
                for instance, box, share in zip(record.objects, boxes, shares, strict=True)
                if share > 0.5
            ]
            crop = partial(_crop, record, np.s_[y0:y1, x0:x1])
            yield Record(
                f"{record.id} {x0} {y0}", record.path, *size, (*objects,), record.label_file, crop
            )


def _crop(record: Record, window: tuple[slice, slice]) -> np.ndarray:
    return images.pixels_of(record)[window]


def _trimmed(example: _Example) -> _Example:
    """Keeps the patches that lie on objects, and the best scored of the others."""
    is_near = example.overlaps.max(axis=1, initial=0) > _OVERLAPS[0]
    rows = np.lexsort([-example.outputs["logits"].max(axis=1), ~is_near])[:_MOST_PATCHES]
    return _Example(example.record, {key: values[rows] for key, values in example.outputs.items()})


def _heads(examples: list[_Example], names: list[str]) -> Arrays:
    targets, weights, features, deltas = [], [], [], []
    for example in examples:
        record, outputs = example
        target = np.zeros(outputs["logits"].shape, np.float32)
        weight, rows = np.ones_like(target), np.zeros(0, int)
        true = boxes = np.zeros((0, 4))
        if record.objects:
            nearest, overlap = example.overlaps.argmax(axis=1), example.overlaps.max(axis=1)
            classes = np.array([names.index(instance.name) for instance in record.objects])
            is_crowd = np.array([instance.crowd for instance in record.objects], bool)[nearest]
            target[np.arange(len(target)), classes[nearest]] = np.interp(overlap, _OVERLAPS, (0, 1))
            weight[is_crowd & (overlap > 0)] = 0
            rows = np.flatnonzero((overlap > MATCH_IOU) & ~is_crowd)
            true, boxes = record.boxes[nearest[rows]][:, [1, 0, 3, 2]], outputs["boxes"][rows]
        targets.append(target)
        weights.append(weight)
        features.append(outputs["box_features"][rows])
        deltas.append(_deltas(boxes, true))
    x, y = np.vstack(features), np.vstack(deltas)
    ridge = np.linalg.solve(x.T @ x + _BOX_DECAY * np.eye(x.shape[1]), x.T @ y)
    shown = {instance.name for example in examples for instance in example.record.objects}
    # A class with no example keeps its words.
    is_shown = [name in shown for name in names]
    fitted = _logistic_regression(
        examples, np.vstack(targets), np.vstack(weights) * np.array(is_shown)
    )
    return fitted | {"box_deltas": ridge.astype(np.float32)}


def _scaled(heads: Arrays, for_classes: float, for_boxes: float) -> Arrays:
    return {key: heads[key] * (for_boxes if key == "box_deltas" else for_classes) for key in heads}


def _deltas(boxes: np.ndarray, true: np.ndarray) -> np.ndarray:
    """What `labeller.moved` needs to move the boxes onto the true ones."""
    sides, wanted = (each[:, 2:] - each[:, :2] for each in (boxes, true))
    shift = (true[:, :2] + wanted / 2 - boxes[:, :2]) / sides - 0.5
    return np.hstack([shift, np.log(wanted / sides)])


def _logistic_regression(
    examples: list[_Example], targets: np.ndarray, weights: np.ndarray
) -> Arrays:
    """What to add to each class's vector, which the decay keeps near to that of its words."""
    from scipy import optimize, special

    logits, features = (
        np.vstack([example.outputs[key] for example in examples])
        for key in ("logits", "class_features")
    )
    mean = features.mean(axis=0)
    x = np.column_stack([features - mean, np.ones(len(features), np.float32)])

    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        added = flat.reshape(x.shape[1], -1).astype(np.float32)
        z = logits + x @ added
        loss = (weights * (np.logaddexp(0, z) - targets * z)).sum(dtype=float)
        gradient = x.T @ (weights * (special.expit(z) - targets)) + _CLASS_DECAY * added
        return loss + _CLASS_DECAY * (flat @ flat) / 2, gradient.ravel().astype(float)

    start, options = np.zeros(x.shape[1] * logits.shape[1]), {"maxiter": _ITERATIONS}
    best = optimize.minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", options=options)
    added = best.x.reshape(x.shape[1], -1).astype(np.float32)
    return {"class_vectors": added[:-1], "class_bias": added[-1] - mean @ added[:-1]}


def _ap(split: Split, found: Sequence[Detections]) -> float:
    (evaluator := CocoEvaluator()).reset(coco.to_coco(split, Task()))
    for row, each in enumerate(found):
        ids = [split.category_ids[name] for name in each.labels]
        evaluator.add(row, replace(each, category_ids=ids))
    return float(evaluator.result()["AP"] or 0)


def _best_thresholds(records: Sequence[Record], found: Sequence[Detections]) -> dict[str, float]:
    """Those of the best F1, for the classes of which it finds any object."""
    ranked: dict[str, list[tuple[float, bool]]] = defaultdict(list)
    for record, each in zip(records, found, strict=True):
        each = each[best_of_each_object(each, each.scores > 0, AGNOSTIC_IOU)]
        matched = MatchedImage(record, each.to_coco(), each.labels)
        for name, score, is_wrong in zip(each.labels, each.scores, matched.wrong, strict=True):
            ranked[name].append((score, not is_wrong))
    objects, thresholds = Split(records, {}).class_counts(), {}
    for name, pairs in ranked.items():
        scores, are_right = np.array(sorted(pairs, reverse=True)).T
        f1 = 2 * are_right.cumsum() / (np.arange(1, len(pairs) + 1) + objects[name])
        if f1.any():
            thresholds[name] = float(f"{scores[f1.argmax() :][:2].mean():.3g}")
    return thresholds

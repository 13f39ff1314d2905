"""`detection.evaluate`: the metrics of a model or an export on labelled data."""

import itertools
import os
from collections.abc import Iterable
from pathlib import Path

from configs.data import Place, Places, listed
from configs.errors import InputError
from detection import terminal
from detection.data import splits
from detection.inference import loading
from detection.inference.detector import Classes
from detection.inference.labeller import words_for
from detection.storage import files
from detection.storage.writer import Writer, local_path
from modeling.metrics.evaluator import Metrics
from modeling.weights.model_folder import ModelFolder


def evaluate(
    model: loading.AnyModel,
    data: Places | None = None,
    *,
    split: str | None = None,
    out: Place | None = None,
    images: Place | None = None,
    format: str | None = None,
    size: loading.Size = None,
    nms_iou: float | None = None,
    agnostic_nms: bool = False,
    classes: Classes = None,
    trust: bool = False,
    overwrite: bool = False,
) -> Metrics:
    """Returns what `detection eval --json` prints, and takes that command's flags."""
    terminal.show_messages()
    results, paths = local_path(out, "--out") if out else None, listed(data or ())
    loading.check_overrides(size, nms_iou)
    name = loading.name_of(model)

    def claimed(inputs: Iterable[Path]) -> Writer:
        writer = Writer("eval", overwrite, itertools.chain([name, *paths], inputs))
        if results:
            writer.claim(results, "--out")
        return writer

    stored = loading.require(model)
    if isinstance(stored, ModelFolder) and not stored.manifest.task:
        from detection.evaluation.sources import evaluate_on_own_examples

        if size or nms_iou is not None:
            raise InputError(f"{name} is no detector, so it takes neither --size nor --nms_iou.")
        writer = claimed([])
        evaluation = evaluate_on_own_examples(name, trust, paths, split)
    elif not paths:
        raise InputError("Give the labelled images to evaluate on, with --data.")
    else:
        training = loading.training_of(model)
        flags = {"images": images and os.fspath(images), "format": format}
        where = training.conventions.replace(flags)
        opened = splits.open_data(paths, where, crowds_as_objects=training.crowds_as_objects)
        writer = claimed(splits.files_of(opened))
        scored = splits.to_score(opened, splits.named(paths), split, [training.provenance])
        if classes and not loading.needs_classes(model):
            raise InputError(f"--classes gives a zero-shot detector words, and {name} is none.")
        options = {"size": size, "nms_iou": nms_iou, "agnostic_nms": agnostic_nms}
        words = words_for(scored.category_ids, classes)
        detector = loading.load_for(model, words, trust, **options)
        evaluation = detector.evaluate_split(scored)
    if results:
        with writer.writing(results) as partial:
            partial.write_text(files.to_json(evaluation.predictions), "utf-8")
    return evaluation.metrics

"""`detection.score`: the metrics of COCO results or of `predictions.json`, without TensorFlow."""

import functools
import math
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath
from typing import Any, NotRequired

import numpy as np
from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict

from configs import data
from configs.errors import InputError, as_input_error, log, some_of
from configs.task import BUILT_IN_FIELDS, Task
from dataloader import crowds
from dataloader.formats import coco
from dataloader.reading.folder import grouped, read_json
from detection.data import splits
from detection_fields import segmentations
from detection_fields.fields import Field, find, with_masks
from detection_fields.records import Id, without_gc
from modeling.metrics import coco as coco_metrics
from modeling.metrics.evaluator import Metrics

Parts = tuple[str, ...]
_LOW_SCORE = 0.1  # results that begin above it have been cut off at a threshold


class _Rle(TypedDict):
    size: tuple[int, int]
    counts: str


@with_config(ConfigDict(allow_inf_nan=False, extra="allow"))  # a user's fields are further keys
class _Prediction(TypedDict):
    file_name: str
    category: str
    score: float
    bbox: tuple[float, float, float, float]
    segmentation: NotRequired[_Rle]
    keypoints: NotRequired[list[float]]
    keypoint_names: NotRequired[list[str]]
    keypoint_sigmas: NotRequired[list[float]]
    corners: NotRequired[list[float]]
    frame: NotRequired[int]


@without_gc()
def score(
    truth: str | os.PathLike[str],
    results: str | os.PathLike[str],
    *,
    fields: Iterable[type[Field] | str] = (),
) -> Metrics:
    """COCO's metrics; those of masks, keypoints and rotated boxes too, where both files hold them.

    `results` is a COCO result file, or the `predictions.json` of `detection predict`. `fields` adds
    the metrics of your own subclasses of `Field`, each given as a class or as `file.py:Class`.
    """
    asked = functools.reduce(Task.with_field, fields, Task())
    pair = _Pair(Path(truth), Path(results))
    pair.merge_same_named_categories()
    pair.drop_unscored()
    task = pair.prepare_fields(asked)
    if pair.prepare_masks():
        task = with_masks(task)
    return coco_metrics.score(pair.truth, pair.results, task)


class _Pair:
    """An annotation file and a result file, which are brought into one form in place."""

    def __init__(self, truth_path: Path, results_path: Path) -> None:
        self._truth_path, self._results_path = truth_path, results_path
        self.truth = _with_dont_care_ignored(coco.read_truth(truth_path), truth_path)
        if _has_named_results(results_path):
            self.results = _read_named_results(results_path, self.truth, truth_path)
        else:
            self.results = coco.read_results(results_path)
        if unknown := self._unknown("image_id", self.truth["images"]):
            raise InputError(
                f"{results_path} has results for images that {truth_path} lacks: {unknown}. "
                "Give the annotation file that the results were made for."
            )

    def merge_same_named_categories(self) -> None:
        """Categories of one name are one class, as they are in training and in `per_class`."""
        categories, annotations = self.truth["categories"], self.truth["annotations"]
        by_name = {category["name"]: category for category in categories}
        if len(by_name) == len(categories):
            return
        names = {category["id"]: category["name"] for category in categories}
        used = {annotation["category_id"] for annotation in annotations}
        counts = Counter(name for id_, name in names.items() if id_ in used)
        if merged := some_of(name for name, count in counts.items() if count > 1):
            log.warning("%s has several ids for %s, scored as one class.", self._truth_path, merged)
        self.truth["categories"] = list(by_name.values())
        for entry in (*annotations, *self.results):
            if entry["category_id"] in names:
                entry["category_id"] = by_name[names[entry["category_id"]]]["id"]

    def drop_unscored(self) -> None:
        """Drops model-labelled images, and results of classes that go unlabelled in their image."""
        truth, path = self.truth, self._truth_path
        if ids := {image["id"] for image in truth["images"] if image["model_labelled"]}:
            if len(ids) == len(truth["images"]):
                raise InputError(f"The labels of {path} are a model's. {splits.CORRECT_FIRST}")
            log.info("%d model-labelled images of %s are not scored.", len(ids), path)
            truth["images"] = [image for image in truth["images"] if image["id"] not in ids]
            truth["annotations"] = [
                entry for entry in truth["annotations"] if entry["image_id"] not in ids
            ]
            self.results = [result for result in self.results if result["image_id"] not in ids]
        unlabelled = {
            (image["id"], id_)
            for image in truth["images"]
            for id_ in image.get("unlabelled_category_ids", ())
        }
        if unlabelled:
            self.results = [
                result
                for result in self.results
                if (result["image_id"], result["category_id"]) not in unlabelled
            ]
        if unknown := self._unknown("category_id", truth["categories"]):
            log.warning("Results of categories that %s lacks are left out: %s", path, unknown)

    def prepare_fields(self, asked: Task) -> Task:
        """The fields of numbers that both files hold. Those in `asked` must be among them."""
        task = Task()
        for name in dict.fromkeys([*BUILT_IN_FIELDS, *asked.fields]):
            if name in ("boxes", "masks"):
                continue
            field = find(name)
            key, fault = field.coco_key, None
            present = [result.get(key) not in (None, []) for result in self.results]
            if not any(present):
                if name not in asked.fields:
                    continue
                fault = f"{self._results_path} has no {key}"
            elif not all(present):
                fault = f"Only some results have {key}"
            elif (options := field.options_to_score(self.truth, self.results[0])) is None:
                fault = f"{self._truth_path} has no {key}"
            else:
                task = task.with_field(name, **options)
                self._check_numbers(find(name, task), are_points=name in BUILT_IN_FIELDS)
            if fault and name in asked.fields:
                raise InputError(f"{fault}, so --field {name} cannot be scored.")
            if fault:
                log.warning("%s, so those are not scored.", fault)
        return task

    def prepare_masks(self) -> bool:
        """Whether masks are scored. Every result is left with a mask if so, or else with a box."""
        has_mask = [bool(result.get("segmentation")) for result in self.results]
        are_scored = any(has_mask)
        if are_scored and not all(has_mask):
            log.warning("Only some results have a mask, so masks are not scored.")
            are_scored = False
        elif are_scored and not any("segmentation" in entry for entry in self.truth["annotations"]):
            log.warning("%s has no masks, so masks are not scored.", self._truth_path)
            are_scored = False
        sizes = {
            image["id"]: [image.get("height"), image.get("width")] for image in self.truth["images"]
        }
        for index, result in enumerate(self.results):
            if has_mask[index] or not result.get("bbox"):
                with as_input_error(
                    f"{self._results_path}, result {index}", "Correct it.", ValueError
                ):
                    _complete(result, sizes[result["image_id"]] if are_scored else None)
        return are_scored

    def _check_numbers(self, field: Field, are_points: bool) -> None:
        """A result of points that has no box gets the one around them."""
        if not are_points and type(field).to_coco is not Field.to_coco:
            return  # its results have a form of its own
        key = field.coco_key
        advice = f"Give {math.prod(field.shape)} finite numbers as its {key}."
        for index, result in enumerate(self.results):
            with as_input_error(
                f"{self._results_path}, result {index}", advice, TypeError, ValueError
            ):
                numbers = np.asarray_chkfinite(result[key], float).reshape(field.shape)
            result[key] = numbers.ravel().tolist() if field.shape else float(numbers)
            if are_points and not (result.get("bbox") or result.get("segmentation")):
                result["bbox"] = segmentations.bounding_box([numbers[:, :2].ravel().tolist()])

    def _unknown(self, key: str, known: list[dict[str, Any]]) -> str:
        """Lists, for a message, the ids under this key of the results that no entry has."""
        ids = {entry["id"] for entry in known}
        return some_of(
            dict.fromkeys(result[key] for result in self.results if result[key] not in ids)
        )


def _with_dont_care_ignored(truth: dict[str, Any], path: Path) -> dict[str, Any]:
    """Each such region becomes a crowd of every other class, as it is in training and in `eval`."""
    ignored = {entry["id"] for entry in truth["categories"] if crowds.is_dont_care(entry["name"])}
    if not ignored:
        return truth
    log.info("DontCare marks regions to ignore in %s. To score it as a class, rename it.", path)
    categories = [entry for entry in truth["categories"] if entry["id"] not in ignored]
    objects = [entry for entry in truth["annotations"] if entry["category_id"] not in ignored]
    regions = [
        entry | {"category_id": category["id"], "iscrowd": True}
        for entry in truth["annotations"]
        if entry["category_id"] in ignored
        for category in categories
    ]
    return truth | {"categories": categories, "annotations": objects + regions}


def _complete(result: dict[str, Any], mask_size: list[int | None] | None) -> None:
    """Leaves the result with a mask if `mask_size` is given, and otherwise with a box."""
    mask, box = segmentations.usable(result.pop("segmentation", None)), result.pop("bbox", None)
    if not mask and (mask_size or not box):
        raise ValueError("it has no bbox and no segmentation, or a polygon with no area")
    if box or (mask and not mask_size):
        result["bbox"] = box or segmentations.bounding_box(mask or [])
    if mask_size:
        if not all(mask_size) or (isinstance(mask, dict) and mask["size"] != mask_size):
            raise ValueError(f"its mask must have the size of its image in the truth, {mask_size}")
        result["segmentation"] = mask


def _has_named_results(path: Path) -> bool:
    """Tells without parsing, which for a large result file would double the time to read it."""
    with as_input_error(path, "Give a result file."):
        content = path.read_bytes()
    return not re.search(rb'"image_id"\s*:', content) and b'"file_name"' in content


def _read_named_results(
    path: Path, truth: dict[str, Any], truth_path: Path
) -> list[dict[str, Any]]:
    """Images are matched by file name and classes by name. The results get the truth's ids."""
    try:
        predictions = TypeAdapter(list[_Prediction]).validate_python(read_json(path))
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"][:3])) or "the top level"
        advice = "Give the predictions.json of `detection predict`, or a COCO result file."
        raise InputError(f"{path}: at {where}: {fault['msg']}. {advice}") from None
    if videos := dict.fromkeys(entry["file_name"] for entry in predictions if "frame" in entry):
        advice = "Predict on the labelled images alone."
        raise InputError(f"{path} has results for the videos {some_of(videos)}. {advice}")
    image_ids = _image_ids(
        dict.fromkeys(entry["file_name"] for entry in predictions), truth, truth_path
    )
    category_ids = {entry["name"]: entry["id"] for entry in truth["categories"]}
    category_ids = data.with_synonyms(category_ids)
    classes = dict.fromkeys(entry["category"] for entry in predictions)
    if unknown := [name for name in classes if name not in category_ids]:
        log.warning(
            "Results of classes that %s lacks are left out: %s", truth_path, some_of(unknown)
        )
    if (lowest := min((entry["score"] for entry in predictions), default=0)) > _LOW_SCORE:
        advice = "For the AP that `eval` gives, predict with --min_score 0."
        log.warning("No result scores under %.2f, and a threshold lowers AP. %s", lowest, advice)
    labelled = {entry["image_id"] for entry in truth["annotations"]}
    if absent := len(labelled - set(image_ids.values())):
        log.warning(
            "%d of the %d labelled images have no result, so their objects count as missed. "
            "Was each of them predicted on?",
            *(absent, len(labelled)),
        )
    results = []
    for entry in predictions:
        if entry["category"] in category_ids:
            image, category = image_ids[entry["file_name"]], category_ids[entry["category"]]
            results.append({**entry, "image_id": image, "category_id": category})
    return results


def _image_ids(names: Iterable[str], truth: dict[str, Any], origin: Path) -> dict[str, Id]:
    """One side may have more leading folders than the other, if the match is one to one."""
    paths = {image["id"]: _parts(image.get("file_name", "")) for image in truth["images"]}
    whole = grouped(paths, paths.__getitem__)
    ends = [(parts[start:], id_) for id_, parts in paths.items() for start in range(1, len(parts))]
    longer = grouped(ends, lambda end: end[0])
    wanted = {name: _parts(name) for name in names}
    # `a.jpg` is the truth's `a.jpg`, unless all the results could as well be of one sub-folder.
    folders = [{paths[id_][: -len(parts)] for _, id_ in longer[parts]} for parts in wanted.values()]
    may_be_within = bool(folders and set.intersection(*folders))

    def candidates(parts: Parts) -> list[Id]:
        if whole[parts] and not may_be_within:
            return list(whole[parts])
        shorter = (id_ for start in range(len(parts)) for id_ in whole[parts[start:]])
        return [*shorter, *(id_ for _, id_ in longer[parts])]

    matches = {name: candidates(parts) for name, parts in wanted.items()}
    if unknown := [name for name, ids in matches.items() if not ids]:
        raise InputError(
            f"There are results for images that {origin} lacks: {some_of(unknown)}. "
            "Give the annotation file of the images that were predicted on."
        )
    advice = "Predict on the folder that its file names start from, or use `detection eval`."
    for name, ids in matches.items():
        if len(ids) > 1:
            options = some_of(f"{'/'.join(paths[id_])} (id {id_})" for id_ in ids)
            raise InputError(f"{name} could be any of {options} in {origin}. {advice}")
    for id_, same in grouped(matches, lambda name: matches[name][0]).items():
        if len(same) > 1:
            image = "/".join(paths[id_])
            raise InputError(f"{some_of(same)} could each be {image} in {origin}. {advice}")
    if loose := [name for name, ids in matches.items() if paths[ids[0]] != wanted[name]]:
        example = f"{loose[0]} is {'/'.join(paths[matches[loose[0]][0]])}"
        log.info("%d images are matched by the ends of their paths: %s.", len(loose), example)
    return {name: ids[0] for name, ids in matches.items()}


def _parts(name: str) -> Parts:
    """Takes both kinds of slash. macOS stores accents apart from their letters."""
    return PureWindowsPath(unicodedata.normalize("NFC", name)).parts

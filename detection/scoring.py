"""Scores any COCO result file, without TensorFlow."""

import logging
import os
from pathlib import Path

from configs.errors import InputError, blaming, some_of
from dataloader import masks
from dataloader.formats import coco
from dataloader.records import in_bulk
from modeling.metrics import coco as coco_metrics
from modeling.metrics.evaluator import Metrics

log = logging.getLogger("detection")


@in_bulk()
def score(truth: str | os.PathLike[str], results: str | os.PathLike[str]) -> Metrics:
    """COCO's metrics; those of masks too, where both files hold masks."""
    true, found = coco.read_truth(Path(truth)), coco.read_results(Path(results))
    sizes = {each["id"]: [each.get("height"), each.get("width")] for each in true["images"]}
    if strangers := dict.fromkeys(
        each["image_id"] for each in found if each["image_id"] not in sizes
    ):
        raise InputError(
            f"{results} has results for images that {truth} lacks: {some_of(strangers)}. "
            "Give the annotation file that the results were made for."
        )
    known = {each["id"] for each in true["categories"]}
    if strangers := dict.fromkeys(
        each["category_id"] for each in found if each["category_id"] not in known
    ):
        log.warning(
            "Results of categories that %s lacks are left out: %s", truth, some_of(strangers)
        )

    outlined = [bool(each.get("segmentation")) for each in found]
    with_masks = bool(found) and all(outlined)
    if any(outlined) and not with_masks:
        log.warning("Only some results have a mask, so masks are not scored.")
    elif with_masks and not any("segmentation" in each for each in true["annotations"]):
        log.warning("%s has no masks, so masks are not scored.", truth)
        with_masks = False
    for index, each in enumerate(found):
        with blaming(f"{results}, result {index}", "Correct it.", ValueError):
            mask = masks.usable(each.pop("segmentation", None))
        if not mask and not each.get("bbox"):
            raise InputError(f"{results}: result {index} has no bbox and no segmentation. Add one.")
        if mask and with_masks:
            size = sizes[each["image_id"]]
            if not all(size) or (isinstance(mask, dict) and mask["size"] != size):
                raise InputError(
                    f"{results}: the mask of result {index} does not have the size that {truth} "
                    f"gives its image, {size}. Encode masks at the size of the original image."
                )
            each["segmentation"] = mask
        elif mask and not each.get("bbox"):
            each["bbox"] = masks.bounding_box(mask)
    keys = ("image_id", "category_id", "score", "bbox", "segmentation")
    tidy = [{key: each[key] for key in keys if each.get(key) not in (None, ())} for each in found]
    return coco_metrics.score(true, tidy, with_masks)

"""A split's records as a detector's examples: decoded, augmented, resized and padded."""

import threading
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from configs.errors import InputError, blaming
from configs.messages import log
from configs.schema import Input, Params
from configs.section import resolved
from dataloader import images, masks, problems, resize
from dataloader.augmentation import Scene, augment
from dataloader.formats import coco
from dataloader.pipeline import Arrays, Batch, Examples
from dataloader.records import Record, Split


class LabelledImages(Examples):
    """Besides the entries of `resize.fit`, an example has, padded to `input.max_num_instances`:

    boxes: float32 [objects, 4], y0 x0 y1 x1 in pixels of `images`
    classes: int32 [objects], from 1
    valid: bool [objects], the objects to find
    crowd: bool [objects], regions that are neither object nor background
    masks: uint8 [objects, side, side], 0 to 255 over each box, for a model that takes masks
    """

    def __init__(self, split: Split, params: Params, cache_bytes: int = 0) -> None:
        self.split = split
        self._settings = params.input
        self._plain = params.input.replace(
            {"aug_mosaic": 0, "aug_scale_min": 1, "aug_scale_max": 1}
        )
        self._mask_side = params.mask_crop_size or 0
        self._limit: int = resolved(params.input.max_num_instances, "input.max_num_instances")
        self._classes = {name: index + 1 for index, name in enumerate(params.input.class_names)}
        self._cache: dict[int, Scene] = {}
        self._room = cache_bytes
        self._truth: dict[str, Any] = {}
        self._lock = threading.Lock()
        self._unreadable: set[int] = set()

    def __len__(self) -> int:
        return len(self.split.records)

    def name(self, row: int) -> str:
        return str(self.split.records[row].path)

    def truth(self) -> dict[str, Any]:
        self._truth = self._truth or coco.to_coco(self.split, with_masks=bool(self._mask_side))
        return self._truth

    def repeat_factors(self) -> np.ndarray | None:
        """Those of LVIS (Gupta et al., 2019): the root of how much too rare the rarest class is."""
        if not (threshold := self._settings.repeat_factor_threshold):
            return None
        classes = [{o.name for o in record.objects if not o.crowd} for record in self.split.records]
        images_with = Counter(name for names in classes for name in names)
        rarest = [
            min((images_with[name] for name in names), default=len(self)) for names in classes
        ]
        return np.maximum(1, np.sqrt(threshold * len(self) / np.array(rarest)))

    def spec(self) -> dict[str, tf.TensorSpec]:
        return super().spec() | {"images": tf.TensorSpec([None, None, 3], tf.uint8)}

    def load(self, row: int, rng: np.random.Generator | None) -> Arrays:
        return self._padded(self._augmented(row, self._settings, rng) if rng else self._scene(row))

    def load_plain(self, row: int, rng: np.random.Generator) -> Arrays:
        return self._padded(self._augmented(row, self._plain, rng))

    def finish(self, example: Batch) -> Batch:
        example |= resize.fit(example["images"], self._settings, example.pop("zoom"))
        return example | {"boxes": example["boxes"] * tf.tile(example["scale"], [2])}

    def _augmented(self, row: int, settings: Input, rng: np.random.Generator) -> Scene:
        def another() -> Scene:
            return self._scene(int(rng.integers(len(self))))

        return augment(self._scene(row), settings, rng, another)

    def _padded(self, scene: Scene) -> Arrays:
        if len(scene.boxes) > self._limit:  # the run has warned of it; crowds go first
            scene = scene.keeping(np.argsort(scene.crowd, kind="stable")[: self._limit])
        objects = {
            "boxes": scene.boxes,
            "classes": scene.classes,
            "valid": ~scene.crowd,
            "crowd": scene.crowd,
            **({"masks": scene.masks} if self._mask_side else {}),
        }
        example = {"images": scene.image, "zoom": np.array(scene.zoom, np.float32)}
        for key, values in objects.items():
            example[key] = np.zeros((self._limit, *values.shape[1:]), values.dtype)
            example[key][: len(values)] = values
        return example

    def _scene(self, row: int) -> Scene:
        if row in self._cache:
            return self._cache[row]
        record = self.split.records[row]
        try:
            pixels = images.pixels_of(record)
            if pixels.shape[:2] != (record.height, record.width):
                raise InputError(f"{record.path}: its size is not the one that its labels give.")
            scene = self._decode(record, pixels)
        except InputError as error:
            self._note_unreadable(row, error)
            blank = np.zeros((record.height, record.width, 3), np.uint8)
            return self._decode(replace(record, objects=()), blank)
        size = scene.image.nbytes + scene.masks.nbytes
        with self._lock:
            if size <= self._room and row not in self._cache:
                self._room -= size
                self._cache[row] = scene
        return scene

    def _decode(self, record: Record, image: np.ndarray) -> Scene:
        boxes, side = record.boxes, self._mask_side
        squares = np.zeros((len(boxes), side, side), np.uint8)
        for row, each in enumerate(record.objects):
            if side and each.mask:
                with blaming(f"{record.path}: a mask", "Export the labels again.", ValueError):
                    squares[row] = masks.square(
                        each.mask, boxes[row], len(image), image.shape[1], side
                    )
        classes = np.array([self._classes[each.name] for each in record.objects], np.int32)
        crowd = np.array([each.crowd for each in record.objects], bool)
        crowd &= self._settings.skip_crowd_during_training
        return Scene(image, boxes, classes, crowd, squares)

    def _note_unreadable(self, row: int, error: InputError) -> None:
        """An image that fails only now gives way to a blank one, so that no other changes place."""
        with self._lock:
            known = row in self._unreadable
            self._unreadable.add(row)
        if self._settings.strict or problems.too_many(len(self._unreadable), len(self)):
            raise InputError(f"{len(self._unreadable)} images could not be read. {error}")
        if not known:
            log.warning("Skipping %s", error)

"""Random changes to an image that carry its boxes and masks along."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from configs.schema import Input
from dataloader import masks

# An object that a crop leaves less of than this is too little to find, but no background either.
_MIN_VISIBLE = 0.25


@dataclass(frozen=True)
class Scene:
    """A decoded image with its objects, before it is resized."""

    image: np.ndarray  # uint8 [height, width, 3]
    boxes: np.ndarray  # float32 [objects, 4], y0 x0 y1 x1 in pixels
    classes: np.ndarray  # int32 [objects], from 1
    crowd: np.ndarray  # bool [objects]
    masks: np.ndarray  # uint8 [objects, side, side], each over its box; side is 0 without masks
    zoom: float = 1.0  # how much of the model's input the image is to span

    def keeping(self, rows: np.ndarray) -> Self:
        return replace(
            self,
            boxes=self.boxes[rows],
            classes=self.classes[rows],
            crowd=self.crowd[rows],
            masks=self.masks[rows],
        )


def augment(scene: Scene, settings: Input, rng: np.random.Generator) -> Scene:
    if settings.aug_rand_hflip and rng.random() < 0.5:
        scene = flip_left_right(scene)
    zoom = rng.uniform(settings.aug_scale_min, settings.aug_scale_max)
    return scene if zoom == 1 else jitter_scale(scene, zoom, settings.size, rng)


def flip_left_right(scene: Scene) -> Scene:
    y0, x0, y1, x1 = scene.boxes.T
    width = scene.image.shape[1]
    boxes = np.stack([y0, width - x1, y1, width - x0], axis=1)
    return replace(scene, image=scene.image[:, ::-1], boxes=boxes, masks=scene.masks[:, :, ::-1])


def jitter_scale(
    scene: Scene, zoom: float, size: tuple[int, int], rng: np.random.Generator
) -> Scene:
    """Shows the image `zoom` times as large as fits `size`, cropped at random if it overflows."""
    whole = np.array(scene.image.shape[:2])
    scale = (size / whole).min() * zoom
    window = np.clip(np.round(np.divide(size, scale)), 1, whole).astype(int)
    corner = rng.integers(0, whole - window + 1)
    cropped = crop(scene, np.concatenate([corner, corner + window]))
    return replace(cropped, zoom=min(1.0, scale / (size / window).min()))


def crop(scene: Scene, window: np.ndarray) -> Scene:
    """window: int [4], y0 x0 y1 x1."""
    y0, x0, y1, x1 = window
    boxes = np.clip(scene.boxes, [y0, x0, y0, x0], [y1, x1, y1, x1]).astype(np.float32)
    extent = scene.boxes[:, 2:] - scene.boxes[:, :2]
    visible = np.prod((boxes[:, 2:] - boxes[:, :2]) / extent, axis=1)
    squares = scene.masks.copy()
    if side := squares.shape[1]:
        within = (boxes - np.tile(scene.boxes[:, :2], 2)) / np.tile(extent, 2) * side
        for row in np.flatnonzero((visible > 0) & (visible < 1)):
            squares[row] = masks.crop(squares[row], within[row], side)
    return replace(
        scene,
        image=scene.image[y0:y1, x0:x1],
        boxes=boxes - np.array([y0, x0, y0, x0], np.float32),
        crowd=scene.crowd | (visible < _MIN_VISIBLE),
        masks=squares,
    ).keeping(visible > 0)

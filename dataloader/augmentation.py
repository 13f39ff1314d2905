"""Random changes to an image that carry its boxes and masks along."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import cv2
import numpy as np

from configs.schema import Input
from configs.section import resolved
from dataloader import masks

# An object that a crop leaves less of than this is too little to find, but no background either.
_MIN_VISIBLE = 0.25
_GREY = (114, 114, 114)  # fills what no image covers
Size = tuple[int, int]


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


def augment(
    scene: Scene, settings: Input, rng: np.random.Generator, another: Callable[[], Scene]
) -> Scene:
    """`another` draws a further image of the data, for a mosaic."""
    if settings.aug_mosaic and rng.random() < settings.aug_mosaic:
        joined = mosaic([scene, another(), another(), another()], settings.size, rng)
        # Objects past the limit would be taught as background.
        if len(joined.boxes) <= resolved(settings.max_num_instances, "input.max_num_instances"):
            scene = joined
    if settings.aug_rand_hflip and rng.random() < 0.5:
        scene = flip_left_right(scene)
    if settings.aug_rand_vflip and rng.random() < 0.5:
        scene = transpose(flip_left_right(transpose(scene)))
    for _ in range(rng.integers(4) if settings.aug_rand_quarter_turns else 0):
        scene = flip_left_right(transpose(scene))
    if settings.aug_rotate_degrees or settings.aug_shear_degrees:
        limits = np.radians([settings.aug_rotate_degrees, settings.aug_shear_degrees])
        scene = distort(scene, *rng.uniform(-limits, limits))
    if settings.aug_color_jitter:
        scene = jitter_colour(scene, *rng.uniform(-1, 1, 4) * settings.aug_color_jitter)
    zoom = rng.uniform(settings.aug_scale_min, settings.aug_scale_max)
    return scene if zoom == 1 else jitter_scale(scene, zoom, settings.size, rng)


def flip_left_right(scene: Scene) -> Scene:
    y0, x0, y1, x1 = scene.boxes.T
    width = scene.image.shape[1]
    boxes = np.stack([y0, width - x1, y1, width - x0], axis=1)
    # OpenCV flips ten times as fast as NumPy copies a reversed view.
    return replace(
        scene, image=cv2.flip(scene.image, 1), boxes=boxes, masks=scene.masks[:, :, ::-1]
    )


def transpose(scene: Scene) -> Scene:
    boxes, squares = scene.boxes[:, [1, 0, 3, 2]], scene.masks.transpose(0, 2, 1)
    return replace(scene, image=cv2.transpose(scene.image), boxes=boxes, masks=squares)


def jitter_colour(
    scene: Scene, brightness: float, contrast: float, saturation: float, hue: float
) -> Scene:
    """Each is 0 for no change. All four are linear in RGB, so they make one matrix."""
    grey = np.full((3, 3), 1 / 3)
    turn = cv2.Rodrigues(np.full(3, hue * np.pi / 4 / np.sqrt(3)))[0]  # about the axis of greys
    matrix = (grey + (1 + saturation) * (np.eye(3) - grey)) @ turn * (1 + contrast)
    offset = np.full((3, 1), -contrast * np.mean(cv2.mean(scene.image)[:3]))
    return replace(
        scene, image=cv2.transform(scene.image, np.hstack([matrix, offset]) * (1 + brightness))
    )


def jitter_scale(scene: Scene, zoom: float, size: Size, rng: np.random.Generator) -> Scene:
    """Shows the image `zoom` times as large as fits `size`, cropped at random if it overflows."""
    whole = np.array(scene.image.shape[:2])
    scale = (size / whole).min() * zoom
    window = np.clip(np.round(np.divide(size, scale)), 1, whole).astype(int)
    corner = rng.integers(0, whole - window + 1)
    cropped = crop(scene, np.concatenate([corner, corner + window]))
    return replace(cropped, zoom=min(1.0, scale / (size / window).min()))


def distort(scene: Scene, rotation: float, shear: float) -> Scene:
    """Turns and shears about the centre, in radians. A box fits its mask, or else its corners."""
    height, width, _ = scene.image.shape
    cos, sin = np.cos(rotation), np.sin(rotation)
    linear = np.array([[cos, -sin], [sin, cos]]) @ np.array([[1, np.tan(shear)], [0, 1]])
    centre = np.array([width, height]) / 2
    move = np.vstack([np.column_stack([linear, centre - linear @ centre]), [0, 0, 1]])

    boxes, squares, side = scene.boxes.copy(), scene.masks.copy(), scene.masks.shape[1] or 1
    for row, square in enumerate(squares):
        into_image = move @ _square_to_image(boxes[row], side)
        points = np.array([[0, 0], [0, side], [side, 0], [side, side]])
        if square.size and (cells := cv2.findNonZero((square > 127).view(np.uint8))) is not None:
            points = (cv2.convexHull(cells).reshape(-1, 1, 2) + points // side).reshape(-1, 2)
        moved = points @ into_image[:2, :2].T + into_image[:2, 2]
        boxes[row] = np.concatenate([moved.min(axis=0)[::-1], moved.max(axis=0)[::-1]])
        if square.size:
            into_square = np.linalg.inv(_square_to_image(boxes[row], side)) @ into_image
            squares[row] = _warp(square, into_square, (side, side), (0,))
    image = _warp(scene.image, move, (height, width), _GREY)
    return crop(
        replace(scene, image=image, boxes=boxes, masks=squares), np.array([0, 0, height, width])
    )


def mosaic(scenes: list[Scene], size: Size, rng: np.random.Generator) -> Scene:
    """Four images that meet at a random point, each at a half to all of its usual scale."""
    canvas = np.full((*size, 3), _GREY, np.uint8)
    meeting = np.round(rng.uniform(0.3, 0.7, 2) * size).astype(int)
    parts = []
    for scene, after in zip(
        scenes, np.ndindex(2, 2), strict=True
    ):  # is it below, and right of, the point?
        whole = np.array(scene.image.shape[:2])
        scaled = np.maximum(np.round(whole * (size / whole).min() * rng.uniform(0.5, 1)), 1).astype(
            int
        )
        image = cv2.resize(scene.image, scaled[::-1].tolist())
        scene = replace(scene, image=image, boxes=scene.boxes * np.tile(scaled / whole, 2))
        room = np.minimum(np.where(after, size - meeting, meeting), scaled)
        corner = rng.integers(0, scaled - room + 1)
        scene = crop(scene, np.concatenate([corner, corner + room]))
        y, x = place = np.where(after, meeting, meeting - room)
        canvas[y : y + room[0], x : x + room[1]] = scene.image
        parts.append(
            (
                (scene.boxes + np.tile(place, 2)).astype(np.float32),
                scene.classes,
                scene.crowd,
                scene.masks,
            )
        )
    boxes, classes, crowd, squares = (np.concatenate(each) for each in zip(*parts, strict=True))
    return Scene(canvas, boxes, classes, crowd, squares)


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


def _square_to_image(box: np.ndarray, side: int) -> np.ndarray:
    y0, x0, y1, x1 = box
    return np.array([[(x1 - x0) / side, 0, x0], [0, (y1 - y0) / side, y0], [0, 0, 1]])


def _warp(pixels: np.ndarray, move: np.ndarray, size: Size, fill: tuple[int, ...]) -> np.ndarray:
    """`move` takes x, y, 1 counted in pixel edges, where OpenCV counts in pixel centres."""
    half = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])
    return cv2.warpAffine(
        pixels, (np.linalg.inv(half) @ move @ half)[:2], size[::-1], borderValue=fill
    )

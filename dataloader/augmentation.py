"""Random changes to an image. Each geometric one is an affine map, which the fields follow."""

from collections.abc import Callable
from dataclasses import replace

import cv2
import numpy as np

from configs.data import Input
from configs.section import resolved
from dataloader import host_resize
from dataloader.samples import Sample
from detection_fields import affine

_GREY = 114  # fills what no image covers


def augment(
    sample: Sample, settings: Input, rng: np.random.Generator, draw_another: Callable[[], Sample]
) -> Sample:
    """Applies the settings' augmentations. `draw_another` supplies a mosaic's other images."""
    if settings.aug_mosaic and rng.random() < settings.aug_mosaic:
        joined = mosaic([sample, *(draw_another() for _ in range(3))], settings, rng)
        # Objects past the limit would be learnt as background.
        if len(joined.classes) <= resolved(settings.max_num_instances, "input.max_num_instances"):
            sample = joined
    if settings.aug_rand_hflip and rng.random() < 0.5:
        sample = flip_left_right(sample)
    if settings.aug_rand_vflip and rng.random() < 0.5:
        sample = transpose(flip_left_right(transpose(sample)))
    for _ in range(rng.integers(4) if settings.aug_rand_quarter_turns else 0):
        sample = flip_left_right(transpose(sample))
    limits = np.radians([settings.aug_rotate_degrees, settings.aug_shear_degrees])
    chance = settings.aug_rotate_probability
    if limits.any() and (chance == 1 or rng.random() < chance):
        sample = rotate_and_shear(sample, *rng.uniform(-limits, limits))
    if settings.aug_color_jitter:
        sample = jitter_colour(sample, *rng.uniform(-1, 1, 4) * settings.aug_color_jitter)
    zoom = rng.uniform(settings.aug_scale_min, settings.aug_scale_max)
    return sample if zoom == 1 else jitter_scale(sample, zoom, settings, rng)


def flip_left_right(sample: Sample) -> Sample:
    # OpenCV flips ten times as fast as NumPy copies a reversed view.
    mirror = affine.upright(scale=(1, -1), shift=(0, sample.image.shape[1]))
    return sample.warped(cv2.flip(sample.image, 1), mirror)


def transpose(sample: Sample) -> Sample:
    image = sample.image  # OpenCV is faster, but takes only some numbers of channels
    turned = cv2.transpose(image) if image.shape[2] == 3 else image.swapaxes(0, 1).copy()
    return sample.warped(turned, np.eye(3)[[1, 0, 2]])


def jitter_colour(
    sample: Sample, brightness: float, contrast: float, saturation: float, hue: float
) -> Sample:
    """A value of 0 changes nothing. All four are linear in RGB, so they make one matrix.

    Channels after the first three stay as they are.
    """
    colours, further = sample.image[..., :3], sample.image[..., 3:]
    grey = np.full((3, 3), 1 / 3)
    turn = cv2.Rodrigues(np.full(3, hue * np.pi / 4 / np.sqrt(3)))[0]  # about the axis of greys
    matrix = (grey + (1 + saturation) * (np.eye(3) - grey)) @ turn * (1 + contrast)
    offset = np.full((3, 1), -contrast * np.mean(cv2.mean(colours)[:3]))
    image = cv2.transform(colours, np.hstack([matrix, offset]) * (1 + brightness))
    return replace(sample, image=np.dstack([image, further]) if further.size else image)


def jitter_scale(sample: Sample, zoom: float, settings: Input, rng: np.random.Generator) -> Sample:
    """Shows the image at `zoom` times its usual scale, cropped at random if it overflows."""
    whole, size = np.array(sample.image.shape[:2]), settings.size
    scale = zoom * _usual_scale(whole, settings)
    window = np.clip(np.round(size / scale), 1, whole).astype(int)
    cropped = sample.cropped(rng.integers(0, whole - window + 1), window)
    return replace(cropped, zoom=min(1.0, (scale * window / size).max()))


def _usual_scale(whole: np.ndarray, settings: Input) -> np.ndarray:
    """The factors along y and x that fit an image of that size into the model's input."""
    stretch: np.ndarray = settings.size / whole
    return np.full(2, stretch.min()) if settings.keep_aspect_ratio else stretch


def rotate_and_shear(sample: Sample, rotation: float, shear: float) -> Sample:
    """Rotates and shears about the centre, in radians."""
    height, width, _ = sample.image.shape
    cos, sin = np.cos(rotation), np.sin(rotation)
    linear = np.array([[cos, -sin], [sin, cos]]) @ np.array([[1, np.tan(shear)], [0, 1]])
    centre = np.array([width, height]) / 2
    matrix = np.vstack([np.column_stack([linear, centre - linear @ centre]), [0, 0, 1]])
    turned = sample.warped(affine.warp(sample.image, matrix, (height, width), (_GREY,) * 4), matrix)
    return turned.cropped(np.zeros(2, int), np.array([height, width]))


def mosaic(samples: list[Sample], settings: Input, rng: np.random.Generator) -> Sample:
    """Four images that meet at a random point, each at a scale of its own."""
    size = settings.size
    canvas = np.full((*size, samples[0].image.shape[2]), _GREY, np.uint8)
    meeting = np.round(rng.uniform(0.3, 0.7, 2) * size).astype(int)
    low, high = resolved(settings.aug_mosaic_scale, "input.aug_mosaic_scale")
    parts = []
    # `after` says whether an image lies below the point, and whether it lies to its right.
    for sample, after in zip(samples, np.ndindex(2, 2), strict=True):
        whole = np.array(sample.image.shape[:2])
        scale = _usual_scale(whole, settings) * rng.uniform(low, high)
        scaled = np.maximum(np.round(whole * scale), 1).astype(int)
        image = host_resize.resize(sample.image, scaled.tolist(), settings.aug_mosaic_antialias)
        room = np.minimum(np.where(after, size - meeting, meeting), scaled)
        sample = sample.warped(image, affine.upright(scale=scaled / whole))
        sample = sample.cropped(rng.integers(0, scaled - room + 1), room)
        y, x = corner = np.where(after, meeting, meeting - room)
        canvas[y : y + room[0], x : x + room[1]] = sample.image
        parts.append(sample.warped(canvas, affine.upright(shift=corner)))
    classes = np.concatenate([part.classes for part in parts])
    crowd = np.concatenate([part.crowd for part in parts])
    fields = {key: np.concatenate([part.fields[key] for part in parts]) for key in parts[0].fields}
    unlabelled = [part.unlabelled_classes for part in parts if part.unlabelled_classes is not None]
    in_any = np.any(unlabelled, axis=0) if unlabelled else None
    return Sample(canvas, classes, crowd, fields, unlabelled_classes=in_any, task=parts[0].task)

"""What a model and an exported file have in common: any images in, their detections out."""

import abc
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, overload

import numpy as np
from PIL import Image

from configs.errors import InputError, some_of
from configs.limits import LEAST_TILE_SIDE
from configs.messages import log
from configs.pixel_format import RGB, PixelFormat
from configs.task import Task, kind_of
from dataloader import cores, datasets, fields, images, tiling
from dataloader.checks import crowds
from dataloader.pixels import bands
from dataloader.reading.folder import files_under, image_files
from dataloader.records import Split
from detection import terminal
from detection.predicting import tiles
from modeling.detections import DEFAULT_MIN_SCORE, Detections
from modeling.metrics.evaluator import Evaluation
from modeling.weights.model_folder import Manifest

Picture: TypeAlias = str | os.PathLike[str] | np.ndarray | Image.Image
Pictures: TypeAlias = Picture | Iterable[Picture]
Tile: TypeAlias = bool | int | None
T = TypeVar("T")
U = TypeVar("U")


class Detector(abc.ABC):
    batch_size = 1
    crowds_as_objects = False

    def __init__(
        self,
        manifest: Manifest,
        renames: dict[str, str],
        input_size: tuple[int, int],
        tile_size: tuple[int, int] | None = None,  # of the crops that it is trained on
        pixel_format: PixelFormat | None = None,
    ) -> None:
        self.manifest, self._renames = manifest, renames
        self.class_names = list(manifest.category_ids)
        self.min_score = DEFAULT_MIN_SCORE if manifest.min_score is None else manifest.min_score
        self.tile_size, self.pixel_format = tile_size, pixel_format
        self._trained_size = tile_size or manifest.image_size or input_size
        self.intake = bands.Intake(pixel_format)

    @abc.abstractmethod
    def detect(self, batch: Sequence[np.ndarray], min_score: float) -> Iterable[Detections]:
        """Takes up to `batch_size` images that have passed `intake`."""

    @abc.abstractmethod
    def evaluate(self, split: Split) -> Evaluation:
        """Classes are matched by name, and results carry the split's own ids."""

    @overload
    def predict(
        self, image: list[Any] | tuple[Any, ...], min_score: float | None = ..., tile: Tile = ...
    ) -> list[Detections]: ...
    @overload
    def predict(
        self, image: Picture, min_score: float | None = ..., tile: Tile = ...
    ) -> Detections: ...
    def predict(self, image: Any, min_score: float | None = None, tile: Tile = None) -> Any:
        """Detects the objects in a file, a PIL image, or pixels [height, width, bands].

        Pixels are uint8 RGB, or of the type and bands that the model is trained on. For a folder
        or several images it gives a list, as `stream` would one by one. `min_score` is by default
        the model's own. By default a model tiles if it is trained on tiles. `tile` is True for
        tiles the size of its training images or crops, their side in pixels, or False for none.
        """
        is_folder = isinstance(image, str | os.PathLike) and os.path.isdir(image)
        if is_folder or isinstance(image, list | tuple) or getattr(image, "ndim", 0) == 4:
            several = list(_within([image] if is_folder else image))
            found = self.stream(several, min_score, tile)
            return list(terminal.counting(found, len(several), "images"))
        return next(self.with_pixels([self._read(image)], min_score, tile))[1]

    def stream(
        self, images: Pictures, min_score: float | None = None, tile: Tile = None
    ) -> Iterator[Detections]:
        """Any number of images and folders, in batches and in constant memory.

        A file that cannot be read is named in a warning and left out; `path` tells which is which.
        """
        is_one = isinstance(images, str | os.PathLike | Image.Image)
        given: Any = [images] if is_one or getattr(images, "ndim", 0) == 3 else images
        return (found for _, found in self.with_pixels(self.read(given), min_score, tile))

    def read(self, given: Iterable[Picture]) -> Iterator[tuple[np.ndarray, Path | None]]:
        """Decodes on other threads, a batch ahead."""
        for image, future in _ahead(self._read, _within(given), self.batch_size):
            try:
                yield future.result()
            except InputError as error:
                if not isinstance(image, str | os.PathLike):
                    raise
                log.warning("Skipping %s", error)

    def with_pixels(
        self, read: Iterable[tuple[np.ndarray, Path | None]], min_score: float | None, tile: Tile
    ) -> Iterator[tuple[np.ndarray, Detections]]:
        lowest = self.min_score if min_score is None else min_score
        check_options(lowest, tile)
        tile = bool(self.tile_size) if tile is None else tile
        size = self._trained_size if tile is True else (tile, tile)
        for batch in _batches(read, 1 if tile else self.batch_size):
            pixels = [each for each, _ in batch]
            found = [self._tiled(pixels[0], size, lowest)] if tile else self.detect(pixels, lowest)
            for (image, path), each in zip(batch, found, strict=True):
                yield image, replace(each, path=path)

    def _tiled(self, image: np.ndarray, size: tuple[int, int], min_score: float) -> Detections:
        height, width, _ = image.shape
        windows = tiling.windows((height, width), size)
        crops = (image[y0:y1, x0:x1] for x0, y0, x1, y1 in windows)
        # A weak view of the whole of an object must still be there to outrank a part of it.
        batches = (self.detect(each, min_score / 2) for each in _batches(crops, self.batch_size))
        return tiles.merge(list(itertools.chain(*batches)), windows, min_score)

    def _read(self, image: Picture) -> tuple[np.ndarray, Path | None]:
        if isinstance(image, str | os.PathLike):
            return self.intake(images.read_image(Path(image)), image), Path(image)
        pixels = images.pixels_from(image) if isinstance(image, Image.Image) else np.asarray(image)
        is_plain = self.pixel_format is None and not isinstance(image, Image.Image)
        if self.pixel_format and pixels.ndim == 2:
            pixels = pixels[..., None]
        is_image = pixels.ndim == 3 and pixels.size and pixels.dtype.kind in "uif"
        if not is_image or (is_plain and bands.layout_of(pixels) != RGB):
            dtype, count = self.intake.layout
            wanted = f"{dtype}{' RGB' * is_plain} [height, width, {count}]"
            raise InputError(f"An image must be {wanted}, not {pixels.dtype} {pixels.shape}.")
        return self.intake(pixels, "An image"), None

    def _in_our_classes(self, split: Split) -> Split:
        present = split.class_counts()
        unknown = [name for name in present if name not in self._renames]
        if unknown and len(unknown) == len(present):
            raise InputError(
                f"The data's classes ({some_of(unknown)}) include none of the model's "
                f"({some_of(self.class_names)}). Classes are matched by name."
            )
        if unknown:
            log.warning("The model does not know, and is not scored on: %s", some_of(unknown, 10))
        objects = [each for record in split.records for each in record.objects]
        for key in (self.manifest.task or Task()).fields:
            # Data without a field is scored on the others, but labels that are there must fit.
            if ":" not in kind_of(key) and any(map(fields.of(key).is_given, objects)):
                fields.of(key).check(split.records, "the data")
        split = crowds.split_as_objects(split) if self.crowds_as_objects else split
        return datasets.with_classes(split, self._renames)


def check_options(min_score: float | None, tile: Tile) -> None:
    if min_score is not None and not 0 <= min_score <= 1:
        raise InputError(f"--min_score cannot be {min_score}: scores lie from 0 to 1.")
    if tile is not None and not isinstance(tile, bool) and tile < LEAST_TILE_SIDE:
        raise InputError(f"--tile cannot be {tile}: give {LEAST_TILE_SIDE} pixels or more.")


def _within(given: Iterable[Picture]) -> Iterator[Picture]:
    """Each folder gives way to its images."""
    for each in given:
        if not (isinstance(each, str | os.PathLike) and os.path.isdir(each)):
            yield each
            continue
        found = image_files(files_under(Path(each)))
        if not found:
            raise InputError(f"No images in {each}. They end in {', '.join(images.SUFFIXES)}.")
        yield from found


def _ahead(work: Callable[[T], U], items: Iterable[T], count: int) -> Iterator[tuple[T, Future[U]]]:
    """Unlike an executor's `map`, this takes no more than `count` items before their turn."""
    waiting: deque[tuple[T, Future[U]]] = deque()
    with ThreadPoolExecutor(cores.available()) as pool:
        for item in items:
            # A camera or a PIL sequence hands out one buffer over and over.
            own: Any = item.copy() if isinstance(item, np.ndarray | Image.Image) else item
            waiting.append((own, pool.submit(work, own)))
            if len(waiting) > count:
                yield waiting.popleft()
        yield from waiting


def _batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while batch := list(itertools.islice(remaining, size)):
        yield batch

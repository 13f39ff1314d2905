"""`Detector`: pixels in, detections out. Subclasses write `detect`, and inherit all the rest."""

import abc
import contextlib
import difflib
import itertools
import math
import os
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, overload

import numpy as np
from PIL import Image

from configs import data, limits
from configs.data import RGB, Data, PixelFormat, Places
from configs.errors import InputError, log, some_of
from configs.limits import LEAST_TILE_SIDE
from configs.task import BUILT_IN_FIELDS, Task
from dataloader import crowds, datasets, images, tiling, video
from dataloader.formats import coco
from dataloader.pixels import PixelConverter, for_display, layout_of
from dataloader.reading.folder import files_under, image_files
from detection import terminal
from detection.inference import tiles
from detection_fields import fields
from detection_fields.boxes import iou
from detection_fields.detections import DEFAULT_MIN_SCORE, Detections
from detection_fields.matching import same_class
from detection_fields.records import Record, Split
from modeling.metrics.coco_evaluator import CocoEvaluator
from modeling.metrics.evaluator import Evaluation, Metrics, Precisions
from modeling.weights.model_folder import Manifest, ModelFolder

if TYPE_CHECKING:
    from detection.data.provenance import Training

T = TypeVar("T")
Picture: TypeAlias = str | os.PathLike[str] | bytes | np.ndarray | Image.Image
Pictures: TypeAlias = Picture | int | Iterable[Picture | int]
VideoSource: TypeAlias = video.Video | video.Camera
Classes: TypeAlias = str | Iterable[str] | None
Tile: TypeAlias = bool | int | None
MinScore: TypeAlias = float | Mapping[str, float] | None
Thresholds: TypeAlias = Mapping[str, float]  # the lowest score to keep, of every class

NEVER = math.inf  # the threshold of a class that is left out
AGNOSTIC_IOU = 0.6  # above it, two boxes of different classes are one object
_OTHER_CLASSES = "*"


class Detector(abc.ABC):
    """Detects objects in images. `detection.load` returns one for a model or an export.

    To use a detector from elsewhere, subclass this and write `detect`.
    """

    batch_size = 1  # the most images that `detect` is given at once
    tile_size: tuple[int, int] | None = None  # of the crops that it is trained on, if any
    input_size: tuple[int, int] | None = None
    crowds_as_objects = False
    class_min_scores: Mapping[str, float] = {}  # the default thresholds, where they differ by class
    # `load` sets these. Only scoring needs the images that a model has trained on.
    origin: str | None = None
    is_as_stored = False
    agnostic_iou: float | None = None
    read_training: "Callable[[], Training] | None" = None

    def __init__(
        self,
        classes: Iterable[str] | Mapping[str, int | str],  # names, or ids by name
        min_score: float | None = None,  # its default threshold
        task: Task | None = None,  # its fields; by default the boxes alone
        pixel_format: PixelFormat | None = None,  # by default uint8 RGB
    ) -> None:
        if not isinstance(classes, Mapping):
            classes = {name: number for number, name in enumerate(classes, start=1)}
        self.task = task or Task()
        self.use_manifest(Manifest(dict(classes), min_score, task=self.task))
        self.renames = {name: name for name in classes}  # its class for each name in the data
        self.pixel_format, self.intake = pixel_format, PixelConverter(pixel_format)

    def use_manifest(self, manifest: Manifest) -> None:
        # Takes the classes, and what a run has measured: thresholds and the size of its images.
        self.manifest, self.class_names = manifest, list(manifest.category_ids)
        self.min_score = DEFAULT_MIN_SCORE if manifest.min_score is None else manifest.min_score

    @abc.abstractmethod
    def detect(self, batch: Sequence[np.ndarray], min_score: float) -> Iterable[Detections]:
        """Detects the objects in up to `batch_size` images, each [height, width, bands].

        It may leave out those that score under `min_score`.
        """

    def make_detections(
        self, image: np.ndarray, boxes: Any, scores: Any, labels: Sequence[str], **values: Any
    ) -> Detections:
        """For `detect`: an image's `Detections`, from objects in any order.

        `boxes` are x0 y0 x1 y1 in its pixels, and `values` are those of further fields, by name.
        """
        ids = self.manifest.category_ids
        _require_known(labels, ids, f"{type(self).__name__}.detect")
        values = {"boxes": np.array(boxes, np.float32).reshape(-1, 4)} | values
        if any(len(column) != len(labels) for column in (scores, *values.values())):
            raise InputError(
                f"{type(self).__name__}.detect must give every object a box, a score and a label."
            )
        categories, size = [(name, ids[name]) for name in labels], (image.shape[0], image.shape[1])
        found = Detections.from_fields(values, scores, categories, size, self.task)
        return found[np.argsort(-found.scores, kind="stable")]

    @overload
    def predict(
        self, image: list[Any] | tuple[Any, ...], min_score: MinScore = ..., tile: Tile = ..., *,
        classes: Classes = ..., min_precision: float | None = ...,
    ) -> list[Detections]: ...  # fmt: skip
    @overload
    def predict(
        self, image: Picture, min_score: MinScore = ..., tile: Tile = ..., *,
        classes: Classes = ..., min_precision: float | None = ...,
    ) -> Detections: ...  # fmt: skip
    def predict(
        self,
        image: Any,
        min_score: MinScore = None,
        tile: Tile = None,
        *,
        classes: Classes = None,
        min_precision: float | None = None,
    ) -> Any:
        """Detects the objects in a file or its bytes, a PIL image, or pixels.

        Pixels are [height, width, bands]: uint8 RGB or grey, or like the model's own. For a folder,
        a video or several images it gives a list, as `stream` would one by one. By default a model
        tiles if it is trained on tiles. `tile` is True for tiles the size of its training images or
        crops, their side in pixels, or False for none. `thresholds` explains the other arguments.
        """
        thresholds = self.thresholds(min_score, classes, min_precision)
        check_tile(tile)
        is_batch = isinstance(image, list | tuple) or getattr(image, "ndim", 0) == 4
        if not (is_batch or _is_folder(image) or _is_video(image)):
            (found,) = self.run([self._read(image)], thresholds, tile)
            return _without_file_pixels(found)
        sources = list(_expand_folders(image if is_batch else [image]))
        if any(isinstance(source, int) for source in sources):
            raise InputError("A camera gives frames without end. Take them from `stream`.")
        total = 0 if any(map(_is_video, sources)) else len(sources)
        results = terminal.counting(self._stream(sources, thresholds, tile), total, "images")
        return [_without_file_pixels(found) for found in results]

    def stream(
        self,
        images: Pictures,
        min_score: MinScore = None,
        tile: Tile = None,
        *,
        classes: Classes = None,
        min_precision: float | None = None,
    ) -> Iterator[Detections]:
        """Any number of images, folders and videos, or a camera's index, in constant memory.

        Lists and files go in batches. A camera or an iterator gives each result before its next
        frame is taken. A file that cannot be read is named in a warning and left out; `path` tells
        which is which.
        """
        thresholds = self.thresholds(min_score, classes, min_precision)
        check_tile(tile)
        is_one = isinstance(images, str | os.PathLike | bytes | Image.Image | int)
        sources: Any = [images] if is_one or getattr(images, "ndim", 0) in (2, 3) else images
        groups: Any = [sources] if isinstance(sources, Sized) else ([source] for source in sources)
        return (found for group in groups for found in self._stream(group, thresholds, tile))

    def thresholds(
        self,
        min_score: MinScore = None,
        classes: Classes = None,
        min_precision: float | None = None,
        data: Places | None = None,
    ) -> dict[str, float]:
        """The lowest score that is kept of each class; infinity for a class that is left out.

        `min_score` is one number, or a map by class with `*` for all others. By default it is the
        model's own. `classes` are those to keep. `min_precision` takes the lowest thresholds that
        gave such a precision on the run's validation data, or that give it on `data`. The result
        serves as a `min_score`.
        """
        check_thresholds(min_score, min_precision)
        chosen = _chosen_classes(classes, self.class_names)
        if min_precision is not None:
            curves = zip(self.class_names, self._precisions(data), strict=True)
            chosen_curves = {name: curve for name, curve in curves if name in chosen}
            min_score = _thresholds_for_precision(min_precision, chosen_curves)
        if not isinstance(min_score, Mapping):
            min_score = {} if min_score is None else {_OTHER_CLASSES: min_score}
        _require_known(min_score.keys() - {_OTHER_CLASSES}, self.class_names, "--min_score")
        own = {} if _OTHER_CLASSES in min_score else self.class_min_scores
        given, default = {**own, **min_score}, min_score.get(_OTHER_CLASSES, self.min_score)
        left_out = dict.fromkeys(self.class_names, NEVER)
        return left_out | {name: given.get(name, default) for name in chosen}

    def calibrate(self, images: Sequence[Picture]) -> None:  # noqa: B027
        """A zero-shot detector finds its thresholds in these images. Any other has its own."""

    def evaluate(self, data: Places, split: str | None = None) -> Metrics:
        """Its metrics on labelled data, as `detection eval --json` prints them."""
        terminal.show_messages()
        return self.evaluate_split(self._to_score(data, split)).metrics

    def as_model(self) -> ModelFolder | None:
        # Its settings and weights as they are now, if it is a `Model` of ours.
        return None

    def evaluate_split(self, split: Split) -> Evaluation:
        # Classes are matched by name, and results carry the split's own ids.
        split, evaluator = self.in_our_classes(split), CocoEvaluator(task=self.task)
        evaluator.reset(coco.to_coco(split, self.task))
        for row, found in enumerate(self.run_on_records(split.records, self.thresholds(0))):
            ids = [split.category_ids[name] for name in found.labels]
            evaluator.add(row, replace(found, category_ids=ids))
        return Evaluation(evaluator.result(), evaluator, [])

    def in_our_classes(self, split: Split, quietly: bool = False) -> Split:
        present, renames = split.class_counts(), data.with_synonyms(self.renames)
        unknown = [name for name in present if name not in renames]
        if unknown and len(unknown) == len(present):
            raise InputError(
                f"The data's classes ({some_of(unknown)}) include none of the model's "
                f"({some_of(self.class_names)}). Classes are matched by name."
            )
        if unknown and not quietly:
            log.warning("The model does not know, and is not scored on: %s", some_of(unknown, 10))
        objects = [instance for record in split.records for instance in record.objects]
        for field in fields.for_task(self.task):
            # Data without a field is scored on the others, but labels that are there must fit.
            if field.name in BUILT_IN_FIELDS and any(map(field.is_given, objects)):
                field.check(split.records, "the data")
        split = crowds.split_as_objects(split) if self.crowds_as_objects else split
        return datasets.with_classes(split, renames)

    def read(self, given: Iterable[Picture]) -> Iterator[tuple[np.ndarray, Path | None]]:
        """Decodes images on other threads, a batch ahead. Unreadable files are skipped."""
        for image, future in _prefetch(self._read, _expand_folders(given), self.batch_size):
            try:
                yield future.result()
            except InputError as error:
                if not isinstance(image, str | os.PathLike):
                    raise
                log.warning("Skipping %s", error)

    def open_video(self, source: int | str | os.PathLike[str]) -> VideoSource | None:
        """A camera by its index, or a video. A video that cannot be used is named in a warning."""
        if isinstance(source, int):
            return video.Camera(source)
        try:
            self.intake.check(RGB, source)
            return video.Video(Path(source))
        except InputError as error:
            log.warning("Skipping %s", error)
            return None

    def run(
        self,
        decoded: Iterable[tuple[np.ndarray, Path | None]],
        thresholds: Thresholds,
        tile: Tile = None,
        is_live: bool = False,  # whether an image must not wait for a batch to fill
    ) -> Iterator[Detections]:
        # Every prediction passes through here. Each result holds its image's pixels.
        lowest, tile_size = min(thresholds.values()), self._tile_size(tile)
        for batch in _batches(decoded, 1 if tile_size or is_live else self.batch_size):
            pixels = [image for image, _ in batch]
            if tile_size:
                results: Iterable[Detections] = [self._detect_tiles(pixels[0], tile_size, lowest)]
            else:
                results = self.detect(pixels, lowest)
            for (image, path), found in zip(batch, results, strict=True):
                needed = np.array([thresholds[name] for name in found.labels], np.float32)
                kept = found.scores >= needed
                if self.agnostic_iou is not None:
                    kept = best_of_each_object(found, kept, self.agnostic_iou)
                yield replace(
                    found if kept.all() else found[kept],
                    path=path,
                    pixels=image,
                    class_names=self.class_names,
                    _to_rgb=_to_rgb,
                )

    def run_on_records(
        self, records: Sequence[Record], thresholds: Thresholds
    ) -> Iterator[Detections]:
        counted = terminal.counting(records, len(records), "images")
        decoded = ((self.intake(images.pixels_of(record), record.path), None) for record in counted)
        return self.run(decoded, thresholds)

    def run_on_video(
        self, source: VideoSource, thresholds: Thresholds, tile: Tile
    ) -> Iterator[Detections]:
        name = source.path or "The camera"
        with contextlib.closing(source.frames()) as frames:
            decoded = ((self.intake(frame, name), source.path) for frame in frames)
            results = self.run(decoded, thresholds, tile, is_live=source.path is None)
            for number, found in enumerate(results):
                yield replace(found, frame=number, seconds=round(source.seconds_at(number), 3))

    def _stream(
        self, sources: Iterable[Any], thresholds: Thresholds, tile: Tile
    ) -> Iterator[Detections]:
        for are_videos, group in itertools.groupby(_expand_folders(sources), _is_video):
            if are_videos:
                for source in filter(None, map(self.open_video, group)):
                    yield from self.run_on_video(source, thresholds, tile)
            else:
                yield from map(_without_file_pixels, self.run(self.read(group), thresholds, tile))

    def _read(self, image: Picture) -> tuple[np.ndarray, Path | None]:
        if isinstance(image, str | os.PathLike):
            return self.intake(images.read_image(Path(image)), image), Path(image)
        if isinstance(image, bytes | bytearray):
            return self.intake(images.decode_file(bytes(image), "The bytes"), "An image"), None
        pixels = images.from_pil(image) if isinstance(image, Image.Image) else np.asarray(image)
        must_be_rgb = self.pixel_format is None and not isinstance(image, Image.Image)
        pixels = pixels[..., None] if pixels.ndim == 2 else pixels
        if pixels.shape[2:] == (1,) and pixels.dtype == np.uint8 and self.intake.layout == RGB:
            pixels = pixels.repeat(3, axis=2)
        is_image = pixels.ndim == 3 and pixels.size and pixels.dtype.kind in "uif"
        if not is_image or (must_be_rgb and layout_of(pixels) != RGB):
            dtype, bands = self.intake.layout
            wanted = f"{dtype}{' RGB' if must_be_rgb else ''} [height, width, {bands}]"
            given = f"{pixels.dtype} {pixels.shape}" if pixels.ndim else type(image).__name__
            others = "A path, a file's bytes or a PIL image serves too."
            raise InputError(f"An image must be {wanted}, not {given}. {others}")
        return self.intake(pixels, "An image"), None

    def _tile_size(self, tile: Tile) -> tuple[int, int] | None:
        if tile is None:
            return self.tile_size
        if tile is not True:
            return (tile, tile) if tile else None
        if size := self.tile_size or self.manifest.image_size or self.input_size:
            return size
        raise InputError("This detector has no training size to tile by. Give --tile a side.")

    def _detect_tiles(
        self, image: np.ndarray, size: tuple[int, int], min_score: float
    ) -> Detections:
        windows = tiling.windows((image.shape[0], image.shape[1]), size)
        crops = (image[y0:y1, x0:x1] for x0, y0, x1, y1 in windows)
        by_tile: list[Detections] = []
        for batch in _batches(crops, self.batch_size):
            # A weak detection of a whole object must still be there to outrank a part of it.
            by_tile += self.detect(batch, min_score / 2)
        return tiles.merge(by_tile, windows, min_score)

    def _to_score(self, data: Places, split: str | None = None) -> Split:
        from detection.data import splits

        known = [self.read_training()] if self.read_training else []
        conventions = known[0].conventions if known else Data()
        opened = splits.open_data(data, conventions, crowds_as_objects=self.crowds_as_objects)
        return splits.to_score(opened, splits.named(data), split, [run.provenance for run in known])

    def _precisions(self, data: Places | None) -> list[Precisions]:
        precisions = self.manifest.precisions
        if data:
            precisions = self.evaluate_split(self._to_score(data)).precisions
        if not precisions or len(precisions) != len(self.class_names):
            fault = "This model does not hold its precision on validation data"
            raise InputError(f"{fault}. For --min_precision, give labelled images with --data.")
        return precisions


def best_of_each_object(found: Detections, kept: np.ndarray, min_iou: float) -> np.ndarray:
    """Class-agnostic NMS among the `kept` rows. Within a class, the model's own NMS stands."""
    rivals = (iou(found.boxes, found.boxes) > min_iou) & ~same_class(found.labels, found.labels)
    kept = kept.copy()
    for row in np.flatnonzero(rivals.any(axis=1)):
        kept[row] &= not (kept[:row] & rivals[row, :row]).any()
    return kept


def check_tile(tile: Tile) -> None:
    if tile is not None and not isinstance(tile, bool) and tile < LEAST_TILE_SIDE:
        raise InputError(f"--tile cannot be {tile}: give {LEAST_TILE_SIDE} pixels or more.")


def check_thresholds(min_score: MinScore, min_precision: float | None) -> None:
    if isinstance(min_score, Mapping):
        scores = [score for score in min_score.values() if score != NEVER]
    else:
        scores = [min_score or 0]
    for score in scores:
        if not 0 <= score <= 1:
            raise InputError(f"--min_score cannot be {score}: scores lie from 0 to 1.")
    if min_precision is not None and not 0 < min_precision <= 1:
        raise InputError(f"--min_precision cannot be {min_precision}: give a share, such as 0.9.")
    if min_precision is not None and min_score is not None:
        raise InputError("--min_score and --min_precision each set the thresholds. Give one.")


def _thresholds_for_precision(wanted: float, curves: Mapping[str, Precisions]) -> dict[str, float]:
    """Each class's lowest threshold of that precision, which finds the most objects."""
    thresholds = {
        name: min((score for score, precision in curve if precision >= wanted), default=NEVER)
        for name, curve in curves.items()
    }
    if reached := [f"{name} {score:g}" for name, score in thresholds.items() if score != NEVER]:
        log.info("For a precision of %g, the thresholds are: %s.", wanted, some_of(reached, 20))
    if lacking := [name for name, score in thresholds.items() if score == NEVER]:
        fault = f"No threshold gives a precision of {wanted:g} on the validation data"
        log.warning("%s for %s, so those are left out.", fault, some_of(lacking, 10))
    return thresholds


def _chosen_classes(classes: Classes, names: list[str]) -> list[str]:
    """`cat,dog` names two classes, unless it is the name of one."""
    if classes is None:
        return names
    chosen = []
    for given in [classes] if isinstance(classes, str) else classes:
        chosen += [given] if given in names else str(given).split(",")
    _require_known(chosen, names, "--classes")
    return chosen


def _require_known(given: Iterable[str], names: Collection[str], origin: str) -> None:
    for name in given:
        if name not in names:
            close = difflib.get_close_matches(str(name), list(names), 1)
            hint = f"Did you mean '{close[0]}'?" if close else f"It has {some_of(names, 20)}."
            raise InputError(f"{origin}: the model has no class '{name}'. {hint}")


def _is_folder(source: object) -> bool:
    return isinstance(source, str | os.PathLike) and os.path.isdir(source)


def _is_video(source: object) -> bool:
    """Whether it is a video file or a camera's index."""
    if isinstance(source, str | os.PathLike):
        return video.has_video_suffix(source) and not os.path.isdir(source)
    return isinstance(source, int)


def _expand_folders(sources: Iterable[Any]) -> Iterator[Any]:
    """Replaces each folder by its image files."""
    for source in sources:
        if not _is_folder(source):
            yield source
        elif files := image_files(files_under(Path(source))):
            yield from files
        else:
            raise InputError(f"No images in {source}. They end in {', '.join(images.SUFFIXES)}.")


def _prefetch(
    read: Callable[[Picture], T], sources: Iterable[Picture], count: int
) -> Iterator[tuple[Picture, Future[T]]]:
    """Unlike an executor's `map`, this reads no more than `count` images ahead."""
    waiting: deque[tuple[Picture, Future[T]]] = deque()
    with ThreadPoolExecutor(limits.available_cores()) as pool:
        for source in sources:
            if isinstance(source, np.ndarray | Image.Image):
                source = source.copy()  # a camera or a PIL sequence reuses its buffer
            waiting.append((source, pool.submit(read, source)))
            if len(waiting) > count:
                yield waiting.popleft()
        yield from waiting


def _batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while batch := list(itertools.islice(remaining, size)):
        yield batch


def _without_file_pixels(found: Detections) -> Detections:
    """So that a list of results does not hold all the images."""
    return replace(found, pixels=None) if found.path else found


def _to_rgb(image: Path | np.ndarray) -> np.ndarray:
    return for_display(
        images.read_image(image) if isinstance(image, Path) else np.atleast_3d(image)
    )

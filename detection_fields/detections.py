"""`Detections`: one image's objects on the host, how a model's outputs become them, and drawing."""

import io
import json
import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image, ImageOps
from pycocotools import mask as rle

from configs.errors import InputError, as_input_error
from configs.task import Task
from detection_fields import captions, fields
from detection_fields.records import Record

DEFAULT_MIN_SCORE = 0.4  # for a model that comes with none
_MIN_SIDE = 320  # pixels; a picture under half of this is enlarged, or its captions would hide it
_NOTEBOOK_SIDE = 1024

Category = tuple[str, int | str]  # a class's name and id


class Column(list[Any]):
    """A list that compares with one value as an array does, so `labels == "cat"` picks rows."""

    def __eq__(self, other: object) -> Any:
        if isinstance(other, str | int | float | np.generic):
            return np.array([value == other for value in self], bool)
        return super().__eq__(other)

    def __ne__(self, other: object) -> Any:
        equal = self == other
        return ~equal if isinstance(equal, np.ndarray) else not equal

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, int | np.integer):
            return super().__getitem__(rows)
        return Column(self[row] for row in np.arange(len(self))[rows])


def _plain_rgb(image: Path | np.ndarray) -> np.ndarray:
    """An 8-bit file or array as RGB. A `Detector` gives its results a reader of any image."""
    if isinstance(image, Path):
        with as_input_error(image, "Give its pixels."), Image.open(image) as opened:
            if not opened.mode.startswith(("I", "F")):  # Pillow would clip deeper pixels
                return np.asarray(ImageOps.exif_transpose(opened).convert("RGB"))
            image = np.asarray(opened)
    if image.dtype != np.uint8 or image.shape[2:] not in ((), (1,), (3,), (4,)):
        raise InputError(f"Give uint8 RGB pixels to draw on, not {image.dtype} {image.shape}.")
    image = np.atleast_3d(image)
    return image.repeat(3, axis=2) if image.shape[2] == 1 else image[..., :3]


@dataclass(frozen=True)
class Detections:
    """The objects detected in one image, by falling score. A notebook shows them drawn."""

    boxes: np.ndarray  # float32 [n, 4], x0 y0 x1 y1
    scores: np.ndarray  # float32 [n]
    labels: list[str]  # the class names
    category_ids: list[int | str]  # the classes' ids in the training data
    image_size: tuple[int, int]  # height, width
    encoded_masks: list[dict[str, Any]] | None = None  # COCO RLE, from a mask model
    path: Path | None = None  # the image's file, if it had one
    other_fields: dict[str, Any] = field(default_factory=dict)  # `get` reads these by name
    task: Task = field(default_factory=Task, repr=False, kw_only=True)  # has the fields' options
    frame: int | None = None  # its number in a video or from a camera, counted from 0
    seconds: float | None = None  # since the first frame
    track_ids: np.ndarray | None = field(default=None, kw_only=True)  # int [n], with `--track`
    class_names: Sequence[str] = field(default=(), repr=False)  # all of the model's
    pixels: np.ndarray | None = field(default=None, repr=False)  # kept if there is no image file
    # Turns a file or pixels into uint8 RGB. The readers of images lie in a higher package.
    _to_rgb: Callable[[Path | np.ndarray], np.ndarray] = field(
        default=_plain_rgb, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        for name in ("labels", "category_ids"):
            object.__setattr__(self, name, Column(getattr(self, name)))

    @classmethod
    def from_fields(
        cls,
        values: dict[str, Any],
        scores: Any,
        found: Sequence[Category],
        size: tuple[int, int],
        task: Task | None = None,
    ) -> Self:
        """The reverse of `field_values`. `found` has each object's class name and id."""
        others = dict(values)
        boxes, masks = others.pop("boxes"), others.pop("masks", None)
        labels, ids = [name for name, _ in found], [id_ for _, id_ in found]
        scores, task = np.asarray(scores, np.float32), task or Task()
        return cls(boxes, scores, labels, ids, size, masks, None, others, task=task)

    @classmethod
    def from_labels(cls, record: Record, task: Task | None = None) -> Self:
        # An image's labels as detections of score 1, with the task's fields or all that it holds.
        task = task or fields.held_by([record])
        kinds = fields.for_task(task)
        entries = [
            {"score": 1} | {kind.coco_key: kind.label(instance) for kind in kinds}
            for instance in record.objects
        ]
        names = [instance.name for instance in record.objects]
        return cls.from_coco(entries, names, (record.height, record.width), task)

    @classmethod
    def from_coco(
        cls, entries: list[dict[str, Any]], names: list[str], size: tuple[int, int], task: Task
    ) -> Self:
        # The reverse of `to_coco`. `names` has each entry's class, which also serves as its id.
        values = {}
        for key, kind in zip(task.fields, fields.for_task(task), strict=True):
            values[key] = kind.stack(
                [kind.from_coco(entry.get(kind.coco_key), size) for entry in entries]
            )
        scores = [entry["score"] for entry in entries]
        return cls.from_fields(values, scores, [(name, name) for name in names], size, task)

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: Any) -> Self:
        """Selects by booleans, a slice or indices, as in `found[found.scores > 0.9]`."""
        if isinstance(rows, bool | np.bool_):
            raise InputError("One True or False picks no detections. Give one for each of them.")
        rows = np.atleast_1d(np.arange(len(self))[rows])
        picked = {
            key: fields.find(key, self.task).stack([values[row] for row in rows])
            for key, values in self.field_values.items()
        }
        boxes, masks = picked.pop("boxes"), picked.pop("masks", None)
        return replace(
            self,
            boxes=boxes,
            scores=self.scores[rows],
            labels=[self.labels[row] for row in rows],
            category_ids=[self.category_ids[row] for row in rows],
            encoded_masks=masks,
            other_fields=picked,
            track_ids=None if self.track_ids is None else self.track_ids[rows],
        )

    @property
    def field_values(self) -> dict[str, Any]:
        """The values of all its fields, one for each object, keyed as in `Task.fields`."""
        masks = {} if self.encoded_masks is None else {"masks": self.encoded_masks}
        return {"boxes": self.boxes} | masks | self.other_fields

    def by_field(self) -> list[tuple[fields.Field, Any]]:
        return [(fields.find(key, self.task), values) for key, values in self.field_values.items()]

    def get(self, name: str) -> Any:
        """The values of the field that has this `name`, or None if the model predicts none."""
        return next((values for kind, values in self.by_field() if kind.name == name), None)

    @cached_property
    def masks(self) -> np.ndarray | None:
        """The masks as bool [n, height, width], from a mask model."""
        if self.encoded_masks is None:
            return None
        masks = [rle.decode(mask) for mask in self.encoded_masks]
        return np.array(masks, bool).reshape(-1, *self.image_size)

    @property
    def keypoints(self) -> np.ndarray | None:
        """float32 [n, points, 3] from a keypoint model: x, y and a score."""
        return self.get("keypoints")

    @property
    def corners(self) -> np.ndarray | None:
        """float32 [n, 4, 2] from a model of rotated boxes: x and y of the corners in turn."""
        return self.get("corners")

    def counts(self) -> Counter[str]:
        """The number of objects of each class."""
        return Counter(self.labels)

    def to_coco(self) -> list[dict[str, Any]]:
        """The entries of a COCO result file, without their `image_id`."""
        entries: list[dict[str, Any]] = [{"category_id": id_} for id_ in self.category_ids]
        for kind, values in self.by_field():
            for entry, value, score in zip(entries, values, self.scores, strict=True):
                entry |= {kind.coco_key: kind.to_coco(value), "score": round(float(score), 6)}
                entry |= kind.result_keys()
        return entries

    def entries(self) -> list[dict[str, Any]]:
        """The objects as `predictions.json` lists them, without their `file_name`."""
        when = {} if self.frame is None else {"frame": self.frame, "seconds": self.seconds}
        pairs = zip(self.labels, self.to_coco(), strict=True)
        entries = [when | {"category": label} | entry for label, entry in pairs]
        for entry, id_ in zip(
            entries, () if self.track_ids is None else self.track_ids, strict=False
        ):
            entry["track_id"] = int(id_)
        return entries

    def to_supervision(self) -> Any:
        """The same as a `supervision.Detections`, for that library's annotators and zones."""
        try:
            import supervision
        except ImportError as error:
            raise InputError("to_supervision needs a library: pip install supervision") from error
        names = list(self.class_names or self.counts())
        data: dict[str, Any] = {"class_name": np.array(self.labels, str)}
        data |= {} if self.corners is None else {"xyxyxyxy": self.corners}
        numbers = np.array([names.index(label) for label in self.labels], int)
        return supervision.Detections(
            self.boxes, self.masks, self.scores, numbers, self.track_ids, data
        )

    def draw(self, pixels: np.ndarray | None = None) -> Image.Image:
        """The image with the detections drawn, as `detection predict` writes it."""
        pixels = self.pixels if pixels is None else pixels
        if pixels is not None:
            rgb = self._to_rgb(pixels)
        elif self.path and self.frame is None:
            rgb = self._to_rgb(self.path)
        else:
            advice = "Give its pixels, or take a video's frames from `stream`"
            raise InputError(f"These detections do not hold their image. {advice}.")
        if rgb.shape[:2] != self.image_size:
            sizes = f"{self.image_size}, not {rgb.shape[:2]}"
            raise InputError(
                f"These detections are of an image whose height and width are {sizes}."
            )
        longer = max(self.image_size)
        side = longer * math.ceil(_MIN_SIDE / longer) if longer < _MIN_SIDE / 2 else None
        return draw(rgb, self, self.class_names or list(self.counts()), side=side)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes the drawing, or `entries` if the name ends in `.json`."""
        path = Path(path).expanduser()
        if self.path and path.exists() and self.path.exists() and path.samefile(self.path):
            raise InputError(f"{path} is the image itself. Give another name.")
        with as_input_error(path, "Give a name that ends in .jpg, .png or .json.", ValueError):
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.suffix.lower() == ".json":
                named = {"file_name": self.path.name} if self.path else {}
                entries = [named | entry for entry in self.entries()]
                path.write_text(json.dumps(entries, ensure_ascii=False), "utf-8")
            else:
                self.draw().save(path, quality=92)
        return path

    def _repr_png_(self) -> bytes | None:
        try:
            picture = self.draw()
        except InputError:  # the notebook then shows the numbers
            return None
        picture.thumbnail((_NOTEBOOK_SIDE, _NOTEBOOK_SIDE))
        picture.save(content := io.BytesIO(), "PNG")
        return content.getvalue()


def unbatch(
    inputs: dict[str, np.ndarray],
    outputs: dict[str, np.ndarray],
    categories: Sequence[Category],
    min_score: float = 0.0,
    task: Task | None = None,
) -> Iterator[Detections]:
    """Splits the outputs of `post_processing` by image, and maps them to the original pixels.

    `categories` are those of class 1, 2 and so on.
    """
    task = fields.predicted(task or Task(), outputs)
    kinds = fields.for_task(task)
    for row, scale in enumerate(inputs["scale"]):
        size = np.round(inputs["image_size"][row] / scale)
        image_outputs = {key: outputs[key][row] for key in ("scores", "classes", "num_detections")}
        image_outputs |= {
            kind.name: kind.map_back(outputs[kind.name][row], scale, size, np) for kind in kinds
        }
        yield decode(image_outputs, (int(size[0]), int(size[1])), categories, min_score, task)


def decode(
    outputs: dict[str, np.ndarray],
    size: tuple[int, int],
    categories: Sequence[Category],
    min_score: float,
    task: Task,
) -> Detections:
    """Decodes one image's outputs that are in its original pixels, as an export's are."""
    rows = np.flatnonzero(outputs["scores"][: outputs["num_detections"]] >= min_score)
    kinds = {name: fields.find(name, task) for name in fields.predicted(task, outputs).fields}
    boxes = outputs["boxes"][rows].astype(np.float32)
    values = {
        key: kind.decode(outputs[kind.name][rows], boxes, size) for key, kind in kinds.items()
    }
    found = [categories[number - 1] for number in outputs["classes"][rows]]
    return Detections.from_fields(values, outputs["scores"][rows], found, size, task)


def draw(
    pixels: np.ndarray,
    detections: Detections,
    class_names: Sequence[str],
    with_scores: bool = True,
    side: int | None = None,
) -> Image.Image:
    """Draws each field on uint8 RGB pixels, the boxes last, and then the captions.

    With `side`, the picture is scaled to that longer side before anything is drawn.
    """
    image = Image.fromarray(pixels)
    if side:
        image = ImageOps.contain(image, (side, side))
    scale = image.width / pixels.shape[1]
    boxes = detections.boxes * scale
    colours = [fields.class_colour(class_names.index(label)) for label in detections.labels]

    # Captions are sized for the whole image in view; but a reader zooms in on a crowded one.
    font_size = max(image.size) / 55
    if len(boxes) > captions.CROWDED:
        font_size = min(font_size, np.median(boxes[:, 2:] - boxes[:, :2]) / 4)
    font_size = max(10, int(font_size))

    canvas = fields.Canvas(image, scale, boxes, colours, line_width=font_size // 6)
    shown = detections.by_field()
    if any(kind.replaces_box for kind, _ in shown):
        shown = shown[1:]
    for kind, values in reversed(shown):
        kind.draw(canvas, values)

    texts = [
        [label] * (len(class_names) > 1) + [f"{score:.2f}"] * with_scores
        for label, score in zip(detections.labels, detections.scores, strict=True)
    ]
    if detections.track_ids is not None:
        texts = [
            [f"#{id_}", *text[:-1]] for id_, text in zip(detections.track_ids, texts, strict=True)
        ]
    written = captions.draw(image, boxes, colours, texts, font_size)
    if len(class_names) > 1 and written != texts:
        captions.draw_legend(image, dict(zip(detections.labels, colours, strict=True)))
    return image

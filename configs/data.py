"""The settings of where the data lies, of its classes, and of how its images become batches."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeVar

from pydantic import AfterValidator, Field, model_validator

from configs import section
from configs.errors import InputError
from configs.limits import LEAST_TILE_SIDE
from configs.section import (
    Auto,
    Count,
    Duration,
    Fraction,
    Natural,
    Positive,
    Section,
    resolved,
    retired,
    setting,
)

PixelType = Literal["uint8", "uint16", "int16", "float32"]
Range = tuple[float, float]
Place = str | os.PathLike[str]
Places = Place | Sequence[Place]
Degrees = Annotated[float, Field(ge=0, le=45)]
TileSide = Annotated[Count, Field(ge=LEAST_TILE_SIDE)]
CONVENTIONS = "empty_images", "rotated_boxes"  # the settings that say what labels mean
_FIRST_DATA_SETTINGS = {"path", "val_path", "images", "format", "more_val"}
T = TypeVar("T")

# The six classes that COCO and Pascal VOC spell differently. Darknet's list has VOC's spelling.
_COCO_SPELLING = {
    "aeroplane": "airplane",
    "diningtable": "dining table",
    "motorbike": "motorcycle",
    "pottedplant": "potted plant",
    "sofa": "couch",
    "tvmonitor": "tv",
}
_SYNONYMS = _COCO_SPELLING | {coco: voc for voc, coco in _COCO_SPELLING.items()}


class Layout(NamedTuple):
    """The type and the bands of a decoded image. An 8-bit grey image is decoded to RGB."""

    dtype: str = "uint8"
    bands: int = 3

    def __str__(self) -> str:
        return f"{self.bands} band{'s' * (self.bands > 1)} of {self.dtype}"


RGB = Layout()


@dataclass(frozen=True)
class PixelFormat:
    """The images that a model takes, where they are not plain 8-bit RGB."""

    dtype: str
    bands: int
    channels: tuple[int, ...]  # the bands that are used
    ranges: tuple[Range, ...]  # for each of those, the values that become 0 and 255

    @property
    def layout(self) -> Layout:
        return Layout(self.dtype, self.bands)

    @property
    def is_plain(self) -> bool:
        """Whether these are ordinary grey or RGB pictures that happen to be saved with 16 bits."""
        is_whole = self.channels in ((0,), (0, 1, 2)) and len(self.channels) == self.bands
        return is_whole and self.dtype == "uint16" and {*self.ranges} == {(0, 2**16 - 1)}

    def inputs(self) -> list[tuple[int, float, float]]:
        """The band and the range of each input channel. One or two bands repeat to make three."""
        used = [(band, *limits) for band, limits in zip(self.channels, self.ranges, strict=True)]
        return (used * 3)[: max(3, len(used))]

    def __str__(self) -> str:
        ranges = [f"{low:g} to {high:g}" for low, high in self.ranges]
        text = f"{self.layout}, from {', '.join(ranges if len({*ranges}) > 1 else ranges[:1])}"
        is_all = self.channels == tuple(range(self.bands))
        return text if is_all else f"{text} in the bands {list(self.channels)}"


def listed(given: Places) -> list[str]:
    places = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for place in (places := list(places)):
        if not isinstance(place, str | os.PathLike):
            raise InputError(f"Give a path, or a list of paths, and no {type(place).__name__}.")
    return [os.fspath(place) for place in places]


def is_url(path: object) -> bool:
    """Whether only `tf.io.gfile` can reach the path, as with `gs://…`."""
    return isinstance(path, str) and "://" in path


def _is_convention(value: str) -> str:
    if not re.fullmatch("auto|(centre|corner) (degrees|radians) (anti)?clockwise", value):
        raise ValueError(
            "three words: centre or corner, degrees or radians, clockwise or anticlockwise"
        )
    return value


def _is_fold(value: str) -> str:
    found = re.fullmatch(r"(\d+)/(\d+)", value)
    if not (found and 1 <= int(found[1]) <= int(found[2]) > 1):
        raise ValueError("one of several folds, counted from 1, such as 2/5")
    return value


class Data(Section):
    path: str | None = setting(None, "The training data (`--data`); null uses the demo set.")
    more_paths: tuple[str, ...] = setting((), "Further data sets that join it (`--data` again).")
    val_path: str | None = setting(None, "A separate validation data set (`--val_data`).")
    images: str | None = setting(None, "The images' folder, if it is separate (`--images`).")
    format: str | None = setting(None, "The label format to read, if the data holds several.")
    more_val: dict[str, str] = setting({}, "Further validation sets, as a map from name to path.")
    empty_images: Literal["auto", "background", "unlabelled"] = setting(
        "auto",
        "What an image with no object is; `auto` leaves out CVAT's and VIA's untouched ones.",
    )
    rotated_boxes: Annotated[str, AfterValidator(_is_convention)] = setting(
        "auto", "How to read COCO boxes of five numbers, such as `centre degrees anticlockwise`."
    )
    fold: Annotated[str, AfterValidator(_is_fold)] | None = setting(
        None, "The part of the train and val images to validate on, such as `2/5` (`--fold`)."
    )
    hold_out: Literal["auto", "content", "position"] = retired("auto")  # now in a run's `Lineage`

    @model_validator(mode="before")
    @classmethod
    def _as_it_was_run(cls, given: Any) -> Any:
        """The first release wrote exactly these keys, and held images out by position."""
        is_whole = isinstance(given, dict) and given.keys() == _FIRST_DATA_SETTINGS
        return given | {"hold_out": "position"} if is_whole else given

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.more_paths and not self.path:
            raise ValueError("more_paths needs a path to join")
        return self

    @property
    def paths(self) -> list[str]:
        return [self.path, *self.more_paths] if self.path else []


class Teacher(Section):
    path: str | None = setting(None, "A MODEL or an export to learn from too (`--teacher`).")
    unlabelled: str | None = setting(None, "The folder of images for it to label (`--unlabelled`).")
    sure_from: Fraction | None = setting(
        None, "The lowest score of a detection that becomes a label; null is the teacher's own."
    )
    unsure_from: Fraction | None = setting(
        None, "The lowest score of one that is not background either; null is half of that."
    )


class Input(Section):
    classes: tuple[str, ...] | dict[str, str] | Auto = setting(
        "auto", "The classes to train on: a list, or a map from the data's names to the model's."
    )
    output_size: tuple[Count, Count] | Auto = setting(
        (640, 640), "The height and width that images are resized into."
    )
    keep_aspect_ratio: bool | Auto = setting(
        True, "Pad images to `output_size`; false stretches them, as `auto` does to save padding."
    )
    shorter_side: Count | None = setting(None, "An upper limit on a resized image's shorter side.")
    antialias: bool | Auto = setting(
        False, "Shrink images by averaging over areas; `auto` does, unless the run began without."
    )
    tile: tuple[TileSide, TileSide] | Literal["auto", "off"] = setting(
        "off", "The height and width of the crops to train and predict on, in the images' pixels."
    )
    channels: Annotated[tuple[Natural, ...], Field(min_length=1)] | None = setting(
        None, "The bands to use, counted from 0, with red, green and blue first; null uses all."
    )
    pixel_range: Range | tuple[Range, ...] | None = setting(
        None, "The values that are black and white, or a pair for each channel; null finds them."
    )
    pixel_type: PixelType | None = setting(
        None, "The type of the images' values. It is found, and stays null for 8-bit RGB."
    )
    num_bands: Count | None = setting(None, "The images' number of bands, which is found likewise.")
    max_num_instances: Count | Auto = setting(100, "The most objects per image used in training.")
    aug_rand_hflip: bool = setting(True, "Flip images horizontally with probability 0.5.")
    aug_rand_vflip: bool = setting(False, "Flip images vertically with probability 0.5.")
    aug_rand_quarter_turns: bool = setting(False, "Rotate images by random multiples of 90°.")
    aug_rotate_degrees: Annotated[float, Field(ge=0, le=180)] = setting(
        0.0, "The maximum random rotation, in degrees; 180 is free rotation."
    )
    aug_rotate_probability: Fraction = setting(1.0, "The probability of a rotation and a shear.")
    aug_shear_degrees: Degrees = setting(0.0, "The maximum random shear, in degrees.")
    aug_color_jitter: Fraction = setting(0.0, "The strength of colour jitter, from 0 to 1.")
    aug_mosaic: Fraction = setting(0.0, "The probability that an example is a four-image mosaic.")
    aug_mosaic_scale: tuple[Positive, Positive] | Auto = setting(
        (0.5, 1.0), "The range of scales of a mosaic's images; `auto` enlarges only small objects."
    )
    aug_mosaic_antialias: bool = setting(False, "Shrink a mosaic's images by averaging over areas.")
    aug_scale_min: Positive = setting(1.0, "The minimum factor of random scale jitter.")
    aug_scale_max: Positive = setting(1.0, "The maximum factor of random scale jitter.")
    aug_plain_ending: Duration = setting(0, "The final period without scale jitter or mosaics.")
    repeat_factor_threshold: Fraction = setting(
        0.0, "Oversample the classes that occur in less than this share of the images; 0 is off."
    )
    skip_crowd_during_training: bool = setting(
        True, "Ignore crowd regions in training; false treats them as ordinary objects."
    )
    crowds_as_objects: bool = setting(
        False, "Read crowds and `difficult` objects as ordinary ones, in training and evaluation."
    )
    match_threshold: Fraction = setting(0.5, "The lowest IoU of a positive anchor.")
    unmatched_threshold: Fraction = setting(0.5, "Anchors below this IoU are negative.")
    strict: bool = setting(False, "Refuse faulty images and labels instead of skipping them.")
    cache_megabytes: Natural = setting(1024, "The size of each process's cache of decoded images.")
    workers: Natural | Auto = setting(
        "auto",
        "The processes that load training examples; 0 uses threads, as `auto` does on a CPU.",
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.aug_scale_min > self.aug_scale_max:
            raise ValueError("aug_scale_min must not exceed aug_scale_max")
        if self.aug_mosaic_scale != "auto" and self.aug_mosaic_scale[0] > self.aug_mosaic_scale[1]:
            raise ValueError("aug_mosaic_scale must go from a lower value to a higher one")
        if section.parse_duration(self.aug_plain_ending).unit == "minute":
            raise ValueError("aug_plain_ending cannot be in minutes: give steps, epochs or %")
        if self.unmatched_threshold > self.match_threshold:
            raise ValueError("unmatched_threshold must not exceed match_threshold")
        if not self.classes:
            raise ValueError("classes is empty: name at least one, or use auto")
        if any(low >= high for low, high in self.ranges_for(len(self.channels or ())) or ()):
            raise ValueError("pixel_range must go from a lower value to a higher one")
        return self

    def ranges_for(self, count: int) -> tuple[Range, ...] | None:
        """`pixel_range` with a pair for each of so many channels. A count of 0 takes any number."""
        given: Any = self.pixel_range
        if given and not isinstance(given[0], tuple):
            return (given,) * (count or 1)
        if given is not None and count not in (0, len(given)):
            raise InputError(f"input.pixel_range has {len(given)} pairs for {count} channels")
        return tuple(given) if given else None

    @property
    def pixel_format(self) -> PixelFormat | None:
        """None for plain 8-bit RGB."""
        if not (self.pixel_type and self.num_bands):
            return None
        channels = self.channels or tuple(range(self.num_bands))
        ranges = self.ranges_for(len(channels))
        return PixelFormat(self.pixel_type, self.num_bands, channels, ranges) if ranges else None

    @property
    def num_channels(self) -> int:
        """The number of channels of the network's input."""
        return len(self.pixel_format.inputs()) if self.pixel_format else 3

    @property
    def tile_size(self) -> tuple[int, int] | None:
        return None if isinstance(self.tile, str) else self.tile

    @property
    def renames(self) -> dict[str, str]:
        """The model's class for each name in the data. A model's own names stand for themselves."""
        classes = resolved(self.classes, "input.classes")
        if isinstance(classes, dict):
            return {name: name for name in classes.values()} | classes
        return {name: name for name in classes}

    @property
    def class_names(self) -> list[str]:
        """The model's classes. Class 1 is the first; 0 is the background."""
        return list(dict.fromkeys(self.renames.values()))

    @property
    def size(self) -> tuple[int, int]:
        return resolved(self.output_size, "input.output_size")


def with_synonyms(by_name: dict[str, T]) -> dict[str, T]:
    """The same map, in which a name's other spelling leads to its value too."""
    others = {_SYNONYMS[name]: value for name, value in by_name.items() if name in _SYNONYMS}
    return by_name | {name: value for name, value in others.items() if name not in by_name}


def as_in_coco(names: Sequence[str]) -> list[str]:
    """COCO's 80 classes in COCO's own spelling. Any other list stays as it is."""
    is_coco = len(names) == 80 and all(name in names for name in _COCO_SPELLING)
    return [_COCO_SPELLING.get(name, name) for name in names] if is_coco else list(names)

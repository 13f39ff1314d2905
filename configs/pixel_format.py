"""How the values that images hold become the 8-bit channels of a network's input."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

PixelType = Literal["uint8", "uint16", "int16", "float32"]
Range = tuple[float, float]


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
        used = [(band, *each) for band, each in zip(self.channels, self.ranges, strict=True)]
        return (used * 3)[: max(3, len(used))]

    def __str__(self) -> str:
        ranges = [f"{low:g} to {high:g}" for low, high in self.ranges]
        text = f"{self.layout}, from {', '.join(ranges if len({*ranges}) > 1 else ranges[:1])}"
        is_all = self.channels == tuple(range(self.bands))
        return text if is_all else f"{text} in the bands {list(self.channels)}"

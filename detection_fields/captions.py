"""Places and renders the captions of detections, in any script that a font on this machine has."""

import functools
import importlib.metadata
import itertools
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from configs.errors import log

Colour = tuple[int, ...]
CROWDED = 10  # objects in an image, above which its captions shrink
LINE_HEIGHT = 1.3  # in font sizes
_font = functools.lru_cache(maxsize=32)(ImageFont.truetype)


def draw(
    image: Image.Image,
    boxes: np.ndarray,
    colours: Sequence[Colour],
    texts: list[list[str]],
    size: int,
) -> list[list[str]]:
    """Captions each box, above or within it, and returns the words that found room.

    A caption must not cover a better scored one, or a crowd of objects smaller than itself. Where
    the whole does not fit, one of its words may.
    """
    height, written = round(LINE_HEIGHT * size), []
    covered = np.zeros((image.height, image.width), bool)
    for (x0, y0, x1, y1), colour, text in zip(boxes.astype(int), colours, texts, strict=True):
        written.append(list[str]())
        options = [text, *([word] for word in text)] if text else []
        for words, top in itertools.product(options, (y0 - height, y0, y1 - height)):
            width = _width(words, size)
            x, y = max(0, min(x0, image.width - width)), max(0, top)
            hides_others = len(texts) > CROWDED and width > 2 * (x1 - x0)
            if not (hides_others or covered[y : y + height, x : x + width].any()):
                covered[y : y + height, x : x + width], written[-1] = True, words
                _write(image, words, x, y, colour, size)
                break
    return written


def draw_legend(image: Image.Image, colours: dict[str, Colour]) -> None:
    """Names the colours along the lower edge, in as many rows as a quarter of the image holds."""
    size = max(10, max(image.size) // 55)
    x, y = 0, image.height - (height := round(LINE_HEIGHT * size))
    for name, colour in sorted(colours.items()):
        if x and x + _width([name], size) > image.width:
            x, y = 0, y - height
        if y >= 0.75 * image.height:
            _write(image, [name], x, y, colour, size)
        x += _width([name], size)


def _width(words: list[str], size: int) -> int:
    return sum(render(word, size).width + size // 3 for word in words)


def _write(image: Image.Image, words: list[str], x: int, y: int, colour: Colour, size: int) -> None:
    pen = ImageDraw.Draw(image)
    pen.rectangle((x, y, x + _width(words, size), y + round(LINE_HEIGHT * size)), fill=colour)
    for word in words:
        pen.bitmap((x + size // 6, y), render(word, size), fill="black")
        x += _width([word], size)


@functools.lru_cache(maxsize=1024)
def render(text: str, size: int) -> Image.Image:
    """One line of text as a mask, in a font of that size."""
    runs = [(run, _font(path, size)) for path, run in _runs(" ".join(text.split()))]
    starts = [0, *itertools.accumulate(round(font.getlength(run)) for run, font in runs)]
    mask = Image.new("L", (starts[-1], round(LINE_HEIGHT * size)))
    for (run, font), x in zip(runs, starts, strict=False):
        ImageDraw.Draw(mask).text((x, size), run, fill=255, font=font, anchor="ls")
    return mask


@functools.cache
def _runs(text: str) -> list[tuple[str, str]]:
    """Splits the text into runs of one font. A single run keeps its shaping and direction."""
    if whole := _font_with(text):
        return [(whole, text)]
    if not all(map(_font_with, text)):
        advice = "Install one that does, such as Noto (Debian: fonts-noto-core, fonts-noto-cjk)."
        fault = f"No font here has the letters of '{text}', so they are drawn as codes."
        log.warning("%s %s", fault, advice)
        text = "".join(char if _font_with(char) else f"[{ord(char):X}]" for char in text)
    return [(str(path), "".join(run)) for path, run in itertools.groupby(text, _font_with)]


def _font_with(text: str) -> str | None:
    if (needed := set(map(ord, text))) <= _code_points(_default_font()):
        return _default_font()
    return next((path for path in _installed_fonts() if needed <= _code_points(path)), None)


@functools.cache
def _default_font() -> str:
    """DejaVu has Latin, Greek, Cyrillic, Hebrew and Arabic. Pillow's font lacks most accents."""
    matplotlib = importlib.metadata.distribution("matplotlib")
    return str(matplotlib.locate_file("matplotlib/mpl-data/fonts/ttf/DejaVuSans.ttf"))


@functools.cache
def _installed_fonts() -> list[str]:
    """Plain sans-serif faces first."""
    from matplotlib import font_manager  # slow, and most names do without

    paths = font_manager.findSystemFonts()
    return sorted(paths, key=lambda path: ("Sans" not in path, "Regular" not in path, path))


@functools.cache
def _code_points(path: str) -> frozenset[int]:
    from matplotlib import ft2font

    try:
        _font(path, 13)  # a bitmap font comes in a few sizes only
        return frozenset(ft2font.FT2Font(path).get_charmap())
    except (OSError, RuntimeError):
        return frozenset()

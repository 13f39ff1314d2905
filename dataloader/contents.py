"""Tells images by their content, whatever their names and places."""

import hashlib
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from configs.errors import blaming
from dataloader import cores
from dataloader.reading.folder import grouped
from dataloader.records import Record

Image = Record | Path


def checksum(image: Image) -> str:
    """The image's size and hash. Models store these, so their form must stay as it is.

    An image within a larger file is slow to reach, so its name and its size stand for it.
    """
    path = image if isinstance(image, Path) else image.path
    if isinstance(image, Record) and image.stored:
        content = repr((path.name, image.height, image.width)).encode()
    else:
        with blaming(path, "Replace the file or remove it."):
            content = path.read_bytes()
    return f"{size(image)} {hashlib.sha256(content).hexdigest()[:16]}"


def checksums(images: Sequence[Image]) -> list[str]:
    with ThreadPoolExecutor(cores.available()) as pool:
        return list(pool.map(checksum, images))


def size(image: Image) -> int:
    if isinstance(image, Path):
        return image.stat().st_size
    return image.height * image.width if image.stored else size(image.path)


def among(images: Sequence[Image], known: Collection[str]) -> dict[int, str]:
    """By row, the checksums that are `known`. Only the files of a known size are read."""
    sizes, wanted = {int(each.split()[0]) for each in known}, set(known)
    rows = [row for row, each in enumerate(images) if size(each) in sizes]
    found = zip(rows, checksums([images[row] for row in rows]), strict=True)
    return {row: each for row, each in found if each in wanted}


def repeats(images: Sequence[Image], of: Sequence[Image]) -> dict[int, list[int]]:
    """For each of the images that is also in `of`, its rows there."""
    sizes = set(map(size, images))
    rows = [row for row, each in enumerate(of) if size(each) in sizes]
    by_row = dict(zip(rows, checksums([of[row] for row in rows]), strict=True))
    places = grouped(rows, by_row.__getitem__)
    return {row: places[each] for row, each in among(images, places).items()}

"""Keeps a long job's results on the disk, image by image, so that it resumes and holds none."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from configs.errors import log
from detection import terminal
from detection.storage import files

T = TypeVar("T")
Coco = dict[str, Any]


class Journal:
    """A COCO file of each image, on a line of its own. An image that was skipped has `null`."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def fill(self, items: Sequence[T], label: Callable[[T], Coco | None], noun: str) -> None:
        """Labels those of the items that have no line yet."""
        with self._path.open("a+b") as file:
            file.seek(0)
            whole = [len(line) for line in file if line.endswith(b"\n")]
            file.truncate(sum(whole))  # a kill may have cut the last line short
            if whole:
                log.info("Resuming: %d of %d %s are done.", len(whole), len(items), noun)
            for item in terminal.counting(items[len(whole) :], len(items) - len(whole), noun):
                file.write(f"{files.to_json(label(item), ascii_only=True)}\n".encode())
                file.flush()

    def __iter__(self) -> Iterator[Coco]:
        with self._path.open("rb") as file:
            yield from filter(None, map(json.loads, file))


def write_joined(parts: Callable[[], Iterator[Coco]], path: Path) -> None:
    """Writes the images' files as one. `parts` is called anew for each of its lists."""
    about: Coco = {"info": {}}
    for part in parts():
        about = {"info": part["info"] or about["info"], "categories": part["categories"]}
    images = (image for part in parts() for image in part["images"])
    annotations = (entry for part in parts() for entry in part["annotations"])
    numbered = (entry | {"id": id_} for id_, entry in enumerate(annotations, start=1))
    with path.open("w", encoding="utf-8") as file:
        file.write(files.to_json(about).removesuffix("}"))
        for key, entries in {"images": images, "annotations": numbered}.items():
            file.write(f', "{key}": [')
            file.writelines(
                "," * bool(k) + f"\n{files.to_json(each)}" for k, each in enumerate(entries)
            )
            file.write("]")
        file.write("}\n")

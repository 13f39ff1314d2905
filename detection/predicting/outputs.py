"""`detection predict`: which files it takes, and the pictures, videos and JSON that it writes."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from configs.errors import InputError
from configs.messages import log
from dataloader import images, video
from dataloader.folder import files_under
from detection import terminal
from detection.predicting import drawing
from detection.predicting.detector import Detector, Tile
from detection.predicting.labels import Labels
from detection.storage import files
from modeling.detections import Detections

_LEAST_SIDE = 320  # a smaller picture is enlarged, or its captions would hide it
_SUFFIXES = images.SUFFIXES + video.SUFFIXES


def name_inputs(given: list[Path], out: Path | None) -> dict[Path, str]:
    """Each file, and the name that it gets in `out`: its path within the folder given."""
    names: dict[Path, str] = {}
    for path in given:
        if not path.exists():
            raise InputError(f"{path}: no such file or folder.")
        inside = [each for each in files_under(path) if each.suffix.lower() in _SUFFIXES]
        if out and path.resolve() in out.resolve().parents:  # what an earlier call drew is no input
            inside = [each for each in inside if out.resolve() not in each.resolve().parents]
        for file in [path] if path.is_file() else inside:
            name = file.name if path.is_file() else file.relative_to(path).as_posix()
            names.setdefault(Path(os.path.abspath(file)), name)
    if not names:
        raise InputError(
            f"No images or videos in {', '.join(map(str, given))}. "
            f"They end in {', '.join(_SUFFIXES)}."
        )
    if max(Counter(names.values()).values()) > 1:
        root = os.path.commonpath(list(names))
        names = {path: path.relative_to(root).as_posix() for path in names}
    inputs = {path.resolve() for path in names}
    for target in (out / _drawn_name(name) for name in names.values() if out):
        if target.resolve() in inputs:
            raise InputError(f"--out {out} would write over the input {target}. Give another.")
    return names


def write(
    detector: Detector,
    names: dict[Path, str],
    out: Path | None,
    to_coco: Path | None,
    min_score: float | None,
    tile: Tile,
) -> None:
    """Each result goes to the disk as it comes, so that memory does not grow with their number."""
    labels = Labels(to_coco, detector.manifest.category_ids) if to_coco else None
    stills = [path for path in names if not _is_video(path.name)]

    def from_stills() -> Iterator[tuple[dict[str, Any], Detections]]:
        results = detector.with_pixels(detector.read(stills), min_score, tile)
        for pixels, found in terminal.counting(results, len(stills), "images"):
            assert found.path
            name = names[found.path]
            if out:
                kind = Image.registered_extensions().get(found.path.suffix.lower(), "PNG")
                with files.output(out / name, "--out") as partial:
                    _drawn(pixels, found, detector).save(partial, kind, quality=92)
            if labels:
                labels.add(name, found.path, found)
            yield {"file_name": name}, found

    def from_video(path: Path, folder: Path) -> Iterator[tuple[dict[str, Any], Detections]]:
        try:
            film = video.Video(path)
        except InputError as error:
            log.warning("Skipping %s", error)
            return
        results = detector.with_pixels(((each, path) for each in film.frames()), min_score, tile)
        with (
            files.output(folder / _drawn_name(names[path]), "--out") as partial,
            video.writing(partial, film.rate) as add,
        ):
            for frame, (pixels, found) in enumerate(
                terminal.counting(results, film.length, "frames")
            ):
                add(np.asarray(_drawn(pixels, found, detector)))
                seconds = round(frame / film.rate, 3)
                yield {"file_name": names[path], "frame": frame, "seconds": seconds}, found

    videos = [path for path in names if _is_video(path.name)]
    if labels and videos:
        log.warning("--to_coco labels images only, not videos such as %s.", videos[0])
    sources = [from_stills(), *(from_video(path, out) for path in videos if out)]
    pictures = objects = 0
    with files.json_list(out / "predictions.json", "--out") if out else _discard() as append:
        for where, found in (each for source in sources for each in source):
            for label, entry in zip(found.labels, found.to_coco(), strict=True):
                append(where | {"category": label} | entry)
            pictures, objects = pictures + 1, objects + len(found)
        if not pictures:
            raise InputError("None of the images could be read.")
    if labels:
        labels.write()
    log.info(
        "%d objects with a score from %g in %d images; see %s",
        *(objects, detector.min_score if min_score is None else min_score, pictures),
        " and ".join(str(each) for each in (out, to_coco) if each),
    )


def _discard() -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext(lambda _: None)


def _drawn(pixels: np.ndarray, found: Detections, detector: Detector) -> Image.Image:
    longer = max(found.image_size)
    side = longer * -(-_LEAST_SIDE // longer) if longer < _LEAST_SIDE / 2 else None
    return drawing.draw(pixels, found, detector.class_names, side=side)


def _is_video(name: str) -> bool:
    return name.lower().endswith(video.SUFFIXES)


def _drawn_name(name: str) -> str:
    return f"{name}.mp4" if _is_video(name) and not name.lower().endswith(".mp4") else name

"""`detection.predict`: from files and cameras to drawings, detections and labels to correct."""

import contextlib
import functools
import itertools
import os
import signal
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from configs.data import Place, Places, listed
from configs.errors import InputError, log
from dataloader import images, video
from dataloader.reading import model_labels
from dataloader.reading.folder import files_under
from detection import terminal
from detection.inference import loading, tracking
from detection.inference.detector import (
    NEVER,
    Classes,
    Detector,
    MinScore,
    Picture,
    Thresholds,
    Tile,
    check_thresholds,
    check_tile,
)
from detection.inference.labeller import Labeller
from detection.storage import files
from detection.storage.run_folder import PREDICTIONS
from detection.storage.writer import Writer, local_path
from detection_fields.detections import Detections

_SUFFIXES = images.SUFFIXES + video.SUFFIXES
_CALIBRATED_FRAMES = 16
NewTracker = Callable[[float], tracking.Tracker] | None  # from a video's frame rate
_LISTED = _SUFFIXES + images.UNSUPPORTED_SUFFIXES  # so that these are named as they are skipped


def predict(
    model: loading.AnyModel,
    images: Place | int | Sequence[Place | int],
    out: Place | None = None,
    *,
    to_coco: Place | None = None,
    min_score: MinScore = None,
    classes: Classes = None,
    min_precision: float | None = None,
    data: Places | None = None,
    tile: Tile = None,
    size: loading.Size = None,
    nms_iou: float | None = None,
    agnostic_nms: bool = False,
    track: bool = False,
    line: Sequence[float] | None = None,
    trust: bool = False,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Does what `detection predict` does, and returns what its `--json` prints.

    That is the number of `images`, frames included, and the objects' `counts` by class. A number
    among the images is a camera's index. To get the detections themselves, use `load`.
    """
    terminal.show_messages()
    folder = local_path(out, "--out") if out else None
    label_file = local_path(to_coco, "--to_coco") if to_coco else None
    given: Any = images if isinstance(images, list | tuple | Iterator) else [images]
    sources = [source if isinstance(source, int) else listed(source)[0] for source in given]
    cameras = list(dict.fromkeys(source for source in sources if isinstance(source, int)))
    paths = [Path(source).expanduser() for source in sources if not isinstance(source, int)]
    if track := track or line is not None:
        tracking.check(line)
    if data and min_precision is None:
        raise InputError("--data is for --min_precision. To score a model, use `detection eval`.")
    check_thresholds(min_score, min_precision)
    check_tile(tile)
    loading.check_overrides(size, nms_iou)
    loading.require(model)

    names = name_inputs(paths, folder) if paths or not cameras else {}
    if track and not (cameras or any(map(video.has_video_suffix, names))):
        raise InputError(
            "--track and --line are for videos and cameras. Leave them out for images."
        )
    writer = Writer("predict", overwrite, [loading.name_of(model), *names])
    outputs = Outputs(writer, names, cameras, folder, label_file)
    options = {"size": size, "nms_iou": nms_iou, "agnostic_nms": agnostic_nms}
    detector = loading.load_for(model, classes, trust, **options)
    classes = None if loading.needs_classes(model) else classes
    if isinstance(detector, Labeller):
        detector.calibrate(_to_calibrate_on([*names, *cameras], detector))
    thresholds = detector.thresholds(min_score, classes, min_precision, data)
    new_tracker = functools.partial(tracking.Tracker, thresholds, line=line) if track else None
    return outputs.write(detector, thresholds, tile, new_tracker)


def _to_calibrate_on(sources: list[Path | int], detector: Detector) -> list[Picture]:
    """The images, or else some frames of the first video."""
    paths = [source for source in sources if isinstance(source, Path)]
    if stills := [path for path in paths if not video.has_video_suffix(path)]:
        return [*stills]
    if not (clip := detector.open_video(sources[0])):
        return []
    with contextlib.closing(clip.frames()) as frames:
        step = max(1, clip.length // _CALIBRATED_FRAMES)
        return list(itertools.islice(frames, 0, step * _CALIBRATED_FRAMES, step))


def name_inputs(given: list[Path], out: Path | None) -> dict[Path, str]:
    """Each file, and the name that it gets in `out`: its path within the folder given."""
    names: dict[Path, str] = {}
    for path in given:
        if not path.exists():
            raise InputError(f"{path}: no such file or folder.")
        inside = [file for file in files_under(path) if file.suffix.lower() in _LISTED]
        if out and path.resolve() in out.resolve().parents:  # what an earlier call drew is no input
            outside = [file for file in inside if out.resolve() not in file.resolve().parents]
            if left_out := len(inside) - len(outside):
                log.info("Leaving out the %d images and videos in --out %s.", left_out, out)
            inside = outside
        for file in [path] if path.is_file() else inside:
            name = file.name if path.is_file() else file.relative_to(path).as_posix()
            names.setdefault(Path(os.path.abspath(file)), name)
    if not names:
        paths, suffixes = ", ".join(map(str, given)), ", ".join(_SUFFIXES)
        raise InputError(f"No images or videos in {paths}. They end in {suffixes}.")
    if len(set(names.values())) < len(names):
        root = os.path.commonpath(list(names))
        names = {path: path.relative_to(root).as_posix() for path in names}
    return names


class Outputs:
    """The files that one call of `predict` writes. Making it claims them all."""

    def __init__(
        self,
        writer: Writer,
        names: dict[Path, str],  # from `name_inputs`
        cameras: Sequence[int],
        folder: Path | None,
        label_file: Path | None,
    ) -> None:
        self._writer, self._folder, self._label_file = writer, folder, label_file
        self._images = {
            path: name for path, name in names.items() if not video.has_video_suffix(path)
        }
        self._videos: dict[Path | int, str] = {
            path: name for path, name in names.items() if video.has_video_suffix(path)
        }
        self._videos |= {index: f"camera{index}.mp4" for index in cameras}
        self._faults: list[InputError] = []
        self._counts = Counter[str]()
        if folder:
            for name in (
                *self._images.values(),
                *map(_mp4_name, self._videos.values()),
                PREDICTIONS,
            ):
                writer.claim(folder / name, "--out")
        if label_file:
            writer.claim(label_file, "--to_coco")

    def write(
        self, detector: Detector, thresholds: Thresholds, tile: Tile, new_tracker: NewTracker
    ) -> dict[str, Any]:
        """Each result goes to the disk as it comes, so memory does not grow with their number.

        A drawing that cannot be written is an error only once the detections are safe.
        """
        labels = (
            Labels(self._label_file, detector.manifest.category_ids) if self._label_file else None
        )
        if labels and (videos := [path for path in self._videos if isinstance(path, Path)]):
            log.warning("--to_coco labels images only, not videos such as %s.", videos[0])
        results = itertools.chain(
            self._draw_images(detector, thresholds, tile, labels),
            self._draw_videos(detector, thresholds, tile, new_tracker),
        )
        image_count = self._list(results)
        if labels:
            labels.write(self._writer)

        used = set(thresholds.values()) - {NEVER}
        lowest = f"{used.pop():g}" if len(used) == 1 else "their class's threshold"
        places = " and ".join(str(path) for path in (self._folder, self._label_file) if path)
        log.info(
            "%d objects with a score from %s in %d images; %s",
            *(self._counts.total(), lowest, image_count),
            f"see {places}" if places else "--out DIR would draw and list them.",
        )
        if self._faults:
            first, *others = self._faults
            more = f" {len(others)} more files failed too." if others else ""
            raise InputError(f"{first}{more} All other results have been written.")
        return {"images": image_count, "counts": dict(self._counts.most_common())}

    def _list(self, results: Iterator[tuple[str, Detections]]) -> int:
        """Writes `predictions.json`, and returns the number of images."""
        image_count = 0
        with contextlib.ExitStack() as stack:
            listing = Path(os.devnull)
            if self._folder:
                listing = stack.enter_context(self._writer.writing(self._folder / PREDICTIONS))
            append = stack.enter_context(files.json_list(listing))
            for name, found in results:
                for entry in found.entries():
                    append({"file_name": name} | entry)
                image_count += 1
                self._counts.update(found.labels if found.track_ids is None else ())
            if not image_count:
                raise next(iter(self._faults), InputError("None of the images could be read."))
        return image_count

    def _draw_images(
        self, detector: Detector, thresholds: Thresholds, tile: Tile, labels: "Labels | None"
    ) -> Iterator[tuple[str, Detections]]:
        results = detector.run(detector.read(self._images), thresholds, tile)
        for found in terminal.counting(results, len(self._images), "images"):
            assert found.path
            name = self._images[found.path]
            if self._folder:
                picture = found.draw()
                with self._deferring_faults(), self._writer.writing(self._folder / name) as partial:
                    _save_like(found.path, picture, partial)
            if labels:
                labels.add(name, found.path, found)
            yield name, found

    def _draw_videos(
        self, detector: Detector, thresholds: Thresholds, tile: Tile, new_tracker: NewTracker
    ) -> Iterator[tuple[str, Detections]]:
        for origin, name in self._videos.items():
            with self._deferring_faults(), contextlib.ExitStack() as stack:
                if not (source := detector.open_video(origin)):
                    continue
                tracker = new_tracker(source.rate) if new_tracker else None
                frames = detector.run_on_video(
                    source, tracker.lowest if tracker else thresholds, tile
                )
                frames = terminal.counting(frames, source.length, "frames")
                if self._folder:
                    path = stack.enter_context(self._writer.writing(self._folder / _mp4_name(name)))
                    add = stack.enter_context(video.open_writer(path, source.rate))
                for found in frames if source.path else _until_interrupted(frames):
                    found = tracker.update(found) if tracker else found
                    if self._folder:
                        add(np.asarray(tracker.draw(found) if tracker else found.draw()))
                    yield name, found
                self._counts.update(tracker.counts() if tracker else ())

    @contextlib.contextmanager
    def _deferring_faults(self) -> Iterator[None]:
        try:
            yield
        except InputError as fault:
            self._faults.append(fault)


class Labels:
    """Detections as a COCO annotation file, to correct in a labelling tool and then train on."""

    def __init__(self, path: Path | None, category_ids: dict[str, int | str]) -> None:
        """`path` is where they will be written, from which the images are then found."""
        self._path, self._ids = path, category_ids
        # Labelling tools want ids that are numbers from 1.
        if not all(isinstance(id_, int) and id_ > 0 for id_ in category_ids.values()):
            self._ids = {name: index + 1 for index, name in enumerate(category_ids)}
        self._category_keys: dict[str, Any] = {"supercategory": ""}
        self._images: list[dict[str, Any]] = []
        self._annotations: list[dict[str, Any]] = []

    def add(self, name: str, image: Path, found: Detections) -> None:
        """An image with no detection is listed too, so that it can be labelled."""
        height, width = found.image_size
        about: dict[str, Any] = {"id": len(self._images) + 1, "file_name": name}
        if self._path:
            about["path"] = Path(os.path.relpath(image, self._path.parent.resolve())).as_posix()
        self._images.append(about | {"height": height, "width": width})
        for field, _ in found.by_field():
            self._category_keys |= field.category()
        for label, result in zip(found.labels, found.to_coco(), strict=True):
            entry = {"score": result["score"], "iscrowd": 0}
            for field, _ in found.by_field():
                entry |= field.as_annotation(result[field.coco_key])
            entry |= {"id": len(self._annotations) + 1, "image_id": len(self._images)}
            entry["category_id"] = self._ids[label]
            self._annotations.append(entry)

    def content(self) -> dict[str, Any]:
        classes = [{"id": i, "name": name} | self._category_keys for name, i in self._ids.items()]
        coco = {
            "info": {},
            "licenses": [],
            "categories": classes,
            "images": self._images,
            "annotations": self._annotations,
        }
        model_labels.mark(coco, range(1, len(self._images) + 1))
        return coco

    def write(self, writer: Writer) -> None:
        assert self._path
        with writer.writing(self._path) as partial:
            partial.write_text(files.to_json(self.content()), "utf-8")


def _save_like(source: Path, picture: Image.Image, target: Path) -> None:
    """Saves a drawing in the file format of its source."""
    file_format = Image.registered_extensions().get(source.suffix.lower(), "PNG")
    try:
        picture.save(target, file_format, quality=92)
    except ValueError as error:  # such as a picture that is too large for its format
        raise OSError(error) from error


def _until_interrupted(results: Iterator[Detections]) -> Iterator[Detections]:
    """Ctrl-C is how a camera's recording ends, so what has been recorded is kept."""
    if threading.current_thread() is not threading.main_thread():
        yield from results
        return
    stopped = threading.Event()
    previous = signal.signal(signal.SIGINT, lambda *_: stopped.set())
    log.info("Recording. Ctrl-C ends it.")
    try:
        for found in results:
            yield found
            if stopped.is_set():
                return
    finally:
        signal.signal(signal.SIGINT, previous)


def _mp4_name(name: str) -> str:
    return name if name.lower().endswith(".mp4") else f"{name}.mp4"

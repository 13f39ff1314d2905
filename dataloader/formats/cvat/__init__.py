"""CVAT's own XML: "CVAT for images" and "CVAT for video", of a job, a task or a project."""

from collections import defaultdict
from pathlib import Path, PureWindowsPath
from xml.etree.ElementTree import Element

from dataloader import image_lists, xml_files
from dataloader.folder import Folder, opening, split_named
from dataloader.formats.cvat import elements, tracks
from dataloader.formats.cvat.elements import Frame
from dataloader.records import DataSet, Problem, Record


def read(folder: Folder) -> DataSet | None:
    splits: dict[str, list[Record]] = defaultdict(list)
    problems, below = list[Problem](), dict[Path, list[Path]]()
    for path in (each for each in folder.files(".xml") if b"<annotations" in opening(each)):
        if not _is_ours(root := xml_files.read(path)):
            continue
        below = below or _images_below(folder)
        near = below.get(path.parent) or folder.images()
        with image_lists.written_by("CVAT", path):
            stills = map(elements.still, root.findall("image"))
            frames = [*stills, *tracks.frames(root, path, near, problems)]
        # Where the user has put an export counts for more than the subset of its task.
        stated = split_named(*path.relative_to(folder.root).parts)
        stated = stated or split_named(root.findtext("meta/*/subset") or "")
        for frame, name in zip(frames, _names(frames, path, near), strict=True):
            split = split_named(frame.subset) or stated or folder.split_of(path)
            splits[split].append(_record(frame, name, path, problems))
    return image_lists.located("cvat", splits, problems, folder) if splits or problems else None


def _is_ours(root: Element) -> bool:
    has_entries = root.find("image[@name]") is not None or root.find("track[@label]") is not None
    return root.tag == "annotations" and has_entries


def _images_below(folder: Folder) -> dict[Path, list[Path]]:
    below = defaultdict(list)
    for image in folder.images():
        for parent in image.parents:
            below[parent].append(image)
    return below


def _names(frames: list[Frame], path: Path, near: list[Path]) -> list[str]:
    """Where CVAT puts each image: in `images`, and in a project under its subset."""
    top = path.parent / "images"
    has_top = any(image.is_relative_to(top) for image in near)
    suffixes = {image.stem: image.suffix for image in near}
    names = []
    for frame in frames:
        written = PureWindowsPath(frame.name)
        folders = () if written.anchor else ("images" * has_top, frame.subset)
        suffix = "" if written.suffix else suffixes.get(written.name, "")  # a video's frame
        names.append("/".join(filter(None, (*folders, frame.name + suffix))))
    return names


def _record(frame: Frame, name: str, path: Path, problems: list[Problem]) -> Record:
    with image_lists.written_by("CVAT", where := f"{path}, {frame.name}"):
        drawn, others = elements.objects(frame)
    problems += [Problem("unsupported_shape", path, f"{where}: a <{tag}>") for tag in others]
    objects = image_lists.with_names(drawn, path, frame.name, problems)
    return Record.named(PureWindowsPath(name).stem, name, frame.size, objects, path)

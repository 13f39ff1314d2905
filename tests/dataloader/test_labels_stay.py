"""In random trees of repeated names, with files deleted, no tool's label moves to another image."""

import random
from pathlib import PurePosixPath

import numpy as np
import pytest

from dataloader import datasets
from tests.dataloader import test_createml, test_cvat, test_kitti, test_label_studio, test_via
from tests.dataloader.labelled_folders import HEIGHT, WIDTH, problems, write

# Each format's files for {image: x}. The left edge of an image's one box tells whose label it is.


def beside(image, top, suffix):
    return str(PurePosixPath(image.replace("images/", f"{top}/")).with_suffix(suffix))


def as_createml(edges):
    entry, box = test_createml.entry, test_createml.box
    return {
        beside(image, "labels", ".json"): [entry(PurePosixPath(image).name, box(x=x + 5))]
        for image, x in edges.items()
    }


def as_cvat(edges):
    names = {image.removeprefix("images/"): x for image, x in edges.items()}
    entries = (test_cvat.image(name, test_cvat.box(x)) for name, x in names.items())
    return {"annotations.xml": test_cvat.xml(*entries)}


def as_via(edges):
    regions = {
        k: test_via.region({"class": "cat"}, test_via.RECT | {"x": x}) for k, x in edges.items()
    }
    return {"via.json": {k: {"filename": k, "regions": [v]} for k, v in regions.items()}}


def as_kitti(edges):
    return {beside(image, "labels", ".txt"): test_kitti.row(x=x) for image, x in edges.items()}


def as_label_studio(edges):
    def task(image, x):
        result = test_label_studio.result(test_label_studio.BOX | {"x": (x + 0.5) * 100 / WIDTH})
        url = f"/data/local-files/?d=home/me/{image}"
        return test_label_studio.task(test_label_studio.answer(result), url=url)

    return {"export.json": [task(image, x) for image, x in edges.items()]}


def as_instance_masks(edges):
    files = {}
    for image, x in edges.items():
        files[beside(image, "masks", ".png")] = values = np.zeros((HEIGHT, WIDTH), np.uint8)
        values[5:15, x : x + 10] = 1
    return files


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(
    "layout", [as_createml, as_cvat, as_via, as_kitti, as_label_studio, as_instance_masks]
)
def test_no_label_moves_and_all_are_counted(tmp_path, layout, seed):
    chance = random.Random(seed)
    pattern = chance.choice(["images/{}/{}.jpg", "{}/images/{}.jpg"])
    names = [pattern.format(x, y) for x in ("north", "south", "east") for y in ("a", "a_1", "b")]
    edges = {name: x for x, name in enumerate(names)}
    labelled, present = (chance.sample(names, 7) for _ in range(2))
    files = layout({name: edges[name] for name in labelled}) | dict.fromkeys(present)
    data = datasets.read(write(tmp_path, files))
    found = {
        record.path.relative_to(tmp_path).as_posix(): int(record.objects[0].box[1])
        for record in data.splits["train"].records
    }
    assert found == {name: edges[name] for name in labelled if name in present}
    counts = problems(data)
    assert counts["missing_image"] + counts["ambiguous_image"] == len(labelled) - len(found)
    assert counts["unlabelled_image"] == len(present) - len(found)

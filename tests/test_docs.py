"""Runs the manual's commands and snippets, on a tiny data set and a tiny `retinanet.yaml`.

A block whose first line is `# NAME.py` or `# NAME.yaml` is saved under that name. One that follows
`<!-- not run: REASON -->` has its flags checked only. The tutorials run published weights.
"""

import importlib.util
import json
import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
import yaml
from PIL import Image

import detection
from configs import recipes
from dataloader import demo, video
from detection import cli
from detection.cli import arguments
from docs import generate
from tests.builders import ROOT, small_overrides

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NEEDS = {"no_labels": "for_no_labels", "phone": "for_phone"}
BLOCK = re.compile(r"(<!-- not run: .*? -->\n)?```(\w+)\n(.*?)```", re.DOTALL)


@pytest.fixture
def workplace(trained, shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(shapes, "my_data")
    shutil.move(demo.draw(tmp_path / "drawn", seed=1, images={"val": 5}) / "val", "more_photos")
    shutil.copytree(ROOT / "examples", "examples")
    (photo := Image.open(shapes / "val/val_0001.png")).save("photo.jpg")
    with video.open_writer(tmp_path / "clip.mp4", 10) as add:
        add(np.asarray(photo))
    tiny = recipes.read({}, [*small_overrides("retinanet.yaml"), "train.total_steps=4"])
    for recipe in ("retinanet.yaml", recipes.AUTO):
        (tmp_path / recipe).write_text(yaml.safe_dump(tiny | {"extends": recipe}))
    return tmp_path


@pytest.fixture
def for_no_labels(workplace):
    if not importlib.util.find_spec("transformers"):
        pytest.skip("the extra [label] is not installed")
    shutil.copytree("more_photos", "photos")
    for seed, folder in enumerate([workplace / "corrected", workplace / "checked"], start=2):
        file = demo.draw(folder, seed, {"train": 3}) / "annotations/instances_train.json"
        labels = json.loads(file.read_text())
        labels["categories"] = [{"id": 1, "name": "raccoon"}, {"id": 2, "name": "bin"}]
        for entry in labels["annotations"]:
            entry |= {"category_id": 1 + entry["category_id"] % 2, "segmentation": []}
        file.write_text(json.dumps(labels))


@pytest.fixture
def for_phone(workplace):
    short = {"input": {"output_size": [128, 128]}, "train": {"total_steps": 120}}
    (workplace / "mobile.yaml").write_text(yaml.safe_dump(short | {"extends": "mobile.yaml"}))


def our_commands(block):
    for line in block.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        if words[:1] == ["detection"]:
            yield words[1:]
        elif words[1:2] == ["train.py"]:
            yield ["train", *words[2:]]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[pytest.mark.hub] * (page.stem in NEEDS)) for page in PAGES],
    ids=lambda page: page.name,
)
def test_a_page_does_what_it_says(page, workplace, trained, request):
    if page.stem in NEEDS:
        request.getfixturevalue(NEEDS[page.stem])
    text = page.read_text("utf-8")
    if "--model_dir runs/mine" not in text:
        shutil.copytree(trained.model_dir, "runs/mine")
    for not_run, language, block in BLOCK.findall(text):
        if named := re.match(r"# (\w+\.(py|yaml))\n", block):
            (workplace / named[1]).write_text(block)
        elif language == "yaml":
            detection.load_params({"extends": "retinanet.yaml"} | yaml.safe_load(block))
        elif language == "python":
            exec(block, {"__name__": "snippet"})
        elif script := re.fullmatch(r"python (\w+\.py)\n", block):  # MediaPipe gets no network
            isolated = ["unshare", "--map-root-user", "--net", sys.executable, script[1]]
            subprocess.run(isolated, check=True)
        for words in our_commands(block) if language == "sh" else ():
            assert arguments.build_parser().parse_args(words) if not_run else cli.main(words) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_to_files_and_headings(page):
    for target in re.findall(r"\]\(([^):]+)\)", BLOCK.sub("", page.read_text("utf-8"))):
        file, _, anchor = target.partition("#")
        linked = page.parent / file if file else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


@pytest.mark.parametrize("file", generate.PAGES)
def test_a_generated_page_is_current(file):
    assert (ROOT / "docs" / file).read_text("utf-8") == generate.PAGES[file](), "run make docs"


def test_the_api_page_has_every_public_name_with_a_readable_signature():
    text = generate.api_page()
    assert [name for name in detection.__all__ if f"### `{name}`" not in text] == []
    assert '    count: Tensor,\n    by: str = "image",\n' in text
    assert "- `predict(image: " in text  # which `Predictor` inherits from a private class
    assert "| `last_step` | `int` |" in text

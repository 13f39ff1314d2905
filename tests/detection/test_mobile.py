"""From `mobile.yaml` to MediaPipe, a browser and an NPU's compiler."""

import functools
import http.server
import json
import re
import shutil
import subprocess
import sys
import threading
import zipfile

import numpy as np
import pycocotools.mask
import pytest
from ai_edge_litert.interpreter import Interpreter
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from tensorflow.lite.tools import flatbuffer_utils

import detection
from benchmarks import mobile, peers
from dataloader import datasets, demo
from detection.exporting import tflite_metadata
from modeling.weights import model_folder
from modeling.weights.model_folder import Manifest
from tests.builders import QUIET_CHROMIUM, ROOT, resolved

LAYERS = {"CONV_2D", "DEPTHWISE_CONV_2D"}


def stored(folder, recipe, *overrides):
    """A model's folder with no weights, which is enough for what is refused before any work."""
    params = resolved(recipe, *overrides)
    manifest = Manifest({"a": 1, "b": 2}, task=params.default_task())
    for name, content in model_folder.files({}, params, manifest).items():
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize(
    ("recipe", "overrides", "options", "message"),
    [
        ("mask_rcnn.yaml", [], {}, "has masks too. Give --format litert"),
        ("rotated.yaml", [], {}, "has corners too. Give --format litert"),
        ("retinanet.yaml", ["input.tile=[64, 80]"], {}, "Give --format litert --per_tile"),
        ("retinanet.yaml", ["input.pixel_type=uint16"], {}, "other pixels. Give --format litert"),
        ("mobile.yaml", [], {"no_nms": True}, "Leave --no_nms out"),
        ("mobile.yaml", [], {"batch": 2}, "Leave --batch out"),
    ],
)
def test_what_mediapipe_cannot_take_is_refused_with_a_format_that_can(
    recipe, overrides, options, message, tmp_path
):
    model = stored(tmp_path, recipe, *overrides)
    with pytest.raises(detection.InputError, match=message):
        detection.export(model, "mediapipe", tmp_path / "out/file", **options)


def test_without_the_schema_the_error_says_how_to_install_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mediapipe", None)
    with pytest.raises(detection.InputError, match="pip install --no-deps mediapipe"):
        detection.export(stored(tmp_path, "mobile.yaml"), "mediapipe", tmp_path / "out/file")


def test_a_name_of_several_lines_takes_one_line_of_the_labels():
    assert tflite_metadata.label_file(["a\r\nb", "c"]) == "a b\nc"


@pytest.fixture(scope="module")
def phone(once):
    """A run of `mobile.yaml` from ImageNet's weights, its int8 file, and its validation split."""

    def make(folder):
        data = demo.draw(folder / "data", images={"train": 100, "val": 50})
        names = list(datasets.read(data).splits["val"].category_ids)
        changes = {
            "input.output_size": (128, 128),
            "input.classes": dict(zip(names, ["étoile <b>", *names[1:]], strict=True)),
            "architecture.precision": "float32",
            "train.total_steps": 400,
            "eval.every": 0,
        }
        params = detection.load_params("mobile.yaml").replace(changes)
        run = detection.train(params, data, folder / "run")
        file = detection.export(run.model_dir, "mediapipe", folder / "a.tflite", precision="int8")
        val = datasets.with_classes(datasets.read(data).splits["val"], params.input.renames)
        return run, file, val

    return once("phone", make)


@pytest.fixture(scope="module")
def exact(phone, once):
    """The same run in float32. Runtimes round int8 differently, which moves a box by a pixel."""
    run, *_ = phone
    return once("exact", lambda folder: detection.export(run, "mediapipe", folder / "b.tflite"))


def at_input_size(split, folder):
    photos = [folder / f"{number}.png" for number in range(4)]
    for photo, record in zip(photos, split.records, strict=False):
        Image.open(record.path).resize((128, 128)).save(photo)
    return photos


def order(entry):
    return -round(entry["score"], 3), entry["category"], entry["bbox"][0]


@pytest.mark.slow
@pytest.mark.hub
def test_mediapipe_finds_what_the_model_does(phone, exact, tmp_path):
    run, file, val = phone
    assert run.metrics["AP"] > 0.3
    assert "étoile <b>" in val.category_ids
    # The graph loses nothing. Rounding to int8 costs this briefly trained model up to 0.015.
    for exported, tolerance in ((exact, 0.001), (file, 0.02)):
        ap = detection.evaluate(exported, run.params.data.path)["AP"]
        assert ap == pytest.approx(run.metrics["AP"], abs=tolerance)
    # At the file's own size no resizing differs. MediaPipe cuts its boxes down to whole pixels.
    photos, model = at_input_size(val, tmp_path), detection.load(exact)
    for photo, theirs in peers.in_mediapipe(exact, photos).items():
        ours = model.predict(photo, min_score=0.3).entries()
        pairs = zip(*(sorted(side, key=order) for side in (ours, theirs)), strict=False)
        assert 0 < len(ours) == sum(entry["score"] >= 0.3 for entry in theirs)
        for entry, other in pairs:
            assert entry["category"] == other["category"]
            assert entry["bbox"] == pytest.approx(other["bbox"], abs=1.01)


@pytest.mark.slow
@pytest.mark.hub
def test_mediapipe_runs_the_int8_file_within_the_limits_of_the_exports_check(phone, tmp_path):
    _, file, val = phone
    model, matched = detection.load(file), []
    for photo, theirs in peers.in_mediapipe(file, at_input_size(val, tmp_path)).items():
        matched += [
            any(
                other["category"] == entry["category"]
                and abs(other["score"] - entry["score"]) <= 0.15
                and pycocotools.mask.iou([entry["bbox"]], [other["bbox"]], [False]).item() >= 0.6
                for other in theirs
            )
            for entry in model.predict(photo, min_score=0.4).entries()
        ]
    assert len(matched) >= 4
    assert np.mean(matched) >= 0.9


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("name", ["cards", "blood_cells"])
def test_mediapipe_keeps_the_ap_on_real_photographs(name, shared, tmp_path):
    overrides = ["train.total_steps=300", "eval.every=0"]
    params = detection.load_params("mobile.yaml", [*overrides, "architecture.precision=float32"])
    run = detection.train(params, shared / name, tmp_path / "run")
    file = detection.export(run.model_dir, "mediapipe", tmp_path / "a.tflite", precision="int8")
    assert run.metrics["AP"] > 0.2
    # On the few validation images, int8's rounding alone moves AP by 0.01, up or down.
    ours, in_int8 = (detection.evaluate(m, shared / name, split="train")["AP"] for m in (run, file))
    assert in_int8 > ours - 0.01
    # MediaPipe samples up to half a pixel off, and cuts boxes down to whole pixels.
    assert mobile.ap_in_mediapipe(file, datasets.read(shared / name).splits["train"]) > ours - 0.02


@pytest.mark.slow
@pytest.mark.hub
def test_the_file_has_mediapipes_signature_and_tells_of_no_image(phone):
    run, file, _ = phone
    interpreter = Interpreter(str(file))
    ends = interpreter.get_input_details() + interpreter.get_output_details()
    assert [(end["name"], end["shape_signature"].tolist(), end["dtype"]) for end in ends] == [
        ("images", [1, 128, 128, 3], np.uint8),
        ("location", [1, 100, 4], np.float32),
        ("category", [1, 100], np.float32),
        ("score", [1, 100], np.float32),
        ("count", [1], np.float32),
    ]
    assert file.stat().st_size < 4.4e6
    assert zipfile.Path(file, "labels.txt").read_text("utf-8").startswith("étoile <b>\n")
    checksums = json.loads((run.model_dir / "model/model.json").read_text())["trained_on"]["train"]
    assert len(checksums) == 100
    assert not [checksum for checksum in checksums if checksum.encode() in file.read_bytes()]


def operators(path):
    """Each operator's kind, and whether it reads int8."""
    model = flatbuffer_utils.read_model(str(path))
    (graph,) = model.subgraphs
    return [
        (
            flatbuffer_utils.opcode_to_name(model, operator.opcodeIndex),
            graph.tensors[operator.inputs[0]].type == flatbuffer_utils.schema_fb.TensorType.INT8,
        )
        for operator in graph.operators
    ]


@pytest.mark.slow
@pytest.mark.hub
def test_the_network_is_int8_throughout_and_one_piece_on_an_ethos_npu(phone, tmp_path):
    first, *others = operators(file := phone[1])
    assert first == ("QUANTIZE", False)
    assert all(is_int8 for kind, is_int8 in others if kind in LAYERS | {"QUANTIZE"})
    assert [kind for kind, _ in others].count("DEQUANTIZE") == 2  # the logits, and the boxes' bins

    line = [sys.executable, "-m", "ethosu.vela", file, "--output-dir", tmp_path]
    subprocess.run([*line, "--accelerator-config", "ethos-u55-256"], check=True)
    first, *others = operators(tmp_path / "a_vela.tflite")
    assert first[0] == "CUSTOM"
    assert [kind for kind, is_int8 in others if is_int8] == ["DEQUANTIZE"] * 2


@pytest.mark.slow
def test_a_padded_model_is_refused_where_stretching_costs_it_ap(accurate, tmp_path, caplog):
    detection.export(accurate.model_dir, "mediapipe", tmp_path / "kept")
    assert re.search(r"AP goes from 0\.\d+ to 0\.\d+", caplog.text)

    height, width = accurate.params.input.output_size
    with pytest.raises(detection.ExportError, match="Train with mobile"):
        detection.export(accurate, "mediapipe", tmp_path / "no", input_size=(height, 3 * width))
    assert not (tmp_path / "no").exists()


@pytest.fixture
def site(tmp_path):
    folder = shutil.copytree(ROOT / "examples/web", tmp_path / "web")
    if not shutil.which("npm") or not shutil.which("chromium"):
        pytest.skip("npm or Chromium is not installed")
    subprocess.run(["npm", "install", "--silent", "--no-audit"], cwd=folder, check=True)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.mark.slow
@pytest.mark.hub
def test_the_web_page_shows_what_python_finds(phone, exact, site, tmp_path):
    _, file, val = phone
    # At the file's own size, since the browser resizes with WebGL and Python with OpenCV.
    photos = at_input_size(val, tmp_path)
    expected, abroad = peers.in_mediapipe(exact, photos), []
    flags = [flag for flag in QUIET_CHROMIUM if flag != "--disable-gpu"]
    flags += ["--use-angle=swiftshader", "--enable-unsafe-swiftshader"]
    flags += ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page = browser.new_page()
        page.route(lambda url: not url.startswith(site), lambda route: abroad.append(route.abort()))
        page.goto(site)
        page.set_input_files("#model", exact)
        expect(page.locator("#photo")).to_be_enabled(timeout=60_000)
        for photo in photos:
            page.evaluate("document.getElementById('status').textContent = ''")
            page.set_input_files("#photo", photo)
            expect(page.locator("#status")).to_contain_text("Objects found", timeout=60_000)
            wanted = [entry for entry in expected[str(photo)] if entry["score"] >= 0.4]
            assert page.locator("#found li").all_text_contents() == [
                f"{each['category']} {each['score']:.2f} at {', '.join(map(str, each['bbox']))}"
                for each in wanted
            ]
        assert sum(entry["score"] >= 0.4 for found in expected.values() for entry in found) >= 4

        page.evaluate("document.getElementById('found').replaceChildren()")
        page.set_input_files("#model", file)  # the int8 file, on the last photograph
        expect(page.locator("#found")).to_contain_text(wanted[0]["category"], timeout=60_000)
        page.click("#camera")
        expect(page.locator("#canvas")).to_have_attribute("width", "640", timeout=60_000)
    assert abroad == []

"""Exported files, in their own runtimes."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

import detection
from configs.data import Input
from configs.network import Postprocess
from dataloader import resize
from detection import cli
from detection.exporting import graph, litert, tflite_metadata, verification
from detection.inference import exported
from detection.inference.exported import Exported
from detection_fields.boxes import iou
from modeling.variables import weights_of
from modeling.weights import model_folder
from modeling.weights.model_folder import Manifest
from tests.builders import ROOT, command, resolved
from tests.xnnpack import outside_xnnpack

AP_TOLERANCES = {"float32": 0.001, "float16": 0.003, "int8": 0.02}


def evaluated(model, data, split, capsys):
    capsys.readouterr()
    assert cli.main(["eval", str(model), "--data", str(data), "--split", split, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.fixture(scope="module")
def export(once):
    """Converts a run to a format and precision once, however many tests ask."""

    def export(run, format_, precision):
        def convert(folder):
            return detection.export(run.model_dir, format_, folder / "file", precision=precision)

        return once(f"{run.params.type}_{format_}_{precision}", convert)

    return export


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run", "split", "format_", "precision"),
    [
        ("accurate", "val", "saved_model", "float32"),
        ("accurate", "val", "litert", "float16"),
        ("accurate", "val", "litert", "int8"),
        ("accurate", "val", "onnx", "float32"),
        ("accurate", "val", "onnx", "int8"),
        ("with_masks", "train", "litert", "float32"),
        ("with_masks", "train", "onnx", "float32"),
    ],
)
def test_an_export_has_the_promised_signature_and_the_models_ap(
    run, split, format_, precision, export, shapes, capsys, request
):
    run = request.getfixturevalue(run)
    path, data = export(run, format_, precision), run.params.data.path
    assert [file.name for file in path.parent.glob("[!.]*")] == ["file"]
    metrics = evaluated(path, data, split, capsys)
    for key in {"AP", "mask_AP"} & run.metrics.keys():
        assert metrics[key] > 0.2
        assert metrics[key] == pytest.approx(run.metrics[key], abs=AP_TOLERANCES[precision])

    runtime = Exported(path, format_).runtime
    assert runtime.metadata["classes"][3] == {"name": "star", "id": 4}
    assert data not in json.dumps(runtime.metadata)
    image = np.asarray(Image.open(shapes / "val/val_0001.png").resize((333, 201)))
    outputs = runtime.run(image[None])
    count = run.params.postprocess.max_total_size
    expected = {"boxes": (1, count, 4), "scores": (1, count), "classes": (1, count)}
    expected |= {"num_detections": (1,)} | (
        {"masks": (1, count, 28, 28)} if "mask_AP" in metrics else {}
    )
    assert {name: values.shape for name, values in outputs.items()} == expected
    assert (outputs["boxes"].max(axis=(0, 1)) <= [333, 201, 333, 201]).all()
    expected = detection.load(run.model_dir).predict(image, min_score=0).boxes
    assert iou(outputs["boxes"][0, :1], expected).max() > 0.8


@pytest.mark.slow
def test_a_litert_file_names_and_describes_its_input_and_outputs(accurate, export):
    path = export(accurate, "litert", "float16")
    (images,), outputs = (
        Interpreter(str(path)).get_input_details(),
        ["boxes", "scores", "classes", "num_detections"],
    )
    assert (images["name"], images["shape"].tolist()) == ("images", [1, 64, 80, 3])
    assert images["shape_signature"].tolist() == [1, -1, -1, 3]
    assert [output["name"] for output in Interpreter(str(path)).get_output_details()] == outputs
    model = litert.parsed(path.read_bytes())
    (entry,) = (entry for entry in model.metadata if entry.name == b"TFLITE_METADATA")
    content = model.buffers[entry.buffer].data.tobytes()
    graph = tflite_metadata.load_schema().ModelMetadata.GetRootAs(content).SubgraphMetadata(0)
    assert [graph.OutputTensorMetadata(k).Name().decode() for k in range(4)] == outputs


@pytest.mark.slow
def test_an_export_that_has_left_its_record_is_not_scored_on_what_may_be_training_images(
    accurate, export, tmp_path
):
    path, data = export(accurate, "onnx", "float32"), Path(accurate.params.data.path)
    train = data / "annotations/instances_train.json"
    with pytest.raises(detection.InputError, match="is a training image of a model"):
        detection.evaluate(path, train)
    moved = shutil.copy(path, tmp_path)
    with pytest.raises(detection.InputError, match="does not tell which images"):
        detection.evaluate(moved, train)
    assert detection.evaluate(moved, data)["AP"] == pytest.approx(accurate.metrics["AP"], abs=1e-3)


@pytest.mark.slow
def test_int8_is_not_held_to_the_size_of_the_images_it_was_calibrated_on(accurate, export, shapes):
    path = export(accurate, "litert", "int8")
    larger = [
        np.asarray(Image.open(path).resize(size))
        for path in sorted(shapes.glob("val/*"))[:4]
        for size in ((900, 700), (700, 800))
    ]
    pair = detection.load(accurate.model_dir), Exported(path, "litert")
    assert (
        np.mean(verification.compare_detectors(*pair, larger, verification.TOLERANCES["int8"]))
        >= 0.9
    )


@pytest.mark.slow
def test_the_check_catches_a_file_that_is_right_at_one_size_only(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(litert, "_integer_operators", lambda _, graph: graph.operators)
    with pytest.raises(detection.ExportError, match="detects other things"):
        detection.export(trained.model_dir, "litert", tmp_path / "file", precision="int8")


@pytest.mark.slow
@pytest.mark.parametrize("format_", ["litert", "onnx"])
def test_detr_is_exported_with_its_shapes_that_follow_the_image(format_, shapes, tmp_path, caplog):
    params = resolved("detr.yaml", "detr.num_decoder_layers=1", "input.shorter_side=48")
    weights, manifest = weights_of(detection.DETR(params).network), Manifest({"a": 1, "b": 2})
    for name, content in model_folder.files(weights, params, manifest).items():
        (tmp_path / name).write_bytes(content)
    detection.export(tmp_path, format_, tmp_path / "file", data=shapes / "val")
    assert re.search(r"Run as \w+, (\d\d+) of \1 detections", caplog.text)


@pytest.mark.slow
@pytest.mark.parametrize("format_", ["litert", "onnx"])
def test_a_dfine_of_transformers_is_exported(format_, shapes, tmp_path, caplog):
    folder = shutil.copytree(ROOT / "tests/modeling/tiny_dfine", tmp_path / "model")
    (folder / "preprocessor_config.json").write_text('{"size": {"height": 64, "width": 96}}')
    detection.export(folder, format_, tmp_path / "file", data=shapes / "val")
    assert re.search(r"Run as \w+, (\d\d+) of \1 detections", caplog.text)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ids", "exported"), [([2**40, 0, 7, 9],) * 2, (list("wxyz"), [1, 2, 3, 4])]
)
def test_classes_are_the_datas_own_ids_where_those_are_numbers(
    ids, exported, trained, shapes, tmp_path
):
    model = shutil.copytree(trained.model_dir / "model", tmp_path / "model")
    manifest = json.loads((model / "model.json").read_text())
    for entry, id_ in zip(manifest["classes"], ids, strict=True):
        entry["id"] = id_
    (model / "model.json").write_text(json.dumps(manifest))
    path = detection.export(model, "saved_model", tmp_path / "saved", data=shapes / "val")
    found = Exported(path, "saved_model").predict(shapes / "val/val_0001.png", min_score=0)
    names = [entry["name"] for entry in manifest["classes"]]
    assert found.category_ids == [exported[names.index(label)] for label in found.labels] != []


@pytest.mark.slow
def test_an_export_that_detects_otherwise_is_refused_and_the_old_one_stays(
    trained, tmp_path, monkeypatch, capsys
):
    line = [
        "export",
        str(trained.model_dir),
        "--format",
        "saved_model",
        "--out",
        str(tmp_path / "s"),
        "--overwrite",
    ]
    (tmp_path / "s").mkdir()
    (tmp_path / "s/saved_model.pb").write_text("earlier")
    fit = resize.fit
    monkeypatch.setattr(
        graph.resize, "fit", lambda x, s, portable=False: fit(x[:, ::-1] if portable else x, s)
    )
    assert cli.main(line) == 1
    assert "detects other things than `predict`" in capsys.readouterr().err
    assert [file.read_text() for file in tmp_path.glob("*/*")] == ["earlier"]


def test_bad_requests_are_refused_before_anything_is_converted(trained, tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("mine")
    for format_, out, options, message in [
        ("saved_model", tmp_path, {}, "other things than a SavedModel"),
        ("onnx", tmp_path / "notes.txt", {}, "not known as an earlier output"),
        ("onnx", tmp_path / "a", {"precision": "float16"}, "cannot be float16 for onnx"),
        ("onnx", tmp_path / "a", {"input_size": (0, 64)}, "--input_size cannot be 0 64"),
        ("onnx", tmp_path / "a", {"batch": 0}, "--batch cannot be 0"),
        ("litert", tmp_path / "a", {"data": tmp_path / "absent"}, "no such file"),
    ]:
        with pytest.raises(detection.InputError, match=message):
            detection.export(trained.model_dir, format_, out, **options)
    monkeypatch.setitem(sys.modules, "tf2onnx", None)
    with pytest.raises(detection.InputError, match=r"pip install '\.\[onnx\]'"):
        detection.export(trained.model_dir, "onnx", tmp_path / "a")
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("start", [b"\x08\x08", b"\0\0\0\0TFL3"])
def test_a_damaged_export_gets_one_message(start, shapes, tmp_path, capsys):
    (tmp_path / "file").write_bytes(start + b"cut")
    assert cli.main(["eval", str(tmp_path / "file"), "--data", str(shapes)]) == 2
    assert "Give a whole file" in capsys.readouterr().err


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("size", [(1, 1), (7, 300), (480, 640), (33, 21), (128, 160)])
def test_the_portable_resize_is_the_one_of_training(size, antialias):
    image = np.random.default_rng(0).integers(0, 256, (*size, 3), dtype=np.uint8)
    usual, portable = (
        resize.fit(image, Input(output_size=(64, 96), antialias=antialias), 1.0, p)
        for p in (False, True)
    )
    gap = np.abs(usual["images"].numpy().astype(int) - portable["images"].numpy())
    assert gap.max() <= 1
    assert gap.mean() < 0.01


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("size", [(64, 80), (97, 211), (33, 20), (64, 50)])
def test_the_static_resize_is_that_of_training(size, antialias):
    images = np.random.default_rng(0).integers(0, 256, (2, *size, 3), dtype=np.uint8)
    settings = Input(output_size=(64, 80), antialias=antialias)
    static, usual = (
        resize.fit_static(tf.constant(images), settings),
        resize.fit(images[1], settings),
    )
    assert np.mean(static["images"][1].numpy() != usual["images"].numpy()) < 0.003
    np.testing.assert_array_equal(static["scale"][1], usual["scale"])


def test_the_hosts_nms_is_that_of_the_models():
    rng, settings = np.random.default_rng(0), Postprocess(voting_iou=0.6, max_total_size=30)
    corners = rng.uniform(0, 60, (300, 2)).astype(np.float32)
    boxes, scores = np.hstack([corners, corners + 25]), rng.random((300, 3), np.float32)
    ours = exported.host_nms(boxes, scores, settings)
    theirs = detection.nms.detect(
        *map(tf.constant, (boxes[None], scores[None], [[99.0, 99]])), settings
    )
    for key, values in ours.items():
        np.testing.assert_allclose(values, theirs[key][0], atol=1e-3, err_msg=key)


@pytest.mark.slow
def test_a_static_file_without_nms_runs_wholly_on_xnnpack_and_takes_any_image(accurate, tmp_path):
    # At the images' own size. At any other they would be resampled twice, which changes the AP.
    options = {"input_size": (128, 160), "batch": 2, "no_nms": True}
    path = detection.export(accurate.model_dir, "litert", tmp_path / "file", **options)
    assert not outside_xnnpack(path)
    file, data = detection.load(path), Path(accurate.params.data.path)
    outputs = file.runtime.run(np.zeros((2, 128, 160, 3), np.uint8))
    shapes = {key: values.shape for key, values in outputs.items()}
    assert shapes == {"boxes": (2, 400, 4), "scores": (2, 400, 4)}
    ap = detection.evaluate(path, data)["AP"]
    assert ap == pytest.approx(accurate.metrics["AP"], abs=AP_TOLERANCES["float32"])

    # Shrinking undoes the repeating of pixels exactly.
    image = np.asarray(Image.open(data / "val/val_0001.png"))
    expected = detection.load(accurate.model_dir).predict(image)
    doubled = file.predict(image.repeat(2, axis=0).repeat(2, axis=1))
    assert len(expected) > 0
    np.testing.assert_allclose(doubled.boxes, 2 * expected.boxes, atol=0.05)


@pytest.mark.slow
def test_predicting_from_a_file_does_without_tensorflow(accurate, export, shapes, tmp_path):
    for format_, precision in (("onnx", "int8"), ("litert", "float16")):
        line = ["predict", export(accurate, format_, precision), shapes / "val", "--out", tmp_path]
        result = command(*line, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
        assert result.returncode == 0
        assert re.search(r"\| +numpy$", result.stderr, re.MULTILINE)
        assert not re.search(r"\| +tensorflow$", result.stderr, re.MULTILINE)

"""Runs on images that are not 8-bit RGB."""

import json

import numpy as np
import pytest
import tifffile
from PIL import Image

import detection
from detection import cli
from detection.inference.exported import Exported
from modeling.base_model import PREDICT
from tests.builders import FROM_SCRATCH, resolved, small, write_voc

FIVE_BANDS = "input={pixel_type: uint16, num_bands: 5, pixel_range: [0, 4095]}"


def write_set(folder, dtype=np.uint16):
    """Images of five bands of noise, whose objects show in the fifth alone."""
    rng = np.random.default_rng(0)
    for split, count in (("train", 24), ("val", 6)):
        (folder / split).mkdir(parents=True)
        for index in range(count):
            pixels, (y, x) = rng.normal(7750, 10, (64, 80, 5)), rng.integers(0, 44, 2)
            pixels[y : y + 18, x : x + 18, 4] += 150
            tifffile.imwrite(folder / split / f"{index}.tif", pixels.astype(dtype))
            write_voc(
                folder / split / f"{index}.xml", [("leak", x, y, x + 18, y + 18)], size=(64, 80)
            )
    return folder


@pytest.fixture(scope="session")
def five_bands(trained, once):
    """A run from RGB weights, with the stem frozen and every augmentation on."""
    fresh = "skip_checkpoint_variables: 'neck|head|shortcut'"
    start = f"train.checkpoint={{path: {trained.model_dir}, {fresh}}}"
    changes = "input={aug_color_jitter: 0.1, aug_rand_quarter_turns: true, aug_rotate_degrees: 3}"
    params = small(
        *("retinanet.yaml", *FROM_SCRATCH, start, changes, "enable_summary=true"),
        "train={total_steps: 120, frozen_variable_prefix: backbone/stem/}",
    )
    return once(
        "five_bands", lambda at: detection.train(params, write_set(at / "data"), at / "run")
    )


@pytest.mark.slow
def test_objects_that_show_only_in_the_fifth_band_are_learnt(five_bands):
    assert five_bands.metrics["AP50"] > 0.9
    assert five_bands.params.input.pixel_format.layout == ("uint16", 5)


@pytest.mark.slow
def test_files_and_arrays_give_the_same_detections_and_a_visible_drawing(five_bands, tmp_path):
    path, model = f"{five_bands.params.data.path}/val/0.tif", detection.load(five_bands.model_dir)
    found, pixels = model.predict(path), tifffile.imread(path)
    for array in (pixels, pixels.astype(float)):
        np.testing.assert_array_equal(model.predict(array).boxes, found.boxes)
    assert cli.main(["predict", str(five_bands.model_dir), path, "--out", str(tmp_path)]) == 0
    assert len(json.loads((tmp_path / "predictions.json").read_text())) == len(found) > 0
    assert np.asarray(Image.open(tmp_path / "0.tif")).std() > 20
    with pytest.raises(detection.InputError, match="3 bands of uint8, but the model takes 5 bands"):
        model.predict(np.zeros((9, 9, 3), np.uint8))


@pytest.mark.slow
def test_a_finished_run_is_the_same_run_with_its_range_left_open(five_bands, caplog):
    unset = dict.fromkeys(
        f"input.{key}" for key in ("channels", "pixel_range", "pixel_type", "num_bands")
    )
    again = detection.train(five_bands.params.replace(unset), model_dir=five_bands.model_dir)
    assert again.params == five_bands.params
    assert "holds a finished run" in caplog.text


def test_a_widened_network_starts_as_the_rgb_one(trained):
    start = f"train.checkpoint={{path: {trained.model_dir}}}"
    pixels, logits = np.random.default_rng(0).integers(0, 255, (1, 64, 80, 5), np.uint8), []
    for count, more in ((3, []), (5, [FIVE_BANDS])):
        params = resolved("retinanet.yaml", start, *more)
        model = detection.RetinaNet(params.replace({"input.classes": trained.params.input.classes}))
        model.make_restore_checkpoint_fn()(model.network)
        inputs = model.blank_inputs()
        inputs["images"] += pixels[..., :count]
        logits.append(model.model_outputs(inputs, PREDICT)["logits"])
    np.testing.assert_allclose(*logits, atol=1e-4)


def test_inspect_gives_the_depth_the_bands_and_the_range(tmp_path, capsys):
    assert cli.main(["inspect", str(write_set(tmp_path, np.float32)), "--json"]) == 0
    train = json.loads(capsys.readouterr().out)["splits"]["train"]
    assert (train["pixel_type"], train["bands"]) == ("float32", 5)
    assert train["pixel_range"][4] == pytest.approx([7715, 7930], abs=15)


@pytest.mark.slow
@pytest.mark.parametrize("format_", ["saved_model", "litert", "onnx"])
def test_an_export_takes_the_images_own_type_and_bands(format_, five_bands, tmp_path):
    exported = Exported(detection.export(five_bands.model_dir, format_, tmp_path / "file"), format_)
    path = f"{five_bands.params.data.path}/val/0.tif"
    ours, theirs = (
        model.predict(path) for model in (detection.load(five_bands.model_dir), exported)
    )
    assert exported.intake.layout == ("uint16", 5)
    np.testing.assert_allclose(theirs.boxes, ours.boxes, atol=0.05)

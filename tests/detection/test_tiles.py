"""Training, evaluating, predicting and exporting in tiles."""

import json
import tracemalloc

import numpy as np
import pytest

import detection
from dataloader import datasets, tiling
from detection import cli
from detection.inference import tiles
from detection.inference.exported import Exported
from detection_fields.boxes import iou
from detection_fields.records import Object, Record, Split
from tests.builders import FROM_SCRATCH, look_alikes, small


def seen(*rows):
    """A tile's detections, each as x0 y0 x1 y1 and a score."""
    rows = np.float32(rows).reshape(-1, 5)
    return detection.Detections(
        rows[:, :4], rows[:, 4], ["a"] * len(rows), [1] * len(rows), (100, 100)
    )


def test_two_views_of_one_tile_leave_no_repeat_of_its_neighbours():
    windows = tiling.windows((100, 150), (100, 100))
    left = seen(
        (60, 10, 80, 30, 0.6), (62, 14, 82, 36, 0.5), (10, 10, 30, 30, 0.4), (14, 10, 34, 30, 0.3)
    )
    merged = tiles.merge([left, seen((11, 11, 31, 32, 0.9))], windows, 0)
    assert merged.scores.tolist() == pytest.approx([0.9, 0.4, 0.3])


def test_neighbouring_objects_in_the_overlap_stay_apart():
    windows = tiling.windows((100, 150), (100, 100))
    left = seen((60, 10, 80, 30, 0.9), (72, 10, 92, 30, 0.6))
    right = seen((10, 10, 30, 30, 0.7), (22, 10, 42, 30, 0.8))
    assert iou(*[tiles.merge([left, right], windows, 0).boxes] * 2)[0].tolist() == [1, 0.25]


def test_the_memory_of_merging_grows_with_the_tiles():
    def peak(side):
        windows = tiling.windows((side, side), (100, 100))
        found = [seen()] * len(windows)
        tracemalloc.start()
        tiles.merge(found, windows, 0)
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used / len(windows)

    assert peak(2000) < 1.5 * peak(700)


@pytest.fixture(scope="session")
def tiled(shapes, once):
    params = small("retinanet.yaml", *FROM_SCRATCH, "input.tile=[80,100]", "train.total_steps=60")
    return once("tiled", lambda folder: detection.train(params, shapes, folder))


@pytest.mark.slow
def test_validation_eval_and_predict_give_the_same_whole_images(tiled, shapes, capsys):
    stored = json.loads((tiled.model_dir / "predictions.json").read_text())
    record = datasets.read(shapes).splits["val"].records[-1]
    model = detection.load(tiled.model_dir)
    found = model.predict(record.path, min_score=0)
    assert found.image_size == (128, 160)
    assert found.boxes[:, 2].max() > 100
    expected = [result["bbox"] for result in stored if result["image_id"] == record.id]
    np.testing.assert_allclose([result["bbox"] for result in found.to_coco()], expected, atol=0.05)
    assert len(model.predict(record.path, min_score=0, tile=False)) != len(found)
    assert cli.main(["eval", str(tiled.model_dir), "--data", str(shapes), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["AP50"] == pytest.approx(tiled.metrics["AP50"])


@pytest.mark.slow
def test_a_run_does_not_resume_with_other_tiles(tiled):
    with pytest.raises(detection.InputError, match=r"input.tile was \[80, 100\] and is 'off'"):
        detection.train(tiled.params.replace({"input.tile": "off"}), model_dir=tiled.model_dir)


@pytest.mark.slow
def test_masks_are_learnt_on_tiles_and_an_export_tiles_too(shapes, tmp_path, caplog):
    truth = shapes / "annotations/instances_train.json"
    # With mosaics and zooms, so few steps would not fit even the training images.
    plain = "input={tile: [96, 120], aug_mosaic: 0, aug_scale_min: 1, aug_scale_max: 1}"
    params = small("mask_rcnn.yaml", *FROM_SCRATCH, plain, "train.total_steps=300")
    run = detection.train(
        params, truth, tmp_path / "run", val_data=look_alikes(truth, tmp_path / "val")
    )
    assert "Tiles: an epoch is" in caplog.text
    assert run.metrics["AP50"] > 0.8
    assert run.metrics["mask_AP50"] > 0.65
    assert run.metrics["mask_AP"] > 0.37  # AP50 overlooks masks that are a few pixels off
    path = detection.export(run.model_dir, "onnx", tmp_path / "a.onnx", per_tile=True)
    exported = Exported(path, "onnx")
    (split,) = datasets.read(truth).splits.values()
    assert exported.tile_size == (96, 120)
    assert exported.evaluate_split(split).metrics["mask_AP50"] == pytest.approx(
        run.metrics["mask_AP50"], abs=0.02
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "advice"),
    [({}, "--per_tile"), ({"input_size": (128, 160), "per_tile": True}, "--input_size 80 100")],
)
def test_no_file_for_whole_images_is_made_of_a_model_of_tiles(options, advice, tiled, tmp_path):
    with pytest.raises(detection.InputError, match=advice):
        detection.export(tiled.model_dir, "litert", tmp_path / "a.tflite", **options)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(("side", "is_tiled"), [(240, False), (24, True)])
def test_a_small_input_is_no_reason_for_tiles(side, is_tiled, tmp_path):
    record = Record(1, tmp_path, 1536, 2048, (Object("cat", (0, 0, side, side)),) * 5, tmp_path)
    assert bool(tiling.suitable_size(Split([record], {}), (96, 128))) == is_tiled

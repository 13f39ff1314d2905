"""Predicting on many images, tiles and videos; and what is drawn and written."""

import json
import weakref

import cv2
import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as rle

import detection
from dataloader import datasets, video
from detection import cli
from detection.inference import predict
from detection.inference.detector import Detector
from detection.storage.writer import Writer
from detection_fields import captions, fields, segmentations
from detection_fields.boxes import iou
from detection_fields.masks import encode


class Blobs(Detector):
    """A perfect detector of what is not black, so that every fault is the code's around it."""

    batch_size, input_size = 3, (100, 100)

    def __init__(self, name="blob"):
        super().__init__({name: 7}, min_score=0.5)

    def detect(self, batch, min_score):
        assert len(batch) <= self.batch_size
        for image in batch:
            lit = (image.max(axis=2) > 99).astype(np.uint8)
            count, parts, stats, _ = cv2.connectedComponentsWithStats(lit)
            boxes = np.hstack([stats[1:, :2], stats[1:, :2] + stats[1:, 2:4]]).astype(np.float32)
            encoded = [encode(parts == k, 0, 0, *lit.shape) for k in range(1, count)]
            names, scores = self.class_names * (count - 1), np.full(count - 1, 0.9, np.float32)
            yield detection.Detections(boxes, scores, names, [7] * len(names), lit.shape, encoded)


def scene(size, *boxes):
    image = np.zeros((*size, 3), np.uint8)
    for x0, y0, x1, y1 in boxes:
        image[y0:y1, x0:x1] = 255
    return image


def run(paths, out=None, to_coco=None, detector=None):
    detector, names = detector or Blobs(), predict.name_inputs(paths, out)
    outputs = predict.Outputs(Writer("predict"), names, [], out, to_coco)
    outputs.write(detector, detector.thresholds(), None, None)
    return out and json.loads((out / "predictions.json").read_text("utf-8"))


def test_a_batch_gives_what_its_images_give_alone(trained, shapes):
    predictor = detection.load(trained.model_dir)
    paths = sorted((shapes / "val").iterdir())
    together = predictor.predict(shapes / "val", min_score=0)
    assert [found.path for found in together] == paths
    stacked = predictor.predict(np.stack([Image.open(path) for path in paths[:2]]), min_score=0)
    for found, path in [*zip(together, paths, strict=True), *zip(stacked, paths, strict=False)]:
        alone = predictor.predict(path, min_score=0)
        np.testing.assert_allclose(found.scores[:5], alone.scores[:5], atol=1e-5)
        np.testing.assert_allclose(found.boxes[0], alone.boxes[0], atol=0.01)
    for size in [(1, 1), (3, 900), (2000, 1500)]:
        found = predictor.predict(np.zeros((*size, 3), np.uint8), min_score=0)
        assert found.image_size == size
        assert (found.boxes <= size[::-1] * 2).all()


def test_the_default_threshold_is_the_one_stored_with_the_model(trained, shapes):
    stored = json.loads((trained.model_dir / "model/model.json").read_text())
    predictor = detection.load(trained.model_dir)
    assert (predictor.min_score, stored["image_size"]) == (stored["min_score"], [128, 160])
    everything, kept = (predictor.predict(shapes / "val", lowest) for lowest in (0, None))
    counts = [(found.scores >= stored["min_score"]).sum() for found in everything]
    assert list(map(len, kept)) == counts
    assert 0 < sum(counts) < sum(map(len, everything))


def test_an_unreadable_file_is_named_and_the_rest_go_on(tmp_path, caplog):
    for name in "ac":
        Image.fromarray(scene((20, 20), (1, 1, 9, 9))).save(tmp_path / f"{name}.png")
    (tmp_path / "b.png").write_text("no picture")
    assert [found.path.name for found in Blobs().predict(tmp_path)] == ["a.png", "c.png"]
    assert "b.png" in caplog.text
    with pytest.raises(detection.InputError, match=r"b\.png"):
        Blobs().predict(tmp_path / "b.png")


def test_a_stream_holds_only_a_few_images_at_a_time():
    alive = []

    class Watched(Blobs):
        def detect(self, batch, min_score):
            alive.extend(map(weakref.ref, batch))
            return super().detect(batch, min_score)

    def camera(buffer):
        for x in range(200):
            buffer[:] = scene((8, 210), (x, 0, x + 4, 4))
            taken.append(x)
            yield buffer

    taken = []
    for x, found in enumerate(Watched().stream(camera(scene((8, 210))))):
        assert found.boxes.tolist() == [[x, 0, x + 4, 4]]
        assert len(taken) <= x + 8
        assert sum(reference() is not None for reference in alive) <= 8


@pytest.mark.parametrize("seed", range(12))
def test_tiles_find_each_object_once_and_whole_whatever_its_size(seed):
    rng, boxes = np.random.default_rng(seed), []
    size = tuple(rng.integers(90, 420, 2).tolist())
    for side in [150, 60, 60, *[20] * 40]:
        x, y = rng.integers(0, size[::-1]) - 4
        box = np.clip([x, y, *(np.array([x, y]) + rng.integers(8, side, 2))], 0, size[::-1] * 2)
        grown = box[None] + np.array([-2, -2, 2, 2])
        if not iou(grown, np.reshape(boxes, (-1, 4))).any():
            boxes.append(box.tolist())
    image = scene(size, *boxes)
    found = Blobs().predict(image, tile=True)
    assert sorted(found.boxes.tolist()) == sorted(boxes)
    np.testing.assert_array_equal(found.masks.sum(axis=0), image[..., 0] > 0)


@pytest.mark.parametrize("seed", range(20))
def test_a_patch_is_encoded_as_pycocotools_encodes_the_whole(seed):
    rng = np.random.default_rng(seed)
    whole = np.zeros(rng.integers(1, 6, 2), np.uint8, order="F")
    top, left = rng.integers(0, whole.shape) * (seed % 2)
    whole[top:, left:] = rng.random(whole[top:, left:].shape) < 0.7
    ours = encode(whole[top:, left:], top, left, *whole.shape)
    assert ours["counts"] == rle.encode(whole)["counts"].decode()


def test_a_video_gives_an_annotated_video_and_detections_by_frame(tmp_path, caplog):
    writer = cv2.VideoWriter(
        str(tmp_path / "é.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 10, (240, 160)
    )
    for frame in range(7):
        writer.write(scene((160, 240), (16 * frame, 48, 16 * frame + 32, 96)))
    writer.release()
    (tmp_path / "broken.mp4").write_text("no video")
    found = run([tmp_path], tmp_path / "out")
    assert [(entry["frame"], entry["seconds"], entry["bbox"]) for entry in found] == [
        (frame, frame / 10, [16 * frame, 48, 32, 48]) for frame in range(7)
    ]
    assert "broken.mp4: not a video" in caplog.text
    assert {file.name for file in tmp_path.glob("out/[!.]*")} == {"é.avi.mp4", "predictions.json"}
    drawn = video.Video(tmp_path / "out/é.avi.mp4")
    frames = list(drawn.frames())
    assert (drawn.rate, len(frames), frames[0].shape) == (10, 7, (160, 240, 3))
    assert np.ptp(frames[3][70, 64].astype(int)) > 40  # the white box has a colour now


def test_detections_become_labels_that_train_reads(tmp_path):
    image = scene((60, 80), (10, 20, 30, 50), (30, 20, 50, 30))
    (tmp_path / "photos/day").mkdir(parents=True)
    Image.fromarray(image).save(tmp_path / "photos/day/l.png")
    Image.fromarray(scene((9, 9))).save(tmp_path / "photos/nothing.png")
    run([tmp_path / "photos"], to_coco=(path := tmp_path / "labels/first.json"))
    data = datasets.read(path)
    nothing, record = data.splits["train"].records
    assert (data.problems, nothing.objects) == ([], ())
    ((name, box, mask),) = [
        (instance.name, instance.box, instance.mask) for instance in record.objects
    ]
    assert (name, box) == ("blob", (20, 10, 50, 50))
    np.testing.assert_array_equal(segmentations.decode(mask, 60, 80), image[..., 0] > 0)
    assert cli.main(["predict", "model", str(tmp_path / "photos"), "--to_coco", str(path)]) == 2


def test_nothing_is_left_when_no_image_can_be_read(tmp_path):
    (tmp_path / "a.jpg").write_text("no picture")
    with pytest.raises(detection.InputError, match="None of the images"):
        run([tmp_path / "a.jpg"], tmp_path / "out")
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize(("side", "drawn_side"), [(40, 320), (400, 400), (3000, 3000)])
def test_captions_suit_small_and_large_images(side, drawn_side, tmp_path):
    box = np.array([2, 5, 8, 9]) * side // 10
    Image.fromarray(scene((side, side), box)).save(tmp_path / "a.png")
    run([tmp_path / "a.png"], tmp_path / "out")
    drawn = np.asarray(Image.open(tmp_path / "out/a.png"))
    caption_rows = (
        (drawn[: drawn_side // 2 - 1] == fields.class_colour(0)).all(axis=2).any(axis=1).sum()
    )
    assert len(drawn) == drawn_side
    assert max(12, drawn_side / 50) <= caption_rows <= drawn_side / 20


@pytest.mark.parametrize("names", [("é", "è"), ("猫", "犬"), ("cat 猫", "cat 犬"), ("قط", "طق")])
def test_names_in_any_script_are_told_apart(names):
    first, second = (np.asarray(captions.render(name, 20)) for name in names)
    assert first.any()
    assert not np.array_equal(first, second)


def test_letters_that_no_font_has_are_drawn_as_codes_with_advice(caplog):
    assert captions.render("a\U0010fff0", 20) == captions.render("a[10FFF0]", 20)
    assert "Install one" in caplog.text

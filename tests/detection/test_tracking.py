"""`predict` on videos: counts, tracks, and files that a browser plays."""

import json
import sys

import av
import numpy as np
import pytest

import detection
from dataloader import video
from detection import cli
from detection_fields import captions
from tests.detection.scripted import Scripted

FRAMES = 20


def traffic(image):
    """A cat walks right, and is also taken for a car. A car stands, and another flickers."""
    step = round(image.mean() / 10)
    cat = (2 * step, 0, 2 * step + 30, 20)
    return [
        (*cat, "cat", 0.3 if step == 8 else 0.8),
        (*cat, "car", 0.9 if step == 12 else 0.26),
        (0, 40, 30, 60, "car", 0.8),
        *[(70, 70, 90, 90, "car", 0.9)] * (step == 5),
    ]


@pytest.fixture
def clip(tmp_path):
    with video.open_writer(tmp_path / "clip.mp4", 25) as add:
        for step in range(FRAMES):
            add(np.full((100, 100, 3), 10 * step, np.uint8))
    return tmp_path / "clip.mp4"


def test_each_object_counts_once_under_its_most_voted_class(clip, tmp_path):
    found = detection.predict(Scripted(traffic), clip, tmp_path / "out", track=True)
    assert found == {"images": FRAMES, "counts": {"cat": 1, "car": 1}}
    entries = json.loads((tmp_path / "out/predictions.json").read_text())
    assert len({(entry["track_id"], entry["bbox"][1]) for entry in entries}) == 2
    assert len(entries) == 2 * (FRAMES - 2)  # a track begins in its third frame
    with av.open(tmp_path / "out/clip.mp4") as written:
        codec = written.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")


def test_with_a_line_only_what_crosses_it_counts(clip, tmp_path):
    found = detection.predict(Scripted(traffic), clip, tmp_path / "out", line=(40, 0, 40, 100))
    assert found["counts"] == {"cat": 1}
    assert detection.predict(Scripted(traffic), clip, line=(40, 50, 40, 100))["counts"] == {}


def test_without_tracks_every_frame_counts_and_agnostic_nms_keeps_one_box_an_object(clip):
    assert detection.predict(Scripted(traffic), clip)["counts"] == {"cat": 19, "car": 22}
    found = detection.predict(Scripted(traffic), clip, agnostic_nms=True)
    assert found["counts"] == {"cat": 18, "car": 22}


def test_a_track_that_is_mostly_under_the_threshold_is_not_counted(clip):
    def doubtful(image):
        return [(0, 40, 30, 60, "car", 0.55 if image.mean() < 55 else 0.3)]

    assert detection.predict(Scripted(doubtful), clip, track=True, min_score=0.5)["counts"] == {}
    assert detection.predict(Scripted(doubtful), clip, track=True, min_score=0.35)["counts"]


def test_a_pan_that_is_faster_than_an_object_is_wide_keeps_its_track(tmp_path):
    blocks = np.random.default_rng(0).integers(0, 150, (20, 60, 3), np.uint8)
    ground = blocks.repeat(12, axis=0).repeat(12, axis=1)
    ground[100:110, 300:310] = 255
    with video.open_writer(clip := tmp_path / "pan.mp4", 25) as add:
        for left in range(0, 280, 14):
            add(ground[:, left : left + 320])

    def spot(image):
        rows, columns = np.nonzero(image.min(axis=2) > 210)
        return [(columns.min(), rows.min(), columns.max() + 1, rows.max() + 1, "car", 0.9)]

    assert detection.predict(Scripted(spot), clip, track=True)["counts"] == {"car": 1}


def test_a_clip_with_no_object_has_no_track(clip):
    assert detection.predict(Scripted([]), clip, line=(0, 0, 9, 9))["counts"] == {}


def test_tracking_says_what_it_needs(clip, shapes, monkeypatch):
    with pytest.raises(detection.InputError, match="for videos and cameras"):
        detection.predict(Scripted([]), shapes / "val", track=True)
    with pytest.raises(detection.InputError, match="two different points"):
        detection.predict(Scripted([]), clip, line=(1, 2, 1, 2))
    monkeypatch.setitem(sys.modules, "trackers", None)
    with pytest.raises(detection.InputError, match="pip install"):
        detection.predict(Scripted([]), clip, track=True)


def test_the_command_needs_no_out_and_prints_counts(trained, shapes, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    line = ["predict", str(trained.model_dir), str(shapes / "val"), "--min_score", "0.05", "--json"]
    assert cli.main(line) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["images"], sum(found["counts"].values()) > 0) == (5, True)
    assert not list(tmp_path.iterdir())


def test_on_a_chess_board_every_piece_is_captioned_and_a_legend_names_the_colours(monkeypatch):
    names = ["white-bishop", "black-knight"]
    board = [
        (x, y, x + 24, y + 44, names[y > 200], 0.9)
        for x in range(60, 340, 35)
        for y in (40, 75, 290, 325)
    ]
    written, draw = [], captions.draw
    monkeypatch.setattr(captions, "draw", lambda *given: written.extend(draw(*given)) or written)
    picture = Scripted(board, names).predict(np.zeros((416, 416, 3), np.uint8)).draw()
    assert [bool(words) for words in written] == [True] * 32
    assert len({picture.getpixel((x, 415)) for x in range(200)} - {(0, 0, 0)}) >= 2

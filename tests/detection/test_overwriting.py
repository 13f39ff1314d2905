"""No command writes over what is the user's, and each can be run twice."""

import contextlib
import json
import resource
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import detection
from configs.data import PixelFormat
from dataloader import datasets, video
from dataloader.formats import tfrecord
from detection import cli
from detection.inference import loading
from detection.inference.detector import Detector
from detection.storage import ownership
from detection_fields.detections import Detections
from tests.builders import toy, write_coco, write_image


@pytest.fixture
def here(trained, tmp_path, monkeypatch):
    """A folder with a `run`, labelled `data`, and two days' photographs of the same name."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(trained.model_dir, "run", ignore=shutil.ignore_patterns("check*", "best"))
    star = [{"id": 1, "name": "star"}]
    write_coco(tmp_path / "data/train.json", [[[1, 1, 9, 9]]] * 3, categories=star)
    write_image(tmp_path / "day1/a.jpg"), write_image(tmp_path / "day2/a.jpg")
    for name in ("train.json", "train-00000-of-00001.tfrecord", "predictions.json"):
        (tmp_path / "mine").mkdir(exist_ok=True)
        (tmp_path / "mine" / name).write_text("mine")
    return tmp_path


def main(line):
    return cli.main(line.split())


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@contextlib.contextmanager
def room_for(size):
    """A write fails past this many bytes of a file, as it does on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("predict run day2 --out day1", "day1/a.jpg exists"),
        ("predict run day2 --out mine", "mine/predictions.json exists"),
        ("predict run day2 --out new --to_coco mine/train.json", "mine/train.json exists"),
        ("predict run day2 --out new --to_coco new/predictions.json", "written twice"),
        ("predict run day2 --out day2 --overwrite", "is an input"),
        ("predict run day2 --out run --overwrite", "keeps its own files"),
        ("eval run --data data --out mine/train.json", "mine/train.json exists"),
        ("eval run --data data --out data/train.json --overwrite", "is an input"),
        ("eval run --data data --out run/metrics.json", "keeps its own files"),
        ("eval run --data data --out ram://a.json", "a path on this machine"),
        ("export run --format litert --out mine/train.json", "mine/train.json exists"),
        ("export run --format saved_model --out mine --overwrite", "never replaced"),
        ("export run --format litert --out run/model/weights.safetensors", "keeps its own files"),
        ("inspect data --show new.png --to_coco mine", "mine/train.json exists"),
        ("inspect data --to_coco new --to_tfrecord mine", "tfrecord exists"),
        ("inspect data --to_coco data --overwrite", "is an input"),
        ("inspect data --show day1/a.jpg", "day1/a.jpg exists"),
        ("inspect data --to_coco new --show sheet.txt", "ends in .png"),
    ],
)
def test_a_refusal_comes_before_anything_is_written(line, message, here, capsys):
    before = contents(here)
    assert main(line) == 2
    assert message in capsys.readouterr().err
    assert contents(here) == before


@pytest.mark.parametrize(
    ("line", "output"),
    [
        ("predict run day2 --out day1 --to_coco mine/train.json", "day1/a.jpg"),
        ("eval run --data data --out mine/train.json", "mine/train.json"),
        ("inspect data --to_coco mine --to_tfrecord mine --show day1/a.jpg", "mine/train.json"),
    ],
)
def test_overwrite_is_needed_once_and_again_after_an_edit(line, output, here):
    before = (here / output).read_bytes()
    assert main(f"{line} --overwrite") == 0
    assert (here / output).read_bytes() != before
    assert main(line) == 0
    (here / output).write_bytes(edited := (here / output).read_bytes() + b" ")
    assert main(line) == 2
    assert (here / output).read_bytes() == edited


class Finder(Detector):
    """Finds one star in any image, with no graph to build."""

    def detect(self, batch, min_score):
        box, score = np.array([[5.0, 5, 30, 25]]), np.array([0.654321])
        count = int(score[0] >= min_score)
        return [
            Detections(box[:count], score[:count], ["star"] * count, [1] * count, image.shape[:2])
            for image in batch
        ]

    def evaluate(self, split):
        (found,) = self.detect([np.zeros((40, 60, 3))], 0)
        return SimpleNamespace(metrics={}, predictions=[{"image_id": 1} | found.to_coco()[0]])


@pytest.fixture
def finder(monkeypatch):
    detector = Finder(["star"])
    monkeypatch.setattr(loading, "load", lambda *_, **__: detector)


@pytest.mark.parametrize(
    "line",
    [
        "predict run day2 data clip.mp4 --out out",
        "predict run day2 data --out out --min_score 1",
        "eval run --data data --out out/results.json",
        "inspect data --to_coco out --show out/sheet.jpg",
    ],
)
def test_an_output_is_replaced_only_while_the_record_lists_it(line, here, finder):
    with video.open_writer(here / "clip.mp4", 10) as add:
        add(np.zeros((40, 60, 3), np.uint8))
    assert main(line) == 0
    assert main(line) == 0
    (here / "out/.detection-outputs").unlink()
    assert main(line) == 2


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
def test_a_photograph_beside_a_copy_of_its_predictions_is_no_drawing(name, here, finder, capsys):
    for day, colour in (("day3", "grey"), ("day4", "silver")):
        (here / day).mkdir()
        Image.new("RGB", (200, 160), colour).save(here / day / name)
    assert main("predict run day3 --out out") == 0
    shutil.copy("out/predictions.json", "day3")
    assert main("predict run day4 --out day3") == 2
    assert f"day3/{name} exists" in capsys.readouterr().err


@pytest.mark.parametrize("score", [0.9, 0.12345, 0.123456789, "high"])
def test_the_results_of_another_detector_are_kept(score, here):
    result = {"image_id": 1, "category_id": 1, "bbox": [1.0, 1.0, 9.0, 9.0], "score": score}
    (here / "theirs.json").write_text(json.dumps([result]))
    assert main("eval run --data data --out theirs.json") == 2


@pytest.mark.slow
@pytest.mark.parametrize("format_", ["saved_model", "litert"])
def test_an_export_replaces_an_earlier_one_unless_it_was_edited(format_, here):
    path = detection.export("run", format_, "exported")
    detection.export("run", format_, "exported")
    with (path / "saved_model.pb" if path.is_dir() else path).open("ab") as file:
        file.write(b"edited")
    with pytest.raises(detection.InputError, match="has changed since"):
        detection.export("run", format_, "exported")
    assert detection.export("run", format_, "exported", overwrite=True) == path


def test_a_report_replaces_only_a_report(here):
    assert main("report run") == 0
    (here / "run/report.html").write_text("my notes")
    assert main("report run") == 2
    assert (here / "run/report.html").read_text() == "my notes"
    assert main("report run --overwrite") == 0
    assert "<title>" in (here / "run/report.html").read_text("utf-8")


@pytest.mark.parametrize("flag", ["--to_coco", "--to_tfrecord"])
def test_a_full_disk_leaves_the_earlier_conversion_whole(flag, here):
    assert main(f"inspect data {flag} out") == 0
    before = contents(here / "out")
    write_coco(here / "other/train/a.json", [[[2, 2, 9, 9]]])
    write_coco(here / "other/val/a.json", [[[n, n, 9, 9] for n in range(20)]] * 30)
    with room_for(20_000):
        status = main(f"inspect other {flag} out")
    assert (status, contents(here / "out")) == (2, before)


def test_a_full_disk_does_not_pass_for_a_whole_video(tmp_path):
    frames = np.random.default_rng(0).integers(0, 255, (30, 128, 128, 3), np.uint8)
    with video.open_writer(tmp_path / "whole.mp4", 10) as add:
        list(map(add, frames))
    assert video.Video(tmp_path / "whole.mp4").length == 30
    with (
        pytest.raises(OSError, match="too large"),
        room_for(20_000),
        video.open_writer(tmp_path / "cut.mp4", 10) as add,
    ):
        list(map(add, frames))


def test_shards_of_other_names_are_named_and_left_alone(here, caplog):
    other = (here / "mine/train-00000-of-00001.tfrecord").rename(here / "mine/val.tfrecord")
    assert main("inspect data --to_tfrecord mine") == 0
    assert other.read_text() == "mine"
    assert "read with it from that folder: mine/val.tfrecord" in caplog.text


def test_no_shard_of_a_larger_conversion_stays_behind(here, monkeypatch):
    for size in (1, 2):
        monkeypatch.setattr(tfrecord, "_RECORDS_PER_SHARD", size)
        assert main("inspect data --to_tfrecord out") == 0
    assert len(datasets.read("out").splits["train"].records) == 3


@pytest.mark.parametrize("name", ["predictions.json", "report.html", "metrics.jsonl"])
def test_a_new_run_leaves_the_files_in_its_folder_alone(name, shapes, tmp_path):
    for file in (name, "download.partial"):
        (tmp_path / file).write_text(json.dumps("mine"))
    with pytest.raises(detection.InputError, match=f"{name} exists"):
        detection.train(toy(), shapes, tmp_path)
    assert [file.read_text() for file in tmp_path.glob("[!.]*")] == ['"mine"'] * 2


@pytest.mark.parametrize(
    "names",
    [
        ["params.yaml", "metrics.jsonl", "best/step-100/model.pt"],
        ["checkpoints/step-00000100.safetensors"],
        ["demo_data/annotations/instances_train.json"],
        ["teacher_labels.json"],
        ["params.yaml.partial"],
        [".lock"],
    ],
)
def test_another_tools_folder_is_left_exactly_as_it_was(names, shapes, tmp_path):
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("{train: {epochs: 3}, eval: {}, seed: 1}")
    before = contents(tmp_path)
    with pytest.raises(detection.InputError, match="is no run of ours"):
        detection.train(toy(), shapes, tmp_path)
    assert cli.main(["report", str(tmp_path)]) == 2
    assert contents(tmp_path) == before


def test_a_run_deletes_only_its_own_files_under_best(shapes, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    detection.train(toy("eval.keep_best=[{metric: examples}]"), shapes, tmp_path)
    theirs = [tmp_path / "best/step-00000012/notes.txt", tmp_path / "best/step-7/model.json"]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    detection.train(
        toy("eval.keep_best=[{metric: examples}]", "train.total_steps=14"), shapes, tmp_path
    )
    assert [path.read_text() for path in theirs] == ["mine"] * 2
    assert not (tmp_path / "best/step-00000012/weights.safetensors").exists()


def test_a_refused_teacher_leaves_a_finished_run_as_it_was(trained, shapes, tmp_path):
    detection.train(toy(), shapes, tmp_path)
    before = contents(tmp_path)
    with pytest.raises(detection.InputError, match="holds another run"):
        detection.train(toy(), shapes, tmp_path, teacher=trained.model_dir)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "line",
    [
        "predict run day2 --out out",
        "suggest run day2 --count 1 --out out",
        "eval run --data data --out out/results.json",
        "inspect data --to_coco out",
        "inspect data --to_tfrecord out",
    ],
)
def test_what_a_killed_command_left_is_removed_by_the_next(line, here, finder):
    (here / "out/.theirs.partial").mkdir(parents=True)
    killed = "import os, pathlib; from detection.storage import ownership\n"
    killed += "with ownership.temporary_folder(pathlib.Path('out')): os.kill(os.getpid(), 9)"
    subprocess.run([sys.executable, "-c", killed])
    assert len(list(here.glob("out/.*.partial"))) == 2
    with ownership.temporary_folder(here / "out") as in_use:
        assert main(line) == 0
        assert set(here.glob("out/.*.partial")) == {here / "out/.theirs.partial", in_use.parent}


def write_clip(path, rate, frames=3):
    with video.open_writer(path, rate) as add:
        for _ in range(frames):
            add(np.zeros((40, 60, 3), np.uint8))


@pytest.mark.parametrize("rate", [0.5, 29.97, 65.537, 66.667, 239.913, 959.041, 90_000])
def test_a_video_of_any_rate_can_be_written(rate, tmp_path):
    write_clip(tmp_path / "clip.mp4", rate)
    written = video.Video(tmp_path / "clip.mp4")
    assert len(list(written.frames())) == 3
    assert written.rate == pytest.approx(rate, rel=1e-4) or rate > 2**16


def predicted_files(folder):
    return {entry["file_name"] for entry in json.loads((folder / "predictions.json").read_text())}


def test_a_video_that_the_model_cannot_take_costs_no_other_result(here, monkeypatch, caplog):
    pixels = PixelFormat("uint16", 1, (0,), ((0, 4095),))
    detector = Finder(["star"], pixel_format=pixels)
    monkeypatch.setattr(loading, "load", lambda *_, **__: detector)
    Image.fromarray(np.arange(2400, dtype=np.uint16).reshape(40, 60)).save("deep.png")
    write_clip(here / "clip.mp4", 10)
    assert main("predict run deep.png clip.mp4 --out out") == 0
    assert predicted_files(here / "out") == {"deep.png"}
    assert "clip.mp4 has 3 bands of uint8" in caplog.text
    assert len(detector.predict(["deep.png", "clip.mp4"])) == 1


def test_a_drawing_that_cannot_be_written_costs_no_detection(here, finder, capsys):
    Image.new("RGB", (20_000, 40)).save("wide.webp", "PNG")  # no WebP can be this wide
    assert main("predict run wide.webp day2 --out out") == 2
    assert predicted_files(here / "out") == {"wide.webp", "a.jpg"}
    assert "wide.webp" in capsys.readouterr().err

"""No metric comes from an image that was trained on, or from a model's own labels."""

import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image

import detection
from dataloader import datasets, demo, identity
from detection.data import splits
from detection.inference import loading
from tests.builders import toy, write_coco, write_image, write_voc
from tests.detection.scripted import Scripted

BOX, GUESS = [5, 5, 20, 20], (30, 10, 50, 30, "cat", 0.9)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def labelled(here, name, count):
    return write_coco(here / name, [[BOX]] * count)


def read(paths, *settings):
    return splits.read(toy(*settings), paths, detection.Task())


def names(split):
    return sorted(record.path.name for record in split.records)


def guess(monkeypatch, images, path):
    """Writes a model's labels of these images."""
    with monkeypatch.context() as patch:
        patch.setattr(loading, "require", lambda _: None)
        patch.setattr(loading, "load", lambda *_, **__: Scripted([GUESS]))
        detection.predict("model", images, to_coco=path)


def yolo(here, files, config):
    """`files` maps each image's path to the seed of its pixels."""
    for name, seed in files.items():
        (path := here / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(seed).integers(0, 255, (40, 60, 3), np.uint8)
        Image.fromarray(pixels).save(path)
        path.with_suffix(".txt").write_text("0 0.5 0.5 0.3 0.3")
    (here / "data/data.yaml").write_text(f"names: [cat]\n{config}")


@pytest.mark.parametrize("where", ["val", "test", "val_path", "more_val", "tfrecord"])
def test_a_scored_image_is_left_out_of_training(where, here, caplog):
    labelled(here, "data/train/a.json", 4), labelled(here, "data/val/a.json", 1)
    other = {"val_path": "other", "more_val": "other", "test": "data/test"}.get(where, "data/val")
    labelled(here, f"{other}/a.json", 2)
    shutil.copy("data/train/3.png", f"{other}/2.png")
    settings = {"val_path": ["data.val_path=other"], "more_val": ["data.more_val={b: other}"]}
    paths = ["data"]
    if where == "tfrecord":
        detection.inspect("data/val", to_tfrecord="records")
        shutil.rmtree("data/val")
        settings[where] = ["data.val_path=records"]
    assert names(read(paths, *settings.get(where, ())).train) == ["1.png", "2.png", "4.png"]
    assert "1 images are left out of training" in caplog.text


def test_so_is_one_that_has_the_same_pixels_in_another_file(here):
    labelled(here, "data/train/a.json", 2), labelled(here, "data/val/a.json", 1)
    Image.open("data/train/1.png").save("data/val/1.png", "BMP")
    assert names(read("data").train) == ["2.png"]


def test_inspect_counts_and_converts_what_training_would_use(here):
    files = {"train/dock_jpg.rf.0000000a.jpg": 0, "train/yard-1_jpg.rf.0000000b.jpg": 1}
    files |= {"train/shed.jpg": 2, "val/shed.jpg": 3}  # one name, but two images
    files |= {"val/dock_jpg.rf.0000000c.jpg": 4, "val/yard 1.jpg": 5}
    yolo(here, files, "train: train\nval: val")
    found = detection.inspect("data", to_coco="coco")
    assert [problem["kind"] for problem in found["problems"]].count("image_in_two_splits") == 2
    assert names(datasets.read("coco").splits["train"]) == ["shed.jpg"]


@pytest.mark.parametrize("config", ["val: images", "val: images\ntest: images"])
def test_a_tenth_is_held_out_where_val_is_the_training_folder(config, here, caplog):
    yolo(here, {f"images/{n}.png": n for n in range(30)}, f"train: images\n{config}")
    found = read("data")
    (here / "data/data.yaml").write_text("names: [cat]\ntrain: images")
    assert names(found.evaluated["val"]) == names(read("data").evaluated["val"])
    assert len(found.train.records) + len(found.evaluated["val"].records) == 30
    assert "Every training image, or its source, is in val" in caplog.text


@pytest.mark.parametrize("seed", range(4))
def test_the_tenth_keeps_the_copies_of_one_source_together(seed, here):
    files = {
        f"{split}/{source}_jpg.rf.{source}{split}00000.jpg": [ord(source), len(split)]
        for source in "abcdef"
        for split in ("train", "val")
    }
    yolo(here, files, "train: train\nval: val")
    found = read("data", f"seed={seed}")
    train, val = ({name[0] for name in names(x)} for x in (found.train, found.evaluated["val"]))
    assert train.isdisjoint(val)
    assert len(found.train.records) + len(found.evaluated["val"].records) == 12


def test_the_metrics_without_near_copies_stand_beside_the_usual_ones(here, monkeypatch):
    demo.draw(here / "data", images={"train": 3, "val": 2})
    labels = json.loads((path := here / "data/annotations/instances_val.json").read_text())
    Image.open("data/train/train_0001.png").save("data/val/val_0001.png", "JPEG", quality=95)
    labels["annotations"] = [
        {"image_id": 1, "category_id": 1, "bbox": BOX},
        {"image_id": 2, "category_id": 1, "bbox": [60, 60, 20, 20]},
    ]
    path.write_text(json.dumps(labels))
    found = read("data")
    assert len(found.train.records) == 3
    metrics = Scripted([(5, 5, 25, 25, "disc", 0.9)], ["disc"]).evaluate_split(
        found.evaluated["val"]
    )
    assert metrics.metrics["AP"] == pytest.approx(51 / 101)
    assert metrics.metrics["AP_without_near_copies"] == 0


def test_a_model_knows_every_image_of_every_split(here):
    labelled(here, "data/train/a.json", 1100), labelled(here, "data/val/a.json", 3)
    labelled(here, "data/test/a.json", 2)
    provenance = read("data", "eval.eval_samples=1").manifest(detection.Task()).provenance
    images = [*here.glob("data/*/*.png"), write_image(here / "new.png")]
    assert provenance.labelled_rows(images) == set(range(1105))


def test_a_large_set_is_known_by_parts_of_its_compressed_files(here, monkeypatch):
    monkeypatch.setattr(identity, "_WHOLE_SET_BYTES", 0)
    images = [write_image(here / name, (90, 90)) for name in ("a.png", "b.png", "c.bmp")]
    known = identity.set_checksums(images)
    assert ["~" in checksum for checksum in known] == [True, True, False]
    assert identity.find_known(images, known[1:]).keys() == {1, 2}


def test_a_student_trains_on_no_scored_image(trained, shapes, here):
    shutil.copytree(shapes, "data")
    demo.draw(here / "data", seed=1, images={"test": 2})
    demo.draw(here / "new", seed=2, images={"val": 1})
    pool = shutil.copytree("data", "pool", ignore=shutil.ignore_patterns("*.json"))
    shutil.copy("new/val/val_0001.png", pool)
    params = toy("train.total_steps=1", "eval.eval_samples=1")
    detection.train(params, "data", "run", teacher=trained.model_dir, unlabelled=pool)
    taught = json.loads((here / "run/teacher_labels.json").read_text())["images"]
    assert [image["file_name"] for image in taught] == ["val_0001.png"]


@pytest.mark.parametrize("order", [1, -1])
def test_a_models_labels_replace_no_persons(order, here, monkeypatch):
    labelled(here, "data/train/a.json", 2), labelled(here, "data/val/a.json", 2)
    guess(monkeypatch, "data", "round2/labels.json")
    found = read(["data", "round2"][::order])
    for split in (found.train, found.evaluated["val"]):
        assert [x.box for record in split.records for x in record.objects] == [(5, 5, 25, 25)] * 2


@pytest.mark.parametrize("converted", [None, "to_coco", "to_tfrecord"])
def test_model_labelled_images_are_never_held_out(converted, here, monkeypatch):
    labelled(here, "data/a.json", 3), labelled(here, "more/a.json", 40)
    guess(monkeypatch, "more", "round2/labels.json")
    paths = ["data", "round2"]
    if converted:
        detection.inspect(paths, **{converted: "converted"})
        paths = ["converted"]
    found = read(paths)
    (held_out,) = found.evaluated["val"].records
    assert held_out.objects[0].box == pytest.approx((5, 5, 25, 25))
    assert len(found.train.records) == 42


def test_only_the_images_that_were_corrected_in_place_are_scored(here, monkeypatch):
    labelled(here, "more/a.json", 3)
    guess(monkeypatch, "more", path := here / "round2/labels.json")
    (here / "results.json").write_text("[]")
    data = datasets.read(path)
    for refused in (
        lambda: splits.to_score(data, "round2", "train", []),
        lambda: detection.score(path, "results.json"),
    ):
        with pytest.raises(detection.InputError, match="are a model's"):
            refused()
    labels = json.loads(path.read_text().replace(".0,", ","))  # as JavaScript saves numbers
    labels["annotations"][1]["bbox"] = BOX
    path.write_text(json.dumps(labels, indent=1))
    assert names(splits.to_score(datasets.read(path), "round2", None, [])) == ["2.png"]


@pytest.mark.parametrize("export", ["voc", "coco", "cvat"])
def test_the_corrected_export_wins_over_the_models_file_beside_it(export, here, monkeypatch):
    write_image(here / "round2/images/1.png")
    guess(monkeypatch, "round2/images", "round2/labels.json")
    if export == "voc":
        write_voc(here / "round2/images/1.xml", [("cat", 5, 5, 25, 25)])
    elif export == "coco":
        write_coco(here / "round2/corrected.json", [[BOX]], here / "round2/images")
    else:
        box = '<box label="cat" xtl="5" ytl="5" xbr="25" ybr="25"/>'
        xml = f'<annotations><image name="1.png">{box}</image></annotations>'
        (here / "round2/annotations.xml").write_text(xml)
    (record,) = datasets.read("round2").splits["train"].records
    assert (record.objects[0].box, record.is_model_labelled) == ((5, 5, 25, 25), False)


def test_a_run_on_a_models_labels_alone_calls_its_ap_agreement(here, monkeypatch, caplog):
    labelled(here, "more/a.json", 4)
    guess(monkeypatch, "more", "first/labels.json")
    detection.train(toy("train.total_steps=1"), "first", "run")
    assert "AP is agreement" in caplog.text
    assert "AP is agreement" in (here / "run/report.html").read_text("utf-8")


def test_other_pixels_in_files_of_the_same_size_are_other_data(here):
    yolo(here, {f"images/{n}.tif": n for n in range(4)}, "train: images")
    detection.train(toy("train.total_steps=1", "data.hold_out=position"), "data", "run")
    times = os.stat(path := here / "data/images/1.tif")
    pixels = np.array(Image.open(path))
    pixels[20, 30] += 1
    Image.fromarray(pixels).save(path)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert path.stat().st_size == times.st_size
    with pytest.raises(detection.InputError, match="holds another run"):
        detection.train(toy("train.total_steps=1", "data.hold_out=position"), "data", "run")


def test_another_outline_in_the_same_box_is_other_data(here):
    def fingerprint(corner):
        mask = {"segmentation": [[5, 5, 25, 5, corner, 25]], "area": 200}
        annotations = [{"image_id": n, "category_id": 1, "bbox": BOX} | mask for n in (1, 2)]
        write_coco(here / "data/a.json", [[], []], annotations=annotations)
        return read("data").fingerprint(detection.Task().with_field("masks"))

    assert fingerprint(5) == fingerprint(5) != fingerprint(25)


def test_validation_data_with_images_of_its_own_keeps_them(here):
    write_coco(here / "labels/a.json", [[BOX]] * 2, here / "pictures")
    labelled(here, "other/a.json", 2)
    found = read("labels/a.json", "data.images=pictures", "data.val_path=other")
    assert {record.path.parent.name for record in found.evaluated["val"].records} == {"other"}


def test_a_conversion_has_the_classes_of_the_settings(here):
    demo.draw(here / "data", images={"train": 6})
    params = detection.load_params("auto", ["input.classes={disc: round, star: round}"])
    detection.inspect("data", params, to_coco="coco")
    before, after = (datasets.read(x).splits["train"].class_counts() for x in ("data", "coco"))
    assert after == {"round": before["disc"] + before["star"]}

"""`eval` finds the images that a run held out, whatever has become of the data's place."""

import json
import shutil
from pathlib import Path

import pytest

import detection
from configs.data import Data
from dataloader import splitting
from detection import cli
from detection.data import splits
from detection.inference import loading
from detection.storage.run_folder import RunFolder
from tests.builders import toy, write_coco


@pytest.fixture(scope="module")
def finished(once):
    def make(folder):
        write_coco(folder / "data/a.json", [[[1, 1, 9, n]] for n in range(5, 35)])
        params = toy(
            "train.total_steps=1", "seed=3", "input.classes={cat: pet}", "data.hold_out=position"
        )
        detection.train(params, folder / "data", folder / "run")
        _, tenth = splitting.hold_out_tenth(opened(folder / "data").splits["train"], 3, "position")
        return folder, [record.path.name for record in tenth.records]

    return once("held_out", make)


@pytest.fixture
def names(finished, tmp_path, monkeypatch):
    """The names of the three held-out images. The `run` and its `data` have moved here."""
    monkeypatch.chdir(shutil.copytree(finished[0], tmp_path / "moved"))
    return finished[1]


def opened(path):
    return splits.open_data(path, Data())


def scored(data="data", model="run"):
    split = splits.to_score(opened(data), str(data), None, [loading.training_of(model).provenance])
    return [record.path.name for record in split.records]


def edit(path, change):
    with open(path) as file:
        change(content := json.load(file))
    with open(path, "w") as file:
        json.dump(content, file)


def test_a_copied_model_is_scored_on_the_held_out_images_of_moved_data(names, capsys):
    shutil.move("run/model", "model")
    assert cli.main(["eval", "model", "--data", "data", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["examples"] == 3
    assert scored(model="model") == names


def test_they_are_found_when_renamed_reordered_and_relabelled(names):
    def change(coco):
        coco["images"].reverse()
        coco["annotations"].pop()
        for image in coco["images"]:
            shutil.move(f"data/{image['file_name']}", f"data/new_{image['file_name']}")
            image["file_name"] = f"new_{image['file_name']}"

    edit("data/a.json", change)
    assert scored() == [f"new_{name}" for name in reversed(names)]


def test_a_copy_of_a_held_out_image_is_not_scored_too(names):
    shutil.copy(f"data/{names[-1]}", "data/1.png")
    assert "1.png" not in names
    assert scored() == names


def remove(names):
    def change(coco):
        coco["images"] = [each for each in coco["images"] if each["file_name"] not in names]

    edit("data/a.json", change)


def test_missing_ones_are_warned_of(names, caplog):
    remove(names[:1])
    assert scored() == names[1:]
    assert "lacks 1 of the 3" in caplog.text


def test_training_images_alone_are_scored_only_when_asked_for(names, capsys):
    remove(names)
    with pytest.raises(detection.InputError, match="--split train"):
        scored()
    assert detection.evaluate("run", "data", split="train")["examples"] == 27


@pytest.mark.parametrize("is_leaked", [False, True])
def test_training_images_in_a_later_validation_split_are_not_scored(is_leaked, names):
    val = {*names, "1.png"} if is_leaked else set(names)

    def keep(is_val):
        def change(coco):
            coco["images"] = [e for e in coco["images"] if (e["file_name"] in val) == is_val]
            ids = {each["id"] for each in coco["images"]}
            coco["annotations"] = [e for e in coco["annotations"] if e["image_id"] in ids]

        return change

    edit(shutil.copy("data/a.json", "data/val.json"), keep(True))
    edit(shutil.move("data/a.json", "data/train.json"), keep(False))
    assert scored() == names


def test_other_images_of_the_same_names_and_labels_are_all_scored(names, tmp_path, caplog):
    write_coco(tmp_path / "other/a.json", [[[1, 1, 9, n]] for n in range(5, 35)])
    shutil.copy(f"data/{names[0]}", tmp_path / "other")
    assert len(scored(tmp_path / "other")) == 30
    assert "too high" not in caplog.text


def test_a_run_of_an_earlier_release_goes_by_its_checkpoint_or_its_path(names, finished, caplog):
    edit("run/model/model.json", lambda manifest: manifest.pop("trained_on"))
    assert scored() == names
    shutil.rmtree("run/checkpoints")
    assert scored(finished[0] / "data") == names
    assert "too high" not in caplog.text
    assert len(scored()) == 30
    assert "too high" in caplog.text


def test_a_run_of_an_earlier_release_resumes_on_its_own_split(names):
    checkpoints = RunFolder(Path("run")).checkpoints
    state = checkpoints.newest()
    for key in ("hold_out", "more_paths", "empty_images", "rotated_boxes", "fold"):
        del state.values["params"]["data"][key]
    del state.values["lineage"]
    checkpoints.save(state)
    settings = "seed=3", "input.classes={cat: pet}"
    run = detection.train(toy(*settings, "train.total_steps=2"), "data", "run")
    assert (run.last_step, run.params.data.hold_out, scored()) == (2, "position", names)


@pytest.mark.slow
@pytest.mark.parametrize("val_data", [None, "data"])
@pytest.mark.parametrize("is_listed", [True, False])
def test_a_run_validates_on_nothing_that_its_starting_model_trained_on(is_listed, val_data, names):
    if not is_listed:
        edit("run/model/model.json", lambda manifest: manifest.pop("trained_on"))
    settings = "train.checkpoint.path=run", "input.classes={cat: pet}", "seed=4"
    detection.train(toy(*settings, "train.total_steps=1"), "data", "next", val_data=val_data)
    shutil.rmtree("run")  # a resumed run does without its starting model
    detection.train(toy(*settings, "train.total_steps=2"), "data", "next", val_data=val_data)
    listed = json.loads(Path("next/validation_images.json").read_text())["ids_paths_sizes_labels"]
    validated = {Path(entry[1]).name for entry in listed}
    assert validated and validated <= set(names)
    assert set(scored(model="next")) == validated

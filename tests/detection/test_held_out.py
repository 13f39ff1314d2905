"""`eval` finds the images that a run held out, whatever has become of the data's place."""

import json
import shutil

import pytest

import detection
from configs.data import Data
from dataloader import holding_out
from detection import cli
from detection.data import held_out, splits
from detection.storage import resuming
from modeling.weights import model_folder
from tests.builders import toy, write_coco


@pytest.fixture(scope="module")
def finished(once):
    def make(folder):
        write_coco(folder / "data/a.json", [[[1, 1, 9, n]] for n in range(5, 35)])
        params = toy(
            "train.total_steps=1", "seed=3", "input.classes={cat: pet}", "data.hold_out=position"
        )
        detection.train(params, folder / "data", folder / "run")
        _, tenth = holding_out.tenth(opened(folder / "data").splits["train"], 3, "position")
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
    mark = held_out.mark_of(model_folder.find(model))
    return [each.path.name for each in splits.to_score(opened(data), str(data), None, mark).records]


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


@pytest.mark.parametrize(
    ("gone", "count", "warning"), [(1, 2, "lacks 1 of the 3"), (3, 27, "metrics are too high")]
)
def test_missing_ones_are_warned_of(gone, count, warning, names, caplog):
    def change(coco):
        coco["images"] = [each for each in coco["images"] if each["file_name"] not in names[:gone]]

    edit("data/a.json", change)
    assert len(scored()) == count
    assert warning in caplog.text


@pytest.mark.parametrize("is_leaked", [False, True])
def test_a_validation_split_made_of_training_images_is_warned_of(is_leaked, names, caplog):
    val = {*names, "1.png"} if is_leaked else set(names)

    def keep(is_val):
        def change(coco):
            coco["images"] = [e for e in coco["images"] if (e["file_name"] in val) == is_val]
            ids = {each["id"] for each in coco["images"]}
            coco["annotations"] = [e for e in coco["annotations"] if e["image_id"] in ids]

        return change

    edit(shutil.copy("data/a.json", "data/val.json"), keep(True))
    edit(shutil.move("data/a.json", "data/train.json"), keep(False))
    assert set(scored()) == val
    assert ("too high" in caplog.text) == is_leaked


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


def test_a_run_of_an_earlier_release_resumes_on_its_own_split(names, monkeypatch):
    def as_released(*arguments):
        state = pick(*arguments)
        for key in ("hold_out", "more_paths"):
            del state.values["params"]["data"][key]
        return state

    pick, settings = resuming.pick, ("seed=3", "input.classes={cat: pet}")
    monkeypatch.setattr(resuming, "pick", as_released)
    run = detection.train(toy(*settings, "train.total_steps=2"), "data", "run")
    assert (run.last_step, run.params.data.hold_out, scored()) == (2, "position", names)


def test_a_run_warns_where_it_validates_on_what_its_starting_model_trained_on(names, caplog):
    params = toy("train.total_steps=1", "train.checkpoint.path=run", "input.classes={cat: pet}")
    run = detection.train(params, "data", "next", val_data="data")
    assert "The starting model trained on 27 of the 30 images of val" in caplog.text
    assert run.params.data.hold_out == "content"

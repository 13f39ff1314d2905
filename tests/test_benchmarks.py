"""The parts of the benchmarks that could make a figure wrong without anyone noticing."""

import json
import math
import shutil
import sys

import numpy as np
import pytest

from benchmarks import compiled_runs, compiled_training, portable, real_sets, search, tuning_sets
from configs import recipes
from dataloader import datasets, demo
from dataloader.pipeline import Pipeline
from tests.builders import small_overrides


@pytest.mark.parametrize("peak", [(3e-4, 1), (1e-5, 16), (1e-2, 2)])
def test_the_search_reaches_a_peak_anywhere_and_tries_nothing_twice(peak):
    tried = []

    def score(rate, batch):
        tried.append((rate, batch))
        return -abs(math.log(rate / peak[0])) - abs(math.log(batch / peak[1]))

    assert search.climb(score) == peak
    assert len(set(tried)) == len(tried)


def test_the_search_ends_when_every_score_is_the_same():
    assert search.climb(lambda rate, batch: 0.0) == (3e-4, 1)


def test_held_out_images_are_not_trained_on(tmp_path):
    whole = datasets.read(demo.draw(tmp_path / "drawn", images={"train": 8})).splits["train"]
    folder = tuning_sets.write(tuning_sets.hold_out(whole, 4), tmp_path / "labels")
    splits = datasets.read(folder).splits
    train, val = ({each.path for each in splits[name].records} for name in ("train", "val"))
    assert (len(train), len(val)) == (6, 2)
    assert train | val == {each.path for each in whole.records}


@pytest.mark.slow
def test_the_real_sets_table_has_the_runs_own_figures_and_is_not_measured_twice(
    shapes, tmp_path, monkeypatch, capsys
):
    shutil.copytree(shapes, tmp_path / "cards")
    overrides = [*small_overrides("retinanet.yaml"), "train.total_steps=30"]
    recipe = tmp_path / "tiny.yaml"
    recipe.write_text(json.dumps(recipes.read("retinanet.yaml", overrides)))
    flags = ["--recipes", str(recipe), "--sets", "cards", "--lengths", "default"]
    monkeypatch.setattr("sys.argv", ["real_sets", str(tmp_path), str(tmp_path / "out"), *flags])
    monkeypatch.setattr("sys.stderr", sys.__stderr__)
    real_sets.main()
    table = capsys.readouterr().out
    (metrics,) = tmp_path.glob("out/cards/*/last/metrics.json")
    scores = json.loads(metrics.read_text())
    assert f"| default | {scores['AP']:.3f} | {scores['AP50']:.3f} | 30 |" in table
    shutil.rmtree(metrics.parents[1])
    real_sets.main()
    assert capsys.readouterr().out == table
    assert not metrics.exists()


@pytest.mark.parametrize("name", ["a.png", "IMG_1.JPG", "scan.tif"])
def test_an_image_moves_with_its_portable_folder(name, tmp_path):
    (image := tmp_path / name).write_bytes(b"pixels")
    portable.save({"image": image}, tmp_path / "here/run")
    image.unlink()
    moved = (tmp_path / "here").rename(tmp_path / "there")
    assert portable.load(moved / "run")["image"].read_bytes() == b"pixels"


def test_portable_weights_are_rounded_to_bfloat16_and_stored_once(tmp_path):
    exact = np.random.default_rng(0).normal(size=(30, 50)).astype(np.float32)
    portable.save({"a": portable.Weights(exact), "b": portable.Weights(exact)}, tmp_path / "run")
    np.testing.assert_allclose(portable.load(tmp_path / "run")["b"].read(), exact, rtol=2**-8)
    assert len([*(tmp_path / "weights").iterdir()]) == 1


@pytest.mark.slow
def test_a_compiled_run_has_the_pipelines_batches_on_another_machine(shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    tiny = [each for each in small_overrides("retinanet.yaml") if each != "eval.every=0"]
    run = compiled_runs.resolved(data, "cpu", "40 steps", tiny)
    compiled_runs.write(run, tmp_path / "here/run.xz")
    size = run.params.train.batch_size
    batches = Pipeline(run.source.train, run.params.seed).training(size, position=3 * size)
    expected = next(batches.as_numpy_iterator())
    shutil.rmtree(data)
    moved = (tmp_path / "here").rename(tmp_path / "there")
    batch = compiled_training.training_batch(moved / "run.xz", 3)
    assert list(batch) == sorted(expected)  # the order of the program's arguments
    for key, values in batch.items():
        assert values.dtype == expected[key].dtype
        np.testing.assert_allclose(values, 1.0 * expected[key], atol=1 if key == "images" else 0)

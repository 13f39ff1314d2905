"""A run that began before its recipe pinned the starting weights."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import detection
from modeling.weights import hub
from tests.builders import toy
from tests.detection.fake_step import fake_step


@fake_step()
def test_a_run_of_unpinned_weights_is_the_run_of_the_pinned_recipe(shapes, tmp_path, monkeypatch):
    save_file({"net/second/bias:0": np.ones(1, np.float32)}, start := tmp_path / "a.safetensors")
    monkeypatch.setattr(hub, "find", lambda *args: None)
    monkeypatch.setattr(hub, "download", lambda *args: start)

    def train(origin, steps=2):
        params = toy(f"train.checkpoint.path={origin}", f"train.total_steps={steps}")
        return detection.train(params, shapes, tmp_path / "run")

    first = train("hf://a/b")
    start.unlink()  # a run that goes on needs no download
    assert train("hf://a/b@v1").metrics == first.metrics
    with pytest.raises(detection.InputError, match="was 'hf://a/b' and is 'hf://a/bc@v1'"):
        train("hf://a/bc@v1")
    assert train("hf://a/b@v1", steps=4).last_step == 4

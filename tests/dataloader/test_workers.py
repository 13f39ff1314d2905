"""Loading in worker processes."""

import os
import threading

import numpy as np
import psutil
import pytest
import tensorflow as tf

import detection
from dataloader import datasets
from dataloader.labelled_images import LabelledImages, RandomCrops
from dataloader.pipeline import Pipeline
from dataloader.workers import WorkerError
from tests.builders import assert_same_weights, resolved, toy


def taken(pipeline, count, *arguments):
    with pipeline.reporting_faults():
        return list(pipeline.training(*arguments).take(count).as_numpy_iterator())


@pytest.mark.parametrize(("kind", "tile"), [(LabelledImages, "off"), (RandomCrops, "[64, 64]")])
def test_workers_give_the_batches_that_threads_do(kind, tile, shapes):
    split = datasets.read(shapes).splits["train"]
    params = resolved("masks.yaml", f"input.tile={tile}").replace(
        {"input.classes": [*split.category_ids]}
    )
    examples, share = (
        kind(split, params, params.default_task(), 2**20),
        tf.distribute.InputContext(2, 1, 2),
    )
    ours, theirs = (taken(Pipeline(examples, 3, 20, workers), 6, 4, 5, share) for workers in (0, 2))
    np.testing.assert_equal(theirs, ours)


def notebook(load):
    """Examples whose class, like one in a notebook's cell, no other process can import."""
    cell = {"__name__": "__main__", "detection": detection, "np": np, "os": os}
    source = f"""
class Mine(detection.Examples):
    def __len__(self):
        return 4

    def load(self, row, rng):
        {load}
        return {{"process": np.int32(os.getpid()), "text": np.array("é".encode() * (row + 1))}}
"""
    exec(source, cell)
    return cell["Mine"]()


def test_a_notebooks_examples_are_loaded_in_processes_that_end_with_the_pipeline():
    batches = taken(pipeline := Pipeline(notebook("pass"), workers=2), 4, 4)
    assert sorted(batches[0]["text"]) == ["é".encode() * k for k in (1, 2, 3, 4)]
    processes = {int(batch["process"][0]) for batch in batches}
    assert len(processes - {os.getpid()}) == 2
    pipeline.close()
    assert not any(map(psutil.pid_exists, processes))


@pytest.mark.parametrize(
    ("load", "error", "message"),
    [
        ("rng and os.kill(os.getpid(), 9)", WorkerError, "ended by the signal SIGKILL"),
        ("rng and 1 / 0", WorkerError, "ZeroDivisionError"),
        (
            "if rng: raise detection.InputError('a.png is bad')",
            detection.InputError,
            "^a.png is bad$",
        ),
    ],
)
def test_a_workers_fault_reaches_the_run(load, error, message):
    with pytest.raises(error, match=message):
        taken(Pipeline(notebook(load), workers=1), 1, 2)


def test_examples_that_cannot_be_sent_are_loaded_on_threads_with_a_warning(caplog):
    (examples := notebook("pass")).lock = threading.Lock()
    assert taken(Pipeline(examples, workers=1), 1, 2)[0]["process"][0] == os.getpid()
    assert "Mine cannot be loaded in processes" in caplog.text


@pytest.mark.slow
def test_a_run_ends_with_a_message_when_a_worker_dies_and_then_resumes_exactly(shapes, tmp_path):
    class Killer(detection.Hook):
        def run(self, executor):
            executor.save()
            executor.pipeline._workers._all[0].process.kill()

    params = toy("input.workers=1", "train.total_steps=20")
    with pytest.raises(detection.TrainingError, match="A process that loads examples ended"):
        detection.train(params, shapes, tmp_path / "a", hooks=[Killer(detection.Every(2))])
    detection.train(params, shapes, tmp_path / "a")
    detection.train(params.replace({"input.workers": 0}), shapes, tmp_path / "b")
    assert_same_weights(tmp_path / "a/last", tmp_path / "b/last")

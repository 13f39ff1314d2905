"""A length in minutes, which a timed trial turns into steps before the run begins."""

from types import SimpleNamespace

import pytest

import detection
from configs.training import LearningRate
from detection.storage.run_folder import RunFolder
from detection.training import lengths
from detection.training.hooks import Progress
from detection.training.hooks.logs import Forecast, ProgressBar
from modeling.optimizers import Schedule
from tests.builders import assert_same_weights, journal, small, toy
from tests.detection.fake_step import fake_step

QUICK = ["train.frozen_variable_prefix=backbone/", "train.log_every=1", "eval.every=50%"]


def test_the_warm_up_follows_the_held_steps_and_the_cosine_still_ends_with_the_run():
    rates = {"init_learning_rate": 1, "warmup_learning_rate": 0}
    schedule = Schedule(14, LearningRate(type="cosine", held_steps=2, warmup_steps=4, **rates))
    found = [float(schedule(step)) for step in (2, 3, 6, 10, 14)]
    assert found == pytest.approx([0, 0.25, 1, 0.5, 0], abs=1e-6)


@pytest.mark.slow
def test_the_trial_leaves_no_trace_so_that_the_settings_repeat_the_run(shapes, tmp_path):
    params = small("retinanet.yaml", *QUICK, "input.aug_plain_ending=100 epochs")
    run = detection.train(params, shapes, tmp_path / "timed", minutes=0.1)
    recorded = detection.load_params(run.model_dir / "params.yaml")
    assert recorded.train.total_steps == run.params.train.total_steps == run.last_step
    steps = [record["step"] for record in journal(run.model_dir, "train")]
    assert steps == [*range(1, run.last_step + 1)]
    assert detection.train(params, shapes, run.model_dir, minutes=0.1).metrics == run.metrics
    detection.train(recorded, model_dir=tmp_path / "repeated")
    assert_same_weights(run.model_dir / "last", tmp_path / "repeated/last")


@fake_step()
def test_the_steps_and_the_evaluations_among_them_fill_the_minutes(shapes, tmp_path, monkeypatch):
    """Of 60 s, the slow start takes 10, three evaluations 4.25 in all, and each step 2."""
    monkeypatch.setattr(lengths, "_time_training", lambda *_: lengths._Costs(2, 10, save=0))
    monkeypatch.setattr(lengths, "_time_evaluation", lambda _: (1.25, 1))
    run = detection.train(toy("eval.every=6"), shapes, tmp_path, minutes=1)
    assert run.last_step == 22


@fake_step()
def test_a_new_run_stores_no_retired_key(shapes, tmp_path):
    detection.train(toy(), shapes, tmp_path, minutes=0.001)
    stored = (tmp_path / "params.yaml").read_text()
    assert "held_steps" not in stored
    assert "hold_out" not in stored


@fake_step()
def test_a_run_that_held_its_first_steps_resumes_and_repeats_with_them(shapes, tmp_path):
    def rates(name):
        return [record["learning_rate"] for record in journal(tmp_path / name, "train")]

    schedule = "train.learning_rate={type: cosine, warmup_steps: 4, warmup_learning_rate: 0}"
    settings = schedule, "train.checkpoint_every=2", "train.keep_checkpoints=9"
    detection.train(toy(*settings, "train.learning_rate.held_steps=3"), shapes, tmp_path / "old")
    assert rates("old")[:5] == pytest.approx([0, 0, 0, 0, 0.05 / 4])
    halfway = str(RunFolder(tmp_path / "old").checkpoints.path(6))
    detection.train(toy(*settings), shapes, tmp_path / "resumed", resume_from=halfway)
    assert rates("resumed") == rates("old")[6:]
    recorded = detection.load_params(tmp_path / "resumed/params.yaml")
    detection.train(recorded, model_dir=tmp_path / "repeated")
    assert rates("repeated") == rates("old")


@fake_step()
def test_a_run_that_an_earlier_release_stopped_while_timing_it_resumes(shapes, tmp_path):
    first = detection.train(toy("train.total_steps=2"), shapes, tmp_path / "first")
    state = RunFolder(first.model_dir).checkpoints.newest()
    state.values["params"]["train"]["total_steps"] = state.values["asked_length"] = "0.01 minutes"
    RunFolder(first.model_dir).checkpoints.save(state)
    (first.model_dir / "last/metrics.json").unlink()
    run = detection.train(toy(), shapes, first.model_dir, minutes=0.01)
    assert run.params.train.learning_rate.held_steps == 2
    assert run.last_step == max(2, run.params.train.total_steps)


def test_a_users_hook_knows_the_length_before_the_first_step(shapes, tmp_path):
    class Curious(detection.Hook):
        def build(self, executor):
            self.length = executor.params.train.total_steps

    with fake_step():
        run = detection.train(toy(), shapes, tmp_path, minutes=0.001, hooks=[hook := Curious()])
    assert hook.length == run.last_step


@pytest.mark.parametrize(
    ("total", "said"), [(50, None), (1210, "about 20 minutes"), (9010, "about 2.5 hours")]
)
def test_a_long_run_says_once_how_long_it_will_take(total, said, caplog):
    hook, executor = Forecast(), SimpleNamespace(total_steps=total)
    for step in range(1, 30):  # the first step takes half a minute, and the others a second
        executor.progress = SimpleNamespace(step=step, step_seconds=29 + step)
        if hook.is_due(executor):
            hook.run(executor)
    assert [said in message for message in caplog.messages] == ([True] if said else [])


def test_an_evaluation_just_after_resuming_does_not_inflate_the_time_left(caplog):
    hook, params = ProgressBar(), SimpleNamespace(train=SimpleNamespace(samples_per_step=2))
    progress = Progress(step=998, seconds=998, step_seconds=998, values={"total_loss": 1.0})
    executor = SimpleNamespace(
        progress=progress, params=params, total_steps=2000, outcome=None, done=False
    )
    hook.begin(executor)
    for evaluation in (0, 100):  # seconds, and a step takes one
        progress.step, progress.step_seconds = progress.step + 1, progress.step_seconds + 1
        progress.seconds += 1 + evaluation
        hook.run(executor)
    assert caplog.messages[-1].endswith(" 0:18:20 left")  # 1,000 steps and one more evaluation

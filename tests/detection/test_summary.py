"""What `detection train` says at its end."""

import shlex

import pytest

import detection
from detection import cli
from detection.cli.commands import closing_summary
from tests.builders import journal, small, toy
from tests.detection.fake_step import fake_step


def summary_of(scores, *overrides, split="val", metric="AP"):
    """For a run of 100 steps with these values by step."""
    params = small("retinanet.yaml", "train.total_steps=100", *overrides)
    history = [{"step": step, "split": split, metric: value} for step, value in scores.items()]
    history.append({"step": 50, "split": "train", metric: 9.0})
    metrics = {"step": 100, metric: scores[100]}
    return closing_summary(detection.Run("my run", params, metrics, 100, "it ended", history))


@pytest.mark.parametrize(
    ("scores", "verdict", "advises_longer"),
    [
        ({50: 0.3, 75: 0.4, 100: 0.45}, "still rising: 0.400 at step 75, 0.450 at step 100", True),
        ({75: 0.4, 99: 0.45, 100: 0.45}, "still rising: 0.400 at step 75", True),
        ({75: 0.4, 100: 0.402}, "levelled off: 0.400 at step 75, 0.402 at step 100", True),
        ({50: 0.5, 75: 0.4, 100: 0.45}, "levelled off: 0.500 at step 50", False),
        ({0: 0.0, 100: 0.45}, "too rarely to show a trend", True),
    ],
)
def test_the_summary_says_whether_ap_was_still_rising(scores, verdict, advises_longer):
    text = summary_of(scores)
    assert verdict in text
    longer = "train --config 'my run/params.yaml' --model_dir 'my run' --set train.total_steps=200"
    assert (longer in text) == advises_longer


def test_a_run_that_levels_off_before_its_schedule_ends_is_not_told_to_go_on():
    text = summary_of({75: 0.4, 100: 0.402}, "train.total_steps=400")
    assert "levelled off" in text
    assert "detection train" not in text


def test_a_loss_on_another_set_improves_by_falling():
    rule = "eval.keep_best=[{metric: night/total_loss, mode: min}]"
    text = summary_of({50: 2.0, 100: 1.5}, rule, split="night", metric="total_loss")
    assert "night/total_loss was still falling: 2.000 at step 50, 1.500 at step 100" in text


def test_the_printed_command_trains_the_same_run_twice_as_long(shapes, tmp_path):
    with fake_step():
        run = detection.train(toy("train.total_steps=3", "eval.every=0"), shapes, tmp_path)
        (line,) = (text for text in closing_summary(run).splitlines() if "detection train" in text)
        assert cli.main(shlex.split(line)[1:]) == 0
    assert [record["step"] for record in journal(tmp_path, "val")] == [3, 6]

"""The executor and its hooks, on a toy model."""

import json
import re
import socket
import subprocess
import sys
import time
import urllib.request

import numpy as np
import pytest
import tensorflow as tf

import detection
from detection import InputError, TrainingError
from detection.hooks.triggers import Every
from detection.training.progress import Progress
from tests.builders import Toy, assert_same_weights, journal, small, stored_weights, toy

PLAIN_SGD = ["train.optimizer.type=sgd", "train.learning_rate={type: constant, warmup_steps: 0}"]


class Watch(detection.Hook):
    """Keeps the weights at the start, and after each step at which it is due."""

    def __init__(self, when=None):
        super().__init__(when)
        self.weights = {}

    def begin(self, executor):
        self.run(executor)

    def run(self, executor):
        variables = executor.model.network.variables
        self.weights[executor.progress.step] = {each.name: each.numpy() for each in variables}

    def changed(self, first, last):
        before, after = self.weights[first], self.weights[last]
        return {
            name.split("/", 1)[1][:-2] for name in before if (before[name] != after[name]).any()
        }


@pytest.fixture
def train(shapes, tmp_path_factory):
    def run(*overrides, **options):
        return detection.train(toy(*overrides), shapes, tmp_path_factory.mktemp("run"), **options)

    return run


def test_frozen_layers_stay_bit_for_bit_until_their_stage(train):
    watch = Watch()
    stages = "[{at: 2, learning_rate: 0.5}, {at: 1 epoch, batch_norm: true}]"
    frozen = "train.frozen_variable_prefix=net/(first|norm/(gamma|beta))"
    run = train(
        *PLAIN_SGD, frozen, f"train.unfreeze={stages}", "train.total_steps=5", hooks=[watch]
    )
    assert watch.changed(0, 2) == {"second/kernel", "second/bias"}
    assert watch.changed(2, 4) == watch.changed(0, 2) | {"first/kernel"}
    assert watch.changed(4, 5) >= {"norm/gamma", "norm/moving_mean"}
    rates = [record["learning_rate"] for record in journal(run.model_dir, "train")]
    assert rates == pytest.approx([0.05, 0.05, 0.5, 0.5, 0.5])


def test_frozen_layers_have_no_backward_pass(train):
    class Ops(detection.Hook):
        def end(self, executor):
            (graph,) = (
                each.graph for each in executor.train_step.function._list_all_concrete_functions()
            )
            self.types = {operation.type for operation in graph.get_operations()}

    for pattern, expected in (("net/first", False), ("", True)):
        train(
            f"train.frozen_variable_prefix={pattern}", "train.total_steps=2", hooks=[ops := Ops()]
        )
        assert ("Conv2DBackpropFilter" in ops.types) == expected


def test_zooms_and_mosaics_stop_for_the_plain_ending(train):
    def losses(*changes):
        still = "train.learning_rate={type: constant, warmup_steps: 0, init_learning_rate: 0}"
        run = train(still, "input.aug_rand_hflip=false", "train.total_steps=7", *changes)
        return np.array([each["total_loss"] for each in journal(run.model_dir, "train")])

    ending = losses("input={aug_mosaic: 1, aug_plain_ending: 1 epoch}")
    assert (ending == losses("input.aug_scale_max=1")).tolist() == [False] * 3 + [True] * 4


def test_l2_is_added_once(train):
    watch = Watch()
    with_l2 = train("train.total_steps=1", "train.l2_weight_decay=0.5", hooks=[watch])
    squares = sum((each**2).sum() for name, each in watch.weights[0].items() if "kernel" in name)
    losses = [
        journal(run.model_dir, "train")[0]["total_loss"]
        for run in (with_l2, train("train.total_steps=1"))
    ]
    assert losses[0] - losses[1] == pytest.approx(0.5 * squares / 2, rel=1e-4)


@pytest.mark.parametrize("recipe", ["retinanet.yaml", "mask_rcnn.yaml"])
def test_accumulated_and_mirrored_batches_give_the_update_of_one_large_batch(
    recipe, shapes, tmp_path
):
    settings = [*PLAIN_SGD, "train.total_steps=2", "train.frozen_variable_prefix=.*/norm\\d?/"]
    settings += ["train.learning_rate.init_learning_rate=0.01", "train.gradient_clip_norm=1"]
    detection.train(small(recipe, *settings, "train.batch_size=4"), shapes, tmp_path / "whole")
    parted = ["train.batch_size=2", "train.accumulate_steps=2", "strategy_type=mirrored"]
    detection.train(small(recipe, *settings, *parted), shapes, tmp_path / "parted")
    assert_same_weights(tmp_path / "whole/last", tmp_path / "parted/last", atol=1e-5)


@pytest.mark.parametrize("strategy", ["off", "mirrored"])
def test_every_strategy_gives_the_same_weights_and_scores_each_image_once(strategy, train):
    settings = ["norm_activation.use_sync_bn=true", "train.ema_decay=0.5", "toy.poisoned_rows=[1]"]
    settings += PLAIN_SGD
    runs = [train(*settings, "eval.batch_size=4", f"strategy_type={s}") for s in ("auto", strategy)]
    assert_same_weights(*(run.model_dir / "model" for run in runs), atol=1e-4)
    assert json.loads((runs[1].model_dir / "predictions.json").read_text()) == [0, 1, 2, 3, 4]


def test_float16_lowers_its_loss_scale_without_complaint(train, caplog):
    settings = [*PLAIN_SGD, "train.total_steps=3", "train.learning_rate.init_learning_rate=0.01"]
    half = train(*settings, "architecture.precision=float16")
    assert half.last_step == 3
    assert "Skipped" not in caplog.text
    assert all(
        np.isfinite(each).all() for each in stored_weights(half.model_dir / "model").values()
    )


def test_the_model_is_the_moving_average_while_training_goes_on_from_the_weights(train):
    watch, raw = Watch(), Watch()
    run = train("train.ema_decay=0.3", "eval.every=2", "train.total_steps=6", hooks=[watch])
    train("train.total_steps=6", hooks=[raw])
    for name, stored in stored_weights(run.model_dir / "last").items():
        average = watch.weights[0][name]
        for step in range(1, 7):
            decay = min(0.3, (1 + step) / (10 + step))
            average = decay * average + (1 - decay) * watch.weights[step][name]
        np.testing.assert_allclose(stored, average, atol=1e-6)
        np.testing.assert_array_equal(watch.weights[6][name], raw.weights[6][name])


def test_a_step_that_is_not_finite_changes_nothing_and_names_its_images(train, caplog):
    class Compare(detection.Hook):
        skips = 0

        def run(self, executor):
            self.before = executor.state().arrays

        begin = run

        def skipped(self, executor):
            self.skips += 1
            assert all(
                np.array_equal(v, self.before[k]) for k, v in executor.state().arrays.items()
            )

    run = train("toy.poisoned_rows=[2]", "train.ema_decay=0.9", hooks=[compare := Compare()])
    assert run.last_step == 12
    assert compare.skips >= 3  # one in each epoch
    assert re.search(r"Skipped step \d+: .*train_0003\.png", caplog.text)


def test_broken_weights_are_rolled_back(train, caplog):
    class Break(detection.Hook):
        done = False

        def run(self, executor):
            if executor.progress.step == 7 and not self.done:
                executor.model.network.layers[-1].bias.assign([np.nan])
                self.done = True

    run = train("train.checkpoint_every=5", hooks=[Break()])
    assert caplog.text.count("Skipped step 8") == 5
    assert "Rolling back to step 5" in caplog.text
    assert [record["step"] for record in journal(run.model_dir, "train")] == list(range(1, 13))


def test_a_run_that_never_recovers_stops_with_advice(train):
    with pytest.raises(TrainingError, match=r"after 3 rollbacks\. Lower train\.learning_rate"):
        train(f"toy.poisoned_rows={list(range(8))}")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (
            lambda: tf.debugging.assert_less(tf.random.uniform([]), -1.0),
            r"failed on .*train_000\d\.png",
        ),
        (
            lambda: tf.numpy_function(lambda: np.empty(2**60, "u1"), [], tf.uint8),
            "Lower train.batch_size",
        ),
    ],
)
def test_a_failing_step_says_where_or_what_to_lower(fault, message, train, monkeypatch):
    outputs = Toy.build_outputs

    def failing(self, inputs, mode):
        if mode == "train":
            fault()
        return outputs(self, inputs, mode)

    monkeypatch.setattr(Toy, "build_outputs", failing)
    with pytest.raises(TrainingError, match=message):
        train()


SCORES = ["eval.every=2", "toy.scripted=[1, 9, 2, 7, 6, 3]"]


@pytest.mark.parametrize(
    ("criteria", "winner", "kept"),
    [
        ("[{metric: AP, keep: 2}]", 4, [4, 8]),
        ("[{metric: AP, smoothing: 2}, {metric: opposite}]", 10, [2, 10]),
        ("[{metric: AP, mode: min}]", 2, [2]),
        ("[]", 12, []),
    ],
)
def test_the_best_models_are_kept_beside_the_last(criteria, winner, kept, train):
    run = train(*SCORES, f"eval.keep_best={criteria}", hooks=[watch := Watch()])
    assert run.metrics["step"] == winner
    assert [int(path.name[5:]) for path in sorted(run.model_dir.glob("best/*"))] == kept
    for folder, step in (("model", winner), ("last", 12)):
        for name, stored in stored_weights(run.model_dir / folder).items():
            np.testing.assert_array_equal(stored, watch.weights[step][name])


@pytest.mark.parametrize(
    ("more", "last_step"),
    [
        ("eval.every=6", 12),
        ("eval.every=0", 12),
        ("eval={every: 2, early_stopping: {patience: 2}}", 4),
        ("eval.early_stopping.target=9", 0),
    ],
)
def test_the_starting_model_stays_if_training_does_not_beat_it(more, last_step, train):
    run = train("eval.at_start=true", "toy.scripted=[9, 1, 2]", more, hooks=[watch := Watch()])
    assert (run.last_step, run.metrics["step"], run.metrics["AP"]) == (last_step, 0, 9)
    for name, stored in stored_weights(run.model_dir / "model").items():
        np.testing.assert_array_equal(stored, watch.weights[0][name])


@pytest.mark.parametrize(
    ("rule", "step", "reason"),
    [
        ("patience=3", 10, "AP did not improve in 3 evaluations"),
        ("target=8", 4, "AP reached its target of 8"),
    ],
)
def test_early_stopping(rule, step, reason, train):
    run = train(*SCORES, f"eval.early_stopping.{rule}")
    assert (run.last_step, run.stop_reason, run.metrics["step"]) == (step, reason, 4)


def test_a_users_hooks_have_our_triggers_and_may_stop_the_run(train):
    class Stop(detection.Hook):
        def run(self, executor):
            executor.stop("enough")

    triggers = [Every("0.75 epochs"), detection.NewBest("AP"), detection.NoGain(2, "AP")]
    watches = [Watch(trigger) for trigger in triggers]
    run = train(*SCORES, hooks=[*watches, Stop(Every(11))])
    assert [list(watch.weights)[1:] for watch in watches] == [[3, 6, 9], [2, 4], [8]]
    assert (run.stop_reason, journal(run.model_dir, "val")[-1]["step"]) == ("enough", 11)


def test_a_trigger_in_minutes_fires_once_a_period():
    trigger = Every("0.5 minutes")
    times = [10, 29, 31, 40, 59, 95, 96]
    assert [t for step, t in enumerate(times) if trigger.fires(Progress(step, seconds=t))] == [
        31,
        95,
    ]


def test_several_sets_are_evaluated_with_their_loss(train, shapes):
    other = f"data.more_val={{other: {shapes / 'annotations/instances_train.json'}}}"
    settings = [
        other,
        "eval.train_samples=3",
        "eval.eval_samples=7",
        "eval.loss=true",
        "train.total_steps=1",
    ]
    run = train(*settings, "eval.keep_best=[{metric: other/total_loss, mode: min}]")
    counts = [
        journal(run.model_dir, name)[0]["examples"] for name in ("val", "other", "train_sample")
    ]
    assert counts == [5, 7, 3]
    unpadded = train(*settings, "eval.batch_size=1")
    assert run.metrics["total_loss"] == pytest.approx(unpadded.metrics["total_loss"], rel=1e-5)


def test_an_unknown_metric_is_refused_before_training(shapes, tmp_path):
    with pytest.raises(InputError, match=r"no metric 'mAP'.*AP, AP50"):
        detection.train(small("retinanet.yaml", "eval.keep_best=[{metric: mAP}]"), shapes, tmp_path)
    assert not (tmp_path / "metrics.jsonl").exists()


def test_lengths_count_in_epochs_of_a_settable_size(train):
    run = train(
        "train.samples_per_epoch=20", "train.total_steps=0.5 epochs", "eval.every=0.2 epochs"
    )
    assert [record["step"] for record in journal(run.model_dir, "val")] == [2, 4, 5]


def test_a_run_in_minutes_records_its_steps_and_can_be_resumed_and_repeated(
    train, shapes, tmp_path
):
    run = train("eval.every=0.1%", minutes=0.01)
    assert len(journal(run.model_dir, "val")) < 100  # no more than the time allows
    recorded = detection.load_params(run.model_dir / "params.yaml")
    assert recorded.train.total_steps == run.last_step
    assert (
        detection.train(toy("eval.every=0.1%"), shapes, run.model_dir, minutes=0.01).metrics
        == run.metrics
    )
    detection.train(recorded, model_dir=tmp_path)
    assert_same_weights(run.model_dir / "last", tmp_path / "last")


def test_a_failing_summary_does_not_end_the_run(train, monkeypatch, caplog):
    monkeypatch.setattr(tf.summary, "scalar", lambda *args: 1 / 0)
    assert train("enable_summary=true").last_step == 12
    assert "summary failed" in caplog.text


def test_tensorboard_reads_a_resumed_run_back_with_no_step_twice(shapes, tmp_path):
    class Crash(detection.Hook):
        def run(self, executor):
            raise ZeroDivisionError

    extras = ["summary={histograms_every: 6, profile_steps: [2, 2]}", "train.checkpoint_every=3"]
    params = small(
        "mask_rcnn.yaml", *extras, "enable_summary=true", "train={total_steps: 6, log_every: 1}"
    )
    with pytest.raises(ZeroDivisionError):
        detection.train(params, shapes, tmp_path, hooks=[Crash(Every(5))])
    detection.train(params, shapes, tmp_path)
    files = [str(path) for path in tmp_path.glob("tensorboard/events.*")]
    events = [event for file in files for event in tf.compat.v1.train.summary_iterator(file)]
    written = [
        e.step for e in events for value in e.summary.value if value.tag == "train/mask_loss"
    ]
    assert sorted(written) == [1, 2, 3, 4, 5, 6]
    assert list(tmp_path.glob("tensorboard/plugins/profile/*/*.xplane.pb"))
    summaries = {value.tag: value.tensor for event in events for value in event.summary.value}
    for tag in ("inputs", "truth_and_predictions"):
        _, _, *pictures = summaries[tag].string_val  # after the width and the height
        assert min(tf.io.decode_png(each).numpy().max() for each in pictures) > 200

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--logdir", tmp_path / "tensorboard", "--host", "127.0.0.1", "--port", str(port)]
    line = [sys.executable, "-m", "tensorboard.main", *options, "--load_fast=false"]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(path):
        for _ in range(240):
            try:
                if found := json.load(opener.open(f"http://127.0.0.1:{port}/data/plugin/{path}")):
                    return found
            except OSError:
                assert server.poll() is None
            time.sleep(0.5)

    with subprocess.Popen(line, stderr=subprocess.DEVNULL) as server:
        try:
            assert get("scalars/scalars?run=.&tag=val/mask_AP")[0][1] == 6
            assert {"inputs", "truth_and_predictions"} == set(get("images/tags")["."])
            assert "gradients/mask_head/masks/kernel" in get("histograms/tags")["."]
            names = [
                "learning_rate",
                "gradient_norm",
                "step_time",
                "images_per_second",
                "input_wait",
            ]
            assert {f"train/{name}" for name in names} < set(get("scalars/tags")["."])
            points = get("scalars/scalars?run=.&tag=train/total_loss")
        finally:
            server.kill()
    expected = [record["total_loss"] for record in journal(tmp_path, "train")]
    assert [value for _, _, value in points] == pytest.approx(expected)

"""Training with the traced steps, mostly of a toy model."""

import json
import re
import socket
import subprocess
import sys
import time
import urllib.request

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf

import detection
from dataloader import demo
from detection import InputError, TrainingError
from detection.data import splits
from detection.devices.cluster import Cluster
from detection.storage.run_folder import RunFolder
from detection.training import assembly
from detection.training.hooks import Every
from detection.training.resolve import resolve
from tests.builders import Toy, assert_same_weights, journal, small, stored_weights, toy
from tests.detection.fake_step import Watch

PLAIN_SGD = ["train.optimizer.type=sgd", "train.learning_rate={type: constant, warmup_steps: 0}"]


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
    class PlainLoss(Watch):
        def begin(self, executor):
            super().begin(executor)
            model, batch = executor.model, next(iter(executor.pipeline.training(2)))
            self.loss = model.build_loss_fn()(batch, model.model_outputs(batch, "train"))

    run = train("train.total_steps=1", "train.l2_weight_decay=0.5", hooks=[plain := PlainLoss()])
    squares = sum((each**2).sum() for name, each in plain.weights[0].items() if "kernel" in name)
    added = journal(run.model_dir, "train")[0]["total_loss"] - float(plain.loss["total_loss"])
    assert added == pytest.approx(0.5 * squares / 2, rel=1e-4)


@pytest.mark.parametrize("recipe", ["retinanet.yaml", "mask_rcnn.yaml"])
@pytest.mark.slow
def test_accumulated_and_mirrored_batches_give_the_update_of_one_large_batch(
    recipe, shapes, tmp_path
):
    frozen = r"backbone/|.*/norm\d?/"
    settings = [*PLAIN_SGD, "train.total_steps=2", f"train.frozen_variable_prefix={frozen}"]
    settings += ["train.learning_rate.init_learning_rate=0.01", "train.gradient_clip_norm=1"]
    detection.train(small(recipe, *settings, "train.batch_size=4"), shapes, tmp_path / "whole")
    parted = ["train.batch_size=2", "train.accumulate_steps=2", "strategy_type=mirrored"]
    detection.train(small(recipe, *settings, *parted), shapes, tmp_path / "parted")
    assert_same_weights(tmp_path / "whole/last", tmp_path / "parted/last", atol=1e-5)


@pytest.mark.slow
def test_every_strategy_gives_the_same_weights_and_scores_each_image_once(train):
    def norms(run):
        return [record["gradient_norm"] for record in journal(run.model_dir, "train")]

    settings = ["norm_activation.use_sync_bn=true", "train.ema_decay=0.5", "toy.poisoned_rows=[1]"]
    # Batch norm nearly cancels the first kernel's gradient, and with a small epsilon Adam magnifies
    # the rounding in what is left. A large one also keeps a step in proportion to its gradient.
    settings.append("train.optimizer={type: adamw, epsilon: 1, weight_decay: 0.5}")
    settings.append("eval.batch_size=4")
    first, *others = (train(*settings, f"strategy_type={s}") for s in ("auto", "off", "mirrored"))
    for run in others:
        assert_same_weights(first.model_dir / "model", run.model_dir / "model", atol=2e-5)
        assert norms(run) == pytest.approx(norms(first), rel=1e-4)  # before they are clipped
        assert json.loads((run.model_dir / "predictions.json").read_text()) == [0, 1, 2, 3, 4]


def test_float16_lowers_its_loss_scale_without_complaint(train, caplog):
    class Scales(detection.Hook):
        def begin(self, executor):
            self.scales = [float(executor.train_step.loss_scale)]

        def skipped(self, executor):
            self.scales.append(float(executor.train_step.loss_scale))

    settings = [*PLAIN_SGD, "train.total_steps=3", "train.learning_rate.init_learning_rate=0.01"]
    # Mosaics of whole images have more objects to count, and so larger gradients.
    settings.append("input={aug_mosaic: 1, aug_mosaic_scale: [0.5, 0.6]}")
    half = train(*settings, "architecture.precision=float16", hooks=[hook := Scales()])
    assert len(hook.scales) > 1
    assert hook.scales == [4096 / 2**skips for skips in range(len(hook.scales))]
    assert half.last_step == 3
    assert "Skipped" not in caplog.text
    assert all(
        np.isfinite(each).all() for each in stored_weights(half.model_dir / "model").values()
    )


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


def test_several_sets_are_evaluated_with_their_loss(train, tmp_path_factory):
    others = demo.draw(tmp_path_factory.mktemp("other"), seed=1, images={"val": 8})
    other = f"data.more_val={{other: {others}}}"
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_tensorboard_reads_a_resumed_run_back_with_no_step_twice(shapes, tmp_path):
    class Crash(detection.Hook):
        def run(self, executor):
            raise ZeroDivisionError

    extras = ["summary={histograms_every: 6, profile_steps: [2, 2]}", "train.checkpoint_every=3"]
    extras.append("train.frozen_variable_prefix=backbone/")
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


@pytest.mark.parametrize(
    ("size", "factor", "advice"), [(0.22, 0.3, None), (0.02, 0.3, "0.03"), (0.02, 0.03, None)]
)
def test_small_kernels_ask_for_a_lower_rate(
    size, factor, advice, trained, shapes, tmp_path, caplog
):
    """timm's kernels have a deviation of 0.22, and those of DETR's backbone one of 0.02."""
    weights = safetensors.numpy.load_file(trained.model_dir / "model/weights.safetensors")
    scaled = {
        name: array * (size / np.std(array)) if array.ndim > 1 else array
        for name, array in weights.items()
        if name.startswith("backbone/")
    }
    safetensors.numpy.save_file(scaled, path := tmp_path / "backbone.safetensors")
    overrides = f"train.checkpoint.path={path}", f"train.learning_rate.backbone_factor={factor}"
    params = small("retinanet.yaml", *overrides, "train.checkpoint.allow_partial_backbone=true")
    params = params.replace({"model_dir": str(tmp_path / "run")})
    run = resolve(params, splits.read(params, shapes, detection.Task()), Cluster())
    with RunFolder.for_worker(params, is_chief=True) as folder:
        assembly.build_executor(run, folder, Cluster(), None, [])
    warnings = [each.split()[-1] for each in caplog.messages if "backbone_factor" in each]
    assert warnings == ([f"{advice}."] if advice else [])


@pytest.mark.slow
def test_a_retinanet_learns_to_find_the_demos_shapes_in_held_out_images(accurate):
    assert accurate.metrics["AP"] > 0.3

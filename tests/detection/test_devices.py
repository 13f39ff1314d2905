"""Strategies, workers and the accelerators' path. Only the TPU is a mock."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
import tensorflow as tf

import detection
from dataloader.formats import tfrecord
from detection import InputError, cli
from detection.devices import hardware
from tests.builders import (
    ROOT,
    TOY,
    assert_same_weights,
    command,
    flags,
    journal,
    small,
    small_overrides,
    toy,
)
from tests.detection.fake_step import fake_step

ADAMW = [
    # With its usual epsilon, Adam makes a full step of the rounding noise in a zero gradient.
    # So does Muon, which has no epsilon.
    "train.optimizer={type: adamw, epsilon: 0.03, weight_decay: 0.1, muon_variables: null}",
    "train.learning_rate={type: constant, init_learning_rate: 0.01, warmup_steps: 0}",
    "train.gradient_clip_norm=1",
    "norm_activation.use_sync_bn=true",
]


class Traces(detection.Hook):
    def __init__(self):
        super().__init__()
        self.steps = []

    def run(self, executor):
        self.steps.append(executor.progress.step)

    def end(self, executor):
        functions = executor.train_step.function, executor.eval_step.function
        self.counts = [function.experimental_get_tracing_count() for function in functions]


class ReplicasAgree(detection.Hook):
    """A stored model holds only the first replica's copy of each weight."""

    def end(self, executor):
        for variable in executor.model.network.variables:
            first, *others = executor.strategy.experimental_local_results(variable)
            assert len(others) == (executor.params.strategy_type == "mirrored")
            for other in others:
                np.testing.assert_array_equal(first.numpy(), other.numpy(), err_msg=variable.name)


@pytest.mark.slow
@pytest.mark.parametrize(
    "rule", ["type: adamw, weight_decay: 0.5", "type: adam, muon_variables: '.*kernel:0'"]
)
def test_weight_decay_and_muon_reach_the_weights_of_every_replica(rule, shapes, tmp_path):
    # With its usual epsilon, Adam magnifies the rounding of a gradient that is nearly 0.
    settings = [f"train.optimizer={{{rule}, epsilon: 1e-3}}", "train.total_steps=4"]
    for strategy in ("one_device", "mirrored"):
        params = toy(*settings, "norm_activation.use_sync_bn=true", f"strategy_type={strategy}")
        detection.train(params, shapes, tmp_path / strategy, hooks=[ReplicasAgree()])
    assert_same_weights(tmp_path / "one_device/last", tmp_path / "mirrored/last", 1e-4)


@pytest.mark.parametrize(
    ("recipe", "precision", "tolerance"),
    [("retinanet.yaml", "float16", 5e-3), ("mask_rcnn.yaml", "float32", 1e-4)],
)
@pytest.mark.slow
def test_one_replica_and_two_give_the_same_weights(recipe, precision, tolerance, shapes, tmp_path):
    settings = [*ADAMW, "train.total_steps=1", "eval.eval_samples=1"]
    settings += [f"architecture.precision={precision}", "input.output_size=[48, 64]"]
    settings.append("train.learning_rate.init_learning_rate=1")  # an update far above the tolerance
    if precision == "float16":  # which a CPU emulates very slowly
        settings += ["input.output_size=[32, 32]", "train.frozen_variable_prefix=backbone/"]
        settings.append("train.accumulate_steps=2")
    else:  # each synchronised norm adds much to the graph, and a few show as much as many
        settings.append("train.frozen_variable_prefix=backbone/|fpn/")
    for strategy in ("one_device", "mirrored"):
        params = small(recipe, *settings, f"strategy_type={strategy}")
        detection.train(params, shapes, tmp_path / strategy, hooks=[ReplicasAgree()])
    assert_same_weights(tmp_path / "one_device/last", tmp_path / "mirrored/last", tolerance)


@pytest.mark.parametrize(
    ("recipe", "precision"), [("retinanet.yaml", "bfloat16"), ("mask_rcnn.yaml", "float16")]
)
@pytest.mark.slow
def test_the_accelerator_path_compiles_once_and_runs_in_loops(recipe, precision, shapes, tmp_path):
    settings = [
        "enable_xla=true",
        f"architecture.precision={precision}",
        "eval={every: 3, eval_samples: 3}",
        "train.frozen_variable_prefix=backbone/",  # less to compile
    ]
    params = small(
        recipe,
        *settings,
        "train={total_steps: 6, iterations_per_loop: 4}",
        "input.output_size=[32, 48]",
    )
    detection.train(params, shapes, tmp_path, hooks=[traces := Traces()])
    assert traces.counts == [1, 1]
    assert {3, 6} < set(traces.steps)
    assert 0 < journal(tmp_path, "train")[-1]["total_loss"] < 100


@pytest.mark.slow
def test_detr_with_its_dropout_gives_the_same_weights_on_two_replicas(shapes, tmp_path):
    settings = [*ADAMW, "train.total_steps=1", "train.learning_rate.init_learning_rate=1"]
    settings += ["eval.eval_samples=1", "norm_activation.batch_norm_trainable=false"]
    settings += ["norm_activation.use_sync_bn=false", "detr.num_decoder_layers=1"]
    settings.append("train.frozen_variable_prefix=backbone/")  # which has no dropout
    for name, more in {
        "one": "strategy_type=one_device",
        "two": "strategy_type=mirrored,enable_xla=true",
    }.items():
        detection.train(small("detr.yaml", *settings, more), shapes, tmp_path / name)
    assert_same_weights(tmp_path / "one/last", tmp_path / "two/last", 1e-4)


def test_loops_end_where_a_hook_is_due(shapes, tmp_path):
    params = toy("train={log_every: 6, iterations_per_loop: 4}", "eval.every=8")
    detection.train(params, shapes, tmp_path, hooks=[traces := Traces()])
    assert (traces.steps, traces.counts) == ([1, 5, 6, 8, 12], [1, 1])


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["one_device", "mirrored"])
def test_loops_of_steps_change_no_result(strategy, shapes, tmp_path):
    settings = ["train={log_every: 6, ema_decay: 0.9, accumulate_steps: 2}", "eval.every=8"]
    settings += [f"strategy_type={strategy}", "toy.poisoned_rows=[6]"]
    for loop in (1, 5):
        params = toy(*settings, f"train.iterations_per_loop={loop}")
        detection.train(params, shapes, tmp_path / str(loop))
    assert_same_weights(tmp_path / "1/last", tmp_path / "5/last", 1e-6)
    losses = [
        [record["total_loss"] for record in journal(tmp_path / name, "train")] for name in "15"
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_one_cpu_reads_the_data_set_itself_so_that_its_options_hold():
    dataset, strategy = tf.data.Dataset.range(4), tf.distribute.OneDeviceStrategy("/cpu:0")
    assert hardware.distributed(lambda _: dataset, strategy) is dataset


@pytest.mark.slow
def test_a_checkpoint_resumes_on_another_number_of_devices(shapes, tmp_path):
    detection.train(toy(*ADAMW), shapes, tmp_path / "whole")
    detection.train(toy(*ADAMW, "train.total_steps=5"), shapes, tmp_path / "moved")
    arguments = ["--data", shapes, "--model_dir", tmp_path / "moved", "--cpu_replicas", 2]
    result = command("train", "--config", "retinanet.yaml", *arguments, *flags(TOY + ADAMW))
    assert "on 2 CPU (mirrored)" in result.stderr
    assert_same_weights(tmp_path / "whole/last", tmp_path / "moved/last", 1e-5)


@pytest.mark.parametrize(
    ("strategy", "replicas", "images", "earlier", "size", "rate"),
    [
        ("one_device", 1, 9000, None, 2, 1e-3),
        ("mirrored", 3, 9000, None, 3, 1.2247e-3),
        ("tpu", 1, 9000, None, 8, 2e-3),
        ("tpu", 1, 60, None, 2, 1e-3),
        ("tpu", 8, 9000, None, 64, 5.657e-3),
        ("tpu", 32, 90000, None, 256, 5.657e-3),
        ("tpu", 8, 60, None, 8, 2e-3),
        ("one_device", 1, 9000, 8, 8, 2e-3),
    ],
)
def test_an_auto_batch_and_its_rate_follow_the_devices(
    strategy, replicas, images, earlier, size, rate
):
    overrides = [f"strategy_type={strategy}", f"train.samples_per_epoch={images}"]
    params = hardware.with_batches(
        detection.load_params("retinanet.yaml", overrides), replicas, earlier
    )
    assert (params.train.batch_size, params.eval.batch_size % replicas) == (size, 0)
    assert params.train.learning_rate.init_learning_rate == pytest.approx(rate, rel=1e-4)
    assert hardware.with_batches(params, replicas) == params  # as when params.yaml is the recipe


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("strategy_config.num_gpus=64", "--num_gpus is 64, but TensorFlow sees"),
        ("strategy_type=parameter_server", "'parameter_server'.*asynchronously"),
        ("strategy_type=multi_worker_mirrored", "needs --worker_hosts, or TF_CONFIG"),
        ("strategy_config.worker_hosts='127.0.0.1:1,127.0.0.1:2'", "its own --task_index"),
        ("strategy_type=mirrored,train.batch_size=3", "Set it to 4"),
        ("strategy_type=off,strategy_config.cpu_replicas=2", "need --strategy_type mirrored"),
    ],
)
def test_devices_that_cannot_be_had_are_an_error(override, message, shapes, tmp_path, monkeypatch):
    monkeypatch.setenv("TF_CONFIG", "{}")
    with pytest.raises(InputError, match=message):
        detection.train(toy(override), shapes, tmp_path)


@fake_step()
def test_a_tpu_is_resolved_and_initialised_or_is_an_error(shapes, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(tf.distribute.cluster_resolver, "TPUClusterResolver", lambda tpu: tpu)
    monkeypatch.setattr(tf.config, "experimental_connect_to_cluster", calls.append)
    monkeypatch.setattr(tf.tpu.experimental, "initialize_tpu_system", lambda _: 1 / 0)
    with pytest.raises(InputError, match="ask for a TPU, but 'local' cannot be reached"):
        detection.train(toy("use_tpu=true"), shapes, tmp_path)
    assert hardware.resolve(toy("use_tpu=true", "strategy_type=off")).strategy_type == "off"

    monkeypatch.setattr(tf.tpu.experimental, "initialize_tpu_system", calls.append)
    monkeypatch.setattr(
        tf.distribute, "TPUStrategy", lambda _: tf.distribute.OneDeviceStrategy("CPU")
    )
    params = detection.train(
        toy("strategy_config.tpu=mine", "architecture.precision=auto"), shapes, tmp_path
    ).params
    assert calls == ["mine", "mine"]
    assert (params.architecture.precision, params.train.iterations_per_loop) == ("bfloat16", 100)


@contextlib.contextmanager
def workers(folder, overrides, data, by_flags=True, slowed=False):
    """Two processes on loopback. The second has a folder of its own, which it must not make."""
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        hosts = [f"127.0.0.1:{each.getsockname()[1]}" for each in (a, b)]
    program = (
        "import sys, time, detection.cli; from detection import Executor as E; s = E.step;"
        f"E.step = lambda *a: time.sleep({0.2 * slowed}) or s(*a);"
        "from dataloader.reading import tfrecord_index as I; w = I._without_pixels;"
        "I._without_pixels = lambda file: print('scanning', file, file=sys.stderr) or w(file);"
        "sys.exit(detection.cli.main())"
    )
    processes = []
    for index in range(2):
        line = [
            sys.executable,
            "-c",
            program,
            "train",
            "--config",
            "retinanet.yaml",
            "--data",
            data,
        ]
        line += [*flags(overrides), "--model_dir", folder / ("run", "unwritten")[index]]
        env = {key: value for key, value in os.environ.items() if "proxy" not in key.lower()}
        if by_flags:
            line += ["--worker_hosts", ",".join(hosts), "--task_index", str(index)]
        else:
            task = {"type": "worker", "index": index}
            env["TF_CONFIG"] = json.dumps({"cluster": {"worker": hosts}, "task": task})
        options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
        processes.append(subprocess.Popen(line, cwd=ROOT, env=env, **options))
    try:
        yield processes
    finally:
        for process in processes:
            with process:
                process.kill()
    assert not (folder / "unwritten").exists()


def ends(process, status):
    errors = process.communicate(timeout=300)[1]
    assert process.returncode == status, errors
    assert "Traceback" not in errors
    return errors


@pytest.mark.slow
def test_two_workers_share_the_files_and_train_a_retinanet_as_one_does(
    shapes, tmp_path, monkeypatch, cache
):
    monkeypatch.setattr(tfrecord, "_RECORDS_PER_SHARD", 3)
    assert cli.main(["inspect", str(shapes), "--to_tfrecord", str(tmp_path / "records")]) == 0
    shapes = tmp_path / "records"
    settings = [
        *small_overrides("retinanet.yaml"),
        *ADAMW,
        "train.total_steps=2",
        "eval.batch_size=4",
    ]
    settings += ["postprocess.score_threshold=0", "train.frozen_variable_prefix=backbone/"]
    with workers(tmp_path, settings, shapes, by_flags=False) as both:
        outputs = [ends(each, 0) for each in both]
    assert all("on 2 CPU (multi_worker_mirrored)" in each for each in outputs)
    assert [re.findall(r"scanning .*/(\w+-\d+)-of", each) for each in outputs] == [
        ["train-00000", "train-00002", "val-00001"],
        ["train-00001", "val-00000"],
    ]
    detection.train(detection.load_params("retinanet.yaml", settings), shapes, tmp_path / "alone")
    assert_same_weights(tmp_path / "alone/last", tmp_path / "run/last", 1e-4)
    found = json.loads((tmp_path / "run/predictions.json").read_text())
    assert [each["image_id"] for each in found] == [n for n in range(1, 6) for _ in range(100)]


@pytest.mark.slow
def test_workers_agree_on_skips_signals_and_deaths_and_then_resume(shapes, tmp_path):
    settings = [
        *ADAMW,
        "train={total_steps: 30, checkpoint_every: 4, ema_decay: 0.9}",
        "eval.every=7",
    ]
    settings += [
        "toy.poisoned_rows=[3]",
        "train.keep_checkpoints=99",
        "train.iterations_per_loop=2",
    ]

    def reach(step, processes):
        while not (tmp_path / f"run/checkpoints/step-{step:08}.safetensors").exists():
            assert all(each.poll() is None for each in processes), processes[0].communicate()[1]
            time.sleep(0.01)

    with workers(tmp_path, TOY + settings, shapes, slowed=True) as both:
        reach(4, both)
        both[1].terminate()
        assert all("Stopped by SIGTERM" in ends(each, 143) for each in both)
    with workers(tmp_path, TOY + settings, shapes, slowed=True) as both:
        reach(16, both)
        both[1].kill()
        assert "Lost contact with another worker" in ends(both[0], 1)
    with workers(tmp_path, TOY + settings, shapes) as both:
        assert all("Resuming from step" in ends(each, 0) for each in both)
    detection.train(toy(*settings), shapes, tmp_path / "alone")
    # Adam magnifies rounding over 30 steps, but one wrong step would move a weight by up to 0.05.
    assert_same_weights(tmp_path / "alone/last", tmp_path / "run/last", 1e-3)
    assert [record["step"] for record in journal(tmp_path / "run", "train")] == list(range(1, 31))

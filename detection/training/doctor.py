"""`detection doctor`: whether a device computes what the CPU does, and what limits its speed."""

import contextlib
import math
import platform
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from configs import limits
from configs.data import Places
from configs.errors import InputError
from configs.schema import Params
from dataloader import demo, images
from dataloader.pipeline import Pipeline
from detection import environment, settings, terminal
from detection.data import splits
from detection.devices import hardware
from detection.devices.cluster import Cluster
from detection.exporting import verification
from detection.inference.predictor import Predictor, with_weights
from detection.storage.run_folder import RunFolder
from detection.training.executor import build_model
from detection.training.resolve import Resolved, resolve
from detection.training.train_step import TrainStep
from modeling.base_model import Model, Tensors
from modeling.metrics.evaluator import Arrays
from modeling.variables import weights_of

Json = dict[str, Any]
DEFAULT = "retinanet.yaml", ("train.checkpoint.path=", "input.output_size=[320,320]")
_PACKAGES = (
    "tensorflow",
    "tensorflow-tpu",
    "tf_keras",
    "numpy",
    "nvidia-cudnn-cu12",
    "nvidia-cublas-cu12",
)
_LOSS_TOLERANCES = {"float32": 0.01, "bfloat16": 0.05, "float16": 0.05}  # TF32 takes the first
_TIMED_SECONDS, _COMPARED_IMAGES = 4, 4


def doctor(params: settings.Recipe | None = None, data: Places | None = None) -> Json:
    """Returns what `detection doctor --json` prints. `sound` says whether all is well.

    By default it runs `retinanet.yaml` from random weights on drawn images, and downloads nothing.
    """
    terminal.show_messages()
    recipe, overrides = (params, ()) if params else DEFAULT
    params = settings.with_arguments(settings.load_params(recipe, overrides), data)
    found = _machine(params)
    try:
        found |= _trial(params)
    except tf.errors.OpError as error:
        found["problems"].append(f"The step failed: {' '.join(error.message.split())[:600]}")
    if (losses := found.get("losses")) and not losses["agree"]:
        found["problems"].append("The losses differ from the CPU's. Do not trust training here.")
    if (detections := found.get("detections")) and not detections["agree"]:
        found["problems"].append("The detections differ from the CPU's.")
    return found | {"sound": not found["problems"]}


def text(found: Json) -> str:
    lines = [", ".join(f"{name} {version}" for name, version in found["versions"].items())]
    lines += [", ".join(str(value) for value in device.values()) for device in found["devices"]]
    if "step" in found:
        losses, detections = found["losses"], found["detections"]
        lines += [
            f"Ran {found['run']}.",
            f"The losses are within {losses['difference']:.1e} of plain float32's on the CPU.",
            "{agreeing} of {compared} detections agree with the CPU's.".format(**detections),
            f"The step alone takes {found['step']['images_per_second']:.1f} images a second, "
            f"and the input alone gives {found['input']['images_per_second']:.1f}.",
            "The step limits training."
            if found["limit"] == "step"
            else "The input limits training. More cores help, or smaller image files.",
        ]
    return "\n".join([*lines, *(found["problems"] or ["This machine is sound."])])


def _machine(params: Params) -> Json:
    installed = environment.installed_versions(_PACKAGES)
    devices = [
        {"type": "CPU", "name": platform.machine(), "cores": f"{limits.available_cores()} cores"}
    ]
    with contextlib.suppress(hardware.DriverError):  # `gpu_problems` says so
        devices += [{"type": "GPU"} | card._asdict() for card in hardware.nvidia_cards()]
    return {"versions": installed, "devices": devices, "problems": hardware.gpu_problems(params)}


def _trial(params: Params) -> Json:
    if not (task := settings.task_of(params)) or params.asked is not None:
        raise InputError("`doctor` takes the recipe of a detector, such as retinanet.yaml.")
    params = params.replace(
        {"train.total_steps": 1000, "train.accumulate_steps": 1, "postprocess.score_threshold": 0}
    )
    with RunFolder.scratch() as folder:
        drawn = {"train": 16, "val": _COMPARED_IMAGES}
        paths = params.data.paths or demo.draw(folder.demo_data, images=drawn, fields=task.fields)
        run = resolve(params, labelled := splits.read(params, paths, task), Cluster())
        params, model = run.params, build_model(run.params, run.strategy)
        model.make_restore_checkpoint_fn()(model.network)
        size = int(params.train.batch_size)
        pipeline = Pipeline(run.source.train, params.seed, workers=int(params.input.workers))
        with contextlib.closing(pipeline):
            batches = iter(pipeline.training(size // run.strategy.num_replicas_in_sync))
            first = [next(batches) for _ in range(run.strategy.num_replicas_in_sync)]
            loading = len(first[0]["row"]) * _calls_a_second(batches.get_next)
        expected = _losses_on_the_cpu(params, weights_of(model.network), first)
        got, stepping = _stepped(run, model, first)
        gap = max(abs(got[name] - loss) / max(abs(loss), 1e-3) for name, loss in expected.items())
        samples = labelled.evaluated["val"].sample(_COMPARED_IMAGES).records
        return {
            "run": f"{params.type} on {hardware.describe(params, run.strategy)}, batch {size}",
            "losses": {
                "device": {name: got[name] for name in expected},
                "cpu": expected,
                "difference": gap,
                "agree": all(map(math.isfinite, got.values()))
                and gap <= _LOSS_TOLERANCES[model.precision],
            },
            "detections": _detections(run, model, [images.pixels_of(record) for record in samples]),
            "step": {"images_per_second": size * stepping},
            "input": {"images_per_second": loading, "workers": params.input.workers},
            "limit": "step" if size * stepping < loading else "input",
        }


def _stepped(run: Resolved, model: Model, batches: list[Tensors]) -> tuple[Json, float]:
    """The first step's values, and the steps a second on batches that are loaded already."""
    ready = tf.data.Dataset.from_tensor_slices(
        tf.nest.map_structure(lambda *parts: tf.stack(parts), *batches)
    )
    repeated = iter(hardware.distributed(lambda _: ready.repeat(), run.strategy))
    with run.strategy.scope():
        step = TrainStep(model, run.strategy)
    outcome, loop = step(repeated), min(int(run.params.train.iterations_per_loop), 10)
    while outcome.overflowed:  # until float16's loss scale fits
        outcome = step(repeated)
    values = dict.fromkeys(outcome.values, math.nan) if outcome.skipped else outcome.values
    return values, loop * _calls_a_second(lambda: step(repeated, loop))


def _losses_on_the_cpu(params: Params, weights: Arrays, batches: list[Tensors]) -> dict[str, float]:
    """With the gradient's norm, which checks the backward pass. There is one batch per device."""
    plain = params.replace({"architecture.precision": "float32", "train.winograd": False})
    with tf.device("CPU"):
        step = TrainStep(with_weights(plain, weights, "The model"), tf.distribute.get_strategy())
        results = map(tf.function(step.losses_and_gradients, autograph=False), batches)
        losses, gradients = tf.nest.map_structure(
            lambda *parts: tf.add_n(parts) / len(parts), *results
        )
        named = losses | {"gradient_norm": tf.linalg.global_norm(gradients)}
    return {name: float(value) for name, value in named.items()}


def _detections(run: Resolved, model: Model, samples: list[np.ndarray]) -> Json:
    """In float32 on both sides: a model this new has scores that any rounding would reorder."""
    params = run.params.replace({"architecture.precision": "float32"})
    weights = weights_of(model.network)
    sides = []
    for device in (tf.device("CPU"), contextlib.nullcontext()):
        with device:
            predictor = Predictor(
                with_weights(params, weights, "The model"), run.source.manifest.category_ids
            )
            sides.append(predictor.predict(samples, min_score=0, tile=False))
    tolerance = verification.TOLERANCES["float16"]
    agreeing = verification.compare_detections(
        zip(*sides, strict=True), predictor.min_score, tolerance
    )
    agree = sum(agreeing) >= tolerance.share * len(agreeing)
    return {"agreeing": sum(agreeing), "compared": len(agreeing), "agree": agree}


def _calls_a_second(call: Callable[[], object]) -> float:
    """The first half of the time is left out, since queues are still full or caches empty."""
    for _ in range(2):
        started, count = time.monotonic(), 0
        while not count or time.monotonic() < started + _TIMED_SECONDS / 2:
            call()
            count += 1
    return count / (time.monotonic() - started)

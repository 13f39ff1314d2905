"""Compiles recipes' training steps with XLA, counts their loops, and runs them on JAX.

The step goes by way of StableHLO, so it runs on a GPU if the peers' environment has `jax[cuda12]`,
whatever TensorFlow's build. Its losses and gradient norm are held against TensorFlow's on the CPU.
The COCO recipes run beside torchvision's. With `--keep DIR` nothing is run here:
`python -m benchmarks.peers.programs DIR` does that on any machine with JAX and torchvision.
"""

import argparse
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

import detection
from benchmarks import peers
from benchmarks.peers import seeded
from benchmarks.step import KINDS, coco_model, made_up_batch
from configs import recipes
from dataloader import demo
from dataloader.pipeline import Pipeline
from detection import settings
from detection.data import splits
from detection.devices.cluster import Cluster
from detection.training.resolve import resolve
from detection.training.train_step import TrainStep
from modeling.variables import variables_by_name, weights_of
from tests.hlo_loops import Loop, find_loops

_COCO = {f"{kind}_r50_coco.yaml": kind for kind in KINDS}
_SIZES = {"input.output_size": (320, 320), "dinov2.hidden_size": 384}
_SIZES |= {"dinov2.num_heads": 6, "dinov2.num_blocks": 12}  # for what would be found otherwise


class Program(NamedTuple):
    loops: list[Loop]
    transfers: int  # the operations that talk to the host


def prepared(
    recipe: str, batch_size: int, precision: str, *overrides: str
) -> tuple[detection.Model, detection.Arrays]:
    """The recipe's model with random weights, and a batch for it."""
    overrides = ("enable_xla=true", "train.winograd=false", *overrides)
    if recipe in _COCO:
        model = coco_model(_COCO[recipe], precision, *overrides)
        return model, made_up_batch(model.params, batch_size)
    fixed = f"train={{batch_size: {batch_size}, total_steps: 1000, checkpoint: {{path: ''}}}}"
    params = detection.load_params(
        recipe, [fixed, f"architecture.precision={precision}", *overrides]
    )
    params = params.replace({k: v for k, v in _SIZES.items() if params.flattened()[k] == "auto"})
    with tempfile.TemporaryDirectory() as scratch:
        task = params.default_task()
        drawn = demo.draw(Path(scratch), images={"train": 8, "val": 2}, fields=task.kinds)
        run = resolve(params, splits.read(params, drawn, task), Cluster())
        batch = next(Pipeline(run.source.train).training(batch_size).as_numpy_iterator())
    return settings.model_class(params.type)(run.params), batch


def write_program(
    model: detection.Model, batch: detection.Arrays, path: Path, checked: bool = False, **more: Any
) -> Program:
    """The model's large weights become those that the program's seeds make.

    With `checked`, the file also holds the values that the first step gives on the CPU.
    """
    step = TrainStep(model, tf.distribute.get_strategy())

    def update(batch: detection.Tensors) -> detection.Tensors:
        losses, gradients = step.losses_and_gradients(batch)
        step.apply(gradients)
        return losses | {"gradient_norm": tf.linalg.global_norm(gradients)}

    # Only the pixels are made from a seed, since boxes drawn at random would not be boxes.
    packed_batch = batch | {"images": seeded.packed(batch["images"], 0)}
    tensors = {name: tf.constant(seeded.unpacked(each)) for name, each in packed_batch.items()}
    program, captured, text = lowered(update, tensors, model.network.variables)
    state = [seeded.packed(value_of(each), seed) for seed, each in enumerate(captured, 1)]
    for each, value in zip(captured, state, strict=True):
        if isinstance(each, tf.Variable):
            each.assign(seeded.unpacked(value))
    program |= {
        "batch": dict(sorted(packed_batch.items())),
        "state": state,
        "precision": model.precision,
        "on_cpu": _values_on_cpu(model, tensors) if checked else None,
    }
    seeded.save(program | more, path)
    return Program(find_loops(text), len(re.findall(r" (?:infeed|outfeed|send|recv)\(", text)))


def lowered(
    function: Callable[[detection.Tensors], detection.Tensors],
    batch: detection.Tensors,
    variables: Iterable[tf.Variable],
) -> tuple[dict[str, Any], list[Any], str]:
    """The function as a program, the variables and constants that it takes, and its HLO."""
    compiled = tf.function(function, autograph=False, jit_compile=True)
    concrete = compiled.get_concrete_function(batch)
    stages = compiled.experimental_get_compiler_ir(batch)
    owners = {id(each.handle): each for each in (*concrete.variables, *variables)}
    text = stages(stage="hlo")
    # XLA pairs each changed variable's result with its argument, in the order of the results.
    pairs = re.findall(r"\{(\d+)\}: \((\d+), ", text.partition("\n")[0])
    program = {
        "stablehlo": stages(stage="stablehlo_serialized"),
        "values": sorted(concrete.structured_outputs),
        "changed": [int(argument) for _, argument in pairs],
    }
    return program, [owners.get(id(each), each) for each in concrete.captured_inputs], text


def value_of(captured: tf.Tensor) -> np.ndarray:
    """A function captures a variable's handle, but does not list it if it only asks its shape."""
    if captured.dtype != tf.resource:
        return np.asarray(captured)
    dtype = captured._handle_data.shape_and_type[0].dtype
    return np.asarray(tf.raw_ops.ReadVariableOp(resource=captured, dtype=dtype))


def _values_on_cpu(model: detection.Model, batch: detection.Tensors) -> dict[str, float]:
    """Of the same weights, with the same batch norm frozen, but in float32 and without XLA."""
    plain = {"architecture.precision": "float32", "enable_xla": False}
    with tf.device("CPU"):
        twin, weights = type(model)(model.params.replace(plain)), weights_of(model.network)
        for name, variable in variables_by_name(twin.network).items():
            variable.assign(weights[name])
        step = TrainStep(twin, tf.distribute.get_strategy())
        losses, gradients = tf.function(step.losses_and_gradients, autograph=False)(batch)
        values = losses | {"gradient_norm": tf.linalg.global_norm(gradients)}
    return {name: float(each) for name, each in values.items()}


def _compile(recipe: str, args: argparse.Namespace, folder: Path) -> str:
    path = folder / f"{Path(recipe).stem}.{args.precision}.{args.batch_size}.xz"
    model, batch = prepared(recipe, args.batch_size, args.precision, *args.set)
    checked = not (args.unchecked or args.compile_only)
    program = write_program(model, batch, path, checked, recipe=recipe, peer=_COCO.get(recipe))
    turns = sum(each.turns for each in program.loops)
    return (
        f"{recipe}: {path.stat().st_size / 1e6:.1f} MB, {program.transfers} host transfers, and "
        f"{len(program.loops)} loops of {turns:.0f} turns at worst"
        f"{'' if model.params.has_nms else ', with those of the matching'}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", help="by default, all that are shipped")
    parser.add_argument("--batch_size", type=int, default=8)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="bfloat16")
    parser.add_argument("--set", action="append", default=[], help="a setting of every recipe")
    parser.add_argument("--compile_only", action="store_true", help="count, and run nothing")
    parser.add_argument(
        "--unchecked", action="store_true", help="spare the CPU its step, which takes much memory"
    )
    parser.add_argument("--keep", type=Path, metavar="DIR", help="write the programs here")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := args.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        for name in args.recipes or recipes.shipped_recipes():
            recipe = f"{name}_r50_coco.yaml" if name in KINDS else name
            print(_compile(recipe, args, folder), flush=True)
        if not (args.keep or args.compile_only):
            line = ["-m", "benchmarks.peers.programs", scratch, f"--steps={args.steps}"]
            subprocess.run([peers.python(), *line], check=True)


if __name__ == "__main__":
    main()

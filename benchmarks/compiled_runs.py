"""Writes whole training runs for a GPU machine that has JAX but no TensorFlow, and scores them.

`write` resolves `auto` for a kind of device, and puts its compiled steps, starting weights and
images beside FILE. There, `python -m benchmarks.compiled_training FILE` trains it, and `score`
gives the detections that this leaves to the model's own evaluator.

The steps and examples are a real run's. But starting weights are rounded to bfloat16, new layers
are drawn afresh, OpenCV does the last resize, and the run neither skips a step nor ends early.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import tensorflow as tf

import detection
from benchmarks import compiled_training, portable
from benchmarks.accelerator import lowered, value_of
from benchmarks.peers import seeded
from dataloader.examples import Order
from detection import settings
from detection.data import splits
from detection.devices import hardware
from detection.devices.cluster import Cluster
from detection.devices.hardware import Power
from detection.storage.run_folder import RunFolder
from detection.training import auto_recipe
from detection.training.assembly import build_executor
from detection.training.executor import Executor
from detection.training.resolve import Resolved, resolve
from modeling.base_backbone import backbone_class
from modeling.base_model import PREDICT

# The power and the batch size of two cores and of one large GPU, both with bfloat16.
DEVICES = {"cpu": (Power(2), 2), "gpu": (Power(120, 80, is_accelerator=True), 8)}
_COMPILED = {"architecture.precision": "bfloat16", "enable_xla": True, "strategy_type": "off"}


def resolved(data: Path, device: str, length: str, overrides: list[str]) -> Resolved:
    """What `auto` chooses for that device's default budget, but with this length."""
    (power, batch_size), asked = DEVICES[device], detection.load_params("auto", overrides)
    labelled = splits.read(asked, data, asked.default_task())
    choice = auto_recipe.choose(asked, labelled, power)
    lengths = {"train.total_steps": length, "train.samples_per_epoch": len(labelled.train.records)}
    params = hardware.with_batches(choice.params.replace(_COMPILED | lengths), 1, batch_size)
    params = params.replace({"train.samples_per_epoch": "auto"})  # tiles would change it
    run = resolve(params, splits.read(params, data, params.default_task()), Cluster())
    print(choice.describe(run.params), flush=True)
    return run


def write(run: Resolved, path: Path) -> None:
    with RunFolder.scratch() as folder:
        executor = build_executor(run, folder, Cluster(), None, ())
        contents = _programs(executor)
    contents |= {
        "params": run.params,
        "order": Order(run.source.train, run.params.seed),
        "plain_from": executor.pipeline.plain_from,
        "val": run.source.evaluated["val"],
    }
    portable.save(contents, path)


def _programs(executor: Executor) -> dict[str, Any]:
    """The steps that train and predict, and their state.

    The first takes as many `arguments` from the state's start, and the second lists their places.
    """
    model, step, params = executor.model, executor.train_step, executor.params

    def update(batch: detection.Tensors) -> detection.Tensors:
        losses, gradients = step.losses_and_gradients(batch)
        step.apply(gradients)
        executor.hooks.call("in_step", executor)
        return losses

    def predict(batch: detection.Tensors) -> detection.Tensors:
        return model.post_processing(batch, model.model_outputs(batch, PREDICT))[1]

    averages = executor.hooks["MovingAverage"].variables()
    variables = [*model.network.variables, *averages.values()]
    names = {id(each): each.name for each in model.network.variables}
    names |= {id(average): name for name, average in averages.items()}
    batch = next(iter(executor.pipeline.training(int(params.train.batch_size))))
    training, state, _ = lowered(update, batch, variables)
    training["arguments"] = len(state)
    predicting, captured, _ = lowered(predict, batch, variables)
    captured = [averages.get(names.get(id(each), ""), each) for each in captured]
    places = {id(each): place for place, each in enumerate(state)}
    state += [each for each in captured if id(each) not in places]
    places = {id(each): place for place, each in enumerate(state)}
    predicting["arguments"] = [places[id(each)] for each in captured]

    seeds = {name: seed for seed, name in enumerate(sorted({*names.values()}), 10**4 * params.seed)}

    def packed(each: tf.Tensor) -> Any:
        name, value = names.get(id(each), ""), value_of(each)
        if name.startswith("backbone/") and not name.startswith(backbone_class(params).new_layers):
            return portable.Weights(value)
        return seeded.packed(value, seeds.get(name, 0)) if name or not value.any() else value

    return {"training": training, "predicting": predicting, "state": [*map(packed, state)]}


def score(path: Path) -> None:
    """Prints the metrics after each part of the run, and then the run's costs."""
    saved, result = portable.load(path), seeded.load(path.with_suffix(compiled_training.RESULT))
    params, examples = saved["params"], saved["val"]
    evaluator = examples.adapt(settings.model_class(params.type)(params).eval_metrics())
    for step, batches in result.pop("detections").items():
        evaluator.reset(examples.truth())
        for labels, outputs in batches:
            evaluator.update(labels, outputs)
        metrics = {key: value for key, value in evaluator.result().items() if "AP" in key}
        print(json.dumps({"run": path.stem, "step": step} | metrics))
    print(json.dumps({"run": path.stem} | result))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    writing = commands.add_parser("write")
    writing.add_argument("data", type=Path)
    writing.add_argument("file", type=Path)
    writing.add_argument("--device", choices=DEVICES, default="gpu")
    writing.add_argument("--length", default="100 epochs", help="in steps or epochs")
    writing.add_argument("--set", action="append", default=[], help="as for `detection train`")
    commands.add_parser("score").add_argument("files", type=Path, nargs="+")
    args = parser.parse_args()
    if args.command == "write":
        write(resolved(args.data, args.device, args.length, args.set), args.file)
    for path in args.files if args.command == "score" else ():
        score(path)


if __name__ == "__main__":
    main()

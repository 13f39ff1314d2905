"""Trains a run that `benchmarks.compiled_runs` wrote, on JAX's default device.

It needs JAX, OpenCV, Pillow, pydantic and pycocotools, but no TensorFlow.
"""

import argparse
import collections
import functools
import multiprocessing
import time
from collections.abc import Iterator
from multiprocessing.pool import Pool
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from benchmarks import portable
from benchmarks.peers import seeded
from dataloader import host_resize
from dataloader.examples import Arrays

RESULT = ".result"
_AHEAD = 24  # batches that are being loaded
_saved = functools.cache(portable.load)


def _batch(path: Path, examples: list[Arrays]) -> Arrays:
    """Resizes and pads the pixels, as `LabelledImages.finish` does in TensorFlow."""
    settings = _saved(path)["params"].input
    for example in examples:
        image, size = example["images"], example["image_size"]
        height, width = size.astype(int).tolist()
        example["scale"] = size / np.array(image.shape[:2], np.float32)
        example["images"] = np.zeros((*settings.size, image.shape[2]), np.uint8)
        resized = host_resize.resize(image, (height, width), settings.antialias)
        example["images"][:height, :width] = resized
    return {key: np.stack([example[key] for example in examples]) for key in sorted(examples[0])}


def training_batch(path: Path, step: int) -> Arrays:
    saved = _saved(path)
    size = saved["params"].train.batch_size
    positions = range(step * size, (step + 1) * size)
    return _batch(path, [saved["order"].example(each, saved["plain_from"]) for each in positions])


def _validation_batch(path: Path, first: int) -> Arrays:
    examples, size = _saved(path)["val"], _saved(path)["params"].train.batch_size
    loaded = [
        examples.load(min(row, len(examples) - 1), None)
        | {"row": np.array(row, np.int32), "seed": np.array([0, row], np.int32)}
        for row in range(first, first + size)
    ]
    return _batch(path, loaded)


def _training_batches(pool: Pool, path: Path, steps: int) -> Iterator[Arrays]:
    waiting = collections.deque[Any]()
    for step in range(steps + _AHEAD):
        if step < steps:
            waiting.append(pool.apply_async(training_batch, (path, step)))
        if step >= _AHEAD:
            yield waiting.popleft().get()


def train(path: Path, pool: Pool, evaluations: int) -> dict[str, Any]:
    import jax  # the workers do without it
    import jax.extend

    saved, device = _saved(path), jax.devices()[0]
    steps, size = saved["params"].train.total_steps, saved["params"].train.batch_size
    firsts = range(0, len(saved["val"]), size)
    validation = pool.map_async(functools.partial(_validation_batch, path), firsts)
    jax.config.update("jax_enable_x64", True)  # the optimizer counts in 64 bits
    started = time.monotonic()
    training, predicting = saved["training"], saved["predicting"]
    update, predict = (
        jax.extend.backend.get_backend().compile_and_load(each["stablehlo"], [device])
        for each in (training, predicting)
    )
    state = [
        jax.device_put(x.read() if isinstance(x, portable.StoredWeights) else seeded.unpacked(x))
        for x in saved["state"]
    ]

    def detect(batch: Arrays) -> tuple[Arrays, Arrays]:
        weights = [state[place] for place in predicting["arguments"]]
        results = predict.execute([*jax.device_put([*batch.values()]), *weights])
        is_real = batch["row"] < len(saved["val"])
        outputs = zip(predicting["values"], map(np.asarray, results), strict=True)
        labels = {key: batch[key][is_real] for key in ("row", "scale", "image_size")}
        return labels, {name: value[is_real] for name, value in outputs}

    compiled, count, detections, losses = time.monotonic(), len(training["values"]), {}, []
    due = {round(steps * part / evaluations) for part in range(1, evaluations + 1)}
    for step, batch in enumerate(_training_batches(pool, path, steps), 1):
        inputs = jax.device_put([*batch.values()])
        results = update.execute([*inputs, *state[: training["arguments"]]])
        for index, value in zip(training["changed"], results[count:], strict=True):
            state[index - len(inputs)] = value
        losses.append(results[training["values"].index("total_loss")])
        losses[max(0, step - 3)].block_until_ready()  # the host stays only a little ahead
        if step in due:
            detections[step] = [detect(each) for each in validation.get()]
            print(f"{path.stem}: step {step} after {time.monotonic() - compiled:.0f} s", flush=True)
    parts = np.array_split(np.array(jax.device_get(losses)), min(steps, 5))
    return {
        "detections": detections,
        "device": device.device_kind,
        "seconds_to_compile": round(compiled - started),
        "seconds": round(time.monotonic() - compiled),
        "gigabytes": (device.memory_stats() or {}).get("peak_bytes_in_use", 0) / 2**30,
        "losses": [float(part.mean()) for part in parts],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--workers", type=int, default=8, help="processes that load examples")
    parser.add_argument("--evaluations", type=int, default=1)
    args = parser.parse_args()
    with multiprocessing.Pool(args.workers, cv2.setNumThreads, (1,)) as pool:
        seeded.save(train(args.file, pool, args.evaluations), args.file.with_suffix(RESULT))


if __name__ == "__main__":
    main()

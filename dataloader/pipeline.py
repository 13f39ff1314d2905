"""Batches of any kind of example. What comes next is a pure function of (seed, position)."""

import abc
import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from configs.errors import InputError
from dataloader import cores

Arrays = dict[str, np.ndarray]
Batch = dict[str, tf.Tensor]
Share: TypeAlias = tf.distribute.InputContext | None  # this worker's part of each batch


class Examples(abc.ABC):
    """A source of examples, by row number.

    The pipeline adds two entries to each: `row`, which is -1 where it pads the last batch of an
    evaluation, and `seed`, int32 [2], for whatever the model samples.
    """

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def load(self, row: int, rng: np.random.Generator | None) -> Arrays:
        """One example, augmented by `rng` if there is one. Several threads call this at once."""

    def load_plain(self, row: int, rng: np.random.Generator) -> Arrays:
        """Replaces `load` in the last part of the run, which `input.aug_plain_ending` sets."""
        return self.load(row, rng)

    def finish(self, example: Batch) -> Batch:
        """Processes a loaded example in TensorFlow, and may give an entry its static shape."""
        return example

    def spec(self) -> dict[str, tf.TensorSpec]:
        """The shapes and types of what `load` returns; by default those of the first example."""
        arrays = self.load(0, None)
        return {key: tf.TensorSpec(np.shape(each), each.dtype) for key, each in arrays.items()}

    def repeat_factors(self) -> np.ndarray | None:
        """Each row's oversampling factor, as float [rows]; None takes each once per epoch."""
        return None

    def arranged(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """An epoch's shuffled rows. Examples that share a large file may bring theirs together."""
        return rows

    def adapt(self, evaluator: Any) -> Any:
        """The model's evaluator, or a wrapper of it where several rows are scored as one."""
        return evaluator

    def truth(self) -> object:
        """The ground truth that an evaluator's `reset` is given."""
        return self

    def name(self, row: int) -> str:
        """The example's name in messages."""
        return f"example {row}"


class Pipeline:
    """Turns `Examples` into `tf.data` sets of batches with static shapes.

    Training's examples are the plain ones from the position `plain_from` on.
    """

    def __init__(self, examples: Examples, seed: int = 0, plain_from: float = math.inf) -> None:
        self.examples, self._seed, self.plain_from = examples, seed, plain_from
        factors = examples.repeat_factors()
        self._ends = np.cumsum(np.ones(len(examples)) if factors is None else factors)
        self._order = functools.lru_cache(maxsize=2)(self._shuffled)
        self._fault: InputError | None = None

    @contextlib.contextmanager
    def reporting_faults(self) -> Iterator[None]:
        """tf.data passes an exception on as text. This raises the original `InputError` again."""
        try:
            yield
        except tf.errors.OpError:
            if self._fault:
                raise self._fault from None
            raise

    def row_at(self, position: int) -> int:
        """The row that training takes after `position` others. Each pass takes every row."""
        epoch, index = divmod(position, int(self._ends[-1]))
        return int(self._order(epoch)[index])

    def training(self, batch_size: int, position: int = 0, share: Share = None) -> tf.data.Dataset:
        """Augmented batches without end, starting `position` examples into the run.

        With `share`, these are one worker's parts of them, one for each of its devices in turn.
        """

        def example(position: int) -> Arrays:
            rng = np.random.default_rng([self._seed, 1, position])
            row = self.row_at(position)
            seed = rng.integers(2**31, size=2, dtype=np.int32)
            load = self.examples.load if position < self.plain_from else self.examples.load_plain
            return load(row, rng) | {"row": np.array(row, np.int32), "seed": seed}

        return self._batches(tf.data.Dataset.range(position, 2**62), example, batch_size, share)

    def evaluation(self, batch_size: int, share: Share = None) -> tf.data.Dataset:
        """Every example in order and unchanged, padded to whole batches; then the same again."""
        count = len(self.examples)

        def example(row: int) -> Arrays:
            number = np.array(row if row < count else -1, np.int32)
            added = {"row": number, "seed": np.array([0, row], np.int32)}
            return self.examples.load(min(row, count - 1), None) | added

        padded = count + -count % batch_size
        return self._batches(tf.data.Dataset.range(padded), example, batch_size, share)

    def _shuffled(self, epoch: int) -> np.ndarray:
        rng = np.random.default_rng([self._seed, 0, epoch])
        order = rng.permutation(int(self._ends[-1]))
        # Evenly spaced points give each row its factor, rounded up or down at random.
        rows = np.searchsorted(self._ends, order + rng.random(), side="right")
        return self.examples.arranged(rows, rng)

    def _batches(
        self, numbers: tf.data.Dataset, load: Callable[[int], Arrays], batch_size: int, share: Share
    ) -> tf.data.Dataset:
        if share:
            workers, worker = share.num_input_pipelines, share.input_pipeline_id
            numbers = numbers.batch(batch_size // workers).shard(workers, worker).unbatch()
            batch_size = share.get_per_replica_batch_size(batch_size)
        added = {"row": tf.TensorSpec([], tf.int32), "seed": tf.TensorSpec([2], tf.int32)}
        spec = self.examples.spec() | added

        def on_host(number: np.int64) -> list[np.ndarray]:
            try:
                arrays = load(int(number))
            except InputError as error:
                self._fault = error
                raise
            return [arrays[key] for key in spec]

        @tf.autograph.experimental.do_not_convert
        def in_graph(number: tf.Tensor) -> Batch:
            tensors = tf.numpy_function(on_host, [number], [each.dtype for each in spec.values()])
            named = zip(spec, tensors, strict=True)
            return self.examples.finish({k: tf.ensure_shape(v, spec[k].shape) for k, v in named})

        # Only for a data set that never ends does tf.distribute keep the batch size static.
        endless = tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY)
        numbers = numbers.repeat().apply(endless)
        examples = numbers.map(in_graph, num_parallel_calls=cores.available(), deterministic=True)
        # On threads of its own, loading need not queue behind the step's operations.
        options = tf.data.Options()
        options.threading.private_threadpool_size = cores.available()
        # There is nothing to tune, and closing an iterator can wait out the tuner's long sleep.
        options.autotune.enabled = False
        return examples.batch(batch_size, drop_remainder=True).prefetch(2).with_options(options)

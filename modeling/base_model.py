"""The abstract `Model`: what every architecture has in common."""

import abc
import contextlib
import functools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf
import tf_keras

from configs.errors import InputError, some_of
from configs.legacy import translate
from configs.schema import Params, validate
from configs.task import Task
from modeling import optimizers
from modeling.base_backbone import backbone_class
from modeling.layers import normalize
from modeling.metrics.evaluator import Evaluator
from modeling.ops import strided_pointwise
from modeling.variables import matcher
from modeling.weights import legacy_names, restoration

TRAIN, EVAL, PREDICT = "train", "eval", "predict"

Tensors = dict[str, tf.Tensor]
LossFn = Callable[[Tensors, Tensors], Tensors]
Variables = Sequence[tf.Variable]


class Model(abc.ABC):
    """Holds a network, and builds its optimizer, freezing and restoring from the settings.

    A subclass writes `build_model`, `build_outputs` and `build_loss_fn`. The methods may be called
    in any order: `build_model` runs once, when it is first called or `network` is first used, with
    the model's seed and precision in force.

    In the modes `train` and `eval` the inputs include the ground truth, and the outputs go to the
    loss function. In `eval` and `predict` they go to `post_processing`. The first axis of every
    output is the batch.
    """

    params_class: ClassVar[type[Params]] = Params
    """A subclass with settings of its own names its subclass of `Params` here."""

    def __init__(self, params: Params) -> None:
        if not isinstance(params, Params):  # a `ParamsDict` of the Model Garden
            params = validate(self.params_class, translate(params.as_dict()), "params")
        self.params = params
        asked = params.architecture.asked_precision
        self.precision = "float32" if asked == "auto" else asked
        self.use_bfloat16 = self.precision == "bfloat16"
        self.enable_summary = params.enable_summary
        self.model_dir = params.model_dir

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "build_model" in vars(cls):
            cls.build_model = _build_once(cls.build_model)  # type: ignore[method-assign]

    @abc.abstractmethod
    def build_model(self, params: Params, mode: str) -> tf_keras.Model:
        """The Keras model that owns the variables. Every mode shares them."""

    @abc.abstractmethod
    def build_outputs(self, inputs: Tensors, mode: str) -> Tensors:
        """The forward pass."""

    @abc.abstractmethod
    def build_loss_fn(self) -> LossFn:
        """`fn(labels, outputs)` gives named scalars, `total_loss` among them, without L2."""

    @functools.cached_property
    def network(self) -> tf_keras.Model:
        """What `build_model` returned."""
        return self.build_model(self.params, TRAIN)

    def model_outputs(self, inputs: Tensors, mode: str) -> Tensors:
        """Calls `build_outputs`, after building the network if that has not happened yet."""
        network = self.network
        outputs = self.build_outputs(inputs, mode)
        if mode == TRAIN:
            strided_pointwise.refuse_unprotected(network)
        return outputs

    def post_processing(self, labels: Tensors, outputs: Tensors) -> tuple[Tensors, Tensors]:
        """Turns the outputs into what the evaluator takes."""
        return labels, outputs

    def scored_boxes(self, inputs: Tensors, outputs: Tensors) -> tuple[tf.Tensor, tf.Tensor]:
        """What a dense detector gives to NMS, for `export --no_nms`.

        It returns boxes [batch, n, 4], y0 x0 y1 x1 in pixels, and scores [batch, n, classes].
        """
        fault = f"{type(self).__name__} cannot be exported without its NMS"
        raise InputError(f"{fault}. That takes a one-stage model which defines scored_boxes.")

    def eval_metrics(self) -> Evaluator:
        """A new evaluator. A detector returns a `CocoEvaluator`."""
        raise NotImplementedError(f"{type(self).__name__} does not define eval_metrics().")

    @classmethod
    def examples(cls, params: Params) -> Mapping[str, Any] | None:
        """A model that does not train on labelled images gives its `detection.Examples` here.

        They are keyed by name: `train`, `val`, and any further sets to evaluate on.
        """
        return None

    @classmethod
    def task(cls, params: Params) -> Task | None:
        """The images that the model takes, and the fields that it learns and predicts.

        A model with `examples` of its own has no task.
        """
        has_examples = any("examples" in vars(base) for base in cls.__mro__ if base is not Model)
        return None if has_examples else params.default_task()

    def normalized(self, inputs: Tensors) -> tf.Tensor:
        """The batch's images as float32, standardised as the task says, with their padding at 0."""
        return normalize(inputs["images"], inputs["image_size"], task_of(self).image)

    def blank_inputs(self) -> Tensors:
        """A batch of one for `predict`. A network that is not built yet is run on it once."""
        if own := self.examples(self.params):
            example = {key: tf.constant(array) for key, array in own["val"].load(0, None).items()}
            added = {"row": tf.zeros([], tf.int32), "seed": tf.zeros([2], tf.int32)}
            return {key: tensor[None] for key, tensor in own["val"].finish(example | added).items()}
        size, image = self.params.input.size, task_of(self).image
        return {
            "images": tf.zeros([1, *size, image.channels], image.dtype),
            "image_size": tf.constant([size], tf.float32),
            "scale": tf.ones([1, 2]),
        }

    @functools.cached_property
    def learning_rate(self) -> optimizers.Schedule:
        """The schedule of `train.learning_rate`, a function of the step."""
        train = self.params.train
        return optimizers.learning_rate_generator(train.total_steps, train.learning_rate)

    def build_optimizer(self) -> tf_keras.optimizers.Optimizer:
        """The optimizer of `train.optimizer`, with the schedule and its groups of variables."""
        train, factor_of = self.params.train, self._rate_factor_fn()
        return optimizers.build_optimizer(train, self.learning_rate, factor_of, self._matcher)

    def make_filter_trainable_variables_fn(self) -> Callable[[Variables], list[tf.Variable]]:
        """`fn(variables)` gives those that `train.frozen_variable_prefix` does not match."""
        pattern = self.params.train.frozen_variable_prefix

        def not_frozen(variables: Variables) -> list[tf.Variable]:
            key = "train.frozen_variable_prefix"
            frozen = self.matching(variables, pattern, key) if pattern else []
            ids = {id(variable) for variable in frozen}
            return [variable for variable in variables if id(variable) not in ids]

        return not_frozen

    def weight_decay_loss(self, variables: Variables) -> tf.Tensor:
        """`train.l2_weight_decay` times the sum of half the squares of the regularised weights."""
        train = self.params.train
        if (pattern := train.regularization_variable_regex) is not None:
            variables = self.matching(variables, pattern, "train.regularization_variable_regex")
        if not train.l2_weight_decay or not variables:
            return tf.zeros([])
        return train.l2_weight_decay * tf.add_n([tf.nn.l2_loss(variable) for variable in variables])

    def make_restore_checkpoint_fn(self) -> Callable[[tf_keras.Model], restoration.Report]:
        """`fn(keras_model)` restores what `train.checkpoint` names, and reports on it."""
        return lambda network: restoration.restore(network, self.params, self.class_layers())

    def class_layers(self) -> dict[str, restoration.ClassAxis]:
        """The layers with outputs per class, by name, for fine-tuning on other classes."""
        return {}

    def matching(self, variables: Variables, pattern: str, key: str) -> list[tf.Variable]:
        """The variables whose names `re.match` the pattern of the setting `key`.

        A pattern that matches none is tried on the legacy names, and is otherwise an error.
        """

        def matches_legacy(name: str) -> bool:
            return any(matches(f"{alias}:0") for alias in legacy_names.names_of(name, self.params))

        matches = self._matcher(pattern)
        found = [variable for variable in variables if matches(variable.name)]
        found = found or [variable for variable in variables if matches_legacy(variable.name)]
        if not found:
            names = [variable.name for variable in variables]
            raise InputError(
                f"{key}: '{pattern}' matches no variable. It is matched from the start of names "
                f"like {some_of(names[:: max(1, len(names) // 6)], 8)}."
            )
        return found

    def _matcher(self, pattern: str) -> Callable[[str], bool]:
        return matcher(pattern, vars(self).get("network"))

    def _rate_factor_fn(self) -> Callable[[str], float]:
        """`fn(name)` is the factor on a variable's learning rate, from its group and its depth."""
        settings, variables = self.params.train.learning_rate, self.network.variables
        for group in settings.groups:
            self.matching(variables, group.variables, "train.learning_rate.groups")
        backbone = backbone_class(self.params)
        groups = [(self._matcher(group.variables), group.factor) for group in settings.groups]
        groups.append((backbone.is_pretrained, settings.backbone_factor))
        depths = {
            variable.name: backbone.depth(variable.name)
            for variable in variables
            if settings.layer_decay != 1 and backbone.is_pretrained(variable.name)
        }
        deepest = max(depths.values(), default=0)

        def factor_of(name: str) -> float:
            factor = next((factor for matches, factor in groups if matches(name)), 1.0)
            return factor * settings.layer_decay ** (deepest - depths.get(name, deepest))

        return factor_of


def task_of(model: Model) -> Task:
    """The model's task, or that of its settings where it brings images of its own."""
    return type(model).task(model.params) or model.params.default_task()


def _build_once(build_model: Callable[..., tf_keras.Model]) -> Callable[..., tf_keras.Model]:
    @functools.wraps(build_model)
    def build(self: Model, params: Params | None = None, mode: str = TRAIN) -> tf_keras.Model:
        params = params if isinstance(params, Params) else self.params
        if "network" in vars(self):
            return self.network
        if type(self).build_model is not build:  # a subclass calls it, within `_building`
            return build_model(self, params, mode)
        with _building(self.precision, self.params.seed), tf.init_scope():
            self.network = _require_keras_2(build_model(self, params, mode), self)
            if not self.network.built:
                self.model_outputs(self.blank_inputs(), PREDICT)
                self.network.built = True
        strided_pointwise.protect_keras_layers(self.network)
        return self.network

    return build


@contextlib.contextmanager
def _building(precision: str, seed: int) -> Iterator[None]:
    """Keras takes the precision and the seed from globals.

    The policy and the generators of Python and NumPy are restored afterwards. TensorFlow's seed
    stays, since layers such as dropout draw from it in training.
    """
    mixed = tf_keras.mixed_precision
    policy, python, numpy = mixed.global_policy(), random.getstate(), np.random.get_state()
    mixed.set_global_policy("float32" if precision == "float32" else f"mixed_{precision}")
    tf_keras.utils.set_random_seed(seed)
    tf_keras.backend.reset_uids()  # unnamed layers are numbered alike in every model
    try:
        yield
    except InputError as error:  # every enclosing Keras layer has wrapped the message
        while isinstance(error.__context__, InputError):
            error = error.__context__
        raise error from None
    finally:
        mixed.set_global_policy(policy)
        random.setstate(python)
        np.random.set_state(numpy)


def _require_keras_2(network: object, owner: Model) -> tf_keras.Model:
    """Keras 2 would ignore the variables of a Keras 3 layer, which then never train."""
    parts = [network]
    if isinstance(network, tf_keras.Model):
        for holder in (owner, network, *network.submodules):
            for value in vars(holder).values():
                parts += value if isinstance(value, list | tuple) else [value]
    for part in parts:
        if any(kind.__module__.startswith("keras.") for kind in type(part).__mro__):
            raise InputError(
                f"{type(owner).__name__} uses {type(part).__name__} from Keras 3 (`keras` or "
                "`tf.keras`). Import `tf_keras` and take every layer from there."
            )
    if not isinstance(network, tf_keras.Model):
        raise InputError(f"{type(owner).__name__}.build_model must return a tf_keras.Model.")
    return network

"""Which of a network's variables train, now and after each stage of unfreezing."""

from collections.abc import Iterable

import tensorflow as tf
import tf_keras

from configs.errors import InputError
from configs.training import Unfreeze
from modeling.base_model import Model


class Freezer:
    def __init__(self, model: Model) -> None:
        self._model, self._variables = model, model.network.variables
        self._norms = [
            layer
            for layer in model.network.submodules
            if isinstance(layer, tf_keras.layers.BatchNormalization) and layer.trainable
        ]
        # Variables that the model itself made untrainable are never unfrozen.
        self._trainable = _ids(model.network.trainable_variables)
        free = _ids(model.make_filter_trainable_variables_fn()(self._variables))
        self.frozen_at_first = [each for each in self._variables if id(each) not in free]
        self._stages = [self._unfrozen_by(stage) for stage in model.params.train.unfreeze]
        self.set_stages(range(len(self._stages)))
        self.ever_trained, self.ever_changing = self.trained, self.trained + self.statistics
        self.set_stages([])
        if not self.trained:
            raise InputError("train.frozen_variable_prefix freezes every variable. Narrow it.")

    def set_stages(self, reached: Iterable[int]) -> None:
        """Applies these stages of `train.unfreeze`. The step must then be traced again."""
        frozen = _ids(self.frozen_at_first).difference(*(self._stages[index] for index in reached))
        for norm in self._norms:
            # Keras runs a batch norm that is not trainable on its stored statistics.
            norm.trainable = not _ids(norm.weights) & frozen
        free = [each for each in self._variables if id(each) not in frozen]
        self.trained = [each for each in free if id(each) in self._trainable]
        frozen |= _ids(each for norm in self._norms if not norm.trainable for each in norm.weights)
        # The forward pass itself may change these.
        self.statistics = [each for each in free if not each.trainable and id(each) not in frozen]

    def _unfrozen_by(self, stage: Unfreeze) -> set[int]:
        if not self.frozen_at_first:
            raise InputError("train.unfreeze has nothing to do: set train.frozen_variable_prefix.")
        named = _ids(self._model.matching(self.frozen_at_first, stage.variables, "train.unfreeze"))
        if stage.batch_norm:
            return named
        return named - _ids(each for norm in self._norms for each in norm.weights)


def _ids(variables: Iterable[tf.Variable]) -> set[int]:
    return {id(variable) for variable in variables}

"""Quantises a LiteRT model's convolutions and dense layers, and leaves the rest in floats.

The converter's own int8 mode would round the boxes' arithmetic to 256 steps too.
"""

from collections.abc import Iterable

import numpy as np
from tensorflow.lite.python import convert, schema_py_generated
from tensorflow.lite.python.optimize import calibrator
from tensorflow.lite.tools import flatbuffer_utils

_QUANTIZED = {"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "MAX_POOL_2D"}


def quantized(model: bytes, batches: Iterable[np.ndarray]) -> bytes:
    """batches: images as the model takes them, from which each layer's range is taken."""
    ranges = calibrator.Calibrator(model).calibrate(lambda: ([each] for each in batches))
    operators = {name for name in vars(schema_py_generated.BuiltinOperator) if name.isupper()}
    in_floats = sorted(operators - _QUANTIZED)
    return convert.mlir_quantize(_of_layers_alone(ranges), denylisted_ops=in_floats)


def _of_layers_alone(ranges: bytes) -> bytes:
    """Even between operators that stay in floats, the quantiser rounds what has a range, and holds
    it within that range. An image's size would then be at most that of the samples."""
    model = flatbuffer_utils.convert_bytearray_to_object(ranges)
    for graph in model.subgraphs:
        at_layers = {
            index
            for operator in graph.operators
            if flatbuffer_utils.opcode_to_name(model, operator.opcodeIndex) in _QUANTIZED
            for index in (*operator.inputs, *operator.outputs)
        }
        for index, tensor in enumerate(graph.tensors):
            if index not in at_layers:
                tensor.quantization = None
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))

"""Lets a LiteRT file of static shapes take its pixels on XNNPACK, which has no cast."""

import numpy as np
from tensorflow.lite.python import schema_py_generated as schema
from tensorflow.lite.tools import flatbuffer_utils


def dequantized(content: bytes) -> bytes:
    """The cast of uint8 pixels to floats becomes a dequantisation by a scale of 1."""
    model = flatbuffer_utils.convert_bytearray_to_object(content)
    graph = model.subgraphs[0]
    (index,), pixels = graph.inputs, graph.tensors[graph.inputs[0]]
    readers = [each for each in graph.operators if index in each.inputs]
    names = [flatbuffer_utils.opcode_to_name(model, each.opcodeIndex) for each in readers]
    if (
        names != ["CAST"]
        or pixels.type != schema.TensorType.UINT8
        or pixels.shapeSignature is not None
    ):
        return content
    pixels.quantization = schema.QuantizationParametersT()
    pixels.quantization.scale, pixels.quantization.zeroPoint = np.ones(1, "f4"), np.zeros(1, "i8")
    code = schema.OperatorCodeT()
    code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.DEQUANTIZE
    readers[0].opcodeIndex = len(model.operatorCodes)
    readers[0].builtinOptions, readers[0].builtinOptionsType = None, schema.BuiltinOptions.NONE
    model.operatorCodes.append(code)
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))

"""Edits a converted LiteRT model: it quantises the network, and names the input and the outputs.

The converter's own int8 mode would round the boxes' arithmetic to 256 steps too.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from tensorflow.lite.python import convert, schema_py_generated as schema
from tensorflow.lite.python.optimize import calibrator
from tensorflow.lite.tools import flatbuffer_utils

_LAYERS = {"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "MAX_POOL_2D"}
_MOVES = {"PAD", "RESHAPE", "CONCATENATION", "STRIDED_SLICE", "RELU", "RELU6"}  # they round nothing
_ARITHMETIC = {"ADD", "SUB", "MUL"}
# The first outputs, as our own files and as MediaPipe's have them. Any others follow by name.
_ORDER = "boxes", "location", "category", "scores", "score", "classes", "num_detections"


def parsed(content: bytes) -> schema.ModelT:
    return flatbuffer_utils.convert_bytearray_to_object(content)


def serialized(model: schema.ModelT) -> bytes:
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def quantized(content: bytes, batches: Iterable[np.ndarray]) -> bytes:
    """The model with its network in int8, in the ranges that it has on these images."""
    model = parsed(calibrator.Calibrator(content).calibrate(lambda: ([each] for each in batches)))
    in_floats = []
    for number, graph in enumerate(model.subgraphs):
        integers = _integer_operators(model, graph)
        ranged = {index for each in integers for index in (*each.inputs, *each.outputs)}
        for operator in graph.operators:
            for index in operator.outputs if operator not in integers else ():
                graph.tensors[index].name = name = f"{_kind(model, operator)}/{number}/{index}"
                in_floats.append(name)
        # The quantiser rounds and clamps every tensor that has a range, even between operators
        # that stay in floats. An image's size would then be at most that of the calibration's.
        for index, tensor in enumerate(graph.tensors):
            if index not in ranged:
                tensor.quantization = None
        if (cast := _input_cast(model, graph)) and cast.outputs[0] in ranged:
            pixels = graph.tensors[cast.outputs[0]].quantization
            pixels.min, pixels.max = np.zeros(1, "f4"), np.full(1, 255, "f4")
    kinds = {name for name in vars(schema.BuiltinOperator) if name.isupper()}
    others = sorted(kinds - _LAYERS - _MOVES - _ARITHMETIC)
    return convert.mlir_quantize(
        serialized(model), denylisted_ops=others, denylisted_nodes=in_floats
    )


def _integer_operators(model: schema.ModelT, graph: schema.SubGraphT) -> list[schema.OperatorT]:
    """The layers, what joins them, and the normalisation of pixels that need no resizing.

    Past the first layer, arithmetic with a constant or a float stays in floats, as boxes need.
    """
    cast = _input_cast(model, graph)
    pixels, features = {*(cast.outputs if cast else ())}, set[int]()
    computed, found = {*graph.inputs}, []
    for operator in graph.operators:  # they come in the order of execution
        kind, given = _kind(model, operator), computed.intersection(operator.inputs)
        computed.update(operator.outputs)
        is_sum = kind == "ADD" and len(given) == 2
        if kind in _LAYERS or (given and given <= features and (kind in _MOVES or is_sum)):
            features.update(operator.outputs)
        elif given and given <= pixels and kind in _MOVES | _ARITHMETIC:
            pixels.update(operator.outputs)
        else:
            continue
        found.append(operator)
    readers = [each for each in graph.operators if pixels.intersection(each.inputs)]
    if all(reader in found for reader in readers):
        return found
    return [operator for operator in found if operator.outputs[0] in features]


def _kind(model: schema.ModelT, operator: schema.OperatorT) -> str:
    return str(flatbuffer_utils.opcode_to_name(model, operator.opcodeIndex))


def _readers(graph: schema.SubGraphT, tensor: int) -> list[schema.OperatorT]:
    return [operator for operator in graph.operators if tensor in operator.inputs]


def _input_cast(model: schema.ModelT, graph: schema.SubGraphT) -> Any:
    """The operator that turns static uint8 pixels into floats, if nothing else reads them."""
    if graph is not model.subgraphs[0]:
        return None
    pixels, readers = graph.tensors[graph.inputs[0]], _readers(graph, graph.inputs[0])
    is_static_uint8 = pixels.type == schema.TensorType.UINT8 and pixels.shapeSignature is None
    is_cast = [_kind(model, reader) for reader in readers] == ["CAST"]
    return readers[0] if is_static_uint8 and is_cast else None


def remove_input_cast(model: schema.ModelT) -> None:
    """Accelerators have no cast, so the pixels become a quantised tensor with a scale of 1."""
    graph = model.subgraphs[0]
    if not (cast := _input_cast(model, graph)):
        return
    pixels, readers = graph.tensors[graph.inputs[0]], _readers(graph, cast.outputs[0])
    pixels.quantization = schema.QuantizationParametersT()
    pixels.quantization.scale, pixels.quantization.zeroPoint = np.ones(1, "f4"), np.zeros(1, "i8")
    if [_kind(model, reader) for reader in readers] == ["QUANTIZE"]:
        readers[0].inputs = cast.inputs
        graph.operators.remove(cast)
        return
    code = schema.OperatorCodeT()
    code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.DEQUANTIZE
    cast.opcodeIndex = len(model.operatorCodes)
    cast.builtinOptions, cast.builtinOptionsType = None, schema.BuiltinOptions.NONE
    model.operatorCodes.append(code)


def name_ends(model: schema.ModelT, usual_size: Sequence[int]) -> list[str]:
    """Gives the input and the outputs their signature's names, and returns the outputs' order.

    An input of any size starts at `usual_size`, where the converter would put one pixel.
    """
    graph, (signature,) = model.subgraphs[0], model.signatureDefs
    for entry in (*signature.inputs, *signature.outputs):
        graph.tensors[entry.tensorIndex].name = entry.name
    outputs = {entry.name.decode(): entry.tensorIndex for entry in signature.outputs}
    names = [name for name in _ORDER if name in outputs] + sorted(outputs.keys() - _ORDER)
    graph.outputs = [outputs[name] for name in names]
    if (pixels := graph.tensors[graph.inputs[0]]).shapeSignature is not None:
        pixels.shape = [pixels.shape[0], *usual_size, pixels.shape[3]]
    return names

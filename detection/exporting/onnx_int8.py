"""Quantises an ONNX model's convolutions and dense layers, and leaves the rest in floats."""

import logging
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization


class _Samples(quantization.CalibrationDataReader):
    def __init__(self, batches: Iterable[np.ndarray]) -> None:
        self._inputs = ({"images": each} for each in batches)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._inputs, None)


def write(model: onnx.ModelProto, batches: Iterable[np.ndarray], path: Path) -> None:
    """batches: images as the model takes them, from which each layer's range is taken."""
    constants = {each.name for each in model.graph.initializer}
    layers = [
        node.name
        for node in model.graph.node
        if node.op_type in ("Conv", "Gemm", "MatMul") and node.input[1] in constants
    ]
    logging.disable(logging.WARNING)  # its advice goes to the root logger
    try:
        # Weights of 7 bits: with 8, the sums saturate on a CPU that lacks VNNI.
        quantization.quantize_static(
            model,
            path,
            _Samples(batches),
            nodes_to_quantize=layers,
            per_channel=True,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
        )
    finally:
        logging.disable(logging.NOTSET)

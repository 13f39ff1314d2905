"""Writes a graph as a SavedModel, as a LiteRT file, plain or for MediaPipe, or as an ONNX file.

The converters are imported late, so that a bad request fails before they have loaded.
"""

import logging
import tempfile
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from configs.errors import log
from detection.exporting import tflite_metadata
from detection.inference.exported import METADATA, Signature, import_onnx_extra, silenced

if TYPE_CHECKING:
    from detection.exporting.graph import Graph
    from detection.inference.predictor import Predictor

_QUANTIZED_IN_ONNX = {"Conv", "Gemm", "MatMul"}  # and not the boxes' arithmetic


class Content(NamedTuple):
    graph: "Graph"
    predictor: "Predictor"
    signature: Signature
    metadata: str  # the text of `classes.json`
    precision: str
    calibration: Iterable[np.ndarray]  # batches of images, which give each layer's range in int8


class Format(NamedTuple):
    write: Callable[[Content, Path], None]  # to a file or a folder that does not exist yet
    precisions: tuple[str, ...]
    extras: tuple[str, ...] = ()  # the optional packages that it needs


def _write_saved_model(content: Content, path: Path) -> None:
    import tensorflow as tf

    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    try:
        tf.saved_model.save(content.graph, str(path), content.graph.detect, options)
    except tf.errors.ResourceExhaustedError as error:  # TensorFlow's name for a full disk
        raise OSError(error.message) from error
    (path / "assets.extra").mkdir()
    (path / "assets.extra" / METADATA).write_text(content.metadata, "utf-8")


def _write_litert(content: Content, path: Path) -> None:
    import tensorflow as tf

    from detection.exporting import litert

    with tempfile.TemporaryDirectory() as saved, silenced():
        _write_saved_model(content, Path(saved))
        converter = tf.lite.TFLiteConverter.from_saved_model(saved)  # built-in operators only
        if content.precision == "float16":
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
            converter.target_spec.supported_types = [tf.float16]
        converted = converter.convert()
        if content.precision == "int8":
            converted = litert.quantized(converted, content.calibration)
    model, predictor, signature = litert.parsed(converted), content.predictor, content.signature
    if signature.mediapipe and len(model.subgraphs) > 1:
        raise ValueError("its graph has loops or branches, which only --format litert takes.")
    litert.remove_input_cast(model)
    outputs = litert.name_ends(model, predictor.params.input.size)
    if schema := tflite_metadata.load_schema():
        tflite_metadata.attach(model, outputs, predictor.pixel_format is None, schema)
    else:
        log.info("To add TFLite Model Metadata to the file, run: %s", tflite_metadata.INSTALL)
    path.write_bytes(litert.serialized(model))
    with zipfile.ZipFile(path, "a") as archive:  # where LiteRT's own tools keep label files
        archive.writestr(METADATA, content.metadata)
        if signature.mediapipe:
            archive.writestr(
                tflite_metadata.LABELS, tflite_metadata.label_file(predictor.class_names)
            )


def _write_onnx(content: Content, path: Path) -> None:
    from modeling import private_api

    function = content.graph.detect.get_concrete_function()
    with silenced():
        # tf2onnx would turn the constants that a function has captured into further inputs.
        frozen = private_api.freeze(function)
        names = ["images", *sorted(function.structured_outputs)]
        ends = [tensor.name for tensor in (*frozen.inputs, *frozen.outputs)]
        model, _ = import_onnx_extra("tf2onnx").convert.from_graph_def(
            frozen.graph.as_graph_def(),
            input_names=ends[:1],
            output_names=ends[1:],
            tensors_to_rename=dict(zip(ends, names, strict=True)),
            opset=17,
        )
    model.metadata_props.add(key=METADATA, value=content.metadata)
    if content.precision == "int8":
        _write_quantized_onnx(model, content.calibration, path)
    else:
        path.write_bytes(model.SerializeToString())


def _write_quantized_onnx(model: Any, batches: Iterable[np.ndarray], path: Path) -> None:
    from onnxruntime import quantization

    inputs = ({"images": batch} for batch in batches)

    class Calibration(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(inputs, None)

    constants = {tensor.name for tensor in model.graph.initializer}
    layers = [
        node.name
        for node in model.graph.node
        if node.op_type in _QUANTIZED_IN_ONNX and node.input[1] in constants
    ]
    logging.disable(logging.WARNING)  # its advice goes to the root logger
    try:
        quantization.quantize_static(
            model,
            path,
            Calibration(),
            nodes_to_quantize=layers,
            per_channel=True,
            reduce_range=True,  # to 7 bits: with 8, the sums saturate on a CPU that lacks VNNI
            activation_type=quantization.QuantType.QUInt8,
        )
    finally:
        logging.disable(logging.NOTSET)


FORMATS = {
    "saved_model": Format(_write_saved_model, ("float32",)),
    "litert": Format(_write_litert, ("float32", "float16", "int8")),
    "mediapipe": Format(_write_litert, ("float32", "float16", "int8")),
    "onnx": Format(_write_onnx, ("float32", "int8"), extras=("onnxruntime", "tf2onnx")),
}

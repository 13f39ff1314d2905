"""TFLite Model Metadata, which tells MediaPipe and Android Studio what a file's tensors mean."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from detection.inference.exported import METADATA

LABELS = "labels.txt"
# Its requirements would replace the headless OpenCV with one that needs a desktop's libraries.
INSTALL = "pip install --no-deps mediapipe"
_MEANINGS = {
    "boxes": "The left, top, right and bottom of each box, in pixels.",
    "scores": "Each detection's confidence, from 0 to 1.",
    "classes": f"Each detection's class, as an id of {METADATA}.",
    "num_detections": "The number of detections. The other rows are padding.",
    "location": "The top, left, bottom and right of each box, as fractions of the image.",
    "category": f"Each detection's class, as a line of {LABELS}, counted from 0.",
    "score": "Each detection's confidence, from 0 to 1.",
    "number of detections": "The number of detections. The other rows are padding.",
}


def load_schema() -> ModuleType | None:
    """The schema in the `mediapipe` package, read without that package's imports."""
    if not (package := importlib.util.find_spec("mediapipe")):
        return None
    path = Path(str(package.origin)).parent / "tasks/metadata/metadata_schema_py_generated.py"
    spec: Any = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def label_file(class_names: Sequence[str]) -> str:
    return "\n".join(" ".join(name.splitlines()) for name in class_names)


def attach(model: Any, outputs: list[str], is_rgb: bool, schema: ModuleType) -> None:
    """Describes the model, whose outputs have these names in this order."""
    import flatbuffers
    from tensorflow.lite.python import schema_py_generated as litert

    def table(kind: str, /, **values: Any) -> Any:
        vars(made := getattr(schema, f"{kind}T")()).update(values)
        return made

    def content(kind: str, **values: Any) -> Any:
        number, properties = getattr(schema.ContentProperties, kind), table(kind, **values)
        return table("Content", contentPropertiesType=number, contentProperties=properties)

    def output(key: str) -> Any:
        name = "number of detections" if key == "count" else key
        tensor = table("TensorMetadata", name=name, description=_MEANINGS.get(name))
        tensor.content, units = content("FeatureProperties"), schema.CoordinateType
        if name in ("location", "boxes"):
            tensor.content = content(
                "BoundingBoxProperties",
                type=schema.BoundingBoxType.BOUNDARIES,
                index=[1, 0, 3, 2] if name == "location" else [0, 1, 2, 3],
                coordinateType=units.RATIO if name == "location" else units.PIXEL,
            )
            tensor.content.range = table("ValueRange", min=2, max=2)  # the axis of the coordinates
        if name == "category":
            kind = schema.AssociatedFileType.TENSOR_VALUE_LABELS
            tensor.associatedFiles = [table("AssociatedFile", name=LABELS, type=kind)]
        return tensor

    colours = schema.ColorSpaceType.RGB if is_rgb else schema.ColorSpaceType.UNKNOWN
    images = table("TensorMetadata", name="images")
    images.content = content("ImageProperties", colorSpace=colours)
    graph = table(
        "SubGraphMetadata",
        inputTensorMetadata=[images],
        outputTensorMetadata=[*map(output, outputs)],
    )
    about = table("AssociatedFile", name=METADATA, type=schema.AssociatedFileType.DESCRIPTIONS)
    whole = table("ModelMetadata", name="ObjectDetector", minParserVersion="1.0.0")
    whole.subgraphMetadata, whole.associatedFiles = [graph], [about]

    builder, buffer, entry = flatbuffers.Builder(0), litert.BufferT(), litert.MetadataT()
    builder.Finish(whole.Pack(builder), b"M001")
    buffer.data = np.frombuffer(builder.Output(), np.uint8)
    entry.name, entry.buffer = "TFLITE_METADATA", len(model.buffers)
    model.buffers.append(buffer)
    model.metadata = [*(model.metadata or ()), entry]

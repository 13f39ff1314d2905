"""Runs an exported file in its own runtime.

Every file carries its metadata, `classes.json`, in the place that its format has for such things.
"""

import abc
import contextlib
import importlib
import io
import itertools
import json
import os
import sys
import threading
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import cv2
import numpy as np
from pydantic import TypeAdapter

from configs import limits
from configs.data import PixelFormat
from configs.errors import InputError, as_input_error
from configs.network import Postprocess
from dataloader import host_resize
from detection.inference.detector import Detector
from detection.trust import check_classes, check_saved_model
from detection_fields import detections, fields
from detection_fields.boxes import iou
from detection_fields.detections import Detections
from modeling.metrics.evaluator import Arrays
from modeling.weights.model_folder import Manifest

METADATA = "classes.json"
_REDIRECTING = threading.RLock()  # or one thread could restore another's redirection for good


@dataclass(frozen=True)
class Signature:
    """What a file takes and gives, as `signature` in its `classes.json` says."""

    batch: int = 1
    size: tuple[int, int] | None = None  # the only height and width that it takes
    padding: tuple[float, ...] | None = None  # by band, around a smaller image; None stretches
    nms: Postprocess | None = None  # the settings for the NMS that it leaves to its caller
    mediapipe: bool = (
        False  # it has that library's outputs, and is resized for without antialiasing
    )

    def fit(self, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The image at the size that the file takes, and its scale along y and x."""
        return host_resize.fit(
            image, self.size or image.shape[:2], self.padding, not self.mediapipe
        )


class Exported(Detector):
    def __init__(
        self, path: Path, format_: str, trust: bool = False, nms_iou: float | None = None
    ) -> None:
        with reading(path):
            if format_ == "saved_model":
                check_saved_model(path, trust)
            self.runtime = RUNTIMES[format_](path)
            metadata = self.runtime.metadata
            manifest = Manifest.from_dict(metadata, path)
            pixel_format = TypeAdapter(PixelFormat | None).validate_python(metadata.get("pixels"))
            super().__init__(manifest.category_ids, task=manifest.task, pixel_format=pixel_format)
            self.use_manifest(manifest)
            self.renames, self.input_size = metadata["renames"], tuple(metadata["input_size"])
            self.tile_size = tuple(metadata["tile"]) if metadata.get("tile") else None
            self.crowds_as_objects = metadata.get("crowds_as_objects", False)
            self.signature = TypeAdapter(Signature).validate_python(metadata.get("signature", {}))
        check_classes(self.task.fields, path, trust)
        self.batch_size, self._nms = self.signature.batch, self.signature.nms
        if nms_iou is not None:
            if not self._nms:
                advice = "Give --nms_iou to `detection export`."
                raise InputError(f"{path} has its NMS built in. {advice}")
            self._nms = self._nms.replace({"nms_iou_threshold": nms_iou})

    def detect(self, batch: Sequence[np.ndarray], min_score: float) -> Iterable[Detections]:
        fitted, scales = zip(*map(self.signature.fit, batch), strict=True)
        ids = self.manifest.category_ids
        for image, scale, outputs in zip(batch, scales, self._outputs(fitted), strict=True):
            size = image.shape[0], image.shape[1]
            if (scale != 1).any():
                outputs = self._mapped_back(outputs, scale, np.array(size, np.float32))
            yield detections.decode(outputs, size, list(ids.items()), min_score, self.task)

    def _outputs(self, batch: Sequence[np.ndarray]) -> Iterator[Arrays]:
        """Each image's detections, with its classes numbered from 1. A call takes one size."""
        numbers = {id_: k for k, id_ in enumerate(self.manifest.category_ids.values(), start=1)}
        for _, group in itertools.groupby(batch, np.shape):
            images = list(group)
            padding = images[-1:] * (self.batch_size - len(images))
            results = self.runtime.run(np.stack(images + padding))
            for row in range(len(images)):
                outputs = {key: values[row] for key, values in results.items()}
                if self._nms:
                    yield host_nms(outputs["boxes"], outputs["scores"], self._nms)
                elif self.signature.mediapipe:
                    yield _from_mediapipe(outputs, images[row].shape[:2])
                else:
                    classes = np.array([numbers.get(id_, 0) for id_ in outputs["classes"]])
                    yield outputs | {"classes": classes}

    def _mapped_back(self, outputs: Arrays, scale: np.ndarray, size: Any) -> Arrays:
        """From the pixels of the file's input to those of the image."""
        outputs = outputs | {"boxes": outputs["boxes"][:, [1, 0, 3, 2]]}  # as a model gives them
        for field in fields.for_task(fields.predicted(self.task, outputs)):
            values = outputs[field.name]
            unscaled = field.map_back(values, np.ones(2), np.full(2, np.inf), np)
            if field.name != "boxes" and not np.allclose(unscaled, values, atol=0.01):
                fault = f"The file's {field.name} cannot be scaled a second time"
                raise InputError(f"{fault}. Give it images of {self.signature.size} pixels.")
            outputs[field.name] = field.map_back(values, scale, size, np)
        on_padding = (outputs["boxes"][:, 2:] <= outputs["boxes"][:, :2]).any(axis=1)
        return outputs | {"scores": np.where(on_padding, -1, outputs["scores"])}


def _from_mediapipe(outputs: Arrays, size: Sequence[int]) -> Arrays:
    return {
        "boxes": (outputs["location"] * np.tile(size, 2).astype(np.float32))[:, [1, 0, 3, 2]],
        "scores": outputs["score"],
        "classes": outputs["category"].astype(int) + 1,
        "num_detections": outputs["count"].astype(int),
    }


def host_nms(boxes: np.ndarray, scores: np.ndarray, settings: Postprocess) -> Arrays:
    """boxes: [n, 4], x0 y0 x1 y1; scores: [n, classes]. Its `classes` count from 1."""
    limit = int(settings.max_total_size)
    pairs = np.argsort(-scores.ravel(), kind="stable")[: int(settings.pre_nms_num_boxes)]
    rows, classes = np.divmod(pairs, scores.shape[1])
    boxes, sides = boxes[rows], boxes[rows, 2:] - boxes[rows, :2]
    scores = scores[rows, classes] * (sides > 0).all(axis=1)
    thresholds = settings.score_threshold, settings.nms_iou_threshold
    groups = np.zeros_like(classes) if settings.class_agnostic else classes
    candidates = np.hstack([boxes[:, :2], sides]).tolist(), scores.tolist(), groups.tolist()
    survivors = cv2.dnn.NMSBoxesBatched(*candidates, *thresholds)
    kept = np.sort(np.array(survivors, int))[:limit]
    found = boxes[kept]
    if settings.voting_iou is not None:
        voters = slice(settings.num_voters)
        agreeing = iou(found, boxes[voters]) >= settings.voting_iou
        weights = agreeing * (classes[kept, None] == classes[voters]) * scores[voters] ** 2
        found = (weights @ boxes[voters] + 1e-9 * found) / (weights.sum(axis=1)[:, None] + 1e-9)
    count = np.array(len(kept))
    return {
        "boxes": found,
        "scores": scores[kept],
        "classes": classes[kept] + 1,
        "num_detections": count,
    }


class Runtime(abc.ABC):
    """A file that is open in the library that runs its format."""

    def __init__(self, path: Path) -> None:
        self.metadata = self.read_metadata(path)

    @staticmethod
    @abc.abstractmethod
    def read_metadata(path: Path) -> Any:
        """The content of `classes.json`. It runs no code of the file's."""

    @abc.abstractmethod
    def run(self, images: np.ndarray) -> Arrays:
        """The file's outputs for images [batch, height, width, bands]."""


class _SavedModel(Runtime):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        import tensorflow as tf

        self._loaded = tf.saved_model.load(str(path))

    @staticmethod
    def read_metadata(path: Path) -> Any:
        return json.loads((path / "assets.extra" / METADATA).read_bytes())

    def run(self, images: np.ndarray) -> Arrays:
        import tensorflow as tf

        outputs = self._loaded.signatures["serving_default"](images=tf.constant(images))
        return {name: tensor.numpy() for name, tensor in outputs.items()}


class _LiteRT(Runtime):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        from ai_edge_litert.interpreter import Interpreter

        interpreter = Interpreter(str(path), num_threads=limits.available_cores())
        self._runner = interpreter.get_signature_runner()
        self._lock = threading.Lock()  # an interpreter has one set of buffers
        with silenced():  # its first call announces its kernels
            details = self._runner.get_input_details()["images"]
            self.run(np.zeros(details["shape"], details["dtype"]))

    @staticmethod
    def read_metadata(path: Path) -> Any:
        with zipfile.ZipFile(path) as archive:
            return json.loads(archive.read(METADATA))

    def run(self, images: np.ndarray) -> Arrays:
        with self._lock:
            return dict(self._runner(images=images))


class _Onnx(Runtime):
    def __init__(self, path: Path) -> None:
        onnxruntime = import_onnx_extra("onnxruntime")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = limits.available_cores()
        self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        self.metadata = json.loads(self._session.get_modelmeta().custom_metadata_map[METADATA])

    @staticmethod
    def read_metadata(path: Path) -> Any:
        return _Onnx(path).metadata

    def run(self, images: np.ndarray) -> Arrays:
        names = [output.name for output in self._session.get_outputs()]
        return dict(zip(names, self._session.run(names, {"images": images}), strict=True))


RUNTIMES: dict[str, type[Runtime]] = {
    "saved_model": _SavedModel,
    "litert": _LiteRT,
    "mediapipe": _LiteRT,
    "onnx": _Onnx,
}


def reading(path: Path) -> contextlib.AbstractContextManager[None]:
    """Reports a damaged file as bad input. Each runtime has errors of its own."""
    return as_input_error(path, "Give a whole file from `detection export`.", Exception)


def import_onnx_extra(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        advice = "In the project's folder, run: pip install '.[onnx]'"
        raise InputError(f"ONNX needs {name}. {advice}") from error


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Converters and runtimes write to stdout and stderr, from C++ too."""
    sys.stderr.flush()
    with _REDIRECTING, open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(io.StringIO()):
        original = os.dup(2)
        os.dup2(nowhere.fileno(), 2)
        try:
            with warnings.catch_warnings(action="ignore"):
                yield
        finally:
            os.dup2(original, 2)
            os.close(original)

"""`detection.load`: opens a model, an export or a user's detector, with no needless TensorFlow."""

import copy
import inspect
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic_core import to_json

from configs import user_code
from configs.data import CONVENTIONS, Data, Place
from configs.errors import InputError
from configs.schema import validate
from detection import settings
from detection.inference import exported
from detection.inference.detector import AGNOSTIC_IOU, Classes, Detector
from detection.inference.labeller import Labeller, StoredLabeller
from detection.trust import check_classes
from modeling.weights import published
from modeling.weights.model_folder import ModelFolder

if TYPE_CHECKING:
    from detection.data.provenance import Training

AnyModel = Place | Detector  # a `Run` counts as its folder
Size = int | Sequence[int] | None
_MIN_SIDE = 32


class ExportFile(NamedTuple):
    path: Path
    format: str


class DetectorClass(NamedTuple):
    reference: str  # file.py:Class


def load(
    path: AnyModel,
    trust: bool = False,
    *,
    size: Size = None,
    nms_iou: float | None = None,
    agnostic_nms: bool = False,
    classes: Classes = None,
) -> Detector:
    """Opens a model: a `Run`, its folder, a `model/` folder, an export, or `hf://OWNER/NAME`.

    Every function that takes a model takes all of those, and also what this one returns.
    `file.py:Class` names a subclass of `Detector` that takes no arguments. That, a model with a
    user's classes, or a SavedModel with other operators than ours, runs that user's code, which
    takes `trust=True`. `size` replaces the network's input size: it is the longer side, or the
    height and width. `nms_iou` replaces the overlap above which the weaker of two boxes is dropped.
    With `agnostic_nms`, that holds for boxes of two classes too. Threads may share the detector.
    `classes` are what a zero-shot detector looks for, each as `NAME` or `NAME=WORDS`.
    """
    sides = check_overrides(size, nms_iou)
    stored, path = require(path), name_of(path)
    if classes and not needs_classes(stored if isinstance(stored, Detector) else path):
        raise InputError(f"{path} has its classes. Give `classes` to `predict`, to keep only some.")
    detector: Detector
    if isinstance(stored, Detector):
        if sides or nms_iou is not None:
            raise InputError(f"{path} is loaded already. Give size and nms_iou to `load` at first.")
        detector = copy.copy(stored)
    elif isinstance(stored, ExportFile):
        if sides:
            raise InputError(f"The size of {path} is fixed. Give --size to `detection export`.")
        detector = exported.Exported(stored.path, stored.format, trust, nms_iou)
    elif isinstance(stored, DetectorClass | StoredLabeller):
        if sides or nms_iou is not None:
            raise InputError(
                f"{path} is no model of ours, so it takes neither --size nor --nms_iou."
            )
        detector = (
            _instantiate(stored.reference, trust)
            if isinstance(stored, DetectorClass)
            else Labeller(stored, classes)
        )
    else:
        from detection.inference import predictor  # it loads TensorFlow

        detector = predictor.load(path, trust, size=sides, nms_iou=nms_iou, stored=stored)
    if not isinstance(stored, Detector):
        detector.read_training = lambda: training_of(path)
        detector.origin, detector.is_as_stored = path, not (sides or classes) and nms_iou is None
    if agnostic_nms:
        detector.agnostic_iou, detector.is_as_stored = nms_iou or AGNOSTIC_IOU, False
    return detector


def needs_classes(model: AnyModel) -> bool:
    """Whether it is a zero-shot detector that has yet to be told what to find."""
    return isinstance(stored := require(model), StoredLabeller) and stored.needs_classes


def load_for(model: AnyModel, classes: Classes, trust: bool, **options: Any) -> Detector:
    """Any model, where a zero-shot one is to look for these classes."""
    return load(model, trust, classes=classes if needs_classes(model) else None, **options)


def name_of(model: AnyModel) -> str:
    """What messages call a model, which is its path if it has one."""
    if isinstance(model, Detector):
        return model.origin or type(model).__name__
    if not isinstance(model, str | os.PathLike):
        fits = "a Run, the path of a run, a model or an export, or what detection.load returns"
        raise InputError(f"A model cannot be a {type(model).__name__}. Give {fits}.")
    return os.fspath(model)


def place_of(model: AnyModel) -> str:
    """Its path, for settings that must find the same model again."""
    if isinstance(model, Detector) and not model.is_as_stored:
        fits = "one that is loaded with no options, or a class of your own as file.py:Class"
        raise InputError(
            f"{name_of(model)} exists only in memory, so a run cannot name it. Give {fits}."
        )
    return name_of(model)


def check_overrides(size: Size, nms_iou: float | None) -> list[int]:
    """Checks `--size` and `--nms_iou`, and returns the sides that `size` gives."""
    sides = [size] if isinstance(size, int) else list(size or ())
    if len(sides) > 2 or any(side < _MIN_SIDE for side in sides):
        advice = f"give the longer side, or the height and the width, each {_MIN_SIDE} or more"
        raise InputError(f"--size cannot be {' '.join(map(str, sides))}: {advice}.")
    if nms_iou is not None and not 0 <= nms_iou <= 1:
        raise InputError(f"--nms_iou cannot be {nms_iou}: overlaps lie from 0 to 1.")
    return sides


def require(
    model: AnyModel,
) -> ModelFolder | ExportFile | DetectorClass | StoredLabeller | Detector:
    """What a MODEL argument names. It is quick, and runs none of the model's code."""
    if isinstance(model, Detector):
        return model
    place = Path(path := name_of(model)).expanduser()
    file = str(place).rpartition(":")[0]
    if file.endswith(".py") and not place.exists():
        if not os.path.isfile(file):
            raise InputError(f"{file} does not exist. Give the detector's class as file.py:Class.")
        return DetectorClass(str(place))
    if format_ := _export_format(place):
        return ExportFile(place, format_)
    return StoredLabeller.find(path) or published.require(path)


def training_of(model: AnyModel) -> "Training":
    """It builds no network, and runs none of the model's code."""
    from detection.data.provenance import Provenance, Training

    stored, path = require(model), name_of(model)
    if isinstance(stored, Detector) and stored.read_training:
        return stored.read_training()
    if isinstance(stored, DetectorClass | Detector):
        return Training(Provenance(), Data(), getattr(stored, "crowds_as_objects", False))
    if isinstance(stored, StoredLabeller):
        return Training(Provenance.from_dict(stored.trained_on), Data(), crowds_as_objects=False)
    if isinstance(stored, ExportFile):
        with exported.reading(stored.path):
            recorded = exported.RUNTIMES[stored.format].read_metadata(stored.path)
            provenance, inputs = Provenance.from_export(stored.path, recorded), recorded
    else:
        recorded = stored.settings()
        provenance, inputs = Provenance.from_model(stored), recorded.get("input", {})
    kept = {key: value for key, value in recorded.get("data", {}).items() if key in CONVENTIONS}
    return Training(provenance, validate(Data, kept, path), inputs.get("crowds_as_objects", False))


def settings_of(model: AnyModel, trust: bool) -> dict[str, Any]:
    """The settings that a model or an export stores, as JSON values by dotted key."""
    stored, path = require(model), name_of(model)
    if isinstance(stored, Detector):
        stored = stored.as_model() or (require(path) if stored.is_as_stored else stored)
    if isinstance(stored, DetectorClass | Detector):
        return {"format": "class"}
    if isinstance(stored, StoredLabeller):
        return {"format": "transformers", "model": stored.model}
    if isinstance(stored, ExportFile):
        with exported.reading(stored.path):
            metadata = exported.RUNTIMES[stored.format].read_metadata(stored.path)
        sizes = {
            "input.output_size": metadata["input_size"],
            "input.tile": metadata.get("tile") or "off",
        }
        return {"format": stored.format} | sizes | dict(metadata.get("settings", {}))
    params = settings.from_stored(stored.settings(), path, trust)
    return {"format": "model"} | dict(json.loads(to_json(params.flattened())))


def _export_format(path: Path) -> str | None:
    """A folder that holds a model's weights and settings is that model, whatever lies beside it."""
    if os.path.isfile(path / "saved_model.pb"):
        return None if published.is_model_folder(path) else "saved_model"
    if not os.path.isfile(path):
        return None
    with path.open("rb") as file:
        start = file.read(8)
    if start[4:] == b"TFL3":
        return "litert"
    return "onnx" if start.startswith(b"\x08") else None


def _instantiate(reference: str, trust: bool) -> Detector:
    check_classes([reference], "This detector", trust)
    found = user_code.find(reference, "MODEL")
    if not (isinstance(found, type) and issubclass(found, Detector)):
        raise InputError(f"{reference} is no subclass of detection.Detector.")
    try:
        inspect.signature(found).bind()
    except TypeError as error:
        raise InputError(f"{reference} must take no arguments, but it is {error}.") from error
    if inspect.isabstract(found):
        raise InputError(f"{reference} must define detect.")
    return found()  # type: ignore[call-arg]

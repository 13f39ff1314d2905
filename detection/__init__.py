"""Object detection on TensorFlow. This is the only public import name.

Names are imported when first used, so importing the package does not load TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING

from detection import environment

__version__ = "0.1.0"

environment.refuse_shadowed_packages()
environment.configure_tensorflow()

_EXPORTS = {
    "configs.errors": ["InputError"],
    "configs.schema": ["Params"],
    "configs.section": ["Section", "setting"],
    "detection.errors": ["Interrupted", "TrainingError"],
    "detection.executor": ["Executor"],
    "detection.hooks.base": ["Hook"],
    "detection.hooks.triggers": ["Every", "NewBest", "NoGain"],
    "detection.predictor": ["Predictor", "load"],
    "detection.scoring": ["score"],
    "detection.settings": ["load_params"],
    "detection.training": ["Run", "train"],
    "modeling.base_model": ["Model"],
    "modeling.detections": ["Detections"],
    "modeling.mask_rcnn": ["MaskRCNN"],
    "modeling.metrics.coco": ["CocoEvaluator"],
    "modeling.metrics.evaluator": ["Evaluator"],
    "modeling.retinanet": ["RetinaNet"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOMES)

if TYPE_CHECKING:
    from configs.errors import InputError as InputError
    from configs.schema import Params as Params
    from configs.section import Section as Section
    from configs.section import setting as setting
    from detection.errors import Interrupted as Interrupted
    from detection.errors import TrainingError as TrainingError
    from detection.executor import Executor as Executor
    from detection.hooks.base import Hook as Hook
    from detection.hooks.triggers import Every as Every
    from detection.hooks.triggers import NewBest as NewBest
    from detection.hooks.triggers import NoGain as NoGain
    from detection.predictor import Predictor as Predictor
    from detection.predictor import load as load
    from detection.scoring import score as score
    from detection.settings import load_params as load_params
    from detection.training import Run as Run
    from detection.training import train as train
    from modeling.base_model import Model as Model
    from modeling.detections import Detections as Detections
    from modeling.mask_rcnn import MaskRCNN as MaskRCNN
    from modeling.metrics.coco import CocoEvaluator as CocoEvaluator
    from modeling.metrics.evaluator import Evaluator as Evaluator
    from modeling.retinanet import RetinaNet as RetinaNet


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'detection' has no attribute '{name}'")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

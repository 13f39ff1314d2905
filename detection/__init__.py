"""Object detection on TensorFlow. This is the only public import name.

Names are imported when first used, so importing the package does not load TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING

from detection import environment

__version__ = "0.1.0"

environment.refuse_shadowed_packages()
environment.configure_libraries()

_EXPORTS = {
    "configs.errors": ["InputError"],
    "configs.schema": ["Params"],
    "configs.section": ["Section", "setting"],
    "dataloader.pipeline": ["Examples"],
    "detection.training.model_check": ["Finding", "check"],
    "detection.errors": ["ExportError", "Interrupted", "TrainingError"],
    "detection.training.executor": ["Executor"],
    "detection.exporting.export": ["export"],
    "detection.hooks.base": ["Hook"],
    "detection.hooks.triggers": ["Every", "NewBest", "NoGain"],
    "detection.predicting.predictor": ["Predictor", "load"],
    "detection.reporting.report": ["report"],
    "detection.evaluating.scoring": ["score"],
    "detection.settings": ["load_params"],
    "detection.training.train": ["Run", "train"],
    "modeling": ["losses"],
    "modeling.architecture.backbones": ["build_backbone", "build_neck"],
    "modeling.architecture.dense_head": ["DenseHead"],
    "modeling.architecture.layers": ["Conv", "Features", "Network", "normalize"],
    "modeling.base_model": ["LossFn", "Model", "Tensors"],
    "modeling.detections": ["Detections"],
    "modeling.detr": ["DETR"],
    "modeling.mask_rcnn": ["MaskRCNN"],
    "modeling.metrics.coco_evaluator": ["CocoEvaluator"],
    "modeling.metrics.evaluator": ["Arrays", "Evaluator"],
    "modeling.ops": ["anchors", "assignment", "boxes", "nms"],
    "modeling.weights.restoration": ["ClassAxis"],
    "modeling.retinanet": ["RetinaNet"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOMES)

if TYPE_CHECKING:
    from configs.errors import InputError as InputError
    from configs.schema import Params as Params
    from configs.section import Section as Section
    from configs.section import setting as setting
    from dataloader.pipeline import Examples as Examples
    from detection.errors import ExportError as ExportError
    from detection.errors import Interrupted as Interrupted
    from detection.errors import TrainingError as TrainingError
    from detection.evaluating.scoring import score as score
    from detection.exporting.export import export as export
    from detection.hooks.base import Hook as Hook
    from detection.hooks.triggers import Every as Every
    from detection.hooks.triggers import NewBest as NewBest
    from detection.hooks.triggers import NoGain as NoGain
    from detection.predicting.predictor import Predictor as Predictor
    from detection.predicting.predictor import load as load
    from detection.reporting.report import report as report
    from detection.settings import load_params as load_params
    from detection.training.executor import Executor as Executor
    from detection.training.model_check import Finding as Finding
    from detection.training.model_check import check as check
    from detection.training.train import Run as Run
    from detection.training.train import train as train
    from modeling import losses as losses
    from modeling.architecture.backbones import build_backbone as build_backbone
    from modeling.architecture.backbones import build_neck as build_neck
    from modeling.architecture.dense_head import DenseHead as DenseHead
    from modeling.architecture.layers import Conv as Conv
    from modeling.architecture.layers import Features as Features
    from modeling.architecture.layers import Network as Network
    from modeling.architecture.layers import normalize as normalize
    from modeling.base_model import LossFn as LossFn
    from modeling.base_model import Model as Model
    from modeling.base_model import Tensors as Tensors
    from modeling.detections import Detections as Detections
    from modeling.detr import DETR as DETR
    from modeling.mask_rcnn import MaskRCNN as MaskRCNN
    from modeling.metrics.coco_evaluator import CocoEvaluator as CocoEvaluator
    from modeling.metrics.evaluator import Arrays as Arrays
    from modeling.metrics.evaluator import Evaluator as Evaluator
    from modeling.ops import anchors as anchors
    from modeling.ops import assignment as assignment
    from modeling.ops import boxes as boxes
    from modeling.ops import nms as nms
    from modeling.retinanet import RetinaNet as RetinaNet
    from modeling.weights.restoration import ClassAxis as ClassAxis


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'detection' has no attribute '{name}'")
    home = importlib.import_module(_HOMES[name])
    is_package = hasattr(home, "__path__")
    return importlib.import_module(f"{home.__name__}.{name}") if is_package else getattr(home, name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

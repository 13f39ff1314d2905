"""The public names. `__init__.py` reads this list, and imports each name when it is first used."""

from configs.errors import (
    ExportError as ExportError,
    InputError as InputError,
    Interrupted as Interrupted,
    TrainingError as TrainingError,
)
from configs.schema import Params as Params
from configs.section import Section as Section, setting as setting
from configs.task import ImageSpec as ImageSpec, Task as Task
from dataloader.examples import Examples as Examples
from detection.evaluation.evaluate import evaluate as evaluate
from detection.evaluation.scoring import score as score
from detection.exporting.export import export as export
from detection.inference.detector import Detector as Detector
from detection.inference.loading import load as load
from detection.inference.predict import predict as predict
from detection.inference.predictor import Predictor as Predictor
from detection.labelling.label import label as label
from detection.labelling.suggest import suggest as suggest
from detection.reporting.compare import compare as compare
from detection.reporting.inspection import inspect as inspect
from detection.reporting.report import report as report
from detection.settings import load_params as load_params
from detection.training.doctor import doctor as doctor
from detection.training.executor import Executor as Executor
from detection.training.hooks import (
    Every as Every,
    Hook as Hook,
    NewBest as NewBest,
    NoGain as NoGain,
)
from detection.training.model_check import Finding as Finding, check as check
from detection.training.train import Run as Run, train as train
from detection_fields.detections import Detections as Detections
from detection_fields.fields import Canvas as Canvas, Field as Field, Warp as Warp
from modeling import losses as losses
from modeling.base_backbone import Backbone as Backbone, build_backbone as build_backbone
from modeling.base_model import LossFn as LossFn, Model as Model, Tensors as Tensors
from modeling.detr import DETR as DETR
from modeling.dfine import DFINE as DFINE
from modeling.layers import (
    Conv as Conv,
    Features as Features,
    Network as Network,
    normalize as normalize,
)
from modeling.layers.dense_head import DenseHead as DenseHead
from modeling.layers.necks import build_neck as build_neck
from modeling.mask_rcnn import MaskRCNN as MaskRCNN
from modeling.metrics.coco_evaluator import CocoEvaluator as CocoEvaluator
from modeling.metrics.evaluator import Arrays as Arrays, Evaluator as Evaluator
from modeling.ops import anchors as anchors, assignment as assignment, boxes as boxes, nms as nms
from modeling.retinanet import RetinaNet as RetinaNet
from modeling.weights.restoration import ClassAxis as ClassAxis

__version__: str

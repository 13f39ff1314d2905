"""`detection check` on models with one fault each."""

import itertools
import re

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import detection
from detection import cli
from detection.training import model_check
from tests.builders import TOY, Toy, flags, small, toy


class Keras3(Toy):
    def build_model(self, params, mode):
        return detection.Network(layer=tf.keras.layers.Dense(1))


class WithLoss(Toy):
    """Its subclasses say what becomes of the loss."""

    def build_loss_fn(self):
        inner = super().build_loss_fn()
        return lambda labels, outputs: self.changed(inner(labels, outputs)["total_loss"], labels)


class NoTotal(WithLoss):
    def changed(self, loss, labels):
        return {"loss": loss}


class DividesByTheCount(WithLoss):
    def changed(self, loss, labels):
        return {"total_loss": loss / tf.reduce_sum(tf.cast(labels["valid"], tf.float32))}


class CallsPython(WithLoss):
    def changed(self, loss, labels):
        return {"total_loss": loss + tf.numpy_function(np.zeros_like, [loss], tf.float32)}


class Branches(WithLoss):
    def changed(self, loss, labels):
        return {"total_loss": loss if loss > 0 else -loss}


class CannotLearn(WithLoss):
    def changed(self, loss, labels):
        return {"total_loss": 1 + 1e-9 * loss}


class IdleLayer(Toy):
    def build_model(self, params, mode):
        network = super().build_model(params, mode)
        network.add_weight("spare", [1])
        return network


class StrayLayer(Toy):
    def build_model(self, params, mode):
        self.stray = tf_keras.layers.Dense(1, name="stray")
        return super().build_model(params, mode)

    def build_outputs(self, inputs, mode):
        return {"count": self.stray(super().build_outputs(inputs, mode)["count"][:, None])[:, 0]}


class AlwaysRandom(Toy):
    def post_processing(self, labels, outputs):
        return labels, {"count": outputs["count"] + tf.random.normal([])}


class Transposed(detection.RetinaNet):
    def post_processing(self, labels, outputs):
        found = super().post_processing(labels, outputs)[1]
        return labels, found | {"boxes": tf.gather(found["boxes"], [1, 0, 3, 2], axis=-1)}


@pytest.mark.parametrize(
    ("kind", "check", "advice"),
    [
        (Keras3, "it builds", "Import `tf_keras`"),
        (NoTotal, "total_loss", "gave ['loss']"),
        (
            Branches,
            "total_loss",
            f"tf.where or tf.cond on tensors. OperatorNotAllowedInGraphError at {__file__}:",
        ),
        (IdleLayer, "gets a gradient", "does not depend on spare:0"),
        (StrayLayer, "gets a gradient", "stray/kernel:0, stray/bias:0 are no part"),
        (DividesByTheCount, "no object", "Divide by at least 1"),
        (CallsPython, "XLA", "training would not run"),
        (CannotLearn, "overfit", "total_loss from 1 to 1. total_loss did not halve"),
        (AlwaysRandom, "saving and loading", "count differ"),
    ],
)
def test_a_fault_is_named_in_the_authors_terms(kind, check, advice):
    first = detection.check(toy(f"type={__name__}:{kind.__name__}"))[0]
    assert check in first.check
    assert advice in first.fault


@pytest.mark.slow
def test_boxes_in_the_wrong_order_are_noticed(monkeypatch):
    monkeypatch.setattr(model_check, "_STEPS", 80)
    rate = "train.learning_rate.init_learning_rate=5e-3"
    (fault,) = detection.check(small("retinanet.yaml", f"type={__name__}:Transposed", rate))
    assert re.search(r"cls_loss from .* box_loss from .* y0 x0 y1 x1", fault.fault)


class OneLevel(Toy):
    def build_model(self, params, mode):
        parts = {"backbone": detection.build_backbone(params), "neck": detection.build_neck(params)}
        return detection.Network(**parts, heat=tf_keras.layers.Conv2D(1, 1))

    def build_outputs(self, inputs, mode):
        pyramid = self.network.neck(self.network.backbone(self.normalized(inputs)))
        return {"count": tf.reduce_mean(self.network.heat(pyramid[3]), axis=[1, 2, 3])}


def test_a_model_may_use_one_level_of_its_pyramid():
    params = toy(f"type={__name__}:OneLevel", "resnet.resnet_depth=10", "fpn.fpn_feat_dims=4")
    *_, gradients = itertools.islice(model_check.findings(params), 3)
    assert gradients == detection.Finding("every variable gets a gradient", None)


def test_the_command_lists_each_check_and_exits_by_the_result(capsys, tmp_path):
    line = ["check", "--config", "retinanet.yaml", *flags(TOY)]
    assert cli.main(line) == 0
    assert [each[:2] for each in capsys.readouterr().out.splitlines()] == ["ok"] * 7
    assert cli.main([*line, "--set", f"type={__name__}:NoTotal"]) == 1
    assert (
        capsys.readouterr().out.splitlines()[-1].startswith("FAILED  it gives a finite total_loss")
    )
    (tmp_path / "half.py").write_text("import detection\nclass Half(detection.Model): pass")
    assert cli.main([*line, "--set", f"type={tmp_path}/half.py:Half"]) == 2
    assert "must define build_loss_fn, build_model, build_outputs" in capsys.readouterr().err

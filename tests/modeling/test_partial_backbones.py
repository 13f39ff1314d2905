"""Weights of another backbone, whose matching tensors all have the right shapes."""

import numpy as np
import pytest
import tensorflow as tf
from safetensors.numpy import save_file

import detection
from detection import InputError
from modeling.variables import weights_of
from modeling.weights import model_folder
from tests.builders import resolved

PARTIAL = "train.checkpoint.allow_partial_backbone=true"


def timm_resnet(blocks):
    """The state dictionary of timm's ResNet with so many basic blocks in each stage."""
    arrays = {"fc.weight": np.ones((3, 512), np.float32), "fc.bias": np.ones(3, np.float32)}

    def add(conv, norm, inputs, outputs, size):
        arrays[f"{conv}.weight"] = np.full((outputs, inputs, size, size), 0.5, np.float32)
        arrays[f"{norm}.num_batches_tracked"] = np.array(9)
        for leaf in ("weight", "bias", "running_mean", "running_var"):
            arrays[f"{norm}.{leaf}"] = np.ones(outputs, np.float32)

    add("conv1", "bn1", 3, inputs := 64, 7)
    for stage, count in enumerate(blocks):
        width = 64 * 2**stage
        for name in (f"layer{stage + 1}.{block}" for block in range(count)):
            add(f"{name}.conv1", f"{name}.bn1", inputs, width, 3)
            add(f"{name}.conv2", f"{name}.bn2", width, width, 3)
            if inputs != width:
                add(f"{name}.downsample.0", f"{name}.downsample.1", inputs, width, 1)
            inputs = width
    return arrays


def built(depth, *overrides):
    overrides = (f"resnet={{resnet_depth: {depth}, flavor: timm}}", *overrides)
    return detection.RetinaNet(resolved("retinanet.yaml", *overrides))


def restore(path, depth, *overrides):
    model = built(depth, f"train.checkpoint.path={path}", *overrides)
    return model.make_restore_checkpoint_fn()(model.network)


def saved(arrays, folder):
    save_file(arrays, folder / "model.safetensors")
    return folder / "model.safetensors"


def as_model(model, folder):
    manifest = model_folder.Manifest({"a": 1, "b": 2})
    for name, data in model_folder.files(weights_of(model.network), model.params, manifest).items():
        (folder / name).write_bytes(data)
    return folder


def test_a_classifier_and_the_stages_above_the_pyramid_go_unused_without_alarm(tmp_path, caplog):
    report = restore(saved(timm_resnet([1, 1, 1, 1]), tmp_path), 10)
    assert len(report.restored) == 5 * (1 + 2 + 3 + 3)  # each convolution has a batch norm
    assert len(report.unused) == 5 * 3 + 2
    assert "Restored the whole backbone, 45 variables" in caplog.text
    assert ";" not in caplog.messages[-1]


def test_a_resnet_34_goes_into_a_resnet_18_only_if_that_is_asked_for(tmp_path, caplog):
    path = saved(timm_resnet([3, 4, 6]), tmp_path)
    surplus = 10 * (1 + 2 + 4)
    message = rf"{surplus} of its tensors have no place here \(backbone/stage1/block2/.*allow_part"
    with pytest.raises(InputError, match=message):
        restore(path, 18)
    assert len(restore(path, 18, PARTIAL).restored) == 75
    assert f"{surplus + 2} of its tensors unused" in caplog.text


@pytest.mark.parametrize(
    ("blocks", "depth", "message"),
    [
        ([1, 1, 1], 18, r"lacks 30 of our variables \(backbone/stage1/block1/"),
        ([1, 1], 10, r"lacks 15 of our variables \(backbone/stage3/\)"),
    ],
)
def test_a_shallower_backbone_is_refused_unless_the_rest_is_skipped(
    blocks, depth, message, tmp_path
):
    path = saved(timm_resnet(blocks), tmp_path)
    with pytest.raises(InputError, match=message):
        restore(path, depth)
    skip = "train.checkpoint.skip_checkpoint_variables=backbone/(stage3|.*block1)"
    assert len(restore(path, depth, skip).restored) == 5 * (1 + 2 + 3)


def test_a_variant_with_further_layers_in_its_blocks_is_refused(tmp_path):
    arrays = timm_resnet([1, 1, 1]) | {"layer2.0.se.fc1.bias": np.ones(8, np.float32)}
    with pytest.raises(InputError, match=r"no place here \(backbone/stage2/block0/se.fc1.bias\)"):
        restore(saved(arrays, tmp_path), 10)


@pytest.mark.slow
def test_a_model_starts_one_with_more_or_fewer_levels_but_not_one_of_another_depth(tmp_path):
    as_model(built(18, "architecture.max_level=3"), tmp_path)
    report = restore(tmp_path, 18)
    assert {name.split("/")[1] for name in report.missing if "backbone" in name} == {"stage3"}
    with pytest.raises(InputError, match="no place here"):
        restore(tmp_path, 10)
    with pytest.raises(InputError, match="lacks 30 of our variables"):
        restore(tmp_path, 34)


@pytest.mark.parametrize("depth", [10, 18])
def test_a_legacy_checkpoint_is_judged_without_its_classifier_and_its_optimizer(depth, tmp_path):
    from official.legacy.detection.modeling.architecture.resnet import Resnet
    from tf_keras import Input, Model, backend

    backend.clear_session()  # so that the layers' numbers start again
    images = Input((32, 32, 3))
    variables = Model(images, Resnet(depth)(images, is_training=False)).variables
    arrays = {f"resnet{depth}/{variable.name[:-2]}": variable.numpy() for variable in variables}
    arrays[f"resnet{depth}/conv2d/kernel/Momentum"] = np.ones(1, np.float32)
    arrays |= {f"resnet{depth}/dense/bias": np.ones(1, np.float32), "global_step": np.int64(7)}
    path = str(tmp_path / "ckpt")
    tf.raw_ops.SaveV2(
        prefix=path,
        tensor_names=list(arrays),
        shape_and_slices=[""] * len(arrays),
        tensors=list(arrays.values()),
    )
    # Only in its first stage do a ResNet-10's layers have the shapes of a ResNet-18's.
    skip = "train.checkpoint.skip_checkpoint_variables=backbone/stage[23]"
    if depth == 18:
        with pytest.raises(InputError, match=r"8 of its tensors have no place here"):
            restore(path, 10, "resnet.flavor=legacy", skip)
    else:
        unused = restore(path, 10, "resnet.flavor=legacy").unused
        assert len(unused) == 5 * 3 + 1
        assert "resnet10/dense/bias" in unused

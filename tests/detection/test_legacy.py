"""What users of `official.legacy.detection` bring: configs, flags, TFRecords and checkpoints."""

import json
import sys
import threading

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import yaml
from official.legacy.detection.configs import base_config, factory
from official.legacy.detection.dataloader import anchor
from official.legacy.detection.modeling import factory as legacy_models
from official.legacy.detection.ops import roi_ops

import detection
from detection import InputError, cli
from modeling.layers import normalize
from modeling.mask_rcnn import propose
from modeling.ops import anchors as anchor_ops
from modeling.weights import legacy_names
from tests.builders import TOY, assert_same_weights, batch, flags, journal, resolved, toy

SIZE = (128, 128)


def legacy_params(kind, depth=10):
    params = factory.config_generator(kind)
    heads = ["retinanet_head"] if kind == "retinanet" else ["rpn_head", "mrcnn_head"]
    params.override({head: {"num_filters": 16} for head in heads})
    params.override({
        params.architecture.parser: {"output_size": list(SIZE)},
        "architecture": {"num_classes": 6, "use_bfloat16": False},
        "resnet": {"resnet_depth": depth},
        "fpn": {"fpn_feat_dims": 16},
        "train": {"batch_size": 2, "total_steps": 2},
        "eval": {"batch_size": 2},
    })  # fmt: skip
    if kind == "mask_rcnn":
        params.override({
            "frcnn_head": {"fc_dims": 16},
            "roi_proposal": {"test_rpn_post_nms_top_k": 20},
            "roi_sampling": {"num_samples_per_image": 16},
            "mask_sampling": {"num_mask_samples_per_image": 4},
        })  # fmt: skip
    return params


def legacy_model(params, mode="predict"):
    """With every weight off its first value, as after training. The mode is built in."""
    tf_keras.backend.clear_session()
    tf_keras.utils.set_random_seed(0)
    model = legacy_models.model_generator(params)
    network, rng = model.build_model(params, mode), np.random.default_rng(0)
    for variable in network.variables:
        variable.assign_add(rng.uniform(-0.02, 0.02, variable.shape).astype(np.float32))
    return model, network


def ours_from(model_class, params, path, prefix=""):
    params.override({"train": {"checkpoint": {"path": str(path), "prefix": prefix}}})
    model = model_class(params)
    return model, model.make_restore_checkpoint_fn()(model.build_model(params, "train"))


def normalized(inputs, model):
    return normalize(inputs["images"], inputs["image_size"], model.params.architecture)


def flat(by_level, width):
    return np.concatenate(
        [np.reshape(by_level[k], (2, -1, width)) for k in sorted(by_level)], axis=1
    )


def main(*args):
    return cli.main([str(each) for each in args])


@pytest.fixture(scope="module")
def records(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("records")
    assert main("inspect", shapes, "--to_tfrecord", folder) == 0
    return folder


@pytest.mark.parametrize("kind", ["retinanet", "mask_rcnn"])
def test_a_whole_default_config_means_our_coco_recipe(kind, tmp_path, caplog):
    (tmp_path / "dump.yaml").write_text(yaml.safe_dump(factory.config_generator(kind).as_dict()))
    dumped = detection.load_params(tmp_path / "dump.yaml").flattened()
    recipe = detection.load_params(f"{kind}_r50_coco.yaml").flattened()
    differing = {key: value for key, value in dumped.items() if recipe[key] != value}
    found = {"use_tpu": True, "strategy_type": "tpu", "train.iterations_per_loop": 100}
    assert differing == found | {"architecture.num_classes": 91, "eval.eval_samples": 5000}
    assert "no effect here: eval.type, train.input_sharding" in caplog.text


@pytest.mark.parametrize(
    "override",
    [
        "train.transpose_input=true",
        "retinanet_parser.use_autoaugment=true",
        "eval.type=oln_xclass_box",
    ],
)
def test_a_feature_that_we_lack_is_refused_by_name(override):
    with pytest.raises(
        InputError, match=f"{override.split('=')[0].split('.')[1]}: .* is not supported"
    ):
        detection.load_params("retinanet_r50_coco.yaml", [override])


def test_params_override_takes_all_its_legacy_forms(tmp_path):
    tree = {"retinanet_parser": {"output_size": [64, 32]}, "eval": {"num_steps_per_eval": 7}}
    (tmp_path / "file.yaml").write_text(yaml.safe_dump(tree))
    csv = "retinanet_parser.output_size=[64,32],eval.num_steps_per_eval=7"
    for form in (json.dumps(tree), yaml.safe_dump(tree), str(tmp_path / "file.yaml"), csv):
        params = detection.load_params("retinanet_r50_coco.yaml", [form])
        assert (params.input.output_size, params.eval.every) == ((64, 32), 7)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["retinanet", "mask_rcnn"])
def test_the_legacy_command_line_trains_and_evaluates(kind, records, shapes, tmp_path, capsys):
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(legacy_params(kind).as_dict()))
    line = [
        *("train", f"--model={kind}", f"--config_file={tmp_path / 'config.yaml'}"),
        *("--strategy_type=one_device", "--num_gpus=0", f"--model_dir={tmp_path / 'run'}"),
        *(f"--training_file_pattern={records}/train-*", f"--eval_file_pattern={records}/val-*"),
        *(
            "--params_override=eval.eval_samples=2,train.iterations_per_loop=1",
            "--enable_xla=false",
        ),
    ]
    assert main(*line, "--mode=train", "--save_checkpoint_freq=1", "--log_steps=1") == 0
    assert [record["step"] for record in journal(tmp_path / "run", "train")] == [1, 2]
    assert detection.load(tmp_path / "run").class_names == [
        "disc",
        "square",
        "triangle",
        "star",
        "unused 5",
    ]
    truth = f"--params_override=eval.val_json_file={shapes / 'annotations/instances_val.json'}"
    assert main(*line, truth, "--mode=eval_once", f"--checkpoint_path={tmp_path / 'run'}") == 0
    scored = json.loads((tmp_path / "run/eval.jsonl").read_text())
    assert scored.items() <= json.loads((tmp_path / "run/metrics.json").read_text()).items()


def test_mode_eval_follows_a_run_to_its_end(shapes, tmp_path):
    settings = ["train.checkpoint_every=6", "eval={min_eval_interval: 0, eval_timeout: 200}"]
    line = ["train", "--config", "retinanet.yaml", "--mode", "eval", "--model_dir", tmp_path]
    follower = threading.Thread(target=main, args=(*line, *flags(TOY + settings)))

    class AwaitFollower(detection.Hook):
        def run(self, executor):
            follower.start()
            while follower.is_alive() and not (tmp_path / "eval.jsonl").exists():
                follower.join(0.1)

    run = detection.train(
        toy(*settings), shapes, tmp_path, hooks=[AwaitFollower(detection.Every(7))]
    )
    follower.join()
    scored = [json.loads(each) for each in (tmp_path / "eval.jsonl").read_text().splitlines()]
    assert [each["step"] for each in scored] == [6, 12]
    assert scored[-1]["AP"] == pytest.approx(run.metrics["AP"])


@pytest.mark.slow
def test_a_run_lives_in_a_bucket_and_resumes_from_it(shapes, tmp_path):
    """`ram://` is a file system that only `tf.io.gfile` can reach, as a bucket is."""
    assert main("inspect", shapes, "--to_tfrecord", "ram://data") == 0
    data = {"data": "ram://data/train-*", "val_data": "ram://data/val-*"}
    settings = [
        "train.learning_rate={type: constant, warmup_steps: 0}",
        "train.checkpoint_every=2",
        "eval.keep_best=[]",
    ]
    detection.train(toy(*settings, "train.total_steps=5"), model_dir="ram://runs/a", **data)
    run = detection.train(toy(*settings), model_dir="ram://runs/a", **data)
    assert len(tf.io.gfile.listdir("ram://runs/a/checkpoints")) == 2
    tf.io.gfile.copy(
        "ram://runs/a/model/weights.safetensors", str(tmp_path / "weights.safetensors")
    )
    detection.train(toy(*settings), model_dir=tmp_path / "local", **data)
    assert_same_weights(tmp_path, tmp_path / "local/model")
    assert detection.load(run.model_dir).class_names[0] == "disc"


@pytest.mark.parametrize("depth", [18, pytest.param(50, marks=pytest.mark.slow)])
def test_a_tensorflow_1_resnet_gives_the_legacy_features_and_freezes_alike(depth, tmp_path):
    params = legacy_params("retinanet", depth)
    _, network = legacy_model(params)
    backbone = [
        each for each in network.variables if each.name.startswith(("conv2d", "batch_norm"))
    ]
    names = [f"resnet{depth}/{each.name[:-2]}" for each in backbone]
    tf.raw_ops.SaveV2(
        prefix=str(tmp_path / "ckpt"),
        tensor_names=names,
        shape_and_slices=[""] * len(names),
        tensors=[each.numpy() for each in backbone],
    )
    params.override({"train": {"frozen_variable_prefix": base_config.RESNET_FROZEN_VAR_PREFIX}})
    model, report = ours_from(detection.RetinaNet, params, tmp_path / "ckpt", f"resnet{depth}/")
    assert len(report.restored) == len(names)

    images = normalized(batch([[], []], SIZE), model)
    features = tf_keras.Model(network.input, [network.get_layer(f"l{k}").input for k in (3, 4, 5)])
    for level, expected in enumerate(features(images), start=3):
        np.testing.assert_allclose(model.network.backbone(images)[level], expected, atol=1e-4)
    free = {
        id(each) for each in model.make_filter_trainable_variables_fn()(model.network.variables)
    }
    frozen = [each.name for each in model.network.variables if id(each) not in free]
    assert len(frozen) == 11 * 5  # conv2d to conv2d_10, each with its batch norm
    if depth == 50:
        assert {name.split("/")[1] for name in frozen} == {"stem", "stage1"}
        assert (
            legacy_names.names_of("backbone/stage1/block1/conv3/kernel:0", model.params)[0]
            == "resnet50/conv2d_7/kernel"
        )


@pytest.mark.slow
def test_a_legacy_retinanet_keeps_its_outputs_and_losses_and_becomes_a_model(records, tmp_path):
    params = legacy_params("retinanet")
    theirs, network = legacy_model(params)
    path = tf.train.Checkpoint(model=network, optimizer=network.optimizer).save(
        str(tmp_path / "ctl_step_9.ckpt")
    )
    model, report = ours_from(detection.RetinaNet, params, path)
    assert report.missing == []

    objects = [
        [(8.3, 9.1, 52.7, 46.4, 1), (36.9, 44.2, 120.6, 112.5, 2)],
        [(20.1, 30.7, 90.2, 74.9, 2)],
    ]
    inputs = batch(objects, SIZE)
    labeler = anchor.AnchorLabeler(anchor.Anchor(3, 7, 3, [1.0, 2.0, 0.5], 4.0, SIZE))
    per_image = [
        labeler.label_anchors(rows[:, :4], rows[:, 4:]) for rows in map(tf.constant, objects)
    ]
    stacked = tf.nest.map_structure(lambda *parts: tf.stack(parts), *per_image)
    labels = dict(zip(("cls_targets", "box_targets", "num_positives"), stacked, strict=True))
    for mode in ("eval", "train"):
        if mode == "train":
            theirs, network = legacy_model(params, mode)
        expected = network(normalized(inputs, model))
        outputs = model.model_outputs(inputs, mode)
        if mode == "eval":  # batch statistics of two values, as on level 7, magnify any rounding
            np.testing.assert_allclose(
                outputs["logits"], flat(expected["cls_outputs"], 6), atol=1e-4
            )
            np.testing.assert_allclose(
                outputs["deltas"], flat(expected["box_outputs"], 4), atol=1e-4
            )
        losses = model.build_loss_fn()(inputs, outputs)
        losses["total_loss"] += model.weight_decay_loss(model.network.trainable_variables)
        expected_losses = theirs.build_loss_fn()(labels, expected)
        for name, loss in losses.items():
            assert float(loss) == pytest.approx(float(expected_losses[name]), rel=1e-4), (
                mode,
                name,
            )

    (tmp_path / "config.yaml").write_text(yaml.safe_dump(params.as_dict()))
    line = [
        "train",
        "--config_file",
        tmp_path / "config.yaml",
        "--model_dir",
        tmp_path,
        "--strategy_type=off",
    ]
    assert main(*line, f"--training_file_pattern={records}/train-*") == 2  # it would start afresh
    assert main(*line, "--mode=eval_once", f"--eval_file_pattern={records}/val-*") == 0
    converted = detection.load(tmp_path / "converted").model.network
    np.testing.assert_array_equal(
        converted.head.boxes.kernel, network.get_layer("box-predict").kernel
    )


@pytest.mark.slow
def test_a_legacy_mask_rcnn_keeps_all_but_its_roi_heads(tmp_path, caplog):
    params = legacy_params("mask_rcnn")
    theirs, network = legacy_model(params)
    path = tf.train.Checkpoint(model=network).save(str(tmp_path / "ckpt"))
    model, report = ours_from(detection.MaskRCNN, params, path)
    assert {name.split("/")[0] for name in report.missing} == {"box_head", "mask_head"}
    assert "must be trained again" in caplog.text

    inputs = batch([[(8, 8, 52, 46, 1)], [(20, 30, 90, 74, 2)]], SIZE)
    images = normalized(inputs, model)
    levels = [network.get_layer(f"p{level}-bn").output for level in range(2, 7)]
    pyramid = dict(enumerate(tf_keras.Model(network.input["image"], levels)(images), start=2))
    for level, ours in model.network.neck(model.network.backbone(images)).items():
        np.testing.assert_allclose(ours, pyramid[level], atol=1e-4)
    scores, deltas = theirs._rpn_head_fn(pyramid, False)
    outputs = model.model_outputs(inputs, "predict")
    np.testing.assert_allclose(outputs["rpn_logits"], flat(scores, 1)[..., 0], atol=1e-4)
    np.testing.assert_allclose(outputs["rpn_deltas"], flat(deltas, 4), atol=1e-4)

    # The legacy decoder makes boxes a pixel wider from anchors a pixel wider, and clips a pixel
    # sooner. That moves a box little, but can change which of two survives NMS.
    anchors = anchor.Anchor(2, 6, 1, [1.0, 2.0, 0.5], 8.0, SIZE).multilevel_boxes
    expected, _ = roi_ops.ROIGenerator(params.roi_proposal)(
        deltas, scores, anchors, inputs["image_size"], False
    )
    ours, _ = propose(
        outputs["rpn_logits"],
        outputs["rpn_deltas"],
        anchor_ops.generate(model.params, SIZE),
        inputs["image_size"],
        model.params.roi_proposal,
        False,
    )
    distances = (
        np.abs(ours.numpy()[:, :, None] - expected.numpy()[:, None]).max(axis=-1).min(axis=-1)
    )
    assert (distances <= 1.5).mean() >= 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    "choice",
    [
        "{backbone: spinenet, multilevel_features: identity, max_level: 7}",
        "{backbone: mobilenet, max_level: 5, backbone_options: {filter_size_scale: 0.35}}",
    ],
)
def test_the_model_gardens_backbones_train_by_name(choice):
    params = resolved(
        "retinanet.yaml",
        f"architecture={choice}",
        "spinenet.model_id=49S",
        "input.output_size=[128, 128]",
    )
    model, inputs = detection.RetinaNet(params), batch([[(8, 8, 52, 46, 1)]] * 2, SIZE)
    first = model.network.backbone.trainable_variables[0]
    assert first.name.startswith("backbone/")
    with tf.GradientTape() as tape:
        loss = model.build_loss_fn()(inputs, model.model_outputs(inputs, "train"))["total_loss"]
    assert 0 < float(tf.norm(tape.gradient(loss, first))) < np.inf
    names = [each.name for each in model.network.variables]
    assert len(set(names)) == len(names)
    assert names == [each.name for each in detection.RetinaNet(params).network.variables]


def test_without_the_model_garden_its_backbones_say_what_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "official", None)
    with pytest.raises(InputError, match="needs tf-models-official"):
        detection.build_backbone(resolved("retinanet.yaml", "architecture.backbone=mobilenet"))

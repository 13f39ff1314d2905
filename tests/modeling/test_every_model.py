"""The cases that every detector must get through."""

import functools

import numpy as np
import pytest
import tensorflow as tf

import detection
from detection import settings
from modeling.variables import variables_by_name
from modeling.weights import model_folder
from tests.builders import batch, resolved, small

RECIPES = [
    "retinanet.yaml",
    "retinanet_dinov2.yaml",
    "retinanet_r50_coco.yaml",
    "mobile.yaml",
    "mask_rcnn.yaml",
    "faster_rcnn.yaml",
    "mask_rcnn_r50_coco.yaml",
    "detr.yaml",
    "dfine.yaml",
]
FINE_TUNING = ["retinanet.yaml", "retinanet_dinov2.yaml", "mask_rcnn.yaml", "detr.yaml"]
FINE_TUNING += ["dfine.yaml"]
OBJECTS = [[(8, 8, 32, 36, 1), (36, 44, 60, 72, 2)], [(20, 30, 50, 54, 2)]]


def build(recipe, *overrides):
    params = resolved(recipe, *overrides)
    return settings.model_class(params.type)(params)


def losses_and_gradients(model, inputs, without=()):
    with tf.GradientTape() as tape:
        losses = model.build_loss_fn()(inputs, model.model_outputs(inputs, "train"))
    trained = [x for x in model.network.trainable_variables if not x.name.startswith(without)]
    return losses, tape.gradient(losses["total_loss"], trained)


def gradient_step(model, without=(), **options):
    return tf.function(
        lambda x: losses_and_gradients(model, x, without), autograph=False, **options
    )


def detect(model, inputs):
    return model.post_processing(inputs, model.model_outputs(inputs, "predict"))[1]


def assert_finite(tensors):
    assert all(np.isfinite(tensor).all() for tensor in tf.nest.flatten(tensors))


@functools.cache
def shared_step(recipe):
    """It runs eagerly: a trace costs more than the few calls that it would serve."""
    return functools.partial(losses_and_gradients, build(recipe))


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    ("objects", "has_positives"),
    [([], False), ([(30, 30, 31, 31, 1)], True), ([(0, 0, 64, 80, 0)], False)],
    ids=["no objects", "one tiny object", "only crowds"],
)
def test_awkward_images_give_finite_losses_and_gradients(recipe, objects, has_positives):
    losses, gradients = shared_step(recipe)(batch([objects, objects]))
    assert_finite((losses, gradients))
    assert (losses.get("box_loss", losses.get("rpn_box_loss")) > 0) == has_positives


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_odd_sizes_and_every_option_of_the_layers(recipe):
    heads = ["rpn_head", "frcnn_head", "mrcnn_head"] if "rcnn" in recipe else ["retinanet_head"]
    heads = [] if recipe in ("detr.yaml", "dfine.yaml") else heads
    options = [f"{section}.use_separable_conv=true" for section in ("fpn", *heads)]
    options += [f"{head}.use_batch_norm=true" for head in heads if "rcnn" in recipe]
    size = ["input.output_size=[67, 93]", "architecture.max_level=7"]
    model = build(recipe, *size, *options, "norm_activation.activation=swish")
    inputs = batch(OBJECTS, (67, 93))
    outputs = model.model_outputs(inputs, "eval")
    assert_finite(model.build_loss_fn()(inputs, outputs))
    boxes = model.post_processing(inputs, outputs)[1]["boxes"].numpy()
    assert ((boxes >= 0) & (boxes <= [67, 93, 67, 93])).all()


@pytest.mark.parametrize("recipe", ["retinanet.yaml", "masks.yaml"])
def test_with_a_constant_normalizer_an_object_counts_alike_in_any_image(recipe):
    """Two objects give the same sum of losses in one image as in two."""
    model = detection.RetinaNet(resolved(recipe, "retinanet_loss.normalizer=20"))
    objects = [(4, 4, 28, 28, 1), (36, 52, 60, 76, 1)]
    results = []
    for shown in ([objects], [objects[:1], objects[1:]]):
        inputs = batch(shown)
        outputs = tf.nest.map_structure(tf.zeros_like, model.model_outputs(inputs, "train"))
        losses = model.build_loss_fn()(inputs, outputs)
        results.append([len(shown) * losses.get(name, 0) for name in ("box_loss", "mask_loss")])
    assert results[0][0] > 0
    np.testing.assert_allclose(*results, rtol=1e-5)


def test_the_class_shortcut_reaches_the_anchors_over_its_features_and_no_others():
    size = ["input.output_size=[67, 93]", "architecture.max_level=6"]
    model = build("retinanet.yaml", *size, "anchor.aspect_ratios=[0.5, 2]")
    inputs = batch(OBJECTS, (67, 93))
    before = model.model_outputs(inputs, "predict")["logits"]
    kernel = variables_by_name(model.network)["class_shortcut/level5/kernel:0"]
    kernel.assign(tf.ones_like(kernel) * [0, 1, 0, 1])  # both shapes' second class
    added = (model.model_outputs(inputs, "predict")["logits"] - before).numpy()

    images = detection.normalize(inputs["images"], inputs["image_size"], model.params.architecture)
    sums = model.network.backbone(images)[5].numpy().sum(axis=-1)
    expected = []
    for stride in (8, 16, 32, 64):
        rows, columns = (np.arange(0, side, stride) // 32 for side in (67, 93))
        expected.append(sums[:, rows[:, None], columns].reshape(2, -1).repeat(2, axis=1))
    assert sums.std() > 0.01
    np.testing.assert_allclose(added[..., 1], np.hstack(expected), rtol=1e-4, atol=1e-4)
    assert not added[..., 0].any()


@pytest.mark.slow
@pytest.mark.parametrize("recipe", FINE_TUNING)
def test_bfloat16_stays_close_to_float32(recipe):
    model = build(recipe, "architecture.precision=bfloat16")
    assert model.network.backbone.compute_dtype == "bfloat16"
    losses, gradients = gradient_step(model)(batch(OBJECTS))
    assert_finite((gradients, detect(model, batch(OBJECTS))))
    exact = shared_step(recipe)(batch(OBJECTS))[0]
    assert float(losses["total_loss"]) == pytest.approx(float(exact["total_loss"]), rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", FINE_TUNING)
def test_xla_compiles_the_steps_and_gives_the_same_losses(recipe):
    model = build(recipe)
    without = () if recipe.startswith("retinanet") else "backbone/"  # which the others share
    compiled, plain = (
        gradient_step(model, without, jit_compile=True)(batch(OBJECTS)),
        shared_step(recipe)(batch(OBJECTS)),
    )
    for name, loss in plain[0].items():
        assert float(compiled[0][name]) == pytest.approx(float(loss), rel=1e-3), name
    found = tf.function(lambda x: detect(model, x), jit_compile=True, autograph=False)(
        batch(OBJECTS)
    )
    np.testing.assert_allclose(found["scores"], detect(model, batch(OBJECTS))["scores"], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", FINE_TUNING)
def test_the_checks_for_users_models_pass(recipe, shapes):
    rate = "train.learning_rate={init_learning_rate: 2e-3, backbone_factor: 1}"
    quick = ["detr={dropout: 0, num_decoder_layers: 1}"] if "detr" in recipe else []
    quick.append("train.frozen_variable_prefix=backbone/(stem|stage1|embedding)/")
    assert detection.check(small(recipe, rate, *quick), shapes) == []


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [name for name in RECIPES if name not in FINE_TUNING])
def test_a_few_images_are_overfitted_and_the_saved_model_detects_the_same(recipe, tmp_path):
    model = build(
        recipe,
        "train.optimizer.type=adam",
        "train.learning_rate={type: cosine, init_learning_rate: 5e-3, warmup_steps: 5}",
        "norm_activation.batch_norm_momentum=0.8",
        "resnet.flavor=legacy",
        "train.total_steps=150",
    )
    inputs, step, optimizer = batch(OBJECTS), gradient_step(model), model.build_optimizer()
    variables = model.network.trainable_variables
    optimizer.build(variables)
    apply = tf.function(
        lambda g: optimizer.apply_gradients(zip(g, variables, strict=True)), autograph=False
    )
    for number in range(150):
        apply(step(inputs | {"seed": inputs["seed"] + number})[1])

    weights = {
        name: variable.numpy() for name, variable in variables_by_name(model.network).items()
    }
    for name, content in model_folder.files(
        weights, model.params, model_folder.Manifest({"a": 7, "b": 9})
    ).items():
        (tmp_path / name).write_bytes(content)
    predictor, before = detection.load(tmp_path), detect(model, inputs)
    for image, objects in enumerate(OBJECTS):
        found, count = predictor.predict(inputs["images"][image].numpy(), min_score=0), len(objects)
        np.testing.assert_allclose(found.scores[:count], before["scores"][image, :count], atol=1e-4)
        order = np.argsort(found.boxes[:count, 0])
        assert [found.category_ids[index] for index in order] == [(7, 9)[o[4] - 1] for o in objects]
        np.testing.assert_allclose(found.boxes[order], np.array(objects)[:, [1, 0, 3, 2]], atol=4)
        if model.params.mask_crop_size:
            painted = inputs["images"][image].numpy().max(axis=-1) == 250
            assert (found.masks[:count].any(axis=0) == painted).mean() > 0.95
        else:
            assert found.masks is None


def test_each_predicted_mask_pixel_comes_from_the_features_under_it():
    head = build("mask_rcnn.yaml", "mrcnn_head.num_convs=0").network.mask_head
    features = np.zeros((1, 1, 14, 14, 16), np.float32)
    blank = head(features, [[1]]).numpy()
    features[0, 0, 3, 10] = 1
    changed = np.argwhere(head(features, [[1]]).numpy()[0, 0] != blank[0, 0])
    assert changed.tolist() == [[6, 20], [6, 21], [7, 20], [7, 21]]

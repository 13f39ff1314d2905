"""The DINOv2 backbone: its arithmetic, its weights, and the models and exports that use it."""

import json

import numpy as np
import pytest
import tensorflow as tf
from safetensors.numpy import save_file
from scipy import special

import detection
from detection import InputError, settings
from modeling.backbones.dinov2 import Windows
from modeling.variables import variables_by_name, weights_of
from modeling.weights import model_folder
from tests.builders import SMALL_DINOV2, batch, resolved, small

RECIPE, WIDTH, HEADS, BLOCKS = "retinanet_dinov2.yaml", 12, 3, 4
FROM_CONFIG = "dinov2={hidden_size: auto, num_heads: auto, num_blocks: auto}"


def publish(folder, **config):
    """Saves random weights as `transformers` saves a `Dinov2Model`, and returns them."""
    shapes = {"embeddings.cls_token": (1, 1, WIDTH), "embeddings.mask_token": (1, WIDTH)}
    shapes["embeddings.position_embeddings"] = 1, 1370, WIDTH
    layers = {"embeddings.patch_embeddings.projection": (WIDTH, 3, 14, 14), "layernorm": (WIDTH,)}
    for block in (f"encoder.layer.{index}" for index in range(BLOCKS)):
        for name in ("attention.query", "attention.key", "attention.value", "output.dense"):
            layers[f"{block}.attention.{name}"] = WIDTH, WIDTH
        layers |= {f"{block}.mlp.fc1": (4 * WIDTH, WIDTH), f"{block}.mlp.fc2": (WIDTH, 4 * WIDTH)}
        layers |= {f"{block}.norm{number}": (WIDTH,) for number in (1, 2)}
        shapes |= {f"{block}.layer_scale{number}.lambda1": (WIDTH,) for number in (1, 2)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    rng = np.random.default_rng(0)
    arrays = {name: rng.normal(0, 0.4, shape).astype(np.float32) for name, shape in shapes.items()}
    arrays["embeddings.patch_embeddings.projection.weight"] /= 20
    save_file(arrays, folder / "model.safetensors")
    sizes = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "num_hidden_layers": BLOCKS}
    (folder / "config.json").write_text(json.dumps({"model_type": "dinov2"} | sizes | config))
    return arrays


def restored(path, *overrides):
    params = resolved(RECIPE, FROM_CONFIG, f"train.checkpoint.path={path}", *overrides)
    model = detection.RetinaNet(params)
    return model, model.make_restore_checkpoint_fn()(model.network)


def bicubic(old, new):
    """PyTorch's weights [new, old]: Keys's kernel with a = -0.75, and a repeated border."""
    weights = np.zeros((new, old))
    for row, centre in enumerate((np.arange(new) + 0.5) * old / new - 0.5):
        for tap in np.floor(centre).astype(int) + np.arange(-1, 3):
            x = abs(tap - centre)
            cubic = (1.25, -2.25, 0, 1) if x <= 1 else (-0.75, 3.75, -6, 3)
            weights[row, np.clip(tap, 0, old - 1)] += np.polyval(cubic, x)
    return weights


def slow_outputs(arrays, image, window, global_every):
    """Each block's normalised patches. Windows are a mask on the attention of all tokens."""

    def linear(x, name):
        weight = arrays[f"{name}.weight"]
        return x @ weight.reshape(len(weight), -1).T + arrays[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
        return x * arrays[f"{name}.weight"] + arrays[f"{name}.bias"]

    height, width = np.array(image.shape[:2]) // 14
    pixels = image.reshape(height, 14, width, 14, 3).transpose(0, 2, 4, 1, 3).astype(float)
    x = linear(pixels.reshape(height * width, -1), "embeddings.patch_embeddings.projection")
    positions = arrays["embeddings.position_embeddings"][0]
    resizes = bicubic(37, height), bicubic(37, width)
    x += np.einsum("ab,cd,bde->ace", *resizes, positions[1:].reshape(37, 37, -1)).reshape(x.shape)
    rows, columns = np.indices((height, width)).reshape(2, -1)
    owner = rows // window[0] * width + columns // window[1]
    first = arrays["embeddings.cls_token"][0] + positions[0]
    x = np.vstack([x, first.repeat(len(set(owner)), axis=0)])
    owner, outputs = np.concatenate([owner, np.unique(owner)]), []
    for index in range(BLOCKS):
        name = f"encoder.layer.{index}"
        y, parts = norm(x, f"{name}.norm1"), ("query", "key", "value")
        q, k, v = (linear(y, f"{name}.attention.attention.{part}") for part in parts)
        q, k, v = (values.reshape(len(x), HEADS, -1) for values in (q, k, v))
        logits = np.einsum("ihc,jhc->hij", q, k) / np.sqrt(WIDTH / HEADS)
        if (index + 1) % global_every:
            logits = np.where(owner[:, None] == owner, logits, -np.inf)
        y = np.einsum("hij,jhc->ihc", special.softmax(logits, axis=-1), v).reshape(x.shape)
        x += linear(y, f"{name}.attention.output.dense") * arrays[f"{name}.layer_scale1.lambda1"]
        y = linear(norm(x, f"{name}.norm2"), f"{name}.mlp.fc1")
        y = linear(y * special.ndtr(y), f"{name}.mlp.fc2")
        x += y * arrays[f"{name}.layer_scale2.lambda1"]
        outputs.append(norm(x, "layernorm")[: height * width].reshape(height, width, -1))
    return outputs


@pytest.mark.parametrize(
    "windows", [Windows((1, 1), (3, 5)), Windows((1, 1), (40, 2)), Windows((2, 3), (3, 2))]
)
def test_the_features_equal_those_of_a_slow_transformer(windows, tmp_path):
    arrays = publish(tmp_path)
    model, _ = restored(tmp_path)
    images = np.random.default_rng(1).normal(size=(2, *np.multiply(windows.grid, 14), 3))
    ours = model.network.backbone.block_outputs(tf.constant(images, tf.float32), windows)
    theirs = [slow_outputs(arrays, image, windows.size, global_every=2) for image in images]
    np.testing.assert_allclose(np.stack(ours, axis=1), theirs, atol=1e-4)


@pytest.mark.parametrize(
    ("grid", "longest", "counts", "size"),
    [
        ((18, 24), None, (1, 1), (18, 24)),
        ((18, 24), 20, (1, 2), (18, 12)),
        ((41, 5), 20, (3, 1), (14, 5)),
    ],
)
def test_windows_are_as_few_and_as_equal_as_possible(grid, longest, counts, size):
    assert Windows.covering(*grid, longest) == Windows(counts, size)


def test_training_has_the_features_and_the_gradients_of_prediction(tmp_path):
    """Its attention has a gradient of its own, where prediction's is automatic."""
    publish(tmp_path)
    backbone, results = restored(tmp_path)[0].network.backbone, []
    images = tf.random.stateless_normal([2, 64, 80, 3], [1, 2])
    weights = [weight for block in backbone.blocks for weight in block.weights]
    for training in (True, False):
        with tf.GradientTape() as tape:
            features = backbone(images, training=training)[4]
            loss = tf.reduce_sum(tf.sin(features))
        results.append([features, *tape.gradient(loss, weights)])
    for ours, automatic in zip(*results, strict=True):
        np.testing.assert_allclose(ours, automatic, atol=1e-4)


@pytest.mark.parametrize(("window_size", "kept"), [(5, None), (4, 4), (3, 3)])
def test_another_size_keeps_the_attention_that_was_trained(window_size, kept, tmp_path):
    """The model has 4 x 5 patches, so one window of 5 is global attention."""
    model = detection.RetinaNet(resolved(RECIPE, f"dinov2.window_size={window_size}"))
    manifest = model_folder.Manifest({"a": 1, "b": 2})
    weights = weights_of(model.network)
    for name, content in model_folder.files(weights, model.params, manifest).items():
        (tmp_path / name).write_bytes(content)
    assert detection.load(tmp_path, size=160).params.dinov2.window_size == kept


def test_a_patch_describes_the_sixteen_pixels_of_its_cell_at_any_size():
    backbone = detection.RetinaNet(resolved(RECIPE)).network.backbone
    for block in backbone.blocks:  # so that patches do not mix
        block.scale1.assign(tf.zeros_like(block.scale1))
    image = np.zeros((1, 67, 109, 3), np.float32)
    blank = backbone(image)
    image[0, 49:63, 81:95] = 1
    assert np.argwhere((backbone(image)[4] != blank[4]).numpy().any(-1)).tolist() == [[0, 3, 5]]
    sizes = {level: tuple(features.shape[1:3]) for level, features in blank.items()}
    assert sizes == {2: (17, 28), 3: (9, 14), 4: (5, 7), 5: (3, 4)}


def test_every_published_tensor_is_used_unless_the_last_blocks_are_dropped(tmp_path):
    publish(tmp_path)
    _, report = restored(tmp_path / "model.safetensors")
    assert report.unused == []
    assert {name.split("/")[1] for name in report.missing if "backbone" in name} == {"detail"}
    _, report = restored(tmp_path, "dinov2.num_blocks=3")
    assert {name.split("/")[1] for name in report.unused} == {"block3"}


@pytest.mark.parametrize(
    ("config", "override", "message"),
    [
        ({"use_swiglu_ffn": True}, "seed=0", "has use_swiglu_ffn: True"),
        ({"model_type": "dinov2_with_registers"}, "seed=0", "has model_type"),
        ({"layer_norm_eps": 1e-5}, "dinov2={hidden_size: 12, num_heads: 3, num_blocks: 4}", "eps"),
        ({}, "dinov2={hidden_size: 12, num_heads: 2, num_blocks: 4}", "need dinov2.num_heads: 3"),
        ({}, "dinov2.num_blocks=5", r"lacks .* \(backbone/block4/\).*the dinov2 settings"),
        ({}, "dinov2.hidden_size=24", "need dinov2.hidden_size: 12"),
        ({}, "train.checkpoint.path=", "size is unknown. Set dinov2.hidden_size"),
    ],
)
def test_weights_that_would_compute_something_else_are_refused(config, override, message, tmp_path):
    publish(tmp_path, **config)
    with pytest.raises(InputError, match=message):
        restored(tmp_path, override)


def test_rates_fall_with_depth_and_the_new_layers_learn_at_the_full_rate():
    rates = "{type: constant, init_learning_rate: 1, warmup_steps: 0"
    rates += ", backbone_factor: 0.1, layer_decay: 0.5}"
    sgd = "train={optimizer: {type: sgd}, gradient_clip_norm: 0}"
    model = detection.RetinaNet(resolved(RECIPE, sgd, f"train.learning_rate={rates}"))
    expected = {"embedding/bias": 0.025, "block0/fc1/bias": 0.05, "block1/fc1/bias": 0.1}
    expected["detail/quarters/bias"] = 1
    biases = [variables_by_name(model.network)[f"backbone/{name}:0"] for name in expected]
    model.build_optimizer().apply_gradients([(-tf.ones_like(bias), bias) for bias in biases])
    assert [float(bias[0]) for bias in biases] == pytest.approx([*expected.values()])


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["mask_rcnn.yaml", "faster_rcnn.yaml", "detr.yaml"])
def test_the_other_detectors_train_and_predict_on_it(recipe):
    params = resolved(recipe, "architecture.backbone=dinov2", *SMALL_DINOV2)
    model, inputs = settings.model_class(params.type)(params), batch([[(8, 8, 32, 36, 1)]])
    kernel = variables_by_name(model.network)["backbone/block0/fc1/kernel:0"]
    with tf.GradientTape() as tape:
        loss = model.build_loss_fn()(inputs, model.model_outputs(inputs, "train"))["total_loss"]
    assert 0 < tf.norm(tape.gradient(loss, kernel)) < np.inf
    predict = tf.function(lambda x: model.post_processing(x, model.model_outputs(x, "predict"))[1])
    assert np.isfinite(predict(inputs)["boxes"]).all()


@pytest.mark.slow
def test_a_run_records_the_sizes_and_its_model_is_fine_tuned_without_the_weights(shapes, tmp_path):
    publish(tmp_path)
    start = [FROM_CONFIG, "train.total_steps=1", f"train.checkpoint.path={tmp_path}"]
    start += ["train.frozen_variable_prefix=backbone/", "eval.eval_samples=1"]  # less to trace
    first = detection.train(small(RECIPE, *start), shapes, tmp_path / "first")
    (tmp_path / "config.json").unlink()
    start.append(f"train.checkpoint.path={first.model_dir}")
    second = detection.train(small(RECIPE, *start), shapes, tmp_path / "second")
    assert first.params.dinov2 == second.params.dinov2
    assert (first.params.dinov2.hidden_size, first.params.dinov2.num_blocks) == (WIDTH, BLOCKS)


@pytest.mark.slow
@pytest.mark.parametrize("format_", ["litert", "onnx"])
def test_an_export_detects_what_the_model_does(format_, shapes, tmp_path):
    publish(tmp_path)
    model, _ = restored(tmp_path, "postprocess.score_threshold=0", "architecture.max_level=5")
    weights, rng = weights_of(model.network), np.random.default_rng(0)
    for name in ("class_shortcut/level4/kernel:0", "class_shortcut/level5/kernel:0"):
        weights[name] = rng.normal(0, 5, weights[name].shape).astype(np.float32)
    (stored := tmp_path / "stored").mkdir()
    manifest = model_folder.Manifest({"a": 1, "b": 2})
    for name, content in model_folder.files(weights, model.params, manifest).items():
        (stored / name).write_bytes(content)
    path = detection.export(stored, format_, tmp_path / "file", data=shapes)
    image = rng.integers(0, 256, (64, 80, 3), np.uint8)
    expected = detection.load(stored).predict(image, min_score=0).scores[:5]
    outputs = detection.load(path).runtime.run(image[None])
    assert np.ptp(expected) > 1e-3
    np.testing.assert_allclose(outputs["scores"][0, :5], expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.hub
def test_the_published_weights_give_the_features_of_transformers():
    """The values are from `Dinov2Backbone` of transformers 5.27.1, with blocks 3, 6, 9 and 12."""
    model, _ = restored(detection.load_params(RECIPE).train.checkpoint.path)
    pixels = np.sin(np.arange(42 * 70 * 3, dtype=np.float32) ** 0.5).reshape(1, 42, 70, 3)
    ours = np.stack(model.network.backbone.block_outputs(pixels, Windows((1, 1), (3, 5))))
    theirs = [
        [-0.6372, 27.3574, -2.7436],
        [0.1893, 22.8403, -2.9984],
        [-0.9947, 13.8955, -2.029],
        [-0.1266, 1.8419, 1.3464],
    ]
    np.testing.assert_allclose(ours[:, 0, 1, 3, :3], theirs, atol=1e-3)

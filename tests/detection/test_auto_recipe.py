"""`--config auto`: what it picks from the labels, the time and the user's own settings."""

import re
from pathlib import Path

import numpy as np
import pytest

import detection
from configs import candidates, ladder, recipes
from detection import cli
from detection.data.splits import Splits
from detection.devices import hardware
from detection.training import auto_recipe, auto_settings
from detection_fields.records import Object, Record, Split
from tests.builders import SMALL_DINOV2, small_overrides

TWO_CORES, GPU = hardware.Power(1), hardware.Power(120, 80, is_accelerator=True)


def labelled(side=60, outline=None, size=(768, 1024), count=40):
    """Images with one square object each. `outline` is in sides of that square."""
    mask = outline and [[100 + side * each for each in outline]]
    objects = (Object("fish", (100, 100, 100 + side, 100 + side), mask=mask),)
    records = [Record(id_, Path(f"{id_}.jpg"), *size, objects, Path()) for id_ in range(count)]
    return Split(records, {"fish": 1})


def chosen(*overrides, train=None, val=None, power=TWO_CORES):
    train = train or labelled()
    data = Splits(train, {"val": val or train}, [])
    return auto_recipe.choose(detection.load_params("auto", overrides), data, power)


TRIANGLE, SQUARE = [0, 0, 1, 0, 0, 1], [0, 0, 1, 0, 1, 1, 0, 1]


@pytest.mark.parametrize(
    ("length", "speed", "recipe"),
    [
        ("auto", 1, "retinanet_dinov2.yaml"),
        ("30 epochs", 1, "retinanet_dinov2.yaml"),
        ("60 minutes", 1, "retinanet_dinov2.yaml"),
        ("2 minutes", 1, "retinanet.yaml"),
        ("2 minutes", 30, "retinanet_dinov2.yaml"),
    ],
)
def test_the_backbone_follows_the_time_and_the_device(length, speed, recipe):
    assert chosen(f"train.total_steps={length}", power=hardware.Power(speed)).recipe == recipe


@pytest.mark.parametrize(
    ("length", "is_told"), [("auto", False), ("5 minutes", False), ("300 epochs", True), (9, True)]
)
def test_a_length_that_is_no_time_is_told_that_the_default_budget_picks_the_model(length, is_told):
    assert ("default budget" in " ".join(chosen(f"train.total_steps={length}").reasons)) == is_told


def spending(minutes, power=TWO_CORES, *overrides):
    """The backbone's weights, the input's height, the head's width and whether block 0 trains."""
    length = f"train.total_steps={minutes} minutes" if minutes else "seed=0"
    params = chosen(length, *overrides, train=labelled(64, count=400), power=power).params
    weights = params.train.checkpoint.path.rpartition("/")[2].partition("@")[0]
    is_trained = not re.match(params.train.frozen_variable_prefix, "backbone/block0/fc1/kernel:0")
    is_trained &= params.architecture.backbone == "dinov2"
    return weights, params.input.size[0], params.retinanet_head.num_filters, is_trained


def test_each_larger_budget_buys_one_more_thing():
    assert [spending(minutes) for minutes in (5, 45, 60, 240, 700, 2400)] == [
        ("imagenet", 288, 96, False),
        ("dinov2-small", 288, 96, False),
        ("dinov2-small", 384, 96, False),
        ("dinov2-small", 384, 96, True),
        ("dinov2-small", 544, 128, True),
        ("dinov2-base", 544, 128, True),
    ]


def test_three_minutes_on_large_objects_go_to_a_resnet():
    """A small input makes DINOv2 affordable, but a ResNet makes three times its steps."""
    for speed in (1, 2):
        train, power = labelled(200, count=300), hardware.Power(speed)
        choice = chosen("train.total_steps=3 minutes", train=train, power=power)
        assert choice.recipe == "retinanet.yaml"


def test_the_time_that_level_2_takes_counts_against_a_rung():
    def width(*overrides):
        train = labelled(side=8, size=(256, 256), count=400)
        choice = chosen("train.total_steps=90 minutes", *overrides, train=train)
        return choice.params.retinanet_head.num_filters

    assert (width(), width("architecture.min_level=3")) == (96, 128)


def test_a_cpu_with_the_minutes_gets_what_a_gpu_gets_by_default():
    assert spending(20 * GPU.speed) == spending(None, GPU) != spending(None)
    assert spending(60) == spending(None)


def test_a_rung_must_fit_into_the_gpus_memory():
    assert spending(None, GPU._replace(gigabytes=8)) == ("dinov2-small", 544, 128, True)


def test_a_larger_backbone_is_not_put_under_the_users_size():
    assert spending(None, GPU, "dinov2.num_blocks=9")[0] == "dinov2-small"


@pytest.mark.parametrize("rung", ladder.RUNGS, ids=lambda rung: rung.title)
def test_every_rung_suits_every_recipe_and_sets_only_real_settings(rung):
    used = set()
    for candidate in candidates.CANDIDATES:
        if candidate.backbone == rung.backbone:
            tree = candidate.under(candidate.applicable(rung.settings))
            values = detection.load_params(tree).flattened()
            used |= {key for key, value in rung.settings.items() if values.get(key) == value}
    assert used == set(rung.settings)


@pytest.mark.parametrize(
    ("override", "patience"),
    [
        ("seed=0", 4),
        ("train.total_steps=60 minutes", 0),
        ("train.total_steps=30 epochs", 0),
        ("eval.keep_best=[]", 0),
        ("eval.every=20", 0),
    ],
)
def test_only_a_run_with_the_default_budget_ends_early(override, patience):
    assert chosen(override).params.eval.early_stopping.patience == patience


@pytest.mark.parametrize(
    ("train", "val", "kind"),
    [
        (TRIANGLE, TRIANGLE, "mask_rcnn"),
        (SQUARE, SQUARE, "retinanet"),  # as exporters write a plain box
        (TRIANGLE, None, "retinanet"),  # masks could not be scored
        (None, None, "retinanet"),
    ],
)
def test_masks_are_learnt_where_the_labels_outline_the_objects(train, val, kind):
    assert chosen(train=labelled(outline=train), val=labelled(outline=val)).params.type == kind


@pytest.mark.parametrize(("side", "size"), [(200, (288, 384)), (64, (384, 512)), (8, (544, 736))])
def test_the_input_grows_as_the_objects_shrink(side, size):
    assert chosen("train.total_steps=20 minutes", train=labelled(side)).params.input.size == size


def test_objects_that_stay_small_get_a_resnet():
    choice = chosen(train=labelled(side=16, size=(256, 256)))
    assert (choice.recipe, choice.params.input.size) == ("retinanet.yaml", (256, 256))
    assert "objects of 16 pixels are too small" in choice.reasons[1]


def test_keypoints_get_a_resnet_however_long_the_run():
    assert chosen("retinanet_head.branches=[keypoints]").recipe == "keypoints.yaml"
    asked = chosen("retinanet_head.branches=[keypoints]", "architecture.backbone=dinov2")
    assert asked.recipe == "retinanet_dinov2.yaml and keypoints.yaml"


@pytest.mark.parametrize(("side", "size"), [(400, (64, 96)), (128, (192, 256)), (60, (288, 384))])
def test_a_short_run_shrinks_the_input_as_far_as_the_objects_stay_large(side, size):
    assert chosen("train.total_steps=0.17 minutes", train=labelled(side)).params.input.size == size


@pytest.mark.parametrize(
    ("override", "recipe"),
    [
        ("resnet.resnet_depth=50", "retinanet.yaml"),
        ("architecture.backbone=resnet", "retinanet.yaml"),
        ("train.checkpoint.path=", "retinanet.yaml"),
        ("type=retinanet", "retinanet_dinov2.yaml"),
        ("retinanet_head.num_convs=3", "retinanet_dinov2.yaml"),
    ],
)
def test_the_users_settings_are_kept_and_narrow_the_choice(override, recipe):
    is_about_the_model = "retinanet" in override
    choice = chosen(override, train=labelled(outline=TRIANGLE if is_about_the_model else None))
    key, value = override.split("=")
    assert (choice.recipe, str(choice.params.flattened()[key])) == (recipe, value)


def test_a_given_size_is_kept():
    assert chosen("input.output_size=[96,128]").params.input.size == (96, 128)


def test_a_model_that_is_fine_tuned_keeps_its_architecture(trained):
    choice = chosen(f"train.checkpoint.path={trained.model_dir}", power=GPU)
    assert (choice.recipe, choice.params.resnet.resnet_depth) == ("retinanet.yaml", 10)
    assert choice.params.retinanet_head == trained.params.retinanet_head


@pytest.mark.parametrize(
    ("folder", "kind", "recipe"),
    [("weights", "dinov2", "retinanet_dinov2.yaml"), ("dinov2_rival", "resnet", "retinanet.yaml")],
)
def test_a_backbone_is_told_by_its_config_and_not_by_its_name(folder, kind, recipe, tmp_path):
    (tmp_path / folder).mkdir()
    (tmp_path / folder / "config.json").write_text(f'{{"model_type": "{kind}"}}')
    assert chosen(f"train.checkpoint.path={tmp_path / folder}").recipe == recipe


@pytest.mark.slow
@pytest.mark.hub
def test_a_detr_lends_its_backbone():
    assert chosen("train.checkpoint.path=hf://facebook/detr-resnet-50").recipe == "retinanet.yaml"


class Coarse(detection.Backbone):
    size_divisor = 128


def test_the_size_suits_a_users_backbone():
    own = f"architecture.backbone={__name__}:Coarse"
    choice = chosen(own, "train.total_steps=5 minutes", train=labelled(side=200))
    assert choice.params.input.size == (384, 384)


def test_a_run_that_recorded_no_choice_resumes_with_its_settings_on_another_machine():
    then = "input.output_size=[64,96],architecture.precision=bfloat16,train.total_steps=90"
    earlier = detection.load_params("retinanet.yaml", [then]).as_dict()
    checkpoint = {"params": earlier, "choice": None, "asked_length": "2 minutes"}
    params = auto_recipe.as_begun(detection.load_params("auto"), checkpoint, trust=False).params
    assert (params.architecture.backbone, params.input.size) == ("resnet", (64, 96))
    assert (params.architecture.precision, params.train.total_steps) == ("auto", "2 minutes")


def test_a_resumed_run_forgets_the_first_machines_flags_and_uses_up_new_minutes():
    checkpoint = {"choice": chosen("strategy_config.num_gpus=4,use_tpu=true,seed=5").tree}
    asked = detection.load_params("auto", ["train.total_steps=180 minutes"])
    params = auto_recipe.as_begun(asked, checkpoint, trust=False).params
    assert (params.strategy_config.num_gpus, params.use_tpu, params.seed) == (None, False, 5)
    assert params.eval.early_stopping.patience == 0


def test_resuming_runs_no_class_that_only_the_checkpoint_names(tmp_path):
    (tmp_path / "theirs.py").write_text("raise SystemExit")
    checkpoint = {"choice": {"type": f"{tmp_path}/theirs.py:Theirs"}}
    with pytest.raises(detection.InputError, match="runs that code"):
        auto_recipe.as_begun(detection.load_params("auto"), checkpoint, trust=False)


def test_a_recipe_may_extend_auto_and_python_may_change_it(tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: auto\nseed: 7")
    params = detection.load_params(tmp_path / "mine.yaml").replace({"input.aug_rand_vflip": True})
    data = Splits(labelled(), {"val": labelled()}, [])
    params = auto_recipe.choose(params, data, TWO_CORES).params
    assert (params.seed, params.input.aug_rand_vflip, params.asked) == (7, True, None)


def test_other_models_and_other_modes_are_refused(capsys):
    with pytest.raises(detection.InputError, match="cannot set up a detr"):
        detection.load_params("auto", ["type=detr"])
    assert cli.main(["train", "--config", "auto", "--mode", "eval_once"]) == 2
    assert "params.yaml" in capsys.readouterr().err


def test_more_cores_count_as_faster(monkeypatch):
    params, speeds = detection.load_params("auto", ["architecture.precision=float32"]), []
    for cores in (1, 2, 8):
        monkeypatch.setattr("configs.limits.available_cores", lambda cores=cores: cores)
        speeds.append(hardware.power(params).speed)
    assert speeds == [0.5, 1, 2]


@pytest.mark.slow
def test_a_run_says_its_choice_in_two_lines_and_resumes(shapes, tmp_path, caplog):
    tiny = recipes.read({}, [*small_overrides("mask_rcnn.yaml"), *SMALL_DINOV2])
    del tiny["resnet"]
    params = detection.load_params(tiny | {"extends": "auto"}, ["train.total_steps=2"])
    run = detection.train(params, shapes, tmp_path)
    assert (run.params.type, run.params.architecture.backbone) == ("mask_rcnn", "dinov2")
    (said,) = (each for each in caplog.messages if each.startswith("auto chose"))
    choice, reason = said.splitlines()
    assert "mask_rcnn_dinov2.yaml at 80 x 64" in choice
    assert "for 2 steps" in choice
    assert reason.startswith("Reason: ")
    assert detection.load_params(tmp_path / "params.yaml").asked is None
    longer = params.replace({"train.total_steps": 3})
    assert detection.train(longer, shapes, tmp_path).last_step == 3


@pytest.mark.slow
def test_the_default_budget_is_stated_and_the_run_ends_when_it_stops_improving(
    shapes, tmp_path, caplog, monkeypatch
):
    still = "train.learning_rate.init_learning_rate=0,norm_activation.batch_norm_trainable=false"
    tiny = [each for each in small_overrides("retinanet.yaml") if each != "eval.every=0"]
    params = detection.load_params("auto", [*tiny, still])
    params = params.replace({"eval.eval_samples": np.int64(2)})
    run = detection.train(params, shapes, tmp_path)
    assert "The budget is 60 minutes" in caplog.text
    assert (run.params.train.total_steps, run.last_step) == (400, 200)  # 100 epochs of 4 steps
    assert run.stop_reason == "AP did not improve in 4 evaluations"
    monkeypatch.setattr(hardware, "power", lambda *_: GPU)
    assert detection.train(params, shapes, tmp_path).params == run.params


@pytest.mark.parametrize(
    ("sizes", "override", "is_padded"),
    [
        ([(480, 640), (640, 480)], "seed=0", False),
        ([(480, 640), (470, 640)], "seed=0", True),
        ([(200, 640), (640, 200)], "seed=0", True),  # a stretch would distort too much
        ([(480, 640), (640, 480)], "input.aug_rotate_degrees=10", True),
        ([(480, 640), (640, 480)], "retinanet_head.branches=[corners]", True),
        ([(480, 640), (640, 480)], "input.keep_aspect_ratio=true", True),
    ],
)
def test_mixed_orientations_are_stretched(sizes, override, is_padded, caplog):
    train = Split([record for size in sizes for record in labelled(size=size).records], {"fish": 1})
    data = Splits(train, {"val": train}, [])
    params = detection.load_params("retinanet.yaml", [override, "architecture.num_classes=2"])
    params = auto_settings.with_data(params, data, None)
    assert params.input.keep_aspect_ratio is is_padded
    assert params.retinanet_loss.normalizer == 9  # the positives of each image's one object
    assert "stretch" not in caplog.text


@pytest.mark.parametrize("recipe", ["retinanet.yaml", "mask_rcnn.yaml"])
@pytest.mark.parametrize(("side", "largest"), [(60, 1.4), (250, 1.0)])
def test_mosaics_enlarge_only_small_objects(recipe, side, largest):
    train = labelled(side, TRIANGLE)
    params = detection.load_params(recipe, ["architecture.num_classes=2"])
    params = auto_settings.with_data(params, Splits(train, {"val": train}, []), None)
    assert params.input.aug_mosaic_scale[1] == largest

"""`detection compare`."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
from PIL import Image

import detection
from configs.data import Data
from dataloader import identity
from detection import cli
from detection.data.provenance import Provenance, Training
from detection.reporting import compare
from tests.builders import write_coco
from tests.detection.scripted import Scripted

CAT = (5, 5, 25, 25, "cat", 0.9)


def missing(rows):
    """Finds the cat in all images but these. An image's first pixel holds its row."""
    return Scripted(lambda image: [] if image[0, 0, 0] in rows else [CAT])


@pytest.fixture
def compared(tmp_path):
    def compared(*models, count=40, trained_on=(), **options):
        write_coco(tmp_path / "data/a.json", [[[5, 5, 20, 20]]] * count)
        for row in range(count):
            Image.new("RGB", (60, 40), (row, 0, 0)).save(tmp_path / f"data/{row + 1}.png")
        for number, model in enumerate(models):
            model.origin = f"<b>{number}"
        for model, provenance in zip(models, trained_on, strict=False):
            model.read_training = partial(Training, provenance, Data(), False)
        return detection.compare(models, tmp_path / "data", **options)

    return compared


def test_each_later_model_gets_a_paired_interval_and_a_verdict(compared):
    models = [missing(range(k)) for k in (20, 12, 19, 20, 30)]
    found = compared(*models)
    assert [model["AP"] for model in found["models"]] == pytest.approx(
        [0.5, 0.7, 0.525, 0.5, 0.25], abs=0.01
    )
    verdicts = [difference["verdict"] for difference in found["differences"]]
    assert verdicts == ["better", "no clear difference", "the same", "worse"]
    # The second model finds 8 more of 40, so the gain of a resampling is binomial.
    gain = found["differences"][0]
    assert (gain["AP"], gain["low"], gain["high"]) == pytest.approx((0.2, 0.075, 0.325), abs=0.03)
    assert gain["per_class"]["cat"] == {key: gain[key] for key in ("AP", "low", "high", "verdict")}
    assert gain["per_class"]["car"]["AP"] is None


def test_every_pair_is_compared_and_a_sentence_names_the_leader(compared):
    found = compared(*(missing(range(k)) for k in (20, 12, 13)))
    (last,) = found["other_differences"]
    assert (last["model"], last["against"]) == ("<b>2", "<b>1")
    assert last["AP"] == pytest.approx(-0.025, abs=0.01)
    assert compare.text(found).startswith(
        "B (<b>1) has the highest AP. It is better than A. These images cannot tell it from C.\n"
    )
    assert "C against B, on 40 images" in compare.text(found)


def test_a_few_images_give_no_verdict(compared):
    (found,) = compared(missing(range(3)), missing([]), count=3)["differences"]
    assert (found["AP"], found["verdict"]) == (pytest.approx(1), "too few images to tell")


def test_images_that_either_model_trained_on_are_left_out(compared, tmp_path, caplog):
    models = missing([]), missing([])
    compared(*models)
    files = [tmp_path / f"data/{row + 1}.png" for row in range(25)]
    trained_on = [
        Provenance(train=identity.checksums(seen), held_out=[], is_whole=True)
        for seen in (files[:10], files[5:])
    ]
    assert compared(*models, trained_on=trained_on)["images"] == 15
    assert compared(*models, trained_on=trained_on, split="train")["images"] == 40
    assert "without 25 that a model has trained on" in caplog.text


def test_the_page_shows_the_disputed_images_and_keeps_names_as_text(compared, tmp_path):
    compared(missing([3, 7]), missing([7, 9]), out=tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert [row for row in range(40) if f"<b>{row + 1}.png</b>" in page] == [3, 9]
    assert "&lt;b&gt;1" in page


def test_real_models_have_the_metrics_of_eval_and_their_differing_settings(
    trained, shapes, tmp_path, capsys
):
    other = shutil.copytree(trained.model_dir / "model", tmp_path / "other")
    settings = (other / "params.yaml").read_text()
    (other / "params.yaml").write_text(settings.replace("voting_iou: 0.6", "voting_iou: 0.9"))
    assert (
        cli.main(["compare", str(trained.model_dir), str(other), "--data", str(shapes), "--json"])
        == 0
    )
    found = json.loads(capsys.readouterr().out)
    first, second = found["models"]
    np.testing.assert_allclose(first["AP"], trained.metrics["AP"], atol=1e-6)
    assert found["differences"][0]["AP"] == pytest.approx(second["AP"] - first["AP"], abs=1e-5)
    assert found["settings"] == {"postprocess.voting_iou": [0.6, 0.9]}
    assert first["bytes"] == sum(file.stat().st_size for file in other.iterdir())
    assert "B against A, on 5 images" in compare.text(found)

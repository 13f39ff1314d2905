"""The advice names the fault that a run's detections were given, with the table's figures."""

import json

import pytest

import detection
from tests.detection.reporting.scripted import Box, cell, run_of, store, train, write_labels

CATS, DOGS = (
    [Box(name, cell(k + at)) for k in range(10)] for name, at in [("cat", 0), ("dog", 16)]
)


def changed(boxes, height=1.0, **changes):
    return [box._replace(box=[*box.box[:3], box.box[3] * height], **changes) for box in boxes]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("advice")
    write_labels(folder / "data/train", {"1.png": CATS + DOGS[:1], "2.png": CATS})
    write_labels(folder / "data/val", {"a.png": CATS + DOGS})
    return train(folder)


UNSURE, SURE = changed(DOGS, score=0.5), changed(DOGS, score=0.9)
FAULTS = {
    "box tightness": (changed(DOGS, 0.72), "AP50 is 1.000"),
    "poor box": (changed(DOGS, 0.3), "raise input.output_size"),
    "wrong class": (changed(DOGS, name="cat", score=0.9), "or merge them"),
    "duplicate": (SURE[:5] * 3 + UNSURE[5:], "nms_iou_threshold"),
    "background": (UNSURE + [Box("dog", cell(40), 0.9)] * 5, "likely labelling mistakes"),
    "no detection": (DOGS[:5], "label more"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_one_fault_is_charged_with_all_that_ap_lacks(run, show, fault):
    dogs, remedy = FAULTS[fault]
    page = show(store(run, {"a.png": CATS + dogs}))
    lacking = f"{1 - float(page.locator('#headline strong').first.inner_text()):.3f}"
    assert page.locator("#errors td:nth-child(2)").all_inner_texts()[:2] == [lacking, "0.000"]
    _, error, weakest, *_ = page.locator("#summary li").all_inner_texts()
    assert error.startswith(f"The costliest error is “{fault}”: {lacking} of the {lacking} that AP")
    assert remedy in error
    assert weakest.startswith("The weakest class is dog")


def test_merging_is_not_advised_over_a_matrix_with_no_confusion(run, show):
    faint = changed(DOGS, name="cat", score=0.1)
    page = show(store(run, {"a.png": CATS + faint}))
    assert page.locator("#confusion td").all_inner_texts()[3:6] == ["", "", "10"]
    assert page.locator("#errors tbody tr").first.locator("td").all_inner_texts()[3:] == ["10", "0"]
    assert "All its cases score under 0.4" in page.inner_text("#summary")
    assert "merge" not in page.inner_text("#summary")
    page = show(store(run, {"a.png": changed(CATS, score=0.8) + DOGS + changed(DOGS, name="cat")}))
    assert "second guesses" in page.inner_text("#summary")
    assert "merge" not in page.inner_text("#summary")


def test_a_rare_confusion_is_named_and_is_no_reason_to_merge(run, show):
    page = show(store(run, {"a.png": CATS + DOGS[1:] + changed(DOGS[:1], name="cat")}))
    assert "dog is taken for cat: 1 of its 10 objects" in page.inner_text("#summary")
    assert "merge" not in page.inner_text("#summary")


def test_one_confusion_among_few_objects_is_no_reason_to_merge(tmp_path, show):
    found = CATS + DOGS[1:2] + changed(DOGS[:1], name="cat")
    page = show(run_of(tmp_path, {"a.png": CATS + DOGS[:2]}, {"a.png": found}))
    assert "dog is taken for cat: 1 of its 2 objects" in page.inner_text("#summary")
    assert "merge" not in page.inner_text("#summary")


def test_training_longer_is_not_advised_where_the_best_model_came_early(run, show):
    folder = store(run, {"a.png": CATS + changed(DOGS, 0.72)})
    assert "Train longer, raise input.output_size" in show(folder).inner_text("#summary")
    metrics = folder / "metrics.json"
    metrics.write_text(json.dumps(json.loads(metrics.read_text()) | {"step": 1}))
    summary = show(detection.report(folder).parent).inner_text("#summary")
    assert "Raise input.output_size" in summary
    assert "came at step 1 of 3" in summary
    assert "Train longer" not in summary


def test_a_model_that_has_learnt_nothing_is_told_so_first(run, show):
    summary = show(store(run, {"a.png": changed(CATS + DOGS, 0.3)})).inner_text("#summary")
    assert summary.index("learnt next to nothing: AP50 is 0.000") < summary.index("“poor box”")


def test_swapped_classes_are_named_though_ap_is_zero(run, show):
    page = show(store(run, {"a.png": changed(CATS, name="dog") + changed(DOGS, name="cat")}))
    assert "cat is taken for dog: 10 of its 10 objects" in page.inner_text("#summary")
    assert "next to nothing" not in page.inner_text("#summary")


def test_the_printed_costs_of_a_trained_model_add_up(trained, show):
    page = show(trained.model_dir)
    costs = [*map(float, page.locator("#errors td:nth-child(2)").all_inner_texts())]
    assert sum(costs) + float(page.locator("#headline strong").first.inner_text()) == pytest.approx(
        1
    )
    per_class = {name: ap for name, ap in trained.metrics["per_class"].items() if ap is not None}
    assert f"with AP {min(per_class.values()):.3f}" in page.inner_text("#summary")


def test_a_faultless_model_gets_no_advice_and_no_worst_images(run, show):
    page = show(store(run, {"a.png": CATS + DOGS}))
    (only,) = page.locator("#summary li").all_inner_texts()
    assert "finds 100% of the objects, and 100% of its detections are right" in only
    assert page.locator("#gallery figure").count() == 0


def test_a_run_with_no_detections_gets_advice(run, show):
    page = show(store(run, {}))
    assert json.loads((run.model_dir / "predictions.json").read_text()) == []
    assert "detects nothing" in page.inner_text("#summary")
    assert "train longer" in page.inner_text("#summary")
    assert page.locator("#errors td:nth-child(2)").first.inner_text() == "1.000"
    assert page.inner_text("#gallery figcaption") == "val/a.png: 20 missed, 0 wrong"


def test_detections_that_are_all_unsure_get_advice(run, show):
    page = show(store(run, {"a.png": changed(CATS + DOGS, score=0.12)}))
    assert "The highest score is 0.12" in page.inner_text("#summary")


def test_the_guesses_of_an_unsure_model_are_no_labelling_mistakes(tmp_path, show):
    run = run_of(tmp_path, {"a.png": CATS}, {"a.png": changed(CATS + DOGS, score=0.05)})
    manifest = run / "model/model.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"min_score": 0.02}))
    page = show(detection.report(run).parent)
    assert page.inner_text("#gallery figcaption") == "val/a.png: 0 missed, 10 wrong"
    assert page.locator(".crops figure").count() == 0


def test_validation_images_with_no_objects_get_advice(tmp_path, show):
    page = show(run_of(tmp_path, {"a.png": []}, {"a.png": CATS}))
    assert "no objects to find" in page.inner_text("#summary")

"""`report.html` in a real browser: its controls, its pictures and the file that it offers."""

import csv
import itertools
import re
import shutil

import pytest

import detection
from detection import cli
from tests.builders import journal, write_coco
from tests.detection.reporting.scripted import Box, cell, run_of
from tests.detection.scripted import Scripted

NASTY = "</script><script>document.title='hacked'</script><img src=//x.invalid/a>"
RED = "rgb(255, 32, 32)"


def captions(page):
    return page.locator("#gallery figcaption").all_inner_texts()


def column(page, number):
    return page.locator(f"#classes td:nth-child({number})").all_inner_texts()


def downloaded(page):
    with page.expect_download() as download:
        page.click("#download")
    with open(download.value.path(), encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def pets(tmp_path_factory):
    """By falling score the cats are right, right, wrong, right; the dogs are right, wrong."""
    labels = {
        "a.png": [Box("cat", cell(0)), Box("cat", cell(1))],
        "b.png": [Box("cat", cell(0)), Box("dog", cell(1))],
        "faultless.png": [Box("cat", cell(0))],
    }
    found = {
        "a.png": [Box("cat", cell(0), 0.9), Box("cat", cell(9), 0.6), Box("dog", cell(20), 0.5)],
        "b.png": [Box("cat", cell(0), 0.3), Box("dog", cell(1), 0.7)],
        "faultless.png": [Box("cat", cell(0), 0.8)],
    }
    return run_of(tmp_path_factory.mktemp("pets"), labels, found)


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    """Of class k's four objects, k % 5 are found."""
    labels = {f"{n}.png": [Box(f"class {k}", cell(k)) for k in range(40)] for n in range(4)}
    found = {
        f"{n}.png": [label for k, label in enumerate(labels["0.png"]) if k % 5 > n]
        for n in range(4)
    }
    classes = [label.name for label in labels["0.png"]]
    return run_of(tmp_path_factory.mktemp("many"), labels, found, classes=classes)


@pytest.mark.parametrize("width", [1280, 360])
def test_every_run_ends_with_a_report_of_its_figures(trained, show, width):
    page = show(trained.model_dir, width)
    assert page.locator("#headline strong").first.inner_text() == f"{trained.metrics['AP']:.3f}"
    low, high = map(float, page.locator("#headline small").first.inner_text().split(" to "))
    assert low <= trained.metrics["AP"] <= high
    charts = ["Loss", "Learning rate", "Validation", "Against the threshold"]
    assert page.locator(".chart figcaption").all_inner_texts() == charts
    last = journal(trained.model_dir, "val")[-1]
    assert f"AP {last['AP']:.3f}" in page.locator(".legend").nth(2).inner_text()
    assert page.locator(".notice").count() == 0
    assert captions(page)
    assert "tensorflow 2." in page.inner_text("body")


def test_precision_and_recall_follow_the_slider_for_all_classes_and_for_each(pets, show):
    page = show(pets)
    assert page.inner_text("#at-threshold") == "precision 60.0% (3 of 5), recall 60.0% (3 of 5)"
    page.locator("#threshold").fill("0.6")  # a score that equals the threshold counts
    assert page.inner_text("#at-threshold") == "precision 75.0% (3 of 4), recall 60.0% (3 of 5)"
    assert [column(page, n) for n in (1, 5, 6)] == [
        ["cat", "dog"],
        ["66.7%", "100.0%"],
        ["50.0%", "100.0%"],
    ]
    page.locator("#class-filter").select_option(label="cat")
    page.locator("#threshold").press("End")
    assert page.inner_text("#at-threshold").endswith("(0 of 0), recall 0.0% (0 of 4)")


def test_the_threshold_for_a_wanted_precision_is_given_and_can_be_set(pets, show):
    page = show(pets)
    assert page.inner_text("#wanted-answer") == "a score of 0.61, with a recall of 60.0%."
    page.click("#use-wanted")
    assert page.inner_text("#at-threshold").startswith("precision 100.0% (3 of 3)")
    page.locator("#wanted").fill("70")
    assert page.inner_text("#wanted-answer").startswith("a score of 0.51")


def test_the_curves_give_their_values_to_the_pointer_and_the_keys(pets, show):
    page = show(pets)
    curves = page.locator("#curves svg")
    box = curves.bounding_box()
    curves.hover(position={"x": box["width"] * (52 + 320 * 0.75) / 392, "y": 50})
    figures = re.findall(r"\d\.\d+", page.inner_text("#curves .legend"))
    assert figures == ["0.75", "1.000", "0.400", "0.571"]
    curves.press("ArrowRight")
    assert page.input_value("#threshold") == "0.41"
    page.locator(".chart svg").first.press("ArrowLeft")
    assert page.locator(".legend").first.inner_text().startswith("At step 2:")


def test_the_worst_images_have_a_mistake_at_any_setting(pets, show):
    page = show(pets)
    assert captions(page) == ["val/a.png: 1 missed, 2 wrong", "val/b.png: 1 missed, 0 wrong"]
    page.locator("#threshold").fill("0.25")
    assert captions(page) == ["val/a.png: 1 missed, 2 wrong"]
    page.locator("#class-filter").select_option(label="dog")
    assert captions(page) == ["val/a.png: 0 missed, 1 wrong"]
    assert page.locator("#gallery .detections > g").count() == 1
    page.locator("#threshold").fill("0.55")
    assert captions(page) == []
    assert page.is_visible("#no-mistakes")


def test_captions_at_one_place_do_not_cover_each_other(tmp_path, show):
    found = [Box(name, cell(7), 0.9) for name in ("cat", "dog", "horse")]
    page = show(run_of(tmp_path, {"a.png": found[:1]}, {"a.png": found}))
    texts = page.locator("#gallery .detections text")
    boxes = texts.evaluate_all(
        "all => all.map(t => [t.getBBox().y, t.getBBox().x + t.getBBox().width])"
    )
    assert all(below - above > 11 for (above, _), (below, _) in itertools.pairwise(boxes))
    assert [right <= 320 for _, right in boxes] == [True] * 3


def test_a_pile_of_wrong_detections_does_not_hide_the_picture(tmp_path, show):
    pile = [Box("cat", [k, k, 280, 200], 0.9) for k in range(30)]
    page = show(run_of(tmp_path, {"a.png": [Box("cat", cell(0))]}, {"a.png": pile}))
    shapes = page.locator("#gallery .detections .mistake .shape")
    opacities = shapes.evaluate_all("all => all.map((each) => +getComputedStyle(each).fillOpacity)")
    assert len(opacities) == 30
    assert 0 < sum(opacities) < 0.3


def test_no_class_has_a_colour_near_that_of_mistakes(many, show):
    shapes = show(many).locator("#gallery figure").last.locator(".truth > g")
    drawn = shapes.evaluate_all(
        "all => all.map(g => [g.classList.length, getComputedStyle(g.lastElementChild).stroke])"
    )
    assert {colour for is_missed, colour in drawn if is_missed} == {RED}
    right = [
        [*map(int, re.findall(r"\d+", colour))] for is_missed, colour in drawn if not is_missed
    ]
    assert len(set(map(tuple, right))) == 32
    assert all(red < max(green, blue) + 30 for red, green, blue in right)


@pytest.mark.parametrize("size", [(1280, 800), (844, 390), (360, 700)])
@pytest.mark.parametrize("picture", ["#gallery .enlarge", ".crops .enlarge"])
def test_an_image_is_enlarged_in_view_by_mouse_and_keyboard(pets, show, size, picture):
    page = show(pets, *size)
    button = page.locator(picture).last
    for opening in (button.click, lambda: page.keyboard.press("Enter")):
        opening()
        box = page.locator("#enlarged").bounding_box()
        assert 0 <= box["x"] < box["x"] + box["width"] <= size[0]
        assert 0 <= box["y"] < box["y"] + box["height"] <= size[1]
        scales = [
            picture.first.evaluate("svg => svg.getScreenCTM().a")
            for picture in (button.locator("svg"), page.locator("#panels svg"))
        ]
        assert scales[1] > 1.5 * scales[0]
        assert page.evaluate("document.activeElement.closest('dialog') !== null")
        page.keyboard.press("Escape")
        assert page.is_hidden("#enlarged")
        assert button.evaluate("button => button === document.activeElement")


def test_the_arrow_keys_go_through_the_enlarged_images(pets, show):
    page = show(pets)
    page.locator("#gallery .enlarge").first.click()
    for key, name in (("ArrowRight", "b"), ("ArrowRight", "b"), ("ArrowLeft", "a")):
        page.keyboard.press(key)
        assert page.inner_text("#enlarged-caption").startswith(f"val/{name}.png")


def test_controls_and_boxes_agree_after_another_page(pets, many, show):
    page = show(pets)
    page.locator("#threshold").fill("0.25")
    page.locator("#class-filter").select_option(label="dog")
    show(many)
    for arrive in (page.go_back, page.reload):
        arrive()
        assert (page.input_value("#threshold"), page.input_value("#class-filter")) == ("0.25", "1")
        assert page.inner_text("#threshold-value") == "0.25"
        assert captions(page) == ["val/a.png: 0 missed, 1 wrong"]


def test_forty_classes_sort_by_any_column(many, show):
    page = show(many, 844)
    assert column(page, 1)[:3] == ["class 0", "class 5", "class 10"]  # the weakest first
    page.get_by_role("button", name="class", exact=True).click()
    assert column(page, 1) == [f"class {k}" for k in range(40)]
    for _ in range(2):
        page.get_by_role("button", name="recall").press("Enter")
    assert column(page, 6) == [f"{share}.0%" for share in (100, 75, 50, 25, 0) for _ in range(8)]


def test_every_likely_labelling_mistake_is_listed_by_its_path(tmp_path, show):
    names = [f"{camera}/{n}.png" for camera in ("north", "south/east") for n in range(2)]
    labels = {name: [Box("cat", cell(0)), Box("cat", cell(1))] for name in names}
    sure = [Box("cat", cell(0), 0.99), Box("dog", cell(1), 0.9), Box("dog", cell(0), 0.8)]
    unlabelled = [Box("cat", cell(k), 0.5 + k / 100) for k in range(2, 36)]
    page = show(run_of(tmp_path, labels, dict.fromkeys(names, sure + unlabelled)))
    assert page.locator(".crops figure, #more-suspects li").count() == 4 * 35
    rows = downloaded(page)
    assert len(rows) == 4 * 35  # a second guess at a found object is none
    assert {row["image"] for row in rows} == {f"val/{name}" for name in names}
    assert [*rows[0].values()][1:] == [
        *("val/labels.json", "dog", "cat", "0.9"),
        *("40.0", "0.0", "30.0", "30.0"),
    ]


def test_names_stay_text_in_the_page_and_in_the_file(tmp_path, show):
    classes = [NASTY, "=1+1", '@a,"b"', "Ärger"]
    labels = {"<img src=x>.png": [Box(NASTY, cell(0)), Box(NASTY, [9, 9, 0, 4])]}
    found = {"<img src=x>.png": [Box(name, cell(k), 0.9) for k, name in enumerate(classes[1:])]}
    page = show(run_of(tmp_path, labels, found, classes=classes), 360)
    page.locator("#gallery .enlarge").click()
    assert page.inner_text("#enlarged-caption").startswith("val/<img src=x>.png")
    page.click("#close")
    assert page.title() == "run: report"
    assert (page.locator("script").count(), page.locator("img").count()) == (2, 0)
    assert column(page, 1) == classes
    assert [(row["detected"], row["labelled"]) for row in downloaded(page)] == [
        ("'=1+1", NASTY),
        ('\'@a,"b"', ""),
        ("Ärger", ""),
    ]
    assert "no area" in page.inner_text("#problems")


def test_a_mask_run_shows_outlines_and_its_own_errors(tmp_path, show):
    labels = {"a.png": [Box("cat", [0, 0, 100, 100]), Box("cat", [200, 0, 100, 100])]}
    found = {"a.png": [Box("cat", [0, 0, 100, 100], 0.9, mask=[0, 0, 100, 72])]}
    page = show(run_of(tmp_path, labels, found, scored=("boxes", "masks")), 844)
    # One of two objects is found, and its mask is right at five of the ten thresholds.
    assert page.locator("#headline strong").all_inner_texts()[-2:] == ["0.252", "0.505"]
    costs = page.locator("#mask_errors td:nth-child(2)").all_inner_texts()
    assert costs[:3] == ["0.495", "0.253", "0.000"]
    assert "“mask tightness”: 0.253 of the 0.748 that mask AP lacks" in page.inner_text("#summary")
    outline = page.locator("#gallery .detections .shape")
    assert outline.evaluate("path => path.getBBox().height") == pytest.approx(72, abs=1)


@pytest.mark.slow
def test_a_trained_mask_model_has_a_report_of_its_figures(with_masks, show):
    page = show(with_masks.model_dir)
    assert page.locator(".notice").count() == 0
    lost = page.locator("#mask_errors td:nth-child(2)").all_inner_texts()
    assert sum(map(float, lost)) == pytest.approx(1 - with_masks.metrics["mask_AP"], abs=5e-4)


def test_a_crowded_image_is_shown_and_counted_whole(tmp_path, show):
    objects = [Box("cell", cell(k, 10)) for k in range(400)]
    labels = {"a.png": [*objects, Box("cell", [0, 200, 320, 40], crowd=True)]}
    on_the_crowd = Box("cell", [50, 210, 8, 8], 0.9)
    page = show(run_of(tmp_path, labels, {"a.png": [*objects[:350], on_the_crowd]}), 844)
    assert captions(page) == ["val/a.png: 50 missed, 0 wrong"]
    counts = [
        page.locator(f"#gallery {selector}").count()
        for selector in (".truth > g", ".crowd", "text")
    ]
    assert counts == [401, 1, 0]
    assert page.inner_text("#at-threshold").endswith("(350 of 350), recall 87.5% (350 of 400)")
    assert "The costliest error is “detection limit”" in page.inner_text("#summary")


def test_a_killed_run_has_a_report_too(trained, show, tmp_path):
    run = tmp_path / "killed"
    run.mkdir()
    shutil.copy(trained.model_dir / "params.yaml", run)
    lines = (trained.model_dir / "metrics.jsonl").read_text().splitlines()
    (run / "metrics.jsonl").write_text("\n".join([*lines[:3], lines[3][:20]]))
    detection.report(run)
    page = show(run)
    assert "It has no model yet" in page.inner_text(".notice")
    assert "20 of 60 steps" in page.inner_text("body")
    assert page.locator(".chart").count() == 2


def test_a_folder_that_is_no_run_is_refused(tmp_path):
    assert cli.main(["report", str(tmp_path)]) == 2
    assert not list(tmp_path.iterdir())


def test_choosing_a_class_far_down_keeps_the_gallery_in_view(tmp_path, show):
    labels = {f"{n}.png": [Box("cat", cell(0))] for n in range(25)} | {
        "d.png": [Box("dog", cell(1))]
    }
    page = show(run_of(tmp_path, labels, {"0.png": [Box("cat", cell(9), 0.9)]}), 844, 500)
    assert "19 of the 26 validation images, chosen from the 26" in page.inner_text("#worst")
    page.locator("#gallery figure").nth(12).scroll_into_view_if_needed()
    page.locator("#class-filter").select_option(label="dog")
    box = page.locator("#gallery figure").bounding_box()
    assert 0 < box["y"] < box["y"] + box["height"] < 500


def test_on_a_phone_the_table_of_classes_shows_its_figures_whole(many, show):
    page = show(many, 390)
    for number in (4, 5, 6):
        box = page.locator(f"#classes td:nth-child({number})").first.bounding_box()
        assert box["x"] + box["width"] <= 390 - 16


def test_a_wanted_precision_may_be_a_share(pets, show):
    page = show(pets)
    page.locator("#wanted").fill("0.95")
    assert page.inner_text("#wanted-answer") == "a score of 0.61, with a recall of 60.0%."


def test_missed_means_one_thing_and_captions_can_be_turned_off(pets, show):
    page = show(pets)
    assert "Each of the 2 missed objects" in page.inner_text(".note")
    assert "missed" not in page.inner_text("#errors") + page.inner_text("#confusion")
    assert page.locator("#gallery text").first.is_visible()
    page.locator("#controls .captions").uncheck()
    assert page.locator("#gallery text").first.is_hidden()


def test_a_labelling_mistake_shows_the_labels_their_file_and_the_whole_image(tmp_path, show):
    labels = {"a.png": [Box("cat", cell(0)), Box("cat", cell(30))]}
    page = show(run_of(tmp_path, labels, {"a.png": [Box("dog", cell(0), 0.9)]}))
    assert "labels in val/labels.json" in page.inner_text(".crops figcaption")
    assert page.locator(".crops svg:visible .label").count() == 1
    page.click(".crops .enlarge")
    page.locator("#sides").select_option(label="whole image")
    assert page.locator("#panels svg").get_attribute("viewBox") == "0 0 320 240"
    assert page.locator("#panels .label").count() == 2


def test_the_comparison_gives_its_verdict_on_a_phone_and_marks_wrong_boxes(tmp_path, show):
    write_coco(tmp_path / "data/a.json", [[[5, 5, 20, 20]]] * 8)
    right, wrong = Scripted([(5, 5, 25, 25, "cat", 0.9)]), Scripted([(35, 5, 55, 25, "cat", 0.9)])
    detection.compare([wrong, right, wrong], tmp_path / "data", out=tmp_path / "report.html")
    page = show(tmp_path, 390)
    assert "It is better than A and C." in page.inner_text("#verdict")
    for verdict in (".better", ".worse"):
        box = page.locator(verdict).first.bounding_box()
        assert box["x"] + box["width"] <= 390 - 16
    views = page.locator(".views").first.locator("figure")
    assert views.locator("figcaption").all_inner_texts()[:2] == [
        "A, from a score of 0.5: 1 missed, 1 wrong",
        "B, from a score of 0.5: 0 missed, 0 wrong",
    ]
    assert [view.locator(".detections .mistake").count() for view in views.all()] == [1, 0, 1]
    views.first.locator(".enlarge").click()
    assert page.inner_text("#enlarged-caption").startswith("A, from")

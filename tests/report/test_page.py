"""The report, in a real browser."""

import io
import shutil

import numpy as np
import pytest
from PIL import Image

from crispseg import InputError, LabelSet, evaluate, tune
from crispseg.data import Dataset
from crispseg.evaluation import compare_masks
from crispseg.report import ScoreMaps, write_report
from tests.evaluation.helpers import LABELS, create_scenes

MARKUP = ['<img src=x onerror="window.ran=1">', "</script><script>window.ran=1</script>", "\"'&{{ 7 * 7 }}"]


@pytest.fixture(scope="module")
def browser():
    sync_api = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def open_report(browser, tmp_path):
    """Open a result's report, and check that it requests no other file and raises no error."""
    page, path, errors = browser.new_page(offline=True), tmp_path / "report.html", []
    page.on("request", lambda request: request.url.startswith(("data:", path.as_uri())) or errors.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))

    def open_report(result, **options):
        write_report(path, result, **options)
        page.goto(path.as_uri())
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        return page

    yield open_report
    page.close()
    assert not errors


def create_mixed_evaluation(**options):
    """Return an evaluation in which every other image improves, and the rest get worse."""
    dataset, _ = create_scenes(**options)

    def create_masks(sample):
        masks = np.roll(sample.mask, 3, 1), sample.mask
        return dict(zip(("Old", "New"), masks[::-1] if dataset.names.index(sample.name) % 2 else masks, strict=True))

    return compare_masks(dataset, create_masks)


def test_report_starts_with_verdict_and_shows_values(open_report):
    evaluation = create_mixed_evaluation()
    page = open_report(evaluation)
    section_ids = page.locator("section").evaluate_all("all => all.map(section => section.id)")
    assert section_ids == ["verdict", "metrics", "cases", "classes", "confusion", "images", "helped", "harmed"]
    assert page.inner_text("h1") == evaluation.verdict
    sun_cells = page.locator("#classes tbody tr").nth(2).locator("td").all_inner_texts()
    assert sun_cells[1:3] == [f"{100 * row.iou[2]:.2f}" for row in (evaluation.before, evaluation.after)]
    counts = evaluation.after.confusion.counts
    first_matrix_cell = page.locator(".matrix").nth(1).locator("tbody td").first
    assert first_matrix_cell.inner_text() == f"{100 * counts[0, 0] / counts[0].sum():.0f}"
    assert page.locator("#harmed .name").all_inner_texts() == [example.name for example in evaluation.after.harmed]


def test_image_table_lists_worst_change_first_and_sorts(open_report):
    evaluation = create_mixed_evaluation()
    page = open_report(evaluation)

    def read_column(number):
        return page.locator(f"#images td:nth-child({number})").all_inner_texts()

    changes = list(map(float, read_column(4)))
    assert changes == sorted(changes)
    assert changes[0] == pytest.approx(100 * evaluation.after.harmed[0].gain, abs=0.005)
    page.get_by_role("button", name="Image").click()
    assert read_column(1) == list(evaluation.names)
    page.get_by_role("button", name="Change").dblclick()
    assert list(map(float, read_column(4))) == changes[::-1]


def test_slider_follows_mouse_and_keyboard(open_report):
    page = open_report(create_mixed_evaluation())
    slider = page.locator(".slider").first

    def capture_pixels():
        return np.asarray(Image.open(io.BytesIO(slider.screenshot())).convert("RGB"), int)

    initial_pixels, box = capture_pixels(), slider.bounding_box()
    page.mouse.click(box["x"] + 0.9 * box["width"], box["y"] + 20)
    changed_columns = np.abs(capture_pixels() - initial_pixels).max(axis=(0, 2)) > 40
    width = len(changed_columns)
    assert not changed_columns[: width * 4 // 10].any()
    assert changed_columns[width * 6 // 10 : width * 8 // 10].any()
    page.keyboard.press("Home")
    assert slider.evaluate("slider => slider.style.getPropertyValue('--split')") == "0%"


def test_names_are_escaped(open_report):
    evaluation = create_mixed_evaluation(
        labels=LabelSet(MARKUP), format_name=lambda index: f"{MARKUP[index % 3]} {index}"
    )
    page = open_report(evaluation, title=MARKUP[1])
    assert page.evaluate("window.ran") is None
    assert page.locator("#classes tbody th").all_inner_texts() == MARKUP
    assert set(page.locator("#images td:first-child").all_inner_texts()) == set(evaluation.names)
    assert all(name.rpartition(" ")[0] in MARKUP for name in page.locator(".example .name").all_inner_texts())
    assert page.locator("script").count() == 1


def test_tuning_report_shows_settings_and_fits_phone(open_report):
    dataset, probs = create_scenes()
    result = tune(dataset, probs=probs, trials=2)
    page = open_report(result, score_maps=[ScoreMaps("one", dataset[0].image, {"Network": probs[0]})])
    assert '"format": "crispseg-crf"' in page.inner_text("#settings")
    assert "Class biases alone" in page.inner_text("#verdict")
    assert page.locator("#score-maps img").count() == 4
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_volume_example_shows_most_changed_slice(open_report):
    _, image, mask = create_scenes(1)[0][0]
    dataset = Dataset.from_samples([("scan", np.stack([image[..., 0]] * 4), np.stack([mask] * 4))], LABELS)
    prediction = dataset[0].mask
    prediction[2] = np.roll(prediction[2], 2, 1)
    assert "slice 2 of axis 0" in open_report(evaluate(dataset, labels=[prediction])).inner_text("#helped")


def test_report_without_images_holds_no_pixel_data(tmp_path):
    dataset, probs = create_scenes(1)
    score_maps = [ScoreMaps("one", dataset[0].image, {"Network": probs[0]})]
    write_report(tmp_path / "report.html", create_mixed_evaluation(), score_maps=score_maps, include_images=False)
    html = (tmp_path / "report.html").read_text()
    assert "base64" not in html
    assert "scene7" in html


def test_invalid_score_maps_leave_existing_report(tmp_path):
    (path := tmp_path / "report.html").write_text("old")
    score_maps = [ScoreMaps("one", np.zeros((4, 4)), {"Net": np.zeros((2, 4, 4))})]
    with pytest.raises(InputError, match=r"must be \(3, H, W\)"):
        write_report(path, create_mixed_evaluation(), score_maps=score_maps)
    assert path.read_text() == "old"

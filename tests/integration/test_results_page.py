import pytest

from benchmarks.accuracy import page as accuracy_page
from benchmarks.bokeh import page as bokeh_page
from benchmarks.crf_fcn import page as crf_fcn_page
from benchmarks.networks import page as networks_page


@pytest.mark.parametrize(
    "page", [accuracy_page, bokeh_page, crf_fcn_page, networks_page], ids=lambda page: page.PAGE.stem
)
def test_results_page_matches_committed_measurements(page):
    assert page.PAGE.read_text(encoding="utf-8") == page.render_page()


def test_readme_accuracy_matches_committed_measurements():
    assert accuracy_page.README.read_text(encoding="utf-8") == accuracy_page.render_page(accuracy_page.README)

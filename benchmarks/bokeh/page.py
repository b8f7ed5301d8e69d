"""Render docs/bokeh-results.md from the results files."""

import json
from pathlib import Path

from benchmarks.bokeh.plan import FOLD_COUNT, VARIANT_EXPERIMENTS
from benchmarks.networks import page as networks_page
from benchmarks.reporting import RESULTS_DIRECTORY, ROOT, render_template

RESULTS = RESULTS_DIRECTORY / "bokeh.json"
PAGE = ROOT / "docs" / "bokeh-results.md"


def render_page() -> str:
    variables = {
        "results": json.loads(RESULTS.read_bytes()),
        "networks": json.loads(networks_page.RESULTS.read_bytes()),
        "experiments": VARIANT_EXPERIMENTS,
        "fold_count": FOLD_COUNT,
    }
    return render_template(Path(__file__).with_name("page.md.jinja"), variables)

"""Render docs/crf-fcn-results.md from the results file."""

import json
from pathlib import Path

from benchmarks.reporting import RESULTS_DIRECTORY, ROOT, render_template

RESULTS = RESULTS_DIRECTORY / "crf_fcn.json"
PAGE = ROOT / "docs" / "crf-fcn-results.md"


def render_page() -> str:
    return render_template(Path(__file__).with_name("page.md.jinja"), {"results": json.loads(RESULTS.read_bytes())})

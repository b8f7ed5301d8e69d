"""Render docs/network-results.md from the results file."""

import json
from pathlib import Path

from benchmarks.networks.plan import NETWORKS
from benchmarks.reporting import RESULTS_DIRECTORY, ROOT, render_template

RESULTS = RESULTS_DIRECTORY / "networks.json"
PAGE = ROOT / "docs" / "network-results.md"


def render_page() -> str:
    results = json.loads(RESULTS.read_bytes())
    networks = {name: title for name, title in NETWORKS.items() if name in results}
    variables = {
        "results": results,
        "networks": networks,
        "unmeasured": [name for name in NETWORKS if name not in results],
    }
    return render_template(Path(__file__).with_name("page.md.jinja"), variables)

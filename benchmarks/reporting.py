"""Saving measurements as JSON, and rendering results pages from them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

ROOT = Path(__file__).parents[1]
RESULTS_DIRECTORY = ROOT / "benchmarks" / "results"


def _format_signed(fraction: float) -> str:
    return f"{round(100 * fraction, 1) + 0:+.1f}"


def _format_change(difference: Mapping[str, Any]) -> str:
    """Format a serialized `Difference` in percentage points."""
    value, low, high = (difference[key] for key in ("value", "low", "high"))
    return _format_signed(value) + ("" if low is None else f" ({_format_signed(low)} to {_format_signed(high)})")


def render_template(path: Path, variables: Mapping[str, Any]) -> str:
    whitespace = {"trim_blocks": True, "lstrip_blocks": True, "keep_trailing_newline": True}
    environment = Environment(undefined=StrictUndefined, **whitespace)
    environment.filters["points"] = lambda fraction: f"{100 * fraction:.1f}"
    environment.filters["signed"] = _format_signed
    environment.filters["ms"] = lambda seconds: f"{1000 * seconds:,.0f}"
    environment.filters["change"] = _format_change
    environment.filters["interval"] = lambda ends: f" ({100 * ends[0]:.1f} to {100 * ends[1]:.1f})" if ends else ""
    return environment.from_string(path.read_text(encoding="utf-8")).render(variables)

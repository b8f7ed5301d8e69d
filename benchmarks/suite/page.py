"""Write the saved timings into the performance page and the README, between their `<!-- name -->` markers."""

import json
import os
import platform
import re
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from itertools import groupby
from pathlib import Path
from typing import Any

from benchmarks.reporting import RESULTS_DIRECTORY, ROOT
from crispseg import __version__
from crispseg.utils.atomic_write import write_atomically

RESULTS = RESULTS_DIRECTORY / "suite"

Row = dict[str, Any]

_HEADLINES = ("6 CrackForest", "6 ECSSD", "6 CamVid", "6 VOC", "2 CamVid photos, 150", "20 crops", "12 megapixels")


def record_machine(area: str) -> None:
    from llvmlite.binding import get_host_cpu_name

    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu = f"{model[1] if model else platform.machine()} ({get_host_cpu_name()})"
    libraries = ", ".join(f"{name} {version(name)}" for name in ("numba", "numpy", "torch", "pydensecrf2"))
    libraries += f", crispseg {__version__}"
    text = f"{cpu}, {os.cpu_count()} cores, {platform.system()}; Python {platform.python_version()}, {libraries}."
    (RESULTS / f"{area}.txt").write_text(text + "\n", encoding="utf-8")


def write_page() -> None:
    areas = {file.stem: json.loads(file.read_bytes()) for file in sorted(RESULTS.glob("*.json"))}
    sections = {
        area: (_format_engine_table if area == "engine" else _format_area_table)(rows) for area, rows in areas.items()
    }
    for area in areas:
        sections[area] += f"\n\nMeasured on {(RESULTS / f'{area}.txt').read_text(encoding='utf-8').strip()}"
    sections["headlines"] = _format_headline_table(areas["engine"])
    for page in (ROOT / "README.md", ROOT / "docs" / "performance.md"):
        text = re.sub(
            rf"(<!-- ({'|'.join(sections)}) -->\n).*?(<!-- end -->)",
            lambda marker: f"{marker[1]}\n{sections[marker[2]]}\n\n{marker[3]}",
            page.read_text(encoding="utf-8"),
            flags=re.DOTALL,
        )
        with write_atomically(page) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8")
    _plot_speedups(areas["engine"], ROOT / "docs" / "images" / "speed.png")


def _compute_speedup(row: Row) -> float:
    return row["baseline_seconds"] / row["seconds"]


def _format_speedup(row: Row) -> str:
    ratio = round(_compute_speedup(row), 1 if _compute_speedup(row) >= 0.5 else 2)
    return f"{ratio:g}x" if ratio < 100 else f"{ratio:,.0f}x"


def _format_duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def _format_percentage(fraction: float | None) -> str:
    return "" if fraction is None else f"{int(fraction * 1e4) / 100:g}%"


def _format_peak_memory(row: Row) -> str:
    return " / ".join(f"{row[key] / 1e6:,.0f}" for key in ("peak_bytes", "baseline_peak_bytes") if key in row)


def _format_table(headers: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    """Columns that are empty throughout are left out."""
    columns = [column for column in zip(headers, *lines, strict=True) if any(column[1:])]
    header, *body = zip(*columns, strict=True)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *body))


def _format_comparison(row: Row) -> tuple[str, ...]:
    return _format_speedup(row), _format_percentage(row["agreement"]), _format_peak_memory(row)


def _format_engine_table(rows: list[Row]) -> str:
    headers = "Input", "Preset", "crispseg", "pydensecrf", "Speedup", "Agreement", "Peak MB"
    lines = (
        (
            row["input"],
            row["feature"],
            _format_duration(row["seconds"]),
            _format_duration(row["baseline_seconds"]),
            *_format_comparison(row),
        )
        for row in rows
    )
    return _format_table(headers, lines)


def _format_area_table(rows: list[Row]) -> str:
    headers = "Job", "Input", "crispseg", "Baseline", "Baseline time", "Speedup", "Agreement", "Peak MB"
    times = (
        (_format_duration(row["seconds"]), row["baseline"], _format_duration(row["baseline_seconds"])) for row in rows
    )
    return _format_table(
        headers,
        (
            (row["feature"], row["input"], *durations, *_format_comparison(row))
            for row, durations in zip(rows, times, strict=True)
        ),
    )


def _format_headline_table(rows: list[Row]) -> str:
    groups = groupby((row for row in rows if row["input"].startswith(_HEADLINES)), lambda row: row["input"])
    lines = ((name, *(_format_speedup(row) for row in pair)) for name, pair in groups)
    return _format_table(("`refine`: speedup over pydensecrf, one thread each", "PSA preset", "DeepLab preset"), lines)


def _plot_speedups(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure  # Timed processes import this module too, and their memory is reported.

    names = list(dict.fromkeys(row["input"] for row in rows))
    figure = Figure((8, 0.42 * len(names) + 1), layout="constrained")
    axes = figure.subplots()
    for offset, preset in zip((-0.2, 0.2), dict.fromkeys(row["feature"] for row in rows), strict=True):
        preset_rows = [row for row in rows if row["feature"] == preset]
        positions = [names.index(row["input"]) + offset for row in preset_rows]
        bars = axes.barh(positions, [_compute_speedup(row) - 1 for row in preset_rows], 0.38, left=1, label=preset)
        axes.bar_label(
            bars, [_format_speedup(row) for row in preset_rows], label_type="center", color="white", fontsize=8
        )
    axes.set(xscale="log", xlim=(1, None), xlabel="Times faster than pydensecrf, one thread each")
    axes.set_xticks([1, 3, 10, 30, 100], ["1", "3", "10", "30", "100"])
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    figure.legend(loc="outside upper right", ncols=3, markerscale=0.5)
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format="png", dpi=100)

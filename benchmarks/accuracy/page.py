"""The tables of docs/accuracy.md and of the README, from the stored results."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean

from benchmarks.accuracy.sets import DESIGN_SETS, GRIDLESS_INPUTS, INPUTS, PERTURBED_INPUTS, SETS

type Results = dict[str, dict[str, dict[str, dict[str, float]]]]
"""Indexed by set, method, input and figure."""

_ROOT = Path(__file__).parents[2]
RESULTS, PAGE, README = _ROOT / "benchmarks/results/accuracy.json", _ROOT / "docs/accuracy.md", _ROOT / "README.md"
ENLARGED_INPUTS = ("DINOv2 mask", "FPN mask")
_COMPARED_METHODS = ("Default", "PAMR", "Guided filter", "DeepLab preset", "PSA preset")
_README_ROWS = {
    "DINOv2 logits": "Logits at stride 14 (DINOv2)",
    "FPN logits": "Logits at stride 4 (FPN)",
    "DINOv2 mask": "Hard mask (DINOv2)",
    "FPN mask": "Hard mask (FPN)",
    "Exact mask": "Exact mask",
}
_HELD_OUT_SETS = tuple(name for name in SETS if name not in DESIGN_SETS)


def read_results() -> Results:
    return json.loads(RESULTS.read_text(encoding="utf-8"))


def render_page(path: Path = PAGE) -> str:
    tables = _create_tables(read_results())
    return re.sub(
        rf"(<!-- ({'|'.join(tables)}) -->\n).*?(<!-- end -->)",
        lambda match: match[1] + _format_table(*tables[match[2]]) + match[3],
        path.read_text(encoding="utf-8"),
        flags=re.DOTALL,
    )


def _format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def _create_tables(results: Results) -> dict[str, tuple[list[str], list[list[str]]]]:
    def average(sets: Sequence[str], method: str, kind: str, figure: str) -> float:
        return fmean(results[name][method][kind][figure] for name in sets)

    def compute_gain(sets: Sequence[str], method: str, kind: str, figure: str = "mean_iou") -> float:
        baseline = "Input, no grid" if kind in GRIDLESS_INPUTS else "Input"
        return average(sets, method, kind, figure) - average(sets, baseline, kind, figure)

    def format_gains(sets: Sequence[str], method: str, kind: str) -> str:
        gains = (round(compute_gain(sets, method, kind, figure), 1) + 0 for figure in ("mean_iou", "trimap_iou"))
        return " / ".join(f"{gain:+.1f}" for gain in gains)

    def compare_methods(sets: Sequence[str], kind: str) -> list[str]:
        before = " / ".join(f"{average(sets, 'Input', kind, figure):.1f}" for figure in ("mean_iou", "trimap_iou"))
        default, *others = (format_gains(sets, method, kind) for method in _COMPARED_METHODS)
        return [kind, before, f"**{default}**", *others]

    def format_worst_set(method: str, kind: str) -> str:
        gain, name = min((compute_gain([name], method, kind), name) for name in SETS)
        return f"{gain:+.2f} ({name})"

    def describe_harm(kind: str) -> list[str]:
        fractions = (f"{average(SETS, method, kind, 'worse_fraction'):.1%}" for method in _COMPARED_METHODS)
        return [kind, format_worst_set("Default", kind), *fractions]

    def count_components(kind: str) -> list[str]:
        return [kind, *(f"{average(SETS, method, kind, 'components'):.1f}" for method in ("Input", *_COMPARED_METHODS))]

    groups = [([name], f"{name} (design)" if name in DESIGN_SETS else name) for name in SETS]
    groups += [(DESIGN_SETS, "**Design sets**"), (_HELD_OUT_SETS, "**Other sets**")]
    comparison_header = ["Input", "Unrefined", *_COMPARED_METHODS]
    return {
        "headline": (comparison_header, [compare_methods(SETS, kind) for kind in INPUTS]),
        "accuracy": (
            ["Input", "Unrefined", "crispseg's default", *_COMPARED_METHODS[1:-1]],
            [[title, *compare_methods(SETS, kind)[1:-1]] for kind, title in _README_ROWS.items()],
        ),
        "gridless": (
            ["Input", "Default", "Worst set"],
            [
                [kind, format_gains(SETS, "Default, no grid", kind), format_worst_set("Default, no grid", kind)]
                for kind in GRIDLESS_INPUTS
            ],
        ),
        "sets": (
            ["Set", *INPUTS],
            [[title, *(format_gains(sets, "Default", kind) for kind in INPUTS)] for sets, title in groups],
        ),
        "harm": (["Input", "Default's worst set", *_COMPARED_METHODS], list(map(describe_harm, INPUTS))),
        "components": (comparison_header, list(map(count_components, INPUTS))),
        "enlarged": (
            ["Input", "Original size", "Enlarged 4 times"],
            [
                [kind, *(format_gains(SETS, method, kind) for method in ("Default", "Default, enlarged"))]
                for kind in ENLARGED_INPUTS
            ],
        ),
        "perturbed": (comparison_header, [compare_methods(["CamVid"], kind) for kind in PERTURBED_INPUTS]),
    }

"""Time the suite's areas, and write the performance page from the results."""

import argparse
import os
import pkgutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

from benchmarks.suite.case import measure_case
from benchmarks.suite.page import RESULTS, record_machine, write_page
from crispseg.utils.atomic_write import write_json

SUITE_DIRECTORY = Path(__file__).parent
SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def list_areas() -> list[str]:
    modules = [module.name for module in pkgutil.iter_modules([str(SUITE_DIRECTORY)])]
    return [
        name
        for name in modules
        if "\ndef generate_cases(" in (SUITE_DIRECTORY / f"{name}.py").read_text(encoding="utf-8")
    ]


def time_area(area: str, name_filter: str, save: bool) -> None:
    rows = []
    for case in import_module(f"benchmarks.suite.{area}").generate_cases():
        if name_filter.lower() in f"{case.feature} {case.input}".lower():
            rows.append(row := measure_case(case))
            details = "" if row["agreement"] is None else f", {row['agreement']:.3%} agreement"
            if "peak_bytes" in row:
                details += f", {row['peak_bytes'] / 1e6:,.0f} MB against {row['baseline_peak_bytes'] / 1e6:,.0f} MB"
            milliseconds, baseline_milliseconds = 1e3 * row["seconds"], 1e3 * row["baseline_seconds"]
            timings = f"{milliseconds:.2f} ms; {case.baseline} {baseline_milliseconds:.2f} ms"
            speedup = baseline_milliseconds / milliseconds
            print(f"{case.feature}, {case.input}: {timings}; {speedup:.1f}x{details}", flush=True)
    if save and not name_filter:
        write_json(RESULTS / f"{area}.json", rows)
        record_machine(area)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("area", nargs="?", choices=list_areas(), help="by default all, each in a process of its own")
    parser.add_argument("--only", default="", help="time the cases whose name contains this, and save nothing")
    parser.add_argument("--no-save", action="store_true")
    parser.add_argument("--page", action="store_true", help="only write the page, from the saved results")
    options = parser.parse_args()
    os.environ.update(SINGLE_THREAD_ENVIRONMENT)
    if options.page:
        write_page()
        return
    if options.area:
        time_area(options.area, options.only, not options.no_save)
        return
    for area in list_areas():
        subprocess.run([sys.executable, "-m", "benchmarks.suite", area, *sys.argv[1:]], check=True)
    if not (options.no_save or options.only):
        write_page()


if __name__ == "__main__":
    main()

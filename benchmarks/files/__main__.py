"""Run one of the long checks, and save its measurements in benchmarks/results/files.json. Needs CRISPSEG_DATA."""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.files import directory, raster
from benchmarks.reporting import RESULTS_DIRECTORY
from crispseg.utils.atomic_write import write_json

RESULTS = RESULTS_DIRECTORY / "files.json"
CHECKS = {
    "directory": lambda root: directory.compare_with_baseline(root, 1000),
    "killed": lambda root: directory.measure_kill_and_resume(root, 1000),
    "growth": lambda root: raster.measure_scaling(root, [5000, 10_000, 20_000]),
    "seams": raster.measure_seams,
    "mapped": raster.measure_memory_mapped,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=CHECKS)
    parser.add_argument("--work", type=Path, help="a directory in which the rasters are kept between runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measurements = CHECKS[options.check](options.work or Path(scratch))
    print(json.dumps(measurements))
    results = json.loads(RESULTS.read_text(encoding="utf-8")) if RESULTS.exists() else {}
    write_json(RESULTS, results | {options.check: measurements})


if __name__ == "__main__":
    main()

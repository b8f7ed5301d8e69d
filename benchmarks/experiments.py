"""The command-line options and the stored measurements that the three training benchmarks share."""

import argparse
import json
import os
import platform
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from crispseg.nn.devices import disable_malloc_trimming
from crispseg.utils.atomic_write import write_json


def create_parser(description: str | None, stages: Sequence[str], out: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--stages", nargs="+", choices=stages, default=stages, help="timings must run alone")
    parser.add_argument("--data", type=Path, default=os.environ.get("CRISPSEG_DATA"), help="see docs/development.md")
    parser.add_argument("--out", type=Path, default=Path(out), help="for checkpoints and measurements")
    parser.add_argument("--factor", type=float, default=1, help="multiplies every budget; use new directories")
    parser.add_argument("--environment", help="the hardware, and any change to the data, as the page states it")
    return parser


def parse_options(parser: argparse.ArgumentParser) -> argparse.Namespace:
    options = parser.parse_args()
    if options.data is None:
        parser.error("pass --data, or set CRISPSEG_DATA")
    if options.environment is None:
        options.environment = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{platform.machine()} CPU"
    disable_malloc_trimming()
    return options


def scale_steps(steps: int, factor: float) -> int:
    return max(1, round(steps * factor))


def measure_once(options: argparse.Namespace, key: str, measure: Callable[[], Any]) -> None:
    """Store the result of `measure` in `options.out`, unless an earlier invocation stored it."""
    path = options.out / "measurements" / f"{key}.json"
    if not path.exists():
        write_json(path, {"environment": options.environment, "result": measure()})


def collect_measurements(run_directory: Path, results_path: Path) -> None:
    """Merge what `measure_once` stored into `results_path`. Measurements with other keys are retained."""
    results = json.loads(results_path.read_bytes())
    for path in sorted(run_directory.glob("measurements/*.json")):
        stored = json.loads(path.read_bytes())
        results[path.stem], results["environments"][path.stem] = stored["result"], stored["environment"]
    write_json(results_path, results)

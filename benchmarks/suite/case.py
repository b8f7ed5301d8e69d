"""One row of the performance page."""

from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Case:
    """One job, run by crispseg and by a baseline. The suite warms up and times both."""

    feature: str
    input: str
    run: Callable[[], Any]
    baseline: str
    """The name of the other tool or script."""
    run_baseline: Callable[[], Any]
    agreement: Callable[[Any, Any], float] | None = None
    """Computes the fraction of equal values in the two results."""
    warm_up: bool = True
    """False for jobs that take seconds and are timed once, such as whole processes."""
    isolated: bool = False
    """If set, `run` and `run_baseline` create the job, which runs in a new process to measure its peak memory."""


def measure_best_time(job: Callable[[], Any], warm_up: bool = True) -> tuple[float, Any]:
    """Return the minimum time in seconds of 2 to 50 runs that fit in one second, and the job's result."""
    times: list[float] = []
    while not times or (warm_up and len(times) < 50 and (sum(times[1:]) < 1 or len(times) < 2)):
        result = None  # Free the last result first, as a loop over images would.
        start_time = perf_counter()
        result = job()
        times.append(perf_counter() - start_time)
    return min(times), result


def _time_in_worker(create_job: Callable[[], Any], warm_up: bool) -> tuple[float, Any, int]:
    seconds, result = measure_best_time(create_job(), warm_up)
    # getrusage would also count the parent's memory at the time of the fork.
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return seconds, result, int(peak) * 1024


def _time_job(job: Callable[[], Any], case: Case) -> tuple[float, Any, int | None]:
    if not case.isolated:
        return *measure_best_time(job, case.warm_up), None
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_time_in_worker, job, case.warm_up).result()


def measure_case(case: Case) -> dict[str, Any]:
    (seconds, result, peak_bytes), (baseline_seconds, baseline_result, baseline_peak_bytes) = (
        _time_job(case.run, case),
        _time_job(case.run_baseline, case),
    )
    agreement = None if case.agreement is None else float(case.agreement(result, baseline_result))
    names = {"feature": case.feature, "input": case.input, "baseline": case.baseline}
    peaks = {"peak_bytes": peak_bytes, "baseline_peak_bytes": baseline_peak_bytes} if case.isolated else {}
    return {**names, "seconds": seconds, "baseline_seconds": baseline_seconds, "agreement": agreement, **peaks}


def compute_agreement(actual: Any, expected: Any) -> float:
    """Return the fraction of equal labels."""
    return float(np.mean(np.asarray(actual) == np.asarray(expected)))

"""Scaling of `refine`: two threads, ten times the pixels, and the first call. Needs CRISPSEG_DATA."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from benchmarks.suite import inputs
from benchmarks.suite.case import Case
from benchmarks.suite.engine import PRESETS, compute_min_agreement, create_job, refine_with_crispseg

FIRST_CALL = """
import numpy as np, crispseg
rng = np.random.default_rng(0)
crispseg.refine(rng.integers(0, 255, (64, 64, 3), np.uint8), logits=rng.normal(size=(11, 64, 64)), crf="deeplab")
"""


def run_in_new_process(code: str, cache: str) -> None:
    subprocess.run([sys.executable, "-c", code], check=True, env={**os.environ, "CRISPSEG_CACHE": cache})


def refine_twice(worker_count: int, *arguments: Any) -> None:
    """Two calls that share nothing show how much a second core can give on this machine."""
    with ThreadPoolExecutor(worker_count) as pool:
        list(pool.map(lambda _: refine_with_crispseg(*arguments), range(2)))


def generate_cases() -> Iterator[Case]:
    for preset, title in PRESETS.items():
        photo = partial(inputs.create_enlarged_sample, "CamVid", 1224, 1632)
        parallel, serial = (
            partial(create_job, partial(refine_with_crispseg, thread_count=n), photo, preset) for n in (2, 1)
        )
        yield Case(
            f"Two threads, {title}",
            "2 megapixels",
            parallel,
            "one thread",
            serial,
            compute_min_agreement,
            isolated=True,
        )
        parallel, serial = (
            partial(create_job, partial(refine_twice, worker_count), photo, preset) for worker_count in (2, 1)
        )
        yield Case(f"Two calls at once, {title}", "2 megapixels", parallel, "in turn", serial, isolated=True)
    for preset, title in PRESETS.items():
        sources = partial(inputs.create_mosaic, 2, 5), partial(inputs.load_samples, "CamVid", 10)
        whole, separate = (partial(create_job, refine_with_crispseg, source, preset) for source in sources)
        name = "10 CamVid photos as one"
        yield Case(f"Ten times the size, {title}", name, whole, "one by one", separate, isolated=True)
    with tempfile.TemporaryDirectory() as cache:
        # The first job fills the cache that the second finds.
        job = partial(run_in_new_process, FIRST_CALL, cache)
        yield Case("The first call ever", "a new process", job, "the next process", job, warm_up=False)

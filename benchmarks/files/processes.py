"""Running commands as a user would, in processes of their own."""

import resource
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

CRISPSEG = (sys.executable, "-m", "crispseg")
BASELINE = (sys.executable, Path(__file__).with_name("baseline.py"))


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    """Resident memory."""


def measure_command(*command: object) -> Cost:
    # A child's peak memory starts at its parent's, so the command is started from a small intermediate process.
    seconds, cpu, peak = subprocess.check_output([sys.executable, __file__, *map(str, command)]).split()
    return Cost(float(seconds), float(cpu), int(peak) * (1 if sys.platform == "darwin" else 1024))


if __name__ == "__main__":
    start_time = time.perf_counter()
    subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime, usage.ru_maxrss)

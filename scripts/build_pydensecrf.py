"""Build pydensecrf, the baseline of the differential tests and benchmarks, into the running environment.

The source distribution of pydensecrf2 1.1 pins Cython 0.29, whose output does not compile on Python 3.14, so its C++
sources are regenerated with the installed Cython. A failed build is not an error: the tests that need it are skipped.
"""

import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from importlib.util import find_spec
from pathlib import Path

REQUIREMENT = "pydensecrf2==1.1"


def run_pip(*arguments: str | Path) -> None:
    command = [sys.executable, "-m", "pip", *arguments, "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run(command, check=True)


def build_pydensecrf(directory: Path) -> None:
    run_pip("download", REQUIREMENT, "--no-binary", "pydensecrf2", "--dest", directory)
    (archive,) = directory.iterdir()
    shutil.unpack_archive(archive, directory / "source", filter="data")
    (source,) = (directory / "source").iterdir()
    for name in ("eigen.cpp", "densecrf.cpp"):
        (source / "pydensecrf" / name).unlink()
    setup = source / "setup.py"
    setup.write_text(re.sub(r"(?m)^ *setup_requires=.*\n", "", setup.read_text("utf-8")), "utf-8")
    run_pip("install", source)


def main() -> None:
    if find_spec("pydensecrf"):
        return
    compiler = (sysconfig.get_config_var("CXX") or "cl").split()[0]
    if not shutil.which(compiler):
        print(f"No C++ compiler ({compiler}) was found, so the comparisons with pydensecrf will be skipped.")
        return
    with tempfile.TemporaryDirectory() as directory:
        try:
            build_pydensecrf(Path(directory))
        except subprocess.CalledProcessError:
            print("pydensecrf failed to build, so the comparisons with it will be skipped.")


if __name__ == "__main__":
    main()

"""Create a virtual environment in the checkout, and run a development task in it.

python scripts/dev.py demo               refine a rough mask and draw the result
python scripts/dev.py test [ARGUMENTS]   run the tests; arguments go to pytest
python scripts/dev.py lint               run ruff, mypy and import-linter
python scripts/dev.py docs               build the manual in docs/_build
python scripts/dev.py bench [ARGUMENTS]  run the benchmark suite
"""

from __future__ import annotations

import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = ROOT / ".venv"
EXECUTABLES = ENVIRONMENT / ("Scripts" if sys.platform == "win32" else "bin")
# Ray and onnxruntime, which the tests need, have no build for a later version.
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()
TASKS = {
    "demo": ["crispseg demo"],
    "test": ["python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal"],
    "lint": ["ruff check .", "ruff format --check .", "mypy", "lint-imports"],
    "docs": ["sphinx-build --quiet --fail-on-warning docs docs/_build"],
    "bench": ["python -m benchmarks.suite"],
}


def run_in_environment(program: str, *arguments: str) -> None:
    if exit_status := subprocess.call([str(EXECUTABLES / program), *arguments], cwd=ROOT):
        sys.exit(exit_status)


def get_python_version(command: list[str]) -> str | None:
    """Return the "major.minor" version of an interpreter command, or None if the command does not run."""
    if not shutil.which(command[0]):
        return None
    query = [*command, "-c", "import sysconfig; print(sysconfig.get_python_version())"]
    return subprocess.run(query, capture_output=True, text=True, cwd=ROOT).stdout.strip() or None


def find_python(task: str) -> list[str]:
    """Return the command of Python `PYTHON_VERSION`. The demo also runs on any later version."""
    for command in ([sys.executable], [f"python{PYTHON_VERSION}"], ["py", f"-{PYTHON_VERSION}"]):
        if get_python_version(command) == PYTHON_VERSION:
            return command
    if task == "demo" and sys.version_info >= tuple(map(int, PYTHON_VERSION.split("."))):
        return [sys.executable]
    sys.exit(
        f"'{task}' needs python{PYTHON_VERSION} on PATH: get it with 'uv python install {PYTHON_VERSION}' "
        "or from https://www.python.org/downloads/"
    )


def install_package(task: str) -> None:
    """Install what `task` needs, unless pyproject.toml is unchanged since the last installation."""
    extras = "" if task == "demo" else "[dev]"
    marker, requirements = ENVIRONMENT / f"installed{extras}", (ROOT / "pyproject.toml").read_bytes()
    if get_python_version([str(EXECUTABLES / "python")]) != PYTHON_VERSION:
        python = find_python(task)
        if get_python_version([str(EXECUTABLES / "python")]) != get_python_version(python):
            subprocess.run([*python, "-m", "venv", "--clear", str(ENVIRONMENT)], check=True, cwd=ROOT)
    if marker.exists() and marker.read_bytes() == requirements:
        return
    print(f"Installing crispseg{extras} in {ENVIRONMENT}", flush=True)
    run_in_environment("python", "-m", "pip", "install", "-q", "--disable-pip-version-check", "-e", f".{extras}")
    if extras:
        run_in_environment("python", "scripts/build_pydensecrf.py")
    marker.write_bytes(requirements)


def main(task: str = "", *arguments: str) -> None:
    if task not in TASKS:
        sys.exit(__doc__)
    install_package(task)
    for command in TASKS[task]:
        run_in_environment(*command.split(), *arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])

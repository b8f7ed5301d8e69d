"""Interfaces of other libraries, implemented on crispseg's engine."""

import os
import sys
from importlib import import_module
from pathlib import Path

__all__ = ["install"]


def install() -> None:
    """Make `import pydensecrf` resolve to `crispseg.compat.pydensecrf`, here and in processes that start afterward.

    Call it before importing the code that uses pydensecrf: modules that have imported the original keep it.
    """
    for name in ("pydensecrf", "pydensecrf.densecrf", "pydensecrf.eigen", "pydensecrf.utils"):
        sys.modules[name] = import_module(f"{__name__}.{name}")
    # Workers of multiprocessing and joblib inherit sys.path, and other child processes inherit PYTHONPATH.
    directory = str(Path(__file__).with_name("search_path"))
    if directory not in sys.path:
        sys.path.insert(0, directory)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (directory, os.environ.get("PYTHONPATH"))))

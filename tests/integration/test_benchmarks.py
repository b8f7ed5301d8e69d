import pkgutil
from importlib import import_module

import pytest

import benchmarks

MODULES = [module.name for module in pkgutil.walk_packages(benchmarks.__path__, "benchmarks.")]


def test_benchmark_modules_import():
    pytest.importorskip("pydensecrf", reason="pydensecrf is not built")
    assert [import_module(name).__name__ for name in MODULES] == MODULES

"""Lazy imports, and the compilation notice."""

import io
import os
import subprocess
import sys

import pytest

import crispseg
from crispseg.kernels import jit


def run_python(code, **environment):
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=os.environ | environment)
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


def test_import_loads_no_heavy_dependency():
    assert (
        run_python("import sys, crispseg; print({'numpy', 'numba', 'torch', 'pydantic'} & set(sys.modules))") == "set()"
    )


def test_public_names_resolve():
    assert all(getattr(crispseg, name) is not None for name in dir(crispseg))


def test_kernels_run_without_writable_cache(tmp_path):
    (tmp_path / "file").touch()
    code = """
import numpy as np
from crispseg.kernels.jit import get_cache_directory
from crispseg.refinement import upsample_scores
print(get_cache_directory(), upsample_scores([[[0, 4]]], (1, 4)).sum())
"""
    assert run_python(code, CRISPSEG_CACHE=str(tmp_path / "file" / "cache")) == "None 8.0"


@pytest.mark.parametrize("at_terminal", [False, True])
def test_compile_notice_prints_once_and_only_to_terminal(at_terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: at_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(jit._notice, "shown", False)

    def double(x):
        return 2 * x

    double.__module__ = "crispseg.example"
    assert [jit.numba.njit(double)(x) for x in (1, 1.5)] == [2, 3]
    assert stream.getvalue().count("compiling") == at_terminal


def test_cached_kernels_load_without_importing_compiler():
    code = """
import sys
import numpy as np
import crispseg
image = np.repeat(np.arange(80)[None] // 40 * 200, 80, axis=0).astype(np.uint8)
print(crispseg.refine(image, labels=np.roll(image, 2, axis=1) > 0).labels.sum(), 'numba.np.arraymath' in sys.modules)
"""
    label_sum = run_python(code).split()[0]
    assert run_python(code) == f"{label_sum} False"

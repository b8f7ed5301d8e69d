import subprocess
import sys

THIRD_PARTY_MODULE = """
import pydensecrf.densecrf as dcrf
from pydensecrf.utils import unary_from_softmax

def get_implementation():
    return dcrf.DenseCRF2D.__module__.split(".")[0], unary_from_softmax.__module__.split(".")[0]
"""
MAIN_SCRIPT = """
import subprocess, sys
import crispseg.compat, joblib

crispseg.compat.install()
import third_party

assert joblib.Parallel(2)([joblib.delayed(third_party.get_implementation)()]) == [("crispseg", "crispseg")]
code = "import third_party; assert third_party.get_implementation() == ('crispseg', 'crispseg')"
subprocess.run([sys.executable, "-c", code], check=True)
"""


def test_install_reaches_joblib_workers_and_subprocesses(tmp_path):
    (tmp_path / "third_party.py").write_text(THIRD_PARTY_MODULE)
    (tmp_path / "main.py").write_text(MAIN_SCRIPT)
    completed = subprocess.run([sys.executable, "main.py"], cwd=tmp_path, capture_output=True, text=True)
    assert completed.returncode == 0, completed.stderr

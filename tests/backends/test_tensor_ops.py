import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from crispseg.backends.tensor import factory, triton_launch
from crispseg.backends.tensor.numba_ops import NumbaOps
from crispseg.backends.tensor.torch_ops import TorchOps
from crispseg.backends.tensor.triton_ops import TritonOps
from tests.backends.helpers import check_primitives

CPU = torch.device("cpu")


@pytest.mark.parametrize("label_count", [2, 3, 7, 11, 21, 40])
@pytest.mark.parametrize("shape", [(1, 1), (1, 37), (13, 17), (4, 5, 6)])
def test_tensor_ops_match_reference(shape, label_count):
    check_primitives(TorchOps(shape, label_count, CPU, torch.float32))
    check_primitives(NumbaOps(shape, label_count, 1))


def test_create_tensor_ops_selects_by_device_and_dtype(monkeypatch):
    def get_ops_type(device, dtype=torch.float32):
        return type(factory.create_tensor_ops((4, 4), 2, torch.device(device), dtype, 1))

    assert (get_ops_type("cpu"), get_ops_type("cpu", torch.float64), get_ops_type("mps")) == (
        NumbaOps,
        TorchOps,
        TorchOps,
    )
    for available, expected in ((True, TritonOps), (False, TorchOps)):
        monkeypatch.setattr(triton_launch, "can_run_triton", lambda device, available=available: available)
        assert get_ops_type("cuda") is expected


@pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed")
def test_gpu_tests_pass_in_triton_interpreter():
    # Triton reads TRITON_INTERPRET on import, which may have happened in this process already.
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
    ]
    environment, root = os.environ | {"TRITON_INTERPRET": "1"}, Path(__file__).parents[2]
    command += map(str, root.glob("tests/*/test_gpu.py"))
    process = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout
    assert " passed" in process.stdout

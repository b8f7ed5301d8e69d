"""The Triton kernels compile without a GPU. The interpreter accepts code that the compiler does not."""

import ast
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from crispseg import CRF, Contrast, LookAlikes, Refiner, refine
from crispseg.backends.tensor import triton_kernels
from crispseg.nn import CRFLayer
from tests.backends.helpers import create_batch
from tests.backends.simulated_device import simulate_device, unwrap_tensors

triton = pytest.importorskip("triton")


def list_kernel_names():
    modules = (ast.parse(path.read_text()) for path in Path(triton_kernels.__file__).parent.glob("*.py"))
    names = {node.name for module in modules for node in module.body if isinstance(node, ast.FunctionDef)}
    return {name for name in names if not name.startswith("_")}


def launch_every_kernel(device):
    image, logits = (tensor.to(device) for tensor in create_batch((8, 16), 21))
    layer = CRFLayer(CRF([*CRF.preset("pydensecrf").terms, LookAlikes(5, 20, 1)], 2), 21).to(device)
    with torch.no_grad():
        layer(image, logits)
    layer = CRFLayer(CRF([Contrast(radius=2).with_guide()], 2), 21).to(device)
    layer(image, logits).sum().backward()
    refine(image[0], logits=logits[0, :2], crf=CRF([Refiner(2, margin=3)]), check_alignment=False)


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles(monkeypatch, tmp_path, capability):
    target, compiled = triton.backends.compiler.GPUTarget("cuda", capability, 32), {}
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: capability, get_current_stream=lambda _: 0
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))

    def compile_kernel(device, kernel, grid, arguments, options):
        """Compile the first launch with each set of optional operands, and run nothing."""
        key = (
            kernel.__name__,
            *(argument is None or (isinstance(argument, tuple) and not argument) for argument in arguments),
        )
        if key not in compiled:
            compiled[key] = kernel.warmup(*unwrap_tensors(arguments), grid=grid, **options)

    with simulate_device(compile_kernel) as device:
        launch_every_kernel(device)
    assert {binary.name for binary in compiled.values() if binary.asm["cubin"]} == list_kernel_names()
    assert not any("fma" in binary.asm["ptx"] for binary in compiled.values() if binary.name == "find_simplices")
    if capability >= 90:  # The fused step needs no shared memory, and each atomic addition takes 4 channels.
        steps = [binary for binary in compiled.values() if binary.name == "run_step"]
        assert not any(binary.metadata.shared for binary in steps)
        assert any("add.v4.f32" in binary.asm["ptx"] for binary in steps)

"""The kernels' LLVM IR is portable: it names no target-specific intrinsic, and LLVM compiles it for 64-bit ARM."""

import re
from pathlib import Path

import numpy as np
import pytest
from llvmlite import binding

import crispseg
from crispseg.kernels import jit

TRIPLE = "aarch64-unknown-linux-gnu"
KERNEL_DIRECTORY = Path(jit.__file__).parent


def test_kernel_sources_name_no_target_specific_intrinsic():
    sources = {path.name: path.read_text(encoding="utf-8") for path in KERNEL_DIRECTORY.glob("*.py")}
    assert [
        name for name, source in sources.items() if re.search(r"llvm\.(x86|aarch64)|\.asm\(|InlineAsm", source)
    ] == []


@pytest.mark.parametrize("crf", ["deeplab", None])
def test_kernels_compile_for_aarch64(monkeypatch, crf):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    try:
        target = binding.Target.from_triple(TRIPLE)
    except RuntimeError:
        pytest.skip("llvmlite was built without the AArch64 target")
    # A kernel that is loaded from the disk cache has no IR.
    dispatchers = {}

    def get_dispatcher(kernel, variant):
        return dispatchers.setdefault((kernel, variant), kernel._create_dispatcher(variant))

    monkeypatch.setattr(jit, "get_cache_directory", lambda: None)
    monkeypatch.setattr(jit.Kernel, "__getitem__", get_dispatcher)
    is_right = np.tile(np.arange(160) >= 80, (128, 1))
    logits = np.stack([0.5 * (np.arange(160) - 83) * sign + 0 * is_right for sign in (-1, 1)])
    crispseg.refine(np.dstack([200 * is_right] * 3).astype(np.uint8), logits=logits[:, ::4, ::4], crf=crf, threads=1)

    machine, assembly = target.create_target_machine(opt=1), ""
    for dispatcher in dispatchers.values():
        for source in dispatcher.inspect_llvm().values():
            # The x86 code generator has rewritten the atomic decrement in Numba's reference counting.
            module = binding.parse_assembly(source.replace("@llvm.x86.atomic.", "@atomic."))
            module.triple, module.data_layout = TRIPLE, str(machine.target_data)
            assembly += machine.emit_assembly(module)
    assert re.search(r"fmla\s+v\d+\.4s", assembly), "expected NEON multiply-add instructions"

"""The Triton kernels compile to good code for every supported card. None needs to be present."""

import json
import os
import subprocess
import sys

import pytest
from support import ROOT


@pytest.mark.parametrize(
    "capability", [80, 90, *(pytest.param(other, marks=pytest.mark.exhaustive) for other in (89, 120))]
)
def test_kernels_compile(capability):
    pytest.importorskip("triton")
    environment = os.environ | {
        "TRITON_INTERPRET": "0",
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, ROOT / "tests" / "codegen.py", str(capability)]
    found = json.loads(subprocess.check_output(command, env=environment))

    names = {kernel["name"] for kernel in found["auto"]}
    assert names - {"conv_tma_kernel"} == {
        "conv_kernel",
        "depthwise_kernel",
        "gate_kernel",
        "max_pool_kernel",
        "pointwise_kernel",
    }
    assert ("conv_tma_kernel" in names) == (capability == 90)
    for kernel in found["auto"] + found["fp32"]:
        assert kernel["spilled"] == 0, kernel
        assert kernel["shared"] <= found["shared_memory"], kernel
        assert kernel["driver_scratch"] == 0, "a launch that allocates cannot be captured"
        assert kernel["dependent"] == (capability == 90), kernel
        if kernel["dependent"]:
            order = ["griddepcontrol.wait", "griddepcontrol.launch_dependents"]
            assert kernel["opening"] == (order[::-1] if kernel["name"] == "gate_kernel" else order), kernel
    for kernel in found["auto"]:
        if kernel["name"].startswith("conv"):
            assert kernel["mma"] == ["wgmma.mma_async" if capability == 90 else "mma.sync"], kernel
            assert kernel["async_copies"], kernel
            assert kernel["bulk_copies"] == (kernel["name"] == "conv_tma_kernel"), kernel
            assert kernel["operands_in_registers"] == (kernel["gated"] and capability == 90), kernel
        one_channel_operand = "one" in kernel["constants"].get("STEPS", [])
        assert one_channel_operand or kernel["gated"] or kernel["narrow_loads"] == 0, kernel
    assert found["fp32"]
    assert not any(kernel["mma"] for kernel in found["fp32"]), "tensor cores would round FP32 to TF32"
    assert found["sizes_that_compiled"] == []
    (one_for_all_rectangles,) = found["rectangles"]
    assert "b16" not in one_for_all_rectangles["stores"]

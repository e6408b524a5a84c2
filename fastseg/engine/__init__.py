"""One plan, made real: its memory, its launches and, on a GPU, its CUDA graph."""

import torch

from fastseg.engine.base import Engine
from fastseg.engine.cuda import CudaEngine
from fastseg.engine.selfcheck import KernelFailure
from fastseg.plan import Plan

__all__ = ["CudaEngine", "Engine", "KernelFailure", "build"]


def build(plan: Plan, checked: bool) -> Engine:
    """Raises KernelFailure if a kernel cannot be trusted on this card."""
    if plan.target.device.type != "cuda":
        return Engine(plan, checked)
    with torch.cuda.device(plan.target.device):
        return CudaEngine(plan, checked)

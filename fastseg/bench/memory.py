"""Memory as the driver or the C library counts it, since ONNX Runtime and TensorRT allocate outside torch."""

import ctypes
import gc
import re
from collections.abc import Callable
from pathlib import Path

import torch


class _Mallinfo(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    ]


def in_use(device: torch.device) -> int | None:
    """The bytes that are allocated now, or None if this system does not say."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        # The unused parts of torch's segments are anyone's, except in the pool of a CUDA graph.
        return (
            total
            - free
            - sum(
                segment["total_size"] - segment["allocated_size"]
                for segment in torch.cuda.memory_snapshot()
                if segment["device"] == device.index and tuple(segment["segment_pool_id"]) == (0, 0)
            )
        )
    try:
        mallinfo = ctypes.CDLL(None).mallinfo2
    except AttributeError:
        return None
    mallinfo.restype = _Mallinfo
    heap = mallinfo()
    return heap.uordblks + heap.hblkhd


def during(call: Callable[[], object], device: torch.device) -> int | None:
    """The most bytes that a call takes on top of those in use."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    try:
        ctypes.CDLL(None).malloc_trim(0)  # so that the call finds no free page that is resident already
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = _peak_resident()
    except (AttributeError, OSError):
        return None
    call()
    return max(_peak_resident() - before, 0)


def process_status(name: str) -> int:
    """One of Linux's figures for this process. Sizes are in KiB."""
    return int(re.findall(rf"^{name}:\s*(\d+)", Path("/proc/self/status").read_text(), re.MULTILINE)[0])


def _peak_resident() -> int:
    return 1024 * process_status("VmHWM")

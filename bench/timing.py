"""One way to time every contender."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

T = TypeVar("T")
CLIP = Path(__file__).parent.parent / "examples" / "street" / "street.mp4"


def measure(benchmark: Any, run: Callable[[], T], group: str, contender: str) -> T:
    """The wall time of a call and, on a GPU, a synchronise. The first call builds, and is not timed."""
    on_gpu = torch.cuda.is_available()

    def call() -> T:
        result = run()
        if on_gpu:
            torch.cuda.synchronize()
        return result

    benchmark.group, benchmark.extra_info["contender"] = group, contender
    for _ in range(10 if on_gpu else 1):
        call()
    return benchmark(call)

"""What the scripts on large images and on evaluation share: two models, and the cost of a call."""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import nn

from fastseg.models.loading import load_model

HERE = Path(__file__).resolve().parent
STREET = HERE.parent / "examples" / "street"


def example() -> nn.Module:
    return load_model(str(STREET / "pan"))[0]


def cheap() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.Upsample(scale_factor=4, mode="bilinear"))


def seconds(work: Callable[[], object], repeats: int = 1) -> np.ndarray:
    """The least wall time and CPU time."""
    times = []
    for _ in range(repeats):
        wall, cpu = time.perf_counter(), time.process_time()
        work()
        times.append((time.perf_counter() - wall, time.process_time() - cpu))
    return np.min(times, 0)

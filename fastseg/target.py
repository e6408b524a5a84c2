"""What a plan is made for. Nothing below the engine asks a live device anything."""

import importlib.util
import os
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from fastseg.arrays import refuse_second_context
from fastseg.errors import InputError, one_line
from fastseg.extension import native


@dataclass(frozen=True)
class Card:
    name: str
    capability: int  # 90 for sm_90
    multiprocessors: int
    shared_memory: int  # the most that one block can have, in bytes


@dataclass
class Trust:
    """What this process has found out about the kernels on one card."""

    passed: set[Hashable] = field(default_factory=set)  # configurations that agreed with the reference
    failed: dict[tuple[str, type], str] = field(default_factory=dict)  # by backend and op, with the cause


_TRUST: defaultdict[Card, Trust] = defaultdict(Trust)


@dataclass(frozen=True)
class Target:
    """A card with the CPU as its device runs the GPU plan in Triton's interpreter."""

    device: torch.device
    card: Card | None = None
    triton_problem: str | None = None  # why the Triton kernels cannot run here
    cuda_problem: str | None = None  # why the CUDA C++ kernels cannot
    hopper: bool = False  # whether the Hopper convolution runs here
    tensorrt_problem: str | None = "TensorRT needs a GPU"  # why it cannot run here
    trust: Trust = field(default_factory=Trust, compare=False, repr=False)

    @staticmethod
    def of(wanted: str | int | torch.device) -> "Target":
        try:
            device = torch.device(wanted)
        except (RuntimeError, TypeError) as error:
            raise InputError(f"{wanted!r} is not a device: {one_line(error)}") from error
        if device.type == "cpu":
            return Target(torch.device("cpu"))
        if device.type != "cuda":
            raise InputError(f"fastseg runs on 'cpu' and 'cuda', not on '{device}'")
        if (device.index or 0) >= torch.cuda.device_count() or not torch.cuda.is_available():
            raise InputError(f"the device '{device}' is not available; `fastseg doctor` says why")
        refuse_second_context()
        index = torch.cuda.current_device() if device.index is None else device.index
        with torch.cuda.device(index):
            found = torch.cuda.get_device_properties(index)
            cuda_problem = native.gpu_problem(index) or None
        capability = 10 * found.major + found.minor
        shared_memory = found.shared_memory_per_block_optin  # type: ignore[attr-defined]
        card = Card(found.name, capability, found.multi_processor_count, shared_memory)
        hopper = capability == 90 and not cuda_problem and os.environ.get("FASTSEG_HOPPER") != "0"
        device = torch.device("cuda", index)
        return Target(
            device, card, _triton_problem(card), cuda_problem, hopper, _tensorrt_problem(), _TRUST[card]
        )

    def pitch(self, channels: int) -> int:
        """How far apart the pixels of an activation lie. GPU kernels move whole vectors of 4 or 8."""
        if self.card is None:
            return channels
        return 4 if channels <= 4 else channels + -channels % 8

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process asks its own card, and starts without this one's trust."""
        if self.device.type == "cuda":
            return Target.of, (self.device,)
        return Target, (self.device, self.card, self.triton_problem, self.cuda_problem, self.hopper)

    def __str__(self) -> str:
        return f"{self.device} ({self.card.name})" if self.card else str(self.device)


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def _triton_problem(card: Card) -> str | None:
    if card.capability < 80:
        return f"the Triton kernels need sm_80 or later, and this card is sm_{card.capability}"
    return None if importlib.util.find_spec("triton") else "Triton is not installed (pip install triton)"


def _tensorrt_problem() -> str | None:
    if os.environ.get("FASTSEG_TENSORRT") == "0":
        return "FASTSEG_TENSORRT=0 turns TensorRT off"
    for name in ("tensorrt", "onnx", "onnxscript"):
        if not importlib.util.find_spec(name):
            return f"{name} is not installed; fastseg's `tensorrt` extra brings it"
    return None

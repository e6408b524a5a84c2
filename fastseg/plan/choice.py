"""Which backend runs a node."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from fastseg.backends import (
    Backend,
    CpuBackend,
    CpuInt8Backend,
    CpuLayerBackend,
    HopperBackend,
    LayerBackend,
    NativeBackend,
    PyramidBackend,
    RoundingBackend,
    TensorRtBackend,
    Timed,
    TorchBackend,
)
from fastseg.ir import Node, describe, ops
from fastseg.target import Target
from fastseg.weights import Weights


class Choice(NamedTuple):
    backend: Backend
    fallback: str | None = None  # why it is PyTorch, or why it stands in for a kernel that failed


@dataclass(frozen=True)
class Policy:
    """Where one model's nodes go."""

    backend: str = "auto"
    declined: dict[str, str] = field(default_factory=dict)  # why TensorRT failed on layers


class Backends:
    def __init__(
        self,
        target: Target,
        dtype: torch.dtype,
        weights: Weights,
        timed: Timed,
        policy: Policy,
    ) -> None:
        kinds: list[type[Backend]] = [NativeBackend]
        if target.card is None:
            kinds += (
                [CpuLayerBackend, CpuBackend, CpuInt8Backend] if dtype == torch.float32 else [RoundingBackend]
            )
        else:
            kinds.append(LayerBackend)
            kinds += (
                [PyramidBackend, HopperBackend]
                if target.hopper and dtype == torch.float16
                else [PyramidBackend]
            )
            if target.triton_problem is None:
                from fastseg.backends.depthwise import DepthwiseBackend
                from fastseg.backends.gpu import TritonBackend
                from fastseg.backends.tma import TmaBackend

                kinds = [DepthwiseBackend, *kinds, TmaBackend, TritonBackend]
        # Dependent launch pays only beside the Hopper kernel.
        chained = HopperBackend in kinds and (HopperBackend.name, ops.Conv) not in target.trust.failed
        self._own = [kind(target, dtype, weights, timed, chained) for kind in kinds]
        self._pytorch = TorchBackend(target, dtype, weights)
        self._tensorrt = (
            None
            if target.tensorrt_problem
            else TensorRtBackend(target, dtype, weights, declined=policy.declined)
        )
        self._target, self._policy = target, policy
        self.failures: dict[str, str] = {}  # the cause of each that a choice passed over, and the first layer

    def place(self, node: Node) -> Choice:
        """Before regions are formed: our own kernels, then TensorRT, then PyTorch."""
        if isinstance(node.op, NativeBackend.handles) or getattr(node.op, "whole_model", False):
            return self.choose(node)
        choice = Choice(self._pytorch) if self._policy.backend == "tensorrt" else self.choose(node)
        if choice.backend is not self._pytorch or self._tensorrt is None:
            return choice
        if refusal := self.tensorrt_refusal(node):
            return Choice(self._pytorch, ", and ".join(filter(None, (choice.fallback, refusal))))
        return Choice(self._tensorrt, choice.fallback)

    def tensorrt_refusal(self, node: Node) -> str | None:
        if node.has_int8:
            return "TensorRT is given no INT8 layers"
        return self._tensorrt.refusal(node) if self._tensorrt else self._target.tensorrt_problem

    def choose(self, node: Node) -> Choice:
        """The first that has a kernel for the node, and has not failed on this card."""
        if isinstance(node.op, ops.Region):
            return Choice(
                self._tensorrt if self._tensorrt and node.op.backend == "tensorrt" else self._pytorch
            )
        if isinstance(node.op, ops.Foreign):
            return Choice(self._pytorch, node.op.reason)
        if isinstance(node.op, ops.Reshape):
            return Choice(self._pytorch, "no kernel for a reshape that no dense layer follows")
        failure = refusal = None
        for backend in self._own:
            if node.has_int8 and not backend.takes_int8(node):
                continue
            if isinstance(node.op, backend.handles) and not (refusal := backend.refusal(node)):
                if not (cause := self._target.trust.failed.get((backend.name, type(node.op)))):
                    return Choice(backend, failure)
                failure = cause
                self.failures.setdefault(cause, node.name)
        ours = isinstance(node.op, NativeBackend.handles)
        cause = failure or (None if ours else self._target.triton_problem) or refusal
        return Choice(self._pytorch, cause or f"no kernel for {describe(node)}")

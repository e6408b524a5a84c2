"""Which backend runs a node."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from fastseg.backends import (
    Backend,
    CpuBackend,
    CpuLayerBackend,
    HopperBackend,
    LayerBackend,
    NativeBackend,
    PyramidBackend,
    TorchBackend,
)
from fastseg.ir import Node, ops
from fastseg.target import Target
from fastseg.weights import Weights


class Choice(NamedTuple):
    backend: Backend
    fallback: str | None = None  # why it is PyTorch, or why it stands in for a kernel that failed


class Backends:
    def __init__(
        self, target: Target, dtype: torch.dtype, weights: Weights, timed: Mapping[str, Sequence[int]]
    ) -> None:
        kinds: list[type[Backend]] = [NativeBackend]
        if target.card or dtype == torch.float32:
            kinds.append(LayerBackend if target.card else CpuLayerBackend)
        if target.card is None:
            kinds.append(CpuBackend)
        else:
            kinds += (
                [PyramidBackend, HopperBackend]
                if target.hopper and dtype == torch.float16
                else [PyramidBackend]
            )
            if target.triton_problem is None:
                from fastseg.backends.gpu import TritonBackend
                from fastseg.backends.tma import TmaBackend

                kinds += [TmaBackend, TritonBackend]
        # Dependent launch pays only beside the Hopper kernel.
        chained = HopperBackend in kinds and (HopperBackend.name, ops.Conv) not in target.trust.failed
        self._own = [kind(target, dtype, weights, timed, chained) for kind in kinds]
        self._pytorch = TorchBackend(target, dtype, weights)
        self._target = target
        self.failures: dict[str, str] = {}  # the cause of each that a choice passed over, and the first layer

    def choose(self, node: Node) -> Choice:
        """The first that has a kernel for the node, and has not failed on this card."""
        if isinstance(node.op, ops.Foreign):
            return Choice(self._pytorch, node.op.reason)
        if isinstance(node.op, ops.Reshape):
            return Choice(self._pytorch, "no kernel for a reshape that no dense layer follows")
        failure = refusal = None
        for backend in self._own:
            if isinstance(node.op, backend.handles) and not (refusal := backend.refusal(node)):
                if not (cause := self._target.trust.failed.get((backend.name, type(node.op)))):
                    return Choice(backend, failure)
                failure = cause
                self.failures.setdefault(cause, node.name)
        ours = isinstance(node.op, NativeBackend.handles)
        return Choice(self._pytorch, failure or (None if ours else self._target.triton_problem) or refusal)

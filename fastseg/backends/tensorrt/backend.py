"""Builds or loads a region's engine, checks it, and says which layers to take away if that fails."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from fastseg.backends.base import Buffer, Launch, Memory
from fastseg.backends.pytorch import TorchBackend
from fastseg.backends.tensorrt import library, store
from fastseg.backends.tensorrt.execution import Execution
from fastseg.backends.tensorrt.export import Part, Port
from fastseg.ir import Graph, Node, describe, ops
from fastseg.ir.parts import cut_out, with_tensors
from fastseg.weights import Weights

# Of an output's largest value. A region may be a whole network, over which rounding adds up.
TOLERANCE = {torch.float16: 3e-2, torch.float32: 1e-3}
HALF_STEP = 2**-23
# What the parser is known to lack, by a part of the name of our op or of ATen's.
_LACKS = {
    "unpool": "unpooling",
    "winners": "pool indices",
    "_with_indices": "pool indices",
    "antialiased": "antialiased resize",
    "2d_aa.": "antialiased resize",
}


class Declined(Exception):
    """TensorRT failed on some layers. That says nothing of others."""

    def __init__(self, causes: dict[str, str]) -> None:
        super().__init__(*set(causes.values()))
        self.causes = causes


@dataclass(frozen=True, eq=False)
class TensorRtBackend(TorchBackend):
    declined: Mapping[str, str] = field(default_factory=dict)  # the causes of each `Declined` so far

    name = "tensorrt"

    def refusal(self, node: Node) -> str | None:
        work = "antialiased" if getattr(node.op, "antialias", False) else describe(node)
        if lacks := next((what for name, what in _LACKS.items() if name in work), None):
            return f"TensorRT has no {lacks}"
        if not self.declined:
            return None
        return self.declined.get(self._kind(node)) or self.declined.get(self._one(node))

    def build(self, node: Node, memory: Memory) -> Launch:
        inputs = [memory.buffers[x] for x in node.inputs]
        part = Part(_graph(node), self.dtype, _ports(inputs), _ports(memory.results))
        try:
            return Execution(part, self.target.card, inputs, memory.results, memory.overflow)
        except library.Unreadable as failure:
            kinds = {self._kind(x): x for x in _layers(node) if not isinstance(x.op, ops.Reshape)}
            causes = self._offenders(list(kinds.values())) if len(kinds) > 1 else {}
            raise Declined(causes) if causes else self.declining(node, str(failure)) from failure
        except library.Failure as failure:
            raise self.declining(node, str(failure)) from failure

    def prepare(self, launches: Iterable[Execution]) -> None:
        """An engine's regions run one after another, so they share a workspace."""
        regions = list(launches)
        size = max(region.context.workspace_bytes for region in regions)
        workspace = torch.empty(max(size, 1), dtype=torch.uint8, device=self.target.device)
        for region in regions:
            region.use(workspace)

    def check(self, node: Node, launch: Any, memory: Memory) -> None:
        """Runs the region on what its inputs hold. An engine from the disk that is wrong is built again."""
        wanted = [Buffer(torch.empty_like(out.data), out.channels) for out in memory.results]
        pytorch = TorchBackend(self.target, self.dtype, Weights())
        pytorch.build(node, replace(memory, results=tuple(wanted), overflow=None))()
        try:
            while fault := self._fault(launch, memory.results, wanted):
                store.forget(launch.path)
                if not launch.from_disk:
                    raise self.declining(node, fault)
                launch.rebuild()
        except library.Failure as failure:
            raise self.declining(node, str(failure)) from failure

    def declining(self, node: Node, cause: str) -> Declined:
        """For a whole region."""
        return Declined(dict.fromkeys(map(self._one, _layers(node)), f"TensorRT {cause}"))

    def _fault(self, launch: Launch, outputs: Sequence[Buffer], wanted: Sequence[Buffer]) -> str | None:
        for out in outputs:
            out.data.fill_(torch.nan)
        try:
            launch()
        except library.Failure as failure:
            return str(failure)
        for out, expected in zip(outputs, wanted, strict=True):
            error, largest = _error(out.data.float(), expected.data.float())
            if not error <= TOLERANCE[self.dtype] * largest + HALF_STEP:
                return f"is wrong on this card, by {error:.3g} on values of up to {largest:.3g}"
        return None

    def _offenders(self, layers: list[Node]) -> dict[str, str]:
        """Why TensorRT cannot read each kind of layer that it cannot read alone. Found by halving."""
        graph, sources = cut_out(layers, layers)
        inputs, outputs = (
            [Port((x.shape.n, *x.shape.hw, x.shape.c), self.dtype) for x in side]
            for side in (sources, layers)
        )
        try:
            library.parse(Part(graph, self.dtype, inputs, outputs))
        except library.Unreadable as failure:
            if len(layers) == 1:
                return {self._kind(layers[0]): f"TensorRT {failure}"}
            middle = len(layers) // 2
            return self._offenders(layers[:middle]) | self._offenders(layers[middle:])
        return {}

    def _kind(self, node: Node) -> str:
        """Equal for nodes that differ in their weights alone, as a transformer's blocks do."""
        calls = with_tensors(node.op, lambda x: x.shape) if isinstance(node.op, ops.Foreign) else ""
        return f"{self.layer(node)} {calls}"

    def _one(self, node: Node) -> str:
        return f"{node.name} {self._kind(node)}"


def _graph(node: Node) -> Graph:
    assert isinstance(node.op, ops.Region)
    return node.op.graph


def _layers(node: Node) -> list[Node]:
    return [layer for layer in _graph(node).nodes if layer.inputs]


def _ports(buffers: Iterable[Buffer]) -> list[Port]:
    return [Port(tuple(buffer.data.shape), buffer.data.dtype) for buffer in buffers]


def _error(actual: Tensor, expected: Tensor) -> tuple[float, float]:
    """Where the model itself makes no number of the noise, TensorRT need not either."""
    known = expected.isfinite()
    return float((actual - expected).where(known, 0).abs().max()), float(expected.where(known, 0).abs().max())

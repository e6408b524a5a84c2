"""Decides which backend runs each node, and where each value lives."""

import math
from dataclasses import dataclass, replace

import torch

from fastseg import passes
from fastseg.backends import Backend, CpuBackend, NativeBackend, TorchBackend
from fastseg.errors import InputError
from fastseg.ir import Graph, Node, Shape, ops
from fastseg.plan import arena
from fastseg.target import Target
from fastseg.weights import Weights

# Kernels index with 32-bit integers, and compute some indices a tile past the end.
MAX_ELEMENTS = 2**31 - 2**24
MAX_SIDE = 2**20


@dataclass(frozen=True)
class Layout:
    """A contiguous N x H x W x pitch tensor."""

    shape: tuple[int, int, int, int]
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Task:
    node: Node
    backend: Backend
    fallback: str | None  # why it runs in PyTorch, if it does
    offset: int  # of its result in the arena
    scratch: slice


@dataclass(frozen=True)
class Plan:
    graph: Graph
    target: Target
    dtype: torch.dtype
    tasks: tuple[Task, ...]
    layouts: dict[Node, Layout]
    arena_bytes: int


def plan(graph: Graph, target: Target, dtype: torch.dtype, weights: Weights) -> Plan:
    pytorch = TorchBackend(target, dtype, weights)
    own = _own_backends(target, dtype, weights)
    graph = passes.specialise(graph, lambda node: _choose(node, own, pytorch)[0] is not pytorch)
    graph = _with_input_as(graph, dtype)
    layouts = {node: _layout(node, target, dtype) for node in graph.nodes}
    nodes = [node for node in graph.nodes if node.inputs]
    choices = [_choose(node, own, pytorch) for node in nodes]

    last_read = {source: i for i, node in enumerate(nodes) for source in node.sources}
    last_read |= dict.fromkeys(graph.outputs, len(nodes))
    scratch = [backend.scratch_bytes(node) for node, (backend, _) in zip(nodes, choices, strict=True)]
    blocks = [arena.Block(layouts[node].size, i, last_read[node]) for i, node in enumerate(nodes)]
    offsets, size = arena.place(blocks + [arena.Block(wanted, i, i) for i, wanted in enumerate(scratch)])
    spare = offsets[len(nodes) :]
    tasks = (
        Task(node, *choices[i], offsets[i], slice(spare[i], spare[i] + scratch[i]))
        for i, node in enumerate(nodes)
    )
    return Plan(graph, target, dtype, tuple(tasks), layouts, size)


def _own_backends(target: Target, dtype: torch.dtype, weights: Weights) -> list[Backend]:
    backends: list[Backend] = [NativeBackend(target, dtype, weights)]
    if target.card is None:
        backends.append(CpuBackend(target, dtype, weights))
    elif target.triton_problem is None:
        from fastseg.backends.gpu import TritonBackend
        from fastseg.backends.tma import TmaBackend

        backends.append(TmaBackend(target, dtype, weights))
        backends.append(TritonBackend(target, dtype, weights))
    return backends


def _choose(node: Node, own: list[Backend], pytorch: Backend) -> tuple[Backend, str | None]:
    if isinstance(node.op, ops.Foreign):
        return pytorch, node.op.reason
    if isinstance(node.op, ops.Flatten):
        return pytorch, "no kernel for a flatten that no dense layer follows"
    refusal = pytorch.target.triton_problem
    for backend in own:
        if isinstance(node.op, backend.handles) and not (refusal := backend.refusal(node)):
            return backend, None
    return pytorch, refusal


def _with_input_as(graph: Graph, dtype: torch.dtype) -> Graph:
    """An FP32 input is narrowed by a launch of its own, so that the narrowing is checked like any other."""
    source = graph.input
    if source.op != ops.Input(torch.float32) or dtype == torch.float32:
        return graph
    return graph.map(
        lambda node: replace(node, op=ops.Identity(), inputs=(node,)) if node is source else node
    )


def _layout(node: Node, target: Target, dtype: torch.dtype) -> Layout:
    match node.op:
        case ops.Input() | ops.Mask():
            dtype = node.op.dtype
        case ops.Constant():
            dtype = torch.float32
    n, c, h, w = node.shape
    pitch = target.pitch(c) if dtype.is_floating_point else c
    check_size(node.name, node.unpooled._replace(c=pitch))
    return Layout((n, h, w, pitch), dtype)


def check_size(name: str, shape: Shape) -> None:
    if math.prod(shape) > MAX_ELEMENTS or max(shape.hw) > MAX_SIDE:
        raise InputError(
            f"the input is too large: {name} would be {shape}, and a value can have at most {MAX_ELEMENTS:,} "
            f"elements and sides of {MAX_SIDE:,}; use a smaller batch, or Preprocess(size=...) or --size"
        )

"""Decides what is launched, and where each value lives."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import cast

import torch

from fastseg import passes
from fastseg.backends import Backend, Timed
from fastseg.errors import InputError
from fastseg.ir import Graph, Node, Shape, ops
from fastseg.plan import arena, regions
from fastseg.plan.choice import Backends, Policy
from fastseg.plan.slices import Slice, arrange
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
    fallback: str | None  # why a slower backend runs it, if one does
    scratch: slice  # of the arena
    cells: Node | None  # a second value that the launch writes
    settled: bool  # whether what it convolves is complete before the launch ahead of it is
    results: tuple[Node, ...]  # a region's outputs


@dataclass(frozen=True)
class Plan:
    graph: Graph
    target: Target
    dtype: torch.dtype
    tasks: tuple[Task, ...]
    layouts: dict[Node, Layout]
    offsets: dict[Node, int]  # of the values that live in the arena
    slices: dict[Node, Slice]  # the values that live inside a concatenation
    arena_bytes: int
    failures: dict[str, str]  # why kernels that it would have used are not trusted, each with a layer

    @property
    def precision(self) -> str:
        """Of the values that are not INT8."""
        return "FP16" if self.dtype == torch.float16 else "FP32"


def plan(
    graph: Graph,
    target: Target,
    dtype: torch.dtype,
    weights: Weights,
    timed: Timed,
    policy: Policy,
) -> Plan:
    backends = Backends(target, dtype, weights, timed, policy)
    graph = _with_input_as(graph, dtype)
    if policy.backend == "auto":
        graph = passes.specialise(graph, lambda node: backends.choose(node).backend.name, weights)
    graph = regions.gather(graph, backends)
    graph, slices = arrange(graph, target, lambda node: backends.choose(node).backend.takes_slices(node))
    layouts = {node: _layout(node, target, dtype) for node in graph.nodes}

    cells = {node.inputs[0]: node for node in graph.nodes if isinstance(node.op, ops.Cells)}
    pastes = {node.inputs[0]: node for node in graph.nodes if isinstance(node.op, ops.Paste)}
    nodes = [node for node in graph.nodes if node.has_launch]
    written = {node: i for i, node in enumerate(nodes)}
    results = {node: [node] for node in nodes if isinstance(node.op, ops.Region)}
    later = [node for node in graph.nodes if isinstance(node.op, ops.Result)]
    for node in sorted(later, key=lambda node: cast(ops.Result, node.op).index):
        results[node.inputs[0]].append(node)
        written[node] = written[node.inputs[0]]
    written |= {value: written[node] for node, value in (cells | pastes).items()}
    joined = [node for node in graph.nodes if isinstance(node.op, ops.Concat)]
    written |= {node: max(written[part] for part in node.inputs) for node in joined}
    last_read = written | {source: i for i, node in enumerate(nodes) for source in node.sources}
    last_read |= dict.fromkeys(graph.outputs, len(nodes))

    choices = [backends.choose(node) for node in nodes]
    scratch = [choice.backend.scratch_bytes(node) for node, choice in zip(nodes, choices, strict=True)]
    values = [node for node in nodes + later if node not in pastes and node not in slices] + list(
        cells.values()
    )
    homes = _homes(values, written, last_read)
    last_use = {home: last_read[value] for value, home in homes.items()}
    first_use = {home: written[home] for home in last_use}
    for value, (whole, _) in slices.items():
        homes[whole] = whole
        first_use[whole] = min(first_use.get(whole, written[whole]), written[value])
        last_use[whole] = max(last_use.get(whole, last_read[whole]), last_read[value])
    blocks = [arena.Block(layouts[home].size, first_use[home], last) for home, last in last_use.items()]
    starts, size = arena.place(blocks + [arena.Block(wanted, i, i) for i, wanted in enumerate(scratch)])
    places = dict(zip(last_use, starts, strict=False))

    tasks, complete = [], -1  # the last launch that has certainly ended when the next one starts
    for i, (node, choice, start) in enumerate(zip(nodes, choices, starts[len(blocks) :], strict=True)):
        settled = all(written.get(x, -1) <= complete for x in node.sources[: len(node.convolutions) or 1])
        place, outputs = slice(start, start + scratch[i]), tuple(results.get(node, ()))
        tasks.append(Task(node, *choice, place, cells.get(node), settled, outputs))
        complete = complete if choice.backend.runs_ahead(node) else i - 1
    offsets = {value: places[home] for value, home in homes.items()}
    return Plan(graph, target, dtype, tuple(tasks), layouts, offsets, slices, size, backends.failures)


def _homes(
    values: list[Node], written: Mapping[Node, int], last_read: Mapping[Node, int]
) -> dict[Node, Node]:
    """Whose memory each value takes. A convolution that is the last to read its skip writes over it."""
    homes: dict[Node, Node] = {}
    for node in values:
        skip = node.skip if node.convolutions and not node.pool else None
        spent = (
            skip is not None
            and skip in homes
            and last_read[skip] == written[node]
            and node.sources.count(skip) == 1
            and (skip.scale is None) == (node.scale is None)
        )
        homes[node] = homes[skip] if skip and spent else node
    return homes


def _with_input_as(graph: Graph, dtype: torch.dtype) -> Graph:
    """An FP32 input is narrowed by a launch of its own, so that the narrowing is checked like any other."""

    def narrowed(node: Node) -> Node:
        wide = isinstance(node.op, ops.Input) and node.op.dtype == torch.float32 != dtype
        return replace(node, op=ops.Identity(), inputs=(node,)) if wide else node

    return graph.map(narrowed)


def _layout(node: Node, target: Target, dtype: torch.dtype) -> Layout:
    match node.op:
        case ops.Input() | ops.Mask():
            dtype = node.op.dtype
        case ops.Constant() | ops.Cells():
            dtype = torch.float32
    dtype = dtype if node.scale is None else torch.int8
    n, c, h, w = node.shape
    pitch = target.pitch(c) if dtype.is_floating_point else c
    check_size(node.name, node.unpooled._replace(c=pitch))
    return Layout((n, h, w, pitch), dtype)


def check_size(name: str, shape: Shape) -> None:
    if math.prod(shape) > MAX_ELEMENTS or max(shape.hw) > MAX_SIDE:
        raise InputError(
            f"the input is too large: {name} would be {shape}, and a value can have at most {MAX_ELEMENTS:,} "
            f"elements and sides of {MAX_SIDE:,}; use a smaller batch, tile= or --tile, "
            "or Preprocess(size=...) or --size"
        )

"""Pixels that wide padding keeps independent of the image, such as FCN's 100, are computed once.

After such padding, only a rectangle of each layer depends on the image. Outside it, the layer is what it
would be for an image of zeros. So a pooled layer pastes its rectangle on that background, and the layers that
lead to it compute only what the rectangle reads.
"""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from fastseg import reference
from fastseg.ir import Graph, Node, Readers, ops

Rectangle: TypeAlias = tuple[range, range]
LARGEST_SHARE = 0.8  # of a layer's pixels; a larger rectangle saves too little


def hoist_borders(graph: Graph) -> Graph:
    borders = _Borders(graph.readers)
    for node in graph.nodes:
        borders.visit(node)
    return Graph(tuple(borders.whole[output] for output in graph.outputs))


class _Background(NamedTuple):
    """A layer for an image of zeros. It has few distinct rows and columns; -1 is one of padding."""

    table: Tensor
    rows: Tensor
    columns: Tensor

    def through(self, op: ops.Conv | ops.MaxPool, size: tuple[int, int]) -> "_Background":
        """Lays each distinct window beside the next, and runs the op on those alone."""
        windows, indices = [], []
        for axis, source in enumerate((self.rows, self.columns)):
            taps = torch.arange(op.window[axis]) * op.dilation[axis] - op.padding[axis]
            at = torch.arange(size[axis])[:, None] * op.stride[axis] + taps
            seen = torch.where((at >= 0) & (at < len(source)), source[at.clamp(0, len(source) - 1)], -1)
            distinct, index = seen.unique(dim=0, return_inverse=True)
            windows.append(distinct)
            indices.append(index)
        padded = F.pad(self.table, (0, 1, 0, 1), value=0.0 if isinstance(op, ops.Conv) else -math.inf)
        x = padded[:, :, windows[0].flatten()][:, :, :, windows[1].flatten()]
        if isinstance(op, ops.Conv):
            return _Background(F.conv2d(x, op.weight, op.bias, op.window, groups=op.groups), *indices)
        return _Background(F.max_pool2d(x, op.window), *indices)


@dataclass
class _Borders:
    readers: Readers
    whole: dict[Node, Node] = field(default_factory=dict)  # each node's replacement
    live: dict[Node, Rectangle] = field(
        default_factory=dict
    )  # what depends on the image, where that is little
    backgrounds: dict[Node, _Background] = field(default_factory=dict)

    def visit(self, node: Node) -> None:
        self.whole[node] = node.reading(self.whole)
        if not isinstance(node.op, ops.Conv) or len(node.sources) > 1 or node.op.keeps_ties:
            return
        (x,) = node.inputs
        live = _touched(node.op, self.live[x] if self._has_border(x) else _all(x.shape.hw), node.unpooled.hw)
        live = _touched(node.pool.op, live, node.shape.hw) if node.pool else live
        if 0 < math.prod(map(len, live)) <= LARGEST_SHARE * math.prod(node.shape.hw):
            self.live[node] = live
            if node.pool:
                self.whole[node] = self._part(node, _all(node.shape.hw))

    def _has_border(self, x: Node) -> bool:
        return x in self.live and (x.pool is not None or self.readers[x] == 1)

    def _part(self, node: Node, wanted: Rectangle) -> Node:
        if node.pool is None:
            return self._computed(node, wanted)
        live = _common(self.live[node], wanted)
        table, rows, columns = self._background(node)
        origin = live[0].start - wanted[0].start, live[1].start - wanted[1].start
        op = ops.Paste(origin, table, rows[wanted[0]], columns[wanted[1]])
        return Node(op, (self._computed(node, live),), node.shape.at(_size(wanted)), node.name)

    def _computed(self, node: Node, wanted: Rectangle) -> Node:
        op, (x,), pool = node.op, node.inputs, node.pool
        assert isinstance(op, ops.Conv)
        unpooled = _read(pool.op, wanted, pool.size) if pool else wanted
        source, held = self.whole[x], _all(x.shape.hw)
        if self._has_border(x) and self.readers[x] == 1:
            read = _read(op, unpooled, x.shape.hw)
            if all(_common(read, self.live[x])):
                source, held = self._part(x, read), read
        top, left = (op.padding[i] + held[i].start - unpooled[i].start * op.stride[i] for i in (0, 1))
        return replace(
            node,
            op=replace(op, padding=(top, left)),
            inputs=(source,),
            shape=node.shape.at(_size(wanted)),
            pool=pool and replace(pool, size=_size(unpooled)),
        )

    def _background(self, node: Node) -> _Background:
        if node not in self.backgrounds:
            (x,) = node.inputs
            assert isinstance(node.op, ops.Conv)
            zeros = _Background(
                torch.zeros(1, x.shape.c, 1, 1), *(torch.full((side,), -1) for side in x.shape.hw)
            )
            found = (self._background(x) if self._has_border(x) else zeros).through(node.op, node.unpooled.hw)
            for step in node.epilogue:
                found = found._replace(table=reference.apply(step.op, [found.table], node.unpooled))
            self.backgrounds[node] = found.through(node.pool.op, node.shape.hw) if node.pool else found
        return self.backgrounds[node]


def _all(size: tuple[int, int]) -> Rectangle:
    return range(size[0]), range(size[1])


def _size(rectangle: Rectangle) -> tuple[int, int]:
    return len(rectangle[0]), len(rectangle[1])


def _common(a: Rectangle, b: Rectangle) -> Rectangle:
    rows, columns = (
        range(max(one.start, other.start), min(one.stop, other.stop)) for one, other in zip(a, b, strict=True)
    )
    return rows, columns


def _touched(op: ops.Conv | ops.MaxPool, inputs: Rectangle, size: tuple[int, int]) -> Rectangle:
    """The outputs whose windows meet these inputs."""
    rows, columns = (
        range(
            (span.start + op.padding[i] - op.reach(i, 1)) // op.stride[i] + 1,
            (span.stop - 1 + op.padding[i]) // op.stride[i] + 1,
        )
        for i, span in enumerate(inputs)
    )
    return _common((rows, columns), _all(size))


def _read(op: ops.Conv | ops.MaxPool, outputs: Rectangle, size: tuple[int, int]) -> Rectangle:
    """The inputs that these outputs read."""
    rows, columns = (
        range(span.start * op.stride[i] - op.padding[i], op.reach(i, span.stop) - op.padding[i])
        for i, span in enumerate(outputs)
    )
    return _common((rows, columns), _all(size))

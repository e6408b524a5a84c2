"""Layers of one channel, such as those of PAN's feature pyramid attention."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import torch

from fastseg.ir import Graph, Node, Readers, ops
from fastseg.weights import Weights

LONG_SUM = 4096  # products for each pixel, past which they cost more than a launch
# One block runs a pyramid, so its layers must be small: either outright, or beside the image.
FEW_PIXELS = 1024
SHARE_OF_IMAGE = 1 / 256


def spread_rows(weights: Weights, node: Node, readers: Readers) -> Node | None:
    """A convolution to one channel, as a channel for each row of its taps and then their shifted sum.

    Tensor cores compute at least 8 channels for the price of one, so that divides their work by the rows.
    """
    match node:
        case Node(ops.Conv(weight, bias, groups=1) as op, (x,), pool=None, shortcut=None):
            rows = op.window[0]
            if len(weight) > 1 or not 4 < rows <= 8 or weight.numel() < LONG_SUM:
                return None
            zeros, shifts = weights.get(
                weight, "rows", lambda: (torch.zeros(rows), torch.eye(rows)[None, :, :, None])
            )
            (step_y, step_x), (top, left), (far_y, far_x) = op.stride, op.padding, op.dilation
            across = ops.Conv(weight.transpose(0, 2), zeros, (1, step_x), (0, left), (1, far_x))
            if (scales := op.scales) is not None:
                across = replace(
                    across, scales=weights.get(scales, ("rows", rows), lambda: scales.repeat(rows))
                )
            down = ops.Conv(shifts, bias, (step_y, 1), (top, 0), (far_y, 1))
            by_row = Node(across, (x,), x.shape._replace(c=rows, w=node.shape.w), node.name)
            return replace(node, op=down, inputs=(by_row,))
    return None


def gather(graph: Graph, has_kernel: Callable[[Node], bool]) -> Graph:
    """Makes one node of each group of such layers that has one input and one output."""
    readers = graph.readers
    image = max(
        (node.inputs[0].shape.h * node.inputs[0].shape.w for node in graph.nodes if node.convolutions),
        default=0,
    )
    small = {node for node in graph.nodes if _is_small(node, max(FEW_PIXELS, SHARE_OF_IMAGE * image))}
    last = small - {source for node in small for source in node.sources}
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        new[node] = node.reading(new)
        if node in last and (pyramid := _pyramid(node, small, readers)) and has_kernel(pyramid):
            new[node] = pyramid.reading(new)
    return Graph(tuple(new[output] for output in graph.outputs))


def _is_small(node: Node, pixels: float) -> bool:
    plain = isinstance(node.op, ops.Conv | ops.MaxPool) and not node.pool and not node.shortcut
    return (
        plain and node.shape.c == 1 and node.inputs[0].shape.c <= 8 and node.shape.h * node.shape.w <= pixels
    )


def _pyramid(last: Node, small: set[Node], readers: Readers) -> Node | None:
    members, outside, waiting = {last}, set(), [last]
    while waiting:
        for source in waiting.pop().sources:
            if source not in small:
                outside.add(source)
            elif source not in members:
                members.add(source)
                waiting.append(source)
    inner_readers = Counter(source for member in members for source in member.sources)
    closed = all(inner_readers[member] == readers[member] for member in members - {last})
    operands = {step.operand for member in members for step in member.epilogue}
    if len(members) < 2 or len(outside) > 1 or not closed or outside & operands:
        return None
    (x,) = outside
    if isinstance(x.op, ops.Constant):
        return None
    stand_in = Node(ops.Input(), (), x.shape, x.name)
    layers = Graph((last,)).map(lambda node: stand_in if node is x else node)
    return Node(ops.Pyramid(layers), (x,), last.shape, last.name)

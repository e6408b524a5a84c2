"""Convolutions move ahead of upsampling and concatenation, so that the large, wide tensor never exists."""

import functools
import itertools
import math
from collections.abc import Hashable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fastseg.ir import Node, Readers, ops
from fastseg.weights import Weights

# A resize costs about this many products for each channel, so it pays to skip only on wider inputs.
RESIZE_COST = 8


def join_concatenations(node: Node, readers: Readers) -> Node | None:
    """cat(a, cat(b, c)) = cat(a, b, c)."""
    if not isinstance(node.op, ops.Concat) or not any(isinstance(x.op, ops.Concat) for x in node.inputs):
        return None
    return replace(node, inputs=tuple(part for x in node.inputs for part in _parts(x)))


def convolve_first(weights: Weights, node: Node, readers: Readers) -> Node | None:
    """conv(cat(up(a), up(b), c)) = conv(up(cat(a, b))) + conv(c), for a and b that are upsampled alike.

    A 1x1 convolution then runs before its resize. A larger one after a nearest doubling becomes a
    deconvolution, in which the taps that meet the same pixel are one.
    """
    match node:
        case Node(ops.Conv(stride=(1, 1), dilation=(1, 1), groups=1, keeps_ties=False), (x,)) if (
            readers[x] == 1
        ):
            parts = _parts(x)
        case _:
            return None
    groups: dict[Hashable, list[tuple[Node, range]]] = {}
    for part, end in zip(parts, itertools.accumulate(part.shape.c for part in parts), strict=True):
        upsampling = (part.op, part.inputs[0].shape.hw) if _can_follow(node, part) else None
        groups.setdefault(upsampling, []).append((part, range(end - part.shape.c, end)))
    if list(groups) == [None]:
        return None
    # A convolution at the full size comes first, because it can carry the others in its epilogue.
    ordered = sorted(groups.items(), key=lambda group: group[0] is not None)
    terms = [
        _term(weights, node, members, key is not None, i == 0) for i, (key, members) in enumerate(ordered)
    ]
    return functools.reduce(lambda a, b: Node(ops.Add(), (a, b), node.shape, node.name), terms)


def _parts(x: Node) -> tuple[Node, ...]:
    return x.inputs if isinstance(x.op, ops.Concat) else (x,)


def _can_follow(node: Node, part: Node) -> bool:
    """Whether the part is an upsampling that is better done after the node's convolution."""
    conv, op = node.op, part.op
    if not isinstance(op, ops.Resize) or not isinstance(conv, ops.Conv):
        return False
    source = part.inputs[0].shape
    if conv.window == (1, 1):
        in_place = conv.padding == (0, 0) and node.shape.hw == part.shape.hw
        enlarges = 2 * source.h * source.w <= math.prod(part.shape.hw)
        return in_place and enlarges and source.c >= min(node.shape.c, RESIZE_COST)
    doubles = op.size == part.shape.hw == (2 * source.h, 2 * source.w) and op.scale_factor in (None, (2, 2))
    return op.mode != "bilinear" and doubles and conv.window == (3, 3) and conv.padding == (1, 1)


def _term(
    weights: Weights, node: Node, members: list[tuple[Node, range]], upsampled: bool, biased: bool
) -> Node:
    """The share of the node's sum that comes from these parts, each with its channels."""
    conv, (parts, spans) = node.op, zip(*members, strict=True)
    assert isinstance(conv, ops.Conv)
    doubled = upsampled and conv.window != (1, 1)

    def share() -> tuple[Tensor, Tensor]:
        weight = torch.cat([conv.weight[:, span.start : span.stop] for span in spans], 1)
        return _after_doubling(weight) if doubled else weight, torch.zeros_like(conv.bias)

    weight, zeros = weights.get(conv.weight, ("share", spans, doubled), share)
    op = replace(conv, weight=weight, bias=conv.bias if biased else zeros)
    sources = tuple(part.inputs[0] for part in parts) if upsampled else parts
    x = sources[0]
    if len(sources) > 1 or isinstance(x.op, ops.Constant):  # constants are FP32 until they are copied
        x = Node(ops.Concat(), sources, x.shape._replace(c=weight.shape[1]), node.name)
    if doubled:
        return replace(node, op=ops.Deconv(weight, op.bias, (2, 2), (1, 1)), inputs=(x,))
    if not upsampled:
        return replace(node, op=op, inputs=(x,))
    small = Node(op, (x,), node.shape.at(x.shape.hw), node.name)
    return replace(node, op=parts[0].op, inputs=(small,))


def _after_doubling(weight: Tensor) -> Tensor:
    """A 3x3 convolution of pixels that each fill 2 x 2, as a 4x4 deconvolution of those pixels."""
    return F.avg_pool2d(weight.flip(2, 3), 2, stride=1, padding=1, divisor_override=1)

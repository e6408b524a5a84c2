"""Narrow layers on the Hopper kernel, with neighbouring pixels taken as the channels of one.

Four pixels of 16 channels fill a line of 64. Memory stays as it is, and only the weights are rearranged.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fastseg.backends.base import Buffer, Memory
from fastseg.ir import Node, ops
from fastseg.kernels.hopper import line
from fastseg.target import Target
from fastseg.weights import Weights

MOST_CHANNELS = 128  # of the widened result. Past these, the products with zero cost what is saved.


def widened(node: Node, target: Target, weights: Weights) -> Node:
    """The node itself, unless it gains."""
    op, x = node.op, node.inputs[0]
    assert isinstance(op, ops.Conv | ops.Deconv)
    inputs, outputs = target.pitch(x.shape.c), target.pitch(node.shape.c)
    pixels = 2 ** max((line(x.scale is not None) // inputs).bit_length() - 1, 0)
    if pixels == 1 or pixels * outputs > MOST_CHANNELS or x.shape.w % pixels or node.shape.w % pixels:
        return node
    if isinstance(op, ops.Conv) and (op.stride[1], op.dilation[1], op.groups) != (1, 1, 1):
        return node
    operands = node.sources[1:]
    if node.pool or any(step.view for step in node.epilogue) or any(x.shape != node.shape for x in operands):
        return node

    def wide(value: Node) -> Node:
        shape = value.shape
        return replace(value, shape=shape._replace(c=pixels * target.pitch(shape.c), w=shape.w // pixels))

    weight, bias, left = weights.get(
        (op.weight, op.bias),
        ("widened", type(op).__name__, op.padding, pixels),
        lambda: _spread(op, pixels, inputs, outputs),
    )
    spread = replace(op, weight=weight, bias=bias, padding=(op.padding[0], left))
    if isinstance(spread, ops.Conv) and (scales := spread.scales) is not None:
        padded = F.pad(scales, (0, outputs - len(scales)))
        spread = replace(
            spread, scales=weights.get(scales, ("widened", pixels), lambda: padded.repeat(pixels))
        )
    return replace(wide(node), op=spread).reading({source: wide(source) for source in node.sources})


def widened_memory(node: Node, wide: Node, memory: Memory) -> Memory:
    """The same bytes, as the values of `wide`. They must be contiguous."""
    buffers = {
        new: Buffer(
            memory.buffers[old].data.view(new.shape.n, *new.shape.hw, new.shape.c), new.shape.c, new.scale
        )
        for old, new in zip((node, *node.sources), (wide, *wide.sources), strict=True)
    }
    return replace(memory, buffers=buffers)


def _spread(op: ops.Conv | ops.Deconv, pixels: int, inputs: int, outputs: int) -> tuple[Tensor, Tensor, int]:
    """The weights, bias and left padding on wide pixels, whose parts have these pitches."""
    real_outputs, real_inputs, _, columns = op.weight.shape
    # The tap that joins each part of the first wide output pixel to each part of the first wide input pixel.
    to, source = torch.arange(pixels)[:, None], torch.arange(pixels)
    first = op.padding[1] + (source - to if isinstance(op, ops.Conv) else to - 2 * source)
    left, right = int(first.max()) // pixels, (columns - 1 - int(first.min())) // pixels
    taps = first[..., None] + pixels * torch.arange(-left, right + 1)
    padded = F.pad(op.weight, (0, 1, 0, 0, 0, inputs - real_inputs, 0, outputs - real_outputs))
    weight = padded[..., taps.where((taps >= 0) & (taps < columns), columns)].permute(3, 0, 4, 1, 2, 5)
    bias = F.pad(op.bias, (0, outputs - real_outputs)).repeat(pixels)
    return weight.flatten(2, 3).flatten(0, 1), bias, left

"""Narrow layers on the Hopper kernel, with neighbouring pixels taken as the channels of one.

Four pixels of 16 channels fill a line of 64. Memory stays as it is, and only the weights are rearranged.
"""

from dataclasses import replace

from torch import Tensor

from fastseg.backends.base import Buffer, Memory
from fastseg.ir import Node, ops
from fastseg.kernels.hopper import LINE
from fastseg.target import Target
from fastseg.weights import Weights

MOST_CHANNELS = 128  # of the widened result. Past these, the products with zero cost what is saved.


def widened(node: Node, target: Target, weights: Weights) -> Node:
    """The node itself, unless it gains. Its sources' stand-ins are in the same order."""
    op, x = node.op, node.inputs[0]
    inputs, outputs = target.pitch(x.shape.c), target.pitch(node.shape.c)
    pixels = 1 << max((LINE // inputs).bit_length() - 1, 0)
    if not isinstance(op, ops.Conv) or (op.stride[1], op.dilation[1], op.groups) != (1, 1, 1) or node.pool:
        return node
    if pixels == 1 or pixels * outputs > MOST_CHANNELS or x.shape.w % pixels or node.shape.w % pixels:
        return node
    if len(node.sources) > 1 + bool(node.skip) or node.shortcut:
        return node

    def wide(value: Node) -> Node:
        return replace(
            value,
            shape=value.shape._replace(c=pixels * target.pitch(value.shape.c), w=value.shape.w // pixels),
        )

    left, shift = -(-op.padding[1] // pixels), -op.padding[1] % pixels
    weight, bias = weights.get(
        (op.weight, op.bias), ("widened", shift), lambda: _spread(op, pixels, shift, inputs, outputs)
    )
    conv = replace(op, weight=weight, bias=bias, padding=(op.padding[0], left))
    return replace(wide(node), op=conv).reading({source: wide(source) for source in node.sources})


def widened_memory(node: Node, wide: Node, memory: Memory) -> Memory:
    """The same bytes, as the values of `wide`. They must be contiguous."""
    buffers = {
        new: Buffer(memory.buffers[old].data.view(new.shape.n, *new.shape.hw, new.shape.c), new.shape.c)
        for old, new in zip((node, *node.sources), (wide, *wide.sources), strict=True)
    }
    return replace(memory, buffers=buffers)


def _spread(op: ops.Conv, pixels: int, shift: int, inputs: int, outputs: int) -> tuple[Tensor, Tensor]:
    """Each of the output's pixels gets the window, one pixel further along than the last."""
    real_outputs, real_inputs, rows, columns = op.weight.shape
    reach = shift + pixels - 1 + columns
    weight = op.weight.new_zeros(pixels, outputs, inputs, rows, reach + -reach % pixels)
    bias = op.bias.new_zeros(pixels, outputs)
    bias[:, :real_outputs] = op.bias
    for i in range(pixels):
        weight[i, :real_outputs, :real_inputs, :, shift + i : shift + i + columns] = op.weight
    return weight.flatten(0, 1).unflatten(3, (-1, pixels)).permute(0, 4, 1, 2, 3).flatten(
        1, 2
    ), bias.flatten()

"""The memory of one plan."""

from dataclasses import replace

import torch
from torch import Tensor

from fastseg import reference
from fastseg.backends import Buffer
from fastseg.errors import InputError, one_line
from fastseg.ir import Node, ops
from fastseg.plan import Plan

SPARE_BYTES = 64  # the C++ kernels read whole vectors, even at a buffer's last pixel


def allocate(plan: Plan) -> tuple[Tensor, dict[Node, Buffer]]:
    """The arena, and a buffer for each value.

    The input, constants and backgrounds stay out of the arena, since nothing writes all of them on each call.
    """

    def buffer(memory: Tensor, node: Node) -> Buffer:
        layout = plan.layouts[node]
        return Buffer(memory[: layout.size].view(layout.dtype).view(layout.shape), node.shape.c, node.scale)

    standing = [node for node in plan.graph.nodes if not node.inputs or isinstance(node.op, ops.Paste)]
    sizes = [plan.arena_bytes, *(plan.layouts[node].size for node in standing)]
    try:
        arena, *others = (
            torch.empty(size + SPARE_BYTES, dtype=torch.uint8, device=plan.target.device) for size in sizes
        )
    except RuntimeError as error:
        needed = f"{sum(sizes) / 2**30:.1f} GiB on {plan.target}"
        raise InputError(
            f"an input of {plan.graph.input.shape} needs {needed} ({one_line(error)}); "
            "use a smaller batch, or tile= or --tile"
        ) from error

    buffers = {node: buffer(arena[offset:], node) for node, offset in plan.offsets.items()}
    for node, (joined, channels) in plan.slices.items():
        buffers[node] = Buffer(buffers[joined].data[..., channels], node.shape.c, node.scale)
    for node, memory in zip(standing, others, strict=True):
        whole = buffers[node] = buffer(memory.zero_(), node)
        match node.op, node.inputs:
            case ops.Constant(value), _:
                whole.nchw.copy_(value)
            case ops.Paste((top, left), table) as op, (inner,):
                stored = table if node.scale is None else reference.levels(table, node.scale)
                whole.nchw.copy_(reference.background(op, stored.to(whole.data)))
                rectangle = whole.data[:, top : top + inner.shape.h, left : left + inner.shape.w]
                buffers[inner] = replace(whole, data=rectangle)
    return arena, buffers

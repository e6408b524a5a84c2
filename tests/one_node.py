"""One node's launch, on buffers whose neighbours are NaN."""

import math

import torch

from fastseg.backends import Buffer, Memory
from fastseg.engine.buffers import SPARE_BYTES
from fastseg.ir import Node, Shape, ops


def noise(*shape):
    return torch.randn(shape).half().float()


def given(x):
    """A node that holds its value. Unlike a constant's, its buffer has the backend's precision."""
    return Node(ops.Identity(), (constant(x),), Shape(*x.shape))


def constant(x):
    return Node(ops.Constant(x), (), Shape(*x.shape))


def poisoned(backend, shape, dtype, before=0, after=0, width=None):
    """A buffer between other channels, and all of those."""
    width = width or backend.target.pitch(shape.c)
    size = shape.n, *shape.hw, before + width + after
    spare = SPARE_BYTES // dtype.itemsize
    memory = torch.full((math.prod(size) + spare,), torch.nan, dtype=dtype, device=backend.target.device)
    whole = memory[:-spare].view(size)
    return Buffer(whole[..., before : before + width], shape.c), whole


def launch(backend, node, buffers):
    device = backend.target.device
    scratch = torch.full((backend.scratch_bytes(node) + 64,), 255, dtype=torch.uint8, device=device)
    overflow = torch.zeros(1, dtype=torch.int32, device=device)
    backend.build(node, Memory(buffers, scratch[:-64], overflow))()
    assert (scratch[-64:] == 255).all()
    return bool(overflow)

"""Weights as the CPU's convolutions read them: in panels of output channels, in the order of use."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastseg.kernels.cpu import SIDE, Layer

POINTS = (0.0, 0.625, -0.625, 1.5, -1.5)  # and infinity, as in csrc/cpu/transforms.h


def direct(layer: Layer, weights: Sequence[Tensor]) -> Tensor:
    """The terms of one sum, each [out, in, rows, columns], one after another as [row][column][in]."""
    inputs = sum(weight[0].numel() for weight in weights)

    def fill(panel: Tensor, outputs: slice) -> None:
        for weight, part in zip(weights, panel.split([weight[0].numel() for weight in weights]), strict=True):
            part.unflatten(0, (*weight.shape[2:], -1)).copy_(weight[outputs].permute(2, 3, 1, 0))

    return _in_panels(layer, inputs, fill)


def narrow(layer: Layer, weight: Tensor) -> Tensor:
    """[row][column][vector of inputs][out][lane], and no panels."""
    vectors = weight.unflatten(1, (-1, layer.lanes)).permute(3, 4, 1, 0, 2)
    return vectors.clone(memory_format=torch.contiguous_format)


def winograd(layer: Layer, weight: Tensor) -> Tensor:
    """[column of the tile][row][in], transformed in float64."""
    fold, taps = layer.fold, SIDE + 1 - layer.side
    if fold > 1:
        spare = taps * fold - layer.window[0]
        weight = F.pad(weight, (0, spare, 0, spare)).unflatten(3, (taps, fold)).unflatten(2, (taps, fold))
        weight = weight.permute(0, 3, 5, 1, 2, 4).flatten(1, 3)
    rows = [[p**tap / math.prod(p - q for q in POINTS if q != p) for tap in range(taps)] for p in POINTS]
    along = torch.tensor([*rows, [0.0] * (taps - 1) + [1.0]], dtype=torch.float64)
    both = torch.kron(along, along)

    def fill(panel: Tensor, outputs: slice) -> None:
        filters = weight[outputs].permute(3, 2, 1, 0).to(torch.float64, memory_format=torch.contiguous_format)
        panel.copy_((both @ filters.view(taps * taps, -1)).view(panel.shape))

    return _in_panels(layer, SIDE**2 * weight.shape[1], fill)


def joined(weight: Tensor, groups: int, together: int) -> Tensor:
    """The weights of fewer and wider groups, each made of `together` that do not see each other's inputs."""
    if together == 1:
        return weight
    apart = weight.unflatten(0, (groups // together, together, -1))
    return torch.diag_embed(apart.movedim(1, -1), dim1=1, dim2=3).flatten(3, 4).flatten(0, 2)


def _in_panels(layer: Layer, inputs: int, fill: Callable[[Tensor, slice], None]) -> Tensor:
    """`fill` writes the [input, output] matrix of some outputs."""
    count = inputs * layer.vectors * layer.lanes
    memory = np.zeros(count + 16, np.float32)  # NumPy asks for huge pages, which fill and stream faster
    packed = rest = torch.from_numpy(memory)[-memory.ctypes.data % 64 // 4 :][:count]
    for group in range(layer.groups):
        for first in range(0, layer.channels, layer.panel):
            channels, start = min(layer.panel, layer.channels - first), group * layer.channels + first
            size = inputs * (channels + -channels % layer.lanes)
            fill(rest[:size].view(inputs, -1)[:, :channels], slice(start, start + channels))
            rest = rest[size:]
    return packed

"""How the mask kernels get from stored scores to the mask's pixels."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastseg.backends.layouts import Taps
from fastseg.extension import native
from fastseg.ir import Node, ops
from fastseg.weights import Weights

ROUNDING = 1e-6  # of FP32 weights


class Route(NamedTuple):
    """The fields of csrc/mask_pixel.h's `MaskJob`."""

    rows: tuple[Tensor, Tensor]
    columns: tuple[Tensor, Tensor]
    deconv: ops.Deconv | None
    in_runs: bool
    for_cpu: bool


def route(node: Node, on_cpu: bool, weights: Weights) -> Route:
    op, stored, limits = node.op, node.inputs[0].shape.hw, native.MaskJob
    assert isinstance(op, ops.Mask)
    taps, deconv = [Taps.resize(op.size[axis], node.shape.hw[axis]) for axis in (0, 1)], None
    if isinstance(op.upsample, ops.Resize):
        taps = [Taps.of(op.upsample, axis, stored[axis], op.size[axis]).then(taps[axis]) for axis in (0, 1)]
    elif op.upsample and (own := _as_resize(op.upsample, stored, op.size, weights)):
        taps = [first.then(later) for first, later in zip(own, taps, strict=True)]
    elif op.upsample:
        deconv = op.upsample
    rows, columns = (axis.banded() for axis in taps)
    if deconv:
        return Route(rows, columns, deconv, False, on_cpu and op.size == node.shape.hw)
    if on_cpu and max(rows[1].shape[1], columns[1].shape[1]) <= limits.most_cpu_taps:
        runs = taps[1].banded(limits.cpu_run)
        in_runs = runs[1].shape[1] < limits.cpu_run * min(
            columns[1].shape[1], 2
        )  # else gathering is less work
        return Route(rows, runs if in_runs else columns, None, in_runs, True)
    runs = taps[1].banded(limits.run)
    twice = all(side >= 2 * coarse for side, coarse in zip(node.shape.hw, stored, strict=True))
    in_runs = twice and op.threshold is None and max(rows[1].shape[1], runs[1].shape[1]) <= limits.most_taps
    return Route(rows, runs if in_runs else columns, None, in_runs, False)


def _as_resize(
    op: ops.Deconv, stored: tuple[int, int], size: tuple[int, int], weights: Weights
) -> list[Taps]:
    """The taps of a deconvolution that only interpolates, as an FCN's does. Empty for any other."""
    found = []
    for axis, kernel in enumerate(weights.get((op.weight, op.bias), ("axes", op.stride), lambda: _axes(op))):
        stride = op.stride[axis]
        output = np.arange(size[axis])[:, None] + op.padding[axis]
        index = output // stride - np.arange(-(-len(kernel) // stride))
        tap = output - index * stride
        weight = np.pad(kernel, (0, stride))[tap] * ((index >= 0) & (index < stored[axis]))
        if abs(weight.sum(1) - 1).max() > ROUNDING:  # as at an edge that no crop removed
            return []
        found.append(Taps(np.clip(index, 0, stored[axis] - 1), weight))
    return found


def _axes(op: ops.Deconv) -> list[np.ndarray]:
    """A column and a row, if each class reads only itself, by their product, and none is negative."""
    classes, kernel = len(op.weight), op.weight[0, 0].double()
    if op.weight.shape[1] != classes or op.bias.any() or not kernel.min() >= 0 or not kernel.any():
        return []
    down, across = (kernel.sum(1 - axis) * op.stride[axis] / kernel.sum() for axis in (0, 1))
    expected = torch.eye(classes)[:, :, None, None] * torch.outer(down, across).float()
    return [down.numpy(), across.numpy()] if torch.allclose(op.weight, expected, ROUNDING, 0) else []

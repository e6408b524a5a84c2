"""Resizes and deconvolutions in the terms that both the Triton and the C++ kernels use."""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastseg.ir import Shape, Step, ops


def centre(op: ops.Resize) -> float:
    """How far into an output pixel its sample is taken."""
    return 0.0 if op.align_corners or op.mode == "nearest" else 0.5


def step(op: ops.Resize, axis: int, source: int) -> float:
    """Source pixels for each output pixel, rounded as torch rounds it."""
    size = op.size[axis]
    if op.align_corners:
        ratio = (source - 1) / (size - 1) if size > 1 else 0.0
    elif op.scale_factor and size != source:
        ratio = 1 / op.scale_factor[axis]
    else:
        ratio = source / size
    return float(np.float32(ratio))


def sampling(read: Step, shape: Shape) -> tuple[str, tuple[int, int], tuple[float, float], float] | None:
    """The mode, origin, step and centre by which a step reads its operand, unless pixel for pixel."""
    assert read.operand
    source = read.operand.shape
    match read.view:
        case ops.Resize(mode, origin=origin):
            steps = step(read.view, 0, source.h), step(read.view, 1, source.w)
            return mode.removesuffix("-exact"), origin, steps, centre(read.view)
        case ops.Crop(origin):
            return "crop", origin, (1.0, 1.0), 0.0
    if (source.n, source.hw) == (shape.n, shape.hw):
        return None
    return "nearest", (0, 0), (float(source.h > 1), float(source.w > 1)), 0.0


class Taps(NamedTuple):
    """A resampling along one axis: output i is sum(weight[i] * input[index[i]])."""

    source_index: np.ndarray
    weight: np.ndarray

    @staticmethod
    def of(op: ops.Resize, axis: int, source: int, size: int) -> "Taps":
        """The first `size` outputs of a resize, from its origin."""
        output = np.arange(size) + op.origin[axis] + centre(op)
        scaled = output * step(op, axis, source)
        if op.mode != "bilinear":
            index = np.minimum(scaled.astype(np.float32).astype(np.int64), source - 1)
            return Taps(index[:, None], np.ones((size, 1)))
        position = np.clip((scaled - centre(op)).astype(np.float32), 0, source - 1)
        first = position.astype(np.int64)
        second = position - first
        return Taps(np.stack([first, first + (second > 0)], 1), np.stack([1 - second, second], 1))

    @staticmethod
    def resize(source: int, size: int, antialias: bool = False) -> "Taps":
        """A bilinear resize. Antialiasing widens its triangle by as much as the picture shrinks."""
        if not antialias or size >= source:
            return Taps.of(ops.Resize("bilinear", (size, size)), 0, source, size)
        width = source / size
        middle = (np.arange(size)[:, None] + 0.5) * width
        index = np.floor(middle - width + 0.5).astype(np.int64) + np.arange(2 * math.ceil(width) + 1)
        weight = np.maximum(1 - abs(index + 0.5 - middle) / width, 0) * ((index >= 0) & (index < source))
        return Taps(np.clip(index, 0, source - 1), weight / weight.sum(1, keepdims=True))

    def then(self, later: "Taps") -> "Taps":
        """Both resamplings as one."""
        weight = self.weight[later.source_index] * later.weight[..., None]
        return Taps(
            self.source_index[later.source_index].reshape(len(weight), -1), weight.reshape(len(weight), -1)
        )

    def banded(self, run: int = 1) -> tuple[Tensor, Tensor]:
        """For each run of outputs, the first of some inputs in a row, and their [input, output] weights.

        No band leaves the input.
        """
        index, weights = (np.pad(x, ((0, -len(x) % run), (0, 0)), "edge") for x in self)
        index, weights = (x.reshape(-1, run, x.shape[1]) for x in (index, weights))
        first = index.min((1, 2))
        count = int((index.max((1, 2)) - first).max()) + 1
        first = np.minimum(first, index.max() + 1 - count)
        band = np.zeros((len(first), count, run), np.float32)
        which, output, _ = np.indices(index.shape, sparse=True)
        np.add.at(band, (which, index - first[:, None, None], output), weights)
        return torch.from_numpy(first.astype(np.int32)), torch.from_numpy(band)


def phases(op: ops.Deconv) -> Tensor:
    """A deconvolution as a convolution for each position in a stride: [phase, out, in, rows, columns].

    Output row t, padding included, has the phase t % stride, and its taps end at input row t // stride.
    """
    (down, across), (height, width) = op.stride, op.weight.shape[2:]
    whole = F.pad(op.weight, (0, -width % across, 0, -height % down))
    taps = whole.unflatten(3, (-1, across)).unflatten(2, (-1, down)).flip(2, 4)
    return taps.permute(3, 5, 0, 1, 2, 4).flatten(0, 1)

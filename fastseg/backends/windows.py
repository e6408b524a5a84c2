"""Pools, long resizes and padding as tables of taps along one axis, placed as torch places them."""

from typing import NamedTuple

import numpy as np

from fastseg.backends import layouts
from fastseg.ir import ops


class Windows(NamedTuple):
    """Output i takes `used[i]` inputs, `dilation` apart from `first[i]` on, by `weights[i]`."""

    first: np.ndarray
    used: np.ndarray
    weights: np.ndarray
    dilation: int = 1

    @property
    def longest(self) -> int:
        return self.weights.shape[1]


def windows(op: ops.Op, axis: int, source: int, size: int) -> Windows:
    output = np.arange(size)
    match op:
        case ops.MaxPool(window, stride, padding, dilation):
            start, gap = output * stride[axis] - padding[axis], dilation[axis]
            skipped = np.maximum(-(start // gap), 0)
            used = np.maximum(np.minimum(-((start - source) // gap), window[axis]) - skipped, 0)
            return _even((start + skipped * gap) * (used > 0), used, 1)._replace(dilation=gap)
        case ops.AvgPool(window, stride, padding, count_padding):
            start = output * stride[axis] - padding[axis]
            end = np.minimum(start + window[axis], source + padding[axis])
            first = np.maximum(start, 0)
            used = np.minimum(end, source) - first
            return _even(first, used, end - start if count_padding else used)
        case ops.Mean() | ops.Gate() | ops.Resample("area"):
            first = output * source // size
            used = -(-(output + 1) * source // size) - first
            return _even(first, used, used)
        case ops.Extend(mode, padding):
            return _even(_extended(output - padding[axis], mode, source), np.ones_like(output), 1)
        case ops.Resample(mode, align_corners, factors, antialias):
            factors = factors or (0.0, 0.0)
            step = layouts.step(ops.Resize("bilinear", (size, size), align_corners), axis, source)
            if factors[axis] and not align_corners:
                step = 1 / factors[axis]
            if antialias:
                return unchanged(size) if size == source else _antialiased(output, step, source, mode)
            position = (output * step if align_corners else (output + 0.5) * step - 0.5).astype(np.float32)
            return _interpolated(position, source, mode)
    raise AssertionError(f"{type(op).__name__} has no windows")


def unchanged(size: int) -> Windows:
    return _even(np.arange(size), np.ones(size, int), 1)


def _even(first: np.ndarray, used: np.ndarray, divisor: np.ndarray | int) -> Windows:
    return Windows(first, used, np.ones((len(first), max(used.max(), 1))) / np.reshape(divisor, (-1, 1)))


def _extended(index: np.ndarray, mode: str, source: int) -> np.ndarray:
    if mode == "circular":
        return index % source
    return np.clip(source - 1 - abs(source - 1 - abs(index)) if mode == "reflect" else index, 0, source - 1)


def _radius(mode: str) -> int:
    return 2 if mode == "bicubic" else 1


def _filter(distance: np.ndarray, mode: str, sharpness: float) -> np.ndarray:
    """A triangle, or Keys's cubic."""
    d = np.minimum(abs(distance), _radius(mode))
    if mode != "bicubic":
        return 1 - d
    near, far = ((sharpness + 2) * d - (sharpness + 3)) * d * d + 1, sharpness * (d - 1) * (d - 2) ** 2
    return np.where(d < 1, near, far)


def _interpolated(position: np.ndarray, source: int, mode: str) -> Windows:
    """Taps past an edge fall on the edge's pixel."""
    reach = np.floor(position).astype(int)[:, None] + np.arange(1 - _radius(mode), 1 + _radius(mode))
    index = np.clip(reach, 0, source - 1)
    first, weights = index[:, 0], np.zeros(index.shape)
    rows = np.arange(len(index))[:, None]
    np.add.at(weights, (rows, index - first[:, None]), _filter(reach - position[:, None], mode, -0.75))
    return Windows(first, index[:, -1] + 1 - first, weights)


def _antialiased(output: np.ndarray, step: float, source: int, mode: str) -> Windows:
    """The filter widens by as much as the picture shrinks. Taps past an edge are dropped."""
    middle, width = (output + 0.5) * step, max(step, 1.0)
    first = np.maximum((middle - _radius(mode) * width + 0.5).astype(int), 0)
    used = np.minimum((middle + _radius(mode) * width + 0.5).astype(int), source) - first
    taps = np.arange(max(used.max(), 1))
    distance = (first[:, None] + taps + 0.5 - middle[:, None]) / width
    weights = _filter(distance, mode, -0.5) * (taps < used[:, None])
    total = weights.sum(1, keepdims=True)
    return Windows(first, used, weights / np.where(total, total, 1))

"""Whether an op's numbers are those of a layer that torch would run, which is all that kernels expect.

`ir.verify` allows more, because passes crop and pad ops.
"""

import math
from typing import Any

from fastseg.ir import Node, Pair, Shape, ops
from fastseg.plan.planner import MAX_SIDE


def fits(node: Node) -> bool:
    """Of a node that `verify` has passed."""
    op, shape = node.op, node.shape
    match op, [x.shape for x in node.inputs]:
        case ops.Conv(groups=groups), [x]:
            return shape.c % groups == 0 and all(_convolves(op, axis, x, shape) for axis in (0, 1))
        case ops.Deconv(), [x]:
            return all(_deconvolves(op, axis, x, shape) for axis in (0, 1))
        case ops.MaxPool() | ops.Winners() | ops.AvgPool(), [x]:
            modes = [op.ceil_mode] if isinstance(op, ops.AvgPool) else [False, True]
            return any(_pooled(op, x.hw, ceil_mode) == shape.hw for ceil_mode in modes)
        case ops.Unpool(pool, size), _:
            winners = node.inputs[1]
            apart = all(pool.window[axis] <= pool.stride[axis] for axis in (0, 1))
            return winners.op == pool and _whole(1, *size) and size == winners.inputs[0].shape.hw and apart
        case ops.Resize(mode, size, aligned, factors, origin), [x]:
            plain = _whole(0, *size, *origin) and size == shape.hw and (mode == "bilinear" or not aligned)
            return plain and _scales(x, factors, shape)
        case ops.Resample(mode, aligned, factors, antialias), [x]:
            return _scales(x, factors, shape) and not (mode == "area" and (aligned or factors or antialias))
        case ops.Extend(mode, padding), [x]:
            return _whole(0, *padding) and all(
                _extends(mode, padding[i], x.hw[i], shape.hw[i]) for i in (0, 1)
            )
        case ops.Crop(origin), _:
            return _whole(-MAX_SIDE, *origin)
        case ops.Channels(start), _:
            return type(start) is int
        case ops.Add() | ops.Mul(), [a, b]:
            return tuple(map(max, a, b)) == shape
        case ops.Mask(classes, size), [x]:
            return _whole(1, classes, *size) and classes == x.c and size == x.hw == shape.hw
    # `verify` has checked all that there is to these. Any other op needs a case above.
    return isinstance(op, _PLAIN)


def workspace(node: Node) -> Shape:
    """The largest value that the node may need, padding included."""
    op, shape = node.op, node.shape
    match op, [x.shape for x in node.inputs]:
        case ops.Conv() | ops.MaxPool() | ops.Winners(), [x]:
            return x.at((op.reach(0, shape.h), op.reach(1, shape.w)))
        case ops.Deconv(padding=(top, left)), _:
            return shape.at((shape.h + 2 * top, shape.w + 2 * left))
        case ops.Crop(origin), [x]:
            h, w = (max(x.hw[i], origin[i] + shape.hw[i]) - min(origin[i], 0) for i in (0, 1))
            return x.at((h, w))
    return shape


_PLAIN = (ops.Constant, ops.Mean, ops.Concat, ops.GroupNorm, ops.AcrossChannels, ops.Reshape, ops.Activation)


def _whole(least: int, *numbers: Any) -> bool:
    return all(type(number) is int and least <= number <= MAX_SIDE for number in numbers)


def _convolves(op: ops.Conv, axis: int, x: Shape, shape: Shape) -> bool:
    """A deconvolution of stride 1, and "same" padding, may reach a little past the padding."""
    stride, padding, dilation = op.stride[axis], op.padding[axis], op.dilation[axis]
    if not _whole(1, stride, dilation) or not _whole(-MAX_SIDE, padding):
        return False
    beyond = op.reach(axis, shape.hw[axis]) - x.hw[axis] - 2 * padding
    return -stride < beyond <= (dilation if stride == 1 else 0)


def _deconvolves(op: ops.Deconv, axis: int, x: Shape, shape: Shape) -> bool:
    stride, padding, window = op.stride[axis], op.padding[axis], op.weight.shape[2 + axis]
    extra = shape.hw[axis] - ((x.hw[axis] - 1) * stride + window - 2 * padding)
    return _whole(1, stride) and _whole(0, padding) and 0 <= extra < max(stride, window)


def _pooled(op: ops.MaxPool | ops.Winners | ops.AvgPool, size: Pair, ceil_mode: bool) -> Pair | None:
    if not _whole(1, *op.window, *op.stride, *op.dilation) or not _whole(0, *op.padding):
        return None
    if any(2 * padding > window for padding, window in zip(op.padding, op.window, strict=True)):
        return None

    def side(axis: int) -> int:
        stride, padding = op.stride[axis], op.padding[axis]
        last = (size[axis] + 2 * padding - op.reach(axis, 1) + ceil_mode * (stride - 1)) // stride
        return last + (last * stride < size[axis] + padding)

    return side(0), side(1)


def _scales(x: Shape, factors: tuple[float, float] | None, shape: Shape) -> bool:
    return not factors or tuple(math.floor(x.hw[i] * factors[i]) for i in (0, 1)) == shape.hw


def _extends(mode: str, before: int, side: int, extended: int) -> bool:
    most = {"reflect": side - 1, "circular": side}.get(mode, MAX_SIDE)
    return before <= most and 0 <= extended - side - before <= most

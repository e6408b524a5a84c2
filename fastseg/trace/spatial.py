"""Rules for pools, resizes and padding."""

from typing import Any

from fastseg.ir import Formula, Node, ops
from fastseg.trace.values import Call, Deferred, Value, are_constant, pair

MAX_UNPOOL_WINDOW = 2048  # pixels; FP16 holds the winner's place, and is exact up to here


def max_pool(call: Call, x: Value, window: Any, stride: Any, padding: Any, dilation: Any, _: bool) -> Node:
    return call.node(ops.MaxPool(pair(window), pair(stride or window), pair(padding), pair(dilation)), x.node)


def adaptive_max_pool(call: Call, x: Value, *_: Any) -> Node | None:
    whole = x.node.shape.hw
    return call.node(ops.MaxPool(whole, whole), x.node) if call.shape.hw == (1, 1) else None


def unpool(call: Call, x: Any, indices: Any, _: Any) -> Node | None:
    match x, indices:
        case Value(), Deferred(args=(Deferred() as pool, 1)) if pool.is_call_of("max_pool2d_with_indices"):
            source, window, stride, padding, dilation, _ = pool.arguments
            op = ops.Winners(pair(window), pair(stride or window), pair(padding))
            if not isinstance(source, Value) or not are_constant(*op.window, *op.stride):
                return None
            # Where windows overlap, torch itself leaves open which of two values a pixel gets.
            apart = pair(dilation) == (1, 1) and all(op.window[axis] <= op.stride[axis] for axis in (0, 1))
            if apart and op.window[0] * op.window[1] <= MAX_UNPOOL_WINDOW:
                pooled = source.as_image().node
                winners = Node(op, (pooled,), x.node.shape, call.name)
                return call.node(ops.Unpool(op, pooled.shape.hw), x.node, winners)
    return None


def avg_pool(call: Call, x: Value, window: Any, stride: Any, padding: Any, *options: Any) -> Node | None:
    ceil_mode, count_padding, divisor = options
    op = ops.AvgPool(pair(window), pair(stride or window), pair(padding), count_padding, ceil_mode)
    return call.node(op, x.node) if divisor is None else None


def adaptive_avg_pool(call: Call, x: Value, _: Any) -> Node:
    return call.node(ops.Mean() if call.shape.hw == (1, 1) else ops.Resample("area"), x.node)


def _covers_the_image(x: Value, dims: Any) -> bool:
    """Also of N x C x HW."""
    if x.rank < 3 or x.shape[:2] != x.node.shape[:2] or not dims:
        return False
    return {dim % x.rank for dim in dims} == set(range(2, x.rank))


def mean(call: Call, x: Value, dims: Any, *_: Any) -> Node | None:
    if not _covers_the_image(x, dims):
        return None
    return Node(ops.Mean(), (x.node,), x.node.shape.at((1, 1)), call.name)


def amax(call: Call, x: Value, dims: Any, _: bool) -> Node | None:
    return adaptive_max_pool(call, x) if _covers_the_image(x, dims) else None


def resize(mode: ops.Interpolation, call: Call, x: Value, size: Any, *options: Any) -> Node:
    *align_corners, factors = options
    op = ops.Resize(mode, call.shape.hw, any(align_corners), pair(factors) if factors else None)
    return call.node(op, x.node)


def resample(mode: Any, antialias: bool, call: Call, x: Value, _: Any, aligned: bool, factors: Any) -> Node:
    return call.node(ops.Resample(mode, aligned, pair(factors) if factors else None, antialias), x.node)


def pad(call: Call, x: Value, margins: Any, mode: Any, fill: Any) -> Node | None:
    if x.rank != 4 or fill or len(margins) not in (2, 4):
        return None
    left, _, top, _ = (*margins, 0, 0)[:4]
    if mode == "constant":
        return call.node(ops.Crop((Formula("product", (-1, top)), Formula("product", (-1, left)))), x.node)
    crops = not are_constant(*margins) or min(margins) < 0
    return None if crops else call.node(ops.Extend(mode, (top, left)), x.node)

"""Rules for sums, products and activations."""

import math
from typing import Any

import torch
from torch import Tensor

from fastseg.ir import Node, ops
from fastseg.trace.values import Call, Value, are_constant
from fastseg.trace.views import unexpanded


def binary(op: ops.Add | ops.Mul, call: Call, a: Any, b: Any) -> Node | None:
    """Puts a constant second, where the passes look for it."""
    if not all(x.rank == call.rank if isinstance(x, Value) else are_constant(x) for x in (a, b)):
        return None
    if not isinstance(a, Value):
        a, b = b, a
    if isinstance(b, Value):  # the op broadcasts, if its other input has the whole shape
        a, b = (a, unexpanded(b)) if a.shape == call.sides else (a, b)
        a, b = (unexpanded(a), b) if b.shape == call.sides else (a, b)
    return call.node(op, a.node, b.node if isinstance(b, Value) else call.constant(b))


def add(call: Call, a: Any, b: Any, alpha: Any) -> Node | None:
    if alpha == 1:
        return binary(ops.Add(), call, a, b)
    if are_constant(alpha) and isinstance(b, Value):
        scaled = Node(ops.Mul(), (b.node, call.constant(alpha)), b.node.shape, call.name)
        return add(call, a, Value(scaled, b.shape), 1)
    return add(call, a, b * alpha, 1) if are_constant(alpha, b) else None


def subtract(call: Call, a: Any, b: Any, alpha: Any) -> Node | None:
    return add(call, a, b, -alpha) if are_constant(alpha) else None


def divide(call: Call, a: Any, b: Any) -> Node | None:
    if not are_constant(b):
        return None
    inverse = 1 / torch.as_tensor(b, dtype=torch.float32)
    return binary(ops.Mul(), call, a, inverse) if inverse.isfinite().all() else None


def activation(kind: Any, call: Call, x: Value, *numbers: Any) -> Value | None:
    """On a value of any shape."""
    if not all(isinstance(number, int | float) for number in numbers):
        return None
    first, second, *_ = (*map(float, numbers), 0.0, 0.0)
    return Value(Node(ops.Activation(kind, (first, second)), (x.node,), x.node.shape, call.name), call.sides)


def clamp(call: Call, x: Value, low: Any, high: Any = None) -> Value | None:
    if (low, high) == (0, None):
        return activation("relu", call, x)
    return activation("clamp", call, x, -math.inf if low is None else low, math.inf if high is None else high)


def elu(call: Call, x: Value, alpha: Any, *scales: Any) -> Value | None:
    return activation("elu", call, x, alpha) if scales == (1, 1) else None


def gelu(call: Call, x: Value, approximate: str) -> Value | None:
    return activation("gelu" if approximate == "none" else "gelu_tanh", call, x)


def prelu(call: Call, x: Any, slopes: Any) -> Node | Value | None:
    """relu(x) - slopes * relu(-x)."""
    if not isinstance(slopes, Tensor):
        return None
    if slopes.numel() == 1:
        return activation("leaky_relu", call, x, float(slopes))
    below = call.node(ops.Activation("clamp", (-math.inf, 0.0)), x.node)
    return call.node(ops.Add(), call.node(ops.Activation("relu"), x.node), call.affine(below, slopes, None))


def softmax(kind: Any, call: Call, x: Any, dim: int, _: Any) -> Node | None:
    return call.node(ops.AcrossChannels(kind), x.node) if isinstance(x, Value) and dim % x.rank == 1 else None

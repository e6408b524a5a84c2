"""Layers written as IR, which spares a test its trace."""

import math
from typing import get_args, get_type_hints

import torch

from fastseg import passes
from fastseg.engine.base import Engine
from fastseg.ir import Graph, Node, Shape, ops
from fastseg.plan.choice import Policy
from fastseg.plan.planner import plan
from fastseg.weights import Weights

NUMBERS = {"clamp": (-0.5, 1.5), "leaky_relu": (-0.2, 0.0), "elu": (1.3, 0.0)}
ACTIVATIONS = [
    ops.Activation(kind, NUMBERS.get(kind, (0.0, 0.0)))
    for kind in get_args(get_type_hints(ops.Activation)["kind"])
]


def source(*shape):
    return Node(ops.Input(), (), Shape(*shape), "x")


def pair(value):
    return value if isinstance(value, tuple) else (value, value)


def weights(outputs, inputs, window):
    weight = torch.randn(outputs, inputs, *pair(window))
    return weight / math.sqrt(weight[0].numel()), torch.randn(outputs) / 2


def slid(op, x, channels):
    size = [(x.shape.hw[i] + 2 * op.padding[i] - op.reach(i, 1)) // op.stride[i] + 1 for i in (0, 1)]
    return Node(op, (x,), Shape(x.shape.n, channels, *size))


def conv(x, outputs, window=1, stride=1, padding=0, dilation=1, groups=1):
    geometry = map(pair, (stride, padding, dilation))
    return slid(ops.Conv(*weights(outputs, x.shape.c // groups, window), *geometry, groups), x, outputs)


def depthwise(x, *geometry):
    return conv(x, x.shape.c, *geometry, groups=x.shape.c)


def deconv(x, outputs, window=4, padding=1, less=0):
    size = [
        2 * (side - 1 - pad) + k - less
        for side, k, pad in zip(x.shape.hw, pair(window), pair(padding), strict=True)
    ]
    op = ops.Deconv(*weights(outputs, x.shape.c, window), (2, 2), pair(padding))
    return Node(op, (x,), Shape(x.shape.n, outputs, *size))


def pool(x, window, stride, padding=0):
    return slid(ops.MaxPool(*map(pair, (window, stride, padding))), x, x.shape.c)


def act(x, kind):
    return Node(ops.Activation(kind, NUMBERS.get(kind, (0.0, 0.0))), (x,), x.shape)


def add(a, b):
    return Node(ops.Add(), (a, b), a.shape)


def mul(a, b):
    return Node(ops.Mul(), (a, b), Shape(*map(max, a.shape, b.shape)))


def mean(x):
    return Node(ops.Mean(), (x,), x.shape.at((1, 1)))


def resize(x, size):
    return Node(ops.Resize("bilinear", size), (x,), x.shape.at(size))


def squeeze_excite(x, hidden, last="sigmoid"):
    return act(conv(act(conv(mean(x), hidden), "silu"), x.shape.c), last)


def inverted_residual(x, wide, hidden):
    y = act(depthwise(act(conv(x, wide), "silu"), 3, 1, 1), "hardswish")
    return add(conv(mul(squeeze_excite(y, hidden), y), x.shape.c), x)


def engine_for(output, target, dtype=torch.float16):
    return Engine(
        plan(passes.optimise(Graph((output,))), target, dtype, Weights(), {}, Policy()),
        dtype == torch.float16,
    )

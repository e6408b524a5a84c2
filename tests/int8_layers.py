"""Single nodes with INT8 results and sources, and their launches on Triton's kernels."""

from dataclasses import replace

import torch
from ir_layers import ACTIVATIONS, conv, deconv, mean, pool, resize, weights

from fastseg.backends import Buffer, Memory
from fastseg.backends.gpu import TritonBackend
from fastseg.backends.tma import TmaBackend
from fastseg.ir import Node, Pool, Shape, Step, ops
from fastseg.weights import Weights

RELU = Step(ops.Activation("relu"))


def half(*shape):
    return Node(ops.Input(), (), Shape(*shape))


def int8(*shape, scale=0.023):
    return replace(half(*shape), scale=scale)


def whole(op, scales):
    """The convolution with its weights rounded to multiples of the scales."""
    each = scales.view(-1, 1, 1, 1)
    return replace(op, weight=(op.weight / each).round().clamp(-127, 127) * each, scales=scales)


def layer(x, *geometry):
    node = conv(x, *geometry)
    scales = node.op.weight.abs().amax((1, 2, 3)) / 127
    return replace(node, op=whole(node.op, scales)) if x.scale else node


def then(node, *steps, scale=None):
    return replace(node, epilogue=(*node.epilogue, *steps), scale=scale)


def rounded(node, *steps):
    """At a scale that makes a few values saturate."""
    return then(node, *steps, scale=0.019)


def plus(operand, view=None):
    return Step(ops.Add(), operand, view)


def with_shortcut(node, x, stride=1):
    op = conv(x, node.shape.c, 1, stride).op
    return then(node, plus(x, whole(op, node.op.scales * node.inputs[0].scale / x.scale) if x.scale else op))


def pooled(node, window=2):
    size = [-(-side // window) for side in node.shape.hw]
    return replace(node, shape=node.shape.at(size), pool=Pool(window, window, 0, node.shape.hw))


def residual(source, skip, channels=128):
    return then(layer(source(2, channels, 5, 3), 80, 3, 1, 1), plus(skip(2, 80, 5, 3)), RELU)


def identity(x):
    return Node(ops.Identity(), (x,), x.shape)


def gate(x, outputs, hidden=None):
    excite = (RELU.op, ops.Conv(*weights(outputs, hidden, 1))) if hidden else None
    op = ops.Gate(*weights(hidden or outputs, x.shape.c, 1), excite)
    return Node(op, (x,), Shape(x.shape.n, outputs, 1, 1))


def through_views():
    return rounded(
        layer(int8(2, 48, 5, 4), 32),
        plus(int8(2, 32, 3, 2, scale=0.01), ops.Resize("bilinear", (5, 4))),
        Step(ops.Mul(), int8(2, 32, 1, 1, scale=0.007)),
        plus(half(2, 32, 2, 2), ops.Resize("nearest", (5, 4))),
        plus(int8(2, 32, 4, 9), ops.Crop((-1, 2))),
    )


# Descriptors take these too.
WIDE = {
    "residual": lambda: rounded(residual(int8, int8)),
    "FP16 skip": lambda: rounded(residual(int8, half)),
    "FP16 result": lambda: residual(int8, int8),
    "FP16 input": lambda: rounded(residual(half, int8, 64)),
    "shortcut and pool": lambda: rounded(
        pooled(with_shortcut(layer(int8(1, 128, 5, 3), 144), int8(1, 256, 9, 6, scale=0.04), 2))
    ),
    "shortcut and skip": lambda: rounded(
        with_shortcut(layer(int8(1, 128, 2, 3), 128), int8(1, 128, 2, 3)), plus(int8(1, 128, 2, 3))
    ),
    "skip and GELU": lambda: rounded(
        layer(int8(1, 128, 3, 4), 128), plus(int8(1, 128, 3, 4)), Step(ops.Activation("gelu"))
    ),
    "skip and clamp": lambda: rounded(
        layer(int8(1, 128, 3, 4), 128), plus(int8(1, 128, 3, 4)), Step(ops.Activation("clamp", (-1.0, 2.0)))
    ),
    "FP16 result, no skip": lambda: then(layer(int8(1, 128, 3, 4), 128), RELU),
    "dilated, gated": lambda: rounded(
        layer(int8(2, 256, 3, 7), 64, (1, 2), 1, (0, 1), 3), Step(ops.Mul(), int8(2, 64, 1, 1))
    ),
}
OTHERS = {
    "strided, 16 channels": lambda: rounded(layer(int8(2, 16, 9, 7), 16, (3, 5), (2, 3), (1, 2))),
    "three classes": lambda: layer(int8(1, 80, 5, 3), 3, 2),
    "stem": lambda: rounded(pooled(conv(half(1, 3, 9, 7), 48, 3, 2, 1)), RELU),
    "FP16 shortcut": lambda: rounded(with_shortcut(conv(half(1, 9, 3, 4), 16), half(1, 20, 3, 4))),
    "narrow shortcut": lambda: with_shortcut(layer(int8(1, 48, 3, 4), 21), int8(1, 80, 3, 4)),
    "views": through_views,
    "wide, resized operand": lambda: rounded(
        layer(int8(1, 64, 3, 4), 128), plus(int8(1, 128, 2, 2), ops.Resize("bilinear", (3, 4)))
    ),
    "wide, GELU": lambda: rounded(layer(int8(1, 64, 3, 4), 128), Step(ops.Activation("gelu"))),
    "wide, strided": lambda: rounded(layer(int8(1, 144, 5, 3), 128, 3, 2, 1), RELU),
    "dense, split": lambda: rounded(layer(int8(3, 4112, 1, 1), 32)),
    "deconv": lambda: rounded(deconv(half(1, 21, 3, 2), 32), plus(int8(1, 32, 6, 4))),
    "to INT8": lambda: rounded(identity(half(2, 48, 3, 5))),
    "from INT8": lambda: identity(int8(2, 48, 3, 5)),
    "resize": lambda: rounded(resize(int8(1, 80, 3, 5), (7, 6)), plus(half(1, 80, 7, 6))),
    "crop": lambda: rounded(Node(ops.Crop((1, -2)), (int8(2, 16, 4, 5),), Shape(2, 16, 4, 6))),
    "max pool": lambda: rounded(pool(int8(2, 80, 5, 4), 2, 2, 1)),
    "max pool to INT8": lambda: rounded(pool(half(1, 16, 5, 4), 3, 2, 1)),
    "max pool from INT8": lambda: pool(int8(1, 16, 5, 4), 2, 1, 1),
    "mean": lambda: rounded(mean(int8(2, 48, 2, 3))),
    "gate, split": lambda: gate(int8(1, 48, 23, 19), 21),
    "excite": lambda: rounded(gate(int8(2, 16, 2, 3), 48, 5)),
}
ACTIVATED = {op.kind: lambda op=op: rounded(layer(int8(1, 32, 3, 4), 16), Step(op)) for op in ACTIVATIONS}


def backend_for(target, descriptors=False):
    return (TmaBackend if descriptors else TritonBackend)(target, torch.float16, Weights())


def memory_for(backend, node, margin=0):
    """Noise in each source, between `margin` vectors of poison. Also the tensor that holds the result."""
    buffers, device = {}, backend.target.device
    for value in (*node.sources, node):
        n, c, h, w = value.shape
        dtype, poison = (torch.int8, -128) if value.scale else (torch.float16, torch.nan)
        pitch, before = backend.target.pitch(c), margin * 16 // dtype.itemsize * (c > 4)
        around = torch.full((n, h, w, pitch + 3 * before), poison, dtype=dtype, device=device)
        buffers[value] = Buffer(around[..., before : before + pitch], c, value.scale)
        if value is not node:
            buffers[value].data.zero_()
            buffers[value].write(torch.randn(value.shape))
    scratch = torch.full((backend.scratch_bytes(node),), 255, dtype=torch.uint8, device=device)
    return Memory(buffers, scratch, torch.zeros(1, dtype=torch.int32, device=device)), around

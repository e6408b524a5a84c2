"""A first convolution of few channels, rearranged so that TMA can feed it."""

import math
from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from fastseg.ir import Node, Readers, Shape, ops
from fastseg.weights import Weights

WIDEST_WINDOW = 8  # so that a row of taps, of 8 channels each, is one line of 64


def pair_rows(weights: Weights, node: Node, readers: Readers) -> Node | None:
    """conv(picture) = conv'(pairs of the picture's rows), with half the rows of taps and no padding.

    The launch that writes the picture writes the pairs instead.
    """
    match node:
        case Node(ops.Conv(stride=(1 | 2 as down, across), dilation=(1, 1), groups=1) as op, (x,)):
            normalise = _as_normalise(x)
            if normalise is None or readers[x] > 1 or x.shape.c > 4 or op.window[1] > WIDEST_WINDOW:
                return None
            paired = ops.Conv(
                weights.get(op.weight, "paired", lambda: _paired(op.weight)),
                op.bias,
                (1, across),
                dilation=(2 // down, 1),
            )
            # TMA wants rows to lie a whole number of strides apart.
            width = math.ceil(paired.reach(1, node.unpooled.w) / across) * across
            shape = Shape(x.shape.n, 8, paired.reach(0, node.unpooled.h), width)
            pairs = replace(x, op=replace(normalise, pairing=ops.Pairing(down, op.padding)), shape=shape)
            return replace(node, op=paired, inputs=(pairs,))
    return None


def _as_normalise(x: Node) -> ops.Normalise | None:
    match x:
        case Node(ops.Normalise(pairing=None) as op):
            return op
        case Node(ops.Identity(), (Node(ops.Input()) as source,), epilogue=()) if source.shape == x.shape:
            return ops.Normalise(x.shape.hw, (1.0,) * x.shape.c, (0.0,) * x.shape.c)
    return None


def _paired(weight: Tensor) -> Tensor:
    _, channels, rows, _ = weight.shape
    padded = F.pad(weight, (0, 0, 0, rows % 2, 0, 4 - channels)).unflatten(2, (math.ceil(rows / 2), 2))
    return padded.permute(0, 3, 1, 2, 4).flatten(1, 2)

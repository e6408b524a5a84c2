"""The convolutions in a node's sum, as the Hopper kernel sees them."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastseg.backends import layouts
from fastseg.ir import Node, Pair, ops
from fastseg.kernels import hopper
from fastseg.kernels.groups import Bundles
from fastseg.kernels.hopper import LINE
from fastseg.target import Target


class Term(NamedTuple):
    op: ops.Conv | ops.Deconv
    source: Node
    pitch: int
    shape: hopper.Term
    padding: Pair
    in_runs: bool = False  # whether a row of taps is one line. Those of neighbouring pixels then overlap.
    bundles: Bundles | None = None

    def weight(self, device: torch.device) -> Tensor:
        """[phase, out, in, rows, columns], in whole numbers on an INT8 input."""
        op = self.op
        if isinstance(op, ops.Deconv):  # in the order of the output's pixels
            return layouts.phases(op).to(device).unflatten(0, (2, 2)).roll(op.padding, (0, 1)).flatten(0, 1)
        weight = op.weight.to(device)
        if op.scales is not None:  # a channel of zeros may have a scale of zero
            weight = (weight / op.scales.to(device).view(-1, 1, 1, 1)).nan_to_num_().round_()
        if self.in_runs:
            padded = F.pad(weight, (0, 0, 0, 0, 0, self.pitch - weight.shape[1]))
            weight = padded.permute(0, 3, 1, 2).flatten(1, 2)[..., None]
        return (self.bundles.spread(weight) if self.bundles else weight)[None]

    @property
    def scales(self) -> Tensor | None:
        """What a unit of an integer sum is worth, in each output channel."""
        scales = getattr(self.op, "scales", None)
        return None if scales is None else scales * self.source.scale

    def lines(self, x: Tensor) -> Tensor:
        if not self.in_runs:
            return x
        return x.flatten(2).unfold(2, self.op.weight.shape[3] * self.pitch, self.op.stride[1] * self.pitch)


def terms_of(node: Node, target: Target, sliced: bool = False) -> list[Term]:
    """`sliced` says that other channels lie between the pixels of the node's input."""
    if isinstance(node.op, ops.Deconv):
        return [_transposed(node.op, node.inputs[0], target)]
    return [
        _plain(op, source, target, node.unpooled.w, sliced)
        for op, source in zip(node.convolutions, node.sources, strict=False)
    ]


def _plain(op: ops.Conv, source: Node, target: Target, out_width: int, sliced: bool) -> Term:
    pitch, width, line = target.pitch(source.shape.c), source.shape.w, hopper.line(op.scales is not None)
    bundles = Bundles.of(op.weight, op.groups, pitch, LINE) if op.groups > 1 else None
    unpadded = op.padding[1] == 0 and op.reach(1, out_width) <= width and width % op.stride[1] == 0
    if unpadded and 1 < op.window[1] <= line // pitch and op.dilation[1] == 1 and not (sliced or bundles):
        shape = hopper.Term(1, (op.window[0], 1), (op.stride[0], 1), op.dilation)
        return Term(op, source, pitch, shape, op.padding, in_runs=True)
    chunks = math.ceil((bundles.span if bundles else pitch) / line)
    shape = hopper.Term(chunks, op.window, op.stride, op.dilation)
    return Term(op, source, pitch, shape, op.padding, bundles=bundles)


def _transposed(op: ops.Deconv, source: Node, target: Target) -> Term:
    """Its stride is 2. The window of the output row y starts at the input row (y - top) // 2."""
    pitch = target.pitch(source.shape.c)
    rows, columns = (math.ceil(side / 2) for side in op.weight.shape[2:])
    top, left = 2 * (rows - 1) - op.padding[0], 2 * (columns - 1) - op.padding[1]
    return Term(op, source, pitch, hopper.Term(math.ceil(pitch / LINE), (rows, columns)), (top, left))

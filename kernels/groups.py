"""A grouped convolution as a plain one whose tiles each read some of the input's channels.

A bundle of neighbouring output channels reads the inputs of all its groups, with zero weights between groups.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Bundles(NamedTuple):
    """From output c, a bundle reads `span` inputs from min(c // outputs * inputs // 8 * 8, last_start)."""

    inputs: int  # of a group
    outputs: int
    last_start: int
    span: int
    width: int  # output channels

    @staticmethod
    def of(weight: Tensor, groups: int, pitch: int, width: int) -> "Bundles":
        """`weight` is [out, in / groups, rows, columns], and `pitch` the input's."""
        channels, inputs = weight.shape[:2]
        outputs = channels // groups
        span = max(
            -(-min(c + width, channels) // outputs) * inputs - c // outputs * inputs // 8 * 8
            for c in range(0, channels, width)
        )
        span = min(span + -span % 8, pitch)
        return Bundles(inputs, outputs, pitch - span, span, width)

    def spread(self, weight: Tensor) -> Tensor:
        """As [out, span, rows, columns]."""
        c = torch.arange(len(weight), device=weight.device)[:, None]
        start = ((c - c % self.width) // self.outputs * self.inputs // 8 * 8).clamp(max=self.last_start)
        places = c // self.outputs * self.inputs - start + torch.arange(self.inputs, device=weight.device)
        zeros = weight.new_zeros(len(weight), self.span, *weight.shape[2:])
        return zeros.scatter_(1, places[..., None, None].expand_as(weight), weight)

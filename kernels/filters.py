"""The weights of the Triton convolutions, packed once for every image size."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import tiles
from .groups import Bundles


class Filter(NamedTuple):
    """The sum goes over `rows` x `runs` runs of `run` values of the input.

    Without dilation a whole row of taps is one run, which is what makes three-channel layers efficient.
    """

    weight: Tensor  # [phase, step of the sum, output channel, depth], zero-padded
    bias: Tensor
    channels: int
    rows: int
    columns: int
    runs: int
    run: int
    dilation: tuple[int, int]
    bundles: Bundles | None
    scales: Tensor | None = None  # of INT8 weights: what 1 in each channel's integer sum is worth

    @property
    def steps(self) -> int:
        return self.weight.shape[1]

    @property
    def depth(self) -> int:
        return self.weight.shape[3]

    @property
    def span(self) -> int:
        """How many channels of a pixel a tile reads."""
        return self.run * self.runs // self.columns


def pack(
    weight: Tensor, bias: Tensor, pitch: int, dilation: tuple[int, int], dtype: torch.dtype, groups: int = 1
) -> Filter:
    """`weight` is [phase, out, in / groups, rows, columns]; a plain convolution has one phase."""
    bundles = None
    if groups > 1:
        # The narrower a bundle, the fewer products with zero.
        bundles = Bundles.of(weight[0], groups, pitch, 64 if 32 % (len(bias) // groups) else 32)
        weight, pitch = bundles.spread(weight[0])[None], bundles.span
    phases, channels, inputs, rows, columns = weight.shape
    runs = 1 if dilation[1] == 1 else columns
    run = columns // runs * pitch
    depth = tiles.depth(run, dtype.itemsize)
    taps = F.pad(weight.to(dtype).permute(0, 1, 3, 4, 2), (0, pitch - inputs))
    packed = _by_step(taps.reshape(phases, channels, rows * runs, run), depth)
    bias = F.pad(bias, (0, -channels % tiles.WIDEST))
    return Filter(packed, bias, channels, rows, columns, runs, run, dilation, bundles)


def with_shortcut(weights: Filter, weight: Tensor, bias: Tensor) -> Filter:
    """Appends a 1x1 convolution of another tensor to the sum. `weight` is [out, in]."""
    steps = _by_step(weight.to(weights.weight.dtype)[None, :, None], weights.depth)
    bias = weights.bias + F.pad(bias, (0, len(weights.bias) - len(bias)))
    return weights._replace(weight=torch.cat([weights.weight, steps], 1), bias=bias)


def with_scales(weights: Filter, scales: Tensor) -> Filter:
    return weights._replace(scales=F.pad(scales, (0, len(weights.bias) - len(scales))))


def _by_step(runs: Tensor, depth: int) -> Tensor:
    """[phase, out, run, value] as `Filter.weight`."""
    padded = F.pad(runs, (0, -runs.shape[3] % depth, 0, 0, 0, -runs.shape[1] % tiles.WIDEST))
    return padded.reshape(*padded.shape[:2], -1, depth).transpose(1, 2).contiguous()

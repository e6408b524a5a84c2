"""Parts that several of the built-in models share."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastseg.ir import Pair


def vgg16_stages(width: int) -> list[list[Pair]]:
    """The input and output channels of VGG-16's 13 convolutions, grouped by the pool that follows them."""
    stages, inputs = [], 3
    for factor, depth in [(1, 2), (2, 2), (4, 3), (8, 3), (8, 3)]:
        stages.append(list(pairwise([inputs, *[factor * width] * depth])))
        inputs = factor * width
    return stages


def bilinear_deconv(channels: int, kernel: int, stride: int) -> nn.ConvTranspose2d:
    """A learnable upsampling that starts as a bilinear one of each channel."""
    layer = nn.ConvTranspose2d(channels, channels, kernel, stride, bias=False)
    taps = 1 - (torch.arange(kernel) - (kernel - 1) / 2).abs() / stride
    with torch.no_grad():
        layer.weight.zero_().diagonal().copy_(taps.outer(taps)[..., None])
    return layer


def dense_as_conv(weight: Tensor, bias: Tensor | None, window: Pair = (1, 1)) -> nn.Conv2d:
    """A copy of a dense layer that read a flattened C x H x W window."""
    kernel = weight.detach().unflatten(1, (-1, *window))
    layer = nn.Conv2d(kernel.shape[1], len(kernel), window, bias=bias is not None, device="meta")
    layer.weight = nn.Parameter(kernel.clone())
    layer.bias = None if bias is None else nn.Parameter(bias.detach().clone())
    return layer


def crop(x: Tensor, offset: int, like: Tensor) -> Tensor:
    """Not a slice, whose size torch 2.11 cannot follow, so that it would trace each input size anew."""
    return x.narrow(2, offset, like.shape[2]).narrow(3, offset, like.shape[3])


def pad_to(x: Tensor, size: Pair) -> Tensor:
    """Zeros at the bottom and right, where `x` is smaller. With no branch, one trace serves every size."""
    down, across = (torch.sym_max(least - side, 0) for least, side in zip(size, x.shape[2:], strict=True))
    return F.pad(x, (0, across, 0, down))

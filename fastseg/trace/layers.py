"""Rules for layers with weights."""

from typing import Any

import torch
from torch import Tensor

from fastseg.ir import Node, ops
from fastseg.trace.values import Call, Value, are_constant, pair

# Grouped deconvolutions up to this width, such as an FCN's per-class upsampling, run as dense ones.
MAX_DENSIFIED_CHANNELS = 256


def _is_layer(x: Any, weight: Any, bias: Any) -> bool:
    return isinstance(x, Value) and are_constant(weight, bias)


def _bias(bias: Tensor | None, channels: int) -> Tensor:
    return torch.zeros(channels) if bias is None else bias


def conv(
    call: Call, x: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> Node | None:
    if not _is_layer(x, weight, bias):
        return None
    if isinstance(padding, str):  # "same" puts an odd pixel at the end
        spans = [(size - 1) * step for size, step in zip(weight.shape[2:], pair(dilation), strict=True)]
        padding = [span // 2 if padding == "same" else 0 for span in spans]
    op = ops.Conv(weight, _bias(bias, len(weight)), pair(stride), pair(padding), pair(dilation), groups)
    return call.node(op, x.node)


def deconv(
    call: Call, x: Any, weight: Any, bias: Any, stride: Any, padding: Any, _: Any, groups: int, dilation: Any
) -> Node | None:
    if not _is_layer(x, weight, bias) or not are_constant(*pair(padding)):
        return None
    (down, across), (height, width), (top, left) = pair(dilation), weight.shape[2:], pair(padding)
    if pair(stride) == (1, 1):  # a convolution with its window turned round
        turned = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(2, 3).contiguous()
        margins = (height - 1) * down - top, (width - 1) * across - left
        return conv(call, x, turned, bias, 1, margins, dilation, groups)
    if groups > 1 and call.shape.c > MAX_DENSIFIED_CHANNELS:
        return None
    dense = torch.zeros(call.shape.c, len(weight), (height - 1) * down + 1, (width - 1) * across + 1)
    for group, (rows, part) in enumerate(zip(dense.chunk(groups), weight.chunk(groups), strict=True)):
        rows.chunk(groups, dim=1)[group][..., ::down, ::across] = part.transpose(0, 1)
    return call.node(ops.Deconv(dense, _bias(bias, len(dense)), pair(stride), (top, left)), x.node)


def linear(call: Call, x: Any, weight: Any, bias: Any) -> Node | None:
    return dense(call, x, weight, bias) if call.rank == 2 else None


def dense(call: Call, x: Any, weight: Any, bias: Any) -> Node | None:
    """A linear layer on each pixel's channels."""
    if (
        not _is_layer(x, weight, bias)
        or weight.ndim != 2
        or (bias is not None and bias.shape != weight.shape[:1])
    ):
        return None
    return conv(call, x, weight.contiguous()[..., None, None], bias, 1, 0, 1, 1)


def batch_norm(
    call: Call, x: Any, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *options: Any
) -> Node | None:
    _, eps, _ = options
    if training or not are_constant(weight, bias, mean, variance):
        return None
    scale = (variance.double() + eps).rsqrt() * (1 if weight is None else weight)
    return call.affine(x.node, scale, (0 if bias is None else bias) - mean * scale)


def running_norm(
    call: Call, x: Any, weight: Any, bias: Any, mean: Any, variance: Any, momentum: float, eps: float
) -> Node | None:
    """BatchNorm, as a functional program has it."""
    return batch_norm(call, x, weight, bias, mean, variance, False, momentum, eps, None)


def group_norm(call: Call, x: Any, groups: Any, weight: Any, bias: Any, eps: float, _: Any) -> Node | None:
    if not _is_layer(x, weight, bias) or not are_constant(groups):
        return None
    return call.affine(call.node(ops.GroupNorm(groups, eps), x.node), weight, bias)


def instance_norm(
    call: Call, x: Any, weight: Any, bias: Any, mean: Any, variance: Any, of_the_input: bool, *options: Any
) -> Node | None:
    if not of_the_input:
        return batch_norm(call, x, weight, bias, mean, variance, False, *options)
    return group_norm(call, x, call.shape.c, weight, bias, *options[1:]) if mean is None else None


def layer_norm(call: Call, x: Any, *arguments: Any) -> Node | None:
    return channel_norm(call, x, *arguments) if call.rank == 2 else None


def channel_norm(call: Call, x: Any, sides: Any, weight: Any, bias: Any, eps: float, _: Any) -> Node | None:
    """A layer norm of each pixel's channels."""
    if not _is_layer(x, weight, bias) or len(sides) != 1:
        return None
    return call.affine(call.node(ops.AcrossChannels("layer_norm", eps), x.node), weight, bias)
